"""A seeded fuzz of the file reader: a damaged file is refused, or gives the right result."""

import json
import random
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import bnnkit as bk
from bnnkit import files
from bnnkit.storage import checkpoint_files
from tests.checkpoints.runs import assert_same, fit, sample, swag, train
from tests.fixtures.write import build, summary
from tests.lab import problems

FIXTURES = Path(__file__).parents[1] / "fixtures"
NEWEST = FIXTURES / f"version_{files.FORMAT_VERSION}"
KINDS = "samples regression ensemble mc_dropout laplace swag mean_field low_rank rank1 calibration"
ODD_VALUES = [None, 0, -1, 10**12, 0.5, "", "text", [], [0], {}, True]


def flipped(content, rng):
    at = rng.randrange(len(content))
    return content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]


def zeroed(content, rng):
    start, stop = sorted(rng.sample(range(len(content) + 1), 2))
    return content[:start] + bytes(stop - start) + content[stop:]


def cut(content, rng):
    start, stop = sorted(rng.sample(range(len(content) + 1), 2))
    return content[:start] + rng.choice([b"", content[stop:]])


def _edit(value, rng):
    """Rename, drop or replace one entry, at any depth."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.75:
        return _edit(value[key], rng)
    way = rng.randrange(3)
    if way == 0:
        value[key] = rng.choice(ODD_VALUES)
    elif way == 1 or isinstance(value, list):
        del value[key]
    else:
        value[f"{key}x"] = value.pop(key)
    return value


def edited(content, rng):
    """The header or the table, in a file that is valid JSON and of the right length."""
    start = 8 + int.from_bytes(content[:8], "little")
    table = json.loads(content[8:start])
    if (way := rng.random()) < 0.6:
        _edit(header := json.loads(table["__metadata__"]["header"]), rng)
        table["__metadata__"]["header"] = json.dumps(header)
    else:
        _edit(table["__metadata__"] if way < 0.8 else table, rng)
    text = json.dumps(table).encode()
    return len(text).to_bytes(8, "little") + text + content[start:]


def damaged_copies(source, path, count, ways=(flipped, zeroed, cut, edited)):
    content, rng = source.read_bytes(), random.Random(source.name)
    for damage in ways * count:
        path.write_bytes(damage(content, rng))
        yield damage.__name__


def result_of(path):
    loaded = bk.load(path, build())
    return loaded([[0.3, 0.7]]).tolist() if "calibration" in path.name else summary(loaded)


def refusal_of(call):
    try:
        return call(), None
    except ValueError as error:
        return None, str(error)


@pytest.mark.parametrize("kind", KINDS.split())
def test_a_damaged_result_is_refused_by_name(kind, tmp_path):
    source = NEWEST / f"{kind}.safetensors"
    expected, path, refused = result_of(source), tmp_path / source.name, 0
    for way in damaged_copies(source, path, 50):
        found, refusal = refusal_of(lambda: result_of(path))
        assert str(path) in refusal if refusal else found == expected, way
        refused += refusal is not None
    assert refused > 180


@pytest.mark.parametrize("kind", KINDS.split())
def test_an_edited_file_of_version_1_raises_no_raw_error(kind, tmp_path):
    """It has no checksum, so an edit that leaves a valid file cannot be seen."""
    source, net = FIXTURES / f"version_1/{kind}.safetensors", build()
    path = tmp_path / source.name
    outcomes = [
        refusal_of(lambda: bk.load(path, net))[1]
        for _ in damaged_copies(source, path, 10, (cut, edited, edited))
    ]
    assert sum(outcome is not None for outcome in outcomes) > 10


@pytest.mark.parametrize("run", [sample, fit, train, swag])
def test_a_damaged_checkpoint_is_refused_and_left_alone(run, tmp_path):
    source, path = tmp_path / "whole", tmp_path / "run"
    expected = run(checkpoint=source)
    for way in damaged_copies(source, path, 10):
        content = path.read_bytes()
        found, refusal = refusal_of(lambda: run(checkpoint=path))
        if refusal is None:
            assert_same(found, expected)
        else:
            assert str(path) in refusal, way
            assert path.read_bytes() == content


def test_a_damaged_part_of_a_checkpoint_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_files, "_PART_BYTES", 100)
    sample(checkpoint=tmp_path / "run")
    part = min((tmp_path / "run.draws").iterdir())
    part.write_bytes(part.read_bytes()[:-40] + bytes(40))
    with pytest.raises(ValueError, match=f"{part.name} is damaged.*checksum"):
        sample(checkpoint=tmp_path / "run")


@pytest.mark.parametrize("lazy_above", [0, 2**28])
def test_the_checksum_outlives_another_writer_but_not_another_value(
    lazy_above, tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "_LAZY_BYTES", lazy_above)
    path = Path(shutil.copy(NEWEST / "samples.safetensors", tmp_path))
    expected, tensors = result_of(path), safetensors.torch.load(path.read_bytes())
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    path.write_bytes(safetensors.torch.save(tensors, metadata))
    assert result_of(path) == expected
    for changed in ({"format_version": "1"}, {"checksum": ""}):
        path.write_bytes(safetensors.torch.save(tensors, metadata | changed))
        with pytest.raises(ValueError, match="checksum"):
            result_of(path)
    tensors["state/weights/5.bias"] = torch.zeros_like(tensors["state/weights/5.bias"])
    path.write_bytes(safetensors.torch.save(tensors, metadata))
    with pytest.raises(ValueError, match="checksum"):
        result_of(path)


def test_an_edited_or_misplaced_cell_runs_again(tmp_path):
    expected = problems.results(problems.sweep(out=tmp_path))
    first, second = (tmp_path / "cells").iterdir()
    record = json.loads(first.read_text())
    record["metrics"]["nll"] /= 2
    for content in (json.dumps(record), second.read_text()):
        first.write_text(content)
        with pytest.warns(UserWarning, match="is damaged"):
            assert problems.results(problems.sweep(out=tmp_path)).equals(expected)
