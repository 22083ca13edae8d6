#include "timer.h"

#include <algorithm>
#include <chrono>
#include <cstdio>

constexpr int kReplays = 7;
constexpr std::chrono::seconds kLongestReplay{2};

std::vector<cudaStream_t> split_gpu(int ranks, int sms) {
  std::vector<CUdevResource> parts(ranks);
  CUdevResource all;
  unsigned count = ranks;
  REQUIRE(cuDeviceGetDevResource(0, &all, CU_DEV_RESOURCE_TYPE_SM));
  REQUIRE(cuDevSmResourceSplitByCount(parts.data(), &count, &all, nullptr, 0, sms));
  REQUIRE(count != parts.size());
  std::vector<cudaStream_t> streams;
  for (auto& part : parts) {
    CUdevResourceDesc description;
    CUgreenCtx green;
    REQUIRE(cuDevResourceGenerateDesc(&description, &part, 1));
    REQUIRE(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    REQUIRE(cuGreenCtxStreamCreate(&streams.emplace_back(), green, CU_STREAM_NON_BLOCKING, 0));
  }
  return streams;
}

Timer::Timer(std::vector<cudaStream_t> const& streams) {
  REQUIRE(cuCtxGetCurrent(&primary_));
  REQUIRE(cudaHostAlloc((void**)&gate_is_open_, sizeof(int), cudaHostAllocMapped));
  for (auto stream : streams) {
    CUgreenCtx green;
    CUcontext context;
    REQUIRE(cuStreamGetGreenCtx(stream, &green));
    REQUIRE(cuCtxFromGreenCtx(&context, green));
    ranks_.push_back({context, stream});
  }
  on_each_rank([&](int rank) {
    REQUIRE(cudaEventCreate(&ranks_[rank].start));
    REQUIRE(cudaEventCreate(&ranks_[rank].stop));
  });
}

void Timer::on_each_rank(std::function<void(int)> const& step) const {
  for (size_t rank = 0; rank < ranks_.size(); rank++) {
    REQUIRE(cuCtxSetCurrent(ranks_[rank].context));
    step(rank);
  }
  REQUIRE(cuCtxSetCurrent(primary_));
}

// Runs two warm-ups, and then returns the median of `kReplays` runs, unless both warm-ups took over `hopeless`.
static Time repeat(std::function<double()> const& run, double hopeless) {
  Time time;
  std::vector<double> times{run(), run()};
  if (std::min(times[0], times[1]) > hopeless) {
    time.status = "slower";
  } else {
    times.resize(kReplays);
    for (double& us : times) us = run();
  }
  std::sort(times.begin(), times.end());
  time.us = times[(times.size() - 1) / 2], time.spread = times.back() - times.front();
  return time;
}

Time Timer::measure(int calls, Launch const& launch, double hopeless) const {
  return measure_by(calls, launch, hopeless, [&](Replay const& replay) { return replay([] {}) / calls; });
}

Time Timer::measure_by(int calls, Launch const& launch, double hopeless,
                       std::function<double(Replay const&)> const& run) const {
  std::vector<cudaGraphExec_t> graphs(ranks_.size());
  cudaError_t error = cudaSuccess;
  on_each_rank([&](int rank) {
    if (!error) error = capture(rank, calls, launch, &graphs[rank]);
  });
  Time time;
  if (error) {
    cudaGetLastError();
    time.status = cudaGetErrorName(error);
  } else {
    const Replay replay_graphs = [&](std::function<void()> const& meanwhile) { return replay(graphs, meanwhile); };
    time = repeat([&] { return run(replay_graphs); }, hopeless);
  }
  for (auto graph : graphs)
    if (graph) REQUIRE(cudaGraphExecDestroy(graph));
  return time;
}

Time Timer::measure_eagerly(int calls, Launch const& launch, double hopeless) const {
  return repeat([&] { return run_eagerly(calls, launch) / calls; }, hopeless);
}

double Timer::run_eagerly(int calls, Launch const& launch) const {
  on_each_rank([&](int rank) { REQUIRE(cudaEventRecord(ranks_[rank].start, ranks_[rank].stream)); });
  for (int call = 0; call < calls; call++) on_each_rank([&](int rank) { REQUIRE(launch(rank, call)); });
  on_each_rank([&](int rank) { REQUIRE(cudaEventRecord(ranks_[rank].stop, ranks_[rank].stream)); });
  return wait_for_slowest();
}

cudaError_t Timer::capture(int rank, int calls, Launch const& launch, cudaGraphExec_t* graph) const {
  const auto stream = ranks_[rank].stream;
  cudaGraph_t captured;
  cudaError_t error = cudaSuccess;
  REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
  try {
    for (int call = 0; call < calls && !error; call++) error = launch(rank, call);
  } catch (std::exception const& refusal) {  // FlashInfer's launchers refuse a launch by throwing
    fprintf(stderr, "%s\n", refusal.what());
    error = cudaErrorNotSupported;
  }
  const cudaError_t ended = cudaStreamEndCapture(stream, &captured);
  if (error || (error = ended) || (error = cudaGraphInstantiate(graph, captured))) return error;
  REQUIRE(cudaGraphDestroy(captured));
  REQUIRE(cudaGraphUpload(*graph, stream));
  REQUIRE(cudaStreamSynchronize(stream));
  return cudaSuccess;
}

// Holds a stream until the host has queued every rank's graph, so launch skew is not timed.
static __global__ void gate(volatile int* is_open) {
  while (!*is_open) {}
}

double Timer::replay(std::vector<cudaGraphExec_t> const& graphs, std::function<void()> const& meanwhile) const {
  *gate_is_open_ = 0;
  on_each_rank([&](int index) {
    Rank const& rank = ranks_[index];
    gate<<<1, 1, 0, rank.stream>>>(gate_is_open_);
    REQUIRE(cudaGetLastError());
    REQUIRE(cudaEventRecord(rank.start, rank.stream));
    REQUIRE(cudaGraphLaunch(graphs[index], rank.stream));
    REQUIRE(cudaEventRecord(rank.stop, rank.stream));
  });
  *gate_is_open_ = 1;
  meanwhile();
  return wait_for_slowest();
}

// Waits for all ranks, and returns the slowest one's microseconds.
double Timer::wait_for_slowest() const {
  const auto deadline = std::chrono::steady_clock::now() + kLongestReplay;
  float slowest = 0, ms;
  for (Rank const& rank : ranks_) {
    while (cudaEventQuery(rank.stop) == cudaErrorNotReady)
      if (std::chrono::steady_clock::now() > deadline) give_up("hang");
    REQUIRE(cudaEventElapsedTime(&ms, rank.start, rank.stop));
    slowest = std::max(slowest, ms);
  }
  return slowest * 1e3;
}
