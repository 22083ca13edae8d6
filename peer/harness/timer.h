// Ranks that share one GPU, and the timing of graphs on them.
#pragma once
#include <cuda.h>

#include <cmath>

#include "side.h"

// A stream for each rank, in a green context of `sms` SMs.
std::vector<cudaStream_t> split_gpu(int ranks, int sms);

// A time, in microseconds for one call. The status is "ok", "slower", or the error that a launch returned.
struct Time {
  double us = 0, spread = 0;
  std::string status = "ok";
};

class Timer {
 public:
  using Launch = std::function<cudaError_t(int rank, int call)>;
  // Replays all ranks' graphs, calls `meanwhile` once the gate has released them, waits for them, and
  // returns the slowest rank's microseconds.
  using Replay = std::function<double(std::function<void()> const& meanwhile)>;

  // The streams belong to green contexts. The primary context is current before and after each method.
  explicit Timer(std::vector<cudaStream_t> const& streams);

  // Runs a step in each rank's context, one rank after another.
  void on_each_rank(std::function<void(int rank)> const& step) const;

  // Captures a graph of calls for each rank, and replays the graphs together. The time is the median
  // over the replays of the slowest rank's time. If both warm-ups take over `hopeless`, the status is "slower".
  Time measure(int calls, Launch const& launch, double hopeless = INFINITY) const;
  // As `measure`, but takes the median of what `run` returns, for a time that is not the whole graph's.
  Time measure_by(int calls, Launch const& launch, double hopeless, std::function<double(Replay const&)> const& run) const;

  // As `measure`, for calls that cannot be captured: each repeat launches them anew, and no gate holds them.
  Time measure_eagerly(int calls, Launch const& launch, double hopeless) const;
  // One repeat of `measure_eagerly`. Returns the slowest rank's microseconds for all its calls.
  double run_eagerly(int calls, Launch const& launch) const;

 private:
  struct Rank {
    CUcontext context;
    cudaStream_t stream;
    cudaEvent_t start, stop;
  };

  cudaError_t capture(int rank, int calls, Launch const& launch, cudaGraphExec_t* graph) const;
  double replay(std::vector<cudaGraphExec_t> const& graphs, std::function<void()> const& meanwhile) const;
  double wait_for_slowest() const;

  std::vector<Rank> ranks_;
  CUcontext primary_;
  volatile int* gate_is_open_;
};
