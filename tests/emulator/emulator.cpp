// Each CUDA thread is a fiber that runs until it has to wait. Warps take turns, and each runs as
// far as it can before the next starts, which is the worst case for a missing barrier. The order of
// blocks, warps and lanes changes with every launch. Shared memory starts as NaNs.
#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "cuda_runtime.h"

// Saves this fiber's stack pointer in `from`, and goes on with the fiber at `to`. swapcontext would
// make two system calls for each of the millions of switches.
extern "C" void switch_fiber(void** from, void* to);
#if defined(__x86_64__)
constexpr int kSavedWords = 8, kReturnWord = 6;
asm(R"(.pushsection .text
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
.popsection)");
#else
#error "The emulator's fibers are written for x86-64."
#endif

// For the tests, through ctypes.
extern "C" {
__attribute__((visibility("default"))) int emulator_launches = 0;
__attribute__((visibility("default"))) int emulator_grid_syncs = 0;
__attribute__((visibility("default"))) int emulator_device = 0;
// If not negative, every thread ignores its barrier of this number, counted from 0.
__attribute__((visibility("default"))) int emulator_skipped_barrier = -1;
}

namespace emulator {
namespace {

// Two small devices, so that small tensors reach every launch plan.
constexpr int kProcessors[] = {4, 20};
constexpr int kSharedPerProcessor = 100 << 10, kReserved = 1024;
constexpr int kWarp = 32;
constexpr int kStackWords = 16384;  // a thread gets its own copy of up to 32 KB of parameters

struct Barrier {
  int expected = 0, arrived = 0, generation = 0;
  int votes = 0, result = 0;
};

struct Warp {
  Barrier barrier{kWarp};
  double values[2][kWarp];
};

struct Block {
  unsigned index;
  Barrier barrier;
  std::vector<Warp> warps;
  std::unique_ptr<uint4[]> shared;
};

struct Thread {
  Block* block;
  unsigned index;
  void* stack_pointer;
  const Barrier* waits_at = nullptr;
  int generation = 0, barriers = 0;
  bool done = false;

