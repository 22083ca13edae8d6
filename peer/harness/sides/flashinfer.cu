// FlashInfer's fused kernels, through its own launchers.
#include <cooperative_groups.h>
#include <cuda.h>

#include <array>

#include "../side.h"

// FlashInfer sizes its grids by the GPU's SM count, which it asks for once and keeps. A rank has
// only a share of the GPU, so we note where it keeps the answer and try every count there.
static int* last_attribute;
static cudaError_t noted_attribute(int* value, cudaDeviceAttr attribute, int device) {
  last_attribute = value;
  return cudaDeviceGetAttribute(value, attribute, device);
}
#define cudaDeviceGetAttribute noted_attribute
#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#include <flashinfer/comm/trtllm_moe_allreduce_fusion.cuh>
#undef cudaDeviceGetAttribute

namespace {

namespace fi = flashinfer::trtllm_allreduce_fusion;
namespace moe = flashinfer::trtllm_moe_allreduce_fusion;
using Fusion = fi::AllReduceFusionPattern;
using Workspaces = std::vector<void**>;
using Launcher = cudaError_t (*)(fi::AllReduceFusionParams<bf16> const&, bool pdl);

constexpr int kLargestCluster = 8, kMostSms = 128;

void tell_sm_count(int count) {
  static int* kept = (fi::get_sm_count(), last_attribute);
  static int* kept_by_moe = (moe::get_sm_count(), last_attribute);
  REQUIRE(!kept || kept == kept_by_moe);
  *kept = *kept_by_moe = count;
  REQUIRE(fi::get_sm_count() != count || moe::get_sm_count() != count);
}

// The workspaces have the layout that trtllm_create_ipc_workspace_for_all_reduce_fusion gives them.
Workspaces make_workspaces(World const& world) {
  const int ranks = world.ranks;
  const size_t lamport = ranks * world.capacity;
  std::vector<void*> table(3 * ranks + 1);
  for (int rank = 0; rank < ranks; rank++) {
    table[rank] = zeros<bf16>(2 * world.capacity);
    table[ranks + rank] = zeros<int>(ranks * fi::details::kBarrierFlagCount);
    table[2 * ranks + rank] = zeros<bf16>(3 * lamport);
    REQUIRE(cuMemsetD16((CUdeviceptr)table[2 * ranks + rank], 0x8000, 3 * lamport));  // -0 is "empty"
  }
  Workspaces workspaces;
  for (int rank = 0; rank < ranks; rank++) {
    table[3 * ranks] = upload(std::vector<int>{0, 0, 0, int(lamport * sizeof(bf16)), 0});
    workspaces.push_back(upload(table));
  }
  return workspaces;
}

template <class Params>
Params common_params(Call const& call, Workspaces const& workspaces) {
  Params params{};
  params.nranks = workspaces.size(), params.rank = call.rank;
  params.size = call.tokens * call.hidden, params.hidden_dim = call.hidden;
  params.workspace = workspaces[call.rank], params.stream = call.stream;
  params.residual_in = call.residual_in, params.residual_out = call.residual_out;
  params.rms_gamma = call.weight, params.rms_eps = kEps, params.norm_out = call.normed;
  return params;
}

// allreduce_fusion_op only dispatches to these launchers. Calling them directly avoids compiling all the others.
// NVFP4 is missing because it gives zeros before Blackwell.
template <int Ranks, bool F32>
Launcher launcher(Pattern pattern) {
#define LAUNCHER(fusion) fi::allreduce_fusion_kernel_launcher<Fusion::fusion, bf16, Ranks, F32>
  switch (pattern) {
    case Pattern::Plain: return LAUNCHER(kAllReduce);
    case Pattern::Fused: return LAUNCHER(kARResidualRMSNorm);
    case Pattern::Fp8Static: return LAUNCHER(kARResidualRMSNormFP8Quant);
    case Pattern::Fp8Token: return LAUNCHER(kARResidualRMSNormDynamicFP8Quant);
    case Pattern::Fp8Packed: return LAUNCHER(kARResidualRMSNormPerTokenGroupFP8PackedQuant);
    default: return nullptr;
  }
#undef LAUNCHER
}

template <int Ranks>
void add_dense(std::vector<Variant>& variants, Cell const& cell, Workspaces const& workspaces, int sms) {
  for (bool f32 : {false, true}) {
    const Launcher run = f32 ? launcher<Ranks, true>(cell.pattern) : launcher<Ranks, false>(cell.pattern);
    if (!run) return;
    for (bool one_shot : {true, false}) {
      if (!one_shot && cell.tokens < Ranks) continue;
      const auto call_it = [=](Call const& call) {
        auto params = common_params<fi::AllReduceFusionParams<bf16>>(call, workspaces);
        params.allreduce_in = call.input, params.allreduce_out = call.sum;
        params.use_oneshot = one_shot, params.trigger_completion_at_end = call.pdl != Pdl::Early;
        params.quant_out = call.values, params.scale_out = call.scales, params.scale_factor = call.given_scale;
        params.block_quant_group_size = kGroupSize, params.tma_aligned_mn = padded_tokens(call.tokens);
        tell_sm_count(sms);
        return run(params, call.pdl != Pdl::Off);
      };
      const auto name = std::string(one_shot ? "one-shot" : "two-shot") + (f32 ? " f32" : " bf16") +
                        " sms=" + std::to_string(sms);
      for (Pdl pdl : {Pdl::Off, Pdl::Late, Pdl::Early})
        if (one_shot || pdl != Pdl::Early) variants.push_back({name, pdl, call_it});
    }
  }
}

// FlashInfer's MoE finalize has only one-shot, 16-bit sums and a late release.
template <int Ranks>
void add_moe(std::vector<Variant>& variants, Workspaces const& workspaces, int sms) {
  const auto call_it = [=](Call const& call) {
    auto params = common_params<moe::MoeFinalizeAllReduceFusionParams<bf16>>(call, workspaces);
    params.allreduce_in = call.expert_rows, params.expanded_idx_to_permuted_idx = call.expert_indices;
    params.top_k = kTopK, params.expert_scale_factor = call.expert_weights;
    params.shared_expert_output = call.input;
    tell_sm_count(sms);
    return moe::moefinalize_allreduce_fusion_kernel_launcher<bf16, Ranks, true, true, false>(
        params, call.pdl != Pdl::Off);
  };
  for (Pdl pdl : {Pdl::Off, Pdl::Late})
    variants.push_back({"one-shot bf16 sms=" + std::to_string(sms), pdl, call_it});
}

template <int Ranks>
Side side_of(World const& world) {
  return [workspaces = make_workspaces(world), own_sms = world.sms](Cell const& cell) {
    std::vector<Variant> variants;
    // Once every token has a whole cluster, more SMs give the same grid.
    for (int sms = 1; sms <= kMostSms && sms < 2 * kLargestCluster * cell.tokens; sms *= 2) {
      if (sms < own_sms && sms < cell.tokens) continue;  // leave SMs idle only if every token has one
      if (cell.pattern != Pattern::MoeFinalize) add_dense<Ranks>(variants, cell, workspaces, sms);
      else if (sms >= kLargestCluster) add_moe<Ranks>(variants, workspaces, sms);
    }
    return variants;
  };
}

}  // namespace

Side flashinfer_side(World const& world) {
  return (world.ranks == 2 ? side_of<2> : world.ranks == 4 ? side_of<4> : side_of<8>)(world);
}
