// The native executor: a boxed kernel that finds a call's plan and replays it, entering Python only on a miss.
//
// It knows no op. signature.py defines the words built here, plan.py the plans read here, and executor.py is the same
// logic in Python. native.py calls this file through ctypes and is called back through the dispatcher, so it needs
// neither Python's headers nor CUDA's.
//
// No mutex is held across a call into Python, an allocator or another kernel, so none can deadlock with the GIL. Nothing
// is destroyed at exit, when other threads may still be calling.

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/cuda/PhiloxCudaState.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/DynamicCast.h>
#include <pthread.h>
#include <torch/library.h>
#include <torch/version.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "generic.h"

namespace {

enum Tag : Word { NONE, TENSOR, NUMBER, EXACT, INTEGER, LIST, STRING, DEVICE, REFUSED };
enum Refusal : Word { ACCEPTED = -1, BAD_ARGUMENT, BAD_DTYPE, NOT_PLAIN, DEVICES_DIFFER, OVERLAP };
enum Role : Word { ROLE_NUMBER = 1, ROLE_WRITTEN = 2, ROLE_EXACT = 4 };
enum Kind : Word { KIND_BOOL, KIND_INT, KIND_FLOAT };
enum Slot : Word { CONSTANT, ADDRESS, TABLE, INT64, FLOAT32, FLOAT64, RANDOM };

// What native.py provides. The driver's functions are null until a CUDA op is registered.
struct Host {
  Word *counts, *nanoseconds, *timing;
  const double* landmarks;
  Word landmark_count, dtype_mask, copied_mask, cache_words, copies_per_table;
  int (*current_stream)(int device, void** stream);
  at::PhiloxCudaState (*philox_state)(c10::GeneratorImpl*, uint64_t increment);
  int (*cuLaunchKernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
  int (*cuMemcpyHtoDAsync)(Word, const void*, size_t, void*);
  int (*cuStreamIsCapturing)(void*, int*);
  int (*cuCtxGetCurrent)(void**);
  int (*cuCtxPushCurrent)(void*);
  int (*cuCtxPopCurrent)(void**);
};
const Host* host;

// A method of native.py's. Python's exceptions pass through it unchanged.
struct Callback {
  c10::OperatorHandle handle;

  explicit Callback(const char* schema) : handle(define(schema)) {}

  static c10::OperatorHandle define(const char* schema) {
    static auto& library = *new torch::Library(torch::Library::DEF, "tritops_native", std::nullopt, "tritops", 0);
    library.def(schema);
    std::string name(schema, std::strchr(schema, '('));
    return c10::Dispatcher::singleton().findSchemaOrThrow(("tritops_native::" + name).c_str(), "");
  }

  template <class... Arguments>
  Word operator()(Arguments... arguments) const {
    torch::jit::Stack stack{c10::IValue(Word(arguments))...};
    handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    return stack.empty() ? 0 : stack[0].toInt();
  }
};

struct Python {
  Callback plan{"plan(int op, int signature, int length, int reply) -> ()"};
  Callback launch{"launch(int op, int variant, int device, int programs, int words, int length, int stream) -> ()"};
  Callback keep{"keep(int op, int device, int words, int length) -> int"};
  Callback reserve{"reserve(int op, int device, int size) -> int"};
};
const Python* python;

void check_driver(int status) { TORCH_CHECK(status == 0, "tritops: CUDA driver error ", status); }

size_t scatter(uint64_t address) { return address * 0x9E3779B97F4A7C15 >> 32; }

std::string_view bytes_of(const Words& words) {
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(Word)};
}

// ---- Memory for tables

// PyTorch's allocator would put a cached table in whichever graph pool or MemPool is open, so tables have their own. A
// block is reused only on its stream, where a new upload follows the launches that read the last one.
struct TablePool {
  static constexpr size_t CHUNK = 2 << 20, LEAST = 256;
  struct Device { bool cuda; Word index; auto operator<=>(const Device&) const = default; };
  struct Bin { Device device; Word stream; size_t size; auto operator<=>(const Bin&) const = default; };
  struct Unused { Word address = 0; size_t size = 0; };

  std::mutex mutex;
  std::map<Bin, Words> freed;
  std::map<Device, Unused> unused;

