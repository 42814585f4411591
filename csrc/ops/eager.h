// How Python calls an op in eager mode. pybind11's dispatch costs as much as a small kernel.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "ops/tensors.h"

namespace fastreg::ops {

namespace py = pybind11;

[[noreturn]] inline void refuse(const char* expected, PyObject* got) {
  C10_THROW_ERROR(TypeError,
                  c10::str("fastreg: expected ", expected, ", got ", Py_TYPE(got)->tp_name));
}

// An argument of type T. What it refers to lives as long as the Python object.
template <class T>
decltype(auto) from_python(PyObject* object) {
  if constexpr (std::is_same_v<T, Tensor>) {
    if (!THPVariable_CheckExact(object) && !THPVariable_Check(object)) refuse("a tensor", object);
    return THPVariable_Unpack(object);
  } else if constexpr (std::is_same_v<T, MaybeTensor>) {
    return object == Py_None ? MaybeTensor() : MaybeTensor(from_python<Tensor>(object));
  } else if constexpr (std::is_same_v<T, at::IntArrayRef>) {
    at::DimVector values;
    for (const py::handle value : py::tuple(py::reinterpret_borrow<py::object>(object))) {
      values.push_back(value.cast<int64_t>());
    }
    return values;
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    const char* const text = PyUnicode_AsUTF8(object);
    if (!text) throw py::error_already_set();
    return std::string_view(text);
  } else {
    py::detail::make_caster<T> caster;
    if (!caster.load(object, true)) refuse(py::detail::make_caster<T>::name.text, object);
    return T(py::detail::cast_op<T>(caster));
  }
}

template <auto kOp>
struct Eager;

template <class Result, class... Parameters, Result (*kOp)(Parameters...)>
struct Eager<kOp> {
  static PyObject* call(PyObject*, PyObject* const* objects, Py_ssize_t count) {
    HANDLE_TH_ERRORS
    TORCH_CHECK_TYPE(count == sizeof...(Parameters), "fastreg: expected ", sizeof...(Parameters),
                     " arguments, got ", count);
    const auto without_gil = [](const auto&... arguments) {
      const py::gil_scoped_release_simple release;
      return kOp(arguments...);
    };
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return py::cast(without_gil(from_python<std::decay_t<Parameters>>(objects[I])...));
    }(std::index_sequence_for<Parameters...>{})
               .release()
               .ptr();
    END_HANDLE_TH_ERRORS
  }
};

// Whether nothing is unusual about a call on these tensors, of which all but the first may be None:
// the first is a dense floating one on a device with kernels, none is of a subclass, and no tracer,
// mode or transform is active.
inline PyObject* is_routine(PyObject*, PyObject* const* objects, Py_ssize_t count) {
  const auto plain = [](PyObject* o) { return o == Py_None || THPVariable_CheckExact(o); };
  if (!count || objects[0] == Py_None || !std::all_of(objects, objects + count, plain)) {
    Py_RETURN_FALSE;
  }
  const Tensor& x = THPVariable_Unpack(objects[0]);
  return PyBool_FromLong(
      c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_) &&
      x.key_set().has(c10::DispatchKey::Dense) && kernel_dtype(x.scalar_type()) &&
      backend_for(x.device().type()));
}

}  // namespace fastreg::ops
