"""Measures paid time and transfers on the reference home link, and inputs against a real S3 server.

Usage: network.py GPUDEPLOY WEED [link] [store] [inputs] [growth] [dev]. `benches/run` sets it up.
"""

import asyncio
import json
import os
import pty
import random
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

GPUDEPLOY, WEED = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()
ROUND_TRIP, UP, DOWN = 0.150, 10e6 / 8, 100e6 / 8
S3_PORT, SSH_PORT, KEY = 8333, 2222, "benchmark-key"
# A shell line that sets `pid` to the agent, which is an ancestor of the job.
FIND_AGENT = "pid=$PPID; while grep -qx sh /proc/$pid/comm; do pid=$(cut -d' ' -f4 /proc/$pid/stat); done"


class HomeLink:
    """TCP relays that share one delay and one rate limit each way."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.free_at = {UP: 0.0, DOWN: 0.0}
        self.sent = {UP: 0, DOWN: 0}
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    async def carry(
        self, source: asyncio.StreamReader, sink: asyncio.StreamWriter, rate: float, opens_at: float
    ) -> None:
        def deliver(data: bytes) -> None:
            if not sink.is_closing():
                sink.write(data)

        arrives = 0.0
        try:
            while data := await source.read(1 << 15):
                self.free_at[rate] = max(self.free_at[rate], self.loop.time()) + len(data) / rate
                self.sent[rate] += len(data)
                arrives = max(self.free_at[rate], opens_at, arrives - ROUND_TRIP / 2 + 1e-6) + ROUND_TRIP / 2
                self.loop.call_at(arrives, deliver, data)
                await asyncio.sleep(self.free_at[rate] - self.loop.time() - 0.03)
        except OSError:
            pass
        self.loop.call_at(max(arrives + 1e-3, self.loop.time() + ROUND_TRIP / 2), sink.close)

    def relay(self, port: int, is_near: Callable[[int], bool] = lambda _: False) -> int:
        """Returns the port that leads to `port`. A caller for whose own port `is_near` is true skips the link."""

        async def copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
            try:
                while data := await source.read(1 << 20):
                    sink.write(data)
                    await sink.drain()
            except OSError:
                pass
            sink.close()

        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            if is_near(writer.get_extra_info("peername")[1]):
                await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
                return
            # TCP's handshake takes a round trip.
            opens_at = self.loop.time() + ROUND_TRIP
            await asyncio.gather(self.carry(reader, far_writer, UP, opens_at), self.carry(far_reader, writer, DOWN, 0))

        server = asyncio.run_coroutine_threadsafe(asyncio.start_server(serve, "127.0.0.1", 0), self.loop).result()
        return int(server.sockets[0].getsockname()[1])


class Bench:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.link = HomeLink()
        self.simulator = subprocess.Popen(
            [GPUDEPLOY, "internal", "simulator"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert self.simulator.stdout
        print(json.dumps({"key": KEY, "scratch": str(scratch / "pods")}), file=self.simulator.stdin, flush=True)
        endpoint = json.loads(self.simulator.stdout.readline())["endpoint"]
        self.api: str = endpoint["api"]
        self.near = {
            "PATH": os.environ["PATH"],
            "HOME": str(scratch),
            "GPUDEPLOY_HOME": f"{scratch}/home",
            "RUNPOD_API_KEY": KEY,
            "GPUDEPLOY_RUNPOD_URL": self.api,
            "GPUDEPLOY_RUNPOD_PROXY": endpoint["proxy"],
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{S3_PORT}",
            "AWS_ACCESS_KEY_ID": "bench",
            "AWS_SECRET_ACCESS_KEY": KEY,
        }
        api, s3 = (
            f"http://127.0.0.1:{self.link.relay(port, self.is_from_pod)}"
            for port in (int(self.api.rsplit(":")[-1]), S3_PORT)
        )
        self.far = {name: value.replace(self.api, api) for name, value in self.near.items()} | {"AWS_ENDPOINT_URL": s3}

    def agents(self) -> list[Path]:
        def is_agent(process: Path) -> bool:
            try:
                words = (process / "cmdline").read_bytes().split(b"\0")
            except OSError:
                return False
            return words[0].startswith(bytes(self.scratch / "pods")) and b"agent" in words

        return [process for process in Path("/proc").glob("[0-9]*") if is_agent(process)]

    def is_from_pod(self, port: int) -> bool:
        """A pod is given the same addresses as the client, and is not behind the home link."""
        rows = [row.split() for row in Path("/proc/net/tcp").read_text().splitlines()]
        sockets = {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{port:04X}")}
        return any(
            os.path.realpath(fd).rsplit("/")[-1] in sockets for agent in self.agents() for fd in agent.glob("fd/*")
        )

    def run(self, env: dict[str, str], *flags: str) -> tuple[float, dict[str, float]]:
        """Returns the seconds that the pod was billed, and those of each stage."""
        shutil.rmtree(self.scratch / "out", ignore_errors=True)
        command = [str(GPUDEPLOY), "--gpu-type", "L40S", "--into", "out", "-v", *flags]
        done = subprocess.run(command, check=False, env=env, cwd=self.scratch, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        stages = [line for line in done.stderr.splitlines() if " stage " in line and "seconds=" in line]
        seconds = {line.split(" stage ")[1].split()[0]: float(line.split("seconds=")[1].split()[0]) for line in stages}
        request = urllib.request.Request(f"{self.api}/control", b'"state"', {"Authorization": f"Bearer {KEY}"})
        pod: dict[str, Any] = json.load(urllib.request.urlopen(request))["pods"][-1]
        return (pod["ended_at"] - pod["started_at"]) / 1000, seconds

    def timed(self, command: Sequence[str], env: dict[str, str] | None = None) -> float:
        started = time.perf_counter()
        subprocess.run(command, env=env or self.near, cwd=self.scratch, check=True, capture_output=True)
        return time.perf_counter() - started

    def rclone(self, *words: str) -> float:
        login = ["--s3-provider=Other", f"--s3-endpoint=http://127.0.0.1:{S3_PORT}", "--s3-env-auth"]
        return self.timed(["rclone", "--config=/dev/null", *login, *words])

    def fill(self, name: str, size: int) -> None:
        with (self.scratch / name).open("wb") as file:
            for _ in range(size // 10**6):
                file.write(os.urandom(10**6))


def link(bench: Bench) -> None:
    bench.run(bench.near, "--command", "true")
    before = bench.link.sent[UP]
    billed = statistics.median(bench.run(bench.far, "--command", "true")[0] for _ in range(3))
    print(f"empty job          billed {billed:.1f} s, {(bench.link.sent[UP] - before) / 3e6:.2f} MB sent", flush=True)

    bench.fill("up", 50 * 10**6)
    job = "head -c 400000000 /dev/urandom >down"
    stages = bench.run(bench.far, "--command", job, "--upload", "up", "--output", "down")[1]
    print(
        f"random data        {50e6 / stages['upload'] / UP:.1%} of the rate up, {400e6 / stages['outputs'] / DOWN:.1%} down",
        flush=True,
    )

    words = [
        word
        for path in sorted(Path(os.__file__).parent.glob("*.py"))
        for word in path.read_text().split()
        if word.isalpha()
    ]
    chance = random.Random(1)
    starts = (chance.randrange(len(words) - 60) for _ in range(100_000))
    rows = (
        json.dumps({"id": row, "score": chance.random(), "text": " ".join(words[at : at + 30])})
        for row, at in enumerate(starts)
    )
    (bench.scratch / "text").write_text("\n".join(rows))
    stages = bench.run(bench.far, "--command", "true", "--upload", "text", "--output", "text")[1]
    with openssh(bench) as ssh:
        rsync, far = ["rsync", "-z", "-e", " ".join(ssh)], f"127.0.0.1:{bench.scratch}/far"
        up, down = bench.timed([*rsync, "text", far]), bench.timed([*rsync, far, "back"])
    size = (bench.scratch / "text").stat().st_size / 1e6
    print(
        f"{size:.0f} MB of JSONL     up {stages['upload']:.1f} s, rsync -z {up:.1f} s; down {stages['outputs']:.1f} s, rsync -z {down:.1f} s"
    )


@contextmanager
def openssh(bench: Bench) -> Iterator[list[str]]:
    """An `ssh` command for 127.0.0.1 through the link, whose connection is already open."""
    scratch = bench.scratch
    for key in "host", "user":
        if not (scratch / key).exists():
            bench.timed(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
    options = [
        f"ListenAddress=127.0.0.1:{SSH_PORT}",
        f"AuthorizedKeysFile={scratch}/user.pub",
        "StrictModes=no",
        "UsePAM=no",
        "PidFile=none",
    ]
    sshd = subprocess.Popen(
        ["/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", f"{scratch}/host", *(f"-o{option}" for option in options)]
    )
    ssh = [
        "ssh",
        "-F/dev/null",
        f"-i{scratch}/user",
        f"-p{bench.link.relay(SSH_PORT)}",
        "-oStrictHostKeyChecking=no",
        "-oUserKnownHostsFile=/dev/null",
    ]
    ssh += ["-oControlMaster=auto", f"-oControlPath={scratch}/master-%p", "-oControlPersist=60"]
    try:
        time.sleep(1)
        subprocess.run([*ssh, "127.0.0.1", "true"], check=True, stderr=subprocess.DEVNULL)
        yield ssh
    finally:
        sshd.terminate()


def echo_seconds(command: list[str], env: dict[str, str], pause: float) -> float:
    """The median time until a key is echoed, when one is pressed after each pause whether or not the last has been."""
    ours, theirs = pty.openpty()
    shell = subprocess.Popen(command, env=env, stdin=theirs, stdout=theirs, stderr=theirs)
    time.sleep(3)
    os.write(ours, b"exec cat\r")
    time.sleep(1)
    os.read(ours, 1 << 16)
    pressed: list[float] = []
    echoed: list[float] = []
    while len(echoed) < 60:
        if len(pressed) < 60 and (not pressed or time.perf_counter() - pressed[-1] >= pause):
            pressed.append(time.perf_counter())
            os.write(ours, b"k")
        if select.select([ours], [], [], 0.001)[0]:
            echoed += [time.perf_counter()] * os.read(ours, 1 << 16).count(b"k")
    shell.terminate()
    return statistics.median(echo - press for press, echo in zip(pressed, echoed, strict=True))


def dev(bench: Bench) -> None:
    for index in range(5000):
        (bench.scratch / f"project/{index // 100}").mkdir(parents=True, exist_ok=True)
        (bench.scratch / f"project/{index // 100}/{index}.py").write_text(f"value = {index}\n" * 300)
    bench.timed([str(GPUDEPLOY), "dev", "--detach", "--gpu-type", "L40S", "--upload", "project"], bench.far)
    bench.timed(["cp", "-a", "project", "far-project"])
    with openssh(bench) as ssh:
        for pause in 0.4, 0.1:
            ours = echo_seconds([str(GPUDEPLOY), "shell"], bench.far, pause)
            theirs = echo_seconds([*ssh, "-oControlPath=none", "127.0.0.1"], bench.far, pause)
            print(
                f"a key each {pause} s   echo {ours * 1000:.0f} ms, OpenSSH {theirs * 1000:.0f} ms: {ours / theirs:.2f} times as long",
                flush=True,
            )

        def trial() -> tuple[float, float]:
            with (bench.scratch / "project/7/700.py").open("a") as file:
                file.write("edited = True\n")
            rsync = ["rsync", "-a", "-e", " ".join(ssh), "project/", f"127.0.0.1:{bench.scratch}/far-project"]
            return bench.timed([str(GPUDEPLOY), "sync"], bench.far), bench.timed(rsync)

        ours, theirs = (statistics.median(column) for column in zip(*[trial() for _ in range(7)], strict=True))
        print(f"sync, 5,000 files  {ours:.2f} s, rsync {theirs:.2f} s: {theirs / ours:.2f} times as fast", flush=True)
    bench.timed([str(GPUDEPLOY), "down", "last"], bench.far)


def store(bench: Bench) -> None:
    def billed(env: dict[str, str]) -> float:
        bench.fill("up", 200 * 10**6)
        return bench.run(
            env, "--command", "cp up down", "--upload", "up", "--output", "down", "--store", "s3://bench/runs"
        )[0]

    near, far = billed(bench.near), billed(bench.far)
    print(
        f"200 MB each way    billed {far:.1f} s on the home link, {near:.1f} s on loopback: {far - near:.1f} s more",
        flush=True,
    )


def fetch_input(bench: Bench, name: str) -> tuple[float, float]:
    """The seconds from the end of the gate until the input is in place, and the agent's peak MiB."""
    stages = bench.run(
        bench.near,
        "--input",
        f"in=s3://bench/{name}",
        "--command",
        f"{FIND_AGENT}; grep VmHWM /proc/$pid/status >{bench.scratch}/peak",
    )[1]
    return stages["inputs"], int((bench.scratch / "peak").read_text().split()[1]) / 1024


