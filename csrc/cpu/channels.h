// Walks over a dense array whose elements need per-channel coefficients. The loops here know no
// formula: they call body(i, n, k) for the n elements at offset i, with k[j] holding each lane's
// coefficient j. Vectors run on across channel boundaries, so they stay aligned with the mask's
// bytes, and odd sizes waste no lanes.
#pragma once

#include <array>

#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace fastreg::cpu {

inline constexpr int64_t kAlignment = 16;  // elements: the widest Lanes, and two bytes of mask

// `count` runs of `length` elements, `stride` apart.
struct Tile {
  int64_t begin, length, count = 1, stride = 0;
};

// Consecutive channels that are processed together, and where their elements are.
struct Group {
  int64_t first, channels;
  int64_t inner;   // consecutive elements of one channel
  int64_t period;  // after this many elements of a run, the channels repeat
  bool planar;     // coefficients are broadcast; else they are loaded from a table of one period
  Tile tile;       // one run if the group has all channels

  // How a group of one run is cut for threads. It does not depend on their number, and so neither
  // does the order of any sum.
  int64_t part_length;
  int64_t grain;   // elements that are worth a thread
  int64_t unroll;  // rows that a sum by columns takes together

  // How far ahead a first pass asks for its inputs, and any pass for what it meets cold. Alone,
  // the hardware fetches two streams at half the speed, and misses at each jump between runs.
  int64_t near(int64_t item_bytes) const {
    const int64_t lead = kLeadBytes / item_bytes;
    if (tile.count == 1) return planar ? lead : std::max(lead, unroll * period);
    if (tile.length >= 8 * lead) return lead;
    return std::max(planar ? 1 : unroll, ceil_div(lead, tile.length)) * tile.stride;
  }
  // A second pass finds a small group's inputs in cache, and asks for the next group's instead.
  int64_t far(int64_t item_bytes) const {
    return tile.count > 1 ? tile.length : kLeadBytes / item_bytes;
  }
  int64_t parts() const { return ceil_div(tile.length, part_length); }
  Tile part(int64_t index) const {
    const int64_t skip = index * part_length;
    return {tile.begin + skip, std::min(part_length, tile.length - skip), tile.count, tile.stride};
  }
  int64_t phase(Tile t) const {
    return t.begin == tile.begin ? 0
                                 : (t.begin - tile.begin) % (tile.count > 1 ? tile.stride : period);
  }
};

// What a walk's body does beside its arithmetic.
struct Needs {
  bool two_passes = true;
  bool mask = false;    // each run must then start on one of its bytes
  bool path = false;    // looking a sample up is slow, so rows are then taken one at a time
  bool costly = false;  // it draws, or has a curve to compute

  int64_t grain() const { return costly || path ? kGrain : kLightGrain; }
};

// Splits the channels into groups small enough to stay in cache between two passes, where that
// leaves long runs and enough groups for the threads. Otherwise there is one group, cut in parts.
class Plan {
 public:
  Plan(int64_t numel, Axis channels, Needs needs);
  Group group(int64_t index) const;
  // The one group of all channels.
  static Group whole(int64_t numel, Axis channels, Needs needs = {});

  template <class F>
  void for_each_group(const F& f) const {
    const int64_t work = group_size_ * (rows_ * channels_.stride + kChannelCost);
    const int64_t grain = std::max<int64_t>(needs_.grain() / work, 1);
    parallel_for(ceil_div(channels_.size, group_size_), grain, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) f(group(index));
    });
  }

 private:
  static constexpr int64_t kChannelCost = 16;  // of its coefficients, in elements

  int64_t numel_;
  Axis channels_;
  Needs needs_;
  int64_t rows_, group_size_;
  bool planar_;
};

// A group's coefficients. Fill in rows of one value a channel, then spread() them.
template <class A>
class Table : public Scratch<A> {
 public:
  Table(const Group& group, int rows)
      : Scratch<A>(rows, group.planar ? group.channels : group.period), group_(group) {}

  // Puts rows [first, last) in the form that the loops read.
  void spread(int first, int last) const;

 private:
  const Group& group_;
};

template <class A, int K>
using Coefficients = std::array<Lanes<A>, K>;

template <class A, int S>
using Terms = std::array<Lanes<A>, S>;

namespace detail {

// A lane adds at most this many terms in float before its sum moves to a double.
inline constexpr int kChain = 64;

// {f(0), ..., f(N - 1)}, unrolled so that the array lives in registers.
template <int N, class V, class F>
FASTREG_INLINE std::array<V, N> each(F f) {
  return [&]<int... I>(std::integer_sequence<int, I...>) FASTREG_LAMBDA {
    return std::array<V, N>{f(I)...};
  }(std::make_integer_sequence<int, N>{});
}

// f(0), ..., f(N - 1)
template <int N, class F>
FASTREG_INLINE void repeat(F f) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      FASTREG_LAMBDA { (f(I), ...); }(std::make_integer_sequence<int, N>{});
}

