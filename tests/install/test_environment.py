"""`make install` with a real interpreter, venv and pip, on a project that has no dependencies."""

import pytest

PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
# The variable FAULT ends the build with an error, or kills make, the installer and pip together.
BACKEND = """
import os, signal, zipfile

def build_editable(directory, config_settings=None, metadata_directory=None):
    if os.getenv("FAULT") == "kill":
        os.killpg(0, signal.SIGKILL)
    assert not os.getenv("FAULT")
    files = {
        "METADATA": "Metadata-Version: 2.1\\nName: demo\\nVersion: 1\\nProvides-Extra: heic\\n",
        "WHEEL": "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(f"{directory}/demo-1-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(f"demo-1.dist-info/{name}", text)
    return "demo-1-py3-none-any.whl"
"""


@pytest.fixture
def machine(machine):
    (machine.project / "pyproject.toml").write_text(PYPROJECT)
    (machine.project / "backend.py").write_text(BACKEND)
    machine.add_real_python()
    return machine


def install_project(machine, *arguments):
    result = machine.run_make("install", *arguments)
    assert result.returncode == 0, result.stderr
    assert list(machine.venv.glob("lib/*/site-packages/demo-1.dist-info"))
    assert not list(machine.project.glob("*backup"))
    return result.stdout


def test_install_recovers_from_unsupported_python_and_interruptions(machine):
    previous_python = machine.add_python("3.15", machine.venv / "bin/python")
    previous_script = previous_python.read_text()
    (machine.venv / "pyvenv.cfg").touch()

    assert machine.run_make("install", FAULT="kill").returncode == -9
    assert previous_python.is_symlink()  # of the incomplete replacement
    assert machine.run_make("install", FAULT="error").returncode == 2
    assert previous_python.read_text() == previous_script
    assert "Installing for the CPU" in install_project(machine)

    sentinel = machine.venv / "sentinel"
    sentinel.touch()
    assert machine.run_make("install", "EXTRAS=heic", FAULT="error").returncode == 2
    assert install_project(machine) == ""
    assert sentinel.exists()

    assert machine.run_make("install", "EXTRAS=heic", FAULT="kill").returncode == -9
    assert "Installing" in machine.run_dry_install().stdout


def test_gpu_install_runs_pip_for_corrected_version_only(machine):
    machine.add_gpu(580)
    python = machine.add_python("3.12", machine.venv / "bin/python")
    # Logs each pip command, and fails the one for a release that does not exist.
    pip_script = 'echo "$*" >>"$HOME/pip.log"; case "$*" in *10.30*) exit 1;; esac; exit'
    python.write_text(python.read_text().replace("*) exec", f"*) {pip_script}; exec"))
    assert machine.run_make("install", "TENSORRT=10.30").returncode == 2
    assert machine.run_make("install", "TENSORRT=10.3").returncode == 0

    *_, project, tensorrt = (machine.project.parent / "pip.log").read_text().splitlines()
    assert project.endswith("--constraint=deploy/constraints/gpu-cu12.txt --editable=.[gpu-cu12]")
    assert tensorrt.endswith("--no-cache-dir tensorrt-cu12==10.3.*")


def test_environment_sees_system_packages_for_system_tensorrt(machine):
    machine.add_gpu(535)
    python = machine.add_python("3.10", has_tensorrt=True, tensorrt_version="10.3.0")
    python.write_text(python.read_text().replace("*) exec", '*) echo "python $*"; exit 1; exec'))
    assert "python -m venv --system-site-packages" in machine.run_make("install").stdout


def test_install_preserves_unrelated_directory(machine):
    machine.venv.mkdir()
    (machine.venv / "notes.txt").touch()
    assert "is not a virtual environment" in machine.run_make("install").stderr
    assert (machine.venv / "notes.txt").exists()


def test_make_finds_python_when_shim_fails_inside_project(machine):
    (machine.bin_directory / "python3").rename(machine.bin_directory / "global")
    machine.add_script("python3", 'test ! -e .python-version && exec global "$@"')
    assert "TENSORRT=0 is not a supported" in machine.run_make("install", "TENSORRT=0").stderr


def test_make_without_python_prints_uv_command(machine):
    (machine.bin_directory / "python3").unlink()
    assert "astral.sh/uv/install.sh | sh" in machine.run_make("install").stderr
