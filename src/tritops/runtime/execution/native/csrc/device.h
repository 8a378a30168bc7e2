// A device, as launchers.py describes it. What its driver does not offer here is done through c10 or in Python.

#pragma once

#include <ATen/cuda/PhiloxCudaState.h>

#include <unordered_map>

#include "host.h"

namespace {

// Any function may be null. cuLaunchKernel, hipModuleLaunchKernel and muLaunchKernel have the type of `launch`, and
// cnInvokeKernel has that of `invoke`.
struct DeviceApi {
  int (*launch)(void* function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                unsigned threads_z, unsigned shared_bytes, void* stream, void** parameters, void** extra);
  int (*invoke)(void* function, unsigned x, unsigned y, unsigned z, int cores, unsigned reserved, void* stream,
                void** parameters, void** extra);
  int (*get_context)(void**);
  int (*set_context)(void*);
  int (*current_stream)(int device, void** stream);
  int (*is_capturing)(void* stream, int* status);
  int (*upload)(Word address, const void* bytes, size_t size, void* stream);
  at::PhiloxCudaState (*philox_state)(c10::GeneratorImpl*, uint64_t increment);
  void* context;
  c10::GeneratorImpl* generator;  // The default one, or null if it has no seed and offset.
  Word matches_random;  // Whether random ops promise PyTorch's numbers.
  Word queues_work;  // Whether the plugin holds work back until it is asked for the stream.
};

void check_driver(int status) { TORCH_CHECK(status == 0, "tritops: the device's driver reported error ", status); }

// A driver launches in the thread's current context, which PyTorch switches lazily. A thread that has none keeps the one
// that it is given here, as it would after any call of the vendor's runtime.
struct ContextGuard {
  const DeviceApi& device;
  void* previous = nullptr;

  explicit ContextGuard(const DeviceApi& device) : device(device) {
    if (!device.context) return;
    check_driver(device.get_context(&previous));
    if (previous == device.context) previous = nullptr;
    else check_driver(device.set_context(device.context));
  }
  ~ContextGuard() {
    if (previous) device.set_context(previous);
  }
};

// The driver's handle of the current stream. c10 knows only the stream's id, so Python is asked once for each.
void* current_stream(const DeviceApi& device, c10::Device where, Word op) {
  void* stream = nullptr;
  if (device.current_stream) {
    check_driver(device.current_stream(where.index(), &stream));
  } else if (!where.is_cpu()) {
    static thread_local std::unordered_map<c10::Stream, Word> handles;
    c10::Stream current = c10::impl::getDeviceGuardImpl(where.type())->getStream(where);
    auto known = handles.find(current);
    stream = reinterpret_cast<void*>(known != handles.end() ? known->second : handles[current] = python->stream(op, where.index()));
  }
  return stream;
}

}  // namespace
