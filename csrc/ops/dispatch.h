// How ops are registered with torch, and how they reach their kernel ops.
//
// A public op checks, draws, calls its kernel op and attaches a backward node. A kernel op arranges
// its inputs, allocates and launches. Tracers see through the first, and record the second.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "ops/eager.h"

namespace fastreg::ops {

// A function as its schema has it. A schema has no structs, so a header that defines one for
// arguments specialises this to spread its fields.
template <auto kFunction>
struct Flat {
  static constexpr auto kFlat = kFunction;
  static constexpr const char* kMoreArguments = "";

  template <class Op, class... Arguments>
  static auto call(const Op& op, Arguments&&... arguments) {
    return op.call(std::forward<Arguments>(arguments)...);
  }
};

struct Schema {
  std::string name;
  const char* arguments;
  const char* results;

  template <auto kFunction>
  std::string text() const {
    return name + "(" + arguments + Flat<kFunction>::kMoreArguments + ") -> " + results;
  }
};

// Defines torch.ops.fastreg.<name>, and the function of that name in the Python module. The op is
// served on the devices that have `kKernel`.
template <auto kFunction, auto kKernel>
void define_op(torch::Library& library, const Schema& schema, std::vector<at::Tag> tags = {}) {
  library.def(schema.text<kFunction>().c_str(), Flat<kFunction>::kFlat, tags);
  define_eager<Flat<kFunction>::kFlat, kKernel>(schema.name, /*schema_name=*/schema.name);
}

// A kernel's result has no history, batch dimension or tangent, so a backward pass that needs one
// runs the reference.
inline bool needs_reference(const Tensor& grad) {
  constexpr c10::DispatchKeySet kTransformed({c10::DispatchKey::Batched,
                                              c10::DispatchKey::FuncTorchBatched,
                                              c10::DispatchKey::FuncTorchGradWrapper});
  return at::GradMode::is_enabled() || grad.key_set().has_any(kTransformed) ||
         grad._fw_grad(0).defined();
}

// One function serves every device, and fake tensors too: it checks and allocates with symbolic
// sizes, and returns before the launch if its input is on the meta device.
template <auto kFunction>
class KernelOp {
  using Signature = std::remove_pointer_t<std::decay_t<decltype(Flat<kFunction>::kFlat)>>;
  using Handle = c10::TypedOperatorHandle<Signature>;

 public:
  static void define(torch::Library& library, const Schema& schema) {
    const char* const name = schema.name.c_str();
    library.def(schema.text<kFunction>().c_str());
    library.impl(name, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                                       TORCH_FN(Flat<kFunction>::kFlat)));
    library.impl(name, torch::dispatch(c10::DispatchKey::Autograd,
                                       torch::autograd::autogradNotImplementedFallback()));
    kernel_ = find(schema.name);
  }

  // Also declares <name>_reference, which the op's description in Python implements.
  static void define_backward(torch::Library& library, Schema schema) {
    define(library, schema);
    schema.name += "_reference";
    library.def(schema.text<kFunction>().c_str());
    reference_ = find(schema.name);
  }

  // Through the dispatcher, where tracers and the profiler see it.
  template <class... Arguments>
  static auto call(Arguments&&... arguments) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const at::NoGradGuard no_grad;
    return Flat<kFunction>::call(*kernel_, std::forward<Arguments>(arguments)...);
  }

  template <class... Arguments>
  static auto call_backward(bool differentiable, Arguments&&... arguments) {
    if (!differentiable) return call(std::forward<Arguments>(arguments)...);
    return Flat<kFunction>::call(*reference_, std::forward<Arguments>(arguments)...);
  }

 private:
  static Handle find(const std::string& name) { return find_op(name).typed<Signature>(); }

  static inline constinit std::optional<Handle> kernel_, reference_;
};

}  // namespace fastreg::ops
