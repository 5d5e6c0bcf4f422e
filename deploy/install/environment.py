"""A virtual environment whose installation survives failure and interruption."""

from __future__ import annotations

import fcntl
import hashlib
import json
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Sequence

from . import PROJECT_DIRECTORY, InstallError
from .interpreters import Interpreter, probe_interpreter

PROJECT_FILES = ("pyproject.toml", "constraints.txt")


class Environment:
    def __init__(self, directory: Path) -> None:
        self.directory = directory = directory.expanduser().resolve()
        self._python = directory / "bin/python"
        self._incomplete_marker = directory / ".planserve-incomplete"
        self._record_file = directory / ".planserve-install.json"
        self._backup_directory = directory.with_name(f"{directory.name}.planserve-backup")

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Exclude other installers, which would take an installation in progress as interrupted."""
        with (PROJECT_DIRECTORY / ".venv.lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            self._resolve_backup()
            yield

    def probe_interpreter(self) -> Interpreter | None:
        """Returns None if the environment is missing, incomplete or broken."""
        interpreter = None if self._incomplete_marker.exists() else probe_interpreter(self._python)
        if interpreter and (interpreter.has_pip or interpreter.has_ensurepip):
            return interpreter
        return None

    def get_package_version(self, *name_patterns: str) -> str | None:
        """Read from file names, so that it works without the environment's interpreter."""
        for pattern in name_patterns:
            for path in self.directory.glob(f"lib/python3*/site-packages/{pattern}-*.dist-info"):
                return path.stem.rpartition("-")[2]
        return None

    def get_installed_extras(self) -> set[str] | None:
        """Returns None if the project is not installed from its current files."""
        if not self._record_file.exists():
            return None
        record = json.loads(self._record_file.read_text())
        return set(record["extras"]) if record["digest"] == _compute_project_digest() else None

    @contextmanager
    def recreate(self, interpreter: Interpreter, system_site_packages: bool) -> Iterator[None]:
        """Replace the environment. The previous one is restored unless the block succeeds."""
        if self.directory.exists() and any(self.directory.iterdir()):
            if not (self._incomplete_marker.exists() or (self.directory / "pyvenv.cfg").exists()):
                raise InstallError(
                    f"{self.directory} is not a virtual environment; remove it, or set VENV"
                )
            self.directory.rename(self._backup_directory)
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._incomplete_marker.touch()
            options = ["--system-site-packages"] if system_site_packages else []
            subprocess.run([interpreter.path, "-m", "venv", *options, self.directory], check=True)
            yield
            self._incomplete_marker.unlink()
        finally:
            self._resolve_backup()

    @contextmanager
    def update(self, interpreter: Interpreter) -> Iterator[None]:
        """Change the environment in place. An interruption leaves it marked as incomplete."""
        self._incomplete_marker.touch()
        try:
            if not interpreter.has_pip:  # as after `uv venv`
                subprocess.run([self._python, "-m", "ensurepip"], check=True)
            yield
        except subprocess.CalledProcessError as error:
            if error.returncode > 0:  # pip was not killed, so it has undone its partial work
                self._incomplete_marker.unlink()
            raise
        self._incomplete_marker.unlink()

    def install_project(self, extras: set[str]) -> None:
        gpu_constraints = [f"deploy/constraints/{name}.txt" for name in extras if "gpu-" in name]
        self._run_pip(
            *(f"--constraint={path}" for path in ["constraints.txt", *gpu_constraints]),
            f"--editable=.{format_extras(extras)}",
        )
        record = {"digest": _compute_project_digest(), "extras": sorted(extras)}
        self._record_file.write_text(json.dumps(record))

    def install_tensorrt(self, requirements: Sequence[str]) -> None:
        for requirement in requirements:
            # Before 10.8, building the wheel installs the libraries, so a cached one has none.
            self._run_pip("--no-cache-dir", requirement)

    def _run_pip(self, *arguments: str) -> None:
        command = [str(self._python), "-m", "pip", "install", "--disable-pip-version-check"]
        subprocess.run([*command, "--quiet", *arguments], cwd=PROJECT_DIRECTORY, check=True)

    def _resolve_backup(self) -> None:
        """Delete the backup if its replacement is complete, and restore it otherwise."""
        if not self._backup_directory.exists():
            return
        if self._record_file.exists() and not self._incomplete_marker.exists():
            shutil.rmtree(self._backup_directory)
            return
        if self.directory.exists():
            self._record_file.unlink(missing_ok=True)  # first, in case this too is interrupted
            shutil.rmtree(self.directory)
        self._backup_directory.rename(self.directory)


def format_extras(extras: set[str]) -> str:
    return f"[{','.join(sorted(extras))}]" if extras else ""


def _compute_project_digest() -> str:
    """Covers the project's path too, because an editable installation refers to it."""
    paths = [PROJECT_DIRECTORY / name for name in PROJECT_FILES]
    paths += sorted(PROJECT_DIRECTORY.glob("deploy/constraints/*.txt"))
    contents = [bytes(PROJECT_DIRECTORY), *(path.read_bytes() for path in paths)]
    return hashlib.sha256(b"\0".join(contents)).hexdigest()
