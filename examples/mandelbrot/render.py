"""Usage: render.py SIZE OUTPUT.png, with SIZE up to 1024. Needs only Python and NVIDIA's driver."""

import ctypes
import os
import struct
import sys
import zlib
from pathlib import Path


def on_gpu(size: int) -> bytes:
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(cuda, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {status}")

    context, module, kernel, memory = (ctypes.c_void_p() for _ in range(4))
    shades, length = ctypes.create_string_buffer(size * size), ctypes.c_size_t(size * size)
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", ctypes.byref(module), Path(__file__).with_name("kernel.ptx").read_bytes())
    call("cuModuleGetFunction", ctypes.byref(kernel), module, b"mandelbrot")
    call("cuMemAlloc_v2", ctypes.byref(memory), length)
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
    call("cuLaunchKernel", kernel, size, 1, 1, size, 1, 1, 0, None, arguments, None)
    call("cuMemcpyDtoH_v2", shades, memory, length)
    return shades.raw


def on_cpu(size: int) -> bytes:
    def shade(point: complex) -> int:
        z, steps = 0j, 0
        while steps < 64 and abs(z) < 2:
            z, steps = z * z + point, steps + 1
        return steps * 4 % 256

    return bytes(shade(complex(3 * x / size - 2.1, 3 * y / size - 1.5)) for y in range(size) for x in range(size))


def png(size: int, shades: bytes) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + shades[start : start + size] for start in range(0, size * size, size))
    header = struct.pack(">IIBBBBB", size, size, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


def main() -> None:
    size = int(sys.argv[1])
    # A simulated GPU runs no kernels, so a rehearsal does the same calculation on the CPU.
    is_simulated = "GPUDEPLOY_SIMULATED_GPU" in os.environ
    Path(sys.argv[2]).write_bytes(png(size, on_cpu(size) if is_simulated else on_gpu(size)))
    print(f"drew {size} x {size} pixels on the {'CPU, since the GPU is simulated' if is_simulated else 'GPU'}")


if __name__ == "__main__":
    main()
