// Runs a plan for one call: allocates, places its tables and launches. executor.py is the same logic in Python.

#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>

#include "plan_cache.h"

namespace {

struct Replay {
  Plan& plan;
  Call& call;
  c10::Device where{call.device_type, c10::DeviceIndex(call.device_type == c10::kCPU ? -1 : call.device)};
  Word op = call.words[0];
  const DeviceApi* device = plan.launches.empty() ? nullptr : plan.launches[0].kernel->device;
  void* stream = nullptr;
  int captured = 0;
  c10::SmallVector<at::Tensor, 6> owned;
  c10::SmallVector<std::shared_ptr<TableCopy>, 4> copies;  // Another thread may evict one before our launch is queued.
  c10::SmallVector<Word, 4> tables;
  Word random[4] = {};  // As Builder.random_state describes it.

  // Returns false, with nothing done, if the graph that is being captured cannot hold the plan.
  bool run() {
    c10::OptionalDeviceGuard device_guard;
    if (!where.is_cpu() && c10::impl::getDeviceGuardImpl(where.type())->getDevice() != where) device_guard.reset_device(where);
    if (device) stream = current_stream(*device, where, op);
    if (stream && !device->is_capturing && (plan.random || !plan.tables.empty())) {  // The null stream is never captured.
      captured = python->capturing(op);
      if (captured && (!plan.tables.empty() || device->matches_random)) return false;
    }
    for (Word index : plan.bumps) call.tensors[index].impl->bump_version();
    for (const auto& allocation : plan.allocations) allocate(allocation);
    if (!device) return true;
    ContextGuard context_guard(*device);
    if (stream && device->is_capturing && !plan.tables.empty()) check_driver(device->is_capturing(stream, &captured));
    if (plan.random) draw();
    for (auto& table : plan.tables) tables.push_back(place(table));
    if (device->queues_work) python->stream(op, call.device);
    for (const auto& launch : plan.launches) start(launch);
    return true;
  }

  void allocate(const Allocation& wanted) {
    owned.push_back(where.is_cpu() || where.is_cuda() ? make_directly(wanted) : make_by_plugin(wanted));
    call.tensors.emplace_back(owned.back().unsafeGetTensorImpl(), Word(owned.back().const_data_ptr()));
  }

  at::TensorBase make_directly(const Allocation& wanted) const {
    auto dtype = c10::ScalarType(wanted.dtype);
    c10::DispatchKeySet keys(where.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    if (wanted.base < 0) {
      auto* allocator = where.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
      return at::detail::empty_strided_generic(wanted.shape, wanted.strides, allocator, keys, dtype);
    }
    c10::Storage storage = call.tensors[wanted.base].impl->storage();
    auto view = at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype));
    view.unsafeGetTensorImpl()->set_sizes_and_strides(wanted.shape, wanted.strides, wanted.offset);
    return view;
  }

  // A plugin may have its own classes of tensor and storage.
  at::TensorBase make_by_plugin(const Allocation& wanted) const {
    auto options = c10::TensorOptions(c10::ScalarType(wanted.dtype)).device(where);
    if (wanted.base < 0) return at::empty_strided(wanted.shape, wanted.strides, options);
    return at::empty_strided({0}, {1}, options).set_(call.tensors[wanted.base].impl->storage(), wanted.offset, wanted.shape, wanted.strides);
  }

  // Take a range of Philox offsets as PyTorch's kernels do. A generator whose offset is out of reach draws a seed instead.
  void draw() {
    auto given = call.generator ? std::optional(call.generator->toGenerator()) : std::nullopt;
    if (!device->generator || (captured && !device->philox_state)) {
      allocate({Word(c10::kLong), -1, 0, {}, {}});
      random[2] = Word(owned.back().random_(given).const_data_ptr());
      return;
    }
    c10::GeneratorImpl* generator = given ? given->unsafeGetGeneratorImpl() : device->generator;
    std::lock_guard lock(generator->mutex_);
    if (!device->philox_state) {
      random[0] = generator->current_seed(), random[1] = generator->get_offset();
      return generator->set_offset(random[1] + plan.random);
    }
    at::PhiloxCudaState philox = device->philox_state(generator, plan.random);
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
    if (captured) return python->keep(op, call.device, content.data(), content.size());
    auto bin = TablePool::bin({where.type(), call.device}, stream, bytes_of(content).size());
    auto copy = copies.emplace_back(new TableCopy{words, bin, table_pool.take(op, bin)});
    upload(copy->address, content);
    std::shared_ptr<TableCopy> evicted;
    std::lock_guard lock(cache.mutex);
    table.recent.insert(table.recent.begin(), copy);
    if (Word(table.recent.size()) > host->copies_per_table) {
      evicted = std::move(table.recent.back());
      table.recent.pop_back();
    }
    return copy->address;
  }

  void upload(Word address, const Words& content) {
    constexpr size_t PIECE = 64 << 10;  // NVIDIA's driver queues this much pageable memory without waiting for the stream.
    if (!device->upload) {
      auto restore = c10::make_scope_exit([before = std::exchange(bypassed, true)] { bypassed = before; });
      python->write(op, call.device, address, content.data(), content.size());
      return;
    }
    std::string_view bytes = bytes_of(content);
    for (size_t at = 0; at < bytes.size(); at += PIECE)
      check_driver(device->upload(address + at, &bytes[at], std::min(PIECE, bytes.size() - at), stream));
  }

  void start(const Launch& launch) {
    Words& words = evaluate(launch.slots);
    if (!launch_natively(*launch.kernel, launch.programs, words, stream))
      python->launch(op, launch.variant, call.device, launch.programs, words.data(), words.size(), stream);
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
