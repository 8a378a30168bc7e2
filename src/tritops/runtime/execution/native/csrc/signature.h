// From a call's arguments to its signature. signature.py defines the words, and builds the same ones.

#pragma once

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/DynamicCast.h>
#include <torch/version.h>

#include <algorithm>
#include <array>

#include "op.h"

namespace {

enum Tag : Word { NONE, TENSOR, NUMBER, EXACT, INTEGER, LIST, STRING, DEVICE, REFUSED, COMPLEX };
enum Refusal : Word { ACCEPTED = -1, BAD_ARGUMENT, BAD_DTYPE, NOT_PLAIN, DEVICES_DIFFER, OVERLAP };
enum Role : Word { ROLE_NUMBER = 1, ROLE_WRITTEN = 2, ROLE_EXACT = 4 };
enum Kind : Word { KIND_BOOL, KIND_INT, KIND_FLOAT };

template <class Context>
bool allows_tf32(Context& context, bool conv) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 10
  return context.float32Precision("cuda", conv ? "conv" : "matmul") == "tf32";
#else
  auto kind = conv ? at::Float32Op::CONV : at::Float32Op::MATMUL;
  return context.float32Precision(at::Float32Backend::CUDA, kind) == at::Float32Precision::TF32;
#endif
}

bool has_plain_keys(const c10::TensorImpl& impl) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet wrapper_keys({Key::Python, Key::ZeroTensor});
  return impl.key_set().has(Key::Dense) && !impl.key_set().has_any(wrapper_keys);
}

template <class Tensor>
bool is_plain(const Tensor& tensor) {
  if constexpr (requires { tensor.has_names(); })
    if (tensor.has_names()) return false;
  if (!has_plain_keys(*tensor.unsafeGetTensorImpl()) || !tensor.has_storage()) return false;
  return !tensor.numel() || tensor.storage().nbytes();
}

Word lazy_bits(const c10::TensorImpl& impl) { return impl.is_neg() << 1 | impl.is_conj() << 2; }

