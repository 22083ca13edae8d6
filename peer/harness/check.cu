#include "check.h"

#include <cmath>
#include <fstream>

#include "normed.h"

namespace {

constexpr int kMostRanks = 8, kThreads = 256;
// These tolerances admit sums that are rounded to bf16 after every rank, but not a missing or stale addend.
constexpr float kFar = 0.4f, kFarPart = 1.f / 32, kRootMeanSquare = 0.01f;

struct Calls {
  int ranks;
  bool rounds_addends;
  Call of[kMostRanks];
};

struct Errors {
  float squares, expected_squares, far;

  // Only the error beyond `slack` counts. A NaN counts as far off.
  __device__ void add(float found, float expected, float slack = 0) {
    float error = fabsf(found - expected) - slack;
    if (error < 0) error = 0;
    squares += error * error, expected_squares += expected * expected;
    far += !(error < kFar + kFarPart * fabsf(expected));
  }

  __device__ void add_exact(bf16 found, bf16 expected) {
    add((float)found, (float)expected);
    far += __bfloat16_as_ushort(found) != __bfloat16_as_ushort(expected);
  }
};

__device__ float sum_over_ranks(Calls const& calls, int token, int column) {
  float sum = 0;
  for (int rank = 0; rank < calls.ranks; rank++) {
    Call const& call = calls.of[rank];
    const float gate = call.pattern == Pattern::SharedGate ? 1 / (1 + expf(-(float)call.gate[token])) : 1;
    sum += gate * (float)call.input[(size_t)token * stride_of(call.pattern, call.hidden) + column];
    if (!has_experts(call.pattern)) continue;
    for (int slot = token * kTopK; slot < (token + 1) * kTopK; slot++) {
      const size_t row = call.expert_indices[slot];
      sum += (float)call.expert_weights[slot] * (float)call.expert_rows[row * call.hidden + column];
    }
  }
  return sum;
}

// The most that rounding each rank's addend to INT8 can change an element of the sum by.
__device__ float rounding_slack(Calls const& calls, size_t row, int column) {
  float slack = 0;
  for (int rank = 0; rank < calls.ranks && calls.rounds_addends; rank++) {
    float amax = 0;
    for (int i = 0; i < 32; i++) amax = fmaxf(amax, fabsf((float)calls.of[rank].input[row + column / 32 * 32 + i]));
    slack += amax / 180;
  }
  return slack;
}

// Every thread of the block gets the sum.
__device__ float block_sum(float value) {
  __shared__ float sums[kThreads / 32];
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  __syncthreads();
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
  __syncthreads();
  float total = 0;
  for (float sum : sums) total += sum;
  return total;
}

// The mean over a row of a function of the column.
template <class Function>
__device__ float row_mean(int hidden, Function of_column) {
  float sum = 0;
  for (int column = threadIdx.x; column < hidden; column += kThreads) sum += of_column(column);
  return block_sum(sum) / hidden;
}

template <class Function>
__device__ float inverse_rms(int hidden, Function of_column) {
  return 1 / sqrtf(row_mean(hidden, [&](int column) { return of_column(column) * of_column(column); }) + kEps);
}

__device__ Errors check_sums(Calls const& calls, int token) {
  Call const& first = calls.of[0];
  const int hidden = first.hidden, share = (first.tokens + calls.ranks - 1) / calls.ranks;
  const size_t row = (size_t)token * stride_of(first.pattern, hidden);
  const auto is = [&](Pattern pattern) { return first.pattern == pattern; };
  const auto sum = [&](int column) { return sum_over_ranks(calls, token, column); };
  const float pre_scale = is(Pattern::PreNorm) ? inverse_rms(hidden, sum) : 1;
  const auto residual = [&](int column) {
    float added = sum(column);
    if (is(Pattern::Bias)) added += (float)first.second_row[column];
    if (is(Pattern::PreNorm)) added *= pre_scale * (float)first.second_row[column];
    if (is(Pattern::Multiplier)) added *= kMultiplier;
    const size_t at = row + column;
    return added + (is(Pattern::F32Residual) ? first.f32_residual_in[at] : (float)first.residual_in[at]);
  };
  const float mean = is(Pattern::LayerNorm) ? row_mean(hidden, residual) : 0;
  const float scale = inverse_rms(hidden, [&](int column) { return residual(column) - mean; });

  Errors errors{};
  for (int column = threadIdx.x; column < hidden; column += kThreads) {
    const size_t at = row + column;
    const float total = is(Pattern::Plain) ? sum(column) : residual(column);
    const float slack = rounding_slack(calls, row, column);
    float norm = (total - mean) * scale;
    norm *= is(Pattern::F32Weights) ? first.f32_weight[column] : (float)first.weight[column];
    if (is(Pattern::LayerNorm)) norm += (float)first.second_row[column];
    if (is(Pattern::Fp8TokenBounded)) norm = copysignf(fminf(fabsf(norm), *first.amax_bound), norm);
    for (int rank = 0; rank < calls.ranks; rank++) {
      Call const& call = calls.of[rank];
      if (is(Pattern::Plain)) {
        errors.add((float)call.sum[at], total, slack);
        continue;
      }
      if (!is(Pattern::ShardedNorm) || token / share == rank)
        errors.add(is(Pattern::F32Residual) ? call.f32_residual_out[at] : (float)call.residual_out[at], total, slack);
      const Reading found = normed::read(call, token, column);
      const float normed_slack = slack * scale * fabsf((float)first.weight[column]);
      errors.add(found.value, norm, found.slack + normed_slack + found.relative_slack * fabsf(norm));
    }
  }
  return errors;
}

__device__ Errors check_streams(Calls const& calls, int token) {
  Call const& first = calls.of[0];
  const int hidden = first.hidden, row = token * kStreams;
  const auto at = [&](int stream, int column) { return (size_t)(row + stream) * hidden + column; };
  const auto mixed = [&](int to, int column) {
    float total = first.post[row + to] * sum_over_ranks(calls, token, column);
    for (int from = 0; from < kStreams; from++)
      total += first.comb[(row + from) * kStreams + to] * (float)first.streams_in[at(from, column)];
    return total;
  };
  const auto collapsed = [&](int column) {
    float total = 0;
    for (int stream = 0; stream < kStreams; stream++) total += first.pre[row + stream] * mixed(stream, column);
    return total;
  };
  const float scale = inverse_rms(hidden, collapsed);

  Errors errors{};
  for (int column = threadIdx.x; column < hidden; column += kThreads)
    for (int rank = 0; rank < calls.ranks; rank++) {
      Call const& call = calls.of[rank];
      for (int to = 0; to < kStreams; to++) errors.add((float)call.streams_out[at(to, column)], mixed(to, column));
      errors.add(normed::read(call, token, column).value, collapsed(column) * scale * (float)first.weight[column]);
    }
  return errors;
}

// These collectives split the tensor without regard to rows, so `token` only picks a range of elements to check.
__device__ Errors check_flat(Calls const& calls, int token) {
  Call const& first = calls.of[0];
  const size_t share = (size_t)first.tokens * first.hidden / calls.ranks;
  Errors errors{};
  for (int column = threadIdx.x; column < first.hidden; column += kThreads) {
    const size_t at = (size_t)token * first.hidden + column;
    Call const& owner = calls.of[at / share];
    if (first.pattern == Pattern::ReduceScatter) {
      errors.add((float)owner.sum[at % share], sum_over_ranks(calls, token, column));
      continue;
    }
    const bf16 sent = first.pattern == Pattern::Broadcast ? calls.of[kRoot].input[at] : owner.input[at % share];
    for (int rank = 0; rank < calls.ranks; rank++) errors.add_exact(calls.of[rank].sum[at], sent);
  }
  return errors;
}

// No column's logit may be greater than that of the column a rank returns, and the lowest column wins a tie.
__device__ Errors check_argmax(Calls const& calls, int token) {
  const uint32_t columns = calls.of[0].hidden, width = columns / calls.ranks;
  const auto logit = [&](uint32_t column) { return calls.of[column / width].input[token * width + column % width]; };
  Errors errors{};
  for (int rank = 0; rank < calls.ranks; rank++) {
    const uint32_t index = ((uint32_t*)calls.of[rank].scales)[token];
    if (index >= columns) return {0, 0, 1};
    errors.add_exact(calls.of[rank].sum[token], logit(index));
    const float best = (float)logit(index);
    for (uint32_t column = threadIdx.x; column < columns; column += kThreads) {
      const float other = (float)logit(column);
      errors.far += other > best || (other == best && column < index);
    }
  }
  return errors;
}

__device__ Errors check_token(Calls const& calls, int token) {
  switch (calls.of[0].pattern) {
    case Pattern::AllGather:
    case Pattern::ReduceScatter:
    case Pattern::Broadcast: return check_flat(calls, token);
    case Pattern::Argmax: return check_argmax(calls, token);
    case Pattern::HyperConnections: return check_streams(calls, token);
    default: return check_sums(calls, token);
  }
}

// Each block checks one token.
__global__ void check(const __grid_constant__ Calls calls, Errors* total) {
  Errors errors = check_token(calls, blockIdx.x);
  errors = {block_sum(errors.squares), block_sum(errors.expected_squares), block_sum(errors.far)};
  if (threadIdx.x != 0) return;
  atomicAdd(&total->squares, errors.squares);
  atomicAdd(&total->expected_squares, errors.expected_squares);
  atomicAdd(&total->far, errors.far);
}

void dump(const void* tensor, size_t bytes, std::string const& path) {
  std::vector<char> copy(bytes);
  REQUIRE(cudaMemcpy(copy.data(), tensor, bytes, cudaMemcpyDeviceToHost));
  REQUIRE(!std::ofstream(path, std::ios::binary).write(copy.data(), bytes).flush());
}

}  // namespace

bool outputs_are_right(std::vector<Call> const& calls, bool rounds_addends) {
  static Errors* total = zeros<Errors>(1);
  Calls all{(int)calls.size(), rounds_addends};
  std::copy(calls.begin(), calls.end(), all.of);
  REQUIRE(cudaMemset(total, 0, sizeof(Errors)));
  check<<<calls[0].tokens, kThreads>>>(all, total);
  REQUIRE(cudaGetLastError());
  Errors errors;
  REQUIRE(cudaMemcpy(&errors, total, sizeof errors, cudaMemcpyDeviceToHost));
  return errors.far == 0 && std::sqrt(errors.squares / errors.expected_squares) < kRootMeanSquare;
}

void dump_outputs(Call const& call, std::string const& prefix) {
  const size_t count = (size_t)call.tokens * call.hidden;
  // The last column of packed scales ends with the last token.
  const int full_columns = call.pattern == Pattern::Fp8Packed ? (call.hidden / kGroupSize - 1) / 4 : 0;
  dump(call.residual_out, count * sizeof(bf16), prefix + ".residual");
  dump(call.values, count, prefix + ".values");
  dump(call.scales, 4 * (full_columns * padded_tokens(call.tokens) + call.tokens), prefix + ".scales");
}
