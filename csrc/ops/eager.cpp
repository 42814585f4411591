#include "ops/eager.h"

namespace fastreg::ops {
namespace eager {

py::object to_python(const c10::IValue& value) {
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isIntList()) return py::cast(value.toIntVector());
  TORCH_INTERNAL_ASSERT(value.isNone(), "a default of an unknown type: ", value);
  return py::none();
}

bool is_subclass_of_tensor(PyObject* object) {
  return !THPVariable_CheckExact(object) &&
         PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

// routine_kernel(op, x, others): the op's function if nothing is unusual about a call on x and a
// tuple of other arguments, and else None. x is then dense, floating and on a device with the
// kernel, no tensor is of a subclass, and no tracer, mode or transform is active.
PyObject* routine_kernel(PyObject*, PyObject* const* given, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  if (count != 3 || !THPVariable_CheckExact(given[1]) || !PyTuple_Check(given[2])) Py_RETURN_NONE;
  for (const py::handle other : py::reinterpret_borrow<py::tuple>(given[2])) {
    if (!other.is_none() && is_subclass_of_tensor(other.ptr())) Py_RETURN_NONE;
  }
  const EagerOp& op = EagerOp::named(given[0]);
  const Tensor& x = THPVariable_Unpack(given[1]);
  const bool routine =
      c10::default_included_set.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_) &&
      x.key_set().has(c10::DispatchKey::Dense) && kernel_dtype(x.scalar_type()) &&
      op.has_kernel(x.device());
  return Py_NewRef(routine ? op.function : Py_None);
  END_HANDLE_TH_ERRORS
}

}  // namespace eager

std::list<EagerOp>& EagerOp::all() {
  static auto* const ops = new std::list<EagerOp>;
  return *ops;
}

const EagerOp& EagerOp::named(py::handle name) {
  Py_ssize_t length = 0;
  const char* const text = PyUnicode_AsUTF8AndSize(name.ptr(), &length);
  if (!text) throw py::error_already_set();
  const auto found = std::ranges::find(all(), std::string_view(text, length), &EagerOp::name);
  TORCH_CHECK_VALUE(found != all().end(), "fastreg has no op ", text);
  return *found;
}

void EagerOp::add_to(py::module_& module) {
  for (const c10::Argument& argument : find_op(schema_name).schema().arguments()) {
    const std::optional<c10::IValue>& value = argument.default_value();
    keywords.push_back(PyUnicode_InternFromString(argument.name().c_str()));
    defaults.push_back(value ? eager::to_python(*value).release().ptr() : nullptr);
  }
  function = PyCFunction_New(&method, nullptr);
  module.attr(name.c_str()) = py::handle(function);
}

void EagerOp::bind(PyObject* const* given, size_t positional, PyObject* names,
                   PyObject** values) const {
  const size_t count = keywords.size();
  TORCH_CHECK_TYPE(positional <= count, "fastreg.", name, " takes ", count, " arguments, got ",
                   positional);
  std::copy_n(given, positional, values);
  std::copy(defaults.begin() + positional, defaults.end(), values + positional);
  const auto first = keywords.begin() + positional;
  auto found = first;
  for (Py_ssize_t k = 0; names && k < PyTuple_GET_SIZE(names); ++k) {
    PyObject* const keyword = PyTuple_GET_ITEM(names, k);
    // Keywords are nearly always interned, and in the schema's order.
    found = std::find(found, keywords.end(), keyword);
    if (found == keywords.end()) {
      found = std::find_if(first, keywords.end(), [&](PyObject* known) {
        return known == keyword || PyUnicode_Compare(known, keyword) == 0;
      });
    }
    TORCH_CHECK_TYPE(found != keywords.end(), "fastreg.", name, " got an unexpected argument ",
                     PyUnicode_AsUTF8(keyword));
    values[found - keywords.begin()] = given[positional + k];
  }
  const size_t missing = std::find(values, values + count, nullptr) - values;
  TORCH_CHECK_TYPE(missing == count, "fastreg.", name, " needs the argument ",
                   PyUnicode_AsUTF8(keywords[missing]));
}

void EagerOp::refuse(size_t index, PyObject* object) const {
  const c10::Argument& declared = find_op(schema_name).schema().arguments()[index];
  const c10::TypePtr optional = declared.type()->cast<c10::OptionalType>();
  const std::string type = (optional ? optional->containedType(0) : declared.type())->str();
  const std::string expected = type == "Tensor" ? "a tensor" : "of type " + type;
  C10_THROW_ERROR(TypeError, c10::str("fastreg.", schema_name, ": ", declared.name(), " must be ",
                                      expected, ", got ", Py_TYPE(object)->tp_name));
}

void define_eager_ops(py::module_& module) {
  for (EagerOp& op : EagerOp::all()) op.add_to(module);
  static PyMethodDef routine{"routine_kernel", as_method(eager::routine_kernel), METH_FASTCALL};
  module.attr(routine.ml_name) = py::handle(PyCFunction_New(&routine, nullptr));
  module.def("has_kernel", [](py::handle op, c10::Device device) {
    return EagerOp::named(op).has_kernel(device);
  });
}

}  // namespace fastreg::ops
