"""Provokes real errors, each in its own process, and gives their logs to `diagnose`."""

import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .evidence import DRIVER, Command, Evidence, Variables
from .resolver import EXTRA_PTX, FIXTURES

# A log shows only the runtime's status. `check` may know a deeper cause: a driver that is too old for
# `nvcc --concat` reports 209.
CAUSE_OF_STATUS = {
    35: "driver-too-old",
    36: "driver-too-old",
    98: "no-kernel-image",
    200: "driver-too-old",
    209: "no-kernel-image",
    218: "ptx-target-mismatch",
    222: "ptx-too-new",
}
# Each makes an array of SIZE floats on the GPU, and prints its sum.
SUMS = {
    "torch": "import torch; print(torch.ones(SIZE, device='cuda').sum().item())",
    "jax": "import jax; print(jax.numpy.ones((SIZE // 1024, 1024), device=jax.devices('cuda')[0]).sum())",
    "cupy": "import cupy; print(cupy.ones(SIZE, dtype='float32').sum())",
}
DEVICE_ASSERT = """
import torch
print(torch.nn.Embedding(4, 4).cuda()(torch.tensor([9], device='cuda')))
"""
ILLEGAL_ADDRESS = """
import cupy
cupy.RawKernel('extern "C" __global__ void k(long p) { *(int *)p = 1; }', 'k')((1,), (1,), (16,))
cupy.cuda.Device().synchronize()
"""
TOO_MUCH_SHARED_MEMORY = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, steps):
    places = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for step in range(steps):
        total += tl.dot(tl.load(x + step * 32768 + places), tl.load(x + step * 32768 + 16384 + places))
    tl.store(x + places, total.to(tl.float16))

kernel[(1,)](torch.zeros(1 << 20, dtype=torch.float16, device='cuda'), 16, num_stages=8)
"""
TWO_RANKS_ON_ONE_GPU = """
import torch, torch.distributed as dist

def rank(number):
    dist.init_process_group('nccl', init_method='file://' + __file__ + '.store', rank=number, world_size=2)
    dist.all_reduce(torch.ones(1, device='cuda:0'))

if __name__ == '__main__':
    torch.multiprocessing.spawn(rank, nprocs=2)
"""


@dataclass
class Case:
    name: str
    cause: str
    command: Command
    env: Variables = None


def python_cases(evidence: Evidence) -> list[Case]:
    # Floats that take twice the GPU's memory.
    too_many = str(evidence.host["gpus"][0]["memory_mib"] << 19)
    rows: list[tuple[str, str, str, str, dict[str, str]]] = [
        ("torch", "device assert", "user-error", DEVICE_ASSERT, {}),
        ("cupy", "illegal address", "user-error", ILLEGAL_ADDRESS, {}),
        ("triton", "too much shared memory", "user-error", TOO_MUCH_SHARED_MEMORY, {}),
        ("torch", "two NCCL ranks on one GPU", "nccl-failure", TWO_RANKS_ON_ONE_GPU, {"NCCL_SOCKET_IFNAME": "lo"}),
    ]
    for package, source in SUMS.items():
        small = source.replace("SIZE", "1024")
        rows.append((package, "clean run", "none", small, {}))
        rows.append((package, "out of memory", "gpu-out-of-memory", source.replace("SIZE", too_many), {}))
        rows.append((package, "no visible GPU", "no-gpu-visible", small, {"CUDA_VISIBLE_DEVICES": "-1"}))
    cases = []
    for number, (package, what, cause, source, env) in enumerate(rows):
        name = f"{package}: {what}"
        if not importlib.util.find_spec(package):
            evidence.skip(name, f"no {package}")
            continue
        script = evidence.scratch / f"case{number}.py"
        script.write_text(source)
        cases.append(Case(name, cause, [sys.executable, script], {**env, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}))
    return cases


def native_cases(evidence: Evidence) -> list[Case]:
    invalid = evidence.scratch / "invalid.ptx"
    invalid.write_text((FIXTURES / "cuda12.9-compute80.ptx").read_text().replace("mul.f32", "nonsense.f32"))
    cases = [
        # The driver has one wording for all PTX that it cannot compile, and this cause's fix covers both.
        Case("invalid PTX", "ptx-target-mismatch", [*DRIVER, "load", invalid]),
        Case("PTX that is too new", "ptx-too-new", [*DRIVER, "load", EXTRA_PTX / "too-new.ptx"]),
    ]
    needs_runtime = FIXTURES / "cuda12.9-sm80-sass-and-ptx"
    if "not found" in evidence.run(["ldd", needs_runtime]).stdout:
        cases.append(Case("no CUDA runtime", "missing-library", [needs_runtime]))
    else:
        evidence.skip("no CUDA runtime", "this machine has libcudart.so.12 on its path")
    for name, seen in evidence.recording.get("files", {}).items():
        if seen["status"] and seen["cause"]:
            path = FIXTURES / name.rsplit("/", 1)[1]
            cause = CAUSE_OF_STATUS.get(seen["status"], seen["cause"])
            cases.append(Case(path.name, cause, [path], evidence.with_runtime))
    return cases


def diagnose_real_errors(evidence: Evidence) -> None:
    cases = python_cases(evidence) + native_cases(evidence)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: evidence.run(case.command, case.env), cases))
    for case, finished in zip(cases, results):
        log = finished.stdout + finished.stderr
        evidence.logs.append({"name": case.name, "cause": case.cause, "exit_code": finished.code, "log": log})
        found = evidence.gpudeploy("diagnose", "-", stdin=log).json()
        got = f"{found['cause']}: {found['line'] or log[-200:]}"
        evidence.claim(f"diagnose knows {case.name}", case.cause, got, found["cause"] == case.cause)
