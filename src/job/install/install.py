"""Installs a job's Python packages with uv. Takes the mode, and the options as JSON.

The mode is `image` on a pod, whose own Python we may change; `shared` on the user's machine; or `rehearsal`,
where this machine's Python stands in for the image's. It runs on Python 3.7 and later.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any, Callable, NoReturn

MODE = sys.argv[1]
OPTIONS: dict[str, Any] = json.loads(sys.argv[2])
JOB = Path(os.environ["GPUDEPLOY_JOB_FOLDER"])
VENV = Path(os.environ["GPUDEPLOY_VENV"])
# Beside the environment, since creating one empties its folder.
SCRATCH = Path(f"{VENV}-install")
NO_SUCH_PYTHON = 3
FAILED_BUILD = re.compile(r"Failed to (?:download and )?build `([A-Za-z0-9][\w.-]*)(?:==| @ |`)")


def fail(message: str, code: int = 1) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(code)


def output_of(*command: str | Path) -> str:
    """Returns the command's output, or an empty string if it fails."""
    try:
        # Not in the job's folder, whose modules could hide standard ones.
        done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False, cwd="/")
    except OSError:
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""


def find_uv() -> str:
    own = SCRATCH / "uv/bin/uv"
    on_path = shutil.which("uv")
    # A pyenv shim is on the PATH even where the active Python has no uv.
    if on_path and output_of(on_path, "--version"):
        return on_path
    for python in [sys.executable, str(VENV / "bin/python")]:
        if not own.exists() and output_of(python, "-m", "pip", "--version"):
            subprocess.run(
                [python, "-m", "pip", "install", "--quiet", "--target", SCRATCH / "uv", "uv"], check=False, cwd="/"
            )
    if not own.exists():
        fail("there is no uv on the pod, and pip could not install it")
    return str(own)


def uv(*arguments: str | Path, shows_errors: bool = True) -> str | None:
    """Runs uv, and passes its output on. Returns that output if it failed."""
    command = [find_uv(), *map(str, arguments)]
    env = dict(os.environ, UV_NO_WRAP="1")
    lines = []
    is_in_error = False
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace", env=env) as process:
        for line in process.stderr or []:
            lines.append(line)
            is_in_error |= line.lstrip().startswith(("error:", "\u00d7"))
            if shows_errors or not is_in_error:
                print(line, end="", file=sys.stderr, flush=True)
    return "".join(lines) if process.returncode else None


def exit_on_error(error: str | None) -> None:
    if error is not None:
        sys.exit(1)


