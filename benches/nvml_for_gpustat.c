// The calls that gpustat makes beyond those of the stand-in NVML. 3 is "not supported".
int nvmlInitWithFlags(void) { return 0; }
int nvmlDeviceGetIndex(long device, unsigned *index) { *index = device - 1; return 0; }
int nvmlDeviceGetFanSpeed(void) { return 3; }
int nvmlDeviceGetEncoderUtilization(void) { return 3; }
int nvmlDeviceGetDecoderUtilization(void) { return 3; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(void) { return 3; }
