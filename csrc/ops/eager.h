// How Python calls an op in eager mode. pybind11's dispatch costs as much as a small kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "ops/tensors.h"

namespace fastreg::ops {

namespace py = pybind11;

// An argument of the op whose registered name is the string `op`.
struct Argument {
  PyObject* op;
  size_t index;
  PyObject* object;

  [[noreturn]] void refuse() const {
    const std::string name = py::str(op);
    const auto handle =
        c10::Dispatcher::singleton().findSchemaOrThrow(("fastreg::" + name).c_str(), "");
    const c10::Argument& declared = handle.schema().arguments()[index];
    C10_THROW_ERROR(
        TypeError, c10::str("fastreg.", name, ": ", declared.name(), " must be ",
                            declared.type()->annotation_str(), ", got ", Py_TYPE(object)->tp_name));
  }

  const Tensor& tensor() const {
    if (!THPVariable_CheckExact(object) && !THPVariable_Check(object)) refuse();
    return THPVariable_Unpack(object);
  }

  template <class T>
  T value() const {
    py::detail::make_caster<T> caster;
    if (!caster.load(object, true)) refuse();
    return py::detail::cast_op<T>(caster);
  }

  // What the result refers to lives as long as the object.
  template <class T>
  decltype(auto) as() const {
    if constexpr (std::is_same_v<T, Tensor>) {
      return tensor();
    } else if constexpr (std::is_same_v<T, MaybeTensor>) {
      return object == Py_None ? MaybeTensor() : MaybeTensor(tensor());
    } else if constexpr (std::is_same_v<T, at::IntArrayRef> ||
                         std::is_same_v<T, c10::SymIntArrayRef>) {
      c10::SmallVector<typename T::value_type, 8> values;
      for (const py::handle item : py::tuple(py::reinterpret_borrow<py::object>(object))) {
        values.emplace_back(Argument{op, index, item.ptr()}.value<int64_t>());
      }
      return values;
    } else if constexpr (std::is_same_v<T, std::string_view>) {
      const char* const text = PyUnicode_AsUTF8(object);
      if (!text) throw py::error_already_set();
      return std::string_view(text);
    } else {
      return value<T>();
    }
  }
};

template <auto kOp>
struct Eager;

template <class Result, class... Parameters, Result (*kOp)(Parameters...)>
struct Eager<kOp> {
  static PyObject* call(PyObject* op, PyObject* const* objects, Py_ssize_t count) {
    HANDLE_TH_ERRORS
    TORCH_CHECK_TYPE(count == sizeof...(Parameters), "fastreg: expected ", sizeof...(Parameters),
                     " arguments, got ", count);
    return py::cast(run(op, objects, std::index_sequence_for<Parameters...>{})).release().ptr();
    END_HANDLE_TH_ERRORS
  }

  template <size_t... I>
  static Result run(PyObject* op, PyObject* const* objects, std::index_sequence<I...>) {
    const auto without_gil = [](const auto&... arguments) {
      const py::gil_scoped_release_simple release;
      return kOp(arguments...);
    };
    return without_gil(Argument{op, I, objects[I]}.as<std::decay_t<Parameters>>()...);
  }
};

// Adds a function that takes positional arguments only, and gets `op` as its first.
template <auto kFunction>
void define(py::module_& module, const char* name, const char* op) {
  static PyMethodDef method{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(kFunction)),
                            METH_FASTCALL};
  module.attr(name) =
      py::reinterpret_steal<py::object>(PyCFunction_New(&method, py::str(op).ptr()));
}

// is_routine(x, others): whether nothing is unusual about a call on x and a tuple of tensors and
// Nones. x is dense, floating and on a device with kernels, none is of a subclass, and no tracer,
// mode or transform is active.
inline PyObject* is_routine(PyObject*, PyObject* const* objects, Py_ssize_t count) {
  if (count != 2 || !THPVariable_CheckExact(objects[0]) || !PyTuple_Check(objects[1]))
    Py_RETURN_FALSE;
  for (const py::handle other : py::reinterpret_borrow<py::tuple>(objects[1])) {
    if (!other.is_none() && !THPVariable_CheckExact(other.ptr())) Py_RETURN_FALSE;
  }
  const Tensor& x = THPVariable_Unpack(objects[0]);
  return PyBool_FromLong(
      c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_) &&
      x.key_set().has(c10::DispatchKey::Dense) && kernel_dtype(x.scalar_type()) &&
      has_kernels(x.device()));
}

}  // namespace fastreg::ops
