// The kernels that test a GPU's arithmetic and memory.
#include "shared.cuh"

extern "C" __global__ void answer(u32 *out, u64 count, u32 seed) {
  EACH_INDEX(i, count) out[i] = calculate(i, seed);
}

// `keep` and `flip` turn the pattern into its complement, or into one fixed word.
extern "C" __global__ void fill(u32 *out, u64 count, u32 seed, u32 keep, u32 flip) {
  EACH_INDEX(i, count) out[i] = (pattern(i, seed) & keep) ^ flip;
}

// Counts the right words, not the wrong ones, so that a kernel that never ran cannot pass.
extern "C" __global__ void verify(const u32 *in, u64 count, u32 seed, u32 *right, u32 keep, u32 flip) {
  u32 mine = 0;
  EACH_INDEX(i, count) mine += in[i] == ((pattern(i, seed) & keep) ^ flip);
  atomicAdd(right, mine);
}
