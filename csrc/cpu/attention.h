// What attention's two directions share.
//
// A thread takes a block of queries at a time, and holds their scores against all keys, in tiles.
// With whole rows at hand the backward pass can compute the softmax again, and so needs neither the
// forward pass's result nor its statistics.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/mask.h"
#include "cpu/matrix.h"
#include "cpu/parallel.h"

namespace fastreg::cpu::attention {

inline constexpr int64_t kQueries = 64;  // in a block
inline constexpr int64_t kKeys = 128;    // in a tile

// How a call is shared out. A task is some of the blocks that use one head of keys and values. The
// plan depends on the shape alone, and so does the order of every sum.
struct Plan {
  int64_t heads;   // of keys and values, over all batches
  int64_t blocks;  // of one head of queries
  int64_t parts;   // tasks for each of `heads`
  int64_t tiles;
  int64_t head_size, value_size;  // padded
  // So few queries use each key that copying it would cost more than the products do, as in
  // decoding. Keys and values are then read where they lie, and nothing is padded.
  bool thin;

  Plan(const Attention& a, bool may_share_heads)
      : heads(1),
        blocks(ceil_div(a.queries, kQueries)),
        tiles(ceil_div(a.keys, kKeys)),
        head_size(round_up(std::max<int64_t>(a.head_size, 1), kMatrixStep)),
        value_size(round_up(a.value_size, kMatrixStep)),
        thin(a.group * a.queries <= 8 && a.key.column_stride == 1 && a.value.column_stride == 1) {
    constexpr int64_t kEnoughTasks = 16;
    constexpr int64_t kFewestBlocks = 4;  // that pay for a task's copy of the keys and values
    for (const int64_t size : a.batch) heads *= size;
    heads /= a.group;
    const int64_t most = may_share_heads ? a.group * blocks / kFewestBlocks : 1;
    parts = std::max<int64_t>(std::min(ceil_div(kEnoughTasks, heads), most), 1);
  }

  // Calls run(head, part) of a Worker in each thread. Masks make tasks unequal, so a thread takes
  // the next when it is free.
  template <class Worker, class... Arguments>
  void share_out(const Attention& a, const Arguments&... arguments) const {
    constexpr int64_t kWorthAThread = 1 << 19;  // multiplications
    const int64_t tasks = heads * parts;
    const int64_t work = a.group * (a.queries + kMatrixStep) * (a.keys + kMatrixStep) *
                         (head_size + value_size) / parts;
    std::atomic<int64_t> next = 0;
    const int64_t chunk = ceil_div(kWorthAThread, work);
    parallel_for(tasks, chunk, [&](int64_t, int64_t) {
      Worker worker(arguments...);
      for (int64_t first; (first = next.fetch_add(chunk)) < tasks;) {
        for (int64_t task = first; task < std::min(first + chunk, tasks); ++task) {
          worker.run(task / parts, task % parts);
        }
      }
    });
  }
};

// Where a head starts in `m`. Heads are the query's, counted over all batches, and `group` of them
// share one of m's.
inline int64_t head_offset(const Attention& a, const Matrices& m, int64_t head, int64_t group = 1) {
  int64_t offset = 0;
  for (size_t dim = a.batch.size(); dim-- > 0;) {
    offset += head % a.batch[dim] / std::exchange(group, 1) * m.batch_strides[dim];
    head /= a.batch[dim];
  }
  return offset;
}

// oneDNN keeps a kernel for each shape for good, so a tile has few widths.
inline int64_t padded_keys(int64_t keys) {
  return round_up(keys, keys <= kMatrixStep ? kMatrixStep : 2 * kMatrixStep);
}

// A tile of keys that some query of a block sees.
struct Tile {
  int64_t index;
  int64_t keys;  // padded
};

// A tile of keys or values, or of their gradients, in the head of the query's `head`.
inline Window tile_window(const Attention& a, const Matrices& m, int64_t head, int64_t tile,
                          int64_t size) {
  const int64_t first = tile * kKeys;
  return {m, head_offset(a, m, head, a.group) + first * m.row_stride,
          std::min(kKeys, a.keys - first), size};
}

// The keys or the values of one head, as right operands. A tile is copied when it is first used.
template <class A>
class Operands {
 public:
  struct Forms {
    bool rows = false;     // a row for each key
    bool columns = false;  // a column for each key
    bool once = false;     // each tile is used once, so all can take one place in the cache
  };

