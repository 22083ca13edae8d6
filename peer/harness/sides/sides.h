// The sides that the harness can time. `path` is a side's shared library.
#pragma once
#include <optional>

#include "../side.h"

// A side's variants, and what the harness must know to time and check them.
struct Entrant {
  static std::vector<Variant> none(Cell const&) { return {}; }

  Side captured = none;
  // Variants that cannot be captured. Their ranks are launched in turn, and sum `Call::sum` in place.
  Side eager = none;
  // Whether the side makes the plain all-reduce where the cell has a fused one.
  bool only_sums = false;
  // Whether the side gathers the logits where the cell has an argmax.
  bool only_gathers = false;
  // Whether the side rounds its addends to INT8, with a scale for each 32.
  bool rounds_addends = false;
  // `abort` aborts the first rank, and `reset` revives all ranks and their graphs. Empty if the side cannot abort.
  std::function<void()> abort = {}, reset = {};

  struct Halves {
    // Returns the flight to finish.
    std::function<void*(Call const&, void* scratch, size_t bytes)> begin;
    std::function<void(void* flight)> finish;
  };
  // A call in two halves, if the side has one.
  std::optional<Halves> halves = {};
};

// The cells in which an exchange through host memory has rivals.
inline bool is_fused_alone(Cell const& cell) { return cell.pattern == Pattern::Fused && !cell.in_layer; }

Side flashinfer_side(World const& world);
Side sglang_side(World const& world);
Side nccl_side(World const& world, std::string const& path);
enum class Buffers { Plain, Window };
Entrant nccl_collectives_side(World const& world, std::string const& path, Buffers buffers);
Entrant llama_side(World const& world);

// A setting that a side forces in allfuse's `Config`. peer/shim mirrors this enumeration.
enum class Demand : int32_t { HostTransport, Sm80, Sm90, HostRaw, HostInt8, Copies, HostCopies };

// allfuse splits the GPU itself, so where it is timed all sides use its streams.
std::vector<cudaStream_t> allfuse_streams(int ranks, std::string const& path);
Entrant untuned_side(World const& world, std::string const& path, std::optional<Demand> demand = {});
// An earlier build's shim cannot abort.
Side baseline_side(World const& world, std::string const& path);
Side tuned_side(World const& world, std::string const& path, std::optional<Demand> demand = {});
Side side_without_pdl(World const& world, std::string const& path, Demand demand);

Side flag_floor(World const& world);
Side memory_floor(World const& world);

// With `Both`, even ranks write to the host while odd ranks read from it.
enum class Direction { ToHost, FromHost, Both };
Side flagged_floor(World const& world);
// Each rank copies one tensor across the link.
Side link_floor(World const& world, Direction direction);
