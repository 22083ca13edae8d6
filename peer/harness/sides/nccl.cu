// NCCL's all-reduce, on plain buffers and on registered windows, followed by an add and norm kernel.
// NCCL's other collectives are here too.
#include <nccl.h>

#include <cstdlib>

#include "../library.h"
#include "sides.h"

namespace {

constexpr int kPackElements = 8;

// Adds the residual and takes the norm, with a block for each row and a pack for each thread.
__global__ void add_norm(Call call) {
  __shared__ float sums[32];
  const size_t at = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
  cudaGridDependencySynchronize();
  uint4 x = ((uint4*)call.sum)[at], residual = ((uint4*)call.residual_in)[at];
  const uint4 weight = ((uint4*)call.weight)[threadIdx.x];
  float values[kPackElements], squares = 0;
  for (int i = 0; i < kPackElements; i++) {
    values[i] = (float)((bf16*)&x)[i] + (float)((bf16*)&residual)[i];
    squares += values[i] * values[i];
  }
  for (int step = 16; step; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = threadIdx.x % 32 < blockDim.x / 32 ? sums[threadIdx.x % 32] : 0;
  for (int step = 16; step; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
  const float scale = rsqrtf(squares / call.hidden + kEps);
  for (int i = 0; i < kPackElements; i++) {
    ((bf16*)&residual)[i] = values[i];
    ((bf16*)&x)[i] = values[i] * scale * (float)((const bf16*)&weight)[i];
  }
  ((uint4*)call.residual_out)[at] = residual, ((uint4*)call.normed)[at] = x;
}

class Nccl {
 public:
  Nccl(World const& world, std::string const& path)
      : world_(world), library_(path), all_reduce_(FROM(library_, ncclAllReduce)), comms_(world.ranks) {
    REQUIRE(FROM(library_, ncclCommInitAll)(comms_.data(), world.ranks, std::vector(world.ranks, 0).data()));
    const size_t count = kExchangedTensors * world.capacity, bytes = count * sizeof(bf16);
    for (int rank = 0; rank < world.ranks; rank++) {
      plain_.push_back(zeros<bf16>(count));
      REQUIRE(FROM(library_, ncclMemAlloc)((void**)&windows_.emplace_back(), bytes));
    }
    REQUIRE(cudaDeviceSynchronize());
    std::vector<ncclWindow_t> handles(world.ranks);
    together([&](int rank) {
      return FROM(library_, ncclCommWindowRegister)(comms_[rank], windows_[rank], bytes, &handles[rank],
                                                    NCCL_WIN_COLL_SYMMETRIC);
    });
  }

  std::vector<Variant> variants(Cell const& cell) const {
    if (cell.pattern != Pattern::Fused && cell.pattern != Pattern::Plain) return {};
    const auto call_it = [this](Call const& call) {
      if (all_reduce(call.rank, call.input, call.sum, (size_t)call.tokens * call.hidden)) return cudaErrorUnknown;
      if (call.pattern == Pattern::Plain) return cudaSuccess;
      return launch(call, call.tokens, call.hidden / kPackElements, add_norm, call);
    };
    std::vector<Variant> variants{{"plain", Pdl::Off, call_it, plain_}, {"window", Pdl::Off, call_it, windows_}};
    // The first call of a size connects the ranks and loads a kernel, which cannot be done during a capture.
    for (Variant const& variant : variants)
      together([&](int rank) {
        bf16* memory = variant.memory[rank];
        return all_reduce(rank, memory, memory + 2 * world_.capacity, (size_t)cell.tokens * cell.hidden);
      });
    if (cell.pattern == Pattern::Fused)
      variants.insert(variants.end(), {{"plain", Pdl::Late, call_it, plain_}, {"window", Pdl::Late, call_it, windows_}});
    return variants;
  }

  std::vector<Variant> collectives(Cell const& cell, Buffers buffers) const {
    if (!is_collective(cell.pattern) || cell.pattern == Pattern::ShardedNorm) return {};
    const bool is_plain = buffers == Buffers::Plain;
    std::vector<bf16*> const& memory = is_plain ? plain_ : windows_;
    // As for the all-reduce, the first call cannot be captured.
    together([&](int rank) { return collective(cell, rank, memory[rank], memory[rank] + 2 * world_.capacity); });
    const auto call_it = [this, cell](Call const& call) {
      return collective(cell, call.rank, call.input, call.sum) ? cudaErrorUnknown : cudaSuccess;
    };
    return {Variant{is_plain ? "plain" : "window", Pdl::Off, call_it, memory}};
  }

 private:
  ncclResult_t collective(Cell const& cell, int rank, bf16* input, bf16* output) const {
    const size_t count = (size_t)cell.tokens * cell.hidden, share = count / world_.ranks;
    const auto comm = comms_[rank];
    const auto stream = world_.streams[rank];
    if (cell.pattern == Pattern::ReduceScatter)
      return FROM(library_, ncclReduceScatter)(input, output, share, ncclBfloat16, ncclSum, comm, stream);
    if (cell.pattern == Pattern::Broadcast)
      return FROM(library_, ncclBroadcast)(input, output, count, ncclBfloat16, kRoot, comm, stream);
    return FROM(library_, ncclAllGather)(input, output, share, ncclBfloat16, comm, stream);
  }

  ncclResult_t all_reduce(int rank, bf16* input, bf16* sum, size_t count) const {
    return all_reduce_(input, sum, count, ncclBfloat16, ncclSum, comms_[rank], world_.streams[rank]);
  }

  void together(std::function<ncclResult_t(int rank)> const& step) const {
    REQUIRE(FROM(library_, ncclGroupStart)());
    for (int rank = 0; rank < world_.ranks; rank++) REQUIRE(step(rank));
    REQUIRE(FROM(library_, ncclGroupEnd)());
    for (auto stream : world_.streams) REQUIRE(cudaStreamSynchronize(stream));
  }

  World const& world_;
  Library library_;
  decltype(&ncclAllReduce) all_reduce_;
  std::vector<ncclComm_t> comms_;
  std::vector<bf16*> plain_, windows_;
};

Nccl connect(World const& world, std::string const& path) {
  // The ranks share a GPU, each on its own SMs, and need no network.
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", true);
  setenv("NCCL_MAX_CTAS", std::to_string(world.sms).c_str(), true);
  setenv("NCCL_SOCKET_IFNAME", "lo", true);
  setenv("NCCL_IB_DISABLE", "1", true);
  setenv("NCCL_RAS_ENABLE", "0", true);
  return Nccl(world, path);
}

}  // namespace

Side nccl_side(World const& world, std::string const& path) {
  return [nccl = connect(world, path)](Cell const& cell) { return nccl.variants(cell); };
}

Entrant nccl_collectives_side(World const& world, std::string const& path, Buffers buffers) {
  Entrant side{[nccl = connect(world, path), buffers](Cell const& cell) { return nccl.collectives(cell, buffers); }};
  side.only_gathers = true;
  return side;
}
