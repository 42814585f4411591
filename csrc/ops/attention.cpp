// out = dropout(softmax(scale * query key^T + mask)) value
#include <ATen/ExpandUtils.h>

#include "ops/dispatch.h"
#include "ops/key.h"

// From ATen/autocast_mode.h, which includes every op's header.
namespace at::autocast {
TORCH_API bool is_autocast_enabled(at::DeviceType device);
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device);
}  // namespace at::autocast

namespace fastreg::ops {
namespace attention_op {

constexpr const char* kName = "fastreg.scaled_dot_product_attention";

c10::SymIntArrayRef batch_of(const Tensor& t) { return t.sym_sizes().slice(0, t.dim() - 2); }

c10::SymDimVector joined(c10::SymIntArrayRef batch, c10::SymInt rows, c10::SymInt columns) {
  c10::SymDimVector sizes(batch);
  sizes.append({std::move(rows), std::move(columns)});
  return sizes;
}

void check_matrices(const Check& check, const Tensor& key, const Tensor& value) {
  const Tensor& query = check.x;
  check.floating("query", query);
  for (const auto& [name, t] : {std::pair("query", &query), {"key", &key}, {"value", &value}}) {
    check.typed(name, *t, query.scalar_type());
    TORCH_CHECK(t->dim() >= 2, kName, ": ", name, " must have shape (..., length, size), got ",
                t->sym_sizes());
  }
  TORCH_CHECK(key.sym_size(-1) == query.sym_size(-1), kName,
              ": key must have the query's last size ", query.sym_size(-1), ", got shape ",
              key.sym_sizes());
  TORCH_CHECK(value.sym_size(-2) == key.sym_size(-2), kName,
              ": value must have one row for each of ", key.sym_size(-2), " keys, got shape ",
              value.sym_sizes());
}

// The query has every batch dimension by now.
void check_options(const Check& check, const Tensor& key, const MaybeTensor& mask, double p,
                   bool causal) {
  const Tensor& query = check.x;
  TORCH_CHECK_VALUE(p >= 0 && p <= 1, kName, ": dropout_p must be in [0, 1], got ", p);
  if (!has(mask)) return;
  TORCH_CHECK(!causal, kName, ": attn_mask cannot be combined with is_causal=True");
  const at::ScalarType type = mask->scalar_type();
  TORCH_CHECK_TYPE(type == at::kBool || type == at::kFloat || type == query.scalar_type(), kName,
                   ": attn_mask must be bool, float32 or of the query's dtype, got torch.",
                   c10::getDtypeNames(type).first);
  check.placed("attn_mask", *mask);
  check.broadcasts("attn_mask", *mask, "the scores'",
                   joined(batch_of(query), query.sym_size(-2), key.sym_size(-2)));
}

// A kernel op takes no batch that has to be broadcast, but heads of keys may be shared.
void check_kernel_arguments(const Check& check, const Tensor& key, const Tensor& value,
                            const MaybeTensor& mask, double p, bool causal) {
  const Tensor& query = check.x;
  check_matrices(check, key, value);
  c10::SymDimVector batch(batch_of(query));
  const bool shares = query.dim() > 2 && key.dim() > 2 && key.sym_size(-3) > 0;
  if (shares && batch.back() % key.sym_size(-3) == 0) batch.back() = key.sym_size(-3);
  check.shape("key", key, joined(batch, key.sym_size(-2), key.sym_size(-1)));
  check.shape("value", value, joined(batch, key.sym_size(-2), value.sym_size(-1)));
  check_options(check, key, mask, p, causal);
}

// A dense tensor with t's shape and order of dimensions, but with its last one innermost.
Tensor empty_in_order_of(const Tensor& t) {
  at::DimVector order(t.dim());
  std::iota(order.begin(), order.end(), 0);
  const c10::SymIntArrayRef strides = t.sym_strides();
  if (std::ranges::none_of(strides, [](const c10::SymInt& stride) { return stride == 0; })) {
    std::stable_sort(order.begin(), order.end() - 1,
                     [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
  }
  return Layout(t, order).empty(t.scalar_type());
}

// Describes real tensors to a kernel. The descriptions refer to this.
class Describer {
 public:
  explicit Describer(const Tensor& query) : rank_(query.dim()) {}

  Matrices read(TensorRef t) {
    if (!t->defined()) return {};
    const DType dtype = kernel_dtype(t->scalar_type()).value_or(DType{});
    return describe({const_cast<void*>(readable(*t)), dtype}, *t);
  }
  Matrices write(const Tensor& t) { return t.defined() ? describe(output(t), t) : Matrices{}; }

  Attention call(const Tensor& query, const Tensor& key, const Tensor& value,
                 const MaybeTensor& mask, double p, bool causal, std::optional<double> scale) {
    const int64_t head_size = query.size(-1);
    return {.batch = {query.sizes().data(), rank_ - 2},
            .group = rank_ > 2 ? query.size(-3) / key.size(-3) : 1,
            .queries = query.size(-2),
            .keys = key.size(-2),
            .head_size = head_size,
            .value_size = value.size(-1),
            .query = read(query),
            .key = read(key),
            .value = read(value),
            .mask = read(mask),
            .mask_is_bool = has(mask) && mask->scalar_type() == at::kBool,
            .causal = causal,
            .scale = head_size ? scale.value_or(1 / std::sqrt(head_size)) : 1,
            .p = p,
            .allows_onednn = at::globalContext().userEnabledMkldnn()};
  }

 private:
  Matrices describe(Array array, const Tensor& t) {
    at::DimVector& strides = strides_.at(used_++);
    strides.resize(rank_ - t.dim(), 0);
    for (int64_t dim = 0; dim < t.dim(); ++dim) {
      strides.push_back(t.size(dim) == 1 ? 0 : t.stride(dim));
    }
    return {array, {strides.data(), rank_ - 2}, strides[rank_ - 2], strides[rank_ - 1]};
  }

  size_t rank_;
  std::array<at::DimVector, 9> strides_;
  size_t used_ = 0;
};

c10::SymDimVector bits_shape(const Tensor& query, const Tensor& key) {
  return joined(batch_of(query), query.sym_size(-2), (key.sym_size(-2) + 7) / 8);
}

// Returns the result, and `for_backward` its dropout's bits. The result is contiguous, unless it is
// to be laid out `like_query`.
std::tuple<Tensor, Tensor> forward(const Tensor& query, const Tensor& key, const Tensor& value,
                                   const MaybeTensor& mask, const MaybeTensor& dropout_key,
                                   double p, bool causal, std::optional<double> scale,
                                   bool like_query, bool for_backward) {
  check_kernel_arguments({kName, query}, key, value, mask, p, causal);
  const Tensor out =
      like_query && value.sym_size(-1) == query.sym_size(-1)
          ? empty_in_order_of(query)
          : allocate(query, query.scalar_type(),
                     joined(batch_of(query), query.sym_size(-2), value.sym_size(-1)));
  const Tensor bits =
      for_backward && p > 0 ? allocate(query, at::kByte, bits_shape(query, key)) : Tensor();
  if (query.is_meta()) return {out, bits};
  if (out.numel() == 0 || key.size(-2) == 0) return {zeroed(out), zeroed(bits)};

  prefer_huge_pages(out);
  Describer describer(query);
  AttentionForward call{describer.call(query, key, value, mask, p, causal, scale)};
  const DenseInput dense_key = contiguous(dropout_key);
  if (p > 0) call.dropout_key = checked_key({kName, query}, *dense_key);
  call.bits = writable<uint8_t>(bits);
  call.out = describer.write(out);
  Launcher(query.device()).run(&Backend::attention_forward, call);
  return {out, bits};
}

// Returns the gradients of the query, the key, the value and the mask, as far as they are `wanted`.
// The mask's has every batch dimension, which the autograd engine then sums over.
std::tuple<Tensor, Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& query,
                                                    const Tensor& key, const Tensor& value,
                                                    const MaybeTensor& mask,
                                                    const MaybeTensor& bits, double p, bool causal,
                                                    std::optional<double> scale,
                                                    std::array<bool, 4> wanted) {
  const Check check{kName, query};
  check_kernel_arguments(check, key, value, mask, p, causal);
  check.exactly("grad", grad, joined(batch_of(query), query.sym_size(-2), value.sym_size(-1)),
                query.scalar_type());
  TORCH_CHECK(p == 0 || has(bits), kName, ": p > 0 needs the dropout's bits");
  if (has(bits)) check.exactly("bits", *bits, bits_shape(query, key), at::kByte);
  const auto [query_wanted, key_wanted, value_wanted, mask_wanted] = wanted;
  const Tensor grad_query = query_wanted ? empty_in_order_of(query) : Tensor();
  const Tensor grad_key = key_wanted ? empty_in_order_of(key) : Tensor();
  const Tensor grad_value = value_wanted ? empty_in_order_of(value) : Tensor();
  Tensor grad_mask;
  if (mask_wanted && has(mask)) {
    const auto size = [&](int64_t dim) { return mask->dim() >= -dim ? mask->sym_size(dim) : 1; };
    grad_mask = allocate(query, arithmetic_type(query.scalar_type()),
                         joined(batch_of(query), size(-2), size(-1)));
  }
  if (query.is_meta()) return {grad_query, grad_key, grad_value, grad_mask};
  if (grad_mask.defined()) prefer_huge_pages(grad_mask);
  zeroed(grad_mask);
  if (grad.numel() == 0 || key.size(-2) == 0) {
    return {zeroed(grad_query), zeroed(grad_key), zeroed(grad_value), grad_mask};
  }

  Describer describer(query);
  AttentionBackward call{describer.call(query, key, value, mask, p, causal, scale)};
  const DenseInput dense_bits = contiguous(bits);
  call.bits = const_cast<uint8_t*>(readable<uint8_t>(*dense_bits));
  call.grad_out = describer.read(grad);
  call.grad_query = describer.write(grad_query);
  call.grad_key = describer.write(grad_key);
  call.grad_value = describer.write(grad_value);
  call.grad_mask = describer.write(grad_mask);
  Launcher(query.device()).run(&Backend::attention_backward, call);
  return {grad_query, grad_key, grad_value, grad_mask};
}

// It saves nothing but the inputs and the dropout's bits, so the result may be changed in place.
struct Backward {
  static constexpr const char* kName = "fastreg::AttentionBackward";
  static constexpr size_t kOutputs = 1, kInputs = 4, kSaved = 5;

  double p;
  bool causal;
  std::optional<double> scale;

  auto key() const { return std::tuple(p, causal, scale); }

  variable_list backward(const BackwardCall<kInputs, kSaved>& call) const {
    const Tensor& grad = call.grads[0];
    variable_list result(kInputs);
    if (!grad.defined()) return result;
    const auto& [query, key, value, mask, bits] = call.saved;
    std::tie(result[0], result[1], result[2], result[3]) =
        KernelOp<attention_op::backward>::call_backward(needs_reference(grad), grad, *query, *key,
                                                        *value, mask, bits, p, causal, scale,
                                                        call.wanted);
    for (size_t i = 0; i < kInputs; ++i) {
      if (!call.wanted[i]) result[i].reset();
    }
    return result;
  }
};

// As torch's function does. A float32 mask needs no cast.
void autocast(Tensor& query, Tensor& key, Tensor& value, MaybeTensor& mask) {
  const at::DeviceType device = query.device().type();
  if (device != at::kCPU || !at::autocast::is_autocast_enabled(device)) return;
  const auto cast = [type = at::autocast::get_autocast_dtype(device)](Tensor& t) {
    if (t.is_floating_point() && t.scalar_type() != at::kDouble) t = t.to(type);
  };
  cast(query);
  cast(key);
  cast(value);
  if (has(mask) && mask->scalar_type() != at::kFloat) cast(*mask);
}

// Gives the three one batch shape, by views. Keys and values keep heads that queries can share.
void broadcast(Tensor& query, Tensor& key, Tensor& value, bool enable_gqa) {
  if (batch_of(query) == batch_of(key) && batch_of(key) == batch_of(value)) return;
  const auto heads = [](const Tensor& t) { return t.dim() > 2 ? t.sym_size(-3) : 1; };
  const bool shares = enable_gqa || (heads(key) == 1 && heads(value) == 1);
  c10::SymDimVector batch(batch_of(query));
  for (const auto& [name, t] : {std::pair("key", &key), {"value", &value}}) {
    c10::SymDimVector own(batch_of(*t));
    if (enable_gqa && !own.empty() && own.back() != heads(query)) {
      TORCH_CHECK(own.back() > 0 && heads(query) % own.back() == 0, kName, ": the ", own.back(),
                  " heads of ", name, " must divide the query's ", heads(query));
      own.back() = 1;
    }
    const bool fits =
        std::mismatch(own.rbegin(), own.rend(), batch.rbegin(), batch.rend(),
                      [](const auto& a, const auto& b) { return a == b || a == 1 || b == 1; })
            .first == own.rbegin() + std::min(own.size(), batch.size());
    TORCH_CHECK(fits, kName, ": the batch dimensions of ", name, " must broadcast with ",
                c10::SymIntArrayRef(batch), ", got shape ", t->sym_sizes());
    batch = at::infer_size_symdimvector(batch, own);
  }
  const auto expand = [&](Tensor& t) {
    if (batch_of(t) == c10::SymIntArrayRef(batch)) return;
    t = t.expand_symint(joined(batch, t.sym_size(-2), t.sym_size(-1)));
  };
  expand(query);
  if (shares && heads(key) == heads(value)) {
    batch.back() = heads(key);
  } else if (enable_gqa) {
    for (Tensor* t : {&key, &value}) {
      if (heads(*t) != 1) *t = t->repeat_interleave_symint(batch.back() / heads(*t), -3);
    }
  }
  expand(key);
  expand(value);
}

Tensor attention(const Tensor& given_query, const Tensor& given_key, const Tensor& given_value,
                 const MaybeTensor& given_mask, double p, bool causal, std::optional<double> scale,
                 bool enable_gqa, MaybeGenerator generator) {
  Tensor query = given_query;
  Tensor key = given_key;
  Tensor value = given_value;
  MaybeTensor mask = given_mask;
  autocast(query, key, value, mask);
  check_matrices({kName, query}, key, value);
  broadcast(query, key, value, enable_gqa);
  check_options({kName, query}, key, mask, p, causal);  // before the generator moves

  MaybeTensor dropout_key;
  if (p > 0) {
    if (generator) check_repeatable(*generator);
    dropout_key = draw_key(query, generator);
  }
  // A later view may rely on the layout of torch's result. That is the query's where torch has a
  // tiled kernel.
  const bool like_query = p == 0 && query.dim() == 4 && !(has(mask) && mask->requires_grad()) &&
                          query.sym_stride(-1) == 1;
  const bool for_backward = needs_grad({query, key, value, mask});
  const auto [out, bits] = KernelOp<forward>::call(query, key, value, mask, dropout_key, p, causal,
                                                   scale, like_query, for_backward);
  if (!for_backward) return out;
  BackwardNode<Backward>::attach({.p = p, .causal = causal, .scale = scale},
                                 {.outputs = {out},
                                  .inputs = {query, key, value, mask},
                                  .saved = {query, key, value, mask, bits}});
  return out;
}

TORCH_LIBRARY_FRAGMENT(fastreg, library) {
  define_op<attention, &Backend::attention_forward>(
      library,
      {.name = "scaled_dot_product_attention",
       .arguments = "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
                    "float dropout_p=0., bool is_causal=False, float? scale=None, "
                    "bool enable_gqa=False, Generator? generator=None",
       .results = "Tensor"},
      {at::Tag::nondeterministic_seeded});
  KernelOp<forward>::define(library,
                            {.name = "_scaled_dot_product_attention_forward",
                             .arguments = "Tensor query, Tensor key, Tensor value, Tensor? mask, "
                                          "Tensor? dropout_key, float p, bool causal, float? "
                                          "scale, bool like_query, bool for_backward",
                             .results = "(Tensor, Tensor)"});
  KernelOp<backward>::define_backward(
      library, {.name = "_scaled_dot_product_attention_backward",
                .arguments = "Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? mask, "
                             "Tensor? bits, float p, bool causal, float? scale, bool[4] wanted",
                .results = "(Tensor, Tensor, Tensor, Tensor)"});
}

}  // namespace attention_op
}  // namespace fastreg::ops
