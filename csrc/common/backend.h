// The contract between the ops and a back end. Every array is dense unless it has Gaps, all arrays
// of one call share one dimension order, and everything has been checked and allocated. No call has
// zero elements.
#pragma once

#include <cstdint>
#include <span>

#include "common/activation.h"
#include "common/augment.h"
#include "common/optimizer.h"
#include "common/philox.h"

namespace fastreg {

// A back end's C++ types for each dtype.
template <class BFloat16, class Float16>
struct StorageTypes {
  // Calls f(T{}).
  template <class F>
  static FASTREG_INLINE void with(DType dtype, F&& f) {
    if (dtype == DType::Float32) return f(float{});
    if (dtype == DType::Float64) return f(double{});
    if (dtype == DType::BFloat16) return f(BFloat16{});
    return f(Float16{});
  }

  // Calls f(X{}, Y{}) for dropout's input and output.
  template <class F>
  static void with(DType x, DType y, F&& f) {
    if (x == DType::BFloat16 && y != x) return f(BFloat16{}, float{});
    if (x == DType::Float16 && y != x) return f(Float16{}, float{});
    with(x, [&](auto t) { f(t, t); });
  }
};

// Null when absent or not wanted. It may have any alignment that its dtype allows.
struct Array {
  void* data = nullptr;
  DType dtype = DType::Float32;
  FASTREG_INLINE explicit operator bool() const { return data != nullptr; }
};

// One dimension of a dense array: element i lies at index (i / stride) % size along it.
struct Axis {
  int64_t size = 1;
  int64_t stride = 1;
};

// An array of dense rows that start `pitch` elements apart, such as a slice. Only a back end that
// `reads_gaps` is given one.
struct Gaps {
  int64_t length = 0;  // of a row; zero if the whole array is dense
  int64_t pitch = 0;
};

// One bit an element, least significant first, padded with zeros. A forward pass may touch the
// whole of the last 32-bit word.
//
// A forward pass draws the bits if `draw` is set. If `gate` is set, it then clears (or, with no
// draw, writes) them where its ReLU or ReLU6 is closed. A backward pass only reads them, and has
// `gate` set if its forward pass had.
struct Mask {
  uint8_t* bits = nullptr;
  double p = 0;  // above 0, elements are multiplied by their bit and by keep_scale(p)
  bool draw = false;
  bool gate = false;
  const Key* key = nullptr;  // on the device, and present if `draw` is set

  // Whether a backward pass multiplies by the bits, so that a dropped NaN shows. Otherwise it
  // selects by them, since a closed gate passes on no gradient, not even an infinite one.
  FASTREG_INLINE bool multiplies() const { return p > 0 && !gate; }
};

// Sample n is multiplied by `scale` if uniform[n] >= p, else by zero.
struct DropPath {
  const float* uniform = nullptr;
  Axis samples;
  double p = 0;
  double scale = 1;

  FASTREG_INLINE double factor(int64_t sample) const { return uniform[sample] >= p ? scale : 0; }
};

// y = residual + path * mask * activation(x + bias)
struct DropoutForward {
  int64_t numel;
  Array x;
  Array bias;
  Axis bias_axis;
  Activation activation;
  Mask mask;
  DropPath path;
  Array residual;  // of y's dtype
  Array y;         // of x's dtype, or float32 beside 16-bit x; may be x itself
  Gaps gaps;       // of x
};

struct DropoutBackward {
  int64_t numel;
  Array grad_y;
  Array x;  // with bias, present only if there is an activation to recompute
  Array bias;
  Axis bias_axis;
  Activation activation;
  Mask mask;
  DropPath path;
  Array grad_x;  // may be grad_y itself
  Array grad_bias;
  Gaps gaps;  // of grad_y, and only with no activation and no grad_bias
};

// For a batch that is spread over ranks, each direction is two calls around a collective. A row is
// [3, C]: a count and, forward, the mean and the biased variance, or, backward, the sums of g and
// g * d.
struct CrossRankStatistics {
  // The first call sums over x into this row, and writes no array of x's size.
  double* own = nullptr;
  // The second takes no sums. Forward it gets every rank's row, and backward their total.
  const double* all = nullptr;
  int64_t ranks = 0;
};

// y = mask * activation(path * batch_norm(x) + residual)
//
// Arrays of x's size have x's dtype; arrays with one value a channel may have any.
struct BatchNorm {
  int64_t numel;
  Axis channels;
  bool training;  // the statistics are the batch's own
  Array x;
  Array weight;
  Array bias;
  Array residual;
  Array statistics;  // [3, C] in the arithmetic type: `Statistics`, if there is a backward pass
  Activation activation;
  Mask mask;
  DropPath path;
  CrossRankStatistics cross_rank;
};

struct BatchNormForward : BatchNorm {
  // Read in evaluation. Training updates a channel's two values only if both are then finite.
  Array running_mean;
  Array running_var;
  int64_t* batches;  // if present, incremented by the call that sums over x
  bool cumulative;   // the momentum is 1 / batches, after the increment
  double momentum;
  double eps;
  Array y;  // in evaluation, may be x itself
  // If present, [2, C] in the arithmetic type: it gets the weight (or 1) and the bias (or 0), from
  // which the backward pass recomputes the activation's input.
  Array affine;
};

struct BatchNormBackward : BatchNorm {
  Array grad_y;
  Array grad_x;
  Array grad_residual;
  Array grad_weight;
  Array grad_bias;

