// How ops are registered with torch and reach their kernel ops.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "ops/tensors.h"

namespace fastreg::ops {

// A kernel's result has no history, batch dimension or tangent, so a backward pass that needs one
// runs the reference.
inline bool needs_reference(const Tensor& grad) {
  constexpr c10::DispatchKeySet kTransformed({c10::DispatchKey::Batched,
                                              c10::DispatchKey::FuncTorchBatched,
                                              c10::DispatchKey::FuncTorchGradWrapper});
  return at::GradMode::is_enabled() || grad.key_set().has_any(kTransformed) ||
         grad._fw_grad(0).defined();
}

template <class F>
auto find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<F>();
}

// Kernel ops go through the dispatcher, where tracers and the profiler see them.
template <class Op, class... Args>
auto call_kernel(const Op& op, Args&&... args) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const at::NoGradGuard no_grad;
  return op.call(std::forward<Args>(args)...);
}

template <class Op, class... Args>
auto call_backward(const Op& kernel, const Op& reference, const Tensor& grad, Args&&... args) {
  return needs_reference(grad) ? reference.call(grad, std::forward<Args>(args)...)
                               : call_kernel(kernel, grad, std::forward<Args>(args)...);
}

// One function serves every device, and fake tensors too: it checks and allocates with symbolic
// sizes, and returns before the launch if its input is on the meta device.
template <class F>
void define_kernel(torch::Library& m, const std::string& name, const char* signature, F kernel) {
  m.def((name + signature).c_str());
  m.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, kernel));
  m.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd,
                                       torch::autograd::autogradNotImplementedFallback()));
}

// Also declares `name`_reference, which fastreg/reference/_backward.py implements.
template <class F>
void define_backward(torch::Library& m, const std::string& name, const char* signature, F kernel) {
  define_kernel(m, name, signature, kernel);
  m.def((name + "_reference" + signature).c_str());
}

}  // namespace fastreg::ops
