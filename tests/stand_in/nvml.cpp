// A stand-in NVML, compiled against NVIDIA's own header. Like driver 470, it lacks nvmlDeviceGetMemoryInfo_v2.
#include <dlfcn.h>
#include <nvml.h>
#include <stdint.h>
#include <unistd.h>

#include "settings.h"

// A MIG slice in a container is refused most counters.
#define COUNTER if (number("MIG", 0)) return NVML_ERROR_NO_PERMISSION

// The smoke stage reads a GPU that its own process keeps busy.
static bool is_under_test() { return dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD); }

nvmlReturn_t nvmlInit() { return number("NO_NVML", 0) ? NVML_ERROR_NO_PERMISSION : NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown() { return NVML_SUCCESS; }
nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size) { snprintf(version, size, "%s", text("DRIVER", "580.178.04")); return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
  *device = (nvmlDevice_t)1;
  return strlen(uuid) == 40 && !strncmp(uuid, number("MIG", 0) ? "MIG-" : "GPU-", 4) ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

static int place(nvmlDevice_t device) { return (intptr_t)device - 1; }

// STAND_IN_BUSY is one figure for each GPU, the last standing for the rest. STAND_IN_BUSY_FILE may hold the same, and can change.
static int busy(nvmlDevice_t device) {
  if (is_under_test()) return 100;
  char written[256] = "";
  if (FILE *file = fopen(text("BUSY_FILE", ""), "r")) fgets(written, sizeof written, file), fclose(file);
  const char *figure = *written ? written : text("BUSY", "90");
  for (int skipped = 0; skipped < place(device) && strchr(figure, ','); skipped++) figure = strchr(figure, ',') + 1;
  return atoi(figure);
}

nvmlReturn_t nvmlDeviceGetCount(unsigned *count) { *count = number("GPUS", 1); return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *device) { *device = (nvmlDevice_t)(intptr_t)(index + 1); return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t, char *name, unsigned size) { snprintf(name, size, "%s", text("NAME", "NVIDIA L40S")); return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned size) { snprintf(uuid, size, "GPU-00000000-0000-0000-0000-%012d", place(device)); return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t, int *major, int *minor) { *major = number("ARCH", 89) / 10, *minor = number("ARCH", 89) % 10; return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetNumGpuCores(nvmlDevice_t, unsigned *cores) { *cores = number("SMS", 142) * 128; return NVML_SUCCESS; }
nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = number("CUDA", 13000); return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t, unsigned *celsius) { COUNTER; *celsius = 32 + busy(device) * 2 / 5; return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *milliwatts) { COUNTER; *milliwatts = 1000 * number("DRAW", 35 + busy(device) * 3); return NVML_SUCCESS; }
static int clock_readings;  // the clock is read only under load
nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t clock, unsigned *mhz) { COUNTER; clock_readings++; *mhz = clock == NVML_CLOCK_MEM ? 9001 : busy(device) ? number("MHZ", 2520) : 210; return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetMaxClockInfo(nvmlDevice_t, nvmlClockType_t, unsigned *mhz) { *mhz = 2520; return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) { COUNTER; rates->gpu = busy(device); return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
  COUNTER;
  memory->total = (unsigned long long)number("TOTAL_MIB", 46068) << 20;
  memory->used = (unsigned long long)(number("USED_MIB", 400) + (busy(device) && !is_under_test() ? number("WORKING_MIB", 0) : 0)) << 20;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *processes) {
  COUNTER;
  unsigned room = *count;
  *count = busy(device) > 0;
  if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE;
  if (*count) processes[0] = {(unsigned)number("PID", getpid()), (unsigned long long)number("WORKING_MIB", 0) << 20, ~0u, ~0u};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t, unsigned *limit) { COUNTER; *limit = number("WATTS", 350) * 1000; return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetPowerManagementDefaultLimit(nvmlDevice_t, unsigned *limit) { COUNTER; *limit = 350000; return NVML_SUCCESS; }
nvmlReturn_t nvmlDeviceGetRetiredPagesPendingStatus(nvmlDevice_t, nvmlEnableState_t *) { return NVML_ERROR_NOT_SUPPORTED; }
nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t, unsigned *width) { COUNTER; *width = number("PCIE_WIDTH", 16); return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetPcieReplayCounter(nvmlDevice_t, unsigned *replays) {
  COUNTER;
  static unsigned so_far;
  *replays = so_far += number("REPLAYS", 0);
  return NVML_SUCCESS;
}

// STAND_IN_BRIEF_THROTTLE shows in one reading of five, the first among them.
nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t, unsigned long long *bits) {
  COUNTER;
  static int readings;
  *bits = number("THROTTLE", 1) | (readings++ % 5 ? 0 : number("BRIEF_THROTTLE", 0));
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t, nvmlMemoryErrorType_t kind, nvmlEccCounterType_t span, unsigned long long *errors) {
  COUNTER;
  *errors = kind == NVML_MEMORY_ERROR_TYPE_UNCORRECTED && span == NVML_VOLATILE_ECC ? fault("ecc") + fault("ecc-under-load") * clock_readings : 7;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
  COUNTER;
  *corrected = 2, *uncorrected = 1, *pending = fault("row-remap"), *failed = 0;
  return NVML_SUCCESS;
}
