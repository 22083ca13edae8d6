#include "workload.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

// The number of weights in one GEMM, over all ranks. A layer's two GEMMs stream 64 MiB.
constexpr int kWeights = 16 << 20;
constexpr size_t kBlasWorkspaceBytes = 32 << 20;
constexpr float kVariance = 4.f / 3, kGivenScale = 0.047f, kExpertWeight = 0.25f, kAmaxBound = 4;
// Tiles pad the scales to 128 tokens, each with a byte for every 16 of up to 8192 elements.
constexpr size_t kScalePadding = 128 * 8192 / 16;

// The seeds are 16 apart, which leaves room for two tensors on each of 8 ranks.
enum Seed {
  kInput = 0, kResidual = 16, kWeight = 32, kNormed = 48, kUp = 64, kDown = 80, kExperts = 96, kGate = 112,
  kSecondRow = 128, kMixing = 144
};

// Fills a tensor with roughly normal numbers. Each is the sum of four uniform numbers from SplitMix64.
template <class T>
static __global__ void draw(T* tensor, size_t count, uint64_t seed, float scale) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    uint64_t z = ((seed << 32) + i + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ z >> 27) * 0x94d049bb133111ebull;
    z ^= z >> 31;
    const int sum = (z & 0xffff) + (z >> 16 & 0xffff) + (z >> 32 & 0xffff) + (z >> 48);
    tensor[i] = T((sum - 2 * 0xffff) * 0x1p-15f * scale);
  }
}

template <class T>
static void fill(T* tensor, size_t count, uint64_t seed, float scale = 1) {
  draw<<<std::min<size_t>(1024, (count + 255) / 256), 256>>>(tensor, count, seed, scale);
  REQUIRE(cudaGetLastError());
}

template <class T = bf16>
static T* filled(size_t count, uint64_t seed, float scale = 1) {
  T* tensor = zeros<T>(count);
  fill(tensor, count, seed, scale);
  return tensor;
}

static __global__ void repeat(bf16* tensor, size_t count, const bf16* given, size_t given_count, size_t first) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    tensor[i] = given[(first + i) % given_count];
}

// Every slot of every token has a row of its own. A tensor has fewer tokens than `capacity / 1024`.
static void add_experts(Call& tensors, size_t capacity) {
  std::vector<int32_t> indices(kTopK * capacity / 1024);
  for (size_t slot = 0; slot < indices.size(); slot++) indices[slot] = slot;
  tensors.expert_indices = upload(indices);
  tensors.expert_weights = upload(std::vector(indices.size(), __float2bfloat16(kExpertWeight)));
  tensors.expert_rows = filled(kTopK * capacity, kExperts + tensors.rank);
}

static void add_model_forms(Call& tensors, size_t capacity) {
  tensors.valid_rows = zeros<int32_t>(1), tensors.gate = filled(capacity, kGate + tensors.rank);
  tensors.second_row = filled(capacity, kSecondRow), tensors.f32_weight = filled<float>(capacity, kWeight);
  tensors.f32_residual_in = filled<float>(capacity, kResidual), tensors.f32_residual_out = zeros<float>(capacity);
  tensors.amax_bound = upload(std::vector{kAmaxBound});
  tensors.streams_in = filled(kStreams * capacity, kResidual), tensors.streams_out = zeros<bf16>(kStreams * capacity);
  int seed = kMixing;
  for (float** factors : {&tensors.post, &tensors.comb, &tensors.pre}) *factors = filled<float>(capacity, seed++, 0.5f);
}

Workload::Workload(World const& world, Timer const& timer, std::string const& inputs_file)
    : world_(world), timer_(timer), ranks_(world.ranks) {
  if (!inputs_file.empty()) {
    std::vector<bf16> given(std::filesystem::file_size(inputs_file) / sizeof(bf16));
    REQUIRE(!std::ifstream(inputs_file, std::ios::binary).read((char*)given.data(), given.size() * sizeof(bf16)));
    given_inputs_ = upload(given), given_count_ = given.size();
  }
  const size_t capacity = world.capacity;
  const auto any_pattern = [&](auto test) { return std::any_of(world.patterns.begin(), world.patterns.end(), test); };
  std::vector<void*> blas_workspaces;
  for (int index = 0; index < world.ranks; index++) {
    Rank& rank = ranks_[index];
    Call& tensors = rank.tensors;
    tensors.rank = index, tensors.stream = world.streams[index];
    tensors.input = zeros<bf16>(kExchangedTensors * capacity);
    tensors.residual_in = filled(capacity, kResidual), tensors.weight = filled(capacity, kWeight);
    tensors.residual_out = zeros<bf16>(capacity), tensors.normed = zeros<bf16>(capacity);
    tensors.values = zeros<uint8_t>(capacity), tensors.scales = zeros<uint8_t>(capacity + kScalePadding);
    tensors.given_scale = upload(std::vector{kGivenScale});
    if (any_pattern(has_experts)) add_experts(tensors, capacity);
    if (any_pattern(is_model_form)) add_model_forms(tensors, capacity);
    for (int set : {0, 1})
      rank.up[set] = zeros<bf16>(kWeights / world.ranks), rank.down[set] = zeros<bf16>(kWeights / world.ranks);
    rank.inner = zeros<bf16>(capacity);
    blas_workspaces.push_back(zeros<char>(kBlasWorkspaceBytes));
  }
  timer.on_each_rank([&](int rank) {
    cublasHandle_t& blas = ranks_[rank].blas;
    REQUIRE(cublasCreate(&blas));
    REQUIRE(cublasSetStream(blas, world.streams[rank]));
    REQUIRE(cublasSetWorkspace(blas, blas_workspaces[rank], kBlasWorkspaceBytes));
    REQUIRE(cublasSetSmCountTarget(blas, world.sms));
  });
  REQUIRE(cudaDeviceSynchronize());
}

