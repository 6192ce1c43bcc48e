"""Run by the agent, with the job's own Python: `list`, `versions` or a framework's name, and then `gpu` or `cpu`."""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
import sys

FRAMEWORKS = {"torch": "torch", "jax": "jax", "cupy": r"cupy(-cuda\w+)?"}
CPU_ONLY = 3


def list_installed(on_gpu: bool) -> None:
    """Prints the frameworks, and the native files of those and of whatever uv installed."""
    files: list[str] = []
    frameworks: dict[str, str] = {}
    has_cuda_libraries = False
    sees_image = on_gpu or "GPUDEPLOY_SIMULATED_IMAGE" in os.environ
    for package in importlib.metadata.distributions():
        name = (package.metadata["Name"] or "").lower().replace("_", "-")
        has_cuda_libraries |= name.startswith("nvidia-cublas")
        # In a rehearsal, the packages of this machine say nothing of the image's.
        if not sees_image and not str(package.locate_file("")).startswith(os.environ.get("GPUDEPLOY_VENV", "\0")):
            continue
        module = next((module for module, pattern in FRAMEWORKS.items() if re.fullmatch(pattern, name)), None)
        if module in frameworks:
            continue
        if module:
            frameworks[module] = package.version
        is_ours = (package.read_text("INSTALLER") or "").strip() == "uv" and not name.startswith("nvidia-")
        if module or is_ours:
            files += [
                str(package.locate_file(file)) for file in package.files or [] if re.search(r"\.so(\.|$)", file.name)
            ]
    print("\n" + json.dumps({"files": files, "frameworks": frameworks, "has_cuda_libraries": has_cuda_libraries}))


def print_versions() -> None:
    """Of two packages with one name, the first on the path is the one that is imported."""
    versions = {"python": sys.version.split()[0]}
    for package in importlib.metadata.distributions():
        versions.setdefault(re.sub(r"[-_.]+", "-", package.metadata["Name"] or "").lower(), package.version or "")
    versions.pop("", None)
    print("\n" + json.dumps(versions))


def multiply(framework: str, on_gpu: bool) -> None:
    if framework == "torch":
        import torch

        if on_gpu and torch.version.cuda is None:
            sys.exit(CPU_ONLY)
        ones = torch.ones(64, 64, device="cuda" if on_gpu else "cpu")
        # A cuBLAS of another release than torch's fails only in half precision.
        if on_gpu and float((ones.half() @ ones.half()).float().sum()) != 64**3:
            sys.exit("the product of two float16 matrices of ones is wrong")
    elif framework == "jax":
        names = [package.metadata["Name"] or "" for package in importlib.metadata.distributions()]
        if on_gpu and not any(re.match("jax.cuda", name) for name in names):
            sys.exit(CPU_ONLY)
        os.environ.update(JAX_PLATFORMS="cuda" if on_gpu else "cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")
        import jax.numpy

        ones = jax.numpy.ones((64, 64))
    else:
        import cupy

        ones = cupy.ones((64, 64), dtype="float32")
    total = float((ones @ ones).sum())
    if total != 64**3:
        sys.exit(f"the product of two matrices of ones sums to {total}, and not to {64**3}")


if sys.argv[1] == "list":
    list_installed(sys.argv[2] == "gpu")
elif sys.argv[1] == "versions":
    print_versions()
else:
    multiply(sys.argv[1], sys.argv[2] == "gpu")
