// Between a Python optimizer's groups and state, and the step.
#include "ops/optimizer_binding.h"

#include <torch/csrc/utils/pybind.h>

#include "common/adamw.h"
#include "common/sgd.h"
#include "ops/optimizer.h"

namespace fastreg::ops {
namespace optimizer_binding {

namespace py = pybind11;

template <size_t N>
struct Name {
  char text[N];
  constexpr Name(const char (&literal)[N]) { std::copy_n(literal, N, text); }
};

// An attribute, by a name that is made into a Python string only once.
template <Name kName>
py::object field(py::handle record) {
  static const py::handle name = PyUnicode_InternFromString(kName.text);
  return record.attr(name);
}

Tensor tensor_or_undefined(py::handle value) {
  return THPVariable_Check(value.ptr()) ? THPVariable_Unpack(value.ptr()) : Tensor();
}

void read_setting(py::handle value, Setting& setting, StepGroup& group) {
  const Tensor tensor = tensor_or_undefined(value);
  if (tensor.defined()) group.tensor_settings.emplace_back(&setting, tensor);
  const bool on_host = !tensor.defined() || tensor.is_cpu();  // else reading it here would wait
  setting.value = on_host ? value.cast<double>() : 0;
}

// Reads the options that all rules have, and returns the rule's record for it to complete.
template <class Rule>
typename Rule::Options& read_shared(py::handle from, StepGroup& group) {
  const auto options = std::make_shared<typename Rule::Options>();
  read_setting(field<"lr">(from), options->lr, group);
  options->weight_decay = py::cast<double>(field<"weight_decay">(from));
  options->l1 = py::cast<double>(field<"l1">(from));
  options->max_norm = py::cast<double>(field<"max_norm">(from));
  options->maximize = py::cast<bool>(field<"maximize">(from));
  options->decoupled = py::cast<bool>(field<"decoupled">(from));
  options->proximal = py::cast<bool>(field<"proximal">(from));
  group.kahan = py::cast<bool>(field<"kahan">(from));
  group.options = options;
  return *options;
}

constexpr StepRule kSgd{.name = "fastreg.optim.SGD",
                        .kernel = &Backend::sgd_step,
                        .keys = {"momentum_buffer", nullptr, nullptr, "compensation"},
                        .wide_moments = Sgd::kWideMoments};

// From fastreg.reference.SgdOptions.
void read_sgd(py::handle from, StepGroup& group) {
  Sgd::Options& options = read_shared<Sgd>(from, group);
  options.momentum = field<"momentum">(from).cast<double>();
  options.dampening = field<"dampening">(from).cast<double>();
  options.nesterov = field<"nesterov">(from).cast<bool>();
  group.moments = options.momentum != 0;
  group.starts_from_zero = options.dampening == 0;
}

constexpr StepRule kAdamW{
    .name = "fastreg.optim.AdamW",
    .kernel = &Backend::adamw_step,
    .keys = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "compensation", "step"},
    .wide_moments = AdamW::kWideMoments};

// From fastreg.reference.AdamWOptions.
void read_adamw(py::handle from, StepGroup& group) {
  AdamW::Options& options = read_shared<AdamW>(from, group);
  read_setting(field<"beta1">(from), options.beta1, group);
  read_setting(field<"beta2">(from), options.beta2, group);
  options.eps = field<"eps">(from).cast<double>();
  options.amsgrad = field<"amsgrad">(from).cast<bool>();
  group.moments = options.amsgrad ? 3 : 2;
  group.starts_from_zero = true;
}

// From fastreg.optim._scaling.Scaling, or None.
StepScaling read_scaling(py::handle from) {
  if (from.is_none()) return {};
  return {.grad_scale = tensor_or_undefined(field<"grad_scale">(from)),
          .found_inf = tensor_or_undefined(field<"found_inf">(from)),
          .grad_norm = tensor_or_undefined(field<"grad_norm">(from)),
          .max_grad_norm = field<"max_grad_norm">(from).cast<double>()};
}

// Null if the key is absent. A tensor's hash is Python code, in which Ctrl-C can raise.
py::handle find_item(py::handle dict, py::handle key) {
  PyObject* const value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (!value && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

// One optimizer's step, as Python calls it.
class Stepper {
 public:
  Stepper(const StepRule& rule, void (*read_options)(py::handle, StepGroup&))
      : rule_(rule), read_options_(read_options) {
    for (int slot = 0; slot < kStateSlots; ++slot) {
      if (rule.keys[slot]) keys_[slot] = PyUnicode_InternFromString(rule.keys[slot]);
    }
  }

  // Steps each parameter that a kernel covers, and returns the others that have a gradient, each
  // with its options. If there are any, `check_others` sees them before anything is changed.
  // `groups` holds pairs of a parameter list and its options.
  py::list operator()(const py::list& groups, const py::dict& state, py::handle scaling,
                      py::handle check_others) const {
    HANDLE_TH_ERRORS
    std::vector<StepGroup> settings;
    settings.reserve(groups.size());  // parameters point into it
    std::vector<StepParameter> parameters;
    // No Python code may run between the step and the recording of its state, or Ctrl-C could part
    // the two. So missing entries are made beforehand, and merged by their known hashes afterwards.
    std::vector<StateEntry> entries;
    const py::dict new_entries;
    py::list others;
    for (const py::handle group : groups) {
      const auto [params, options] = group.cast<std::pair<py::object, py::object>>();
      read_options_(options, settings.emplace_back());
      for (const py::handle param : params) {
        TORCH_CHECK_TYPE(THPVariable_Check(param.ptr()), rule_.name,
                         ": a parameter must be a tensor");
        const Tensor& tensor = THPVariable_Unpack(param.ptr());
        Tensor grad = tensor.grad();  // a copy, since the Python code below could replace it
        if (!grad.defined()) continue;
        py::handle dict = find_item(state, param);
        StepParameter p{tensor, std::move(grad), read_state(dict), &settings.back()};
        if (!kernel_covers(rule_, p)) {
          others.append(py::make_tuple(param, options));
          continue;
        }
        if (!dict && keeps_state(p)) {
          dict = PyDict_SetDefault(new_entries.ptr(), param.ptr(), py::dict().ptr());
          if (!dict) throw py::error_already_set();
        }
        entries.emplace_back(dict, p);
        parameters.push_back(std::move(p));
      }
    }
    if (!others.empty()) check_others(others);

    const StepScaling scalars = read_scaling(scaling);
    bool stepped;
    {
      const py::gil_scoped_release release;
      stepped = optimizer_step(rule_, parameters, scalars);
    }
    if (!stepped) return py::list();
    for (size_t i = 0; i < parameters.size(); ++i) write_state(parameters[i], entries[i]);
    if (PyDict_Update(state.ptr(), new_entries.ptr()) < 0) throw py::error_already_set();
    return others;
    END_HANDLE_TH_ERRORS_PYBIND
  }

 private:
  // A parameter's dict in the optimizer's state, and the tensors that it held before the step.
  struct StateEntry {
    py::object dict;
    std::array<const void*, kStateSlots> before;

    StateEntry(py::handle dict, const StepParameter& p)
        : dict(py::reinterpret_borrow<py::object>(dict)) {
      std::ranges::transform(p.state, before.begin(), &Tensor::unsafeGetTensorImpl);
    }
  };

  std::array<Tensor, kStateSlots> read_state(py::handle dict) const {
    std::array<Tensor, kStateSlots> state;
    for (int slot = 0; dict && slot < kStateSlots; ++slot) {
      const py::handle value = keys_[slot] ? find_item(dict, keys_[slot]) : py::handle();
      if (!value || value.is_none()) continue;
      TORCH_CHECK_TYPE(THPVariable_Check(value.ptr()), rule_.name, ": ", rule_.keys[slot],
                       " must be a tensor, got ", Py_TYPE(value.ptr())->tp_name);
      state[slot] = THPVariable_Unpack(value.ptr());
    }
    return state;
  }

  void write_state(const StepParameter& p, const StateEntry& entry) const {
    for (int slot = 0; slot < kStateSlots; ++slot) {
      const Tensor& now = p.state[slot];
      if (now.unsafeGetTensorImpl() != entry.before[slot]) entry.dict[keys_[slot]] = now;
    }
  }

  const StepRule& rule_;
  void (*read_options_)(py::handle, StepGroup&);
  std::array<py::handle, kStateSlots> keys_;  // never released
};

// Returns a norm for each device, and the gradients that no kernel covers.
py::tuple norms_of(const py::list& grads) {
  HANDLE_TH_ERRORS
  std::vector<Tensor> tensors;
  py::list others;
  for (const py::handle grad : grads) {
    Tensor tensor = grad.cast<Tensor>();
    if (norm_covers(tensor)) {
      tensors.push_back(std::move(tensor));
    } else {
      others.append(grad);
    }
  }
  {
    const py::gil_scoped_release release;
    tensors = grad_norms(std::move(tensors));
  }
  return py::make_tuple(tensors, others);
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace optimizer_binding

void define_optimizers(pybind11::module_& module) {
  using namespace optimizer_binding;
  module.def("sgd_step", Stepper(kSgd, read_sgd));
  module.def("adamw_step", Stepper(kAdamW, read_adamw));
  module.def("grad_norms", norms_of);
}

}  // namespace fastreg::ops
