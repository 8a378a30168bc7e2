// Starts a compiled kernel through its vendor's driver, or through the launcher that Triton has built for it.

#pragma once

#include <c10/util/ScopeExit.h>

#include <bit>

#include "device.h"

// These belong to Python's stable ABI, so its headers are not needed.
extern "C" {
struct _object;
int PyGILState_Ensure();
void PyGILState_Release(int);
void Py_IncRef(_object*);
void Py_DecRef(_object*);
_object* PyLong_FromLongLong(long long);
_object* PyLong_FromUnsignedLongLong(unsigned long long);
_object* PyFloat_FromDouble(double);
_object* PyTuple_New(ssize_t);
int PyTuple_SetItem(_object*, ssize_t, _object*);
_object* PyObject_Call(_object*, _object*, _object*);
void PyErr_Fetch(_object**, _object**, _object**);
void PyErr_NormalizeException(_object**, _object**, _object**);
int PyException_SetTraceback(_object*, _object*);
}

namespace {

enum Launcher : Word { BY_PYTHON, BY_TRITON, BY_DRIVER };

// A compiled kernel on one device. Python never frees it, and changes `launcher` at most once, after the other fields.
struct Kernel {
  const DeviceApi* device;
  Word launcher;
  void* function;
  Word threads, shared_bytes, scratch_pointers, cluster_cores, cluster_programs;
  _object* triton_launcher;
  const Word* triton_arguments;
};

void launch_by_driver(const Kernel& kernel, Word programs, Words& words, void* stream) {
  words.resize(words.size() + kernel.scratch_pointers);
  c10::SmallVector<void*, 96> pointers;
  for (Word& word : words) pointers.push_back(&word);  // A 32-bit parameter reads the low half.
  const DeviceApi& device = *kernel.device;
  if (device.launch)
    return check_driver(device.launch(kernel.function, programs, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes, stream,
                                      pointers.data(), nullptr));
  bool fills_clusters = programs <= kernel.cluster_programs && programs % kernel.cluster_cores == 0;
  check_driver(device.invoke(kernel.function, programs * kernel.threads, 1, 1, fills_clusters ? kernel.cluster_cores : kernel.threads,
                             0, stream, pointers.data(), nullptr));
}

// Builds one launch's Python arguments from the pairs of a kind and a value that arguments.py has written.
struct Arguments {
  enum Kind : Word { TUPLE, OBJECT, PROGRAMS, STREAM, ADDRESS, INT32, INT64, FLOAT32, FLOAT64 };
  const Word *pair, *word;
  Word programs;
  void* stream;

  // A new reference, or null with a Python exception set.
  _object* next() {
    Word kind = *pair++, value = *pair++;
    switch (kind) {
      case OBJECT: return Py_IncRef(reinterpret_cast<_object*>(value)), reinterpret_cast<_object*>(value);
      case PROGRAMS: return PyLong_FromLongLong(programs);
      case STREAM: return PyLong_FromUnsignedLongLong(Word(stream));
      case ADDRESS: return PyLong_FromUnsignedLongLong(*word++);
      case INT32: return PyLong_FromLongLong(int32_t(*word++));
      case INT64: return PyLong_FromLongLong(*word++);
      case FLOAT32: return PyFloat_FromDouble(std::bit_cast<float>(int32_t(*word++)));
      case FLOAT64: return PyFloat_FromDouble(std::bit_cast<double>(*word++));
      default: return tuple(value);
    }
  }

  _object* tuple(Word length) {
    _object* items = PyTuple_New(length);
    for (Word i = 0; items && i < length; i++) {
      if (_object* item = next()) PyTuple_SetItem(items, i, item);
      else Py_DecRef(std::exchange(items, nullptr));
    }
    return items;
  }
};

void launch_by_triton(const Kernel& kernel, Word programs, const Words& words, void* stream) {
  auto release = c10::make_scope_exit([state = PyGILState_Ensure()] { PyGILState_Release(state); });
  _object* arguments = Arguments{kernel.triton_arguments, words.data(), programs, stream}.next();
  _object* result = arguments ? PyObject_Call(kernel.triton_launcher, arguments, nullptr) : nullptr;
  Py_DecRef(arguments), Py_DecRef(result);
  if (result) return;
  _object *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback) PyException_SetTraceback(error, traceback);
  auto drop = c10::make_scope_exit([&] { Py_DecRef(type), Py_DecRef(error), Py_DecRef(traceback); });
  python->reraise(error);
}

// Returns false if the kernel can only be started from Python.
bool launch_natively(Kernel& kernel, Word programs, Words& words, void* stream) {
  Word launcher = std::atomic_ref(kernel.launcher).load(std::memory_order_acquire);
  if (launcher == BY_DRIVER) launch_by_driver(kernel, programs, words, stream);
  else if (launcher == BY_TRITON) launch_by_triton(kernel, programs, words, stream);
  return launcher != BY_PYTHON;
}

}  // namespace
