// The Python module. Eager calls come this way, which is a few microseconds shorter than torch.ops.
#include "ops/eager.h"
#include "ops/python_backend.h"
#include "ops/sgd.h"

namespace fastreg::ops {
namespace {

// From fastreg.reference.SgdOptions, a named tuple.
SgdGroup to_group(py::handle o) {
  const auto [lr, momentum, dampening, weight_decay, l1, max_norm, nesterov, maximize, decoupled,
              proximal, kahan] = o.cast<std::tuple<py::object, double, double, double, double,
                                                   double, bool, bool, bool, bool, bool>>();
  const Tensor stored = THPVariable_Check(lr.ptr()) ? THPVariable_Unpack(lr.ptr()) : Tensor();
  const bool on_host = !stored.defined() || stored.is_cpu();  // else reading it here would wait
  return {{on_host ? lr.cast<double>() : 0, momentum, dampening, weight_decay, l1, max_norm,
           nesterov, maximize, decoupled, proximal},
          stored,
          kahan};
}

// Null if the key is absent. A tensor's hash is Python code, in which Ctrl-C can raise.
py::handle find_item(py::handle dict, py::handle key) {
  PyObject* const value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

Tensor tensor_at(py::handle dict, py::handle key) {
  PyObject* const value = dict ? find_item(dict, key).ptr() : nullptr;
  if (!value || value == Py_None) return {};
  TORCH_CHECK_TYPE(THPVariable_Check(value), "fastreg.optim.SGD: ", key.cast<std::string>(),
                   " must be a tensor, got ", Py_TYPE(value)->tp_name);
  return THPVariable_Unpack(value);
}

// Steps each parameter that a kernel covers, and returns the others that have a gradient, each
// with its options. `groups` holds pairs of a parameter list and its options.
py::list step_groups(const py::list& groups, const py::dict& state, const MaybeTensor& grad_scale,
                     const MaybeTensor& found_inf) {
  HANDLE_TH_ERRORS
  const py::str buffer_key("momentum_buffer"), compensation_key("compensation");
  std::vector<SgdGroup> settings;
  settings.reserve(groups.size());  // parameters point into it
  std::vector<SgdParameter> parameters;
  // No Python code may run between the step and the recording of its state, or Ctrl-C could part
  // the two. So missing entries are made beforehand, and merged by their known hashes afterwards.
  std::vector<py::object> entries;
  const py::dict new_entries;
  py::list uncovered;
  for (const py::handle group : groups) {
    const auto [params, options] = group.cast<std::pair<py::object, py::object>>();
    SgdGroup& setting = settings.emplace_back(to_group(options));
    for (const py::handle param : params) {
      TORCH_CHECK_TYPE(THPVariable_Check(param.ptr()),
                       "fastreg.optim.SGD: a parameter must be a tensor");
      const Tensor& tensor = THPVariable_Unpack(param.ptr());
      if (!tensor.grad().defined()) continue;
      py::handle entry = find_item(state, param);
      SgdParameter p{tensor, tensor.grad(), tensor_at(entry, buffer_key),
                     tensor_at(entry, compensation_key), &setting};
      if (!sgd_covers(p)) {
        uncovered.append(py::make_tuple(param, options));
        continue;
      }
      if (!entry && sgd_keeps_state(p)) {
        entry = PyDict_SetDefault(new_entries.ptr(), param.ptr(), py::dict().ptr());
        if (!entry) throw py::error_already_set();
      }
      parameters.push_back(std::move(p));
      entries.push_back(py::reinterpret_borrow<py::object>(entry));
    }
  }

  // A skipped first step must leave no buffer behind, and only the host can decide that.
  const auto starts = [](const SgdParameter& p) {
    return p.group->options.momentum != 0 && !p.buffer.defined();
  };
  if (has(found_inf) && std::any_of(parameters.begin(), parameters.end(), starts) &&
      found_inf->is_nonzero()) {
    return py::list();
  }

  std::vector<std::pair<const void*, const void*>> before;
  before.reserve(parameters.size());
  for (const SgdParameter& p : parameters) {
    before.emplace_back(p.buffer.unsafeGetTensorImpl(), p.compensation.unsafeGetTensorImpl());
  }
  {
    const py::gil_scoped_release release;
    sgd_step(parameters, grad_scale, found_inf);
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    const auto record = [&](const py::str& key, const Tensor& now, const void* was) {
      if (now.unsafeGetTensorImpl() != was) entries[i][key] = now;
    };
    record(buffer_key, parameters[i].buffer, before[i].first);
    record(compensation_key, parameters[i].compensation, before[i].second);
  }
  if (PyDict_Update(state.ptr(), new_entries.ptr()) < 0) throw py::error_already_set();
  return uncovered;
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  define_eager_ops(m);
  m.def("sgd_step", step_groups);
  m.def("use_python_backend", use_python_backend);
  m.def("exclude_gpu", [](uint8_t index) { is_excluded_gpu(index) = true; });
  m.def("load_backend", torch::wrap_pybind_function(load_backend));
}

}  // namespace fastreg::ops
