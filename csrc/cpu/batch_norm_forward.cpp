#include "cpu/batch_norm.h"
#include "cpu/kernels.h"

namespace fastreg::cpu {
namespace {

template <class T>
void choose_pivots(const BatchNorm& a, const Group& group, Arithmetic<T>* pivots) {
  const int64_t inner = group.inner;
  const int64_t row = a.channels.size * inner;
  const int64_t rows = a.numel / row;
  const auto sample = [&](int k) {
    return static_cast<const T*>(a.x.data) + group.first * inner +
           sample_offset(k, rows, row, inner);
  };
  const T* x0 = sample(0);
  const T* x1 = sample(1);
  const T* x2 = sample(2);
  if (inner == 1) {
    return for_each_vector<Wide<T>>(0, group.channels, [=](int64_t c, int n) FASTREG_LAMBDA {
      store(pivots + c, median(load(x0 + c, n), load(x1 + c, n), load(x2 + c, n)), n);
    });
  }
  for_each_scalar(group.channels, [=](int64_t c) FASTREG_LAMBDA {
    pivots[c] = median<Arithmetic<T>>(x0[c * inner], x1[c * inner], x2[c * inner]);
  });
}

// `batch` has a row of means and one of unbiased variances.
template <class R>
void move_averages(const BatchNormForward& a, const Group& group, const Scratch<double>& batch,
                   double momentum, R* mean, R* variance) {
  const double* const batch_mean = batch[0];
  const double* const batch_variance = batch[1];
  const R largest_mean = largest_finite(a.running_mean.dtype);
  const R largest_variance = largest_finite(a.running_var.dtype);
  for_each_scalar(group.channels, [=](int64_t c) FASTREG_LAMBDA {
    const R old_mean = mean[c];
    const R old_variance = variance[c];
    const R new_mean = moving_average(old_mean, batch_mean[c], momentum);
    const R new_variance = moving_average(old_variance, batch_variance[c], momentum);
    const bool mean_fits = is_storable(new_mean, largest_mean);
    const bool variance_fits = is_storable(new_variance, largest_variance);
    mean[c] = mean_fits & variance_fits ? new_mean : old_mean;
    variance[c] = mean_fits & variance_fits ? new_variance : old_variance;
  });
}

// `R` holds the values of both running statistics exactly.
template <class R>
void update_running_as(const BatchNormForward& a, const Group& group, const Scratch<double>& batch,
                       double momentum) {
  const Scratch<R> running(2, group.channels);
  read(a.running_mean, group.first, group.channels, running[0]);
  read(a.running_var, group.first, group.channels, running[1]);
  move_averages(a, group, batch, momentum, running[0], running[1]);
  write(a.running_mean, group.first, group.channels, running[0]);
  write(a.running_var, group.first, group.channels, running[1]);
}

void update_running(const BatchNormForward& a, const Group& group, const Scratch<double>& batch,
                    double momentum) {
  const Array mean = a.running_mean;
  const Array variance = a.running_var;
  if (!mean) return;
  if (mean.dtype == DType::Float32 && variance.dtype == DType::Float32) {
    move_averages(a, group, batch, momentum, static_cast<float*>(mean.data) + group.first,
                  static_cast<float*>(variance.data) + group.first);
  } else if (mean.dtype == DType::Float64 || variance.dtype == DType::Float64) {
    update_running_as<double>(a, group, batch, momentum);
  } else {
    update_running_as<float>(a, group, batch, momentum);
  }
}

template <class T, class A>
void batch_statistics(const BatchNormForward& a, const Group& group, const Saved<A> saved,
                      const Table<A>& table, double momentum) {
  const double count = a.numel / a.channels.size;
  const double share = 1 / count;
  const double eps = a.eps;
  const double unbiased = a.cross_rank.own ? 1 : count / (count - 1);
  const auto body = [x = static_cast<const T*>(a.x.data), near = group.near(sizeof(T))](
                        int64_t i, int n, const Coefficients<A, 1>& k) FASTREG_LAMBDA {
    prefetch(x, i + near);
    const Lanes<A> d = load(x + i, n) - k[kMean];
    return Terms<A, 2>{d, d * d};
  };
  choose_pivots<T>(a, group, saved.mean_high);
  for (bool retried = false;; retried = true) {
    std::copy_n(saved.mean_high, group.channels, table[kMean]);
    table.spread(kMean, kMean + 1);
    const Scratch<double> sums = sum_channels<1, 2>(group, table, body);
    double* const first = sums[0];
    double* const second = sums[1];
    const int64_t poor = count_scalars(group.channels, [=](int64_t c) FASTREG_LAMBDA {
      const Moments m = Moments::around(saved.mean_high[c], first[c] * share, second[c] * share);
      saved.set(c, Statistics<A>::of(m, eps));
      first[c] = m.mean();
      second[c] = m.variance * unbiased;
      return m.pivot_was_poor();
    });
    if (poor && !retried) continue;
    share_sums(a, group, sums);
    update_running(a, group, sums, momentum);
    return;
  }
}

template <class A>
void pooled_statistics(const BatchNormForward& a, const Group& group, const Saved<A> saved,
                       double momentum) {
  const Scratch<double> batch(2, group.channels);
  CrossRankEntry all{};
  for (int64_t c = 0; c < group.channels; ++c) {
    all = CrossRankEntry::merged(a.cross_rank.all, a.cross_rank.ranks, a.channels.size,
                                 group.first + c);
    saved.set(c, Statistics<A>::of({all.first, 0, all.second}, a.eps));
    batch[0][c] = all.first;
    batch[1][c] = all.second * (all.count / (all.count - 1));
  }
  if (all.count > 1) update_running(a, group, batch, momentum);
}

template <class A>
void running_statistics(const BatchNormForward& a, const Group& group, const Saved<A> saved) {
  const Scratch<double> running(2, group.channels);
  double* const mean = running[0];
  double* const variance = running[1];
  const double eps = a.eps;
  read(a.running_mean, group.first, group.channels, mean);
  read(a.running_var, group.first, group.channels, variance);
  for_each_scalar(group.channels, [=](int64_t c) FASTREG_LAMBDA {
    saved.set(c, Statistics<A>::of({mean[c], 0, variance[c]}, eps));
  });
}

template <class T>
void forward(const BatchNormForward& a, const Group& group, double momentum) {
  using A = Arithmetic<T>;
  const auto* x = static_cast<const T*>(a.x.data);
  const int64_t near = group.near(sizeof(T));
  const int64_t far = a.training ? group.far(sizeof(T)) : near;
  const Output<T> y(a.y, a.numel, a.training ? Stream::Training : Stream::Inference, x, near);
  const Table<A> table(group, a.statistics ? 3 : 6);
  const Saved<A> saved = a.statistics ? Saved<A>(a, group) : Saved<A>(table[3], table.pitch());
  if (a.cross_rank.all) {
    pooled_statistics(a, group, saved, momentum);
  } else if (a.training) {
    batch_statistics<T>(a, group, saved, table, momentum);
    if (a.cross_rank.own) return;
  } else {
    running_statistics(a, group, saved);
  }
  normalize_rows(a, group, saved, table);
  if (a.affine) {
    A* const weight = static_cast<A*>(a.affine.data) + group.first;
    read(a.weight, group.first, group.channels, weight, A(1));
    read(a.bias, group.first, group.channels, weight + a.channels.size, A(0));
  }

  with_epilogue<T>(a, true, a.activation.is_gate() && a.residual, [&](auto epilogue) {
    const auto body = [=](int64_t i, int n, const Coefficients<A, 3>& k) FASTREG_MUTABLE_LAMBDA {
      prefetch<false>(x, i + far);
      if (epilogue.adds()) prefetch(epilogue.residual, i + near);
      y.store(i, epilogue.forward(i, n, madd(load(x + i, n) - k[kMean], k[kScale], k[kShift])), n);
    };
    const auto apply = [&](Tile tile) { map_tile<3>(group, tile, table, body); };
    // In training, strips measured slower than whole rows.
    for_each_tile(group, [&](Tile tile) {
      if (a.training) return apply(tile);
      for_each_strip(group, tile, apply);
    });
  });
}

}  // namespace

void batch_norm_forward(const BatchNormForward& a, Context&) {
  if (a.mask.draw) {
    for_each_tile(a.numel, kGrain,
                  [&](Tile tile) { draw_mask(a.mask, tile.begin, tile.begin + tile.length); });
  }
  if (a.batches && !a.cross_rank.all) ++*a.batches;
  const double momentum = a.cumulative ? 1.0 / *a.batches : a.momentum;
  const Plan work = plan(a, a.training && !a.cross_rank.all);
  Types::with(a.x.dtype, [&]<class T>(T) {
    work.for_each_group([&](const Group& g) { forward<T>(a, g, momentum); });
  });
}

}  // namespace fastreg::cpu