def write_list(name: str, lines: list[str]) -> Path:
    (SCRATCH / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return SCRATCH / name


def version_of(python: str | Path) -> str:
    return output_of(python, "-c", "import sys; print('%d.%d' % sys.version_info[:2])")


def choose_python() -> str:
    """This Python if the job allows it, else the first allowed one that is here, else one that uv downloads."""
    allowed: list[str] = OPTIONS["pythons"]
    if not allowed or f"{sys.version_info[0]}.{sys.version_info[1]}" in allowed:
        return sys.executable
    pyenv = [Path(folder).parent for folder in os.environ["PATH"].split(":") if folder.endswith("pyenv/shims")]
    for version in allowed:
        installed = [str(path) for root in pyenv for path in sorted(root.glob(f"versions/{version}.*/bin/python"))]
        for python in [f"python{version}", *installed]:
            if version_of(python) == version:
                return output_of(python, "-c", "import os, sys; print(os.path.realpath(sys.executable))")
    if uv("venv", "--quiet", "--allow-existing", "--no-project", "--python", allowed[0], SCRATCH / "download"):
        fail(f"Python {allowed[0]} is not installed, and uv could not download it", NO_SUCH_PYTHON)
    return os.path.realpath(SCRATCH / "download/bin/python")


def create_venv(python: str, sees_system: bool) -> Path:
    """Creates the virtual environment. Reuses one that an earlier run left, if it is of the same kind."""
    stamp = VENV / "gpudeploy-kind"
    kind = f"{python} {sees_system} {OPTIONS['image']}"
    if not stamp.exists() or stamp.read_text() != kind:
        shutil.rmtree(VENV, ignore_errors=True)
        flags = ["--system-site-packages"] if sees_system else []
        if subprocess.run([python, "-m", "venv", "--without-pip", *flags, VENV], check=False, cwd="/").returncode:
            exit_on_error(uv("venv", "--quiet", "--allow-existing", "--no-project", "--python", python, *flags, VENV))
        stamp.write_text(kind)
    return VENV / "bin/python"


def link_modules(modules: list[str]) -> set[str]:
    """Links this Python's copies of modules, and their dependencies, into the environment. Returns those linked."""
    if sys.version_info < (3, 8):
        return set()
    from importlib import metadata

    def normalized(name: str) -> str:
        return re.sub(r"[-_.]+", "-", name).lower()

    def top_level(package: metadata.Distribution) -> set[str]:
        listed = package.read_text("RECORD") or package.read_text("top_level.txt") or ""
        names = {re.split("[/,]", line)[0] for line in listed.splitlines()}
        return {name for name in names if name and not name.startswith((".", "__pycache__")) and "-" not in name}

    packages = {normalized(one.metadata["Name"] or ""): one for one in reversed(list(metadata.distributions()))}
    pending = [name for name, one in packages.items() if {top.split(".")[0] for top in top_level(one)} & set(modules)]
    site = next(VENV.glob("lib/python*/site-packages"))
    # uv deletes the files of a package that it replaces, so the links go in a folder that it does not manage.
    links = VENV / "lent"
    links.mkdir(exist_ok=True)
    (site / "gpudeploy-lent.pth").write_text(f"{links}\n")
    while pending:
        name = pending.pop()
        package = packages.pop(name, None)
        stem = name.replace("-", "_")
        if package is None or any(site.glob(f"{stem}-*.dist-info")):
            continue
        needs = [re.split(r"[^\w.-]", need)[0] for need in package.requires or [] if "extra" not in need]
        pending += map(normalized, needs)
        for top in top_level(package):
            for entry in [top, f"{top}.py"]:
                source = Path(str(package.locate_file(entry)))
                if source.exists() and not (links / entry).exists():
                    (links / entry).symlink_to(source)
        info = site / f"{stem}-{package.version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {package.version}\n")
        (info / "RECORD").write_text(f"{info.name}/METADATA,,\n{info.name}/RECORD,,\n")
        (info / "WHEEL").write_text("Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        for script in package.entry_points:
            if script.group == "console_scripts":
                module, _, function = script.value.split()[0].partition(":")
                code = f"import sys, {module}; sys.exit({module}.{function}())"
                (VENV / "bin" / script.name).write_text(f"#!/bin/sh\nexec python -c '{code}' \"$@\"\n")
                (VENV / "bin" / script.name).chmod(0o755)
    return {path.name.split(".")[0] for path in links.iterdir()}


def prepare_python() -> tuple[Path, list[str]]:
    """The Python to install into, and what a rehearsal must install in place of the image's packages."""
    if OPTIONS["kind"] == "conda":
        return VENV / "bin/python", []
    python = choose_python()
    image = OPTIONS["image"]
    is_lock = OPTIONS["kind"] == "lock"
    if (
        MODE == "image"
        and python == sys.executable
        and not is_lock
        and os.access(sysconfig.get_path("purelib"), os.W_OK)
    ):
        shutil.rmtree(VENV, ignore_errors=True)
        return Path(python), []
    if is_lock and not OPTIONS["pythons"]:
        return VENV / "bin/python", []
    if image is None and not OPTIONS["pythons"]:
        # uv chooses by the project's own .python-version and requires-python.
        exit_on_error(uv("venv", "--quiet", "--allow-existing", "--system-site-packages", VENV))
        return VENV / "bin/python", []
    replaces_image = MODE == "rehearsal" and image is not None
    target = create_venv(python, sees_system=not replaces_image and not is_lock)
    if not replaces_image or is_lock:
        return target, []
    linked = link_modules(image["modules"]) if python == sys.executable else set()
    absent = [requirement for module, requirement in image["needed"].items() if module not in linked]
    borrowed = ", ".join(sorted(linked & set(image["needed"])))
    if borrowed:
        print(f"gpudeploy note: this machine's {borrowed} stands in for the image's", file=sys.stderr)
    if absent:
        print(
            f"gpudeploy note: installing {', '.join(absent)}, which the image has and this machine does not",
            file=sys.stderr,
        )
    return target, absent


def install_build_tools(python: Path) -> None:
    """Installs those build tools that are available. A list with no index must provide its own."""
    if uv("pip", "install", "--python", python, *OPTIONS["build_tools"], shows_errors=False):
        for tool in OPTIONS["build_tools"]:
            uv("pip", "install", "--python", python, tool, shows_errors=False)


def install_in_order(python: Path, command: list[str | Path], without: Callable[[list[str]], list[str]]) -> str | None:
    """A package that fails to build in isolation is built last, where its setup.py can import the others."""
    postponed: list[str] = []
    while True:
        error = uv(*command, *without(postponed), shows_errors=False)
        failed = FAILED_BUILD.search(error or "")
        if not failed or failed[1] in postponed:
            break
        postponed.append(failed[1])
    if error is not None or not postponed:
        return error
    print(
        f"gpudeploy note: building {', '.join(postponed)} after the other packages, without isolation", file=sys.stderr
    )
    install_build_tools(python)
    return uv(*command, *(f"--no-build-isolation-package={name}" for name in postponed), shows_errors=False)


def overridden(names: list[str]) -> list[str]:
    """The options that make uv leave out these packages."""
    never = [f"{name} ; sys_platform == 'never'" for name in names]
    return ["--override", write_list("held.txt", never).as_uri()] if names else []


def install_lists(python: Path, lists: list[str | Path]) -> str | None:
    install: list[str | Path] = ["pip", "install", "--python", python]
    whole = [*install, *(word for path in lists for word in ["-r", path])]
    error = install_in_order(python, whole, overridden)
    if error is None or not OPTIONS["sources"] or "build" not in error:
        return error
    # A folder or a repository with no name cannot be postponed, so everything else is installed first.
    print("gpudeploy note: building the packages from source after the others", file=sys.stderr)
    error = install_in_order(python, [*install, "-r", write_list("plain.txt", OPTIONS["plain"])], overridden)
    if error is not None:
        return error
    install_build_tools(python)
    settings = [line for line in OPTIONS["plain"] if line.startswith("-")]
    for source in OPTIONS["sources"]:
        error = install_one(python, "-r", write_list("source.txt", [*settings, source]))
        if error is not None:
            return error
    return uv(*whole, "--no-build-isolation", shows_errors=False)


def install_one(python: Path, *what: str | Path) -> str | None:
    command: list[str | Path] = ["pip", "install", "--python", python, "--no-deps", *what]
    isolated = uv(*command, shows_errors=False)
    if isolated is None:
        return None
    install_build_tools(python)
    error = uv(*command, "--no-build-isolation", shows_errors=False)
    # Without isolation a build backend may be missing, which says nothing of why the first try failed.
    lacks_module = error is not None and "ModuleNotFoundError" in error
    return isolated if lacks_module and "ModuleNotFoundError" not in isolated else error


def remove_stale_torch_packages(python: Path, before: set[str]) -> None:
    """The image's torchvision and torchaudio break under any other torch than the image's."""
    after = set(output_of(find_uv(), "pip", "freeze", "--python", python).splitlines())
    if any(line.startswith("torch==") for line in before - after):
        stale = [line.split("==")[0] for line in before & after if line.startswith(("torchvision==", "torchaudio=="))]
        if stale:
            uv("pip", "uninstall", "--python", python, *stale)


def install(python: Path, lines: list[str]) -> str | None:
    lists: list[str | Path] = [write_list("packages.txt", lines)] if lines else []
    if OPTIONS["kind"] == "lock":
        sync: list[str | Path] = ["sync", "--frozen", "--no-dev", "--no-install-project", "--inexact"]
        sync += ["--python", os.path.realpath(python)] if OPTIONS["pythons"] else []
        sync += [f"--no-install-package={name}" for name in OPTIONS["skipped"]]
        error = install_in_order(python, sync, lambda names: [f"--no-install-package={name}" for name in names])
        if error is not None:
            return error
    elif OPTIONS["kind"] in ("text", "project"):
        lists.insert(0, JOB / OPTIONS["list"])
    if not lists:
        return None
    is_catalog_image = MODE == "image" and OPTIONS["image"] is not None
    before = output_of(find_uv(), "pip", "freeze", "--python", python) if is_catalog_image else ""
    error = install_lists(python, lists)
    if before and error is None:
        remove_stale_torch_packages(python, set(before.splitlines()))
    return error


def save_activation() -> None:
    """Writes the variables that activating the conda environment would set, for the agent and for an export."""
    before = dict(os.environ)
    script = 'for file in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$file"; done >/dev/null 2>&1; exec env -0'
    os.environ.update(OPTIONS["variables"], CONDA_PREFIX=str(VENV))
    pairs = [entry.partition("=") for entry in output_of(shutil.which("bash") or "sh", "-c", script).split("\0")]
    ours = {name: value for name, _, value in pairs if name not in ("", "_", "SHLVL", "PWD", "OLDPWD")}
    changed = {name: value for name, value in ours.items() if before.get(name) != value}
    os.environ.update(changed)
    (VENV / "gpudeploy-activation.json").write_text(json.dumps(changed))
    exports = [f"export {name}={shlex.quote(value)}\n" for name, value in changed.items() if name.isidentifier()]
    (VENV / "gpudeploy-activation.sh").write_text("".join(exports))


def main() -> None:
    # This entry is the current folder, which is about to be the job's.
    sys.path[:] = [entry for entry in sys.path if entry]
    SCRATCH.mkdir(parents=True, exist_ok=True)
    if OPTIONS["kind"] == "conda":
        save_activation()
    for name, value in OPTIONS["defaults"].items():
        os.environ.setdefault(name, value)
    os.environ["UV_BREAK_SYSTEM_PACKAGES"] = "1"
    os.chdir((JOB / OPTIONS["list"]).parent if OPTIONS["list"] else JOB)
    python, absent = prepare_python()
    error = install(python, OPTIONS["lines"] + absent)
    project = OPTIONS["project"]
    if error is None and project:
        error = install_one(python, "--editable", JOB / project["folder"])
        if error and not project["is_needed"]:
            print(
                "gpudeploy warning: the project itself did not install, and the job goes on without it", file=sys.stderr
            )
            error = None
    if error is not None:
        print(error, end="", file=sys.stderr)
        sys.exit(1)
    # Otherwise `pip` would be another Python's, and `python -m pip` would fail.
    if python.parent.parent == VENV and not any(VENV.glob("lib/python*/site-packages/pip*")):
        if version_of(python) == version_of(sys.executable):
            link_modules(["pip"])
        else:
            output_of(python, "-m", "ensurepip", "--default-pip")


main()
