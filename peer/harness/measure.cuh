// Ranks that share one GPU, and the timing of one case on them.
#pragma once
#include <cuda.h>
#include <cuda_bf16.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <exception>
#include <functional>
#include <string>
#include <vector>

using bf16 = __nv_bfloat16;

static int N, sms;  // ranks, and SMs per rank

// pdl is off, late (the next kernel is released at the end) or early (right after the wait).
static const std::string kPdl[] = {"off", "late", "early"};

struct Row {
  std::string kernel, pattern, pdl;
  int fp32_acc = 0, hidden = 0, tokens = 0, told_sms = 0, grid = 0, block = 0, cluster = 0;
  double us = 0, lo = 0, hi = 0, err = 0;
  std::string status = "ok";
  static constexpr const char* kHeader =
      "ranks,sms,told_sms,kernel,pattern,pdl,fp32_acc,hidden,tokens,grid,block,cluster,"
      "us,us_min,us_max,rel_err,status";
  void print() const {
    printf("%d,%d,%d,%s,%s,%s,%d,%d,%d,%d,%d,%d,%.3f,%.3f,%.3f,%.5f,%s\n", N, sms, told_sms,
           kernel.c_str(), pattern.c_str(), pdl.c_str(), fp32_acc, hidden, tokens, grid, block,
           cluster, us, lo, hi, err, status.c_str());
    fflush(stdout);
  }
};

// Only ending the process stops a kernel that spins. Exit code 3 asks for a new one.
static Row* volatile running;
[[noreturn]] static void give_up(const char* status) {
  if (!running) _exit(1);
  running->status = status;
  running->print();
  _exit(3);
}

