// What the FP8 and MoE patterns need beyond the fused one: their tensors, and a way to check them.
#pragma once
#include <cuda_fp8.h>

#include "measure.cuh"

constexpr int kTopK = 8, kGroup = 128;
constexpr float kStaticScale = 0.047f;

// The order of the launchers. MoE finalize has one of its own.
enum Kind { kPlain, kFused, kStatic, kToken, kPacked, kMoe };
static Kind kind_of(std::string const& pattern) {
  const std::string names[] = {"plain",     "fused",            "fp8-static",
                               "fp8-token", "fp8-group-packed", "moe-finalize"};
  const auto name = std::find(std::begin(names), std::end(names), pattern);
  CK(name == std::end(names));
  return Kind(name - names);
}
static bool is_fp8(Kind kind) { return kind >= kStatic && kind <= kPacked; }

__host__ __device__ inline int padded(int tokens) { return (tokens + 3) / 4 * 4; }

static size_t scale_bytes(Kind kind, int tokens, int hidden) {
  if (kind == kPacked) return 4 * ((hidden / kGroup - 1) / 4 * padded(tokens) + tokens);
  return kind == kToken ? 4 * tokens : 0;
}

__global__ void dequantize(bf16* out, const __nv_fp8_e4m3* values, const uint8_t* scales, Kind kind,
                           int tokens, int hidden) {
  const size_t n = (size_t)tokens * hidden;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    const int token = i / hidden, group = i % hidden / kGroup;
    float scale = kStaticScale;
    if (kind == kToken) scale = ((const float*)scales)[token];
    if (kind == kPacked)
      scale = __int_as_float(scales[4 * (group / 4 * padded(tokens) + token) + group % 4] << 23);
    out[i] = __float2bfloat16((float)values[i] * scale);
  }
}

__global__ void split(bf16* rows, bf16* shared, const bf16* whole, size_t n) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    for (int slot = 0; slot < kTopK; slot++) rows[slot * n + i] = whole[i];
    shared[i] = __float2bfloat16((float)whole[i] / 2);
  }
}

// Experts that add up to a given input, half of it from the shared one, so that the fused pattern's
// reference serves. Every slot of every token has a row of its own.
struct Experts {
  bf16 *rows, *shared, *weights;
  int* indices;

  static Experts of(const bf16* input, int tokens, int hidden) {
    const size_t n = (size_t)tokens * hidden;
    std::vector<int> indices(tokens * kTopK);
    for (int i = 0; i < tokens * kTopK; i++) indices[i] = i % kTopK * tokens + i / kTopK;
    const std::vector<bf16> weights(indices.size(), __float2bfloat16(0.5f / kTopK));
    const Experts experts{zeros<bf16>(kTopK * n), zeros<bf16>(n), upload(weights), upload(indices)};
    split<<<256, 256>>>(experts.rows, experts.shared, input, n);
    CK(cudaGetLastError());
    return experts;
  }
};

// A safetensors file of tensors from the device.
class Dump {
  std::string header, data;

 public:
  // The tensor is its parts one after another, each of `bytes`.
  void add(std::string name, std::string type, std::vector<int> shape,
           std::vector<const void*> parts, size_t bytes) {
    const size_t start = data.size();
    data.resize(start + parts.size() * bytes);
    for (size_t i = 0; i < parts.size(); i++)
      CK(cudaMemcpy(&data[start + i * bytes], parts[i], bytes, cudaMemcpyDeviceToHost));
    std::string sizes;
    for (int size : shape) sizes += (sizes.empty() ? "" : ",") + std::to_string(size);
    header += (header.empty() ? "{\"" : ",\"") + name + "\":{\"dtype\":\"" + type +
              "\",\"shape\":[" + sizes + "],\"data_offsets\":[" + std::to_string(start) + "," +
              std::to_string(data.size()) + "]}";
  }

  void write(std::string const& path) const {
    const uint64_t length = header.size() + 1;
    const std::string all = std::string((const char*)&length, 8) + header + "}" + data;
    FILE* file = fopen(path.c_str(), "wb");
    CK(!file || fwrite(all.data(), 1, all.size(), file) != all.size() || fclose(file));
  }
};
