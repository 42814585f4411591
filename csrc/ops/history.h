// The autograd node of an op with one result, attached once that result is computed.
//
// torch::autograd::Function costs several times a small kernel, in maps, sets and descriptions of
// each input. This does what torch's own nodes do, and no more.
#pragma once

#include <ATen/FuncTorchTLS.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "ops/tensors.h"

namespace fastreg::ops {

using torch::autograd::edge_list;
using torch::autograd::variable_list;

// What a backward pass needs beside tensors. Compiled autograd can hash and pass on an IValue.
using Options = c10::SmallVector<c10::IValue, 16>;

inline bool needs_grad(std::initializer_list<TensorRef> tensors) {
  return at::GradMode::is_enabled() && std::ranges::any_of(tensors, [](TensorRef t) {
           return t->defined() && t->requires_grad();
         });
}

// A forward call that is made during a backward pass repeats an earlier one, as under a checkpoint.
inline bool in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

// A copy of `values` whose gradient goes along `edge`. In a differentiable backward pass it stands
// for an input that was not saved itself, so that it could change meanwhile.
inline Tensor with_gradient_edge(const Tensor& values, const torch::autograd::Edge& edge) {
  Tensor input = values.clone();
  if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(input, edge);
  return input;
}

// A `Pass` has a name, its numbers of inputs and of saved tensors, and
//   backward(grad, wanted, saved, options, edges)
// which returns a gradient for each input. `grad` is undefined if it is zero. `edges` lead to the
// inputs, except under compiled autograd, which has no double backward.
template <class Pass>
class History final : public torch::autograd::Node {
  using Wanted = std::array<bool, Pass::kInputs>;
  using Saved = std::array<MaybeTensor, Pass::kSaved>;

 public:
  static void attach(const Tensor& result, std::array<TensorRef, Pass::kInputs> inputs,
                     std::array<TensorRef, Pass::kSaved> saved, Options&& options) {
    if (const auto& functorch = at::functorch::functorchTLSAccessor()) {
      functorch->checkSupportsCppAutogradFunction();
    }
    edge_list edges(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!inputs[i]->defined()) continue;
      TORCH_CHECK_NOT_IMPLEMENTED(!inputs[i]->_fw_grad(0).defined(), Pass::kName,
                                  " has no forward-mode derivative");
      edges[i] = torch::autograd::impl::gradient_edge(*inputs[i]);
    }
    const auto node = create();
    node->set_next_edges(std::move(edges));
    node->options_ = std::move(options);
    for (size_t i = 0; i < saved.size(); ++i) {
      if (saved[i]->defined()) node->saved_[i] = torch::autograd::SavedVariable(*saved[i], false);
    }
    torch::autograd::set_history(result, node);
    // From torch 2.14 on.
    if constexpr (requires { fire_node_creation_hooks(node); }) fire_node_creation_hooks(node);
  }

  std::string name() const override { return Pass::kName; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& variable : saved_) variable.reset_data();
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& arguments) const override {
    for (const auto& variable : saved_) arguments.collect(variable, false);
    arguments.collect(options_tuple());
  }

  // Puts a call of the backward pass into compiled autograd's graph.
  variable_list apply_with_saved(const variable_list& grads,
                                 torch::dynamo::autograd::SwapSavedVariables& swap) override {
    namespace dynamo = torch::dynamo::autograd;
    for (auto& variable : saved_) swap.before(variable);
    const Saved saved = unpack();
    dynamo::PackedArgs packed;
    packed.pack(wanted());
    for (const MaybeTensor& t : saved) packed.pack(t);
    packed.pack(options_tuple());
    std::vector<at::TypePtr> schema;
    for (const c10::IValue& value : packed.vec()) {
      schema.push_back(value.isTensor() ? at::TensorType::get() : value.type());
    }
    const auto run = [](const variable_list& grads, const std::vector<c10::IValue>& values) {
      dynamo::PackedArgs packed(values);
      const auto wanted = packed.unpack<Wanted>();
      Saved saved;
      for (MaybeTensor& t : saved) t = packed.unpack<MaybeTensor>();
      return Pass::backward(grads[0], wanted, saved, values.back().toTupleRef().elements(),
                            edge_list(Pass::kInputs));
    };
    const auto& compiler = dynamo::getPyCompilerInterface();
    const std::string function =
        compiler->bind_function(swap.get_py_compiler(), typeid(Pass).name(), run, schema,
                                /*is_custom_function=*/true, /*is_traceable=*/false);
    const variable_list results = compiler->call_function(
        swap.get_py_compiler(), "apply_functional", function, grads, packed.vec(),
        dynamo::IValuePacker<std::vector<std::optional<torch::autograd::InputMetadata>>>::pack(
            dynamo::get_input_metadata(next_edges())));
    for (auto& variable : saved_) swap.after(variable);
    return results;
  }

 private:
  // torch 2.11 keeps nodes in shared pointers.
  static auto create() {
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, History>) {
      return c10::make_intrusive<History>();
    } else {
      return std::shared_ptr<History>(new History, [](auto* node) { deleteNode(node); });
    }
  }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    return Pass::backward(grads[0], wanted(), unpack(), options_, next_edges());
  }

  Wanted wanted() const {
    Wanted wanted;
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = task_should_compute_output(i);
    return wanted;
  }

  Saved unpack() const {
    Saved saved;
    for (size_t i = 0; i < saved.size(); ++i) {
      if (Tensor t = saved_[i].unpack(); t.defined()) saved[i] = std::move(t);
    }
    return saved;
  }

  c10::IValue options_tuple() const {
    return c10::ivalue::Tuple::create(std::vector(options_.begin(), options_.end()));
  }

  std::array<torch::autograd::SavedVariable, Pass::kSaved> saved_;
  Options options_;
};

}  // namespace fastreg::ops