int Workload::inner_width(int hidden) const { return kWeights / (hidden * world_.ranks) / 32 * 32; }

// Each of the ranks' inputs has a `number`, which picks its seed or where it starts in the given elements.
void Workload::fill_input(bf16* input, size_t count, int number) const {
  if (!given_inputs_) return fill(input, count, kInput + number);
  repeat<<<1024, 256>>>(input, count, given_inputs_, given_count_, given_count_ * number / (2 * world_.ranks));
  REQUIRE(cudaGetLastError());
}

void Workload::draw_weights(bf16* weights, size_t count, int seed, int fan_in) {
  fill(weights, count, seed, 1 / std::sqrt(kVariance * fan_in));
}

void Workload::prepare_layer(Cell const& cell) const {
  const int inner = inner_width(cell.hidden);
  const size_t count = (size_t)inner * cell.hidden;
  for (int rank = 0; rank < world_.ranks; rank++)
    for (int set : {0, 1}) {
      draw_weights(ranks_[rank].up[set], count, kUp + 2 * rank + set, cell.hidden);
      draw_weights(ranks_[rank].down[set], count, kDown + 2 * rank + set, inner);
    }
  reset(cell, {});
  timer_.on_each_rank([&](int rank) {
    run_gemms(call(cell, {}, rank, 0), 0);
    REQUIRE(cudaStreamSynchronize(world_.streams[rank]));
  });
}

void Workload::reset(Cell const& cell, Variant const& variant) const {
  const size_t count = cell.elements();
  for (int rank = 0; rank < world_.ranks; rank++) {
    for (int set : {0, 1}) fill_input(call(cell, variant, rank, set).input, count, 2 * rank + set);
    const Call tensors = call(cell, variant, rank, 0);
    fill(tensors.normed, count, kNormed);  // the first GEMM reads it
    for (bf16* output : {tensors.sum, tensors.residual_out}) REQUIRE(cudaMemset(output, 0xff, count * sizeof(bf16)));
    REQUIRE(cudaMemset(tensors.values, 0xff, count));
    REQUIRE(cudaMemset(tensors.scales, 0xff, count + kScalePadding));
    if (!is_model_form(cell.pattern)) continue;
    REQUIRE(cudaMemset(tensors.f32_residual_out, 0xff, count * sizeof(float)));
    REQUIRE(cudaMemset(tensors.streams_out, 0xff, kStreams * count * sizeof(bf16)));
    // Every row is valid, so that padding spares the call no work.
    const int32_t rows = kTopK * cell.tokens;
    REQUIRE(cudaMemcpy(tensors.valid_rows, &rows, sizeof rows, cudaMemcpyHostToDevice));
  }
  REQUIRE(cudaDeviceSynchronize());
}

Call Workload::call(Cell const& cell, Variant const& variant, int rank, int index) const {
  Call call = ranks_[rank].tensors;
  call.pattern = cell.pattern, call.pdl = variant.pdl, call.hidden = cell.hidden, call.tokens = cell.tokens;
  bf16* exchanged = variant.memory.empty() ? call.input : variant.memory[rank];
  call.input = exchanged + (cell.in_layer ? 0 : index % 2) * world_.capacity;
  call.sum = exchanged + 2 * world_.capacity;
  return call;
}

void Workload::gemm(Call const& call, bf16* weights, bf16* x, int x_width, int x_stride, bf16* y, int y_width,
                    int y_stride) const {
  const float one = 1, zero = 0;
  REQUIRE(cublasGemmEx(ranks_[call.rank].blas, CUBLAS_OP_T, CUBLAS_OP_N, y_width, call.tokens, x_width, &one, weights,
                       CUDA_R_16BF, x_width, x, CUDA_R_16BF, x_stride, &zero, y, CUDA_R_16BF, y_stride,
                       CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

void Workload::run_gemms(Call const& call, int index) const {
  Rank const& rank = ranks_[call.rank];
  const int inner = inner_width(call.hidden), stride = stride_of(call.pattern, call.hidden);
  gemm(call, rank.up[index % 2], call.normed, call.hidden, stride, rank.inner, inner, inner);
  gemm(call, rank.down[index % 2], rank.inner, inner, inner, call.input, call.hidden, stride);
}
