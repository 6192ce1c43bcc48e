#!/usr/bin/env python3
"""Usage: real-gpu.py BINARY OUT [STEP...]

Checks gpudeploy's claims against this machine's NVIDIA GPU and driver, and writes a recording to OUT.
Exits 1 if a claim is refuted or there is no GPU. It needs no network, and changes no GPU setting.
Put libcudart.so.12 beside BINARY: most of the fixture programs need it.
"""

import sys
import tempfile
import traceback
from pathlib import Path

from real_gpu import errors, gate, measurements, resolver, stages
from real_gpu.evidence import Evidence

STEPS = {
    "record": stages.record,
    "stages": gate.quick,
    "resolver": resolver.compare_with_driver,
    "jobs": stages.jobs,
    "errors": errors.diagnose_real_errors,
    "monitor": measurements.monitor,
    "calibrate": measurements.calibrate,
    "deep": gate.deep,
}


def main() -> int:
    if len(sys.argv) < 3 or not set(sys.argv[3:]) <= set(STEPS):
        print(f"{__doc__}\nThe steps are: {', '.join(STEPS)}.", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as scratch:
        evidence = Evidence(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), Path(scratch))
        problem = stages.find_gpu(evidence)
        if problem:
            print(f"There is no usable NVIDIA GPU here: {problem}", file=sys.stderr)
            return 1
        for name in sys.argv[3:] or STEPS:
            evidence.step = name
            try:
                STEPS[name](evidence)
            except Exception:  # noqa: BLE001 (one broken step must not stop the next)
                evidence.claim("the step runs to its end", "no error", traceback.format_exc(limit=-1), False)
            evidence.save()
        print(evidence.totals())
        return int(evidence.count("REFUTED") > 0)


if __name__ == "__main__":
    sys.exit(main())
