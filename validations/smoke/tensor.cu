// The tensor-core kernel, for sm_75 and later.
#include "shared.cuh"

// `cases` holds 16 products of small whole numbers, which are exact. For each lane of a warp, a case has
// the lane's parts of A and B, and then its part of 16 x A x B. src/device/kernel.rs makes them.
extern "C" __global__ void multiply(const uint4 *cases, u32 repeats, u32 *right) {
  u32 thread = blockIdx.x * blockDim.x + threadIdx.x, mine = 0;
#pragma unroll 1
  for (u32 repeat = 0; repeat < repeats; repeat++) {
    const uint4 *own = cases + ((thread + repeat * 32) & 511) * 2;
    uint4 in = own[0];
    float4 expected = *(const float4 *)(own + 1), sum = {0, 0, 0, 0};
#pragma unroll
    for (int step = 0; step < 16; step++)
      asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                   : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
                   : "r"(in.x), "r"(in.y), "r"(in.z));
    mine += (sum.x == expected.x) & (sum.y == expected.y) & (sum.z == expected.z) & (sum.w == expected.w);
  }
  right[thread] = mine;
}