  static Bin bin(Device device, void* stream, size_t size) { return {device, Word(stream), std::bit_ceil(std::max(size, LEAST))}; }

  Word take(Word op, const Bin& bin) {
    std::unique_lock lock(mutex);
    if (Words& blocks = freed[bin]; !blocks.empty()) {
      Word address = blocks.back();
      blocks.pop_back();
      return address;
    }
    Unused& rest = unused[bin.device];
    if (rest.size < bin.size) {
      size_t size = std::max(bin.size, CHUNK);
      lock.unlock();
      Word address = python->reserve(op, bin.device.index, size);
      if (size == bin.size) return address;
      lock.lock();
      rest = {address, size};
    }
    rest.size -= bin.size;
    return rest.address + rest.size;
  }

  void give_back(const Bin& bin, Word address) {
    std::lock_guard lock(mutex);
    freed[bin].push_back(address);
  }
};
TablePool& table_pool = *new TablePool;

// ---- Plans

struct Allocation { Word dtype, base, offset; Words shape, strides; };
struct Launch { Word variant, programs, function, context, threads, shared_bytes, scratch_pointers; Words slots; };
enum ResultKind : Word { RESULT_REGISTER, RESULT_LIST, RESULT_INTEGER };
struct Result { Word kind; Words words; };

// Never written after its upload, and used on one stream only.
struct TableCopy {
  Words words;
  TablePool::Bin bin;
  Word address;
  ~TableCopy() { table_pool.give_back(bin, address); }
};
struct Table {
  Words data, slots, runs;
  std::vector<std::shared_ptr<TableCopy>> recent;

  Word run_words() const { return (std::accumulate(runs.begin(), runs.end(), Word(0)) + 1) / 2; }

  Words content(const Words& evaluated) const {
    Words words = data;
    words.resize(data.size() + run_words());
    auto* next = reinterpret_cast<char*>(words.data() + data.size());
    for (int32_t k = 0; k < Word(runs.size()); k++)
      for (Word n = runs[k]; n--; next += sizeof k) std::memcpy(next, &k, sizeof k);
    words.insert(words.end(), evaluated.begin(), evaluated.end());
    return words;
  }
};

struct Plan {
  Words signature;
  Word weight, counter, served, random;
  std::vector<Allocation> allocations;
  std::vector<Table> tables;
  std::vector<Launch> launches;
  std::vector<Result> results;
  Words bumps;

  Plan(Reader in, Word length) : weight(64 + length), counter(in.word()), served(in.word()), random(in.word()) {
    for (Word n = in.word(); n--;) allocations.push_back({in.word(), in.word(), in.word(), in.words(), in.words()});
    for (Word n = in.word(); n--;) weight += tables.emplace_back(Table{in.words(), in.words(), in.words(), {}}).run_words();
    for (Word n = in.word(); n--;)
      launches.push_back({in.word(), in.word(), in.word(), in.word(), in.word(), in.word(), in.word(), in.words()});
    for (Word n = in.word(); n--;) results.push_back({in.word(), in.words()});
    bumps = in.words();
  }
};

using Original = std::shared_ptr<const c10::SafeKernelFunction>;

constexpr Word OFF = -1;

// Made once for an overload on a device type, and never freed.
struct Op {
  c10::OperatorHandle handle;
  Words roles;
  bool convolves, copies, cuda;
  std::atomic<Word> id;  // Which of native.py's targets serves it, or OFF.
  Original original;  // Guarded by the mutex. Null for the few kernels that PyTorch lacks on the CPU.
  std::unique_ptr<torch::Library> registration;  // Guarded by `registering`.
};

using Plans = std::unordered_map<std::string_view, std::shared_ptr<Plan>>;
using Families = std::unordered_map<std::string_view, std::shared_ptr<const Family>>;

struct State {
  static constexpr size_t OPS = 1 << 14;
  std::atomic<Op*> ops[2][OPS] = {};  // On the CPU and on CUDA: open-addressed tables that are read without the mutex.
  std::unordered_map<Word, Op*> installed;
  std::mutex registering, mutex;  // Taken in this order.
  Plans young, old;  // Plans that go unused for a whole generation are dropped, which bounds memory.
  Families families;  // All are dropped when they outgrow one generation.
  Word weight = 0, family_weight = 0;
  size_t seen_once[1 << 12] = {};  // The hashes of recent signatures that a generic plan has served.

