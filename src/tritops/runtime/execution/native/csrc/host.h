// What bridge.py provides: settings, counters and callbacks into Python.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <atomic>
#include <chrono>

#include "words.h"

namespace {

struct Host {
  Word *counts, *nanoseconds, *timing;
  const double* landmarks;
  Word landmark_count, dtype_mask, copied_mask, cache_words, copies_per_table;
};
const Host* host;

// A method of bridge.py's. Python's exceptions pass through it unchanged.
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
    auto stack = call({c10::IValue(Word(arguments))...});
    return stack.empty() ? 0 : stack[0].toInt();
  }

  torch::jit::Stack call(torch::jit::Stack stack) const {
    handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    return stack;
  }
};

struct Python {
  Callback plan{"plan(int op, int signature, int length, int reply) -> ()"};
  Callback rewrite{"rewrite(int op, Any arguments) -> Tensor?"};
  Callback launch{"launch(int op, int variant, int device, int programs, int words, int length, int stream) -> ()"};
  Callback reraise{"reraise(int error) -> ()"};
  Callback stream{"stream(int op, int device) -> int"};
  Callback capturing{"capturing(int op) -> int"};
  Callback count_capture{"count_capture(int op) -> ()"};
  Callback write{"write(int op, int device, int address, int words, int length) -> ()"};
  Callback keep{"keep(int op, int device, int words, int length) -> int"};
  Callback reserve{"reserve(int op, int device, int size) -> int"};
};
const Python* python;

// While it is set, this thread's calls are the library's own, and go straight to PyTorch uncounted.
thread_local bool bypassed = false;

// Adds a call's time on the host to its counter, if Python has asked for that.
struct Stopwatch {
  Word began = now(), counter = -1;

  static Word now() { return *host->timing ? std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count() : 0; }

  ~Stopwatch() {
    if (Word ended = began ? now() : 0; ended && counter >= 0) std::atomic_ref(host->nanoseconds[counter]) += ended - began;
  }
};

}  // namespace
