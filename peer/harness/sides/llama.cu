// llama.cpp's all-reduce between two GPUs, through pinned host memory. Each rank is one of its devices.
#include <cstdarg>
#include <ggml-cuda/allreduce.cu>

#include "sides.h"

namespace {

constexpr int kRanks = 2, kThreads = 256;
constexpr int kDevices[kRanks] = {0, 1};
// The values of GGML_CUDA_AR_COPY_CHUNK_BYTES to try, in KiB. With 0 llama.cpp chooses the size.
constexpr size_t kCopyChunks[] = {0, 256, 512, 1024, 2048, 4096, 8192};

CUcontext contexts[kRanks];

ggml_cuda_ar_pipeline* make_pipeline() {
  CUcontext primary;
  REQUIRE(cuCtxGetCurrent(&primary));
  ggml_cuda_ar_pipeline* pipeline = ggml_cuda_ar_pipeline_init(kDevices, kRanks);
  REQUIRE(!pipeline);
  // Loading a kernel at its first launch might wait for the other rank's, which spins.
  for (int rank : kDevices) {
    cudaFuncAttributes unused;
    ggml_cuda_set_device(rank);
    REQUIRE(cudaFuncGetAttributes(&unused, ggml_cuda_ar_kernel<bf16, bf16>));
  }
  REQUIRE(cuCtxSetCurrent(primary));
  return pipeline;
}

// llama.cpp's kernel, with llama.cpp's own grid, buffers and chunks, but launched a rank at a time and
// without the host's waits, so that it can be captured.
class Kernel {
 public:
  // A replay repeats its graph's tokens (llama.cpp's launch counters). That is safe with an even number of launches
  // from 4 up: the kernel waits for an equal token, and a slot never gets the same token twice in a row.
  cudaError_t launch(Call const& call) {
    const int own = call.rank, other = 1 - own;
    const size_t count = (size_t)call.tokens * call.hidden, chunk = pipeline_->buf_bytes / sizeof(bf16);
    for (size_t done = 0; done < count; done += chunk) {
      const int token = ++launches_[own], slot = token % GGML_CUDA_AR_POOL_SIZE;
      const auto staging = [&](int rank) { return (bf16*)pipeline_->host_buf[rank].dev + slot * chunk; };
      const auto flags = [&](int rank) { return ggml_cuda_ar_arrival_ptr(pipeline_, slot, rank); };
      ggml_cuda_ar_kernel<bf16, bf16><<<GGML_CUDA_AR_KERNEL_BLOCKS, kThreads, 0, call.stream>>>(
          call.input + done, call.sum + done, staging(own), staging(other), std::min(chunk, count - done), flags(own),
          flags(other), token);
    }
    return cudaGetLastError();
  }

 private:
  ggml_cuda_ar_pipeline* pipeline_ = make_pipeline();
  int launches_[kRanks] = {};
};

// llama.cpp's own entry point, which queues both ranks' work at once.
class EntryPoint {
 public:
  explicit EntryPoint(World const& world) {
    for (int rank : kDevices) {
      auto* context = new ggml_backend_cuda_context(rank);
      context->streams[rank][0] = world.streams[rank];
      backends_[rank] = new ggml_backend{};
      backends_[rank]->context = context;
      tensors_[rank] = new ggml_tensor{};
      tensors_[rank]->type = GGML_TYPE_BF16, tensors_[rank]->flags = GGML_TENSOR_FLAG_COMPUTE;
    }
  }

  std::vector<Variant> variants(Cell const& cell) {
    std::vector<Variant> variants{variant("default", GGML_CUDA_AR_COPY_THRESHOLD_DEFAULT, 0)};
    for (size_t kib : kCopyChunks)
      if (kib * 1024 <= (size_t)cell.tokens * cell.hidden * sizeof(bf16))
        variants.push_back(variant("copy engine chunk=" + std::to_string(kib), 1, kib * 1024));
    return variants;
  }

 private:
  // The threshold and the chunk size are the settings that llama.cpp takes from environment variables.
  Variant variant(std::string const& name, size_t copy_threshold, size_t copy_chunk_bytes) {
    return {name, Pdl::Off, [=](Call const& call) {
              ggml_tensor& tensor = *tensors_[call.rank];
              tensor.data = call.sum, tensor.ne[0] = call.hidden, tensor.ne[1] = call.tokens;
              if (call.rank < kRanks - 1) return cudaSuccess;
              pipeline_->copy_threshold = copy_threshold, pipeline_->copy_chunk_bytes = copy_chunk_bytes;
              return ggml_cuda_ar_allreduce(pipeline_, backends_, tensors_) ? cudaSuccess : cudaErrorUnknown;
            }};
  }

  ggml_cuda_ar_pipeline* pipeline_ = make_pipeline();
  ggml_backend_t backends_[kRanks];
  ggml_tensor* tensors_[kRanks];
};

}  // namespace

Entrant llama_side(World const& world) {
  if (world.ranks != kRanks) return {};
  for (int rank : kDevices) {
    CUgreenCtx green;
    REQUIRE(cuStreamGetGreenCtx(world.streams[rank], &green));
    REQUIRE(cuCtxFromGreenCtx(&contexts[rank], green));
  }
  const Variant in_graph{"kernel in a graph", Pdl::Off,
                         [kernel = std::make_shared<Kernel>()](Call const& call) { return kernel->launch(call); }};
  Entrant entrant;
  entrant.only_sums = true;
  entrant.captured = [=](Cell const& cell) { return std::vector<Variant>(is_fused_alone(cell), in_graph); };
  entrant.eager = [entry = std::make_shared<EntryPoint>(world)](Cell const& cell) {
    return is_fused_alone(cell) ? entry->variants(cell) : std::vector<Variant>{};
  };
  return entrant;
}

// What the all-reduce needs of the rest of ggml, for matrices of bf16.

void ggml_cuda_set_device(int device) { REQUIRE(cuCtxSetCurrent(contexts[device])); }

const ggml_cuda_device_info& ggml_cuda_info() {
  static ggml_cuda_device_info info{};
  for (int rank : kDevices) info.devices[rank].cc = GGML_CUDA_CC_HOPPER;
  return info;
}

struct ggml_cuda_stream_context {};
ggml_backend_cuda_context::ggml_backend_cuda_context(int device) : device(device) {}

int64_t ggml_nelements(const ggml_tensor* tensor) { return tensor->ne[0] * tensor->ne[1]; }
size_t ggml_type_size(ggml_type) { return sizeof(bf16); }
size_t ggml_nbytes(const ggml_tensor* tensor) { return ggml_nelements(tensor) * sizeof(bf16); }

// Only f32 tensors reach these two.
to_bf16_cuda_t ggml_get_to_bf16_cuda(ggml_type) { give_up("error"); }
std::unique_ptr<ggml_cuda_pool> ggml_backend_cuda_context::new_pool_for_device(ggml_backend_cuda_context&, int, int) {
  give_up("error");
}

void ggml_log_internal(ggml_log_level level, const char* format, ...) {
  va_list values;
  va_start(values, format);
  if (level >= GGML_LOG_LEVEL_WARN) vfprintf(stderr, format, values);
  va_end(values);
}

void ggml_abort(const char* file, int line, const char*, ...) {
  fprintf(stderr, "%s:%d: an assertion failed\n", file, line);
  give_up("error");
}

void ggml_cuda_error(const char* call, const char*, const char* file, int line, const char* message) {
  fprintf(stderr, "%s:%d: %s: %s\n", file, line, call, message);
  give_up("error");
}
