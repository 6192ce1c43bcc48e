"""Takes this machine through the host and smoke stages, and holds their figures against others."""

from typing import Any

from .evidence import DRIVER, Evidence, Finished
from .stages import FRAMEWORKS

PASSED = {"host": "passed", "smoke": "passed", "program": "skipped"}
# Warnings about the machine around the GPU, which may well be true.
ABOUT_MACHINE = ("a job gets only", "the disk", "/dev/shm")
FIGURES = ["memory_gb_s", "read_gb_s", "copy_gb_s", "billion_answers_per_s", "clock_mhz"]


def statuses(finished: Finished) -> dict[str, str]:
    return {stage["name"]: stage["status"] for stage in finished.json()["stages"]}


def gpu_warnings(finished: Finished) -> list[str]:
    warnings = (text for stage in finished.json()["stages"] for text in stage["warnings"])
    return [text for text in warnings if not text.startswith(ABOUT_MACHINE)]


def measured(finished: Finished) -> list[dict[str, Any]]:
    return list(finished.json()["stages"][1].get("measurements", {}).get("gpus", []))


def quick(evidence: Evidence) -> None:
    total_mib = sum(gpu["memory_mib"] for gpu in evidence.host["gpus"] if not gpu["has_unified_memory"])
    runs = evidence.recording["gate"] = []
    for number in range(1, 6):
        finished = evidence.gpudeploy("doctor")
        runs.append(measured(finished))
        evidence.claim(f"doctor {number} passes", PASSED, statuses(finished))
        evidence.claim(f"doctor {number} is quick", "10 s at most", f"{finished.seconds:.1f} s", finished.seconds <= 10)
        evidence.claim(f"doctor {number} has no warning about a GPU", [], gpu_warnings(finished))
        tested = sum(gpu["memory_tested_mib"] for gpu in runs[-1])
        evidence.claim(
            f"doctor {number} tests the memory", f"80% of {total_mib} MiB", tested, tested >= 0.8 * total_mib
        )
    evidence.measure("the machine", finished.json()["stages"][1]["warnings"])
    if all(runs):
        check_figures(evidence, [run[0] for run in runs])
    check_variables(evidence)
    check_beside_neighbour(evidence)


def check_figures(evidence: Evidence, runs: list[dict[str, Any]]) -> None:
    """`runs` has the figures of the first GPU in each run."""
    evidence.claim("every multiprocessor is tested", runs[0]["multiprocessors"], runs[0]["multiprocessors_tested"])
    has_tensor_cores = float(evidence.host["gpus"][0]["capability"]) >= 7.5
    for name in FIGURES + ["tensor_tflops"] * has_tensor_cores:
        values = [run[name] for run in runs]
        # A host is reported as slow at 75% of earlier runs.
        evidence.claim(f"{name} is steady", "within 15%", values, all(values) and min(values) >= 0.85 * max(values))
    without_nvml = evidence.scratch / "no-nvml"
    without_nvml.mkdir()
    (without_nvml / "libnvidia-ml.so.1").write_text("not a library")
    path = f"{without_nvml}:{evidence.with_runtime['LD_LIBRARY_PATH']}"
    blind = measured(evidence.gpudeploy("doctor", env={"LD_LIBRARY_PATH": path}))[0]
    holds = blind["power_w"] is None and abs(blind["clock_mhz"] / runs[0]["clock_mhz"] - 1) <= 0.1
    evidence.claim("without NVML, the kernel counts the same clock", runs[0]["clock_mhz"], blind["clock_mhz"], holds)


def check_variables(evidence: Evidence) -> None:
    finished = evidence.gpudeploy("doctor", env={"CUDA_DISABLE_PTX_JIT": "1", "CUDA_CACHE_DISABLE": "1"})
    evidence.claim("doctor passes though PTX is switched off for the job", PASSED, statuses(finished))
    seen = evidence.gpudeploy("tune", env={"CUDA_VISIBLE_DEVICES": "-1"}).json()["gpu_info"]["count"]
    evidence.claim("tune follows CUDA_VISIBLE_DEVICES", 0, seen)


def check_beside_neighbour(evidence: Evidence) -> None:
    with evidence.start([*DRIVER, "hold"]) as neighbour:
        is_holding = "holding\n" in (neighbour.stdout or [])
        finished = evidence.gpudeploy("doctor")
        evidence.recording["doctor_beside_a_neighbour"] = finished.json()["stages"]
        evidence.claim("doctor passes beside a busy process", PASSED, statuses(finished))
        evidence.claim("that process survives", True, is_holding and neighbour.poll() is None)
    if evidence.recording["simulated"]:
        return evidence.skip("little of its GPU is taken", "a stand-in's processes share no memory")
    tested = measured(finished)[0]["memory_tested_mib"]
    evidence.claim("little of its GPU is taken", "1024 MiB at most", tested, tested <= 1024)


def deep(evidence: Evidence) -> None:
    finished = evidence.gpudeploy("doctor", "--health", "deep", "--packages", limit=300)
    stages = evidence.recording["deep_gate"] = finished.json()["stages"]
    evidence.claim("the deep level passes", 0, finished.code)
    evidence.claim("it has no warning about a GPU", [], gpu_warnings(finished))
    evidence.measure("its seconds", round(finished.seconds))
    if "torch" not in FRAMEWORKS:
        return evidence.skip("a repeated product in torch matches itself", "no torch")
    detail = stages[2]["detail"]
    evidence.claim(
        "a repeated product in torch matches itself", "right", detail, "product in torch was right" in detail
    )
