"""Compares `check`'s verdict on each fixture with what the driver does with it."""

import hashlib
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .evidence import ROOT, Evidence

FIXTURES = ROOT / "tests/fixtures"
EXTRA_PTX = Path(__file__).with_name("ptx")
NO_BINARY_FOR_GPU = 209


def observe(evidence: Evidence, path: Path) -> dict[str, Any]:
    env = {**evidence.with_runtime, "CUDA_MODULE_LOADING": "EAGER"}
    capability, driver = evidence.host["gpus"][0]["capability"], evidence.host["driver"]
    check = evidence.gpudeploy("check", path, "--compute-capability", capability, "--driver", driver).json()
    program = evidence.probe({"Files": [{"path": str(path), "required": True}]}, env)["Ok"]
    program["loads"] = evidence.probe({"Load": program["loads"]}, env)["Ok"]
    data = path.read_bytes()
    codes = {}
    for load in program["loads"]:
        digest = hashlib.sha256(data[load["offset"] :][: load["size"]]).hexdigest()
        codes[digest] = load["result"]["Err"]["cuda"]["code"] if "Err" in load["result"] else 0
    seen = {"verdict": check["verdict"], "cause": check["cause"], "program": program, "codes": codes, "status": None}
    if program["binaries"][0]["format"] == "elf-executable" and not program["missing_libraries"]:
        seen["printed"] = evidence.run([path], evidence.with_runtime).stdout
        seen["status"] = int(re.findall(r"cuda status (\d+)", seen["printed"])[0])
    return seen


def agrees(seen: dict[str, Any]) -> bool:
    codes = list(seen["codes"].values())
    if seen["verdict"] == "runs":
        # The runtime links relocatable code again, which a bare load does not.
        modules = seen["program"]["binaries"][0]["modules"]
        allowed = {0, NO_BINARY_FOR_GPU} if any(module["place"] == "relocatable" for module in modules) else {0}
        return not seen["status"] and set(codes) <= allowed
    if seen["verdict"] == "partly":
        return seen["status"] != 0 and (not codes or any(codes) and not all(codes))
    return bool(seen["status"]) if seen["status"] is not None else all(codes)


def compare_with_driver(evidence: Evidence) -> None:
    fixtures = sorted(FIXTURES.glob("cuda*"))
    paths = fixtures + sorted(EXTRA_PTX.glob("*.ptx"))
    with ThreadPoolExecutor(4) as pool:
        results = dict(zip(paths, pool.map(lambda path: observe(evidence, path), paths)))
    evidence.recording["files"] = {str(path.relative_to(ROOT)): seen for path, seen in results.items()}
    for path, seen in results.items():
        claim = f"check agrees with the driver on {path.name}"
        got = f"modules {list(seen['codes'].values())}, program {seen['status']}"
        if seen["verdict"] == "unknown":
            evidence.skip(claim, f"check says unknown; {got}")
        elif not seen["codes"] and seen["status"] is None:
            evidence.skip(claim, "nothing in it can be loaded or run alone")
        else:
            evidence.claim(claim, f"{seen['verdict']} {seen['cause'] or ''}", got, agrees(seen))
    verdicts = (results[path]["cause" if results[path]["verdict"] == "fails" else "verdict"] for path in fixtures)
    evidence.measure("verdicts on the fixtures", dict(Counter(verdicts)))

    for path, seen in results.items():
        modules = [module for module in seen["program"]["binaries"][0]["modules"] if module["has_kernels"]]
        kinds = {entry["kind"] for module in modules for entry in module["entries"]}
        if seen["status"] == 0 and kinds == {"sass"}:
            printed = evidence.run([path], {**evidence.with_runtime, "CUDA_DISABLE_PTX_JIT": "1"}).stdout
            evidence.claim(f"{path.name} needs no PTX compiler", seen["printed"], printed)
