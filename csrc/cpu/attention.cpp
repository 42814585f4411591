#include "cpu/attention.h"

#include "cpu/kernels.h"

namespace fastreg::cpu {
namespace attention {
namespace {

template <class A>
class Forward {
  using V = Lanes<A>;

 public:
  Forward(const AttentionForward& a, const Plan& plan)
      : a_(a),
        plan_(plan),
        keep_scale_(keep_scale(a.p)),
        multiplier_(a.query.dtype, a.allows_onednn),
        keys_(a, a.key, a.head_size, plan.head_size, multiplier_,
              {.columns = true, .once = plan.thin || a.group * plan.blocks == 1}),
        values_(a, a.value, a.value_size, plan.value_size, multiplier_,
                {.rows = true, .once = plan.thin || a.group * plan.blocks == 1}),
        block_(a, plan, multiplier_, /*row_step=*/4),
        scores_(plan, block_.most_rows()),
        rows_(1, block_.most_rows() * std::max(plan.head_size, plan.value_size)) {}

  void run(int64_t head, int64_t part) {
    block_.for_each(head, part, [&] { run_block(); });
  }

 private:
  void run_block() {
    const Block<A>& b = block_;
    const Matrix<A> query{rows_[0], b.rows, plan_.head_size, plan_.head_size};
    read_window(b.window(a_.query, a_.head_size), query);
    b.multiply(query, keys_, scores_);

    A factors[kQueries];
    for (int64_t row = 0; row < b.queries; ++row) factors[row] = weigh(row);
    b.clear_unseen(scores_);

    const Matrix<A> out{rows_[0], b.rows, plan_.value_size, plan_.value_size};
    b.combine(scores_, values_, out, /*spare=*/scores_.row(0, 0));
    write_window(out, factors, /*factor_stride=*/1, b.window(a_.out, a_.value_size));
  }

  // Turns a row of products into dropped weights, but for a factor, which it returns.
  A weigh(int64_t row) {
    const A maximum = block_.finish_scores(scores_, row);
    const auto drop = block_.dropout(row);
    V sums{};
    block_.for_each_vector(row, [&](int64_t tile, int64_t column, int64_t key) FASTREG_LAMBDA {
      A* const at = scores_.row(tile, row) + column;
      const V weight = Math<V>::exp(load(at) - maximum);
      sums += weight;
      store(at, drop(key, weight));
    });
    const A sum = sum_lanes(sums);
    return sum == 0 ? 0 : keep_scale_ / sum;
  }

  const AttentionForward& a_;
  const Plan& plan_;
  const A keep_scale_;
  const Multiplier<A> multiplier_;
  Operands<A> keys_, values_;
  Block<A> block_;
  const Scores<A> scores_;
  const Scratch<A> rows_;  // of the query, and then of the result
};

// The gradients of one head's keys or values. Unless the plan is thin they have a column for each
// key, so that they are summed with no tile of scores being transposed.
template <class A>
class KeySums {
 public:
  KeySums(const Attention& a, const Plan& plan, const Matrices& result, int64_t size,
          int64_t padded_size, A factor, int64_t copies)
      : a_(a),
        plan_(plan),
        result_(result),
        size_(size),
        padded_size_(padded_size),
        factor_(factor),
        memory_(result ? copies * plan.tiles : 0, padded_size * kKeys) {}

  Matrix<A> tile(int64_t copy, Tile tile) const {
    A* const data = memory_[copy * plan_.tiles + tile.index];
    if (!plan_.thin) return {data, padded_size_, tile.keys, kKeys};
    return {data, std::min(tile.keys, a_.keys - tile.index * kKeys), padded_size_, padded_size_};
  }

  void clear(int64_t copy) const {
    for (int64_t index = 0; result_ && index < plan_.tiles; ++index)
      whole_tile(copy, index).clear();
  }

  // Adds up a head's parts, which are the copies from `first` on, and writes the total.
  // `spare` has room for a tile.
  void finish(int64_t head, int64_t first, A* spare) const {
    if (!result_) return;
    for (int64_t index = 0; index < plan_.tiles; ++index) {
      const Matrix<A> total = whole_tile(first, index);
      for (int64_t part = 1; part < plan_.parts; ++part) {
        const Matrix<A> more = whole_tile(first + part, index);
        for (int64_t row = 0; row < total.rows; ++row) {
          for_each_scalar(total.columns, [=](int64_t c) { total[row][c] += more[row][c]; });
        }
      }
      write_window(plan_.thin ? total : transposed(total, spare, padded_size_), &factor_,
                   /*factor_stride=*/0, tile_window(a_, result_, head * a_.group, index, size_));
    }
  }

