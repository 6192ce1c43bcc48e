// A stand-in libcuda, compiled against NVIDIA's own header. It runs the real smoke kernels on the CPU.
// settings.h says how it is told to misbehave.
#include <cuda.h>
#include <math.h>
#include <stdint.h>
#include <unistd.h>

#include "settings.h"

#define __global__ __attribute__((visibility("hidden")))
#define __device__
static struct { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;
static void atomicAdd(unsigned *sum, unsigned more) { *sum += more; }
static unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }
#include "../../validations/smoke/kernel.cu"

static bool started;
static intptr_t current;  // a context is its GPU's number plus one
static double clock_ms;
#define NEEDS_INIT if (!started) return CUDA_ERROR_NOT_INITIALIZED
#define NEEDS_CONTEXT if (!current) return CUDA_ERROR_INVALID_CONTEXT

// A fault of one GPU strikes the last, so that a check of the first alone would miss it.
static bool strikes(const char *name) { return fault(name) && current == number("GPUS", 1); }
static void hang() { for (;;) pause(); }

CUresult cuGetErrorString(CUresult, const char **text) { *text = "from the stand-in"; return CUDA_SUCCESS; }

CUresult cuInit(unsigned) {
  puts("a driver may print what it likes");
#ifdef INIT_ERROR
  return (CUresult)INIT_ERROR;
#endif
  if (fault("hang-at-init")) hang();
  if (fault("crash")) abort();
  started = number("GPUS", 1) > 0;
  return started ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) { *version = number("CUDA", 13000); return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { NEEDS_INIT; *count = number("GPUS", 1); return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { NEEDS_INIT; *device = ordinal; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int size, CUdevice) { snprintf(name, size, "%s", text("NAME", "NVIDIA L40S")); return CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) { *bytes = (size_t)number("MIB", 45458) << 20; return CUDA_SUCCESS; }
CUresult cuDeviceCanAccessPeer(int *can, CUdevice, CUdevice) { *can = 1; return CUDA_SUCCESS; }

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  memset(uuid->bytes, number("HOST", 1), 16);
  memcpy(uuid->bytes, node(), strnlen(node(), 8));
  uuid->bytes[15] = device;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = number("ARCH", 89) / 10;
  else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = number("ARCH", 89) % 10;
  else if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = number("SMS", 142);
  else return CUDA_ERROR_INVALID_VALUE;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { NEEDS_INIT; *context = (CUcontext)(intptr_t)(device + 1); return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { current = (intptr_t)context; return CUDA_SUCCESS; }
CUresult cuCtxEnablePeerAccess(CUcontext, unsigned) { NEEDS_CONTEXT; return CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { NEEDS_CONTEXT; if (strikes("hang-in-kernel")) hang(); return CUDA_SUCCESS; }

// With STAND_IN_PTXAS naming NVIDIA's assembler, PTX is judged as a real driver would judge it.
static bool assembles(const char *ptx) {
  if (!text("PTXAS", NULL)) return true;
  char path[] = "/tmp/stand-in-XXXXXX", command[4096];
  FILE *file = fdopen(mkstemp(path), "w");
  fputs(ptx, file);
  fclose(file);
  snprintf(command, sizeof command, "'%s' -arch=sm_%d -o /dev/null %s >&2", text("PTXAS", ""), number("ARCH", 89), path);
  bool is_valid = system(command) == 0;
  unlink(path);
  return is_valid;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  NEEDS_CONTEXT;
  *module = (CUmodule)current;
  bool is_fatbin = *(const uint32_t *)image == 0xBA55ED50, is_cubin = !memcmp(image, "\177ELF", 4);
  if ((uintptr_t)image % 8 || !(is_fatbin || is_cubin || strstr((const char *)image, ".target"))) return CUDA_ERROR_INVALID_IMAGE;
  if (strstr((const char *)image, ".entry answer")) return CUDA_SUCCESS;
  // The user's module. Loaded lazily, it would show no fault until its first launch.
  if (strcmp(getenv("CUDA_MODULE_LOADING") ?: "", "EAGER")) return CUDA_SUCCESS;
  if (fault("slow-jit")) hang();
  if (!is_fatbin && !is_cubin && !assembles((const char *)image)) return CUDA_ERROR_INVALID_PTX;
  return (CUresult)number("LOAD_ERROR", 0);
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  if ((intptr_t)module != current) return CUDA_ERROR_INVALID_HANDLE;
  *function = (CUfunction)(!strcmp(name, "answer") ? (void *)answer : !strcmp(name, "fill") ? (void *)fill : !strcmp(name, "verify") ? (void *)verify : NULL);
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned, CUstream, void **arguments, void **) {
  NEEDS_CONTEXT;
  if (strikes("kernels-do-nothing")) return CUDA_SUCCESS;
  u32 *words = *(u32 **)arguments[0], seed = *(u32 *)arguments[2];
  u64 count = *(u64 *)arguments[1];
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
      if ((void *)function == (void *)verify) verify(words, count, seed, *(u32 **)arguments[3]);
      else ((decltype(&fill))function)(words, count, seed);
    }
  if (strikes((void *)function == (void *)answer ? "wrong-answer" : (void *)function == (void *)fill ? "bad-memory" : "never")) words[count - 1] ^= 1;
  return CUDA_SUCCESS;
}

// Little is free, so that the memory test stays small.
CUresult cuMemGetInfo(size_t *free, size_t *total) { NEEDS_CONTEXT; *free = 16 << 20; return cuDeviceTotalMem(total, 0); }
CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) { NEEDS_CONTEXT; *address = (CUdeviceptr)calloc(bytes, 1); return CUDA_SUCCESS; }
CUresult cuMemsetD32(CUdeviceptr address, unsigned value, size_t count) { while (count--) ((unsigned *)address)[count] = value; return CUDA_SUCCESS; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) { memcpy(to, (void *)from, bytes); return CUDA_SUCCESS; }

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  clock_ms += 2.0 * bytes / number("GBS", 650) / 1e6;
  return cuMemcpyDtoH((void *)to, from, bytes);
}

CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t bytes) {
  if (strikes("peer-hangs")) hang();
  return strikes("peer-loses-data") ? CUDA_SUCCESS : cuMemcpyDtoD(to, from, bytes);
}

CUresult cuEventCreate(CUevent *event, unsigned) { NEEDS_CONTEXT; *event = (CUevent)malloc(sizeof(double)); return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream) { *(double *)event = clock_ms; return CUDA_SUCCESS; }

// The header sends this name to a newer symbol, which driver 470 lacks.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) { *ms = *(double *)end - *(double *)start; return CUDA_SUCCESS; }
