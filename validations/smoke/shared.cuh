// What the smoke kernels share. src/device/kernel.rs computes the same answers on the host.
#pragma once

typedef unsigned int u32;
typedef unsigned long long u64;

#define EACH_INDEX(i, count) \
  for (u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x; i < (count); i += gridDim.x * (u64)blockDim.x)

__device__ static inline u32 scramble(u32 x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}

// Depends on the address, so that two addresses that share a cell are caught too.
__device__ static inline u32 pattern(u64 index, u32 seed) { return scramble((u32)index + seed); }

// Works the integer and floating-point units. A fused multiply-add rounds the same way
// everywhere, so the host can demand every bit.
__device__ static inline u32 calculate(u64 index, u32 seed) {
  u32 state = pattern(index, seed);
  float sum = 0.0f;
  for (int round = 0; round < 16; round++) {
    state = scramble(state + round);
    sum = fmaf(sum, 0.75f, (float)(state >> 12));
  }
  return state ^ __float_as_uint(sum);
}