  Operands(const Attention& a, const Matrices& source, int64_t size, int64_t padded_size,
           const Multiplier<A>& multiplier, Forms forms)
      : a_(a),
        source_(source),
        multiplier_(multiplier),
        forms_(forms),
        size_(size),
        padded_size_(padded_size),
        owners_(forms.once ? 1 : ceil_div(a.keys, kKeys), -1),
        row_tiles_(owners_.size()),
        rows_(forms.rows ? owners_.size() : 1, kKeys * padded_size),
        columns_(forms.columns ? owners_.size() : 0, padded_size * kKeys) {}

  // `head` is the query's.
  Matrix<A> rows(int64_t head, int64_t tile) { return row_tiles_[prepare(head, tile)]; }
  Matrix<A> columns(int64_t head, int64_t tile) {
    return {columns_[prepare(head, tile)], padded_size_, kKeys, kKeys};
  }

  // The part of a tile that a block sees, where it lies.
  Window window(int64_t head, Tile tile) const {
    Window whole = tile_window(a_, source_, head, tile.index, size_);
    whole.rows = std::min(whole.rows, tile.keys);
    return whole;
  }

 private:
  // Returns the tile's place.
  int64_t prepare(int64_t head, int64_t tile) {
    const int64_t place = forms_.once ? 0 : tile;
    const int64_t owner = head / a_.group * a_.keys + tile;
    if (std::exchange(owners_[place], owner) == owner) return place;
    const Window window = tile_window(a_, source_, head, tile, size_);
    Matrix<A>& rows = row_tiles_[place];
    rows = {rows_[forms_.rows ? place : 0], padded_keys(window.rows), padded_size_, padded_size_};
    // Rows that are read often are worth a copy without gaps.
    const bool read_once = !forms_.rows || (forms_.once && !multiplier_.rounds());
    if (read_once && rows.fits(window)) {
      rows.data = static_cast<A*>(source_.data) + window.offset;
      rows.pitch = source_.row_stride;
    } else {
      read_window(window, rows);
    }
    if (forms_.columns) multiplier_.right(transposed(rows, columns_[place], kKeys));
    if (forms_.rows) multiplier_.right(rows);
    return place;
  }

  const Attention& a_;
  const Matrices& source_;
  const Multiplier<A>& multiplier_;
  Forms forms_;
  int64_t size_, padded_size_;
  std::vector<int64_t> owners_;  // which tile of which head each place holds
  std::vector<Matrix<A>> row_tiles_;
  Scratch<A> rows_, columns_;
};

// One value for each query of a block and each key.
template <class A>
class Scores {
 public:
  // Three spare rows keep the tiles of one row in different sets of the cache.
  Scores(const Plan& plan, int64_t rows) : memory_(plan.tiles, (rows + 3) * kKeys) {}

  Matrix<A> tile(Tile tile, int64_t rows) const {
    return {memory_[tile.index], rows, tile.keys, kKeys};
  }
  FASTREG_INLINE A* row(int64_t tile, int64_t row) const { return memory_[tile] + row * kKeys; }

 private:
  Scratch<A> memory_;
};

// A block of queries: which keys they see, their dropout, and the softmax of their scores.
template <class A>
class Block {
  using V = Lanes<A>;
  static constexpr int W = kWidth<A>;
  static constexpr A kHidden = -INFINITY;

 public:
  int64_t head;
  int64_t first;    // query
  int64_t queries;  // real ones
  int64_t rows;     // padded
  std::vector<Tile> tiles;

  // Rows are padded to a multiple of `row_step`, unless the plan is thin.
  Block(const Attention& a, const Plan& plan, const Multiplier<A>& multiplier, int64_t row_step)
      : a_(a),
        plan_(plan),
        multiplier_(multiplier),
        row_step_(plan.thin ? 1 : row_step),
        scale_(a.scale),
        row_bytes_(ceil_div(a.keys, 8)),
        bits_(a.p > 0, std::min(a.queries, kQueries) * row_bytes_),
        bias_(bool(a.mask), a.keys + kMatrixStep) {}

  int64_t most_rows() const { return round_up(std::min(a_.queries, kQueries), row_step_); }

