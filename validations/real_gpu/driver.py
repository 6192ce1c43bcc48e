"""Calls NVIDIA's driver directly, in a process of its own: `record`, `hold`, `load FILE` or `bandwidth`."""

import ctypes
import json
import sys
import time
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from pathlib import Path
from typing import Any

SMOKE_PTX = Path(__file__).resolve().parents[1] / "smoke/kernel.ptx"
GIB = 1 << 30

# Each NVML call that gpudeploy makes on a device: its inputs, then the type of each output.
NVML_CALLS: list[tuple[str, list[int], list[Any]]] = [
    ("GetMemoryInfo", [], [c_ulonglong * 3]),
    ("GetTotalEccErrors", [1, 0], [c_ulonglong]),
    ("GetTotalEccErrors", [0, 0], [c_ulonglong]),
    ("GetRetiredPagesPendingStatus", [], [c_uint]),
    ("GetRemappedRows", [], [c_uint] * 4),
    ("GetCurrentClocksThrottleReasons", [], [c_ulonglong]),
    ("GetEnforcedPowerLimit", [], [c_uint]),
    ("GetPowerManagementDefaultLimit", [], [c_uint]),
    ("GetPowerUsage", [], [c_uint]),
    ("GetUtilizationRates", [], [c_uint * 2]),
    ("GetTemperature", [0], [c_uint]),
    ("GetClockInfo", [1], [c_uint]),
    ("GetClockInfo", [2], [c_uint]),
    ("GetMaxClockInfo", [1], [c_uint]),
    ("GetCudaComputeCapability", [], [c_int] * 2),
    ("GetNumGpuCores", [], [c_uint]),
    ("GetCurrPcieLinkWidth", [], [c_uint]),
    ("GetCurrPcieLinkGeneration", [], [c_uint]),
    ("GetPcieReplayCounter", [], [c_uint]),
]


class Cuda:
    """The driver, with a context on the first GPU."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")
        context = c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxSetCurrent", context)

    def error_text(self, code: int, function: str = "cuGetErrorString") -> str:
        text = c_char_p()
        getattr(self.library, function)(code, byref(text))
        return (text.value or b"").decode()

    def call(self, name: str, *arguments: object) -> None:
        if code := getattr(self.library, name)(*arguments):
            sys.exit(f"{name} failed with {self.error_text(code, 'cuGetErrorName')}: {self.error_text(code)}")

    def memory(self) -> tuple[int, int]:
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def allocate(self, size: int, function: str = "cuMemAlloc_v2") -> c_void_p:
        address = c_void_p()
        self.call(function, byref(address), c_size_t(size))
        return address

    def load(self, path: Path) -> c_void_p:
        module = c_void_p()
        self.call("cuModuleLoadData", byref(module), path.read_bytes())
        return module

    def kernel(self, name: bytes, buffer: c_void_p, size: int) -> Callable[[], None]:
        """Returns a function that launches one of the smoke kernels over the buffer."""
        function = c_void_p()
        self.call("cuModuleGetFunction", byref(function), self.load(SMOKE_PTX), name)
        counter = [self.allocate(4)] if name == b"verify" else []
        values: list[Any] = [buffer, c_ulonglong(size // 4), c_uint(1), *counter, c_uint(0xFFFFFFFF), c_uint(0)]

        def launch() -> None:
            arguments = (c_void_p * len(values))(*map(ctypes.addressof, values))
            self.call("cuLaunchKernel", function, 2048, 1, 1, 256, 1, 1, 0, None, arguments, None)

        return launch

    def gigabytes_per_second(self, size: int, work: Callable[[], None], repeats: int = 16) -> float:
        # The first round brings the clocks up.
        for _ in range(2):
            started = time.perf_counter()
            for _ in range(repeats):
                work()
            self.call("cuCtxSynchronize")
        return round(size * repeats / (time.perf_counter() - started) / 1e9, 1)


def read_nvml() -> dict[str, Any]:
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    device = c_void_p()
    answers: dict[str, Any] = {"Init": nvml.nvmlInit_v2()}
    answers["GetHandleByIndex"] = nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(device))
    for name, inputs, types in NVML_CALLS:
        outputs = [kind() for kind in types]
        function = getattr(nvml, f"nvmlDevice{name}", None)
        status = function(device, *inputs, *map(byref, outputs)) if function else None
        values = [list(output) if isinstance(output, ctypes.Array) else output.value for output in outputs]
        answers[" ".join([name, *map(str, inputs)])] = {"status": status, "values": values}
    return answers


def record() -> dict[str, Any]:
    # Before there is a context, as the host stage reads them.
    nvml = read_nvml()
    cuda = Cuda()
    attributes = {}
    for number in range(1, 141):
        value = c_int()
        status = cuda.library.cuDeviceGetAttribute(byref(value), number, 0)
        attributes[number] = [status, value.value]
    errors = {code: text for code in range(1000) if (text := cuda.error_text(code))}
    return {"nvml": nvml, "free_and_total": cuda.memory(), "attributes": attributes, "errors": errors}


def hold() -> None:
    """Holds half of the memory and computes, until it is killed or a call fails."""
    cuda = Cuda()
    size = cuda.memory()[0] // 2
    launch = cuda.kernel(b"answer", cuda.allocate(size), min(size, GIB))
    print("holding", flush=True)
    while True:
        launch()
        cuda.call("cuCtxSynchronize")


def bandwidth() -> dict[str, Any]:
    cuda = Cuda()
    size = min(GIB, cuda.memory()[0] // 16 * 4)
    source, target = cuda.allocate(size), cuda.allocate(size)
    part = c_size_t(size // 4)
    pinned = cuda.allocate(part.value, "cuMemAllocHost_v2")
    speed = cuda.gigabytes_per_second
    figures: dict[str, Any] = {
        "fill_kernel_gb_s": speed(size, cuda.kernel(b"fill", source, size)),
        "verify_kernel_gb_s": speed(size, cuda.kernel(b"verify", source, size)),
        "copy_gb_s": speed(2 * size, lambda: cuda.call("cuMemcpyDtoD_v2", target, source, c_size_t(size))),
        "pcie_to_gpu_gb_s": speed(part.value, lambda: cuda.call("cuMemcpyHtoD_v2", target, pinned, part)),
        "pcie_from_gpu_gb_s": speed(part.value, lambda: cuda.call("cuMemcpyDtoH_v2", pinned, source, part)),
    }
    launch = cuda.kernel(b"answer", source, size)
    started = time.monotonic()
    while time.monotonic() - started < 3:
        cuda.call("cuCtxSynchronize")
        for _ in range(32):
            launch()
    # The last launches are still running.
    return {**figures, "nvml_under_load": read_nvml()}


if __name__ == "__main__":
    if sys.argv[1] == "load":
        Cuda().load(Path(sys.argv[2]))
    elif sys.argv[1] == "hold":
        hold()
    else:
        print("\n" + json.dumps({"record": record, "bandwidth": bandwidth}[sys.argv[1]]()))
