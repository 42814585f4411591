// The norm of an optimizer's gradients, for clipping.
#include "ops/optimizer.h"

namespace fastreg::ops {

bool norm_covers(const Tensor& grad) {
  return find_backend(grad.device(), &Backend::grad_norm) && kernel_dtype(grad.scalar_type()) &&
         is_plain(grad);
}

std::vector<Tensor> grad_norms(std::vector<Tensor> grads) {
  const at::NoGradGuard no_grad;
  std::vector<Tensor> norms;
  for (auto begin = grads.begin(); begin != grads.end();) {
    const at::Device device = begin->device();
    const auto end = std::stable_partition(begin, grads.end(),
                                           [=](const Tensor& t) { return t.device() == device; });
    std::vector<Gradient> dense;
    const Tensor& norm = norms.emplace_back(allocate(*begin, at::kDouble, {}));
    for (; begin != end; ++begin) {
      if (!begin->numel()) continue;
      if (!begin->is_non_overlapping_and_dense()) *begin = backed(*begin).contiguous();
      dense.push_back({.numel = begin->numel(), .array = input(*begin)});
    }
    if (dense.empty()) {
      norm.zero_();
    } else {
      Launcher(device).run(&Backend::grad_norm, {.tensors = dense, .norm = writable<double>(norm)});
    }
  }
  return norms;
}

}  // namespace fastreg::ops