// The body is taken by value: behind a reference, every store would force its fields to be
// reloaded.
template <int K, int S, class A, class Body>
__attribute__((noinline)) void walk_planes(const Group& group, const Tile tile,
                                           const Table<A>& table, Vec<double>* sums,
                                           const Body& original) {
  using V = Lanes<A>;
  constexpr int W = kWidth<A>;
  Body body = original;
  const A* const values = table[0];
  const int64_t pitch = table.pitch();
  const int64_t inner = group.inner;
  const int64_t channels = group.channels;
  const int64_t phase = group.phase(tile);
  const int64_t first = phase ? phase / inner : 0;
  Terms<A, S> sum{};
  const auto flush = [&](int64_t c) FASTREG_LAMBDA {
    repeat<S>([&](int s) FASTREG_LAMBDA {
      sums[c * S + s] += widen_sum(sum[s]);
      sum[s] = V{};
    });
  };

  for (int64_t run = 0; run < tile.count; ++run) {
    int64_t i = tile.begin + run * tile.stride;
    int64_t c = first;
    const int64_t end = i + tile.length;
    for (int64_t edge = i - phase + (first + 1) * inner; i < end; edge += inner) {
      const auto k =
          each<K, V>([&](int j) FASTREG_LAMBDA { return splat<V>(values[j * pitch + c]); });
      const int64_t stop = std::min(edge, end);
      const int64_t next = c + 1 < channels ? c + 1 : 0;
      while (true) {
        const int64_t pause = S > 0 ? std::min(stop, i + kChain * W) : stop;
        for (; i + W <= pause; i += W) {
          const Terms<A, S> terms = body(i, W, k);
          repeat<S>([&](int s) FASTREG_LAMBDA { sum[s] += terms[s]; });
        }
        if (pause == stop) break;
        flush(c);
      }
      if (i < stop) {  // this vector ends in the next plane, or past the run
        const int own = stop - i;
        const int n = std::min<int64_t>(W, end - i);
        const Terms<A, S> terms =
            body(i, n, each<K, V>([&](int j) FASTREG_LAMBDA {
                   return first_lanes(own, k[j], splat<V>(values[j * pitch + next]));
                 }));
        repeat<S>([&](int s) FASTREG_LAMBDA { sum[s] += first_lanes(own, terms[s], V{}); });
        flush(c);
        repeat<S>([&](int s) FASTREG_LAMBDA {
          sum[s] = first_lanes(own, V{}, first_lanes(n, terms[s], V{}));
        });
        i += W;
      } else {
        flush(c);
      }
      c = next;
    }
    flush(c);
  }
}

// Sums for each column of a table.
template <class A>
class ColumnSums : public Scratch<A> {
 public:
  ColumnSums(const Group& group, int count, double* totals, int64_t pitch);
  void flush();  // adds the columns to their channels' totals, and clears them

 private:
  const Group& group_;
  int count_;
  double* totals_;
  int64_t totals_pitch_;
};

template <int K, int S, class A, class Body>
__attribute__((noinline)) void walk_columns(const Group& group, const Tile tile,
                                            const Table<A>& table, ColumnSums<A>* sums,
                                            const Body& original) {
  using V = Lanes<A>;
  constexpr int W = kWidth<A>;
  Body body = original;
  const A* const values = table[0];
  A* const columns = S > 0 ? (*sums)[0] : nullptr;
  const int64_t pitch = table.pitch();
  const int64_t period = group.period;
  const int64_t phase = group.phase(tile);
  // Takes the same column of several rows, `gap` apart, with one load of its coefficients and sums.
  const bool one_run = tile.count == 1;
  const int64_t gap = one_run ? period : tile.stride;
  const auto visit = [&](int64_t i, int n, int64_t column, int rows) FASTREG_LAMBDA {
    const auto k =
        each<K, V>([&](int j) FASTREG_LAMBDA { return load(values + j * pitch + column); });
    Terms<A, S> sum{};
    do {
      const Terms<A, S> terms = body(i, n, k);
      repeat<S>([&](int s) FASTREG_LAMBDA { sum[s] += terms[s]; });
      i += gap;
    } while (--rows > 0);
    repeat<S>([&](int s) FASTREG_LAMBDA {
      A* const to = columns + s * pitch + column;
      store(to, load(to) + (n == W ? sum[s] : first_lanes(n, sum[s], V{})));
    });
  };

  // Only sums gain, and rows within one page defeat the prefetcher unless the data is cached
  // anyway.
  const bool together = S > 0 && period % W == 0 && (gap >= 2048 || group.tile.length <= 1 << 20);
  const int64_t most = together ? group.unroll : 1;
  int chain = 0;
  for (int64_t run = 0; run < tile.count; ++run) {
    int64_t i = tile.begin + run * tile.stride;
    int64_t end = i + tile.length;
    int64_t column = phase;
    while (i + W <= end) {
      if (S > 0 && chain++ == kChain) {
        sums->flush();
        chain = 1;
      }
      int rows = 1;
      if (S > 0 && column == 0) {
        if (!one_run) rows = std::min(tile.count - run, most);
        if (one_run && end - i >= most * period) rows = most;
      }
      const int64_t stop = std::min(end - W + 1, i + period - column);
      for (; i < stop; i += W, column += W) visit(i, W, column, rows);
      if (column >= period) column -= period;
      if (one_run) {
        i += (rows - 1) * period;
      } else {
        run += rows - 1;
      }
    }
    if (i < end) visit(i, end - i, column, 1);
  }
}

