// What an exchange through pinned host memory costs without arithmetic, and what the link can carry.
#include <algorithm>

#include "sides.h"

namespace {

constexpr int kMostRanks = 8, kThreads = 256, kPackElements = 8;
constexpr int kGrids[] = {2, 8, 16}, kMostBlocks = 16;
// Each flag has a cache line of its own.
constexpr int kFlagStride = 32;
constexpr int kPacksInFlight = 4, kPrefillTokens = 2048;

// Pinned host memory, which lasts as long as the process and has the same address on the GPU.
template <class T>
T* pinned_zeros(size_t count) {
  T* memory;
  REQUIRE(cudaHostAlloc((void**)&memory, count * sizeof(T), cudaHostAllocMapped));
  std::fill_n(memory, count, T{});
  return memory;
}

int packs_of(Call const& call) { return call.tokens * call.hidden / kPackElements; }

struct Exchange {
  int ranks;
  uint4* slots;              // on the host: two phases of a tensor for each rank
  volatile unsigned* flags;  // on the host: one for each block of each rank
  unsigned* epochs;          // on the GPU: one for each block of each rank
};

// A block writes its stripe, raises its flag, polls those of the same block of each peer, and reads
// their stripes once. It loads no input, and adds only so that no read is optimised away.
__global__ void flagged(Exchange exchange, int rank, int packs, uint4* output, bool early) {
  cudaGridDependencySynchronize();
  if (early) cudaTriggerProgrammaticLaunchCompletion();
  const int first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
  const auto flag = [&](int owner) { return exchange.flags + (blockIdx.x * kMostRanks + owner) * kFlagStride; };
  unsigned* last_epoch = exchange.epochs + rank * kFlagStride + blockIdx.x;
  const unsigned epoch = *last_epoch + 1;
  uint4* phase = exchange.slots + (size_t)(epoch % 2) * exchange.ranks * packs;

  // Unrolling would put a division before the first store.
#pragma unroll 1
  for (int pack = first; pack < packs; pack += stride)
    phase[(size_t)rank * packs + pack] = {epoch, epoch, epoch, epoch};
  __threadfence_system();
  __syncthreads();
  if (threadIdx.x == 0) *last_epoch = epoch, *flag(rank) = epoch;
  if (threadIdx.x < exchange.ranks && threadIdx.x != rank)
    while (*flag(threadIdx.x) < epoch) {}
  __syncthreads();

  for (int pack = first; pack < packs; pack += stride) {
    uint4 total{};
#pragma unroll
    for (int peer = 0; peer < kMostRanks; peer++) {
      if (peer >= exchange.ranks || peer == rank) continue;
      const uint4 theirs = __ldcv(phase + (size_t)peer * packs + pack);
      total = {total.x + theirs.x, total.y + theirs.y, total.z + theirs.z, total.w + theirs.w};
    }
    output[pack] = total;
  }
}

// The loads bypass the cache, so that each of them crosses the link in every call.
__global__ void copy(uint4* to, const uint4* from, int packs) {
  const int first = blockIdx.x * kThreads * kPacksInFlight + threadIdx.x;
  const auto at = [&](int i) { return min(first + i * kThreads, packs - 1); };
  uint4 values[kPacksInFlight];
  for (int i = 0; i < kPacksInFlight; i++) values[i] = __ldcv(from + at(i));
  for (int i = 0; i < kPacksInFlight; i++) to[at(i)] = values[i];
}

cudaError_t copy_by_kernel(Call const& call, bf16* to, const bf16* from) {
  const int packs = packs_of(call), blocks = (packs - 1) / (kThreads * kPacksInFlight) + 1;
  return launch(call, blocks, kThreads, copy, (uint4*)to, (const uint4*)from, packs);
}

cudaError_t copy_by_engine(Call const& call, bf16* to, const bf16* from) {
  return cudaMemcpyAsync(to, from, packs_of(call) * sizeof(uint4), cudaMemcpyDefault, call.stream);
}

}  // namespace

Side flagged_floor(World const& world) {
  static_assert(kMostBlocks <= kFlagStride, "a rank's epochs fill at most one line");
  const Exchange exchange{world.ranks, pinned_zeros<uint4>(2 * world.ranks * world.capacity / kPackElements),
                          pinned_zeros<unsigned>(kMostBlocks * kMostRanks * kFlagStride),
                          zeros<unsigned>(world.ranks * kFlagStride)};
  std::vector<Variant> variants;
  for (int grid : kGrids) {
    const auto call_it = [=](Call const& call) {
      return launch(call, grid, kThreads, flagged, exchange, call.rank, packs_of(call), (uint4*)call.sum,
                    call.pdl == Pdl::Early);
    };
    for (Pdl pdl : {Pdl::Early, Pdl::Late, Pdl::Off})
      variants.push_back({"grid=" + std::to_string(grid), pdl, call_it, {}, false});
  }
  return [=](Cell const& cell) { return is_fused_alone(cell) ? variants : std::vector<Variant>{}; };
}

Side link_floor(World const& world, Direction direction) {
  bf16* host = pinned_zeros<bf16>(world.ranks * world.capacity);
  std::vector<Variant> variants;
  for (auto copy_it : {copy_by_engine, copy_by_kernel}) {
    const auto call_it = [=, capacity = world.capacity](Call const& call) {
      bf16* slot = host + call.rank * capacity;
      const bool writes = direction == Direction::Both ? call.rank % 2 == 0 : direction == Direction::ToHost;
      return writes ? copy_it(call, slot, call.input) : copy_it(call, call.sum, slot);
    };
    variants.push_back({copy_it == copy_by_engine ? "copy engine" : "kernel", Pdl::Off, call_it, {}, false});
  }
  return [=](Cell const& cell) {
    return is_fused_alone(cell) && cell.tokens >= kPrefillTokens ? variants : std::vector<Variant>{};
  };
}
