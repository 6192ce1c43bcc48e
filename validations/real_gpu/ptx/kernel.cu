// The inlined call makes nvcc put debug sections after the last function.
__device__ __forceinline__ float twice(float x) { return x + x; }
extern "C" __global__ void kernel(float *v) { v[threadIdx.x] = twice(v[threadIdx.x]); }
