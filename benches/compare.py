"""Measures gpudeploy beside its peers, as ratios in one run. `benches/run` sets it up.

Usage: compare.py GPUDEPLOY PEERS_BIN [start] [inspection] [transfer] [memory] [monitor] [cluster] [vast]
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Self

GPUDEPLOY, PEERS = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()
REPOSITORY = Path(__file__).resolve().parent.parent
FIXTURE = REPOSITORY / "tests/fixtures/cuda12.9-sm80-sass-and-ptx"
KEY = "benchmark-key"
Command = list[str | Path]


def measure(command: Command, env: dict[str, str], cwd: Path) -> tuple[float, float]:
    """Wall seconds and peak MiB."""
    with tempfile.NamedTemporaryFile("r") as peak:
        started = time.perf_counter()
        done = subprocess.run(["/usr/bin/time", "-f%M", "-o", peak.name, *command], env=env, cwd=cwd, capture_output=True)
        seconds = time.perf_counter() - started
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stderr.decode()}")
        return seconds, int(peak.read()) / 1024


def median_of(times: int, trial: Callable[[], tuple[float, ...]]) -> tuple[float, ...]:
    return tuple(statistics.median(column) for column in zip(*[trial() for _ in range(times)]))


class Cloud:
    """A simulator, and the environment that leads to it."""

    def __init__(self, name: str, scratch: Path, env: dict[str, str], faults: list[dict[str, object]] | None = None) -> None:
        self.name, self.pods = name, scratch / f"{name}-pods"
        command: Command = [GPUDEPLOY, "internal", "simulator", name]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout
        print(json.dumps({"key": KEY, "scratch": str(self.pods), "faults": faults or []}), file=self.process.stdin, flush=True)
        endpoint = json.loads(self.process.stdout.readline())["endpoint"]
        prefix = f"GPUDEPLOY_{name.upper()}"
        self.env = env | {f"{name.upper()}_API_KEY": KEY, f"{prefix}_URL": endpoint["api"], f"{prefix}_PROXY": endpoint["proxy"]}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()

    def last_pod(self) -> dict[str, float]:
        headers = {"Authorization": f"Bearer {KEY}"}
        request = urllib.request.Request(self.env["GPUDEPLOY_RUNPOD_URL"] + "/control", b'"state"', headers)
        return json.load(urllib.request.urlopen(request))["pods"][-1]

    def agent_peak(self) -> float:
        for process in Path("/proc").glob("[0-9]*"):
            try:
                words = (process / "cmdline").read_bytes().split(b"\0")
                if words[0].startswith(bytes(self.pods)) and b"agent" in words:
                    return int((process / "status").read_text().split("VmHWM:")[1].split()[0]) / 1024
            except (OSError, IndexError):
                pass
        return 0


def python_project(folder: Path, count: int) -> int:
    """Writes a script and modules that import each other, with the text of Python's own library. Returns their size."""
    library = [path for path in sorted(Path(os.__file__).parent.glob("*.py")) if 4_000 < path.stat().st_size < 20_000]
    (folder / "model").mkdir(parents=True)
    (folder / "model/__init__.py").touch()
    (folder / "train.py").write_text("import torch\nimport model.m1\n")
    for number in range(1, count - 1):
        imports = "".join(f"from . import m{child}\n" for child in range(4 * number - 2, min(4 * number + 2, count - 1)))
        (folder / f"model/m{number}.py").write_text(library[number % len(library)].read_text() + imports)
    return sum(path.stat().st_size for path in folder.rglob("*.py"))