def inputs(bench: Bench) -> None:
    def theirs(name: str) -> float:
        # Each copy stays, since a file system is slow to reuse inodes that it has just freed.
        folder = tempfile.mkdtemp(dir=bench.scratch)
        seconds = bench.rclone("copy", f":s3:bench/{name}", folder)
        Path(folder, name).unlink(missing_ok=True)
        return seconds

    for index in range(20_000):
        (bench.scratch / f"small/{index // 500}").mkdir(parents=True, exist_ok=True)
        (bench.scratch / f"small/{index // 500}/{index}").write_bytes(os.urandom(1000 + index % 9000))
    bench.rclone("copy", "--transfers=16", "small", ":s3:bench/small")
    for name, size in ("tenth", 200 * 10**6), ("large", 2 * 10**9):
        bench.fill(name, size)
        bench.rclone("moveto", name, f":s3:bench/{name}")
    for name, what in ("tenth", "200 MB"), ("large", "2 GB"), ("small", "20,000 files"):
        seconds, peak, peer = (
            statistics.median(column)
            for column in zip(*[(*fetch_input(bench, name), theirs(name)) for _ in range(3)], strict=True)
        )
        print(
            f"input of {what:12} {seconds:.1f} s  {peak:.0f} MiB  rclone {peer:.1f} s: {peer / seconds:.2f} times as fast",
            flush=True,
        )


