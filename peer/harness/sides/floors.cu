// What no fused all-reduce can beat: an exchange of flags, and the traffic of its own tensors.
#include "sides.h"

namespace {

// Each flag has a cache line of its own.
constexpr int kFlagStride = 32;
constexpr int kCopyThreads = 256, kPrefillTokens = 2048;

// Thread `i` writes this rank's counter to rank `i`, and waits for the counter from rank `i`.
__global__ void exchange_flags(volatile unsigned* flags, int rank, bool early) {
  cudaGridDependencySynchronize();
  if (early) cudaTriggerProgrammaticLaunchCompletion();
  const int ranks = blockDim.x;
  const auto flag = [&](int to, int from) { return flags + (to * ranks + from) * kFlagStride; };
  const unsigned epoch = *flag(rank, rank) + 1;
  __syncwarp((1u << ranks) - 1);
  *flag(threadIdx.x, rank) = epoch;
  while (*flag(rank, threadIdx.x) < epoch) {}
}

// Each thread moves two packs of each tensor.
template <bool Streaming>
__global__ void read_two_write_two(Call call, size_t packs) {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
  const size_t first = blockIdx.x * kCopyThreads * 2ul + threadIdx.x;
  const auto at = [&](bf16* tensor, int i) { return (uint4*)tensor + min(first + i % 2 * kCopyThreads, packs - 1); };
  uint4 values[4];
  for (int i = 0; i < 4; i++) {
    const uint4* from = at(i < 2 ? call.input : call.residual_in, i);
    values[i] = Streaming ? __ldcs(from) : __ldcg(from);
  }
  for (int i = 0; i < 4; i++) {
    uint4* to = at(i < 2 ? call.residual_out : call.normed, i);
    Streaming ? __stcs(to, values[i]) : __stcg(to, values[i]);
  }
}

}  // namespace

Side flag_floor(World const& world) {
  const auto call_it = [ranks = world.ranks, flags = zeros<unsigned>(world.ranks * world.ranks * kFlagStride)](Call const& call) {
    return launch(call, 1, ranks, exchange_flags, flags, call.rank, call.pdl == Pdl::Early);
  };
  return [=](Cell const& cell) {
    std::vector<Variant> variants;
    if (cell.pattern == Pattern::Fused && cell.tokens == 1)
      for (Pdl pdl : {Pdl::Off, Pdl::Late, Pdl::Early}) variants.push_back({"flags", pdl, call_it, {}, false});
    return variants;
  };
}

Side memory_floor(World const&) {
  return [](Cell const& cell) {
    std::vector<Variant> variants;
    if (cell.pattern != Pattern::Fused || cell.tokens < kPrefillTokens) return variants;
    for (bool streaming : {false, true}) {
      const auto call_it = [=](Call const& call) {
        const size_t packs = (size_t)call.tokens * call.hidden / 8, blocks = (packs - 1) / (2 * kCopyThreads) + 1;
        return launch(call, blocks, kCopyThreads, streaming ? read_two_write_two<true> : read_two_write_two<false>,
                      call, packs);
      };
      for (Pdl pdl : {Pdl::Off, Pdl::Early})
        variants.push_back({streaming ? "streaming" : "cached", pdl, call_it, {}, false});
    }
    return variants;
  };
}
