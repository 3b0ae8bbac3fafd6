"""Compile the kernel for this processor, and keep it in the user's cache folder."""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from bnnkit.files import write_atomically
from bnnkit.gradients.declining import DeclinedError

_FLAGS = "-std=c++17 -O2 -ftree-vectorize -march=native -ffp-contract=fast -fno-math-errno -fPIC"
_SOURCES = Path(__file__).parent


class BuildError(DeclinedError):
    """There is no C++ compiler, or it failed."""


@contextmanager
def noting_build_errors(notes: list[str]) -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        notes.append(f"{error}. Install one, or set CXX to it")
        raise


def library(source: str = "kernel.cpp") -> ctypes.CDLL:
    compiler = _compiler()
    try:
        return _library(compiler, source)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise BuildError(f'the C++ compiler "{compiler}" is missing or failed') from error


def has_compiler() -> bool:
    """Whether there seems to be one, without the wait for a build."""
    try:
        return shutil.which(_words(_compiler())[0]) is not None
    except (ValueError, IndexError):
        return False


def _compiler() -> str:
    return os.environ.get("CXX") or "c++"


@functools.cache
def _library(compiler: str, source: str) -> ctypes.CDLL:
    command = [*_words(compiler), *_FLAGS.split()]
    cached = user_cache_path("bnnkit") / "kernels" / f"{_key(command, source)}.so"
    with suppress(OSError):  # not built yet, or the cache is out of reach
        content = cached.read_bytes()
        if content == _with_checksum(content[:-32]):  # Loading a cut file would kill the process.
            return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory(prefix="bnnkit-", ignore_cleanup_errors=True) as folder:
        built = Path(folder, "kernel.so")
        _run(*command, "-shared", str(_SOURCES / source), "-o", str(built))
        with suppress(OSError, RuntimeError):  # The latter is a user with no home.
            write_atomically(cached, _with_checksum(built.read_bytes()))
        return ctypes.CDLL(str(built))


def _words(compiler: str) -> list[str]:
    """A path may hold spaces, and Windows' backslashes escape nothing."""
    return [compiler] if shutil.which(compiler) else shlex.split(compiler.replace("\\", "\\\\"))


def _key(command: list[str], source: str) -> str:
    """The predefined macros name the compiler's version and the processor's instructions."""
    macros = sorted(_run(*command, "-dM", "-E", "-x", "c++", "-").splitlines())
    sources = [path.read_bytes() for path in sorted(_SOURCES.rglob("*.[ch]pp"))]
    return hashlib.sha256(repr((command, macros, sources, source)).encode()).hexdigest()[:32]


def _with_checksum(content: bytes) -> bytes:
    return content + hashlib.sha256(content).digest()


def _run(*command: str) -> bytes:
    return subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL).stdout