 private:
  Matrix<A> whole_tile(int64_t copy, int64_t index) const {
    return tile(copy, {index, padded_keys(std::min(kKeys, a_.keys - index * kKeys))});
  }

  const Attention& a_;
  const Plan& plan_;
  const Matrices& result_;
  int64_t size_, padded_size_;
  A factor_;
  Scratch<A> memory_;
};

template <class A>
struct Sums {
  KeySums<A> keys, values;

  Sums(const AttentionBackward& a, const Plan& plan, int64_t copies)
      : keys(a, plan, a.grad_key, a.head_size, plan.head_size, a.scale, copies),
        values(a, plan, a.grad_value, a.value_size, plan.value_size, keep_scale(a.p), copies) {}

  void finish(int64_t head, int64_t first, A* spare) const {
    keys.finish(head, first, spare);
    values.finish(head, first, spare);
  }
};

// With weights P, and F their dropout's factors:
//
//   grad_value = (P F)^T grad_out         G = F (grad_out value^T)
//   grad_score = P (G - row sum of P G)
//   grad_query = scale grad_score key     grad_key = scale grad_score^T query
template <class A>
class Backward {
  using V = Lanes<A>;

 public:
  // Tasks that share heads each have a copy in `shared`.
  Backward(const AttentionBackward& a, const Plan& plan, const Sums<A>& shared)
      : a_(a),
        plan_(plan),
        keep_scale_(keep_scale(a.p)),
        multiplier_(a.query.dtype, a.allows_onednn),
        keys_(a, a.key, a.head_size, plan.head_size, multiplier_,
              {.rows = true, .columns = true, .once = plan.thin}),
        values_(a, a.value, a.value_size, plan.value_size, multiplier_,
                {.columns = true, .once = plan.thin}),
        block_(a, plan, multiplier_, /*row_step=*/kMatrixStep),
        weights_(plan, block_.most_rows()),
        grads_(plan, block_.most_rows()),
        rows_(kRowArrays, kKeys * std::max({plan.head_size, plan.value_size, kQueries})),
        own_(a, plan, plan.parts == 1),
        sums_(plan.parts == 1 ? own_ : shared) {}

  void run(int64_t head, int64_t part) {
    const int64_t copy = plan_.parts == 1 ? 0 : head * plan_.parts + part;
    sums_.keys.clear(copy);
    sums_.values.clear(copy);
    block_.for_each(head, part, [&] { run_block(copy); });
    if (plan_.parts == 1) sums_.finish(head, copy, rows_[kSpare]);
  }

 private:
  enum RowArray { kRows, kQuery, kGrad, kSpare, kRowArrays };

  void run_block(int64_t copy) {
    const Block<A>& b = block_;
    const Matrix<A> query =
        multiply_rows(a_.query, a_.head_size, plan_.head_size, keys_, weights_, kQuery);
    const Matrix<A> grad =
        multiply_rows(a_.grad_out, a_.value_size, plan_.value_size, values_, grads_, kGrad);
    for (int64_t row = 0; row < b.queries; ++row) differentiate(row);
    b.clear_unseen(weights_);
    b.clear_unseen(grads_);
    if (a_.grad_mask) add_to_mask_gradient();
    if (a_.grad_query) {
      const Matrix<A> grad_query{rows_[kRows], b.rows, plan_.head_size, plan_.head_size};
      b.combine(grads_, keys_, grad_query, rows_[kSpare]);
      const A scale = a_.scale;
      write_window(grad_query, &scale, /*factor_stride=*/0, b.window(a_.grad_query, a_.head_size));
    }
    if (a_.grad_key) add_to_sums(grads_, query, sums_.keys, copy);
    if (a_.grad_value) add_to_sums(weights_, grad, sums_.values, copy);
  }

  // Sets `products` to the block's rows of `source` times the operands. Returns those rows as
  // add_to_sums takes them, in the array `kept`.
  Matrix<A> multiply_rows(const Matrices& source, int64_t size, int64_t padded_size,
                          Operands<A>& operands, const Scores<A>& products, RowArray kept) {
    const Matrix<A> rows{rows_[plan_.thin ? kept : kRows], block_.rows, padded_size, padded_size};
    read_window(block_.window(source, size), rows);
    const Matrix<A> result =
        plan_.thin ? rows : multiplier_.left(transposed(rows, rows_[kept], kQueries));
    block_.multiply(rows, operands, products);
    return result;
  }

