"""Creates planserve's virtual environment, for the Makefile and the Dockerfile.

It runs before any dependency exists, so it uses only the standard library of Python 3.8.
"""

from __future__ import annotations

from itertools import takewhile
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parents[2]


class InstallError(Exception):
    """The installation cannot proceed. The message gives the cause and the fix."""


def parse_version(text: str) -> tuple[int, ...]:
    """The leading numbers of a version: (10, 7, 0) for `10.7.0.post1`."""
    return tuple(map(int, takewhile(str.isdecimal, text.strip().split("."))))


def format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
