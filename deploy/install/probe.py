"""Prints, as JSON, the properties of the interpreter that runs it."""

import json
import os
import sys
import sysconfig
from importlib import metadata
from importlib.util import find_spec


def get_tensorrt_version() -> str:
    """Empty for TensorRT-RTX. Importing TensorRT instead would take seconds, and a driver."""
    for name in ("tensorrt", "tensorrt-cu12", "tensorrt-cu13"):
        for distribution in metadata.distributions(name=name):
            return distribution.version
    return ""


if __name__ == "__main__":
    is_free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
    properties = {
        "path": os.path.realpath(sys.executable),  # of the base interpreter, in an environment
        "version": "{}.{}".format(*sys.version_info),
        "has_wheels": sys.implementation.name == "cpython" and not is_free_threaded,
        "has_pip": bool(find_spec("pip")),
        "has_ensurepip": bool(find_spec("ensurepip")),
        "has_tensorrt": any(map(find_spec, ("tensorrt", "tensorrt_rtx"))),
        "tensorrt_version": get_tensorrt_version(),
    }
    print(json.dumps(properties))
