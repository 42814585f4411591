// The back-end contract, handed on to Python functions. That is how Triton kernels are launched.
// Each takes a record of fastreg/_kernels/triton, in which an array is a pointer() or None.
#include "ops/python_backend.h"

#include <torch/csrc/utils/pybind.h>

#include "ops/backends.h"
#include "ops/epilogue.h"
#include "ops/optimizer_table.h"

namespace fastreg::ops {
namespace python_backend {

namespace py = pybind11;
using namespace pybind11::literals;

py::handle launchers;  // a module, which is never released

py::object pointer(const void* address, const char* dtype) {
  if (!address) return py::none();
  return launchers.attr("pointer")(reinterpret_cast<intptr_t>(address), dtype);
}

py::object pointer(Array array) {
  constexpr const char* kNames[] = {"float32", "float64", "bfloat16", "float16"};
  return pointer(array.data, kNames[static_cast<int>(array.dtype)]);
}

py::object axis(Axis a) { return launchers.attr("axis")(a.size, a.stride); }

// Python compares interned strings by their addresses, as when it matches keywords.
py::str interned(const char* text) {
  return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(text));
}

// One of the launchers' named tuples.
py::object record(const char* type, std::initializer_list<py::arg_v> fields) {
  py::dict keywords;
  for (const py::arg_v& field : fields) keywords[interned(field.name)] = field.value;
  return launchers.attr(type)(**keywords);
}

// `drops` says whether the pass multiplies by the mask's bits.
template <class Arguments>
py::object epilogue(const Arguments& a, bool drops) {
  const Threshold threshold(a.mask.p);
  return record(
      "Epilogue",
      {"ACTIVATION"_a = interned(Epilogue::kNames[a.activation.kind].data()),
       "slope"_a = a.activation.slope, "mask"_a = pointer(a.mask.bits, "uint8"), "DROPS"_a = drops,
       "key"_a = pointer(a.mask.key, "int64"), "high"_a = threshold.high, "low"_a = threshold.low,
       "scale"_a = keep_scale(a.mask.p), "path"_a = pointer(a.path.uniform, "float32"),
       "samples"_a = axis(a.path.samples), "path_p"_a = a.path.p, "path_scale"_a = a.path.scale});
}

void dropout_forward(const DropoutForward& a, Context&) {
  const py::gil_scoped_acquire gil;
  launchers.attr("dropout_forward")(
      record("DropoutForward",
             {"numel"_a = a.numel, "x"_a = pointer(a.x), "bias"_a = pointer(a.bias),
              "bias_axis"_a = axis(a.bias_axis), "epilogue"_a = epilogue(a, a.mask.p > 0),
              "residual"_a = pointer(a.residual), "y"_a = pointer(a.y)}));
}

void dropout_backward(const DropoutBackward& a, Context&) {
  const py::gil_scoped_acquire gil;
  const py::object call =
      record("DropoutBackward",
             {"numel"_a = a.numel, "x"_a = pointer(a.x), "bias"_a = pointer(a.bias),
              "bias_axis"_a = axis(a.bias_axis), "epilogue"_a = epilogue(a, a.mask.multiplies()),
              "grad_y"_a = pointer(a.grad_y), "grad_x"_a = pointer(a.grad_x)});
  launchers.attr("dropout_backward")(call, pointer(a.grad_bias));
}

py::object batch(const BatchNorm& a, bool drops) {
  return record("Batch",
                {"numel"_a = a.numel, "channels"_a = axis(a.channels), "x"_a = pointer(a.x),
                 "residual"_a = pointer(a.residual), "epilogue"_a = epilogue(a, drops)});
}

py::object norm(const BatchNorm& a) {
  return record("Norm", {"weight"_a = pointer(a.weight), "bias"_a = pointer(a.bias),
                         "saved"_a = pointer(a.statistics)});
}

py::object ranks(const BatchNorm& a) {
  return record("Ranks",
                {"own"_a = pointer(a.cross_rank.own, "float64"),
                 "all"_a = pointer(a.cross_rank.all, "float64"), "size"_a = a.cross_rank.ranks});
}

void batch_norm_forward(const BatchNormForward& a, Context&) {
  const py::gil_scoped_acquire gil;
  const py::object batches = pointer(a.batches, "int64");
  const py::object statistics =
      record("Statistics", {"running_mean"_a = pointer(a.running_mean),
                            "running_var"_a = pointer(a.running_var), "momentum"_a = a.momentum,
                            "averaged_batches"_a = a.cumulative ? batches : py::object(py::none()),
                            "eps"_a = a.eps, "affine"_a = pointer(a.affine)});
  launchers.attr("batch_norm_forward")(
      record("BatchNormForward",
             {"batch"_a = batch(a, a.mask.p > 0), "norm"_a = norm(a), "ranks"_a = ranks(a),
              "training"_a = a.training, "statistics"_a = statistics, "batches"_a = batches,
              "y"_a = pointer(a.y)}));
}

void batch_norm_backward(const BatchNormBackward& a, Context&) {
  const py::gil_scoped_acquire gil;
  const py::object grad = record("Gradients", {"y"_a = pointer(a.grad_y), "x"_a = pointer(a.grad_x),
                                               "residual"_a = pointer(a.grad_residual)});
  launchers.attr("batch_norm_backward")(
      record("BatchNormBackward",
             {"batch"_a = batch(a, a.mask.multiplies()), "norm"_a = norm(a), "ranks"_a = ranks(a),
              "training"_a = a.training, "grad"_a = grad, "grad_weight"_a = pointer(a.grad_weight),
              "grad_bias"_a = pointer(a.grad_bias)}));
}

template <class Rule>
void optimizer_step(const char* name, const OptimizerStep& a) {
  const WordTable table = step_table<Rule>(a);
  const py::gil_scoped_acquire gil;
  const py::object scaling =
      record("Scaling", {"grad_scale"_a = pointer(a.scaling.grad_scale, "float32"),
                         "found_inf"_a = pointer(a.scaling.found_inf, "float32"),
                         "grad_norm"_a = pointer(a.scaling.grad_norm, "float64"),
                         "max_grad_norm"_a = a.scaling.max_grad_norm});
  launchers.attr(name)(table.to_python(), scaling);
}

void sgd_step(const OptimizerStep& a, Context&) { optimizer_step<Sgd>("sgd_step", a); }
void adamw_step(const OptimizerStep& a, Context&) { optimizer_step<AdamW>("adamw_step", a); }

void grad_norm(const GradNorm& a, Context&) {
  const py::gil_scoped_acquire gil;
  launchers.attr("gradient_norm")(gradient_table(a).to_python(), pointer(a.norm, "float64"));
}

void augment(const Augment& a, Context&) {
  const py::gil_scoped_acquire gil;
  const py::object images = a.bytes ? pointer(a.images.data, "uint8") : pointer(a.images);
  const bool has_colour = a.channels == 1 || a.channels == 3;
  const py::object source = record(
      "Source", {"images"_a = images, "draws"_a = pointer(a.draws, "float32"),
                 "channels"_a = a.channels, "source_height"_a = a.source_height,
                 "source_width"_a = a.source_width, "height"_a = a.height, "width"_a = a.width,
                 "CHANNELS"_a = has_colour ? a.channels : 0, "INTERLEAVED"_a = a.interleaved});
  launchers.attr("apply_augment")(
      record("Augment",
             {"source"_a = source, "batch_size"_a = a.count,
              "noise_key"_a = pointer(a.noise_key, "int64"), "mean"_a = pointer(a.mean, "float32"),
              "std"_a = pointer(a.std, "float32"), "out"_a = pointer(a.out)}));
}

constexpr Backend kBackend{dropout_forward,     dropout_backward, batch_norm_forward,
                           batch_norm_backward, sgd_step,         adamw_step,
                           grad_norm,           augment};

}  // namespace python_backend

void use_python_backend(const std::string& device, pybind11::object launchers) {
  python_backend::launchers = launchers.release();
  use_backend(device, &python_backend::kBackend);
}

}  // namespace fastreg::ops
