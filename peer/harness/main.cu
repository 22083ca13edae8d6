// Times every variant of some sides in some cells, on the same streams and tensors. It reads a job
// (job.h) and prints a row for each case (rows.h).
#include <array>
#include <iostream>
#include <map>

#include "block.h"
#include "check.h"
#include "job.h"
#include "late_rank.h"
#include "rows.h"
#include "sides/sides.h"
#include "workload.h"

// The ranks divide these SMs among themselves, as `Device::for_ranks` does on an H100.
constexpr int kSharedSms = 128;
constexpr size_t kGemmMeasurements = 5;
constexpr unsigned kSetUpSeconds = 30, kCaseSeconds = 10;
// Set-up gets this much longer for each pattern, because allfuse has the driver compile kernels for each.
constexpr unsigned kPatternSeconds = 10;
// The side's name in the rows that time the GEMMs alone, and in those of failures that belong to no side.
static const std::string kLayer = "gemms";
// The variant's name in the row of a failure that concerns all cells.
static const std::string kSetUp = "set-up";
static const std::set<std::string> kOurSides{"allfuse", "tuned", "baseline", "host", "host-tuned", "host-raw",
                                             "host-int8", "sm80", "sm90"};
static const std::set<std::string> kSidesWithCollectives{"allfuse", "nccl-plain", "nccl-window"};
static const std::set<std::string> kSidesWithSingleCalls{"allfuse", "host", "baseline", "nccl"};

static Entrant make_side(Job::Entry const& side, World const& world, bool has_blocks) {
  if (side.name == "allfuse" && has_blocks) return untuned_side(world, side.library, Demand::Copies);
  if (side.name == "host" && has_blocks) return untuned_side(world, side.library, Demand::HostCopies);
  if (side.name == "allfuse") return untuned_side(world, side.library);
  if (side.name == "baseline") return {baseline_side(world, side.library)};
  if (side.name == "tuned") return {tuned_side(world, side.library)};
  if (side.name == "sglang") return {sglang_side(world)};
  if (side.name == "flashinfer") return {flashinfer_side(world)};
  if (side.name == "nccl") return {nccl_side(world, side.library)};
  if (side.name == "nccl-plain") return nccl_collectives_side(world, side.library, Buffers::Plain);
  if (side.name == "nccl-window") return nccl_collectives_side(world, side.library, Buffers::Window);
  if (side.name == "flag-floor") return {flag_floor(world)};
  if (side.name == "memory-floor") return {memory_floor(world)};
  if (side.name == "host") return untuned_side(world, side.library, Demand::HostTransport);
  if (side.name == "host-tuned") return {tuned_side(world, side.library, Demand::HostTransport)};
  if (side.name == "host-raw") return untuned_side(world, side.library, Demand::HostRaw);
  if (side.name == "host-int8") return untuned_side(world, side.library, Demand::HostInt8);
  if (side.name == "flagged") return {flagged_floor(world)};
  if (side.name == "llama") return llama_side(world);
  if (side.name == "link-write") return {link_floor(world, Direction::ToHost)};
  if (side.name == "link-read") return {link_floor(world, Direction::FromHost)};
  if (side.name == "link-both") return {link_floor(world, Direction::Both)};
  if (side.name == "sm80") return {side_without_pdl(world, side.library, Demand::Sm80)};
  if (side.name == "sm90") return {side_without_pdl(world, side.library, Demand::Sm90)};
  give_up("error");
}

static World make_world(Job const& job) {
  World world{job.ranks, kSharedSms / job.ranks};
  std::set<Pattern> patterns;
  for (Trial const& cell : job.cells) {
    world.capacity = std::max(world.capacity, cell.elements());
    patterns.insert(cell.pattern);
  }
  world.patterns.assign(patterns.begin(), patterns.end());
  for (auto const& side : job.sides)
    if (world.streams.empty() && kOurSides.count(side.name)) {
      begin_case(job.case_key(job.cells[0], side.name, kSetUp), kSetUpSeconds);
      world.streams = allfuse_streams(job.ranks, side.library);
    }
  begin_case(job.case_key(job.cells[0], kLayer, kSetUp), kSetUpSeconds);
  if (world.streams.empty()) world.streams = split_gpu(world.ranks, world.sms);
  return world;
}

