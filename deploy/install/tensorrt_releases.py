"""Which packages, CUDA and Python each TensorRT release needs, as NVIDIA publishes them."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass

from . import InstallError, format_version, parse_version
from .gpu import TURING, Gpu

LATEST = (11, 4, 0, 106)
LAST_FOR_VOLTA, LAST_FOR_PASCAL = (10, 4), (8, 6)
VOLTA = (7, 0)
FIRST_FOR_CUDA_13 = (10, 13, 2)
FIRST_WITH_BUILD_NUMBER = (10, 8)  # the library 10.3.0.26 is the package 10.3.0
# The first release with bindings for each Python.
FIRST_FOR_PYTHON = {
    (3, 10): (8, 6),
    (3, 11): (8, 6, 1),
    (3, 12): (10,),
    (3, 13): (10, 9),
    (3, 14): (11, 1),
}


@dataclass(frozen=True)
class Release:
    """A partial version, such as 10.13, means the newest release that starts with it."""

    version: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> Release:
        version = parse_version(text)
        is_valid = re.fullmatch(r"\d+(\.\d+){0,3}(\.post\d+)?", text.strip())
        if not (is_valid and (version[:2] == (8, 6) or version >= (10,))):
            raise InstallError(
                f"TENSORRT={text} is not a supported version. Use 8.6, or 10.0 or later, "
                f"as in TENSORRT={format_version(LATEST)}."
            )
        return cls(version if version >= FIRST_WITH_BUILD_NUMBER else version[:3])

    @classmethod
    def get_default(cls, gpu: Gpu) -> Release:
        if gpu.compute_capability >= TURING:
            return cls(LATEST)
        return cls(LAST_FOR_VOLTA if gpu.compute_capability >= VOLTA else LAST_FOR_PASCAL)

    def __str__(self) -> str:
        return format_version(self.version)

    @property
    def max_python(self) -> tuple[int, ...]:
        return max(python for python, first in FIRST_FOR_PYTHON.items() if self._is_at_least(first))

    @property
    def max_cuda_major(self) -> int:
        return 13 if self._is_at_least(FIRST_FOR_CUDA_13) else 12

    def matches_version(self, installed_version: tuple[int, ...]) -> bool:
        return installed_version[: len(self.version)] == self.version

    def get_requirements(self, cuda_major: int) -> tuple[str, ...]:
        """In the order of installation."""
        if self._is_at_least((10,)):
            return (f"tensorrt-cu{cuda_major}=={self}.*",)
        # 8.6 links to cuDNN 8, but its metadata accepts any version.
        return ("nvidia-cudnn-cu12<9", f"tensorrt=={self}.*")

    def _is_at_least(self, version: tuple[int, ...]) -> bool:
        return (*self.version, sys.maxsize) >= version