// Adds the body's terms over a tile to totals[s * pitch + channel].
template <int K, int S, class A, class Body>
void sum_tile(const Group& group, Tile tile, const Table<A>& table, double* totals, int64_t pitch,
              const Body& body) {
  if (group.planar) {
    const Scratch<double> memory(1, group.channels * S * kLanes<double>);
    auto* const sums = reinterpret_cast<Vec<double>*>(memory[0]);
    std::fill_n(sums, group.channels * S, Vec<double>{});
    walk_planes<K, S>(group, tile, table, sums, body);
    for (int64_t c = 0; c < group.channels; ++c) {
      for (int s = 0; s < S; ++s) totals[s * pitch + c] += sum_lanes(sums[c * S + s]);
    }
    return;
  }
  ColumnSums<A> sums(group, S, totals, pitch);
  walk_columns<K, S>(group, tile, table, &sums, body);
  sums.flush();
}

}  // namespace detail

// Runs `body` on a tile of a group, with the table's first K rows.
template <int K, class A, class Body>
void map_tile(const Group& group, Tile tile, const Table<A>& table, Body body) {
  const auto no_terms = [body](int64_t i, int n, const Coefficients<A, K>& k)
                            FASTREG_MUTABLE_LAMBDA {
                              body(i, n, k);
                              return Terms<A, 0>{};
                            };
  if (group.planar) return detail::walk_planes<K, 0>(group, tile, table, nullptr, no_terms);
  detail::walk_columns<K, 0, A>(group, tile, table, nullptr, no_terms);
}

// Calls f(tile), in parallel, for tiles that cover an array. Each thread starts at the end of its
// share, which is what an earlier pass has left in its caches.
template <class F>
void for_each_tile(int64_t numel, int64_t grain, const F& f) {
  constexpr int64_t kStep = 256;
  constexpr int64_t kSteps = 256;
  parallel_for(ceil_div(numel, kStep), grain / kStep, [&](int64_t begin, int64_t end) {
    for (; end > begin; end -= kSteps) {
      const int64_t start = std::max(begin, end - kSteps) * kStep;
      f(Tile{start, std::min(end * kStep, numel) - start});
    }
    finish_stores();
  });
}

// The same for a group, which is shared out only if it is one run.
template <class F>
void for_each_tile(const Group& group, const F& f) {
  const Tile all = group.tile;
  if (all.count > 1) {
    f(all);
    finish_stores();
    return;
  }
  for_each_tile(all.length, group.grain,
                [&](Tile tile) { f(Tile{all.begin + tile.begin, tile.length}); });
}

// Calls f(strip) for tiles that cover `tile`. Where a table would not stay in the first-level
// cache, each takes one part of it over several rows.
template <class F>
void for_each_strip(const Group& group, Tile tile, const F& f) {
  constexpr int64_t kLength = 1024;
  const int64_t period = group.period;
  const int64_t rows = tile.length / period;
  if (!group.planar && period >= 2 * kLength && period % kAlignment == 0 && rows >= 4) {
    for (int64_t done = 0; done < period; done += kLength) {
      f(Tile{tile.begin + done, std::min(kLength, period - done), rows, period});
    }
    tile.begin += rows * period;
    tile.length -= rows * period;
  }
  if (tile.length) f(tile);
}

// Row s of the result is each channel's sum of body(...)[s].
template <int K, int S, class A, class Body>
Scratch<double> sum_channels(const Group& group, const Table<A>& table, const Body& body) {
  const int64_t parts = group.parts();
  Scratch<double> totals(parts * S, group.channels);
  const int64_t size = S * totals.pitch();
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      std::fill_n(totals[part * S], size, 0.0);
      detail::sum_tile<K, S>(group, group.part(part), table, totals[part * S], totals.pitch(),
                             body);
    }
    finish_stores();
  });
  for (int64_t part = 1; part < parts; ++part) {
    std::transform(totals[0], totals[S], totals[part * S], totals[0], std::plus<>());
  }
  return totals;
}

}  // namespace fastreg::cpu