  std::atomic<Op*>& entry(const c10::OperatorHandle& handle, bool cuda) {
    for (size_t at = scatter(std::hash<c10::OperatorHandle>()(handle));; at++)
      if (Op* op = ops[cuda][at % OPS]; !op || op->handle == handle) return ops[cuda][at % OPS];
  }
};
State& state = *new State;

// Adds a call's time on the host to its counter, if Python has asked for that.
struct Stopwatch {
  Word began = now(), counter = -1;

  static Word now() { return *host->timing ? std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count() : 0; }

  ~Stopwatch() {
    if (Word ended = began ? now() : 0; ended && counter >= 0) std::atomic_ref(host->nanoseconds[counter]) += ended - began;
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
    if (tag == LIST) remaining += length;
  }
}

// Needs the mutex.
std::shared_ptr<Plan> from_generic_plan(const Op& op, const Words& signature) {
  static Words &key = *new Words, &registers = *new Words, &flat = *new Words;
  family_key(op, signature, key);
  auto found = state.families.find(bytes_of(key));
  if (found == state.families.end() || !found->second->instantiate(signature.data() + 1, registers, flat)) return nullptr;
  return std::make_shared<Plan>(Reader{flat.data()}, flat.size());
}

// Needs the mutex. A shape that never comes again is not worth a place among the exact plans.
bool was_seen_before(const Words& signature) {
  size_t hash = std::hash<std::string_view>()(bytes_of(signature));
  return std::exchange(state.seen_once[hash % std::size(state.seen_once)], hash) == hash;
}

struct Reply {
  std::shared_ptr<Plan> plan;
  std::shared_ptr<Family> family;  // Null unless one of its generic plans covers the signature.
};

// Needs the mutex.
void replace_family(const Op& op, const Words& signature, std::shared_ptr<Family> family) {
  family_key(op, signature, family->key);
  if (auto old = state.families.find(bytes_of(family->key)); old != state.families.end()) {
    state.family_weight -= old->second->weight + signature.size();
    state.families.erase(old);
  }
  if (state.family_weight > host->cache_words) state.families.clear(), state.family_weight = 0;
  state.family_weight += family->weight + signature.size();
  state.families.emplace(bytes_of(family->key), family);
}

// For a signature that has no young plan. The mutex is released while Python plans.
std::shared_ptr<Plan> find_plan(const Op& op, const Words& signature, std::unique_lock<std::mutex>& lock, Stopwatch& stopwatch) {
  std::shared_ptr<Plan> plan;
  if (auto hit = state.old.find(bytes_of(signature)); hit != state.old.end()) {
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
  if (state.weight > host->cache_words) {
    state.old = std::exchange(state.young, {});
    state.weight = 0;
  }
  state.weight += plan->weight + signature.size();
  return state.young.emplace(bytes_of(plan->signature), plan).first->second;
}

// A plan to replay, or else the kernel to hand the call back to. Either way the call is counted, unless the op is off.
std::pair<std::shared_ptr<Plan>, Original> look_up(const Op& op, const Words& signature, Stopwatch& stopwatch) {
  std::unique_lock lock(state.mutex);
  if (signature[0] == OFF) return {nullptr, op.original};
  auto hit = state.young.find(bytes_of(signature));
  auto plan = hit != state.young.end() ? hit->second : find_plan(op, signature, lock, stopwatch);
  host->counts[stopwatch.counter = plan->counter]++;
  if (plan->served) return {std::move(plan), nullptr};
  return {nullptr, op.original};
}

// ---- Signatures

template <class Context>
bool allows_tf32(Context& context, bool conv) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 10
  return context.float32Precision("cuda", conv ? "conv" : "matmul") == "tf32";
#else
  auto kind = conv ? at::Float32Op::CONV : at::Float32Op::MATMUL;
  return context.float32Precision(at::Float32Backend::CUDA, kind) == at::Float32Precision::TF32;
#endif
}

template <class Tensor>
bool is_plain(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet dressed({Key::Python, Key::ZeroTensor});
  if constexpr (requires { tensor.has_names(); })
    if (tensor.has_names()) return false;
  if (!tensor.key_set().has(Key::Dense) || tensor.key_set().has_any(dressed) || !tensor.has_storage()) return false;
  return !tensor.numel() || tensor.storage().nbytes();
}

// A long list's tensors are cache misses, and each one's storage is another.
void prefetch(c10::ArrayRef<c10::IValue> items, size_t i) {
  if (i + 8 >= items.size() || !items[i + 8].isTensor() || !items[i + 4].isTensor()) return;
  auto* far = reinterpret_cast<const char*>(items[i + 8].unsafeToTensorImpl());
  for (size_t line = 0; line < sizeof(c10::TensorImpl); line += 64) __builtin_prefetch(far + line);
  __builtin_prefetch(items[i + 4].unsafeToTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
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
  bool writes, copies;
  const c10::IValue* generator;  // On the caller's stack, or null.
  Words words;
  std::vector<Operand> tensors;
  std::vector<Number> numbers;
  std::vector<uint32_t> seen;
  std::vector<std::array<Word, 3>> spans;
  Words evaluated;

  void encode(const Op& op, c10::ArrayRef<c10::IValue> arguments, c10::DeviceType type) {
    device_type = type, device = -1, writes = false, copies = op.copies, generator = nullptr;
    tensors.clear(), numbers.clear();
    words = {op.id, 0, 0};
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
      for (size_t i = 0; i < items.size(); i++) {
        prefetch(items, i);
        if (Refusal refusal = add(items[i], role); refusal != ACCEPTED) return refusal;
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

  [[gnu::flatten]] Refusal add_tensor(const at::Tensor& tensor, Word role) {
    auto* impl = tensor.unsafeGetTensorImpl();
    auto dtype = tensor.scalar_type();
    bool written = role & ROLE_WRITTEN, wrapped = impl->is_wrapped_number();
    Word lazy = impl->is_neg() << 1 | impl->is_conj() << 2;
    if (!is_plain(tensor) || (lazy && !copies)) return NOT_PLAIN;
    if (!((copies && !wrapped ? host->copied_mask : host->dtype_mask) >> Word(dtype) & 1))
      return wrapped ? BAD_ARGUMENT : BAD_DTYPE;
    if (wrapped && !tensor.is_cpu()) return BAD_ARGUMENT;  // PyTorch's own pow wraps its base on the device.
    if (!written && (wrapped || (device_type != c10::kCPU && tensor.is_cpu() && !tensor.dim() && !copies))) {
      Kind kind = dtype == c10::kBool ? KIND_BOOL : c10::isFloatingType(dtype) ? KIND_FLOAT : KIND_INT;
      Word integer = kind == KIND_FLOAT ? 0 : c10::fetch_and_cast<Word>(dtype, impl->data());
      add_number({kind, integer, c10::fetch_and_cast<double>(dtype, impl->data())}, role, wrapped ? -1 : Word(dtype));
      return ACCEPTED;
    }
    if (!claim(tensor.device())) return DEVICES_DIFFER;
    Word address = Word(written ? impl->mutable_data() : impl->data());
    writes |= written;
    tensors.emplace_back(impl, address, tensor.numel() ? impl->unsafe_storage().data() : nullptr, written);
    words.push_back(TENSOR | Word(dtype) << 8 | (Word(address % 16 == 0) | lazy) << 16 | tensor.dim() << 24);
    for (Word size : tensor.sizes()) words.push_back(size);
    for (Word stride : tensor.strides()) words.push_back(stride);
    return ACCEPTED;
  }

  // Sorting a long list costs more than its launch, so only tensors that share a storage are sorted.
  void mark_shared_storages() {
    size_t mask = 15;
    while (mask < 2 * tensors.size()) mask = 2 * mask + 1;
    seen.assign(mask + 1, 0);
    for (size_t i = 0; i < tensors.size(); i++) {
      if (!tensors[i].storage) continue;
      size_t at = scatter(uint64_t(tensors[i].storage)) & mask;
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

// ---- Replay

// Calls are recycled, since fresh buffers for a long list would cost page faults every time. A nested call finds the
// spare one taken, and makes its own.
struct Lease {
  static inline thread_local std::unique_ptr<Call> spare;
  std::unique_ptr<Call>& home = spare;
  std::unique_ptr<Call> call = home ? std::move(home) : std::make_unique<Call>();
  ~Lease() { home = std::move(call); }
};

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
      std::lock_guard lock(state.mutex);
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
    std::lock_guard lock(state.mutex);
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

void hand_back(Op& op, Original original, c10::DispatchKeySet keys, torch::jit::Stack* stack);

// It has no state of its own: the dispatcher swaps kernels while other threads run them.
template <c10::DeviceType TYPE>
void kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  Op& op = *state.entry(handle, TYPE == c10::kCUDA);
  std::optional<Lease> lease(std::in_place);
  Call& call = *lease->call;
  Stopwatch stopwatch;
  call.encode(op, torch::jit::last(*stack, op.roles.size()), TYPE);
  auto [plan, original] = look_up(op, call.words, stopwatch);
  if (!plan) {
    lease.reset();
    return hand_back(op, std::move(original), keys, stack);
  }
  Replay replay{*plan, call};
  replay.run();
  c10::SmallVector<c10::IValue, 4> results;
  for (const auto& wanted : plan->results) results.push_back(replay.result(wanted));
  torch::jit::drop(*stack, op.roles.size());
  for (auto& result : results) stack->push_back(std::move(result));
}

// ---- Our place in the dispatcher, by the rules that overrides.py explains

constexpr char NATIVE_KERNEL[] = "tritops in C++";

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

c10::DispatchKey key_of(const Op& op) { return op.cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU; }

// Returns the kernel that was saved before. Dropping that may take the GIL, so the caller does so with no mutex held.
[[nodiscard]] Original register_kernel(Op& op) {
  Original original;
  if (op.handle.hasComputedKernelForDispatchKey(key_of(op)))
    original = std::make_shared<c10::SafeKernelFunction>(op.handle.getComputedKernelForDispatchKey(key_of(op)));
  {
    std::lock_guard lock(state.mutex);
    op.original.swap(original);
  }
  Silence silence;  // Overriding a kernel is the point, and PyTorch warns about it.
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  const auto& name = op.handle.operator_name();
  auto library = std::make_unique<torch::Library>(torch::Library::IMPL, std::string(*name.getNamespace()), key_of(op), NATIVE_KERNEL, 0);
  library->impl(c10::toString(name).c_str(), op.cuda ? torch::CppFunction::makeFromBoxedFunction<&kernel<c10::kCUDA>>()
                                                     : torch::CppFunction::makeFromBoxedFunction<&kernel<c10::kCPU>>());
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
  std::lock_guard lock(state.registering);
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

extern "C" {

void tritops_connect(const Host* provided) {
  host = provided;
  if (python) return;
  python = new Python;
  auto unlock = [] { table_pool.mutex.unlock(), state.mutex.unlock(), state.registering.unlock(); };
  pthread_atfork([] { state.registering.lock(), state.mutex.lock(), table_pool.mutex.lock(); }, unlock, unlock);
}

void tritops_reply(void* address, const Word* plan, Word plan_length, const Word* family, Word family_length) {
  auto& reply = *static_cast<Reply*>(address);
  reply.plan = std::make_shared<Plan>(Reader{plan}, plan_length);
  if (family_length) reply.family = std::make_shared<Family>(Reader{family}, family_length);
}

// Returns null, or what went wrong.
const char* tritops_install(Word id, const char* name, const char* overload, const Word* roles, Word count, bool convolves,
                            bool copies, bool cuda) try {
  auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  Original dropped;
  std::lock_guard lock(state.registering);
  auto& entry = state.entry(handle, cuda);
  if (!entry) entry = new Op{handle, Words(roles, roles + count), convolves, copies, cuda};
  Op& op = *(state.installed[id] = entry);
  op.id = id;
  if (!op.registration) dropped = register_kernel(op);
  return nullptr;
} catch (const std::exception& error) {
  static thread_local std::string message;
  return (message = error.what()).c_str();
}

void tritops_remove(Word id) {
  std::lock_guard lock(state.registering);
  Op& op = *state.installed.at(id);
  op.id = OFF;
  unregister_if_on_top(op);
}

}
