// The random key of a dropout mask.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/randint.h>
#include <torch/csrc/utils/pybind.h>

#include "ops/backward_node.h"

namespace fastreg::ops {

using MaybeGenerator = std::optional<at::Generator>;

// The key is what randint draws on x's device, in every mode. A checkpoint may recompute under
// another dispatch mode than its forward pass had, a tracer must see a random op or it would merge
// two calls on one input, and a CUDA graph must draw anew at each replay.
inline Tensor draw_key(const Tensor& x, const MaybeGenerator& generator) {
  constexpr int64_t kRange = int64_t{1} << 62;
  if (at::isTensorSubclassLike(x)) {
    const auto options = x.options().dtype(at::kLong);
    return generator ? at::randint(kRange, {2}, generator, options)
                     : at::randint(kRange, {2}, options);
  }
  at::Generator source = generator ? *generator : at::globalContext().defaultGenerator(x.device());
  TORCH_CHECK(source.device().type() == x.device().type(), "fastreg: generator must be on ",
              x.device().type(), ", got ", source.device().type());
  // Both ways below take the same numbers as randint, in less time.
  if (!x.is_cpu()) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return allocate(x, at::kLong, c10::SymInt(2)).random_(0, kRange, source);
  }
  Tensor key = at::detail::empty_cpu({2}, at::kLong);
  const std::lock_guard lock(source.mutex());
  std::generate_n(writable<uint64_t>(key), 2,
                  [&] { return source.get<at::CPUGeneratorImpl>()->random64() % kRange; });
  return key;
}

// A checkpoint does not restore an explicit generator: see fastreg/_recompute.py. The first test
// is wider than the one there, and keeps other calls out of Python.
inline void check_repeatable(const at::Generator& generator) {
  const bool in_function =
      !c10::AutogradState::get_tls_state().get_fw_grad_mode() && !c10::InferenceMode::is_enabled();
  const bool has_hooks = !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
  if (!in_function && !has_hooks && !in_backward()) return;
  const pybind11::gil_scoped_acquire gil;
  pybind11::module_::import("fastreg._recompute").attr("check_repeatable")(generator);
}

// `key` is contiguous.
inline const Key* checked_key(const Check& check, const Tensor& key) {
  TORCH_CHECK(key.defined(), check.op, ": p > 0 needs a key");
  check.exactly("key", key, {2}, at::kLong);
  return readable<Key>(key);
}

}  // namespace fastreg::ops
