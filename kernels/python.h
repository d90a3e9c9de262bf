// Makes a kernel a Python function. ctypes takes longer over a call's arguments than most kernels
// take over a decoded token. These few functions are of Python's stable ABI, and are declared here
// so that no development headers need be installed.
#pragma once
#include <sys/types.h>

#include <tuple>
#include <utility>
#include <vector>

extern "C" {
struct PyObject;
struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject*, PyObject* const*, ssize_t);
  int flags;
  const char* doc;
};
struct Py_buffer {
  void* buf;
  void* rest[10];
};
extern PyObject _Py_NoneStruct, *PyExc_TypeError;
void PyBuffer_Release(Py_buffer*);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject*, PyObject*);
PyObject* PyErr_Format(PyObject*, const char*, ...);
PyObject* PyErr_Occurred();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
double PyFloat_AsDouble(PyObject*);
long long PyLong_AsLongLong(PyObject*);
void* PyLong_AsVoidPtr(PyObject*);
PyObject* PyObject_CallMethodObjArgs(PyObject*, PyObject*, ...);
int PyObject_CheckBuffer(PyObject*);
int PyObject_GetBuffer(PyObject*, Py_buffer*, int);
PyObject* PyTuple_GetItem(PyObject*, ssize_t);
ssize_t PyTuple_Size(PyObject*);
PyObject* PyUnicode_InternFromString(const char*);
void Py_DecRef(PyObject*);
void Py_IncRef(PyObject*);
}

namespace python {
constexpr int FASTCALL = 0x80;

// Of a tensor, or of a contiguous NumPy array; None is null.
inline void* address(PyObject* tensor) {
  static PyObject* const method = PyUnicode_InternFromString("data_ptr");
  if (tensor == &_Py_NoneStruct || PyErr_Occurred()) return nullptr;
  if (Py_buffer view; PyObject_CheckBuffer(tensor)) {
    if (PyObject_GetBuffer(tensor, &view, 0)) return nullptr;
    PyBuffer_Release(&view);
    return view.buf;
  }
  PyObject* number = PyObject_CallMethodObjArgs(tensor, method, nullptr);
  void* pointer = number ? PyLong_AsVoidPtr(number) : nullptr;
  Py_DecRef(number);
  return pointer;
}

template <class T>
struct Argument {
  T value;
  explicit Argument(PyObject* object) {
    if constexpr (std::is_pointer_v<T>) value = static_cast<T>(address(object));
    else if constexpr (std::is_floating_point_v<T>) value = PyFloat_AsDouble(object);
    else value = PyLong_AsLongLong(object);
  }
  T get() const { return value; }
};

// From a tuple of tensors.
template <class T>
struct Argument<T* const*> {
  std::vector<T*> values;
  explicit Argument(PyObject* tuple) {
    for (ssize_t i = 0, size = PyTuple_Size(tuple); i < size; i++)
      values.push_back(static_cast<T*>(address(PyTuple_GetItem(tuple, i))));
  }
  T* const* get() const { return values.data(); }
};

template <class... T>
PyObject* invoke(void (*kernel)(T...), PyObject* const* objects, ssize_t count) {
  if (count != sizeof...(T))
    return PyErr_Format(PyExc_TypeError, "the kernel takes %zu arguments, not %zd", sizeof...(T), count);
  const std::tuple<Argument<T>...> arguments{Argument<T>(*objects++)...};
  if (PyErr_Occurred()) return nullptr;
  void* thread = PyEval_SaveThread();
  std::apply([&](const auto&... argument) { kernel(argument.get()...); }, arguments);
  PyEval_RestoreThread(thread);
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

template <auto KERNEL>
PyObject* function(const char* name) {
  static PyMethodDef definition = {
      name, [](PyObject*, PyObject* const* objects, ssize_t count) { return invoke(KERNEL, objects, count); },
      FASTCALL, nullptr};
  return PyCFunction_NewEx(&definition, nullptr, nullptr);
}
}  // namespace python

#define EXPORT(name) \
  extern "C" PyObject* python_##name() { return python::function<name>(#name); } \
  extern "C" program::Entry entry_##name() { return program::entry<name>(name); }
