#include "late_rank.h"

#include <algorithm>
#include <chrono>

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A call changes how it waits after a millisecond, so the timed work and the abort start later than that.
constexpr auto kSettling = 2ms;
// The timed work must start by `kLatestWork`, so that it has time to end before the late rank comes at `kDelayForWork`.
constexpr auto kLatestWork = 3ms, kDelayForWork = 5ms;
constexpr int kEmptyKernels = 20;
constexpr size_t kCopyBytes = 16 << 20;

__device__ uint64_t now_ns() {
  uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

// The delay is spent on the device, so neither the host nor the bus plays a part in it.
__global__ void stamp_after(uint64_t delay_ns, uint64_t* stamp) {
  const uint64_t end = now_ns() + delay_ns;
  while (now_ns() < end) {}
  *stamp = now_ns();
}

__global__ void empty() {}

std::chrono::nanoseconds delay_of(Setting setting) {
  switch (setting) {
    case Setting::Late3Ms: return 3ms;
    case Setting::Late30Ms: return 30ms;
    default: return is_work_beside(setting) ? kDelayForWork : 0ms;
  }
}

double micros_since(Clock::time_point start) {
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

// This spins and does not sleep, because a core that has slept is slow to launch.
void let_the_wait_settle() {
  for (const auto end = Clock::now() + kSettling; Clock::now() < end;) {}
}

double time_abort(Entrant const& side, Timer::Replay const& replay) {
  Clock::time_point start;
  replay([&] {
    let_the_wait_settle();
    start = Clock::now();
    side.abort();
  });
  const double us = micros_since(start);
  side.reset();
  return us;
}

}  // namespace

LateRank::LateRank(World const& world, Timer const& timer)
    : world_(world), timer_(timer), stamps_(zeros<uint64_t>(2 * world.ranks)), on_device_(zeros<char>(kCopyBytes)) {
  CUgreenCtx green;
  REQUIRE(cuStreamGetGreenCtx(world.streams[0], &green));
  REQUIRE(cuGreenCtxStreamCreate(&other_stream_, green, CU_STREAM_NON_BLOCKING, 0));
  REQUIRE(cudaHostAlloc((void**)&on_host_, kCopyBytes, cudaHostAllocPortable));
  REQUIRE(cudaDeviceSynchronize());
}

Time LateRank::measure(Setting setting, Entrant const& side, Timer::Launch const& launch, double hopeless) const {
  const auto launch_rank = [&](int rank, int) { return launch_between_stamps(setting, rank, launch); };
  return timer_.measure_by(1, launch_rank, hopeless, [&](Timer::Replay const& replay) {
    if (setting == Setting::Abort) return time_abort(side, replay);
    return is_work_beside(setting) ? time_work_beside(setting, replay) : time_call(replay);
  });
}

cudaError_t LateRank::launch_between_stamps(Setting setting, int rank, Timer::Launch const& launch) const {
  const bool is_late = rank == world_.ranks - 1;
  const auto stream = world_.streams[rank];
  stamp_after<<<1, 1, 0, stream>>>(is_late ? delay_of(setting).count() : 0, stamps_ + rank);
  REQUIRE(cudaGetLastError());
  // The late rank never comes, so that only the abort can end the wait.
  if (is_late && setting == Setting::Abort) return cudaSuccess;
  if (const cudaError_t error = launch(rank, 0)) return error;
  stamp_after<<<1, 1, 0, stream>>>(0, stamps_ + world_.ranks + rank);
  return cudaGetLastError();
}

// The microseconds from the latest start of any rank to the latest end of any rank.
double LateRank::time_call(Timer::Replay const& replay) const {
  replay([] {});
  std::vector<uint64_t> stamps(2 * world_.ranks);
  REQUIRE(cudaMemcpy(stamps.data(), stamps_, stamps.size() * sizeof(uint64_t), cudaMemcpyDeviceToHost));
  const auto ends = stamps.begin() + world_.ranks;
  return (*std::max_element(ends, stamps.end()) - *std::max_element(stamps.begin(), ends)) / 1e3;
}

double LateRank::time_work_beside(Setting setting, Timer::Replay const& replay) const {
  double us = 0;
  // If the host was held up, the call may have ended before the work did, so the measurement is repeated.
  for (bool was_in_time = false; !was_in_time;)
    replay([&] {
      const auto released = Clock::now();
      timer_.on_each_rank([&](int rank) {
        if (rank != 0) return;
        let_the_wait_settle();
        const auto start = Clock::now();
        do_work(setting);
        us = micros_since(start), was_in_time = start - released < kLatestWork;
      });
    });
  return us;
}

void LateRank::do_work(Setting setting) const {
  if (setting == Setting::BesideKernels) {
    for (int i = 0; i < kEmptyKernels; i++) empty<<<1, 1, 0, other_stream_>>>();
    REQUIRE(cudaGetLastError());
  } else if (setting == Setting::BesideUpload) {
    REQUIRE(cudaMemcpyAsync(on_device_, on_host_, kCopyBytes, cudaMemcpyHostToDevice, other_stream_));
  } else {
    REQUIRE(cudaMemcpyAsync(on_host_, on_device_, kCopyBytes, cudaMemcpyDeviceToHost, other_stream_));
  }
  REQUIRE(cudaStreamSynchronize(other_stream_));
}
