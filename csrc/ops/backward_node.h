// The autograd node of an op, attached once its results are computed.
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

// What a backward pass is called with.
template <size_t kInputs, size_t kSaved>
struct BackwardCall {
  const variable_list& grads;  // of the outputs; undefined where one is zero
  std::array<bool, kInputs> wanted;
  std::array<MaybeTensor, kSaved> saved;
  const edge_list& edges;  // to the inputs. Compiled autograd has none, and no double backward
};

// A `Pass` is a struct of what the backward pass needs beside tensors. It has
//   kName, kOutputs, kInputs and kSaved
//   key(), a tuple of all its fields, by which compiled autograd tells calls apart
//   backward(call), which returns a gradient for each input
template <class Pass>
class BackwardNode final : public torch::autograd::Node {
  using Call = BackwardCall<Pass::kInputs, Pass::kSaved>;
  using Wanted = decltype(Call::wanted);
  using Saved = decltype(Call::saved);

 public:
  // Any input or saved tensor may be absent. A saved one may be an output.
  struct Tensors {
    std::array<TensorRef, Pass::kOutputs> outputs;
    std::array<TensorRef, Pass::kInputs> inputs;
    std::array<TensorRef, Pass::kSaved> saved;
  };

  explicit BackwardNode(Pass&& pass) : pass_(std::move(pass)) {}

  static void attach(Pass&& pass, const Tensors& tensors) {
    const auto& [outputs, inputs, saved] = tensors;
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
    const auto node = create(std::move(pass));
    node->set_next_edges(std::move(edges));
    for (const TensorRef output : outputs) torch::autograd::set_history(*output, node);
    for (size_t i = 0; i < saved.size(); ++i) {
      if (!saved[i]->defined()) continue;
      const bool is_output =
          std::ranges::any_of(outputs, [&](TensorRef t) { return t->is_same(*saved[i]); });
      node->saved_[i] = torch::autograd::SavedVariable(*saved[i], is_output);
      node->is_output_[i] = is_output;
    }
    // From torch 2.14 on.
    if constexpr (requires { fire_node_creation_hooks(node); }) fire_node_creation_hooks(node);
  }

  std::string name() const override { return Pass::kName; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& variable : saved_) variable.reset_data();
  }

  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& arguments) const override {
    for (size_t i = 0; i < saved_.size(); ++i) arguments.collect(saved_[i], is_output_[i]);
    arguments.collect(c10::IValue(pass_.key()));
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
    std::vector<at::TypePtr> schema;
    for (const c10::IValue& value : packed.vec()) {
      schema.push_back(value.isTensor() ? at::TensorType::get() : value.type());
    }
    const auto run = [pass = pass_](const variable_list& grads,
                                    const std::vector<c10::IValue>& values) {
      dynamo::PackedArgs packed(values);
      const auto wanted = packed.unpack<Wanted>();
      Saved saved;
      for (MaybeTensor& t : saved) t = packed.unpack<MaybeTensor>();
      return pass.backward({grads, wanted, std::move(saved), edge_list(Pass::kInputs)});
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
  static auto create(Pass&& pass) {
    if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, BackwardNode>) {
      return c10::make_intrusive<BackwardNode>(std::move(pass));
    } else {
      return std::shared_ptr<BackwardNode>(new BackwardNode(std::move(pass)),
                                           [](auto* node) { deleteNode(node); });
    }
  }

  variable_list apply(variable_list&& grads) override {
    const std::lock_guard lock(mutex_);
    return pass_.backward({grads, wanted(), unpack(), next_edges()});
  }

  Wanted wanted() const {
    Wanted wanted;
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = task_should_compute_output(i);
    return wanted;
  }

  Saved unpack() {
    Saved saved;
    for (size_t i = 0; i < saved.size(); ++i) {
      Tensor t = is_output_[i] ? saved_[i].unpack(getptr()) : saved_[i].unpack();
      if (t.defined()) saved[i] = std::move(t);
    }
    return saved;
  }

  std::array<torch::autograd::SavedVariable, Pass::kSaved> saved_;
  std::array<bool, Pass::kSaved> is_output_{};
  Pass pass_;
};

}  // namespace fastreg::ops
