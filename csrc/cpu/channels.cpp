#include "cpu/channels.h"

#include <numeric>

namespace fastreg::cpu {
namespace {

constexpr int64_t kMinPlaneRun = 512;  // elements that make a jump in memory worth its miss
constexpr int64_t kMinColumnRun = 256;
constexpr int64_t kMaxRun = 1024;  // so that a few rows keep their tables in the first-level cache
constexpr int64_t kFewRows = 512;  // up to here, merging parts would cost more than the jumps
constexpr int64_t kSmallPlane =
    64;  // up to here, a table beats crossing a boundary every few vectors
constexpr int64_t kCached = 1 << 21;
constexpr int64_t kMaxParts = 64;

// A vector then touches two planes at most.
bool is_planar(int64_t inner) { return inner >= kAlignment; }

// Rows often share a cache set, which eight overflow.
int64_t unroll_for(Needs needs) { return needs.path ? 1 : 4; }

// Writes each value `inner` times, and may write one vector more.
template <class A>
void repeat_each(const A* values, int64_t count, int64_t inner, A* to) {
  for (int64_t c = 0; c < count; ++c) {  // the next channel overwrites any excess
    const auto v = splat<Vec<A>>(values[c]);
    for (int64_t i = 0; i < inner; i += kLanes<A>) store(to + c * inner + i, v);
  }
}

// Adds each `inner` of `size` columns to a total. The last plane may be a part of one.
template <class A>
void add_planes(const A* columns, int64_t size, int64_t inner, double* totals) {
  if (inner == 1) {
    return for_each_scalar(size, [=](int64_t c) FASTREG_LAMBDA { totals[c] += columns[c]; });
  }
  for (int64_t c = 0, i = 0; i < size; ++c, i += inner) {
    Vec<A> sum{};
    for_each_vector<Vec<A>>(i, std::min(i + inner, size), [&](int64_t k, int n) FASTREG_LAMBDA {
      sum += first_lanes(n, load_as<Vec<A>>(columns + k), Vec<A>{});
    });
    totals[c] += sum_lanes(widen_sum(sum));
  }
}

}  // namespace

Plan::Plan(int64_t numel, Axis channels, Needs needs)
    : numel_(numel), channels_(channels), needs_(needs) {
  const int64_t inner = channels.stride;
  const int64_t row = channels.size * inner;
  rows_ = numel / row;
  planar_ = is_planar(inner) && (inner > kSmallPlane || rows_ < 16 || rows_ > kFewRows);
  const int64_t run = std::max(planar_ ? kMinPlaneRun : kMinColumnRun,
                               planar_ ? kGrain / rows_ : std::min(kGrain / rows_, kMaxRun));
  const int64_t step = kAlignment / std::gcd(inner, kAlignment);
  group_size_ = round_up(ceil_div(run, inner), step);
  int64_t groups = ceil_div(channels.size, group_size_);
  bool balanced = groups >= 8;
  if (groups >= 2 && !balanced) {  // few groups must be even in number, and nearly so in size
    groups -= groups % 2;
    group_size_ = round_up(ceil_div(channels.size, groups), step);
    balanced = 4 * groups * group_size_ <= 5 * channels.size;
  }
  const bool whole_bytes = !needs.mask || row % 8 == 0 || rows_ == 1;
  // Many short runs cost more than they save while the whole array stays in the last-level cache.
  const bool scattered = rows_ >= 64 && numel <= kCached;
  const bool caching_pays = planar_ ? !scattered : rows_ <= kFewRows;
  // With one pass, groups only share out the work on the coefficients.
  const bool pays = needs.two_passes ? caching_pays : rows_ < 64;
  if (!balanced || !whole_bytes || !pays) group_size_ = channels.size;
}

Group Plan::group(int64_t index) const {
  if (group_size_ == channels_.size) return whole(numel_, channels_, needs_);
  const int64_t inner = channels_.stride;
  const int64_t first = index * group_size_;
  const int64_t count = std::min(group_size_, channels_.size - first);
  const int64_t run = count * inner;
  const Tile tile{first * inner, run, rows_, channels_.size * inner};
  return {.first = first,
          .channels = count,
          .inner = inner,
          .period = run,
          .planar = planar_,
          .tile = tile,
          .part_length = run,
          .grain = needs_.grain(),
          .unroll = unroll_for(needs_)};
}

Group Plan::whole(int64_t numel, Axis channels, Needs needs) {
  const bool planar = is_planar(channels.stride);
  // A short row is repeated until it fills whole vectors and is worth a loop.
  int64_t period = channels.size * channels.stride;
  if (!planar && period < kMinColumnRun) {
    period = round_up(std::min(kMinColumnRun, numel), std::lcm(period, kAlignment));
  }
  // Each part pays for its own sums, so parts grow along with their number.
  const int64_t terms = numel / (planar ? kAlignment * channels.size : period);
  const int64_t most =
      numel > needs.grain() ? std::min<int64_t>(numel / kGrain, std::sqrt(terms / 16)) : 1;
  const int64_t parts = std::bit_floor<uint64_t>(std::clamp<int64_t>(most, 1, kMaxParts));
  const int64_t part_length = round_up(ceil_div(numel, parts), kAlignment);
  return {.first = 0,
          .channels = channels.size,
          .inner = channels.stride,
          .period = period,
          .planar = planar,
          .tile = {0, numel},
          .part_length = part_length,
          .grain = needs.grain(),
          .unroll = unroll_for(needs)};
}

template <class A>
void Table<A>::spread(int first, int last) const {
  if (group_.planar) return;
  const int64_t inner = group_.inner;
  const int64_t length = group_.period + kWidth<A>;
  const Scratch<A> values(inner > 1, group_.channels);
  for (int j = first; j < last; ++j) {
    A* const row = (*this)[j];
    if (inner > 1) {
      std::copy_n(row, group_.channels, values[0]);
      repeat_each(values[0], group_.channels, inner, row);
    }
    for (int64_t done = group_.channels * inner; done < length; done *= 2) {
      std::copy_n(row, std::min(done, length - done), row + done);
    }
  }
}

namespace detail {

template <class A>
ColumnSums<A>::ColumnSums(const Group& group, int count, double* totals, int64_t pitch)
    : Scratch<A>(count, group.period),
      group_(group),
      count_(count),
      totals_(totals),
      totals_pitch_(pitch) {
  std::fill((*this)[0], (*this)[count], 0);
}

template <class A>
void ColumnSums<A>::flush() {
  const int64_t inner = group_.inner;
  const int64_t row = group_.channels * inner;
  const int64_t length = group_.period + kWidth<A>;
  for (int s = 0; s < count_; ++s) {
    double* const totals = totals_ + s * totals_pitch_;
    for (int64_t start = 0; start < length; start += row) {
      const A* const columns = (*this)[s] + start;
      const int64_t size = std::min(row, length - start);
      add_planes(columns, size, inner, totals);
    }
  }
  std::fill((*this)[0], (*this)[count_], 0);
}

template class ColumnSums<float>;
template class ColumnSums<double>;

}  // namespace detail

template class Table<float>;
template class Table<double>;

}  // namespace fastreg::cpu
