// A prefill's block: the MLP of an 8B Llama, and the fused call on its output.
#pragma once
#include "job.h"
#include "sides/sides.h"
#include "workload.h"

class Block {
 public:
  Block(World const& world, Timer const& timer, Workload const& workload, std::vector<Trial> const& cells);

  // Times a run of blocks, each of which reads the `normed` of the one before it, and checks the last.
  Time measure(Trial const& cell, Entrant const& side, Variant const& variant, bool is_eager) const;

 private:
  static constexpr int kBands = 2;

  struct Rank {
    bf16 *up, *down, *inner;
    char* scratch[kBands];
    mutable void* flights[kBands];
  };

  void run_gemms(Call const& call) const;
  void run_in_bands(Call const& call, Entrant::Halves const& halves, int index) const;

  World const& world_;
  Timer const& timer_;
  Workload const& workload_;
  const int inner_;
  size_t scratch_bytes_;
  std::vector<Rank> ranks_;
};