#define CK(call)                                                       \
  do {                                                                 \
    if (int e_ = (int)(call)) {                                        \
      fprintf(stderr, "line %d: %s: error %d\n", __LINE__, #call, e_); \
      give_up("error");                                                \
    }                                                                  \
  } while (0)

// ---- Memory ----

static std::vector<void*> allocations;

template <class T>
T* zeros(size_t n) {
  T* p;
  CK(cudaMalloc(&p, n * sizeof(T)));
  CK(cudaMemset(p, 0, n * sizeof(T)));
  allocations.push_back(p);
  return p;
}
template <class T>
T* upload(std::vector<T> const& v) {
  T* p = zeros<T>(v.size());
  CK(cudaMemcpy(p, v.data(), v.size() * sizeof(T), cudaMemcpyHostToDevice));
  return p;
}
static void free_all() {
  for (void* p : allocations) CK(cudaFree(p));
  allocations.clear();
}

// Roughly normal, with variance 1.3.
__device__ inline bf16 draw(uint64_t seed, uint64_t i) {
  uint64_t z = ((seed << 32) + i + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  z ^= z >> 31;
  int sum = (z & 0xffff) + (z >> 16 & 0xffff) + (z >> 32 & 0xffff) + (z >> 48);
  return __float2bfloat16((sum - 131070) * 0x1p-15f);
}
__global__ void fill(bf16* p, size_t n, uint64_t seed) {  // seed 0: Lamport's negative zero
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    p[i] = seed ? draw(seed, i) : __ushort_as_bfloat16(0x8000);
}
static bf16* filled(size_t n, uint64_t seed) {
  bf16* p = zeros<bf16>(n);
  fill<<<1024, 256>>>(p, n, seed);
  CK(cudaGetLastError());
  return p;
}

// ---- Ranks and timing ----

struct Rank {
  CUcontext ctx;
  cudaStream_t stream;
  cudaEvent_t start, stop;
};
static std::vector<Rank> ranks;
static CUcontext primary;
static volatile int* gate_open;

// A green context of `sms` SMs and a stream for each rank.
static void make_ranks() {
  signal(SIGALRM, [](int) { fputs("the driver stopped answering\n", stderr), give_up("hang"); });
  std::set_terminate([] { give_up("exception"); });
  alarm(30);
  CK(cudaSetDevice(0));
  CK(cuCtxGetCurrent(&primary));
  CK(cudaHostAlloc((void**)&gate_open, sizeof(int), cudaHostAllocMapped));
  std::vector<CUdevResource> parts(N);
  CUdevResource all;
  unsigned n = N;
  CK(cuDeviceGetDevResource(0, &all, CU_DEV_RESOURCE_TYPE_SM));
  CK(cuDevSmResourceSplitByCount(parts.data(), &n, &all, nullptr, 0, sms));
  if (n < N) {
    fprintf(stderr, "only %u partitions of %d SMs, not %d\n", n, sms, N);
    _exit(2);
  }
  for (auto& part : parts) {
    Rank k;
    CUdevResourceDesc desc;
    CUgreenCtx green;
    CK(cuDevResourceGenerateDesc(&desc, &part, 1));
    CK(cuGreenCtxCreate(&green, desc, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    CK(cuCtxFromGreenCtx(&k.ctx, green));
    CK(cuGreenCtxStreamCreate(&k.stream, green, CU_STREAM_NON_BLOCKING, 0));
    CK(cuCtxSetCurrent(k.ctx));
    CK(cudaEventCreate(&k.start));
    CK(cudaEventCreate(&k.stop));
    ranks.push_back(k);
  }
  CK(cuCtxSetCurrent(primary));
}

// Holds a stream until the host has queued every rank's graph, so launch skew is not timed.
__global__ void gate(volatile int* open) {
  while (!*open) {}
}

// Replays the graphs together and returns the slowest rank's time in microseconds.
static double replay(std::vector<cudaGraphExec_t> const& execs) {
  *gate_open = 0;
  for (size_t r = 0; r < execs.size(); r++) {
    Rank& k = ranks[r];
    CK(cuCtxSetCurrent(k.ctx));
    gate<<<1, 1, 0, k.stream>>>(gate_open);
    CK(cudaGetLastError());
    CK(cudaEventRecord(k.start, k.stream));
    CK(cudaGraphLaunch(execs[r], k.stream));
    CK(cudaEventRecord(k.stop, k.stream));
  }
  *gate_open = 1;
  auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(500);
  float slowest = 0, ms;
  for (size_t r = 0; r < execs.size(); r++) {
    while (cudaEventQuery(ranks[r].stop) == cudaErrorNotReady)
      if (std::chrono::steady_clock::now() > deadline) give_up("hang");
    CK(cudaEventElapsedTime(&ms, ranks[r].start, ranks[r].stop));
    slowest = std::max(slowest, ms);
  }
  return slowest * 1e3;
}

// Captures call(rank, i) for i < calls into one graph per rank and replays the graphs together.
// The result is the median over the replays of the slowest rank's time per call. A case that takes
// over `hopeless` microseconds in both warm-ups stops there, with the status "slower".
static bool measure(Row& row, int active, int calls, std::function<cudaError_t(int, int)> call,
                    double hopeless = INFINITY) {
  alarm(10);
  std::vector<cudaGraphExec_t> execs(active);
  for (int r = 0; r < active; r++) {
    cudaGraph_t graph;
    cudaError_t e = cudaSuccess;
    CK(cuCtxSetCurrent(ranks[r].ctx));
    CK(cudaStreamBeginCapture(ranks[r].stream, cudaStreamCaptureModeRelaxed));
    for (int i = 0; i < calls && !e; i++) e = call(r, i);
    cudaError_t end = cudaStreamEndCapture(ranks[r].stream, &graph);
    if (e || (e = end) || (e = cudaGraphInstantiate(&execs[r], graph))) {
      row.status = cudaGetErrorName(e);
      cudaGetLastError();
      CK(cuCtxSetCurrent(primary));
      return false;
    }
    CUgraphNode node;
    CUDA_KERNEL_NODE_PARAMS params;
    CUkernelNodeAttrValue attr;
    size_t one = 1;
    CK(cuGraphGetRootNodes(graph, &node, &one));
    CK(cuGraphKernelNodeGetParams(node, &params));
    CK(cuGraphKernelNodeGetAttribute(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &attr));
    row.grid = params.gridDimX, row.block = params.blockDimX, row.cluster = attr.clusterDim.x;
    CK(cudaGraphDestroy(graph));
    CK(cudaGraphUpload(execs[r], ranks[r].stream));
    CK(cudaStreamSynchronize(ranks[r].stream));
  }
  std::vector<double> times{replay(execs) / calls, replay(execs) / calls};
  if (std::min(times[0], times[1]) > hopeless) {
    row.status = "slower";
  } else {
    times.resize(7);
    for (double& time : times) time = replay(execs) / calls;
  }
  for (auto exec : execs) CK(cudaGraphExecDestroy(exec));
  CK(cuCtxSetCurrent(primary));
  std::sort(times.begin(), times.end());
  row.us = times[times.size() / 2], row.lo = times.front(), row.hi = times.back();
  return row.status == "ok";
}

template <class... P, class... A>
cudaError_t launch(int r, int grid, int block, bool pdl, void (*kernel)(P...), A... args) {
  cudaLaunchAttribute attr{cudaLaunchAttributeProgrammaticStreamSerialization};
  attr.val.programmaticStreamSerializationAllowed = pdl;
  cudaLaunchConfig_t cfg{dim3(grid), dim3(block), 0, ranks[r].stream, &attr, 1};
  return cudaLaunchKernelEx(&cfg, kernel, args...);
}
