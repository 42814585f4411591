#include <algorithm>
#include <numeric>

#include "cuda/channels.cuh"

namespace fastreg::cuda {
namespace {

// Up to here a slab is left whole even if that idles most of the device: a second launch would
// cost more than the steps do.
constexpr int kFewSteps = 8;

__global__ void merge_kernel(PartialSums sums, Array totals, int64_t stride) {
  sums.merge([&](int64_t index, double total) { write(totals, index * stride, total); });
}

}  // namespace

Plan::Plan(int64_t numel, Axis axis)
    : rows(numel / (axis.size * axis.stride)), channels(axis.size), inner(axis.stride) {
  if (channels == 1) inner = numel, rows = 1;
  const bool whole_packs = inner % kPack == 0;
  planar = inner >= (whole_packs ? 64 : kThreads) || channels == 1;
  if (planar) {
    slab_channels = 1;
    width = whole_packs ? inner / kPack : ceil_div(inner + kPack - 1, kPack);
    workers = kThreads;
  } else {
    // About 64 elements a row, so a cache line or more, in whole packs and evenly shared out.
    const int64_t multiple = kPack / std::gcd<int64_t>(inner, kPack);
    const int64_t most = round_up(ceil_div(kMaxSlab, inner), multiple);
    slab_channels =
        std::min(channels, round_up(ceil_div(channels, ceil_div(channels, most)), multiple));
    width = ceil_div(slab_channels * inner, kPack);
    workers = kThreads / width * width;
  }
  slabs = ceil_div(channels, slab_channels);

  const int64_t all_steps = ceil_div(rows * width, workers);
  const int64_t processors = current_device().multiprocessors, wave = 2 * processors;
  parts = 1;
  if (all_steps > (2 * slabs >= processors ? kMaxSteps : kFewSteps)) {
    // As many as fill the last wave of blocks, but none too small to pay for its sums.
    const int64_t fewest = ceil_div(all_steps, kMaxSteps);
    parts = std::clamp(round_up(fewest * slabs, wave) / slabs, fewest,
                       ceil_div(all_steps, kFewSteps / 2));
  }
  steps = ceil_div(all_steps, parts);
  parts = ceil_div(all_steps, steps);
}

void merge(PartialSums sums, Array totals, int64_t stride, Context& context) {
  launch("merging sums", merge_kernel, {ceil_div(sums.series, kThreads / kWarp)}, context, sums,
         totals, stride);
}

}  // namespace fastreg::cuda
