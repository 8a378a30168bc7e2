// The native executor: a boxed kernel that finds a call's plan and replays it, entering Python only on a miss.
//
// It knows no op. bridge.py calls this file through ctypes and is called back through the dispatcher, so it needs
// neither Python's headers nor a vendor's. The headers beside it are parts of this one translation unit, since each further
// unit would parse PyTorch's headers again while the user waits.
//
// No mutex is held across a call into Python, an allocator or another kernel, so none can deadlock with the GIL. Nothing
// is destroyed at exit, when other threads may still be calling.

#include <pthread.h>

#include "gathering.h"
#include "lookups.h"
#include "registration.h"
#include "replay.h"

namespace {

// Calls are recycled, since fresh buffers for a long list would cost page faults every time. A nested call finds the
// spare one taken, and makes its own.
struct Lease {
  static inline thread_local std::unique_ptr<Call> spare;
  std::unique_ptr<Call>& home = spare;
  std::unique_ptr<Call> call = home ? std::move(home) : std::make_unique<Call>();
  ~Lease() { home = std::move(call); }
};

// Returns the kernel to hand the call back to.
Original refuse_capture(const Op& op, const Plan& plan, Word id) {
  python->count_capture(id);
  std::lock_guard lock(cache.mutex);
  host->counts[plan.counter]--;
  return op.original;
}

// Has Python call the op with other arguments. Returns whether that left a result in their place.
bool call_rewritten(const Op& op, Word id, torch::jit::Stack* stack) {
  auto arguments = c10::ivalue::Tuple::create(torch::jit::last(*stack, op.roles.size()).vec());
  c10::IValue result = python->rewrite.call({id, std::move(arguments)})[0];
  if (result.isNone()) return false;
  torch::jit::drop(*stack, op.roles.size());
  stack->push_back(std::move(result));
  return true;
}

// It has no state of its own: the dispatcher swaps kernels while other threads run them.
void serve(Op& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  std::optional<Lease> lease(std::in_place);
  Call& call = *lease->call;
  Stopwatch stopwatch;
  call.encode(op, bypassed ? OFF : op.id.load(), torch::jit::last(*stack, op.roles.size()));
  auto [plan, original] = look_up(op, call.words, stopwatch);
  if (!plan || plan->rewrites) {
    Word id = call.words[0];
    lease.reset();
    if (plan && call_rewritten(op, id, stack)) return;
    return hand_back(op, std::move(original), keys, stack);
  }
  Replay replay{*plan, call};
  if (!replay.run()) return hand_back(op, refuse_capture(op, *plan, call.words[0]), keys, stack);
  c10::SmallVector<c10::IValue, 4> results;
  for (const auto& wanted : plan->results) results.push_back(replay.result(wanted));
  torch::jit::drop(*stack, op.roles.size());
  for (auto& result : results) stack->push_back(std::move(result));
}

template <Word BACKEND>
void kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  serve(*op_table.entry(handle, BACKEND), keys, stack);
}

const char* message_of(const std::exception& error) {
  static thread_local std::string message;
  return (message = error.what()).c_str();
}

}  // namespace

extern "C" {

void tritops_connect(const Host* provided) {
  host = provided;
  if (python) return;
  python = new Python;
  auto unlock = [] { table_pool.mutex.unlock(), cache.mutex.unlock(), op_table.registering.unlock(); };
  pthread_atfork([] { op_table.registering.lock(), cache.mutex.lock(), table_pool.mutex.lock(); }, unlock, unlock);
}

void tritops_reply(void* address, const Word* plan, Word plan_length, const Word* family, Word family_length) {
  auto& reply = *static_cast<Reply*>(address);
  reply.plan = std::make_shared<Plan>(Reader{plan}, plan_length);
  if (family_length) reply.family = std::make_shared<Family>(Reader{family}, family_length);
}

// Returns null, or what went wrong.
const char* tritops_install(Word id, const char* name, const char* overload, const Word* roles, Word count, bool convolves,
                            bool copies, bool takes_complex, Word backend) try {
  auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  Original dropped;
  std::lock_guard lock(op_table.registering);
  auto& entry = op_table.entry(handle, backend);
  if (!entry) entry = new Op{handle, Words(roles, roles + count), convolves, copies, takes_complex, backend};
  Op& op = *(op_table.installed[id] = entry);
  op.id = id;
  if (!op.registration) dropped = register_kernel(op);
  return nullptr;
} catch (const std::exception& error) {
  return message_of(error);
}

// Starts a kernel outside any plan. Returns null, or what went wrong.
const char* tritops_launch(Kernel* kernel, Word programs, const Word* first, Word count, void* stream) try {
  Words words(first, first + count);
  ContextGuard guard(*kernel->device);
  return launch_natively(*kernel, programs, words, stream) ? nullptr : "the kernel has no launcher";
} catch (const std::exception& error) {
  return message_of(error);
}

bool tritops_add_tensors(BorrowedList* list, _object* tensors) { return list->add_tensors(tensors); }
bool tritops_add_entries(BorrowedList* list, _object* dicts, _object* key) { return list->add_entries(dicts, key); }
Word tritops_add_grads(BorrowedList* list, _object* params) { return list->add_grads(params); }
void tritops_add_list(BorrowedList* list, const BorrowedList* other) { list->add_list(*other); }
void tritops_clear_list(BorrowedList* list) { list->clear(); }
bool tritops_clear_grads(const ObjectLayout* layout, _object* params) { return clear_grads(*layout, params); }

bool tritops_all_hold(const Lookup* lookups, Word count) { return all_hold(lookups, count); }

void tritops_bypass(bool on) { bypassed = on; }

void tritops_remove(Word id) {
  std::lock_guard lock(op_table.registering);
  Op& op = *op_table.installed.at(id);
  op.id = OFF;
  unregister_if_on_top(op);
}

}
