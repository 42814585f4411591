// What BatchNorm's two directions share. Each is one kernel with two stages: sum over the batch,
// then apply.
//
//   one launch   A block has whole channels. It runs both stages, and keeps its input in shared
//                memory between them.
//   two passes   Blocks share channels, and the stages are launched apart. If a channel has few
//                parts, each block of the second pass adds their sums up. Otherwise a launch
//                between the two does.
//   grid sync    As two passes, but in one cooperative launch that keeps the input on chip.
//                Chosen only under FASTREG_CUDA_GRID_SYNC=1.
#pragma once

#include <cooperative_groups.h>

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "common/batch_norm.h"
#include "cuda/channels.cuh"
#include "cuda/epilogue.cuh"

namespace fastreg::cuda::batch_norm {

// Blocks on a multiprocessor. Doubles need twice the registers.
template <class T>
constexpr int kResident = sizeof(T) == 8 ? 1 : 2;

// The rows of a block's coefficient table; see common/batch_norm.h.
enum Row { kMean, kMeanLow, kInvstd, kScale, kShift, kSlope, kOffset, kRows };

// The per-channel arrays that a block reads at its start.
enum Input { kWeight, kBias, kRunningMean, kRunningVar, kInputs };

// What one launch does.
struct Stages {
  bool sum, apply;
  int kept;             // of each thread's first packs, this many stay in shared memory
  PartialSums partial;  // unless one block sums and applies
  bool merged;          // between the stages, the parts' sums are added up into part 0
};

template <class A>
struct alignas(16) Shared {
  SumSpace<A, 2> space;
  double inputs[kInputs][kMaxSlab];
  A table[kRows][kMaxSlab];
};

// The packs that stay on chip. A thread reads only what it wrote itself.
template <class T, int kArrays>
struct Stash {
  static constexpr int kStepBytes = kArrays * kThreads * sizeof(Stored<T>);

  static FASTREG_DEVICE uint4& at(int step, int array, int quad) {
    uint4* const quads = reinterpret_cast<uint4*>(shared_memory<Shared<Arithmetic<T>>>() + 1);
    return quads[((step * kArrays + array) * Stored<T>::kQuads + quad) * kThreads + threadIdx.x];
  }
  static FASTREG_DEVICE void put(int step, int array, const Stored<T>& pack) {
    FASTREG_UNROLL
    for (int q = 0; q < pack.kQuads; ++q) at(step, array, q) = pack.quads[q];
  }
  static FASTREG_DEVICE Stored<T> get(int step, int array) {
    Stored<T> pack;
    FASTREG_UNROLL
    for (int q = 0; q < pack.kQuads; ++q) pack.quads[q] = at(step, array, q);
    return pack;
  }
};

// A block's state, and what both directions do with it. "Own" values are those of the channel that
// the thread looks after.
template <class T>
struct Block {
  using A = Arithmetic<T>;
  const BatchNorm& a;
  const Plan& plan;
  const Stages& stages;
  const Tile tile;
  Shared<A>& shared;

  // A pass that only applies runs backwards, starting with what the last one left in L2.
  FASTREG_DEVICE Block(const BatchNorm& a, const Plan& plan, const Stages& stages)
      : a(a),
        plan(plan),
        stages(stages),
        tile(plan, stages.sum ? blockIdx.x : gridDim.x - 1 - blockIdx.x),
        shared(*shared_memory<Shared<A>>()) {}

  FASTREG_DEVICE A& own(Row row) const { return shared.table[row][threadIdx.x]; }
  FASTREG_DEVICE double own(Input input) const { return shared.inputs[input][threadIdx.x]; }
  FASTREG_DEVICE double& own_total(int sum) const { return shared.space.totals[sum][threadIdx.x]; }
  FASTREG_DEVICE Statistics<A> own_statistics() const {
    return {own(kMean), own(kMeanLow), own(kInvstd)};
  }
  // A thread with no channel gets the slab's first, so that reading needs no branch.
  FASTREG_DEVICE A& saved(int field) const {
    const int64_t c = tile.has_channel() ? tile.channel() : tile.first;
    return static_cast<A*>(a.statistics.data)[field * plan.channels + c];
  }
  FASTREG_DEVICE Lanes<A> lanes(Row row) const { return tile.spread(shared.table[row]); }