def start(scratch: Path, env: dict[str, str], runpod: Cloud) -> None:
    def warm(command: Command, times: int) -> tuple[float, ...]:
        measure(command, env, scratch)
        return median_of(times, lambda: measure(command, env, scratch))

    def paid() -> tuple[float]:
        measure([GPUDEPLOY, "--gpu-type", "L40S", "--command", "true"], runpod.env, scratch)
        pod = runpod.last_pod()
        return ((pod["ended_at"] - pod["started_at"]) / 1000,)

    plan = warm([GPUDEPLOY, "plan", "--binary", FIXTURE], 21)
    hunt, sky = warm([PEERS / "python", "-m", "gpuhunt", "--help"], 5), warm([PEERS / "sky", "--help"], 5)
    print(f"offline plan       {plan[0]:.4f} s  {plan[1]:.0f} MiB")
    for name, peer in ("gpuhunt --help", hunt), ("sky --help", sky):
        print(f"{name:18} {peer[0]:.4f} s  {peer[1]:.0f} MiB  plan is {peer[0] / plan[0]:.0f} times as fast")
    size = python_project(scratch / "project", 1000)
    command = [GPUDEPLOY, "plan", "--force", "--upload", ".", "--command", "python3 train.py"]
    seconds, peak = median_of(21, lambda: measure(command, env, scratch / "project"))
    print(f"1,000 Python files {seconds:.4f} s  {peak:.0f} MiB  {size / 1e6:.0f} MB, {seconds / sky[0]:.3f} of sky --help")
    (seconds,) = median_of(5, paid)
    print(f"paid, empty job    {seconds:.4f} s  {seconds / sky[0]:.2f} of sky --help")


def live_plan(scratch: Path, env: dict[str, str]) -> None:
    def seconds(on: str) -> tuple[float]:
        # New simulators each time, since Vast allows few searches a minute.
        slow: list[dict[str, object]] = [{"on": "", "effect": {"slow": 500}, "times": 1000}]
        with Cloud("runpod", scratch, env, slow) as runpod, Cloud("vast", scratch, runpod.env, slow) as vast:
            return measure([GPUDEPLOY, "plan", "--on", on, "--binary", FIXTURE], vast.env, scratch)[:1]

    runpod, vast, both = median_of(7, lambda: seconds("runpod") + seconds("vast") + seconds("runpod,vast"))
    print(f"live plan          both {both:.2f} s, Runpod {runpod:.2f} s, Vast {vast:.2f} s: {both / max(runpod, vast):.2f} of the slower", flush=True)


