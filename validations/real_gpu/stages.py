"""Records what the driver says, and takes this machine through the stages and two jobs."""

import importlib.util
import json
import runpy
import shutil
import sys
import zlib
from typing import Any

from .evidence import DRIVER, ROOT, Evidence

FRAMEWORKS = [name for name in ("torch", "jax", "cupy") if importlib.util.find_spec(name)]


def ask_driver(evidence: Evidence, what: str) -> Any:
    finished = evidence.run([*DRIVER, what])
    if finished.code:
        raise RuntimeError(finished.stderr)
    return json.loads(next(line for line in finished.stdout.splitlines() if line.startswith("{")))


def find_gpu(evidence: Evidence) -> str | None:
    """Returns the problem, if CUDA does not start."""
    host = evidence.recording["host"] = evidence.probe("Host")
    if "Err" in host:
        return json.dumps(host["Err"])
    evidence.recording["driver"] = ask_driver(evidence, "record")
    # A stand-in driver has its own wording.
    evidence.recording["simulated"] = evidence.recording["driver"]["errors"].get("0") != "no error"
    return None


def record(evidence: Evidence) -> None:
    for name in ("Smoke", "Hardware"):
        reply = evidence.recording[name.lower()] = evidence.probe(name)
        evidence.claim(f"the {name} probe answers", "Ok", reply.get("Err", "Ok"))
    gpu = evidence.host["gpus"][0]
    cards = evidence.recording["hardware"]["Ok"]
    evidence.measure("what `tune` sees", json.dumps(cards))
    evidence.measure("what the host stage sees", json.dumps(gpu))
    if shutil.which("nvidia-smi"):
        evidence.recording["nvidia_smi"] = evidence.run(["nvidia-smi", "-q", "-x"]).stdout
    else:
        evidence.skip("nvidia-smi's report is recorded", "no nvidia-smi")


def jobs(evidence: Evidence) -> None:
    example = ROOT / "examples/mandelbrot"
    finished = evidence.gpudeploy("run", example, "--on", "local", "--into", "mandelbrot")
    evidence.recording["mandelbrot"] = finished.json()["stages"]
    evidence.claim(
        "examples/mandelbrot runs",
        "succeeded",
        finished.json()["state"] if not finished.code else finished.stderr[-300:],
    )
    if not finished.code:
        png = (evidence.scratch / "mandelbrot/mandelbrot.png").read_bytes()
        rows = zlib.decompressobj().decompress(png.split(b"IDAT", 1)[1])
        # Each row starts with its filter byte.
        pixels = b"".join(rows[start + 1 : start + 257] for start in range(0, len(rows), 257))
        expected = runpy.run_path(str(example / "render.py"))["on_cpu"](256)
        different = sum(a != b for a, b in zip(pixels, expected)) + abs(len(expected) - len(pixels))
        evidence.claim("its pixels match the CPU's", "0.5% of 65536 differ at most", different, different <= 327)

    if not FRAMEWORKS:
        return evidence.skip("each framework passes the program stage", "no torch, JAX or CuPy")
    finished = evidence.gpudeploy("run", "--on", "local", "--command", "python3 -c 'print(1)'", limit=150)
    stages = evidence.recording["python_job"] = finished.json()["stages"]
    program = next(stage for stage in stages if stage["name"] == "program")
    evidence.claim("a Python job runs", "succeeded", finished.json()["state"])
    evidence.claim("its program stage has no warning", [], program["warnings"])
    for name in FRAMEWORKS:
        holds = program["status"] == "passed" and name in program["detail"]
        evidence.claim(f"{name} passes the program stage", "passed", program["detail"], holds)
    check_ptx_statement(evidence, program["detail"])


def check_ptx_statement(evidence: Evidence, detail: str) -> None:
    """Records the packages' GPU code, and tries each framework with the driver's PTX compiler switched off."""
    script = [sys.executable, "-c", (ROOT / "src/agent/python.py").read_text()]
    files = json.loads(evidence.run([*script, "list", "gpu"]).stdout.splitlines()[-1])["files"]
    evidence.recording["packages"] = evidence.probe({"Packaged": files})
    no_compiler = {"CUDA_DISABLE_PTX_JIT": "1", "CUDA_CACHE_DISABLE": "1"}
    works = {name: evidence.run([*script, name, "gpu"], no_compiler).code == 0 for name in FRAMEWORKS}
    evidence.recording["works_without_ptx_compiler"] = works
    evidence.measure("frameworks that work without the PTX compiler", works)
    if all(works.values()):
        holds = "at the first start" not in detail
        evidence.claim("the program stage foretells no compilation at the start", "none", detail, holds)