  // Each array is read by other warps, since one thread would wait for them in turn.
  FASTREG_DEVICE void read_inputs(Array running_mean, Array running_var) const {
    static_assert(kInputs * kMaxSlab == kThreads);
    const int input = threadIdx.x / kMaxSlab;
    const int c = threadIdx.x % kMaxSlab;
    if (c >= tile.channels) return;
    Array array = a.weight;
    if (input == kBias) array = a.bias;
    if (input == kRunningMean) array = running_mean;
    if (input == kRunningVar) array = running_var;
    shared.inputs[input][c] = read<double>(array, tile.first + c, input == kWeight ? 1 : 0);
  }

  FASTREG_DEVICE void set_coefficients(Statistics<A> s) const {
    own(kMean) = s.mean_high;
    own(kMeanLow) = s.mean_low;
    own(kInvstd) = s.invstd;
    own(kScale) = s.scale(own(kWeight));
    own(kShift) = s.shift(own(kWeight), own(kBias));
  }

  // Hands the block's totals to the others that share its channels.
  FASTREG_DEVICE void publish_totals() const {
    if (!stages.partial.values || !tile.has_channel()) return;
    for (int sum = 0; sum < 2; ++sum) {
      stages.partial.at(sum * plan.channels + tile.channel(), tile.part) = own_total(sum);
    }
  }

  // Turns the block's totals into the batch's. The whole block must call it.
  FASTREG_DEVICE void gather_totals() const {
    const PartialSums& partial = stages.partial;
    if (!partial.values) return;
    if (stages.sum) cooperative_groups::this_grid().sync();
    if (stages.sum && stages.merged) {
      partial.merge([&](int64_t index, double total) { partial.at(index, 0) = total; });
      cooperative_groups::this_grid().sync();
    }
    tile.add_up(shared.space, stages.merged ? 1 : partial.parts, [&](int sum, int c) {
      return &partial.at(sum * plan.channels + tile.first + c, 0);
    });
  }
};

inline bool grid_sync_allowed() {
  const char* const setting = std::getenv("FASTREG_CUDA_GRID_SYNC");
  return setting && std::string_view(setting) == "1" && current_device().cooperative;
}

// What decides between the forms.
struct Needs {
  bool sums;
  bool barrier;    // between the stages and across blocks, even if none share a channel
  int step_bytes;  // of shared memory, to keep one more pack a thread
};

template <class T, class Arguments, class... Rest>
void run(const char* name, void (*kernel)(Arguments, Rest...), const Arguments& a, const Plan& plan,
         Needs needs, Context& context) {
  constexpr int kFixed = sizeof(Shared<Arithmetic<T>>);
  // Up to this many loads a thread, adding the parts up in each block is quicker than a launch.
  constexpr int kFewLoads = 16;
  const Epilogue<Arithmetic<T>> epilogue(a);
  const auto start = [&](Stages stages, bool cooperative = false) {
    const Grid grid{plan.blocks(), kFixed + stages.kept * needs.step_bytes, cooperative};
    launch(name, kernel, grid, context, a, epilogue, plan, stages);
  };
  if (!needs.sums) return start({.apply = true});

  const Device& device = current_device();
  const int reread = a.cross_rank.own ? 0 : plan.steps;
  const int kept = std::clamp((device.shared_bytes - kFixed) / needs.step_bytes, 0, reread);
  if (plan.parts == 1 && !needs.barrier) return start({.sum = true, .apply = true, .kept = kept});

  const PartialSums partial = PartialSums::allocate(plan, 2, context);
  const bool merged = plan.parts > kFewLoads * team_for(2 * plan.slab_channels);
  if (plan.blocks() <= kResident<T> * device.multiprocessors && grid_sync_allowed()) {
    return start({.sum = true, .apply = true, .kept = kept, .partial = partial, .merged = merged},
                 /*cooperative=*/true);
  }
  start({.sum = true, .partial = partial});
  if (merged) merge(partial, {partial.values, DType::Float64}, plan.parts, context);
  start({.apply = true, .partial = partial, .merged = merged});
}

}  // namespace fastreg::cuda::batch_norm
