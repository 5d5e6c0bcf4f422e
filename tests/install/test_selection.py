"""Which interpreter and which packages the installer selects."""

import re
from pathlib import Path

import pytest

from deploy.install import format_version
from deploy.install.interpreters import MAX_PYTHON, MIN_PYTHON

ROOT = Path(__file__).parents[2]
PYTHON_VERSIONS = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
TENSORRT_8 = "planserve[gpu-cu12] nvidia-cudnn-cu12<9 tensorrt==8.6.*"


def get_selection(machine, *arguments):
    """The Python version and the packages."""
    result = machine.run_dry_install(*arguments)
    assert result.returncode == 0, result.stderr
    return re.search(r"interpreter: Python (\S+).*\n +packages: (.*)", result.stdout).groups()


def get_error(machine, *arguments):
    result = machine.run_dry_install(*arguments)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    return result.stderr


@pytest.fixture
def all_pythons(machine):
    for version in PYTHON_VERSIONS:
        machine.add_python(version)


def test_supported_python_versions_match_project_files():
    upper_bound = format_version((3, MAX_PYTHON[1] + 1))
    requirement = f'requires-python = ">={format_version(MIN_PYTHON)},<{upper_bound}"'
    assert requirement in (ROOT / "pyproject.toml").read_text()
    assert (ROOT / ".python-version").read_text() == f"{format_version(MAX_PYTHON)}\n"
    assert f"BASE_IMAGE=python:{format_version(MAX_PYTHON)}-" in (ROOT / "Dockerfile").read_text()


@pytest.mark.parametrize(
    ("driver", "tensorrt", "python", "packages"),
    [
        (535, "8.6", "3.11", TENSORRT_8),
        (535, "10.3", "3.12", "planserve[gpu-cu12] tensorrt-cu12==10.3.*"),
        (535, "10.16", "3.13", "planserve[gpu-cu12] tensorrt-cu12==10.16.*"),
        (535, "", "3.14", "planserve[gpu-cu12] tensorrt-cu12==11.4.0.106.*"),
        (580, "8.6", "3.11", TENSORRT_8),
        (580, "10.3", "3.12", "planserve[gpu-cu12] tensorrt-cu12==10.3.*"),
        (580, "10.16", "3.13", "planserve[gpu-cu13] tensorrt-cu13==10.16.*"),
        (580, "", "3.14", "planserve[gpu-cu13] tensorrt-cu13==11.4.0.106.*"),
        (610, "8.6", "3.11", TENSORRT_8),
        (610, "10.3", "3.12", "planserve[gpu-cu12] tensorrt-cu12==10.3.*"),
        (610, "10.16", "3.13", "planserve[gpu-cu13] tensorrt-cu13==10.16.*"),
        (610, "", "3.14", "planserve[gpu-cu13] tensorrt-cu13==11.4.0.106.*"),
    ],
)
@pytest.mark.usefixtures("all_pythons")
def test_selection_follows_driver_and_tensorrt(machine, driver, tensorrt, python, packages):
    machine.add_gpu(driver)
    assert get_selection(machine, f"--tensorrt={tensorrt}") == (python, packages)


@pytest.mark.parametrize(
    ("tensorrt", "python", "requirement"),
    [
        ("8.6.0.12", "3.10", "tensorrt==8.6.0.*"),
        ("8.6.1.6", "3.11", "tensorrt==8.6.1.*"),
        ("10.3.0.26", "3.12", "tensorrt-cu12==10.3.0.*"),
        ("10.7.0.post1", "3.12", "tensorrt-cu12==10.7.0.*"),
        ("10.8.0.43", "3.12", "tensorrt-cu12==10.8.0.43.*"),
        ("10.9.0.34", "3.13", "tensorrt-cu12==10.9.0.34.*"),
        ("10.13.0", "3.13", "tensorrt-cu12==10.13.0.*"),
        ("10.13.2", "3.13", "tensorrt-cu13==10.13.2.*"),
        ("10.13", "3.13", "tensorrt-cu13==10.13.*"),
        ("10", "3.13", "tensorrt-cu13==10.*"),
        ("11.0.0.114", "3.13", "tensorrt-cu13==11.0.0.114.*"),
        ("11.1", "3.14", "tensorrt-cu13==11.1.*"),
    ],
)
@pytest.mark.usefixtures("all_pythons")
def test_selection_matches_published_releases(machine, tensorrt, python, requirement):
    version, packages = get_selection(machine, "--cuda=13", f"--tensorrt={tensorrt}")
    assert (version, packages.split()[-1]) == (python, requirement)


@pytest.mark.parametrize(
    ("capability", "packages"),
    [(61, TENSORRT_8), (70, "planserve[gpu-cu12] tensorrt-cu12==10.4.*")],
    ids=["pascal", "volta"],
)
@pytest.mark.usefixtures("all_pythons")
def test_gpu_before_turing_gets_last_compatible_release(machine, capability, packages):
    machine.add_gpu(580, capability)
    assert get_selection(machine)[1] == packages