def growth(bench: Bench) -> None:
    for gigabytes in 2, 20:
        bench.fill("input", gigabytes * 10**9)
        bench.rclone("moveto", "--s3-disable-checksum", "input", f":s3:bench/{gigabytes}")
        seconds, peak = fetch_input(bench, str(gigabytes))
        print(f"input of {gigabytes:2} GB        {seconds:.1f} s  {peak:.0f} MiB", flush=True)


def start_s3(bench: Bench) -> subprocess.Popen[bytes]:
    login = {
        "name": "bench",
        "credentials": [{"accessKey": "bench", "secretKey": KEY}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (bench.scratch / "s3.json").write_text(json.dumps({"identities": [login]}))
    (bench.scratch / "s3").mkdir()
    options = [
        "-dir=s3",
        "-ip=127.0.0.1",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=1024",
        "-volume.max=50",
        "-s3",
        "-s3.config=s3.json",
    ]
    server = subprocess.Popen(
        [WEED, "server", *options], cwd=bench.scratch, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    bench.rclone("--retries=60", "--retries-sleep=1s", "--low-level-retries=1", "copyto", "s3.json", ":s3:bench/up")
    return server


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        server = start_s3(bench)
        try:
            for section in link, store, inputs, growth, dev:
                if section.__name__ in (sys.argv[3:] or [section.__name__]):
                    section(bench)
        finally:
            for process in server, bench.simulator:
                process.kill()
                process.wait()


if __name__ == "__main__":
    main()
