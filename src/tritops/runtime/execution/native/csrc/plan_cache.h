// Finds a signature's plan: among the exact plans, else from a generic plan, else by asking Python.

#pragma once

#include <mutex>
#include <unordered_map>
#include <utility>

#include "generic.h"
#include "plan.h"
#include "signature.h"

namespace {

using Plans = std::unordered_map<std::string_view, std::shared_ptr<Plan>>;
using Families = std::unordered_map<std::string_view, std::shared_ptr<const Family>>;

struct PlanCache {
  std::mutex mutex;
  Plans young, old;  // Plans that go unused for a whole generation are dropped, which bounds memory.
  Families families;  // All are dropped when they outgrow one generation.
  Word weight = 0, family_weight = 0;
  size_t seen_once[1 << 12] = {};  // The hashes of recent signatures that a generic plan has served.
};
PlanCache& cache = *new PlanCache;

// Needs the mutex.
std::shared_ptr<Plan> from_generic_plan(const Op& op, const Words& signature) {
  static Words &key = *new Words, &registers = *new Words, &flat = *new Words;
  family_key(op, signature, key);
  auto found = cache.families.find(bytes_of(key));
  if (found == cache.families.end() || !found->second->instantiate(signature.data() + 1, registers, flat)) return nullptr;
  return std::make_shared<Plan>(Reader{flat.data()}, flat.size());
}

// Needs the mutex. A shape that never comes again is not worth a place among the exact plans.
bool was_seen_before(const Words& signature) {
  size_t hash = std::hash<std::string_view>()(bytes_of(signature));
  return std::exchange(cache.seen_once[hash % std::size(cache.seen_once)], hash) == hash;
}

struct Reply {
  std::shared_ptr<Plan> plan;
  std::shared_ptr<Family> family;  // Null unless one of its generic plans covers the signature.
};

// Needs the mutex.
void replace_family(const Op& op, const Words& signature, std::shared_ptr<Family> family) {
  family_key(op, signature, family->key);
  if (auto old = cache.families.find(bytes_of(family->key)); old != cache.families.end()) {
    cache.family_weight -= old->second->weight + signature.size();
    cache.families.erase(old);
  }
  if (cache.family_weight > host->cache_words) cache.families.clear(), cache.family_weight = 0;
  cache.family_weight += family->weight + signature.size();
  cache.families.emplace(bytes_of(family->key), family);
}

// For a signature that has no young plan. The mutex is released while Python plans.
std::shared_ptr<Plan> find_plan(const Op& op, const Words& signature, std::unique_lock<std::mutex>& lock, Stopwatch& stopwatch) {
  std::shared_ptr<Plan> plan;
  if (auto hit = cache.old.find(bytes_of(signature)); hit != cache.old.end()) {
    plan = hit->second;
  } else if ((plan = from_generic_plan(op, signature))) {
    if (!was_seen_before(signature)) return plan;
    plan->signature = signature;
  } else {
    Reply reply;
    lock.unlock();
    python->plan(signature[0], signature.data() + 1, signature.size() - 1, &reply);
    stopwatch.began = Stopwatch::now();
    (plan = reply.plan)->signature = signature;
    lock.lock();
    if (reply.family) replace_family(op, signature, std::move(reply.family));
  }
  if (cache.weight > host->cache_words) {
    cache.old = std::exchange(cache.young, {});
    cache.weight = 0;
  }
  cache.weight += plan->weight + signature.size();
  return cache.young.emplace(bytes_of(plan->signature), plan).first->second;
}

// A plan to replay, or the kernel to hand the call back to, or both if the plan rewrites the call. The plan's counter
// advances, unless the op is off.
std::pair<std::shared_ptr<Plan>, Original> look_up(const Op& op, const Words& signature, Stopwatch& stopwatch) {
  std::unique_lock lock(cache.mutex);
  if (signature[0] == OFF) return {nullptr, op.original};
  auto hit = cache.young.find(bytes_of(signature));
  auto plan = hit != cache.young.end() ? hit->second : find_plan(op, signature, lock, stopwatch);
  host->counts[stopwatch.counter = plan->counter]++;
  if (plan->served) return {std::move(plan), nullptr};
  return {plan->rewrites ? std::move(plan) : nullptr, op.original};
}

}  // namespace
