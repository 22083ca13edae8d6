#include "block.h"

#include "check.h"

namespace {

constexpr int kInner = 14336, kBlocks = 8;
constexpr int kUpSeed = 144, kDownSeed = 160;
// A scratch holds the peers' addends, and a little more.
constexpr size_t kScratchSlack = 4096;

// The rows of one of `count` equal bands.
Call band_of(Call call, int band, int count) {
  const int first = call.tokens * band / count;
  call.tokens = call.tokens * (band + 1) / count - first;
  for (bf16** rows : {&call.input, &call.residual_in, &call.residual_out, &call.normed}) *rows += (size_t)first * call.hidden;
  return call;
}

}  // namespace

Block::Block(World const& world, Timer const& timer, Workload const& workload, std::vector<Trial> const& cells)
    : world_(world), timer_(timer), workload_(workload), inner_(kInner / world.ranks), ranks_(world.ranks) {
  size_t tokens = 0, hidden = 0;
  for (Trial const& cell : cells) tokens = std::max<size_t>(tokens, cell.tokens), hidden = std::max<size_t>(hidden, cell.hidden);
  scratch_bytes_ = (world.ranks - 1) * (tokens / kBands + 1) * hidden * sizeof(bf16) + kScratchSlack;
  for (Rank& rank : ranks_) {
    rank = {zeros<bf16>(2 * inner_ * hidden), zeros<bf16>(inner_ * hidden), zeros<bf16>(2 * inner_ * tokens)};
    for (char*& scratch : rank.scratch) scratch = zeros<char>(scratch_bytes_);
  }
}

Time Block::measure(Trial const& cell, Entrant const& side, Variant const& variant, bool is_eager) const {
  const size_t weights = (size_t)inner_ * cell.hidden;
  for (int rank = 0; rank < world_.ranks; rank++) {
    Workload::draw_weights(ranks_[rank].up, 2 * weights, kUpSeed + rank, cell.hidden);
    Workload::draw_weights(ranks_[rank].down, weights, kDownSeed + rank, inner_);
  }
  workload_.reset(cell, variant);
  const auto call_of = [&](int rank) { return workload_.call(cell, variant, rank, 0); };
  // cuBLAS must not load a kernel while a call waits.
  timer_.run_eagerly(1, [&](int rank, int) {
    run_gemms(call_of(rank));
    for (int band = 0; band < kBands; band++) run_gemms(band_of(call_of(rank), band, kBands));
    return cudaSuccess;
  });

  const auto run_block = [&](int rank, int index) {
    if (cell.setting == Setting::BlockInBands) return run_in_bands(call_of(rank), *side.halves, index), cudaSuccess;
    run_gemms(call_of(rank));
    return cell.setting == Setting::BlockInTurn ? variant.launch(call_of(rank)) : cudaSuccess;
  };
  Time time = is_eager ? timer_.measure_eagerly(kBlocks, run_block, INFINITY) : timer_.measure(kBlocks, run_block);
  std::vector<Call> last;
  for (int rank = 0; rank < world_.ranks; rank++) last.push_back(call_of(rank));
  if (time.status == "ok" && cell.setting != Setting::Block && !outputs_are_right(last)) time.status = "wrong";
  return time;
}

// The gate and up GEMM, and the down GEMM on half of its columns. No activation comes between them.
void Block::run_gemms(Call const& call) const {
  Rank const& rank = ranks_[call.rank];
  workload_.gemm(call, rank.up, call.normed, call.hidden, call.hidden, rank.inner, 2 * inner_, 2 * inner_);
  workload_.gemm(call, rank.down, rank.inner, inner_, 2 * inner_, call.input, call.hidden, call.hidden);
}

// A band's call is finished only when the next block needs it, so the other band's GEMMs hide it.
void Block::run_in_bands(Call const& call, Entrant::Halves const& halves, int index) const {
  Rank const& rank = ranks_[call.rank];
  for (int band = 0; band < kBands; band++) {
    if (index > 0) halves.finish(rank.flights[band]);
    run_gemms(band_of(call, band, kBands));
    rank.flights[band] = halves.begin(band_of(call, band, kBands), rank.scratch[band], scratch_bytes_);
  }
  if (index == kBlocks - 1)
    for (void* flight : rank.flights) halves.finish(flight);
}
