"""The kernel is built once for each source, compiler and processor."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from bnnkit.gradients.native import build


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """The compiler's runs on a stand-in for the kernel, with an empty cache."""
    (tmp_path / "kernel.cpp").write_text('extern "C" int answer() { return 1; }')
    monkeypatch.setattr(build, "_SOURCES", tmp_path)
    monkeypatch.setattr(build, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(build, "_library", build._library.__wrapped__)  # as in a new process
    seen, run = [], subprocess.run

    def spy(command, **options):
        seen.extend([command] * ("-shared" in command))
        return run(command, **options)

    monkeypatch.setattr(subprocess, "run", spy)
    return seen


def test_only_another_source_or_compiler_is_built_again(builds, tmp_path, monkeypatch):
    assert (build.library().answer(), build.library().answer(), len(builds)) == (1, 1, 1)
    (tmp_path / "kernel.cpp").write_text('extern "C" int answer() { return 2; }')
    assert (build.library().answer(), len(builds)) == (2, 2)
    monkeypatch.setenv("CXX", "c++ -O1")
    assert (build.library().answer(), len(builds)) == (2, 3)


def test_one_command_on_another_processor_has_another_key(builds, monkeypatch):
    key = build._key(["c++"], "kernel.cpp")
    monkeypatch.setattr(build, "_run", lambda *command: b"#define __AVX2__ 1")
    assert build._key(["c++"], "kernel.cpp") != key


def test_builds_at_the_same_time_leave_one_whole_file(builds, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: build.library().answer(), range(4))) == [1] * 4
    builds.clear()
    assert (build.library().answer(), builds) == (1, [])
    assert len(list((tmp_path / "cache" / "kernels").iterdir())) == 1


def test_a_cut_file_is_built_again(builds, tmp_path):
    build.library()
    [file] = (tmp_path / "cache" / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:3000])
    assert (build.library().answer(), build.library().answer(), len(builds)) == (1, 1, 2)


def test_an_unwritable_cache_only_costs_time(builds, tmp_path):
    (tmp_path / "cache").touch()
    assert (build.library().answer(), build.library().answer(), len(builds)) == (1, 1, 2)


def test_a_compiler_may_have_spaces_in_its_path(builds, tmp_path, monkeypatch):
    compiler = tmp_path / "my c++"
    compiler.write_text(f'#!/bin/sh\nexec {shutil.which("c++")} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    assert build.library().answer() == 1


def test_backslashes_are_kept():
    assert build._words(r"C:\tools\g++.exe -m64") == [r"C:\tools\g++.exe", "-m64"]
    assert build._words(r'"C:\my tools\g++.exe" -m64') == [r"C:\my tools\g++.exe", "-m64"]


@pytest.mark.parametrize("compiler", ['"g++', "no-such-compiler", "false", " "])
def test_an_unusable_compiler_is_named(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(build.BuildError, match=compiler.replace("+", r"\+")):
        build.library()
