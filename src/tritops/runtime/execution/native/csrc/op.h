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

// bridge.py lists the dispatch keys in the same order.
struct BackendKey { c10::DeviceType type; c10::DispatchKey key; };
constexpr BackendKey BACKENDS[] = {{c10::kCPU, c10::DispatchKey::CPU}, {c10::kCUDA, c10::DispatchKey::CUDA},
                                   {c10::kXPU, c10::DispatchKey::XPU}, {c10::kPrivateUse1, c10::DispatchKey::PrivateUse1}};

// Made once for an overload on a device type, and never freed.
struct Op {
  c10::OperatorHandle handle;
  Words roles;
  bool convolves, copies, takes_complex;
  Word backend;  // Its place in BACKENDS.
  std::atomic<Word> id;  // Which of bridge.py's targets serves it, or OFF.
  Original original;  // Guarded by the plan cache's mutex. Null for the few kernels that PyTorch lacks on the CPU.
  std::unique_ptr<torch::Library> registration;  // Guarded by `registering`.
};

struct OpTable {
  static constexpr size_t SIZE = 1 << 14;
  std::atomic<Op*> ops[std::size(BACKENDS)][SIZE] = {};  // Open-addressed tables that are read without a mutex.
  std::unordered_map<Word, Op*> installed;
  std::mutex registering;  // Taken before the plan cache's mutex.

  std::atomic<Op*>& entry(const c10::OperatorHandle& handle, Word backend) {
    for (size_t at = hash_address(std::hash<c10::OperatorHandle>()(handle));; at++)
      if (Op* op = ops[backend][at % SIZE]; !op || op->handle == handle) return ops[backend][at % SIZE];
  }
};
OpTable& op_table = *new OpTable;

}  // namespace
