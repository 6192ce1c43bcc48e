// A stand-in libcuda, compiled against NVIDIA's own header. settings.h says how it is told to misbehave.
//
// It stands for a whole GPU, and is quick: the source of the basic kernels runs on the CPU over the start of each large
// buffer, and the timed kernels only advance a clock. ptx.cpp is the stand-in that really executes every kernel.
#include <cuda.h>
#include <initializer_list>
#include <math.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#include "settings.h"

#define __global__ __attribute__((visibility("hidden")))
#define __device__
static const struct { unsigned x; } gridDim = {1}, blockDim = {1}, blockIdx = {0}, threadIdx = {0};
static void atomicAdd(unsigned *sum, unsigned more) { *sum += more; }
static unsigned __float_as_uint(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }
#include "../../validations/smoke/kernel.cu"

static bool started;
static thread_local intptr_t current;  // a context is its GPU's number in the machine, plus one
static int visible[16], visible_count;
static struct { double clock_ms; size_t allocated; bool is_connected; } gpus[17];
#define NEEDS_INIT if (!started) return CUDA_ERROR_NOT_INITIALIZED
#define NEEDS_CONTEXT if (!current) return CUDA_ERROR_INVALID_CONTEXT

// A fault of one GPU strikes the last, so that a check of the first alone would miss it.
static bool strikes(const char *name) { return fault(name) && current == number("GPUS", 1); }
static void hang() { for (;;) pause(); }
static size_t real_words(size_t count) { return count > 1 << 19 ? 1 << 14 : count; }

// STAND_IN_LOG names a file that gets a line for each context and allocation.
static void log(const char *what, long gpu, size_t mib = 0) {
  if (FILE *file = fopen(text("LOG", ""), "a")) fprintf(file, "%s %ld %zu\n", what, gpu, mib), fclose(file);
}

// With STAND_IN_SLOW_ONCE naming a file, memory is slow only in the process that creates the file.
static int memory_speed() {
  static const bool has_recovered = text("SLOW_ONCE", NULL) && !fopen(text("SLOW_ONCE", ""), "wx");
  return has_recovered ? 650 : number("GBS", 650);
}

CUresult cuGetErrorString(CUresult, const char **text) { *text = "from the stand-in"; return CUDA_SUCCESS; }

