"""Tests the host through the job's own torch: `products` or `all-reduce`, and then `gpu` or `cpu`.

Each GPU gets a process of its own. `cpu` uses two processes and small matrices, so that this script can be tested.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback

WRONG = 4
HUNG = 5
ONE_GPU = 6
# Counted from when torch has started, which can itself be slow.
LIMIT_SECONDS = 90


def products_match(device: str) -> bool:
    import torch

    size, seconds = (256, 0.2) if device == "cpu" else (4096, 10)
    # Older GPUs have no bfloat16.
    is_old = device != "cpu" and torch.cuda.get_device_capability(device)[0] < 8
    a, b = torch.randn(2, size, size, device=device).to(torch.float16 if is_old else torch.bfloat16)
    first = a @ b
    signal.alarm(LIMIT_SECONDS)
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        if not torch.equal(a @ b, first):
            return False
    return True


def sum_is_right(device: str, rank: int, ranks: int, folder: str) -> bool:
    import torch
    import torch.distributed as dist

    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    pattern = (torch.arange(1 << 22, device=device) % 1021).float()
    values = pattern * (rank + 1)
    signal.alarm(LIMIT_SECONDS)
    dist.all_reduce(values)
    return bool(torch.equal(values, pattern * (ranks * (ranks + 1) // 2)))


def work(test: str, on_gpu: bool, rank: int, ranks: int, folder: str) -> int:
    """Returns the exit code of one process."""
    try:
        import torch

        device = f"cuda:{rank}" if on_gpu else "cpu"
        if on_gpu:
            torch.cuda.set_device(device)
        is_right = products_match(device) if test == "products" else sum_is_right(device, rank, ranks, folder)
    except Exception:  # noqa: BLE001 (the agent shows the last line)
        traceback.print_exc()
        return 1
    return 0 if is_right else WRONG


def main(test: str, on_gpu: bool) -> int:
    # A process that has started CUDA cannot fork.
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    ranks = int(subprocess.check_output(count).split()[-1]) if on_gpu else 2
    if ranks < (1 if test == "products" else 2):
        return ONE_GPU
    with tempfile.TemporaryDirectory() as folder:
        running = set()
        for rank in range(ranks):
            pid = os.fork()
            if pid == 0:
                # So that it cannot outlive the agent's own time limit for long.
                signal.alarm(200)
                os._exit(work(test, on_gpu, rank, ranks, folder))
            running.add(pid)
        while running:
            pid, status = os.wait()
            running.discard(pid)
            if status:
                for other in running:
                    os.kill(other, signal.SIGKILL)
                if os.WIFSIGNALED(status):
                    return HUNG if os.WTERMSIG(status) == signal.SIGALRM else 1
                return os.WEXITSTATUS(status)
    return 0


sys.exit(main(sys.argv[1], sys.argv[2] == "gpu"))