def transfer(scratch: Path, env: dict[str, str], cloud: Cloud, sections: list[str]) -> None:
    scratch = Path(tempfile.mkdtemp(dir=scratch))
    for name in "host", "user":
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", scratch / name], check=True)
    options = ["ListenAddress=127.0.0.1:2222", f"AuthorizedKeysFile={scratch}/user.pub", "StrictModes=no", "UsePAM=no", "PidFile=none"]
    options.append("Subsystem=sftp internal-sftp")
    sshd = subprocess.Popen(["/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", scratch / "host", *(f"-o{option}" for option in options)])
    ssh = ["-F/dev/null", f"-i{scratch}/user", "-oPort=2222", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]
    source, far, back = scratch / "data", scratch / "far", scratch / "back"

    def fresh() -> None:
        # Set aside and not deleted: a file system is slow to reuse inodes that it has just freed.
        for folder in far, back:
            if folder.exists():
                shutil.rmtree(folder) if source.is_file() else folder.rename(tempfile.mkdtemp(dir=scratch))
            folder.mkdir()
        os.sync()

    def ours() -> tuple[float, float, float]:
        """The whole run, with its boot and stages, since a user waits for all of it."""
        fresh()
        peaks, is_done = [0.0], threading.Event()

        def watch_agent() -> None:
            while not is_done.wait(0.2):
                peaks.append(cloud.agent_peak())

        threading.Thread(target=watch_agent).start()
        try:
            job: Command = ["--on", cloud.name, "--gpu-type", "L40S", "--command", "true", "--upload", "data", "--output", "data", "--into", back]
            return *measure([GPUDEPLOY, *job], cloud.env, scratch), max(peaks)
        finally:
            is_done.set()

    def theirs(tool: Command) -> tuple[float]:
        """gpudeploy syncs its outputs before it ends the pod, so the peer's copy is synced too."""
        fresh()
        legs = [[*tool, source, f"127.0.0.1:{far}/"], [*tool, f"127.0.0.1:{far}/data", f"{back}/"]]
        legs.append(["sync", back / "data"] if source.is_file() else ["sync", "-f", back])
        return (sum(measure(leg, env, scratch)[0] for leg in legs),)

    def compare(what: str, tool: Command | None) -> None:
        def trial() -> tuple[float, ...]:
            peer = theirs(tool) if tool else (0.0,)
            result = ours()
            subprocess.run(["diff", "-r", source, back / "data"], check=True)
            return *result, *peer

        seconds, client, agent, peer = median_of(3 if tool else 1, trial)
        against = f"  {tool[0]} {peer:.1f} s: {peer / seconds:.2f} times as fast" if tool else ""
        print(f"{what:18} {seconds:.1f} s  client {client:.0f} MiB, agent {agent:.0f} MiB{against}", flush=True)

    def fill(size: int) -> None:
        block = os.urandom(10_000_000)
        with source.open("wb") as file:
            for _ in range(size // len(block)):
                file.write(block)

    try:
        time.sleep(1)
        if "transfer" in sections or "vast" in sections:
            fill(2 * 10**9)
            compare(f"2 GB on {cloud.name}", ["scp", *ssh])
            source.unlink()
        if "transfer" in sections:
            for index in range(50_000):
                (source / str(index // 500)).mkdir(parents=True, exist_ok=True)
                (source / str(index // 500) / str(index)).write_bytes(os.urandom(1000 + index % 3000))
            compare("50,000 files", ["rsync", "-a", "-e", " ".join(["ssh", *ssh])])
            shutil.rmtree(source)
        if "memory" in sections:
            fill(20 * 10**9)
            compare("20 GB up and down", None)
    finally:
        sshd.terminate()
        sshd.wait()
        shutil.rmtree(scratch)


def inspection(scratch: Path, env: dict[str, str]) -> None:
    wheel = next((PEERS.parent / "wheels").glob("torch-*.whl"))
    subprocess.run(["unzip", "-qj", wheel, "torch/lib/libtorch_cuda.so"], cwd=scratch, check=True)

    def compare(what: str, ours: Command, theirs: Command) -> None:
        def trial() -> tuple[float, ...]:
            shutil.rmtree(scratch / "home/cache/wheels", ignore_errors=True)
            return *measure([GPUDEPLOY, *ours], env, scratch), *measure(theirs, env, scratch)

        seconds, peak, peer_seconds, peer_peak = median_of(3, trial)
        peer = f"{Path(theirs[0]).name} {peer_seconds:.2f} s {peer_peak:.0f} MiB"
        print(f"{what:18} {seconds:.3f} s  {peak:.0f} MiB  {peer}: {peer_seconds / seconds:.1f} times as fast", flush=True)

    cuobjdump = next(PEERS.parent.glob("lib/*/site-packages/nvidia/cu13/bin/cuobjdump"))
    compare("libtorch_cuda.so", ["inspect", "libtorch_cuda.so"], [cuobjdump, "--list-elf", "libtorch_cuda.so"])
    compare("torch wheel", ["inspect", wheel], ["unzip", "-tq", wheel])

    rows = tomllib.loads((REPOSITORY / "catalog/failures.toml").read_text())["log"]
    patterns = "\n".join(pattern for row in rows for pattern in row["patterns"])
    for ours, theirs in ("(?:", "("), (r"[\d.]", "[0-9.]"), (r"[\d,]", "[0-9,]"), (r"\d", "[0-9]"), (r"\r", "\r"):
        patterns = patterns.replace(ours, theirs)
    (scratch / "patterns").write_text(patterns)
    lines = (f"[rank{n % 8}]: 12:{n % 60:02} INFO step {n} loss={9 / n:.4f} lr=3e-05 CUDA memory {n % 977} MiB\n" for n in range(1, 150_000))
    block = "".join(lines).encode()
    with (scratch / "log").open("wb") as log:
        for _ in range(10**9 // len(block) + 1):
            log.write(block)
    compare("1 GB log", ["diagnose", "log"], ["grep", "-E", "-f", "patterns", "log", "patterns"])


def monitor(scratch: Path, env: dict[str, str]) -> None:
    headers = next(PEERS.parent.glob("nvml/targets/*/include"))
    sources = [REPOSITORY / "tests/stand_in/nvml.cpp", REPOSITORY / "benches/nvml_for_gpustat.c"]
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "-I", headers, *sources, "-o", scratch / "libnvidia-ml.so.1"], check=True)

    def share_of_a_core(command: Command) -> float:
        live = subprocess.Popen(command, env=env | {"LD_LIBRARY_PATH": str(scratch), "STAND_IN_GPUS": "8"}, stdout=subprocess.DEVNULL)

        def cpu_seconds() -> float:
            """Of the command and any sampler that it starts."""
            family = [live.pid, *(pid for task in Path(f"/proc/{live.pid}/task").iterdir() for pid in (task / "children").read_text().split())]
            return sum(int((task / "schedstat").read_text().split()[0]) for pid in family for task in Path(f"/proc/{pid}/task").iterdir()) / 1e9

        time.sleep(2)
        before = cpu_seconds()
        time.sleep(30)
        if live.poll() is not None:
            sys.exit(f"{command} exited")
        share = (cpu_seconds() - before) / 30
        live.terminate()
        return share

    ours, peer = share_of_a_core([GPUDEPLOY, "monitor", "--csv"]), share_of_a_core([PEERS / "gpustat", "-i", "1"])
    print(f"sampling 8 GPUs    {ours:.3%} of a core  gpustat {peer:.3%}: {peer / ours:.1f} times as much")

    for name, hours in ("an hour", 1), ("a week", 168):
        with (scratch / "smi.csv").open("w") as log:
            print("index, utilization.gpu [%], memory.used [MiB], memory.total [MiB], temperature.gpu, power.draw [W]", file=log)
            hour = "".join(f"{gpu}, {(n + gpu) % 101} %, {n} MiB, 46068 MiB, {50 + n % 40}, {n % 350} W\n" for n in range(3600) for gpu in range(8))
            log.writelines([hour] * hours)
        print(f"{name + ' of 8 GPUs':18} {measure([GPUDEPLOY, 'monitor', '--from', 'smi.csv'], env, scratch)[1]:.1f} MiB", flush=True)


def cluster(scratch: Path, env: dict[str, str]) -> None:
    (scratch / "sinfo").write_text("#!/bin/sh\nexec cat listing")
    (scratch / "sinfo").chmod(0o755)
    command, kinds = [GPUDEPLOY, "gpus", "--on", "slurm", "--binary", FIXTURE, "--json"], ["a100", "h100", "l40s", "v100"]
    for nodes in 1_000, 10_000, 100_000:
        rows = (f"n{n} {part} mixed gpu:{kinds[n % 4]}:8(S:0-1) gpu:{kinds[n % 4]}:{n % 9}(IDX:0-3) up\n" for part in ("short", "long*") for n in range(nodes))
        (scratch / "listing").write_text("".join(rows))
        seconds, _ = median_of(5, lambda: measure(command, env | {"PATH": f"{scratch}:{env['PATH']}"}, scratch))
        print(f"{f'{nodes:,} nodes':18} {seconds:.3f} s  {seconds / nodes * 1e6:.1f} microseconds each", flush=True)


def is_wanted(name: str) -> bool:
    return name in (sys.argv[3:] or [name])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        env = {"PATH": os.environ["PATH"], "HOME": folder, "GPUDEPLOY_HOME": f"{folder}/home", "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
        with Cloud("runpod", scratch, env) as runpod:
            if is_wanted("start"):
                start(scratch, env, runpod)
            if is_wanted("inspection"):
                inspection(scratch, env)
            if is_wanted("monitor"):
                monitor(scratch, env)
            if is_wanted("cluster"):
                cluster(scratch, env)
            if sections := [name for name in ("transfer", "memory") if is_wanted(name)]:
                transfer(scratch, env, runpod, sections)
        if is_wanted("vast"):
            live_plan(scratch, env)
            with Cloud("vast", scratch, env) as vast:
                transfer(scratch, env, vast, ["vast"])


if __name__ == "__main__":
    main()