CUresult cuInit(unsigned) {
  puts("a driver may print what it likes");
#ifdef INIT_ERROR
  return (CUresult)INIT_ERROR;
#endif
  if (fault("hang-at-init")) hang();
  if (fault("crash")) abort();
  if (number("INIT_ERROR", 0)) return (CUresult)number("INIT_ERROR", 0);
  // Slurm's nodes are all this machine, and STAND_IN_GPUS is what a job gets of one.
  const char *chosen = *node() ? NULL : getenv("CUDA_VISIBLE_DEVICES");
  visible_count = 0;
  for (int gpu = 0; !chosen && gpu < number("GPUS", 1); gpu++) visible[visible_count++] = gpu;
  for (; chosen && *chosen >= '0' && *chosen <= '9' && atoi(chosen) < number("GPUS", 1); chosen += strspn(chosen, ","))
    visible[visible_count++] = strtol(chosen, (char **)&chosen, 10);
  started = visible_count > 0;
  return started ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) { *version = number("CUDA", 13000); return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { NEEDS_INIT; *count = visible_count; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { NEEDS_INIT; *device = visible[ordinal]; return CUDA_SUCCESS; }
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
  else if (attribute == CU_DEVICE_ATTRIBUTE_CLOCK_RATE) *value = 2520000;
  else if (attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED) *value = number("UNIFIED", 0);
  else return CUDA_ERROR_INVALID_VALUE;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  NEEDS_INIT;
  log("context", device);
  *context = (CUcontext)(intptr_t)(device + 1);
  return fault("no-room-for-a-context") && device + 1 == number("GPUS", 1) ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext, unsigned) {
  NEEDS_CONTEXT;
  gpus[current].is_connected = !fault("no-peer-access");
  return gpus[current].is_connected ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
}

CUresult cuCtxSetCurrent(CUcontext context) { current = (intptr_t)context; return CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { NEEDS_CONTEXT; if (strikes("hang-in-kernel")) hang(); return CUDA_SUCCESS; }

// PTXAS is the path of NVIDIA's assembler, which judges PTX as a real driver would.
static bool assembles(const char *ptx) {
  if (number("NO_PTXAS", 0)) return true;  // a bare root cannot run it
  char path[] = "/tmp/stand-in-XXXXXX", command[4096];
  FILE *file = fdopen(mkstemp(path), "w");
  fputs(ptx, file);
  fclose(file);
  snprintf(command, sizeof command, "'%s' -arch=sm_%d -o /dev/null %s >&2", PTXAS, number("ARCH", 89), path);
  bool is_valid = system(command) == 0;
  unlink(path);
  return is_valid;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  NEEDS_CONTEXT;
  *module = (CUmodule)current;
  bool is_fatbin = *(const uint32_t *)image == 0xBA55ED50, is_cubin = !memcmp(image, "\177ELF", 4);
  if ((uintptr_t)image % 8 || !(is_fatbin || is_cubin || strstr((const char *)image, ".target"))) return CUDA_ERROR_INVALID_IMAGE;
  if (!is_fatbin && !is_cubin && getenv("CUDA_DISABLE_PTX_JIT")) return CUDA_ERROR_JIT_COMPILATION_DISABLED;
  for (const char *ours : {".entry answer(", ".entry burn(", ".entry multiply("})
    if (strstr((const char *)image, ours)) return assembles((const char *)image) && !(ours[7] == 'm' && fault("refuses-tensor-module")) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_PTX;
  // The user's module. Loaded lazily, it would show no fault until its first launch.
  if (strcmp(getenv("CUDA_MODULE_LOADING") ?: "", "EAGER")) return CUDA_SUCCESS;
  if (fault("slow-jit")) hang();
  if (!is_fatbin && !is_cubin && !assembles((const char *)image)) return CUDA_ERROR_INVALID_PTX;
  return (CUresult)number("LOAD_ERROR", 0);
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  if ((intptr_t)module != current) return CUDA_ERROR_INVALID_HANDLE;
  *function = (CUfunction)strdup(name);
  return CUDA_SUCCESS;
}

// The arguments of one launch.
struct Launch {
  unsigned blocks, threads;
  void **arguments;
  u32 *words(int index) const { return *(u32 **)arguments[index]; }
  u64 count() const { return *(u64 *)arguments[1]; }
  u32 word(int index) const { return *(u32 *)arguments[index]; }
};

static void run_load(Launch launch, bool is_tensor) {
  u32 repeats = launch.word(1), *right = launch.words(2), threads = launch.blocks * launch.threads, mhz = number("MHZ", 2520);
  for (u32 thread = 0; thread < threads; thread++) right[thread] = repeats;
  if (strikes(is_tensor ? "tensor-wrong" : "wrong-under-load")) right[threads - 1]--;
  for (u32 block = 0, *record = right + threads; !is_tensor && block < launch.blocks; block++, record += 3)
    record[0] = block % number("SMS_REACHED", number("SMS", 142)), record[1] = mhz * 1000, record[2] = 1000000;
  // One repeat takes long, so that a load needs few launches.
  gpus[current].clock_ms += repeats * 400.0 * 2520 / mhz;
}

static CUresult copy(void *to, const void *from, size_t bytes, double gb_per_second, bool is_lost = false) {
  NEEDS_CONTEXT;
  gpus[current].clock_ms += bytes / gb_per_second / 1e6;
  if (!is_lost) memcpy(to, from, real_words(bytes / 4) * 4);
  return CUDA_SUCCESS;
}

static CUresult copy_to_peer(void *to, const void *from, size_t bytes, bool is_lost = false) {
  bool is_direct = gpus[current].is_connected;
  if (is_direct && strikes("peer-hangs")) hang();
  return copy(to, from, bytes, is_direct ? number("PEER_GBS", 22) : 9, is_lost || (is_direct && strikes("peer-loses-data")));
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned, CUstream, void **arguments, void **) {
  NEEDS_CONTEXT;
  if (strikes("kernels-do-nothing")) return CUDA_SUCCESS;
  const auto is = [&](const char *name) { return !strcmp((char *)function, name); };
  const Launch launch = {blocks, threads, arguments};
  if (is("burn") || is("multiply")) return run_load(launch, is("multiply")), CUDA_SUCCESS;
  if (is("push")) return copy_to_peer(launch.words(2), launch.words(0), launch.count() * 16, strikes("peer-store-lost"));
  u32 *words = launch.words(0);
  u64 count = launch.count() * (is("scan") ? 4 : 1), real = real_words(count);
  if (is("answer")) {
    answer(words, real, launch.word(2));
    words[real - 1] ^= strikes("wrong-answer");
  } else if (is("fill")) {
    fill(words, real, launch.word(2), launch.word(3), launch.word(4));
    words[real - 1] ^= strikes("bad-memory");
  } else if (is("verify")) {
    verify(words, real, launch.word(2), launch.words(3), launch.word(4), launch.word(5));
    *launch.words(3) += count - real;
  } else {
    u32 *right = launch.words(2);
    for (u64 index = 0; index < real; index++) *right += words[index] == launch.word(3);
    *right += count - real;
    gpus[current].clock_ms += count * 4.0 / number("READ_GBS", memory_speed()) / 1e6;
  }
  return CUDA_SUCCESS;
}

// STAND_IN_FREE_MIB is what others have left of the last GPU. A context takes 527 MiB, as on the recorded H200.
CUresult cuMemGetInfo(size_t *free, size_t *total) {
  NEEDS_CONTEXT;
  cuDeviceTotalMem(total, 0);
  int unused = (*total >> 20) - 527;
  *free = ((size_t)(current == number("GPUS", 1) ? number("FREE_MIB", unused) : unused) << 20) - gpus[current].allocated;
  return CUDA_SUCCESS;
}

static void *reserve(size_t bytes) { return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0); }

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  size_t free, total;
  if (CUresult error = cuMemGetInfo(&free, &total)) return error;
  if (bytes > free || bytes >> 20 > (size_t)number("LARGEST_MIB", 1 << 20)) return CUDA_ERROR_OUT_OF_MEMORY;
  log("allocate", current - 1, bytes >> 20);
  gpus[current].allocated += bytes;
  *address = (CUdeviceptr)reserve(bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void **address, size_t bytes) { NEEDS_CONTEXT; *address = reserve(bytes); return fault("cannot-pin") ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS; }
CUresult cuMemFreeHost(void *) { return CUDA_SUCCESS; }
CUresult cuMemsetD32(CUdeviceptr address, unsigned value, size_t count) { while (count--) ((unsigned *)address)[count] = value; return CUDA_SUCCESS; }
static double pcie_speed() { return atof(text("PCIE_GBS", "25")); }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) { return copy(to, (void *)from, bytes, pcie_speed()); }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) { return copy((void *)to, from, bytes, pcie_speed(), strikes("pcie-copy-lost")); }
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) { return copy((void *)to, (void *)from, bytes, memory_speed() / 2.0, strikes("copy-lost")); }
CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t bytes) { return copy_to_peer((void *)to, (void *)from, bytes); }

CUresult cuEventCreate(CUevent *event, unsigned) { NEEDS_CONTEXT; *event = (CUevent)malloc(sizeof(double)); return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream) { *(double *)event = gpus[current].clock_ms; return CUDA_SUCCESS; }

// The header sends this name to a newer symbol, which driver 470 lacks.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) { *ms = *(double *)end - *(double *)start; return CUDA_SUCCESS; }
