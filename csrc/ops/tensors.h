// From tensors to the arrays of the back-end contract: checks, layout and allocation.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <sys/mman.h>

#include <ranges>

#include "ops/backends.h"
#include "ops/transpose.h"

namespace fastreg::ops {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

inline bool has(const MaybeTensor& t) { return t && t->defined(); }

// Whether a tensor's memory does not hold its values until the dispatcher has resolved it.
inline bool is_lazy(const Tensor& t) { return t.is_neg() || t._is_zerotensor(); }

// Refers to a tensor that may be absent. A copy would take the GIL if Python held the only other.
class TensorRef {
 public:
  TensorRef(const Tensor& t) : tensor_(&t) {}
  TensorRef(const MaybeTensor& t) : tensor_(t ? &*t : &kAbsent) {}
  TensorRef(std::nullopt_t) : tensor_(&kAbsent) {}
  const Tensor& operator*() const { return *tensor_; }
  const Tensor* operator->() const { return tensor_; }

 private:
  static inline const Tensor kAbsent;
  const Tensor* tensor_;
};

inline TensorRef only_if(bool wanted, TensorRef t) { return wanted ? t : std::nullopt; }

// An argument, or the copy of it that a kernel needs.
using DenseInput = c10::MaybeOwned<Tensor>;

inline std::optional<DType> kernel_dtype(at::ScalarType type) {
  switch (type) {
    case at::kFloat:
      return DType::Float32;
    case at::kDouble:
      return DType::Float64;
    case at::kBFloat16:
      return DType::BFloat16;
    case at::kHalf:
      return DType::Float16;
    default:
      return std::nullopt;
  }
}

inline bool is_16_bit(at::ScalarType type) { return type == at::kBFloat16 || type == at::kHalf; }

inline at::ScalarType arithmetic_type(at::ScalarType type) {
  return is_16_bit(type) ? at::kFloat : type;
}

// Checks whose errors name the op. `x` is the tensor that the other arguments must agree with.
struct Check {
  const char* op;
  const Tensor& x;

  void placed(const char* name, const Tensor& t) const {
    TORCH_CHECK(t.layout() == at::kStrided && !t.is_nested(), op, ": ", name,
                " must be a strided tensor");
    TORCH_CHECK(t.device() == x.device(), op, ": ", name, " must be on ", x.device(), ", got ",
                t.device());
  }

  void floating(const char* name, const Tensor& t) const {
    TORCH_CHECK_TYPE(kernel_dtype(t.scalar_type()), op, ": ", name,
                     " must be float32, float64, bfloat16 or float16, got torch.",
                     c10::getDtypeNames(t.scalar_type()).first);
    placed(name, t);
  }

  void shape(const char* name, const Tensor& t, c10::SymIntArrayRef sizes) const {
    TORCH_CHECK(t.sym_sizes() == sizes, op, ": ", name, " must have shape ", sizes, ", got ",
                t.sym_sizes());
  }

  // `whose` says what has these sizes.
  void broadcasts(const char* name, const Tensor& t, const char* whose,
                  c10::SymIntArrayRef sizes) const {
    const c10::SymIntArrayRef own = t.sym_sizes();
    TORCH_CHECK(own.size() <= sizes.size() &&
                    std::equal(own.rbegin(), own.rend(), sizes.rbegin(),
                               [](const auto& a, const auto& b) { return a == b || a == 1; }),
                op, ": ", name, " must broadcast to ", whose, " shape ", sizes, ", got ", own);
  }

  void typed(const char* name, const Tensor& t, at::ScalarType type) const {
    TORCH_CHECK_TYPE(t.scalar_type() == type, op, ": ", name, " must have dtype torch.",
                     c10::getDtypeNames(type).first, ", got torch.",
                     c10::getDtypeNames(t.scalar_type()).first);
    placed(name, t);
  }

  void exactly(const char* name, const Tensor& t, c10::SymIntArrayRef sizes,
               at::ScalarType type) const {
    typed(name, t, type);
    shape(name, t, sizes);
  }

  // An optional floating-point vector with one value for each index of a dimension of x.
  void along(const char* name, const MaybeTensor& t, int64_t dim) const {
    if (!has(t)) return;
    TORCH_CHECK(x.dim() > 0, op, ": ", name, " needs an input with at least one dimension");
    floating(name, *t);
    shape(name, *t, x.sym_size(dim));
  }
};

// The bytes from a tensor's first element to the end of its last.
inline int64_t extent(const Tensor& t) {
  if (t.is_contiguous()) return t.numel() * t.itemsize();
  int64_t last = 0;
  for (int64_t dim = 0; dim < t.dim(); ++dim) last += (t.size(dim) - 1) * t.stride(dim);
  return (last + 1) * t.itemsize();
}

// A freed storage (FSDP, resize_(0)) keeps its tensor's shape.
inline const Tensor& backed(const Tensor& t) {
  const size_t needed = t.storage_offset() * t.itemsize() + extent(t);
  TORCH_CHECK(t.numel() == 0 || t.storage().nbytes() >= needed, "fastreg: a tensor of shape ",
              t.sizes(), " needs ", needed, " bytes of storage, but has ", t.storage().nbytes());
  return t;
}

template <class T = void>
const T* readable(const Tensor& dense) {
  if (!dense.defined()) return nullptr;
  return static_cast<const T*>(backed(dense).const_data_ptr());
}

template <class T = void>
T* writable(const Tensor& dense) {
  if (!dense.defined()) return nullptr;
  return static_cast<T*>(backed(dense).mutable_data_ptr());
}

inline Array input(const Tensor& t) {
  return t.defined() ? Array{const_cast<void*>(readable(t)), *kernel_dtype(t.scalar_type())}
                     : Array{};
}

inline Array output(const Tensor& t) {
  return t.defined() && t.numel() ? Array{writable(t), *kernel_dtype(t.scalar_type())} : Array{};
}

inline DenseInput contiguous(TensorRef t) {
  return t->defined() ? backed(*t).expect_contiguous() : DenseInput::borrowed(*t);
}

// For kernel ops, where a CPU tensor is a real one. The dispatcher would double the cost.
inline Tensor allocate(const Tensor& like, at::ScalarType type, c10::SymIntArrayRef sizes) {
  if (like.is_cpu()) return at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(sizes), type);
  return at::empty_symint(sizes, like.options().dtype(type));
}