class Bench {
 public:
  explicit Bench(Job const& job)
      : job_(job), world_(make_world(job)), timer_(world_.streams), workload_(world_, timer_, job.inputs_file) {
    const auto needs_it = [](Trial const& cell) { return has_single_call(cell.setting); };
    if (std::any_of(job.cells.begin(), job.cells.end(), needs_it)) late_rank_.emplace(world_, timer_);
    const auto is_a_block = [](Trial const& cell) { return is_block(cell.setting); };
    if (std::any_of(job.cells.begin(), job.cells.end(), is_a_block)) block_.emplace(world_, timer_, workload_, job.cells);
  }

  void run() const {
    std::vector<Entrant> sides;
    const unsigned seconds = kSetUpSeconds + kPatternSeconds * world_.patterns.size();
    for (auto const& side : job_.sides) {
      begin_case(job_.case_key(job_.cells[0], side.name, kSetUp), seconds);
      sides.push_back(make_side(side, world_, block_.has_value()));
      REQUIRE(cudaDeviceSynchronize());
    }
    for (Trial const& cell : job_.cells) {
      const double gemms_us = cell.in_layer ? time_gemms(cell) : 0;
      for (size_t i = 0; i < sides.size(); i++) time_side(cell, job_.sides[i].name, sides[i], gemms_us);
    }
  }

 private:
  static int calls_in_graph(Trial const& cell) {
    if (has_single_call(cell.setting)) return 1;
    return cell.tokens > 256 ? 6 : cell.in_layer || cell.tokens > 64 ? 36 : 120;
  }

  // The time of a layer's GEMMs alone. With no call to align them the ranks drift, so it is a median of several.
  // Patterns with the same GEMMs share this time, which keeps that drift out of their ratios.
  double time_gemms(Trial const& cell) const {
    begin_case(job_.case_key(cell, kLayer), kSetUpSeconds);
    workload_.prepare_layer(cell);
    std::vector<double>& times = gemm_times_[{cell.hidden, stride_of(cell.pattern, cell.hidden), cell.tokens}];
    while (times.size() < kGemmMeasurements) {
      const Time time = timer_.measure(calls_in_graph(cell), [&](int rank, int index) {
        workload_.run_gemms(workload_.call(cell, {}, rank, index), index);
        return cudaSuccess;
      });
      REQUIRE(time.status != "ok");
      times.push_back(time.us);
    }
    std::sort(times.begin(), times.end());
    const double median = times[times.size() / 2];
    print_case(median, times.back() - times.front(), "ok");
    return median;
  }

  void time_side(Trial const& cell, std::string const& name, Entrant const& side, double gemms_us) const {
    if (is_collective(cell.pattern) && !kSidesWithCollectives.count(name)) return;
    if (is_model_form(cell.pattern) && name == "baseline") return;
    if (has_single_call(cell.setting) && !kSidesWithSingleCalls.count(name)) return;
    if (cell.setting == Setting::Abort && !side.abort) return;
    if (is_block(cell.setting)) return time_block(cell, name, side);
    begin_case(job_.case_key(cell, name), kSetUpSeconds);
    Trial made = cell;
    if (side.only_sums) made.pattern = Pattern::Plain;
    if (side.only_gathers && cell.pattern == Pattern::Argmax) made.pattern = Pattern::AllGather;
    double best = INFINITY;
    const auto run_case = [&](Variant const& variant, std::function<Time(double hopeless)> const& measure) {
      // A single call of one kernel has no neighbour that PDL could overlap it with.
      if (has_single_call(cell.setting) && kOurSides.count(name) && variant.pdl != Pdl::Off) return;
      const auto key = job_.case_key(cell, name, variant.name, kPdlNames[(int)variant.pdl]);
      if (job_.skipped.count(key) || job_.skipped.count(Job::variant_key(cell, name, variant))) return;
      begin_case(key, kCaseSeconds);
      // A variant is given up only when it is so far behind the side's best that noise cannot be the reason.
      const Time time = measure(gemms_us + 1.5 * std::max(best, 0.0) + 2);
      const bool ran = time.us > 0;
      print_case(ran ? time.us - gemms_us : 0, time.spread, time.status);
      if (time.status == "ok") best = std::min(best, time.us - gemms_us);
    };
    for (Variant const& variant : side.captured(cell))
      run_case(variant, [&](double hopeless) { return time_variant(made, name, side, variant, hopeless); });
    for (Variant const& variant : side.eager(cell))
      run_case(variant, [&](double hopeless) { return time_eagerly(made, variant, hopeless); });
  }