  // Calls f() as each of a task's blocks in turn. A task takes every `parts`-th, which evens causal
  // ones out.
  template <class F>
  void for_each(int64_t shared_head, int64_t part, F f) {
    for (int64_t index = part; index < a_.group * plan_.blocks; index += plan_.parts) {
      move_to(shared_head * a_.group + index / plan_.blocks, index % plan_.blocks * kQueries);
      f();
    }
  }

  // Its rows of the query, or of an array that is shaped like it.
  Window window(const Matrices& m, int64_t columns) const {
    return {m, head_offset(a_, m, head) + first * m.row_stride, queries, columns};
  }

  // products = left operands^T, for a row of `left` for each query. It may overwrite `left`.
  void multiply(Matrix<A> left, Operands<A>& operands, const Scores<A>& products) const {
    if (!plan_.thin) multiplier_.left(left);
    for (const Tile tile : tiles) {
      const Matrix<A> out = products.tile(tile, rows);
      if (plan_.thin) {
        dot_rows(left, operands.window(head, tile), out);
      } else {
        multiplier_.multiply(left, operands.columns(head, tile.index), out, /*adds=*/false);
      }
    }
  }

  // out = weights operands. `spare` has room for a tile, and may be the first of `weights`.
  void combine(const Scores<A>& weights, Operands<A>& operands, Matrix<A> out, A* spare) const {
    if (plan_.thin || tiles.empty()) out.clear();
    for (const Tile& tile : tiles) {
      const Matrix<A> left = weights.tile(tile, rows);
      if (plan_.thin) {
        add_rows(left, /*transposes=*/false, operands.window(head, tile), out);
      } else {
        multiplier_.multiply(multiplier_.left(left, spare), operands.rows(head, tile.index), out,
                             /*adds=*/&tile != &tiles[0]);
      }
    }
  }

  // Calls f(tile, column, key) for each vector of a row that has a key which the query may see.
  template <class F>
  FASTREG_INLINE void for_each_vector(int64_t row, F f) const {
    const int64_t limit = keys_seen(row);
    for (const Tile tile : tiles) {
      const int64_t start = tile.index * kKeys;
      const int64_t columns = std::min(tile.keys, limit - start);
      for (int64_t column = 0; column < columns; column += W) f(tile.index, column, start + column);
    }
  }

  // Zeroes what for_each_vector leaves out.
  void clear_unseen(const Scores<A>& scores) const {
    for (const Tile tile : tiles) {
      const Matrix<A> m = scores.tile(tile, rows);
      m.clear(queries);
      for (int64_t row = 0; row < queries; ++row) {
        const int64_t seen = std::max<int64_t>(keys_seen(row) - tile.index * kKeys, 0);
        if (seen >= tile.keys) break;
        for (int64_t c = round_up(seen, W); c < tile.keys; c += W) store(m[row] + c, V{});
      }
    }
  }

  // Scales and masks a row of products. Returns what to subtract before `exp`: their maximum, or
  // zero if all are hidden.
  FASTREG_INLINE A finish_scores(const Scores<A>& scores, int64_t row) {
    const A* const bias = a_.mask ? bias_row(row, 0, a_.keys) : nullptr;
    const int64_t limit = keys_seen(row);
    const V scale = splat<V>(scale_);
    V largest = splat<V>(kHidden);
    for_each_vector(row, [&](int64_t tile, int64_t column, int64_t key) FASTREG_LAMBDA {
      A* const at = scores.row(tile, row) + column;
      V score = bias ? madd(load(at), scale, load(bias + key)) : load(at) * scale;
      if (key + W > limit) score = first_lanes(limit - key, score, splat<V>(kHidden));
      store(at, score);
      largest = Math<V>::larger(score, largest);
    });
    const A maximum = largest_lane(largest);
    return maximum == kHidden ? 0 : maximum;
  }

  // Zeroes the dropped ones among a row's values from `key` on.
  class Dropout {
   public:
    explicit Dropout(const uint8_t* bits) : bits_(bits) {}

    FASTREG_INLINE V operator()(int64_t key, V values) const {
      if (!bits_) return values;
      const uint32_t bits = detail::get<uint16_t>(bits_ + (key >> 3));
      return where_bits(W < 8 ? bits >> (key & 7) : bits, values);
    }

   private:
    const uint8_t* bits_;
  };

  Dropout dropout(int64_t row) const {
    return Dropout(a_.p > 0 ? bits_[0] + row * row_bytes_ : nullptr);
  }

