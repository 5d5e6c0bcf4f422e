"""Finds the machine's Python interpreters, and installs one with uv if none is compatible."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from . import InstallError, format_version, parse_version

MIN_PYTHON, MAX_PYTHON = (3, 10), (3, 14)  # as `requires-python` in pyproject.toml
UV_INSTALL_COMMAND = "curl -LsSf https://astral.sh/uv/install.sh | sh"
UV_DEFAULT_DIRECTORY = "~/.local/bin"  # not on PATH until the next login


@dataclass(frozen=True)
class Interpreter:
    path: str
    version: tuple[int, ...]
    has_wheels: bool  # the dependencies have none for PyPy or for free-threaded builds
    has_pip: bool
    has_ensurepip: bool  # Debian packages it separately
    has_tensorrt: bool
    tensorrt_version: tuple[int, ...]

    def __str__(self) -> str:
        return f"Python {format_version(self.version)} ({self.path})"

    def is_supported(self, max_python: tuple[int, ...] = MAX_PYTHON) -> bool:
        return self.has_wheels and MIN_PYTHON <= self.version <= max_python


@lru_cache(maxsize=None)  # many names lead to one executable, and the search can run twice
def probe_interpreter(executable: str | Path) -> Interpreter | None:
    """Returns None if it does not run, like a pyenv shim of an inactive version."""
    command = [str(Path(executable).absolute()), str(Path(__file__).with_name("probe.py"))]
    try:
        # Inside the project, pyenv's shims fail if the version in .python-version is missing.
        output = subprocess.check_output(command, cwd="/", stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None
    properties = json.loads(output.splitlines()[-1])
    for name in ("version", "tensorrt_version"):
        properties[name] = parse_version(properties[name])
    return Interpreter(**properties)


def resolve_interpreter(name: str) -> Interpreter:
    """The interpreter for a path or a command name."""
    executables = [Path(name).expanduser()] if os.sep in name else _find_executables(name)
    for interpreter in _probe_base_interpreters(executables):
        return interpreter
    raise InstallError(f"PYTHON={name} does not run. Omit PYTHON to select one automatically.")


def find_interpreters() -> list[Interpreter]:
    """Those on PATH and in pyenv, newest first."""
    names = ["python3", *(f"python3.{minor}" for minor in range(MIN_PYTHON[1], MAX_PYTHON[1] + 1))]
    executables = [path for name in names for path in _find_executables(name)]
    interpreters = _probe_base_interpreters(executables)
    return sorted(interpreters, key=lambda interpreter: interpreter.version, reverse=True)


def install_interpreter(version: tuple[int, ...]) -> Interpreter | None:
    """Returns None without uv."""
    uv = shutil.which("uv") or shutil.which("uv", path=str(Path(UV_DEFAULT_DIRECTORY).expanduser()))
    if not uv:
        return None
    request = format_version(version)
    subprocess.run([uv, "python", "install", request], cwd="/", check=True)
    command = [uv, "python", "find", "--managed-python", "--system", request]
    return probe_interpreter(subprocess.check_output(command, cwd="/", text=True).strip())


def _probe_base_interpreters(executables: list[Path]) -> list[Interpreter]:
    """A new environment inherits the base interpreter's packages, not another environment's."""
    interpreters = filter(None, (probe_interpreter(str(path.resolve())) for path in executables))
    base_interpreters = (probe_interpreter(interpreter.path) for interpreter in interpreters)
    return list(dict.fromkeys(filter(None, base_interpreters)))


def _find_executables(name: str) -> list[Path]:
    pyenv_root = Path(os.getenv("PYENV_ROOT", "~/.pyenv")).expanduser()
    paths = [Path(directory, name) for directory in os.get_exec_path()]
    paths += sorted(pyenv_root.glob(f"versions/*/bin/{name}"), reverse=True)
    return [path for path in paths if os.access(path, os.X_OK)]