  // Only allfuse has a call in two halves.
  void time_block(Trial const& cell, std::string const& name, Entrant const& side) const {
    if (!side.halves) return;
    for (Variant const& variant : side.captured(cell))
      for (const std::string way : {"eager", "graph"}) {
        const auto key = job_.case_key(cell, name, way, kPdlNames[(int)variant.pdl]);
        if (job_.skipped.count(key)) continue;
        begin_case(key, kCaseSeconds);
        const Time time = block_->measure(cell, side, variant, way == "eager");
        print_case(time.us, time.spread, time.status);
      }
  }

  Time time_variant(Trial const& cell, std::string const& name, Entrant const& side, Variant const& variant,
                    double hopeless) const {
    const int calls = calls_in_graph(cell);
    const auto launch_call = [&](int rank, int index) {
      const Call call = workload_.call(cell, variant, rank, index);
      if (cell.in_layer) workload_.run_gemms(call, index);
      return variant.launch(call);
    };
    workload_.reset(cell, variant);
    // No side may inherit the lines that another asked the L2 cache to keep.
    REQUIRE(cudaCtxResetPersistingL2Cache());
    Time time = has_single_call(cell.setting) ? late_rank_->measure(cell.setting, side, launch_call, hopeless)
                                              : timer_.measure(calls, launch_call, hopeless);
    if (time.status != "ok" || !variant.has_result || cell.setting == Setting::Abort) return time;

    const std::vector<Call> last = last_calls(cell, variant);
    if (!outputs_are_right(last, side.rounds_addends)) time.status = "wrong";
    else if (!job_.dump_folder.empty())
      dump_outputs(last[0], job_.dump_folder + "/" + kPatternNames[(int)cell.pattern] + "." + name + "." + variant.name);
    return time;
  }

  Time time_eagerly(Trial const& cell, Variant const& variant, double hopeless) const {
    const int calls = calls_in_graph(cell);
    const auto launch_call = [&](int rank, int index) {
      return variant.launch(workload_.call(cell, variant, rank, index));
    };
    workload_.reset(cell, variant);
    REQUIRE(cudaCtxResetPersistingL2Cache());
    Time time = timer_.measure_eagerly(calls, launch_call, hopeless);
    if (time.status != "ok") return time;

    // Sums in place overflow when they are repeated, so the check has a run of its own, untimed, in
    // which each call starts from its input.
    timer_.run_eagerly(calls, [&](int rank, int index) {
      const Call call = workload_.call(cell, variant, rank, index);
      const size_t bytes = (size_t)cell.tokens * cell.hidden * sizeof(bf16);
      REQUIRE(cudaMemcpyAsync(call.sum, call.input, bytes, cudaMemcpyDeviceToDevice, call.stream));
      return variant.launch(call);
    });
    if (!outputs_are_right(last_calls(cell, variant))) time.status = "wrong";
    return time;
  }

  std::vector<Call> last_calls(Trial const& cell, Variant const& variant) const {
    std::vector<Call> last;
    for (int rank = 0; rank < world_.ranks; rank++)
      last.push_back(workload_.call(cell, variant, rank, calls_in_graph(cell) - 1));
    return last;
  }

  Job const& job_;
  const World world_;
  const Timer timer_;
  const Workload workload_;
  std::optional<LateRank> late_rank_;
  std::optional<Block> block_;
  mutable std::map<std::array<int, 3>, std::vector<double>> gemm_times_;
};

int main() {
  const Job job(std::cin);
  cudaDeviceProp gpu;
  REQUIRE(cudaSetDevice(0));
  REQUIRE(cudaGetDeviceProperties(&gpu, 0));
  start_rows(gpu.name);
  Bench(job).run();
  // Skip the destructors: those of the peers' ranks would wait for one another.
  std::_Exit(0);
}
