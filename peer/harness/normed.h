// Reads an element of a call's norm back, from `normed` or from its quantised form.
#pragma once
#include <cuda_fp8.h>

#include "side.h"

struct Reading {
  float value;
  // The error that quantising may add, which is half of the format's widest step: absolute, and relative to the value.
  float slack = 0, relative_slack = 0;
};

namespace normed {

constexpr int kNvfp4Group = 16, kMxGroup = 32;

__device__ inline float e4m3(uint8_t byte) { return (float)*(const __nv_fp8_e4m3*)&byte; }
__device__ inline float e8m0(uint8_t byte) { return __int_as_float(byte << 23); }

// The index of the scale of an element's group, in the pattern's layout.
__device__ inline int scale_index(Call const& call, int token, int column, int group_size) {
  const int group = column / group_size, groups = call.hidden / group_size, tiles = (groups + 3) / 4;
  switch (call.pattern) {
    case Pattern::Fp8Packed: return 4 * (group / 4 * padded_tokens(call.tokens) + token) + group % 4;
    case Pattern::Fp8GroupColumns: return group * padded_tokens(call.tokens) + token;
    case Pattern::Nvfp4Swizzled8x4: return 32 * (token / 8 * tiles + group / 4) + 4 * (token % 8) + group % 4;
    case Pattern::Nvfp4Swizzled:
    case Pattern::Mxfp8Swizzled:
    case Pattern::Mxfp4Swizzled:
      return 512 * (token / 128 * tiles + group / 4) + 16 * (token % 32) + 4 * (token % 128 / 32) + group % 4;
    default: return token * groups + group;
  }
}

__device__ inline Reading read(Call const& call, int token, int column) {
  const size_t at = (size_t)token * stride_of(call.pattern, call.hidden) + column;
  const auto byte_scale = [&](int group_size) { return call.scales[scale_index(call, token, column, group_size)]; };
  const auto f32_scale = [&](int group_size) {
    return ((float*)call.scales)[scale_index(call, token, column, group_size)];
  };
  const auto fp8 = [&](float scale) { return Reading{e4m3(call.values[at]) * scale, 0, 1.f / 16}; };
  const auto int8 = [&](float scale) { return Reading{(int8_t)call.values[at] * scale, scale / 2}; };
  const auto fp4 = [&](float scale) {
    const float e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const int code = call.values[at / 2] >> at % 2 * 4;
    return Reading{(code & 8 ? -scale : scale) * e2m1[code & 7], scale};
  };
  switch (call.pattern) {
    case Pattern::Fp8Static: return fp8(*call.given_scale);
    case Pattern::Fp8Token:
    case Pattern::Fp8TokenBounded: return fp8(f32_scale(call.hidden));
    case Pattern::Fp8Group:
    case Pattern::Fp8GroupColumns:
    case Pattern::Fp8GroupPowerOfTwo: return fp8(f32_scale(kGroupSize));
    case Pattern::Fp8Packed: return fp8(e8m0(byte_scale(kGroupSize)));
    case Pattern::Mxfp8:
    case Pattern::Mxfp8Swizzled: return fp8(e8m0(byte_scale(kMxGroup)));
    case Pattern::Nvfp4:
    case Pattern::Nvfp4Swizzled:
    case Pattern::Nvfp4Swizzled8x4: return fp4(e4m3(byte_scale(kNvfp4Group)) / *call.given_scale);
    case Pattern::Mxfp4:
    case Pattern::Mxfp4Swizzled: return fp4(e8m0(byte_scale(kMxGroup)));
    case Pattern::Int8Token: return int8(f32_scale(call.hidden));
    default: return {(float)call.normed[at]};
  }
}

}  // namespace normed
