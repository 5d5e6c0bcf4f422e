"""Install planserve and the packages for this machine's GPU into a virtual environment."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

from . import InstallError
from .environment import Environment, format_extras
from .gpu import CUDA_MAJORS, Gpu, NoGpuError, query_gpu
from .interpreters import resolve_interpreter
from .selection import Selection, select_packages
from .tensorrt_releases import Release


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m deploy.install", description=__doc__)
    parser.add_argument("--venv", type=Path, default=Path(".venv"))
    parser.add_argument("--python", help="by default, the newest compatible interpreter")
    parser.add_argument("--tensorrt", help="by default, the installed version, or else the latest")
    parser.add_argument("--cuda", type=int, choices=CUDA_MAJORS, help="skips the driver query")
    parser.add_argument("--extras", default="", help="separated by commas or spaces")
    parser.add_argument("--dry-run", action="store_true", help="only print the selection")
    return parser.parse_args()


def install_environment(arguments: argparse.Namespace) -> None:
    release = Release.parse(arguments.tensorrt) if arguments.tensorrt else None
    python = resolve_interpreter(arguments.python) if arguments.python else None
    gpu, target = None, "the GPU"
    try:
        gpu = Gpu(arguments.cuda) if arguments.cuda else query_gpu()
    except NoGpuError as error:
        if release:
            raise InstallError(f"TENSORRT={release} needs a GPU, but {error}") from None
        target = f"the CPU, because {error}"

    environment = Environment(arguments.venv)
    with environment.hold_lock():
        selection = select_packages(environment, gpu, release, python)
        extras = set(arguments.extras.replace(",", " ").split())
        if selection.gpu_extra:
            extras.add(selection.gpu_extra)
        installed = environment.get_installed_extras() if selection.reuses_environment else None
        if installed is not None and extras <= installed and not selection.tensorrt_requirements:
            return
        extras |= {name for name in installed or () if not name.startswith("gpu-")}
        print(f"Installing for {target}")
        action = "updated" if selection.reuses_environment else "created or replaced"
        print(f"  environment: {environment.directory} ({action})")
        print(f"  interpreter: {selection.interpreter}")
        project = f"planserve{format_extras(extras)}"
        print("  packages:", project, *selection.tensorrt_requirements, flush=True)
        if not arguments.dry_run:
            apply_selection(environment, selection, extras)


def apply_selection(environment: Environment, selection: Selection, extras: set[str]) -> None:
    uses_system_tensorrt = bool(selection.gpu_extra) and not selection.tensorrt_requirements
    if selection.reuses_environment:
        transaction = environment.update(selection.interpreter)
    else:
        transaction = environment.recreate(selection.interpreter, uses_system_tensorrt)
    with transaction:
        environment.install_project(extras)
        environment.install_tensorrt(selection.tensorrt_requirements)


def main() -> None:
    try:
        install_environment(parse_arguments())
    except (InstallError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted; the next run repeats the installation")


if __name__ == "__main__":
    main()
