// Runs a plan for one call: allocates, places its tables and launches. executor.py is the same logic in Python.

#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include "plan_cache.h"

namespace {

// The driver launches in the thread's current context, which PyTorch switches lazily. A thread that has none keeps the
// one that it is given here, as it would after any call of the CUDA runtime.
struct ContextGuard {
  void* current = nullptr;
  explicit ContextGuard(void* context) {
    if (context) check_driver(host->cuCtxGetCurrent(&current));
    if (current == context) current = nullptr;
    else check_driver(host->cuCtxPushCurrent(context));
  }
  ~ContextGuard() {
    if (current) host->cuCtxPopCurrent(&current);
  }
};

c10::Allocator* allocator_for(bool cuda) {
  return cuda ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
}

struct Replay {
  Plan& plan;
  Call& call;
  bool cuda = call.device_type == c10::kCUDA;
  c10::DispatchKeySet keys{cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU};
  void* stream = nullptr;
  int captured = 0;
  c10::SmallVector<at::Tensor, 6> owned;
  c10::SmallVector<std::shared_ptr<TableCopy>, 4> copies;  // Another thread may evict one before our launch is queued.
  c10::SmallVector<Word, 4> tables;
  Word random[4] = {};  // As Builder.random_state describes it.

  void run() {
    for (Word index : plan.bumps) call.tensors[index].impl->bump_version();
    c10::OptionalDeviceGuard device_guard;
    if (cuda) {
      c10::Device device(c10::kCUDA, call.device);
      if (c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice() != device) device_guard.reset_device(device);
      check_driver(host->current_stream(call.device, &stream));
    }
    for (const auto& allocation : plan.allocations) allocate(allocation);
    if (plan.launches.empty()) return;
    ContextGuard context_guard(reinterpret_cast<void*>(plan.launches[0].context));
    if (cuda && stream && !plan.tables.empty())  // The default stream is never captured.
      check_driver(host->cuStreamIsCapturing(stream, &captured));
    if (plan.random) draw();
    for (auto& table : plan.tables) tables.push_back(place(table));
    for (const auto& launch : plan.launches) start(launch);
  }

  void allocate(const Allocation& wanted) {
    auto dtype = c10::ScalarType(wanted.dtype);
    if (wanted.base < 0) {
      owned.push_back(at::detail::empty_strided_generic(wanted.shape, wanted.strides, allocator_for(cuda), keys, dtype));
    } else {
      c10::Storage storage = call.tensors[wanted.base].impl->storage();
      owned.push_back(at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype)));
      owned.back().unsafeGetTensorImpl()->set_sizes_and_strides(wanted.shape, wanted.strides, wanted.offset);
    }
    call.tensors.emplace_back(owned.back().unsafeGetTensorImpl(), Word(owned.back().const_data_ptr()));
  }

  // Take a range of Philox offsets as PyTorch's kernels do. The CPU's generator has none, and draws a seed instead.
  void draw() {
    auto given = call.generator ? std::optional(call.generator->toGenerator()) : std::nullopt;
    if (!cuda) {
      allocate({Word(c10::kLong), -1, 0, {}, {}});
      random[2] = Word(owned.back().random_(given).const_data_ptr());
      return;
    }
    auto generator = given ? *given : at::globalContext().defaultGenerator(c10::Device(c10::kCUDA, call.device));
    std::lock_guard lock(generator.mutex());
    at::PhiloxCudaState philox = host->philox_state(generator.unsafeGetGeneratorImpl(), plan.random);
    if (philox.captured_) {  // Each replay of the graph finds its seed and first offset in device memory.
      random[1] = philox.offset_intragraph_, random[2] = Word(philox.seed_.ptr), random[3] = Word(philox.offset_.ptr);
    } else {
      random[0] = philox.seed_.val, random[1] = philox.offset_.val;
    }
  }

  Words& evaluate(const Words& slots) const {
    Words& words = call.evaluated;
    words.resize(slots.size() / 3);
    for (size_t i = 0; i < words.size(); i++) {
      Word kind = slots[3 * i], index = slots[3 * i + 1], value = slots[3 * i + 2];
      if (kind == ADDRESS) words[i] = call.tensors[index].address + value;
      else if (kind == CONSTANT) words[i] = value;
      else if (kind == TABLE) words[i] = tables[index] + value;
      else if (kind == RANDOM) words[i] = random[index];
      else words[i] = convert(call.numbers[index], kind, value);
    }
    return words;
  }

  static Word convert(const Number& number, Word kind, bool complement) {
    if (kind == INT64) return number.kind == KIND_FLOAT ? Word(number.real) : number.integer;
    double real = complement ? 1 - number.real : number.real;
    return kind == FLOAT32 ? bits_of(float(real)) : bits_of(real);
  }

  // The device address of a table that holds this call's words.
  Word place(Table& table) {
    const Words& words = evaluate(table.slots);
    if (!captured) {
      std::lock_guard lock(cache.mutex);
      for (auto copy = table.recent.begin(); copy != table.recent.end(); copy++) {
        if ((*copy)->bin.stream != Word(stream) || (*copy)->words != words) continue;
        std::rotate(table.recent.begin(), copy, copy + 1);
        return copies.emplace_back(table.recent[0])->address;
      }
    }
    Words content = table.content(words);
    if (captured) return python->keep(call.words[0], call.device, content.data(), content.size());
    auto bin = TablePool::bin({cuda, call.device}, stream, bytes_of(content).size());
    auto copy = copies.emplace_back(new TableCopy{words, bin, table_pool.take(call.words[0], bin)});
    upload(copy->address, bytes_of(content));
    std::shared_ptr<TableCopy> evicted;
    std::lock_guard lock(cache.mutex);
    table.recent.insert(table.recent.begin(), copy);
    if (Word(table.recent.size()) > host->copies_per_table) {
      evicted = std::move(table.recent.back());
      table.recent.pop_back();
    }
    return copy->address;
  }

  void upload(Word address, std::string_view bytes) {
    constexpr size_t PIECE = 64 << 10;  // The driver queues this much pageable memory without waiting for the stream.
    if (!cuda) std::memcpy(reinterpret_cast<void*>(address), bytes.data(), bytes.size());
    for (size_t at = 0; cuda && at < bytes.size(); at += PIECE)
      check_driver(host->cuMemcpyHtoDAsync(address + at, &bytes[at], std::min(PIECE, bytes.size() - at), stream));
  }

  void start(const Launch& launch) {
    Words& words = evaluate(launch.slots);
    if (!launch.function) {
      python->launch(call.words[0], launch.variant, call.device, launch.programs, words.data(), words.size(), stream);
      return;
    }
    words.resize(words.size() + launch.scratch_pointers);
    c10::SmallVector<void*, 96> pointers;
    for (Word& word : words) pointers.push_back(&word);  // A 32-bit parameter reads the low half.
    check_driver(host->cuLaunchKernel(reinterpret_cast<void*>(launch.function), launch.programs, 1, 1, launch.threads, 1, 1,
                                      launch.shared_bytes, stream, pointers.data(), nullptr));
  }

  at::Tensor tensor(Word index) const {
    if (index < 0) return {};
    return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(call.tensors[index].impl));
  }

  c10::IValue result(const Result& wanted) const {
    if (wanted.kind == RESULT_REGISTER) return tensor(wanted.words[0]);
    if (wanted.kind == RESULT_INTEGER) return wanted.words[0];
    c10::List<at::Tensor> list;
    list.reserve(wanted.words.size());
    for (Word index : wanted.words) list.push_back(tensor(index));
    return list;
  }
};

}  // namespace
