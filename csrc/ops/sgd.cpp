#include "ops/sgd.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/variable.h>

namespace fastreg::ops {
namespace sgd_op {

bool is_plain(const Tensor& t) {
  return !t.defined() || (t.layout() == at::kStrided && !t.is_nested() && !t.is_neg() &&
                          !t._is_zerotensor() && !at::isTensorSubclassLike(t));
}

bool limits_norm(const SgdParameter& p) {
  return std::isfinite(p.group->options.max_norm) && p.param.dim() >= 2;
}
bool has_momentum(const SgdParameter& p) { return p.group->options.momentum != 0; }
bool compensates(const SgdParameter& p) {
  return p.group->kahan && is_16_bit(p.param.scalar_type());
}

void check(const SgdParameter& p) {
  const Check check{"fastreg.optim.SGD", p.param};
  check.exactly("a gradient", p.grad, p.param.sym_sizes(), p.param.scalar_type());
  if (p.buffer.defined()) check.shape("momentum_buffer", p.buffer, p.param.sym_sizes());
  if (p.compensation.defined()) check.shape("compensation", p.compensation, p.param.sym_sizes());
  at::assert_no_internal_overlap(p.param);
  TORCH_CHECK(!p.param.is_inference() || c10::InferenceMode::is_enabled(), check.op,
              ": a parameter made in inference mode cannot be updated outside it");
}

bool same_layout(const Tensor& a, const Tensor& b) {
  for (int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) != 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

Tensor empty_like(const Tensor& dense, at::ScalarType type) {
  return at::empty_strided(dense.sizes(), dense.strides(), dense.options().dtype(type));
}

// `t` itself if it matches `dense` element for element, else a copy that does.
Tensor matched(const Tensor& t, const Tensor& dense, at::ScalarType type) {
  const bool fits =
      t.scalar_type() == type && t.device() == dense.device() && same_layout(t, dense);
  return fits ? t : empty_like(dense, type).copy_(t);
}

// A parameter as the kernel needs it: dense, with each max-norm row in one piece, and with its
// gradient and state in the same order. What is not so already is copied.
class Staged {
 public:
  explicit Staged(SgdParameter& p) : p_(p), first_(!p.buffer.defined()) {
    const Tensor& w = p.param;
    const bool rows_apart = limits_norm(p) && w.size(0) > 1 && w.stride(0) * w.size(0) != w.numel();
    param_ = w.is_non_overlapping_and_dense() && !rows_apart ? w : w.contiguous();
    const at::ScalarType type = w.scalar_type();
    grad_ = matched(p.grad, param_, type);
    if (has_momentum(p))
      p.buffer = first_ ? empty_like(param_, type) : matched(p.buffer, param_, type);
    if (compensates(p)) {
      p.compensation = p.compensation.defined() ? matched(p.compensation, param_, at::kFloat)
                                                : empty_like(param_, at::kFloat).zero_();
    }
  }

  SgdTensor describe(bool unscales) const {
    return {.numel = param_.numel(),
            .row = limits_norm(p_) ? param_.numel() / param_.size(0) : 0,
            .param = output(param_),
            .grad = unscales ? writable(grad_) : const_cast<void*>(readable(grad_)),
            .buffer = has_momentum(p_) ? writable(p_.buffer) : nullptr,
            .compensation = compensates(p_) ? writable<float>(p_.compensation) : nullptr,
            .first = first_,
            .options = &p_.group->options};
  }

  void finish(bool unscales) const {
    if (!param_.is_same(p_.param)) p_.param.copy_(param_);
    if (unscales && !grad_.is_same(p_.grad)) p_.grad.copy_(grad_);
    if (!p_.param.is_inference()) torch::autograd::impl::bump_version(p_.param);
  }

 private:
  SgdParameter& p_;
  bool first_;
  Tensor param_, grad_;
};

// The parameters are on one device.
void launch(std::span<SgdParameter* const> parameters, const MaybeTensor& grad_scale,
            const MaybeTensor& found_inf) {
  const at::Device device = parameters[0]->param.device();
  std::vector<Tensor> scalars;
  const auto on_device = [&](const MaybeTensor& t) -> const float* {
    if (!has(t)) return nullptr;
    TORCH_CHECK(t->numel() == 1,
                "fastreg.optim.SGD: lr, grad_scale and found_inf must have one element");
    return readable<float>(scalars.emplace_back(t->to(device, at::kFloat)));
  };
  const float *scale = on_device(grad_scale), *overflow = on_device(found_inf);

  std::vector<Staged> staged;
  std::vector<SgdTensor> tensors;
  staged.reserve(parameters.size()), tensors.reserve(parameters.size());
  const SgdGroup* previous = nullptr;
  for (SgdParameter* p : parameters) {
    if (std::exchange(previous, p->group) != p->group) {
      const Tensor& lr = p->group->lr;
      const bool kernel_reads =
          lr.defined() && (!lr.is_cpu() || (device.is_cpu() && lr.scalar_type() == at::kFloat));
      p->group->options.stored_lr = kernel_reads ? on_device(lr) : nullptr;
    }
    staged.emplace_back(*p);
    if (p->param.numel()) tensors.push_back(staged.back().describe(has(grad_scale)));
  }
  if (!tensors.empty()) Launcher(device).run(&Backend::sgd_step, {tensors, scale, overflow});
  for (const Staged& s : staged) s.finish(has(grad_scale));
}

bool share_memory(std::span<const SgdParameter> parameters) {
  std::vector<std::pair<const char*, const char*>> spans;
  spans.reserve(3 * parameters.size());
  for (const SgdParameter& p : parameters) {
    for (const Tensor* t : {&p.param, &p.grad, &p.buffer, &p.compensation}) {
      if (!t->defined() || t->numel() == 0) continue;
      const auto* begin = static_cast<const char*>(readable(*t));
      spans.emplace_back(begin, begin + extent(*t));
    }
  }
  std::sort(spans.begin(), spans.end());
  return std::adjacent_find(spans.begin(), spans.end(), [](const auto& a, const auto& b) {
           return b.first < a.second;
         }) != spans.end();
}

}  // namespace sgd_op

bool sgd_covers(const SgdParameter& p) {
  using sgd_op::is_plain;
  return find_backend(p.param.device(), &Backend::sgd_step) &&
         kernel_dtype(p.param.scalar_type()) && p.grad.scalar_type() == p.param.scalar_type() &&
         is_plain(p.param) && is_plain(p.grad) && is_plain(p.buffer) && is_plain(p.compensation);
}

bool sgd_keeps_state(const SgdParameter& p) {
  return sgd_op::has_momentum(p) || sgd_op::compensates(p);
}

void sgd_step(std::span<SgdParameter> parameters, const MaybeTensor& grad_scale,
              const MaybeTensor& found_inf) {
  using namespace sgd_op;
  if (parameters.empty()) return;
  const at::NoGradGuard no_grad;
  std::for_each(parameters.begin(), parameters.end(), check);
  // Tensors that share memory go one at a time and in order, as in torch's loop.
  const bool together = !share_memory(parameters);
  std::vector<SgdParameter*> queue;
  queue.reserve(parameters.size());
  for (SgdParameter& p : parameters) queue.push_back(&p);
  for (auto begin = queue.begin(), end = begin; begin != queue.end(); begin = end) {
    const auto beside = [device = (*begin)->param.device()](const SgdParameter* p) {
      return p->param.device() == device;
    };
    end = together ? std::stable_partition(begin, queue.end(), beside) : begin + 1;
    launch({begin, end}, grad_scale, found_inf);
  }
}

}  // namespace fastreg::ops