 private:
  FASTREG_INLINE int64_t keys_seen(int64_t row) const {
    return a_.causal ? std::min(a_.keys, first + row + 1) : a_.keys;
  }

  void move_to(int64_t new_head, int64_t new_first) {
    head = new_head;
    first = new_first;
    queries = std::min(kQueries, a_.queries - first);
    rows = round_up(queries, row_step_);
    if (a_.mask) mask_offset_ = window(a_.mask, a_.keys).offset;
    tiles.clear();
    const int64_t end = keys_seen(queries - 1);
    for (int64_t start = 0; start < end; start += kKeys) {
      const int64_t keys = std::min(kKeys, end - start);
      const int64_t shown = a_.mask ? shown_keys(start, keys) : keys;
      if (shown) tiles.push_back({start / kKeys, padded_keys(shown)});
    }
    if (a_.p == 0) return;
    const int64_t first_byte = (head * a_.queries + first) * row_bytes_;
    const int64_t bytes = queries * row_bytes_;
    if (!a_.dropout_key) {
      std::copy_n(a_.bits + first_byte, bytes, bits_[0]);
      return;
    }
    draw(first_byte, bytes);
    if (a_.bits) std::copy_n(bits_[0], bytes, a_.bits + first_byte);
  }

  // Keys beyond the last tile need no bits. Unless they are many, one long draw is quicker.
  void draw(int64_t first_byte, int64_t bytes) const {
    const int64_t keys = tiles.empty() ? 0 : tiles.back().index * kKeys + tiles.back().keys;
    const int64_t drawn = round_up(keys / 8, kDrawBytes);
    if (drawn >= row_bytes_) return draw_bytes(*a_.dropout_key, a_.p, first_byte, bytes, bits_[0]);
    std::fill_n(bits_[0], bytes, 0);
    for (int64_t start = 0; start < bytes; start += row_bytes_) {
      draw_bytes(*a_.dropout_key, a_.p, first_byte + start, drawn, bits_[0] + start);
    }
  }

  // Of `keys` from `start` on, a number that takes in all that the mask shows to any query.
  int64_t shown_keys(int64_t start, int64_t keys) {
    int64_t shown = 0;
    // From the last query up, since under a causal mask that one sees the most.
    for (int64_t row = a_.mask.row_stride ? queries : 1; row-- > 0 && shown < keys;) {
      const A* const bias = bias_row(row, start, keys) + start;
      for (int64_t end = keys; end > shown; end = (end - 1) / W * W) {
        const int64_t begin = (end - 1) / W * W;
        const uint32_t hidden = bits_at_most(load(bias + begin), splat<V>(kHidden));
        if (std::countr_one(hidden) < end - begin) shown = std::min(padded_keys(end), keys);
      }
    }
    return shown;
  }

  // A row of the mask as numbers to add. At least `keys` of them from `start` on are right.
  const A* bias_row(int64_t row, int64_t start, int64_t keys) {
    const Matrices& mask = a_.mask;
    const int64_t row_offset = mask_offset_ + row * mask.row_stride;
    if (row_offset == held_row_) return bias_[0];
    held_row_ = keys == a_.keys ? row_offset : -1;
    const int64_t stride = mask.column_stride;
    const int64_t offset = row_offset + start * stride;
    A* const to = bias_[0] + start;
    if (!a_.mask_is_bool) {
      read_window<A>({mask, offset, 1, keys}, {to, 1, keys, 0});
      return bias_[0];
    }
    const uint8_t* const shown = static_cast<const uint8_t*>(mask.data) + offset;
    const auto convert = [=](auto step) FASTREG_LAMBDA {
      for_each_scalar(keys,
                      [=](int64_t k) FASTREG_LAMBDA { to[k] = shown[k * step] ? 0 : kHidden; });
    };
    if (stride == 1) {
      convert(std::integral_constant<int, 1>{});
    } else {
      convert(stride);
    }
    return bias_[0];
  }

  const Attention& a_;
  const Plan& plan_;
  const Multiplier<A>& multiplier_;
  int64_t row_step_;
  A scale_;
  int64_t row_bytes_;
  Scratch<uint8_t> bits_;
  Scratch<A> bias_;
  int64_t mask_offset_ = 0;
  int64_t held_row_ = -1;  // the offset of the mask's row that is whole in bias_
};

}  // namespace fastreg::cpu::attention
