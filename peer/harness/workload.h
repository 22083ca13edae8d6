// The tensors that all sides work on, and the GEMMs that come before each call in a layer.
#pragma once
#include <cublas_v2.h>

#include "timer.h"

class Workload {
 public:
  Workload(World const& world, Timer const& timer, std::string const& inputs_file);

  // Makes the GEMMs' weights for a cell, and has cuBLAS load its kernels.
  void prepare_layer(Cell const& cell) const;
  // Gives a case the same inputs as every other, and outputs that would fail the check.
  void reset(Cell const& cell, Variant const& variant) const;

  // A rank's call at this index in its graph.
  Call call(Cell const& cell, Variant const& variant, int rank, int index) const;
  // Two GEMMs from the last call's `normed` to this call's input.
  void run_gemms(Call const& call, int index) const;
  // The GEMM of one of the call's ranks, on the call's number of tokens.
  void gemm(Call const& call, bf16* weights, bf16* x, int x_width, int x_stride, bf16* y, int y_width, int y_stride) const;
  // Draws a GEMM's weights, scaled so that its output is as large as its input.
  static void draw_weights(bf16* weights, size_t count, int seed, int fan_in);

 private:
  // Calls alternate between two inputs, or two sets of weights, so reading the last call's data fails the check.
  struct Rank {
    Call tensors;
    bf16 *up[2], *down[2], *inner;
    cublasHandle_t blas;
  };

  int inner_width(int hidden) const;
  void fill_input(bf16* input, size_t count, int number) const;

  World const& world_;
  Timer const& timer_;
  std::vector<Rank> ranks_;
  // The elements that the inputs repeat, if the job names any.
  const bf16* given_inputs_ = nullptr;
  size_t given_count_ = 0;
};
