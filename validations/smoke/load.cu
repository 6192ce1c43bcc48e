// The kernels that are timed. Each thread counts its right results in a word of its own.
#include "shared.cuh"

__device__ static inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Calculates again the 65,536 answers that the host has checked. After the threads' counts, each block
// writes its multiprocessor, and its cycles and nanoseconds, which give the clock where NVML is denied.
extern "C" __global__ void __launch_bounds__(256, 4) burn(const u32 *answers, u32 repeats, u32 *right, u32 seed) {
  u32 thread = blockIdx.x * blockDim.x + threadIdx.x, mine = 0;
  u64 first_cycle = clock64(), started = nanoseconds();
#pragma unroll 1
  for (u32 repeat = 0; repeat < repeats; repeat++) {
    u32 index = (thread + repeat * 32) & 0xffff;
    mine += calculate(index, seed) == answers[index];
  }
  right[thread] = mine;
  if (threadIdx.x == 0) {
    u32 *record = right + gridDim.x * blockDim.x + blockIdx.x * 3;
    u32 multiprocessor;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
    record[0] = multiprocessor;
    record[1] = clock64() - first_cycle;
    record[2] = nanoseconds() - started;
  }
}

// Reads memory that is filled with one word. `verify` computes too much to be timed: on an H200 it
// reads at 52% of the rated bandwidth, where a copy reaches 88%.
extern "C" __global__ void scan(const uint4 *in, u64 count, u32 *right, u32 word) {
  u32 mine = 0;
  EACH_INDEX(i, count) {
    uint4 four = in[i];
    mine += (four.x == word) + (four.y == word) + (four.z == word) + (four.w == word);
  }
  right[blockIdx.x * blockDim.x + threadIdx.x] += mine;
}

// Stores into another GPU's memory, as NCCL does.
extern "C" __global__ void push(const uint4 *from, u64 count, uint4 *to) {
  EACH_INDEX(i, count) to[i] = from[i];
}
