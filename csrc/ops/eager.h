// How Python calls an op in eager mode. pybind11's dispatch, or that of torch.ops, costs as much as
// a small kernel. Arguments are given as for torch.ops, by position or name, with the same
// defaults.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <list>

#include "ops/tensors.h"

namespace fastreg::ops {

namespace py = pybind11;

inline c10::OperatorHandle find_op(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("fastreg::" + name).c_str(), "");
}

// A function of the Python module. Its Python objects are never released.
struct EagerOp {
  std::string name;
  std::string schema_name;
  PyMethodDef method;
  bool (*has_kernel)(c10::Device);

  // These are set when the module is imported.
  PyObject* function = nullptr;
  std::vector<PyObject*> keywords;  // interned
  std::vector<PyObject*> defaults;  // null where there is none

  static std::list<EagerOp>& all();
  static const EagerOp& named(py::handle name);
  void add_to(py::module_& module);

  // Sets `values` to the object for each of the schema's arguments.
  void bind(PyObject* const* given, size_t positional, PyObject* names, PyObject** values) const;
  [[noreturn]] void refuse(size_t index, PyObject* object) const;
};

struct Argument {
  const EagerOp& op;
  size_t index;
  PyObject* object;

  const Tensor& tensor() const {
    if (!THPVariable_CheckExact(object) && !THPVariable_Check(object)) op.refuse(index, object);
    return THPVariable_Unpack(object);
  }

  template <class T>
  T value() const {
    py::detail::make_caster<T> caster;
    if (!caster.load(object, true)) op.refuse(index, object);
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

template <auto kFunction>
struct Eager;

template <class Result, class... Parameters, Result (*kFunction)(Parameters...)>
struct Eager<kFunction> {
  static inline constinit const EagerOp* op = nullptr;

  static PyObject* call(PyObject*, PyObject* const* given, Py_ssize_t positional, PyObject* names) {
    HANDLE_TH_ERRORS
    PyObject* values[sizeof...(Parameters)];
    op->bind(given, positional, names, values);
    return py::cast(run(values, std::index_sequence_for<Parameters...>{})).release().ptr();
    END_HANDLE_TH_ERRORS
  }

  template <size_t... I>
  static Result run(PyObject* const* values, std::index_sequence<I...>) {
    const auto without_gil = [](const auto&... arguments) {
      const py::gil_scoped_release_simple release;
      return kFunction(arguments...);
    };
    return without_gil(Argument{*op, I, values[I]}.as<std::decay_t<Parameters>>()...);
  }
};

template <class F>
PyCFunction as_method(F* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function));
}

// The function has the arguments of the registered op `schema_name`.
template <auto kFunction, auto kKernel>
void define_eager(const std::string& name, const std::string& schema_name) {
  EagerOp& op = EagerOp::all().emplace_back();
  op.name = name;
  op.schema_name = schema_name;
  op.method = {op.name.c_str(), as_method(Eager<kFunction>::call), METH_FASTCALL | METH_KEYWORDS};
  op.has_kernel = [](c10::Device device) { return find_backend(device, kKernel) != nullptr; };
  Eager<kFunction>::op = &op;
}

// Adds every op to the module, with `has_kernel` and `routine_kernel`.
void define_eager_ops(py::module_& module);

}  // namespace fastreg::ops
