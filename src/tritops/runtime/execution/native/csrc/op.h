// An overload that we override, and the table in which a call finds it.

#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "host.h"

namespace {

using Original = std::shared_ptr<const c10::SafeKernelFunction>;

constexpr Word OFF = -1;

// Made once for an overload on a device type, and never freed.
struct Op {
  c10::OperatorHandle handle;
  Words roles;
  bool convolves, copies, cuda;
  std::atomic<Word> id;  // Which of bridge.py's targets serves it, or OFF.
  Original original;  // Guarded by the plan cache's mutex. Null for the few kernels that PyTorch lacks on the CPU.
  std::unique_ptr<torch::Library> registration;  // Guarded by `registering`.
};

struct OpTable {
  static constexpr size_t SIZE = 1 << 14;
  std::atomic<Op*> ops[2][SIZE] = {};  // On the CPU and on CUDA: open-addressed tables that are read without a mutex.
  std::unordered_map<Word, Op*> installed;
  std::mutex registering;  // Taken before the plan cache's mutex.

  std::atomic<Op*>& entry(const c10::OperatorHandle& handle, bool cuda) {
    for (size_t at = hash_address(std::hash<c10::OperatorHandle>()(handle));; at++)
      if (Op* op = ops[cuda][at % SIZE]; !op || op->handle == handle) return ops[cuda][at % SIZE];
  }
};
OpTable& op_table = *new OpTable;

}  // namespace
