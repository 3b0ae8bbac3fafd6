"""Compile the kernel for this processor, once per process."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

_FLAGS = "-std=c++17 -O2 -ftree-vectorize -march=native -ffp-contract=fast -fno-math-errno"


class BuildError(Exception):
    """There is no C++ compiler, or it failed."""


def library() -> ctypes.CDLL:
    return _build(os.environ.get("CXX", "c++"))


@functools.cache
def _build(compiler: str) -> ctypes.CDLL:
    # Not kept on disk: a home folder may be shared by machines with different processors.
    with tempfile.TemporaryDirectory(prefix="bnnkit-", ignore_cleanup_errors=True) as folder:
        source, built = Path(__file__).with_name("kernel.cpp"), Path(folder, "kernel.so")
        command = [
            *shlex.split(compiler),
            *_FLAGS.split(),
            "-shared",
            "-fPIC",
            str(source),
            "-o",
            str(built),
        ]
        try:
            subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)
            return ctypes.CDLL(str(built))
        except (OSError, subprocess.CalledProcessError) as error:
            raise BuildError(f"the C++ compiler {compiler!r} is missing or failed") from error
