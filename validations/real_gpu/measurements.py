"""Compares `monitor` with nvidia-smi, and measures the figures that the health limits rest on."""

import csv
import json
import os
import shutil
import statistics
import sys
import time

from .evidence import DRIVER, Evidence
from .stages import FRAMEWORKS, ask_driver

IDLE_SECONDS = 10
BUSY_SECONDS = 45
# Our column, nvidia-smi's field, and how far their medians may differ: in units, and as a share.
# nvidia-smi accepts `clocks.sm` too, but its header has only the full name.
COUNTERS = [
    ("utilization_pct", "utilization.gpu", 5, 0.0),
    ("memory_used_mib", "memory.used", 64, 0.0),
    ("temperature_c", "temperature.gpu", 2, 0.0),
    ("power_w", "power.draw", 0, 0.10),
    ("sm_clock_mhz", "clocks.current.sm", 0, 0.05),
]
FIXED = {"name": "name", "uuid": "uuid", "memory_total_mib": "memory.total", "power_limit_w": "enforced.power.limit"}
OTHER_FIELDS = ["clocks.max.sm", "clocks_throttle_reasons.active", "pcie.link.width.current"]
PRODUCTS = """
import torch
matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device='cuda')
print('holding', flush=True)
while True:
    for _ in range(50):
        matrix @ matrix
    torch.cuda.synchronize()
"""


def first_gpu(text: str) -> list[dict[str, str]]:
    """The rows of GPU 0 in a CSV log, with the units dropped from the header."""
    header, *rows = csv.reader(text.splitlines(), skipinitialspace=True)
    names = [name.split()[0] for name in header]
    return [row for row in (dict(zip(names, row)) for row in rows if len(row) == len(names)) if row["index"] == "0"]


def steady_median(rows: list[dict[str, str]], column: str) -> float:
    return statistics.median(float(row[column].split()[0]) for row in rows[len(rows) * 3 // 5 :])


def monitor(evidence: Evidence) -> None:
    if not shutil.which("nvidia-smi"):
        return evidence.skip("monitor agrees with nvidia-smi", "no nvidia-smi")
    fields = ",".join(["timestamp", "index", *FIXED.values(), *(row[1] for row in COUNTERS), *OTHER_FIELDS])
    our_log, their_log = evidence.scratch / "ours.csv", evidence.scratch / "theirs.csv"
    load = [sys.executable, "-c", PRODUCTS] if "torch" in FRAMEWORKS else [*DRIVER, "hold"]
    # A stand-in does not have to warm up.
    pace = 0.1 if evidence.recording["simulated"] else 1
    with (
        our_log.open("w") as ours,
        their_log.open("w") as theirs,
        evidence.start([evidence.binary, "monitor", "--csv"], output=ours) as watcher,
        evidence.start(["nvidia-smi", f"--query-gpu={fields}", "--format=csv", "-lms", "500"], output=theirs) as smi,
    ):
        time.sleep(IDLE_SECONDS * pace)
        with evidence.start(load) as worker:
            evidence.claim("the load starts", True, "holding\n" in (worker.stdout or []))
            time.sleep(BUSY_SECONDS * pace)
            reading = evidence.gpudeploy("monitor").json()["gpus"][0]
            for process in (watcher, smi):
                process.terminate()
                process.wait(10)
    evidence.monitor_csv = their_log.read_text()
    evidence.recording["monitor"] = {"csv": our_log.read_text(), "reading": reading}
    our_rows, their_rows = first_gpu(our_log.read_text()), first_gpu(evidence.monitor_csv)
    for column, field in FIXED.items():
        text = their_rows[-1][field]
        evidence.claim(f"monitor's {column}", text if column == field else float(text.split()[0]), reading[column])
    for column, field, units, share in COUNTERS:
        expected, got = steady_median(their_rows, field), steady_median(our_rows, column)
        evidence.claim(f"monitor's median {column}", expected, got, abs(got - expected) <= units + share * expected)
    replayed = evidence.gpudeploy("monitor", "--from", their_log).json()
    evidence.claim("monitor --from reads the log", reading["name"], replayed["gpus"][0]["name"])
    evidence.measure("its findings", [finding["message"] for finding in replayed["findings"]])
    evidence.measure("throttle reasons, idle and busy", sorted({row["throttle_reasons"] for row in our_rows}))


def disk_megabytes_per_second(evidence: Evidence) -> int:
    data = os.urandom(1 << 20) * 256
    started = time.perf_counter()
    with (evidence.scratch / "disk").open("wb") as file:
        file.write(data)
        os.fsync(file)
    return round(len(data) / (time.perf_counter() - started) / 1e6)


def calibrate(evidence: Evidence) -> None:
    figures = evidence.recording["calibration"] = ask_driver(evidence, "bandwidth")
    figures["disk_mb_s"] = disk_megabytes_per_second(evidence)
    figures["shm_mib"] = shutil.disk_usage("/dev/shm").total >> 20
    figures["cpus"] = len(os.sched_getaffinity(0))
    figures["ram_mib"] = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    for name, value in figures.items():
        if name != "nvml_under_load":
            evidence.measure(name, value)
    for name in ("GetClockInfo 1", "GetPowerUsage", "GetCurrentClocksThrottleReasons", "GetCurrPcieLinkWidth"):
        evidence.measure(f"{name}, under load", json.dumps(figures["nvml_under_load"][name]))
    for gpu in evidence.recording.get("gate", [[]])[0][:1]:
        for name in ("copy_gb_s", "pcie_to_gpu_gb_s", "pcie_from_gpu_gb_s"):
            claim = f"the gate's {name} is within 25% of that"
            if evidence.recording["simulated"] or gpu[name] is None:
                evidence.skip(claim, "this GPU has no such speed")
            else:
                evidence.claim(claim, figures[name], gpu[name], abs(gpu[name] / figures[name] - 1) <= 0.25)
