#include <algorithm>
#include <numeric>

#include "cuda/channels.cuh"

namespace fastreg::cuda {
namespace {

// The most terms that a lane adds in float.
constexpr int kMaxSumSteps = 64;
// A block with fewer steps does not pay for its sums.
constexpr int kMinSumSteps = 4;
// Up to here a slab is left whole even if that idles most of the device: a second launch would
// cost more than the steps do.
constexpr int kFewSteps = 16;
// With no sums a block costs little, and short ones leave the device less idle at the end.
constexpr int kMaxPlainSteps = 32;

__global__ void merge_kernel(PartialSums sums, Array totals, int64_t stride) {
  sums.merge([&](int64_t index, double total) { write(totals, index * stride, total); });
}

// About 64 elements a row, so a cache line or more, in whole packs and evenly shared out.
int channels_in_slab(int64_t channels, int64_t inner) {
  const int64_t multiple = kPack / std::gcd<int64_t>(inner, kPack);
  const int64_t most = round_up(ceil_div(kMaxSlab, inner), multiple);
  return std::min(channels, round_up(ceil_div(channels, ceil_div(channels, most)), multiple));
}

// Into how many parts to cut each slab of `steps` steps.
int64_t choose_parts(int64_t slabs, int64_t steps, Plan::Kernel kernel) {
  const int64_t wave = kernel.resident * current_device().multiprocessors;
  const bool fills_device = 4 * slabs >= 3 * wave;
  if (kernel.sums && steps <= (fills_device ? kMaxSumSteps : kFewSteps)) return 1;
  const int64_t fewest = ceil_div(steps, kernel.sums ? kMaxSumSteps : kMaxPlainSteps);
  const int64_t most = kernel.sums ? ceil_div(steps, kMinSumSteps) : steps;
  // As many as fill the last wave of blocks.
  return std::clamp(round_up(fewest * slabs, wave) / slabs, fewest, most);
}

}  // namespace

Plan::Plan(int64_t numel, Axis axis, Kernel kernel)
    : channels(axis.size), inner(axis.size == 1 ? numel : axis.stride) {
  rows = numel / row_length();
  const bool whole_packs = inner % kPack == 0;
  planar = inner >= (whole_packs ? 64 : kThreads) || channels == 1;
  slab_channels = planar ? 1 : channels_in_slab(channels, inner);
  slabs = Divisor(ceil_div(channels, slab_channels));
  // A ragged plane can start anywhere in a pack.
  const int64_t lead = planar && !whole_packs ? kPack - 1 : 0;
  width = Divisor(ceil_div(lead + slab_channels * inner, kPack));
  workers = planar ? kThreads : kThreads / width.value() * width.value();
  shift = workers % width.value();
  jump = workers / width.value() * row_length() + shift * kPack;
  wrap = row_length() - width.value() * kPack;
  per_step = Divisor(workers);
  per_plane = Divisor(inner);
  block_lanes = planar ? kThreads : workers / width.value() * inner;

  const int64_t all_steps = ceil_div(rows * width.value(), workers);
  steps = ceil_div(all_steps, choose_parts(slabs.value(), all_steps, kernel));
  parts = ceil_div(all_steps, steps);
}

void Plan::prepare_mask(const Mask& mask, Context& context) const {
  if (!mask.bits || !ragged() || channels == 1) return;
  const int64_t words = ceil_div(rows * row_length(), 32);
  check(cudaMemsetAsync(mask.bits, 0, 4 * words, static_cast<cudaStream_t>(context.stream)),
        "clearing a mask");
}

void merge(PartialSums sums, Array totals, int64_t stride, Context& context) {
  launch("merging sums", merge_kernel, {ceil_div(sums.series, kThreads / kWarp)}, context, sums,
         totals, stride);
}

}  // namespace fastreg::cuda