// Kernel ops return an undefined tensor for an output that was not wanted.
inline const Tensor& zeroed(const Tensor& output) {
  return output.defined() ? output.zero_() : output;
}

// The allocator hands large blocks back to the system, and faulting them in again 4 KB at a time
// costs more than the kernel that fills them.
inline void prefer_huge_pages([[maybe_unused]] const Tensor& fresh) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (!fresh.is_cpu() || fresh.nbytes() < 2 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(fresh.const_data_ptr());
  const uintptr_t begin = round_up(start, kHugePage);
  madvise(reinterpret_cast<void*>(begin), (start + fresh.nbytes() - begin) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

// x's shape, dense, with its dimensions in a given order from outermost to innermost.
class Layout {
 public:
  Layout(const Tensor& x, at::IntArrayRef order)
      : x_(x), order_(order), strides_(x.dim(), c10::SymInt(0)) {
    c10::SmallVector<bool, 8> seen(x.dim(), false);
    bool valid = std::ssize(order) == x.dim();
    for (const int64_t dim : order) {
      valid = valid && dim >= 0 && dim < x.dim() && !std::exchange(seen[dim], true);
    }
    TORCH_CHECK_VALUE(valid, "fastreg: dim_order must be a permutation of ", x.dim(),
                      " dimensions, got ", order);
    c10::SymInt stride = 1;
    for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
      strides_[*dim] = stride;
      stride *= x.sym_size(*dim).max(1);
    }
  }

  Tensor empty(at::ScalarType type) const {
    if (!x_.is_cpu())
      return at::empty_strided_symint(x_.sym_sizes(), strides_, x_.options().dtype(type));
    Tensor t = at::detail::empty_strided_cpu(x_.sizes(), C10_AS_INTARRAYREF_SLOW(strides_), type);
    prefer_huge_pages(t);
    return t;
  }

  // The rest is for real tensors only.

  Axis axis(int64_t dim) const { return {x_.size(dim), strides_[dim].expect_int()}; }

  bool holds(const Tensor& t) const {
    const at::IntArrayRef sizes = t.sizes();
    const at::IntArrayRef strides = t.strides();
    if (sizes != x_.sizes()) return false;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] != 1 && strides[dim] != strides_[dim].expect_int()) return false;
    }
    return true;
  }

  // `t` itself if it has this layout and dtype, else a copy that does. The copy is made in `spare`
  // if that has the dtype.
  DenseInput arrange(TensorRef t, at::ScalarType type, const Tensor& spare = {}) const {
    if (!t->defined() || (t->scalar_type() == type && holds(*t))) return DenseInput::borrowed(*t);
    const bool reuses = spare.defined() && spare.scalar_type() == type;
    Tensor copy = reuses ? spare : empty(type);
    if (t->is_cpu() && t->scalar_type() == type && type != at::kDouble && is_transposed(*t)) {
      copy_transposed(copy, backed(*t));
    } else {
      copy.copy_(backed(*t));
    }
    return DenseInput::owned(std::move(copy));
  }

  // The same, but if the kernel `reads_gaps`, `t` itself may have some.
  std::pair<DenseInput, Gaps> arrange(const Tensor& t, at::ScalarType type, const Tensor& spare,
                                      bool reads_gaps) const {
    if (reads_gaps && t.scalar_type() == type) {
      if (holds(t)) return {DenseInput::borrowed(t), {}};
      if (const Gaps found = gaps(t); found.length) return {DenseInput::borrowed(t), found};
    }
    return {arrange(t, type, spare), {}};
  }

 private:
  // Whether `t` has the two innermost dimensions the other way round, and each fills a strip.
  bool is_transposed(const Tensor& t) const {
    if (order_.size() < 2 || t.sizes() != x_.sizes()) return false;
    const int64_t inner = order_.back();
    const int64_t outer = order_[order_.size() - 2];
    return t.stride(outer) == 1 && std::min(t.size(inner), t.size(outer)) >= kTransposeStrip;
  }

  // The gaps of `t`, if they are all that sets it apart from this layout.
  Gaps gaps(const Tensor& t) const {
    Gaps gaps;
    for (const int64_t dim : std::views::reverse(order_)) {
      const int64_t dense = strides_[dim].expect_int();
      if (t.size(dim) == 1) continue;
      if (!gaps.length && t.stride(dim) != dense) gaps = {dense, t.stride(dim)};
      if (gaps.length && t.stride(dim) != dense / gaps.length * gaps.pitch) return {};
    }
    return gaps;
  }

  const Tensor& x_;
  at::IntArrayRef order_;
  c10::SymDimVector strides_;
};

}  // namespace fastreg::ops