  // sums += scores^T rows. It may overwrite the scores.
  void add_to_sums(const Scores<A>& scores, Matrix<A> rows, const KeySums<A>& sums, int64_t copy) {
    constexpr DType kType = std::is_same_v<A, float> ? DType::Float32 : DType::Float64;
    const Matrices source{{rows.data, kType}, {}, rows.pitch, 1};
    for (const Tile tile : block_.tiles) {
      const Matrix<A> part = scores.tile(tile, block_.rows);
      if (plan_.thin) {
        add_rows(part, /*transposes=*/true, {source, 0, rows.rows, rows.columns},
                 sums.tile(copy, tile));
      } else {
        multiplier_.multiply(rows, multiplier_.right(part), sums.tile(copy, tile), /*adds=*/true);
      }
    }
  }

  // Turns a row of both products into the dropped weights, unscaled, and the scores' gradients.
  void differentiate(int64_t row) {
    const A maximum = block_.finish_scores(weights_, row);
    const auto drop = block_.dropout(row);
    V sums{};
    V grad_sums{};
    block_.for_each_vector(row, [&](int64_t tile, int64_t column, int64_t key) FASTREG_LAMBDA {
      A* const weight_at = weights_.row(tile, row) + column;
      const V weight = Math<V>::exp(load(weight_at) - maximum);
      store(weight_at, weight);
      sums += weight;
      grad_sums = madd(weight, drop(key, load(grads_.row(tile, row) + column)), grad_sums);
    });
    const A sum = sum_lanes(sums);
    const A share = sum == 0 ? 0 : 1 / sum;
    const A scale = keep_scale_;
    const A mean_grad = sum_lanes(grad_sums) * share * scale;
    block_.for_each_vector(row, [&](int64_t tile, int64_t column, int64_t key) FASTREG_LAMBDA {
      A* const weight_at = weights_.row(tile, row) + column;
      A* const grad_at = grads_.row(tile, row) + column;
      const V weight = load(weight_at) * share;
      const V kept = drop(key, weight);
      store(weight_at, kept);
      store(grad_at, madd(kept, load(grad_at) * scale, weight * -mean_grad));
    });
  }

  void add_to_mask_gradient() const {
    const Matrices& result = a_.grad_mask;
    A* const first = static_cast<A*>(result.data) + block_.window(result, a_.keys).offset;
    for (int64_t row = 0; row < block_.queries; ++row) {
      A* const to = first + row * result.row_stride;
      block_.for_each_vector(row, [&](int64_t tile, int64_t column, int64_t key) FASTREG_LAMBDA {
        const V grad = load(grads_.row(tile, row) + column);
        const int n = std::min<int64_t>(a_.keys - key, kWidth<A>);
        if (result.column_stride == 0) {
          *to += sum_lanes(grad);
        } else {
          store(to + key, load(to + key, n) + grad, n);
        }
      });
    }
  }

  const AttentionBackward& a_;
  const Plan& plan_;
  const A keep_scale_;
  const Multiplier<A> multiplier_;
  Operands<A> keys_, values_;
  Block<A> block_;
  const Scores<A> weights_, grads_;
  const Scratch<A> rows_;
  const Sums<A> own_;
  const Sums<A>& sums_;
};

template <class A>
void forward(const AttentionForward& a) {
  const Plan plan(a, /*may_share_heads=*/true);
  plan.share_out<Forward<A>>(a, a, plan);
}

template <class A>
void backward(const AttentionBackward& a) {
  // One thread has to take all the queries that add to one row of the mask's gradient.
  const Plan plan(a, /*may_share_heads=*/!a.grad_mask || a.grad_mask.row_stride != 0);
  const Sums<A> shared(a, plan, plan.parts > 1 ? plan.heads * plan.parts : 0);
  plan.share_out<Backward<A>>(a, a, plan, shared);
  if (plan.parts == 1) return;
  parallel_for(plan.heads, 1, [&](int64_t begin, int64_t end) {
    const Scratch<A> spare(1, kKeys * std::max(plan.head_size, plan.value_size));
    for (int64_t head = begin; head < end; ++head) shared.finish(head, head * plan.parts, spare[0]);
  });
}

}  // namespace
}  // namespace attention

void attention_forward(const AttentionForward& a, Context&) {
  if (a.query.dtype == DType::Float64) return attention::forward<double>(a);
  attention::forward<float>(a);
}

void attention_backward(const AttentionBackward& a, Context&) {
  if (a.query.dtype == DType::Float64) return attention::backward<double>(a);
  attention::backward<float>(a);
}

}  // namespace fastreg::cpu