  bool can_run() const { return !done && (!waits_at || waits_at->generation != generation); }
};

std::mutex one_launch;
std::mt19937 random;
std::map<const void*, size_t> shared_limits;
std::vector<std::unique_ptr<void*[]>> stacks;
std::function<void()> body;
Barrier grid;
Thread* current;
void* scheduler;

int wait(Barrier& barrier, int vote = 0) {
  barrier.votes |= vote;
  if (++barrier.arrived == barrier.expected) {
    barrier.result = std::exchange(barrier.votes, 0), barrier.arrived = 0, ++barrier.generation;
    current->waits_at = nullptr;
  } else {
    current->waits_at = &barrier, current->generation = barrier.generation;
  }
  switch_fiber(&current->stack_pointer, scheduler);
  return barrier.result;
}

void fiber() {
  body();
  current->done = true;
  switch_fiber(&current->stack_pointer, scheduler);
}

// Forwards, backwards or shuffled.
std::vector<unsigned> some_order(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  const int kind = random() % 3;
  if (kind == 1) std::reverse(order.begin(), order.end());
  if (kind == 2) std::shuffle(order.begin(), order.end(), random);
  return order;
}

// Runs these blocks together. False if some thread waits for one that never comes.
bool run_blocks(const cudaLaunchConfig_t& config, const unsigned* indices, unsigned count) {
  const int size = config.blockDim.x;
  const size_t quads = (config.dynamicSmemBytes + 15) / 16;
  std::vector<Block> blocks(count);
  std::vector<Thread> threads;
  for (Block& block : blocks) {
    block = {*indices++,
             {size},
             std::vector<Warp>(size / kWarp),
             std::unique_ptr<uint4[]>(new uint4[quads])};
    std::memset(block.shared.get(), 0xff, quads * 16);
    const std::vector<unsigned> lanes = some_order(kWarp);
    for (const unsigned warp : some_order(size / kWarp)) {
      for (const unsigned lane : lanes) {
        // Odd sizes spread the tops of the stacks over the cache's sets.
        const size_t words = kStackWords + threads.size() % 64 * 8;
        if (stacks.size() == threads.size()) stacks.emplace_back(new void*[words]);
        void** const top = stacks[threads.size()].get() + words - kSavedWords;
        top[kReturnWord] = reinterpret_cast<void*>(fiber);
        threads.push_back({&block, warp * kWarp + lane, top});
      }
    }
  }

  for (bool moved = true; std::exchange(moved, false);) {
    for (size_t warp = 0; warp < threads.size();) {
      bool ran = false;
      for (current = &threads[warp]; current != threads.data() + warp + kWarp; ++current) {
        if (!current->can_run()) continue;
        threadIdx.x = current->index, blockIdx.x = current->block->index;
        dynamic_shared_memory = current->block->shared.get();
        switch_fiber(&scheduler, current->stack_pointer);
        moved = ran = true;
      }
      if (!ran) warp += kWarp;
    }
  }
  return std::all_of(threads.begin(), threads.end(), [](const Thread& t) { return t.done; });
}

}  // namespace

cudaError_t allow_shared(const void* kernel, int bytes) {
  const std::lock_guard lock(one_launch);
  shared_limits[kernel] = bytes;
  return bytes <= kSharedPerProcessor - kReserved ? cudaSuccess : cudaErrorInvalidConfiguration;
}

cudaError_t run(const cudaLaunchConfig_t& config, const void* kernel,
                std::function<void()> thread) {
  const std::lock_guard lock(one_launch);
  const unsigned blocks = config.gridDim.x;
  const size_t shared = config.dynamicSmemBytes;
  const bool cooperative = config.numAttrs > 0 && config.attrs->val.cooperative;
  if (blocks == 0 || shared > shared_limits.emplace(kernel, 48 << 10).first->second) {
    return cudaErrorInvalidConfiguration;
  }
  const size_t resident = std::min<size_t>(2, kSharedPerProcessor / (shared + kReserved));
  if (cooperative && blocks > kProcessors[emulator_device] * resident) {
    return cudaErrorCooperativeLaunchTooLarge;
  }
  ++emulator_launches;
  body = std::move(thread);
  gridDim = config.gridDim;
  grid = {cooperative ? int(blocks * config.blockDim.x) : -1};
  const std::vector<unsigned> order = some_order(blocks);
  const unsigned together = cooperative ? blocks : 1;
  for (unsigned first = 0; first < blocks; first += together) {
    if (!run_blocks(config, &order[first], together)) return cudaErrorLaunchFailure;
  }
  emulator_grid_syncs += grid.generation;
  return cudaSuccess;
}

void sync_grid() { wait(grid); }

}  // namespace emulator

int __syncthreads_or(int predicate) {
  if (emulator::current->barriers++ == emulator_skipped_barrier) return 0;
  return emulator::wait(emulator::current->block->barrier, predicate);
}

double __shfl_xor_sync(unsigned, double value, int distance) {
  using namespace emulator;
  Warp& warp = current->block->warps[current->index / kWarp];
  // A lane can be one shuffle ahead of another, but not two.
  double* const values = warp.values[warp.barrier.generation % 2];
  values[current->index % kWarp] = value;
  wait(warp.barrier);
  return values[current->index % kWarp ^ distance];
}

const char* cudaGetErrorString(cudaError_t status) {
  constexpr const char* kTexts[] = {"no error", "invalid configuration",
                                    "too many blocks to be resident together",
                                    "a thread waits for one that never comes"};
  return kTexts[status];
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = std::size(emulator::kProcessors);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = emulator_device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  using namespace emulator;
  const int values[] = {kProcessors[device], kSharedPerProcessor, kReserved, 1};
  return *value = values[attribute], cudaSuccess;
}
