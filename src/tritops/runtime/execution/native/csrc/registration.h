// Our place in PyTorch's dispatcher, by the rules that dispatch/overrides.py explains.

#pragma once

#include "plan_cache.h"

namespace {

template <Word BACKEND>
void kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack);

constexpr char NATIVE_KERNEL[] = "tritops in C++";

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

c10::DispatchKey key_of(const Op& op) { return BACKENDS[op.backend].key; }

template <Word BACKEND = 0>
torch::CppFunction kernel_for(Word backend) {
  if constexpr (BACKEND + 1 < std::size(BACKENDS))
    if (backend != BACKEND) return kernel_for<BACKEND + 1>(backend);
  return torch::CppFunction::makeFromBoxedFunction<&kernel<BACKEND>>();
}

// Returns the kernel that was saved before. Dropping that may take the GIL, so the caller does so with no mutex held.
[[nodiscard]] Original register_kernel(Op& op) {
  Original original;
  if (op.handle.hasComputedKernelForDispatchKey(key_of(op)))
    original = std::make_shared<c10::SafeKernelFunction>(op.handle.getComputedKernelForDispatchKey(key_of(op)));
  {
    std::lock_guard lock(cache.mutex);
    op.original.swap(original);
  }
  Silence silence;  // Overriding a kernel is the point, and PyTorch warns about it.
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  const auto& name = op.handle.operator_name();
  auto library = std::make_unique<torch::Library>(torch::Library::IMPL, std::string(*name.getNamespace()), key_of(op), NATIVE_KERNEL, 0);
  library->impl(c10::toString(name).c_str(), kernel_for(op.backend));
  op.registration = std::move(library);
  return original;
}

bool unregister_if_on_top(Op& op) {
  if (!op.registration) return false;
  if (op.handle.getComputedKernelForDispatchKey(key_of(op)).debug().find(NATIVE_KERNEL) == std::string::npos) return false;
  op.registration.reset();
  return true;
}

// The kernel below ours, now that `invalid` has been removed.
Original renew(Op& op, const Original& invalid) {
  Original dropped;
  std::lock_guard lock(op_table.registering);
  if (op.original == invalid && unregister_if_on_top(op)) dropped = register_kernel(op);
  return op.original;
}

void hand_back(Op& op, Original original, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(original, op.handle.operator_name(), " has no kernel for this call on ", key_of(op));
  size_t arguments = stack->size();
  try {
    return original->callBoxed(op.handle, keys, stack);
  } catch (const c10::Error& error) {  // An invalidated kernel refuses before it touches the stack.
    if (error.msg() != "SafeKernelFunction has been invalidated " + original->debug() || stack->size() != arguments) throw;
    Original next = renew(op, original);
    if (next == original) throw;
    original = std::move(next);
  }
  hand_back(op, std::move(original), keys, stack);
}

}  // namespace