  FASTREG_INLINE bool needs_sums() const { return training || grad_weight || grad_bias; }
};

struct StepTensor {
  int64_t numel;  // may be zero, since an empty tensor's steps are counted too
  int64_t row;    // elements in a max-norm row; 0 if there is no limit
  Array param;
  void* grad;                  // of param's dtype
  void* moments[kMaxMoments];  // likewise, or see kWideMoments; null if not in use
  float* compensation;         // null unless 16-bit with Kahan summation
  float* step_count;           // if the rule counts steps; incremented before the update
  bool first;                  // the moments are uninitialised; never if the rule counts steps
  const StepOptions* options;

  template <class Rule>
  const typename Rule::Options& options_of() const {
    return static_cast<const typename Rule::Options&>(*options);
  }
};

// No two arrays overlap.
struct OptimizerStep {
  std::span<const StepTensor> tensors;
  Scaling scaling;
};

struct Gradient {
  int64_t numel;
  Array array;
};

// The Euclidean norm of all elements together. It is summed in a fixed order, and does not
// overflow.
struct GradNorm {
  std::span<const Gradient> tensors;
  double* norm;
};

// Crop, flip, warp, colour, noise, erase, mix with the image before, normalise. No array is
// float64.
struct Augment {
  int64_t count, channels;
  int64_t source_height, source_width;
  int64_t height, width;
  bool interleaved;  // three channels, and both arrays are channels_last; else both are contiguous
  bool bytes;        // the images are uint8, whatever their array says
  Array images;
  const Draw* draws;
  const Key* noise_key;
  const float* mean;
  const float* std;
  Array out;
};

// A batch of matrices. Strides are in elements, and zero along what is broadcast.
struct Matrices : Array {
  std::span<const int64_t> batch_strides;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

// out = dropout(softmax(scale * query key^T + mask)) value, for each head of each batch.
//
// The dropout is that of a dense array of shape (heads of all batches, queries, keys rounded up to
// a multiple of 8). No size is zero, but for head_size.
struct Attention {
  std::span<const int64_t> batch;  // the query's leading sizes; the last counts its heads
  int64_t group;                   // this many consecutive heads share one of keys and values
  int64_t queries, keys;
  int64_t head_size, value_size;
  Matrices query, key, value;
  Matrices mask;
  bool mask_is_bool;  // whatever its array says. False hides a key
  bool causal;
  double scale;
  double p;
  // Above p = 0, the bits are drawn from the key, or without one read from `bits`. Drawn ones are
  // saved there if it is present. Those of hidden keys may then be zero.
  const Key* dropout_key;
  uint8_t* bits;
  bool allows_onednn;
};

// Results have a column stride of 1.
struct AttentionForward : Attention {
  Matrices out;
};

struct AttentionBackward : Attention {
  Matrices grad_out;
  Matrices grad_query, grad_key, grad_value;
  // In the arithmetic type, and added to. It is broadcast along nothing but queries and keys.
  Matrices grad_mask;
};

// Where a call runs. Its device is the current one.
struct Context {
  void* stream = nullptr;
  // Uninitialised device memory, valid for the work that this call puts on the stream.
  virtual void* allocate(int64_t bytes) = 0;
};

// A kernel that is null is left to another back end, or to the reference.
struct Backend {
  void (*dropout_forward)(const DropoutForward&, Context&);
  void (*dropout_backward)(const DropoutBackward&, Context&);
  void (*batch_norm_forward)(const BatchNormForward&, Context&);
  void (*batch_norm_backward)(const BatchNormBackward&, Context&);
  void (*sgd_step)(const OptimizerStep&, Context&);
  void (*adamw_step)(const OptimizerStep&, Context&);
  void (*grad_norm)(const GradNorm&, Context&);
  void (*augment)(const Augment&, Context&);
  void (*attention_forward)(const AttentionForward&, Context&);
  void (*attention_backward)(const AttentionBackward&, Context&);
  bool reads_gaps = false;
};

}  // namespace fastreg

// A back end is a shared library that exports this table.
extern "C" __attribute__((visibility("default"))) const fastreg::Backend fastreg_backend;