// A long list's tensors are cache misses, and each one's storage is another.
void prefetch(c10::ArrayRef<c10::IValue> items, size_t i) {
  if (i + 16 >= items.size() || !items[i + 16].isTensor() || !items[i + 8].isTensor()) return;
  auto* far = reinterpret_cast<const char*>(items[i + 16].unsafeToTensorImpl());
  for (size_t line = 0; line < sizeof(c10::TensorImpl); line += 64) __builtin_prefetch(far + line);
  auto* storage = reinterpret_cast<const char*>(items[i + 8].unsafeToTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  __builtin_prefetch(storage), __builtin_prefetch(storage + 64);
}

struct Operand {
  c10::TensorImpl* impl;
  Word address;
  const void* storage;
  bool written, shared = false;
  Operand(c10::TensorImpl* impl, Word address, const void* storage = nullptr, bool written = true)
      : impl(impl), address(address), storage(storage), written(written) {}
};

struct Number { Kind kind; Word integer; double real; };

// One call, split into its signature and the registers that a plan reads.
struct Call {
  c10::DeviceType device_type;
  Word device;
  bool writes, copies, takes_complex;
  const c10::IValue* generator;  // On the caller's stack, or null.
  Words words;
  std::vector<Operand> tensors;
  std::vector<Number> numbers;
  std::vector<uint32_t> seen;
  std::vector<std::array<Word, 3>> spans;
  Words evaluated;

  void encode(const Op& op, Word id, c10::ArrayRef<c10::IValue> arguments) {
    device_type = BACKENDS[op.backend].type, device = -1, writes = false, copies = op.copies, generator = nullptr;
    takes_complex = op.takes_complex;
    tensors.clear(), numbers.clear();
    words = {id, 0, 0};
    Refusal refusal = ACCEPTED;
    for (size_t i = 0; i < arguments.size() && refusal == ACCEPTED; i++) refusal = add(arguments[i], op.roles[i]);
    if (refusal == ACCEPTED && writes) refusal = add_aliases();
    if (refusal == ACCEPTED && device < 0) refusal = DEVICES_DIFFER;
    if (refusal != ACCEPTED) return words.resize(3), words.push_back(REFUSED | refusal << 8);
    auto& context = at::globalContext();
    words[1] = context.deterministicAlgorithms() | allows_tf32(context, false) << 1 |
               Word(c10::get_default_dtype_as_scalartype()) << 8;
    if (op.convolves) words[1] |= allows_tf32(context, true) << 2 | context.userEnabledCuDNN() << 3;
    words[2] = device;
  }

  void append(Word first, Word second) { words.push_back(first), words.push_back(second); }

  Refusal add(const c10::IValue& value, Word role) {
    if (value.isTensor() && value.toTensor().defined()) return add_tensor(value.toTensor(), role);
    if (value.isNone() || value.isTensor()) {
      words.push_back(NONE);
    } else if (value.isDouble()) {
      add_number({KIND_FLOAT, 0, value.toDouble()}, role);
    } else if (value.isInt() || value.isBool()) {
      Word integer = value.isInt() ? value.toInt() : value.toBool();
      if (role & ROLE_NUMBER) add_number({value.isInt() ? KIND_INT : KIND_BOOL, integer, double(integer)}, role);
      else append(INTEGER, integer);
    } else if (value.isList()) {
      auto items = value.toListRef();
      words.push_back(LIST | Word(items.size()) << 8);
      for (size_t i = 0; i < items.size();) {
        size_t before = tensors.size();
        if (Refusal refusal = add(items[i++], role); refusal != ACCEPTED) return refusal;
        if (tensors.size() > before) i += add_alike(items.slice(i));
      }
    } else if (value.isString()) {
      words.push_back(STRING | Word(value.toStringRef().size()) << 8);
      for (unsigned char byte : value.toStringRef()) words.push_back(byte);
    } else if (value.isDevice()) {
      if (!claim(value.toDevice())) return DEVICES_DIFFER;
      words.push_back(DEVICE);
    } else if (value.isGenerator()) {
      if (!value.toGenerator().defined()) return BAD_ARGUMENT;
      if (value.toGenerator().device().type() != device_type) return DEVICES_DIFFER;
      generator = &value;
      words.push_back(NONE);
    } else if (value.isComplexDouble() && takes_complex) {
      add_complex(value.toComplexDouble(), role);
    } else {
      return BAD_ARGUMENT;
    }
    return ACCEPTED;
  }

  bool claim(c10::Device other) {
    if (other.type() != device_type) return false;
    if (!other.is_cpu() && !other.has_index()) other = c10::impl::getDeviceGuardImpl(device_type)->getDevice();
    Word index = other.is_cpu() ? 0 : other.index(), previous = std::exchange(device, index);
    return previous < 0 || previous == index;
  }

  void add_number(Number number, Word role, Word host_dtype = -1) {
    if (role & ROLE_EXACT)
      return append(EXACT | number.kind << 8, number.kind == KIND_FLOAT ? bits_of(number.real) : number.integer);
    Word index = std::lower_bound(host->landmarks, host->landmarks + host->landmark_count, number.real) - host->landmarks;
    Word place = std::isnan(number.real) ? 2 * host->landmark_count : 2 * index + (host->landmarks[index] == number.real);
    words.push_back(NUMBER | number.kind << 8 | place << 16 | (host_dtype + 1) << 24);
    numbers.push_back(number);
  }

  [[gnu::noinline]] void add_complex(c10::complex<double> value, Word role, Word host_part = -1) {
    words.push_back(COMPLEX | 2 << 8);
    for (double part : {value.real(), value.imag()}) add_number({KIND_FLOAT, 0, part}, role, host_part);
  }

  [[gnu::flatten]] Refusal add_tensor(const at::Tensor& tensor, Word role) {
    auto* impl = tensor.unsafeGetTensorImpl();
    auto dtype = tensor.scalar_type();
    bool written = role & ROLE_WRITTEN, wrapped = impl->is_wrapped_number();
    Word lazy = lazy_bits(*impl);
    if (!is_plain(tensor) || (lazy && !copies)) return NOT_PLAIN;
    if (!((takes_complex || (copies && !wrapped) ? host->copied_mask : host->dtype_mask) >> Word(dtype) & 1))
      return wrapped ? BAD_ARGUMENT : BAD_DTYPE;
    if (wrapped && !tensor.is_cpu()) return BAD_ARGUMENT;  // PyTorch's own pow wraps its base on the device.
    if (!written && (wrapped || (device_type != c10::kCPU && tensor.is_cpu() && !tensor.dim() && !copies))) {
      if (c10::isComplexType(dtype)) {
        Word host_part = wrapped ? -1 : Word(c10::toRealValueType(dtype));
        add_complex(c10::fetch_and_cast<c10::complex<double>>(dtype, impl->data()), role, host_part);
        return ACCEPTED;
      }
      Kind kind = dtype == c10::kBool ? KIND_BOOL : c10::isFloatingType(dtype) ? KIND_FLOAT : KIND_INT;
      Word integer = kind == KIND_FLOAT ? 0 : c10::fetch_and_cast<Word>(dtype, impl->data());
      add_number({kind, integer, c10::fetch_and_cast<double>(dtype, impl->data())}, role, wrapped ? -1 : Word(dtype));
      return ACCEPTED;
    }
    if (!claim(tensor.device())) return DEVICES_DIFFER;
    Word address = Word(written ? impl->mutable_data() : impl->data());
    writes |= written;
    tensors.emplace_back(impl, address, tensor.numel() ? impl->unsafe_storage().data() : nullptr, written);
    add_layout(*impl, TENSOR | Word(dtype) << 8 | lazy << 16, address);
    return ACCEPTED;
  }

  // Adds the first items for as long as they are of the last tensor's kind, which spares them add_tensor's checks.
  [[gnu::flatten]] size_t add_alike(c10::ArrayRef<c10::IValue> items) {
    const auto& model = *tensors.back().impl;
    const auto keys = model.key_set();
    const auto dtype = model.dtype();
    const auto where = model.device();
    const bool written = tensors.back().written;
    const Word itemsize = dtype.itemsize(), kind = TENSOR | Word(dtype.toScalarType()) << 8 | lazy_bits(model) << 16;
    for (size_t i = 0; i < items.size(); i++) {
      prefetch(items, i);
      if (!items[i].isTensor()) return i;
      auto* impl = items[i].unsafeToTensorImpl();
      auto* storage = impl->unsafe_storage().unsafeGetStorageImpl();
      if (impl->key_set() != keys || impl->dtype() != dtype || impl->device() != where || impl->is_wrapped_number()) return i;
      if (!storage || !impl->numel() || !storage->nbytes()) return i;
      const void* first = written ? storage->mutable_data() : storage->data();
      Word address = Word(first) + impl->storage_offset() * itemsize;
      tensors.emplace_back(impl, address, first, written);
      add_layout(*impl, kind, address);
    }
    return items.size();
  }

  void add_layout(const c10::TensorImpl& impl, Word kind, Word address) {
    auto sizes = impl.sizes();
    words.push_back(kind | Word(address % 16 == 0) << 16 | Word(sizes.size()) << 24);
    for (Word size : sizes) words.push_back(size);
    for (Word stride : impl.strides()) words.push_back(stride);
  }

  // Sorting a long list costs more than its launch, so only tensors that share a storage are sorted.
  void mark_shared_storages() {
    size_t mask = 15;
    while (mask < 2 * tensors.size()) mask = 2 * mask + 1;
    seen.assign(mask + 1, 0);
    for (size_t i = 0; i < tensors.size(); i++) {
      if (!tensors[i].storage) continue;
      size_t at = hash_address(uint64_t(tensors[i].storage)) & mask;
      while (seen[at] && tensors[seen[at] - 1].storage != tensors[i].storage) at = (at + 1) & mask;
      if (seen[at]) tensors[i].shared = tensors[seen[at] - 1].shared = true;
      else seen[at] = i + 1;
    }
  }

  Refusal add_aliases() {
    mark_shared_storages();
    spans.clear();
    for (size_t i = 0; i < tensors.size(); i++) {
      if (!tensors[i].shared) continue;
      auto* impl = tensors[i].impl;
      Word extent = 1;
      for (Word d = 0; d < impl->dim(); d++) extent += (impl->sizes()[d] - 1) * impl->strides()[d];
      spans.push_back({tensors[i].address, tensors[i].address + extent * Word(impl->itemsize()), Word(i)});
    }
    if (!std::is_sorted(spans.begin(), spans.end())) std::sort(spans.begin(), spans.end());
    for (size_t first = 0, last; first < spans.size(); first = last) {
      Word end = spans[first][1];
      bool written = false;
      for (last = first; last < spans.size() && spans[last][0] < end; last++) {
        end = std::max(end, spans[last][1]);
        written |= tensors[spans[last][2]].written;
      }
      if (last - first < 2 || !written) continue;
      if (spans[first][0] != spans[last - 1][0] || spans[first][1] != spans[last - 1][1]) return OVERLAP;
      for (size_t i = first; i < last; i++) append(spans[i][2], spans[first][2]);
    }
    return ACCEPTED;
  }
};

// The signature with zeros where `size_positions` in signature.py says. Here it begins with the op.
void family_key(const Op& op, const Words& signature, Words& key) {
  key = signature;
  for (size_t at = 3, remaining = op.roles.size(); remaining-- && at < key.size();) {
    Word word = key[at++], tag = word & 0xFF, length = word >> 8;
    Word following = tag == TENSOR ? 2 * (word >> 24) : tag == STRING ? length : tag == INTEGER || tag == EXACT;
    if (tag == TENSOR || tag == INTEGER || (tag == EXACT && length == KIND_INT)) std::fill_n(key.begin() + at, following, 0);
    at += following;
    if (tag == LIST || tag == COMPLEX) remaining += length;
  }
}

}  // namespace
