"""Runs commands, and keeps the claims and recordings that the steps produce."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).resolve().parents[2]
DRIVER = [sys.executable, str(Path(__file__).with_name("driver.py"))]
UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
SERIAL = re.compile(r"<(serial|pdi|chassis_serial_number|gpu_fabric_guid)>[^<]*<")
PROBE_MARK = "gpudeploy-probe "

Command = Sequence[str | Path]
Variables = Mapping[str, str] | None


@dataclass
class Finished:
    """A command that has exited, or was killed at its time limit."""

    code: int
    stdout: str
    stderr: str
    seconds: float

    def json(self) -> Any:
        return json.loads(self.stdout)


class Evidence:
    """Everything learned so far. `save` writes it to the output folder."""

    def __init__(self, binary: Path, out: Path, scratch: Path) -> None:
        self.binary = binary
        self.out = out
        self.scratch = scratch
        self.step = ""
        self.claims: list[tuple[str, ...]] = []
        self.recording: dict[str, Any] = {"date": time.strftime("%Y-%m-%d")}
        self.logs: list[dict[str, Any]] = []
        self.monitor_csv = ""
        self.uuids: dict[str, str] = {}
        self.env = dict(os.environ, GPUDEPLOY_HOME=str(scratch / "home"), PYTHONDONTWRITEBYTECODE="1")
        self.env.pop("GPUDEPLOY_SIMULATED_GPU", None)
        library_path = [str(binary.parent), os.environ.get("LD_LIBRARY_PATH", "")]
        self.with_runtime = {"LD_LIBRARY_PATH": ":".join(filter(None, library_path))}

    @property
    def host(self) -> Any:
        return self.recording["host"]["Ok"]

    @contextlib.contextmanager
    def start(
        self, command: Command, env: Variables = None, output: int | IO[str] = subprocess.PIPE
    ) -> Iterator["subprocess.Popen[str]"]:
        """Starts a command, and kills it and its children when the block ends."""
        with subprocess.Popen(
            command,
            cwd=self.scratch,
            env={**self.env, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def run(self, command: Command, env: Variables = None, stdin: str = "", limit: float = 60) -> Finished:
        started = time.monotonic()
        with self.start(command, env) as process:
            try:
                stdout, stderr = process.communicate(stdin, timeout=limit)
            except subprocess.TimeoutExpired:
                return Finished(124, "", f"no answer within {limit} s", limit)
        return Finished(process.returncode, stdout, stderr, time.monotonic() - started)

    def gpudeploy(self, *args: str | Path, env: Variables = None, stdin: str = "", limit: float = 60) -> Finished:
        return self.run([self.binary, *args, "--json"], env, stdin, limit)

    def probe(self, request: Any, env: Variables = None) -> Any:
        finished = self.run([self.binary, "internal", "probe"], env, json.dumps(request))
        if PROBE_MARK not in finished.stdout:
            return {"Err": {"crashed": {"detail": finished.stderr}}}
        return json.loads(finished.stdout.rsplit(PROBE_MARK, 1)[1].splitlines()[0])

    def claim(self, claim: str, expected: object, got: object, holds: bool | None = None) -> None:
        holds = expected == got if holds is None else holds
        self.add("holds" if holds else "REFUTED", claim, expected, got)

    def skip(self, claim: str, why: str) -> None:
        self.add("skipped", claim, "", why)

    def measure(self, what: str, value: object) -> None:
        self.add("measured", what, "", value)

    def add(self, status: str, *cells: object) -> None:
        row = (self.step, status, *(" ".join(str(cell).split()).replace("|", "/")[:400] for cell in cells))
        self.claims.append(row)
        if status != "holds":
            print(self.anonymize(" | ".join(row)), flush=True)

    def count(self, status: str) -> int:
        return sum(row[1] == status for row in self.claims)

    def totals(self) -> str:
        source = "SIMULATED: " if self.recording["simulated"] else ""
        return (
            f"{source}{self.host['gpus'][0]['name']}, driver {self.host['driver']}, {self.recording['date']}. "
            f"{self.count('holds')} claims hold, {self.count('REFUTED')} are refuted and {self.count('skipped')} skipped."
        )

    def anonymize(self, text: str) -> str:
        def numbered(found: "re.Match[str]") -> str:
            return self.uuids.setdefault(found[0], f"00000000-0000-0000-0000-{len(self.uuids):012}")

        text = SERIAL.sub(r"<\1>0<", UUID.sub(numbered, text))
        folders = {self.scratch: "SCRATCH", self.binary.parent: "BUILD", ROOT: ".", Path(sys.prefix): "PYTHON"}
        for folder, name in folders.items():
            text = text.replace(f"{folder}/", f"{name}/")
        return re.sub(rf"\b{re.escape(socket.gethostname())}(?=:)", "HOST", text)

    def save(self) -> None:
        table = [("step", "result", "claim", "expected", "got"), ("---",) * 5, *self.claims]
        rows = "".join(f"| {' | '.join(row)} |\n" for row in table)
        files = {
            "summary.md": f"# gpudeploy against the driver\n\n{self.totals()}\n\n{rows}",
            "recording.json": json.dumps(self.recording, separators=(",", ":")) + "\n",
            "logs.json": json.dumps(self.logs, indent=1) + "\n",
            "monitor.csv": self.monitor_csv,
        }
        self.out.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (self.out / name).write_text(self.anonymize(text))
