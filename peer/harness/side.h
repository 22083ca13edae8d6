// What the harness and the sides that it times know of each other.
#pragma once
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

using bf16 = __nv_bfloat16;

// peer/shim mirrors these enumerations, these constants and `Call`, so change both together.
enum class Pattern : int32_t {
  Fused, Plain, Fp8Static, Fp8Token, Fp8Group, Fp8Packed, Nvfp4, MoeFinalize,
  // The forms that models ask for, one at a time.
  ValidRows, SharedGate, F32Weights, F32Residual, PreNorm, Multiplier, LayerNorm, RoundBeforeWeight, Bias,
  Strides, Fp8TokenBounded, Fp8GroupColumns, Fp8GroupPowerOfTwo, Nvfp4Swizzled, Nvfp4Swizzled8x4, Mxfp8,
  Mxfp8Swizzled, Mxfp4, Mxfp4Swizzled, Int8Token,
  // Tokens by hidden is the gathered or unscattered size. All but the norm write to `Call::sum`, and
  // the argmax puts its indices in `Call::scales`.
  AllGather, ReduceScatter, Broadcast, ShardedNorm, Argmax,
  HyperConnections
};
// When the next kernel may start: after this one, when it has written its outputs, or at once.
enum class Pdl : int32_t { Off, Late, Early };
constexpr int kTopK = 8, kGroupSize = 128, kRoot = 0, kGap = 64, kStreams = 4;
constexpr float kEps = 1e-5f, kMultiplier = 0.22f;

// Whether the pattern is a collective other than the all-reduce.
inline bool is_collective(Pattern pattern) { return pattern >= Pattern::AllGather && pattern <= Pattern::Argmax; }
inline bool is_model_form(Pattern pattern) { return pattern > Pattern::MoeFinalize && !is_collective(pattern); }
__host__ __device__ inline bool has_experts(Pattern pattern) {
  return pattern == Pattern::MoeFinalize || pattern == Pattern::ValidRows || pattern == Pattern::SharedGate;
}
// The elements from the start of one row to the next, in the input, the residuals and `normed`.
__host__ __device__ inline int stride_of(Pattern pattern, int hidden) {
  return pattern == Pattern::Strides ? hidden + kGap : hidden;
}

// One rank's call. A pattern uses only its own tensors.
struct Call {
  Pattern pattern;
  Pdl pdl;
  int32_t rank, hidden, tokens;
  cudaStream_t stream;
  bf16* input;  // with experts, the shared expert's output
  bf16 *sum, *residual_in, *residual_out, *weight, *normed;
  uint8_t *values, *scales;
  float* given_scale;
  bf16 *expert_rows, *expert_weights;
  int32_t *expert_indices, *valid_rows;
  bf16* gate;
  bf16* second_row;  // the weight of the norm before the add, or either bias
  float *f32_weight, *f32_residual_in, *f32_residual_out, *amax_bound;
  bf16 *streams_in, *streams_out;
  float *post, *comb, *pre;
};

struct Cell {
  bool in_layer;
  Pattern pattern;
  int hidden, tokens;

  size_t elements() const { return (size_t)tokens * stride_of(pattern, hidden); }
};

struct World {
  int ranks, sms;   // `sms` counts the SMs of one rank
  size_t capacity;  // the most elements in a tensor
  std::vector<Pattern> patterns;
  std::vector<cudaStream_t> streams;
};

// A rank's two inputs and its sum lie in one allocation, `World::capacity` apart.
constexpr int kExchangedTensors = 3;

// One of a side's kernels or configurations for a cell's call. The fastest right one gives the side's time.
struct Variant {
  std::string name;
  Pdl pdl;
  std::function<cudaError_t(Call const&)> launch;
  // Each rank's exchanged tensors, if they must lie in the side's own memory.
  std::vector<bf16*> memory = {};
  bool has_result = true;
};

// Lists a cell's variants: none, if the side lacks its pattern.
using Side = std::function<std::vector<Variant>(Cell const&)>;

// Prints the running case's row with this status and ends the process.
[[noreturn]] void give_up(const char* status);
void require(int error, const char* call, const char* file, int line);
#define REQUIRE(call) require((int)(call), #call, __FILE__, __LINE__)

// Device memory, which lasts as long as the process.
template <class T>
T* zeros(size_t count) {
  T* memory;
  REQUIRE(cudaMalloc(&memory, count * sizeof(T)));
  REQUIRE(cudaMemset(memory, 0, count * sizeof(T)));
  return memory;
}

template <class T>
T* upload(std::vector<T> const& values) {
  T* memory = zeros<T>(values.size());
  REQUIRE(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return memory;
}

template <class... Params, class... Args>
cudaError_t launch(Call const& call, dim3 grid, dim3 block, void (*kernel)(Params...), Args... args) {
  cudaLaunchAttribute pdl{cudaLaunchAttributeProgrammaticStreamSerialization};
  pdl.val.programmaticStreamSerializationAllowed = call.pdl != Pdl::Off;
  cudaLaunchConfig_t config{grid, block, 0, call.stream, &pdl, 1};
  return cudaLaunchKernelEx(&config, kernel, args...);
}

// Packed scales have a column of words for every four groups. A column's length is the token count, rounded up to 4.
__host__ __device__ inline int padded_tokens(int tokens) { return (tokens + 3) / 4 * 4; }