@pytest.mark.usefixtures("all_pythons")
def test_cpu_selection_states_cause(machine):
    assert get_selection(machine) == ("3.14", "planserve")
    assert "for the CPU, because NVIDIA's driver reports no GPU" in machine.run_dry_install().stdout
    assert "TENSORRT=10.3 needs a GPU" in get_error(machine, "--tensorrt=10.3")


@pytest.mark.parametrize(
    ("gpu", "message"), [({"status": 803}, "CUDA error 803"), ({"driver": 470}, "driver 525")]
)
@pytest.mark.usefixtures("all_pythons")
def test_unusable_driver_stops_install_unless_gpus_are_hidden(machine, gpu, message):
    machine.add_gpu(**gpu)
    assert message in get_error(machine)
    machine.variables["CUDA_VISIBLE_DEVICES"] = ""
    assert get_selection(machine) == ("3.14", "planserve")


@pytest.mark.parametrize("tensorrt", ["latest", "10.x", "9.3", "8.5.3"])
def test_invalid_tensorrt_version_is_rejected(machine, tensorrt):
    assert "Use 8.6, or 10.0 or later" in get_error(machine, "--cuda=13", f"--tensorrt={tensorrt}")


def test_system_tensorrt_takes_priority_over_newer_python(machine):
    machine.add_gpu(535, capability=87)
    machine.add_python("3.14")
    machine.add_python("3.10", has_tensorrt=True, tensorrt_version="10.3.0")
    assert get_selection(machine) == ("3.10", "planserve[gpu-cu12]")
    assert get_selection(machine, "--tensorrt=10.3.0.30") == ("3.10", "planserve[gpu-cu12]")
    assert get_selection(machine, "--tensorrt=11.1")[0] == "3.14"


@pytest.mark.usefixtures("all_pythons")
def test_existing_tensorrt_version_is_kept(machine):
    machine.add_gpu(580)
    (machine.venv / "lib/python3.12/site-packages/tensorrt_cu12-10.3.0.dist-info").mkdir(
        parents=True
    )
    assert get_selection(machine) == ("3.12", "planserve[gpu-cu12] tensorrt-cu12==10.3.0.*")
    machine.add_python(
        "3.11", machine.venv / "bin/python", has_tensorrt=True, tensorrt_version="10.3.0"
    )
    assert get_selection(machine)[0] == "3.11"
    assert "tensorrt" not in get_selection(machine)[1]
    assert get_selection(machine, "--tensorrt=10.16")[0] == "3.13"


@pytest.mark.parametrize(
    ("package", "has_gpu"), [("tensorrt_cu12-10.3.0", False), ("tensorrt_rtx_cu13-1.6.1.120", True)]
)
@pytest.mark.usefixtures("all_pythons")
def test_install_rejects_loss_of_tensorrt(machine, package, has_gpu):
    if has_gpu:
        machine.add_gpu()
    (machine.venv / f"lib/python3.12/site-packages/{package}.dist-info").mkdir(parents=True)
    assert f"would remove its TensorRT {package.partition('-')[2]}" in get_error(machine)


def test_pyenv_version_is_found_without_working_shim(machine):
    machine.add_python("3.15", "python3")
    machine.add_script("python3.12", "exit 127")
    machine.add_python("3.12", "../.pyenv/versions/3.12.1/bin/python3.12")
    assert get_selection(machine)[0] == "3.12"
    assert get_selection(machine, "--python=python3.12")[0] == "3.12"


def test_incompatible_python_error_names_required_versions(machine):
    machine.add_python("3.15")
    machine.add_python("3.14")
    machine.add_python("3.13", has_wheels=False)
    assert "needs CPython 3.10 to 3.14, not Python 3.15" in get_error(
        machine, "--python=python3.15"
    )
    assert "PYTHON=python3.12 does not run" in get_error(machine, "--python=python3.12")
    message = get_error(machine, "--cuda=13", "--tensorrt=10.16")
    assert "TensorRT 10.16 needs CPython 3.10 to 3.13" in message
    assert "astral.sh/uv/install.sh" in message


def test_python_without_ensurepip_error_names_debian_package(machine):
    machine.add_python("3.12", has_ensurepip=False)
    assert "apt install python3.12-venv" in get_error(machine)


def test_uv_installs_missing_python(machine):
    machine.add_python("3.15", "python3")
    managed_python = machine.add_python("3.12", "../managed/python")
    machine.add_script(
        "../.local/bin/uv",
        f"""case "$*" in
            "python install 3.12") : >"$HOME/installed";;
            "python find "*" 3.12") test -e "$HOME/installed" && echo '{managed_python}';;
            *) exit 2;;
        esac""",
    )
    assert get_selection(machine, "--cuda=13", "--tensorrt=10.3")[0] == "3.12"
