// One call whose last rank is late, and what the wait for it costs.
#pragma once
#include "job.h"
#include "sides/sides.h"
#include "timer.h"

class LateRank {
 public:
  LateRank(World const& world, Timer const& timer);

  // Times one of the settings that have a single call. `launch` makes that call, with the side's variant.
  Time measure(Setting setting, Entrant const& side, Timer::Launch const& launch, double hopeless) const;

 private:
  cudaError_t launch_between_stamps(Setting setting, int rank, Timer::Launch const& launch) const;
  double time_call(Timer::Replay const& replay) const;
  double time_work_beside(Setting setting, Timer::Replay const& replay) const;
  void do_work(Setting setting) const;

  World const& world_;
  Timer const& timer_;
  // Each rank's start and then each rank's end, by the GPU's clock, which all contexts share.
  uint64_t* stamps_;
  // A second stream in the context of the first rank, and the host and device buffers that it copies between.
  cudaStream_t other_stream_;
  char *on_host_, *on_device_;
};
