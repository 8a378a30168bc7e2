// Checks that Python objects still hold what they held. lookups.py calls this with the GIL held.

#pragma once

#include "gathering.h"

extern "C" {
_object* PyObject_GetAttr(_object*, _object*);
_object* PyObject_GetItem(_object*, _object*);
ssize_t PyObject_Size(_object*);
int PyErr_ExceptionMatches(_object*);
void PyErr_Clear();
extern _object* PyExc_Exception;
}

namespace {

struct Lookup {
  enum Way : Word { ENTRY, ATTRIBUTE, ITEM, LENGTH } way;
  _object *holder, *key;
  Word expected;  // A length, or an object's address, or 0 for nothing.

  // An interrupt stays raised, and makes it fail.
  bool holds() const {
    if (way == ENTRY) return Word(PyDict_GetItem(holder, key)) == expected;
    if (way == LENGTH) return PyObject_Size(holder) == expected;
    _object* found = way == ATTRIBUTE ? PyObject_GetAttr(holder, key) : PyObject_GetItem(holder, key);
    if (found) Py_DecRef(found);
    else if (PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
    else return false;
    return Word(found) == expected;
  }
};

// Between two calls of a block its objects leave the nearer caches, so later ones are asked for early.
bool all_hold(const Lookup* lookups, size_t count) {
  for (size_t i = 0; i < count; i++) {
    if (i + AHEAD < count) __builtin_prefetch(lookups[i + AHEAD].holder), __builtin_prefetch(lookups[i + AHEAD].key);
    if (!lookups[i].holds()) return false;
  }
  return true;
}

}  // namespace
