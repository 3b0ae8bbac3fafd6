"""Files of every format version still open, and still mean the same."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import bnnkit as bk
from bnnkit.files import FORMAT_VERSION, read_stored
from bnnkit.storage.identity import differences
from tests.fixtures.write import RESUMABLE, build, checkpointed, resumable, summary

FOLDERS = [Path(__file__).parent / f"fixtures/version_{v + 1}" for v in range(FORMAT_VERSION)]
POSTERIORS = "samples regression ensemble mc_dropout laplace swag mean_field low_rank rank1"


def expected(folder, name):
    return torch.tensor(json.loads((folder / "expected.json").read_text())[name])


pytestmark = pytest.mark.filterwarnings("ignore:The stored run used Python")


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
class TestStoredFiles:
    @pytest.mark.parametrize("name", POSTERIORS.split())
    def test_a_posterior_predicts_what_it_did(self, folder, name):
        found = torch.tensor(summary(bk.load(folder / f"{name}.safetensors", build())))
        torch.testing.assert_close(found, expected(folder, name), rtol=1e-3, atol=1e-3)

    def test_a_calibration_maps_as_it_did(self, folder):
        found = bk.load(folder / "calibration.safetensors")(torch.tensor([[0.3, 0.7]]))
        torch.testing.assert_close(found, expected(folder, "calibration"))

    def test_a_checkpoint_can_be_extended(self, folder, tmp_path):
        path = shutil.copy(folder / "checkpoint.safetensors", tmp_path)
        longer = checkpointed(path, cycles=4).weights
        earlier = bk.load(folder / "samples.safetensors", build()).weights
        assert longer["5.bias"].shape == (2, 3, 2)
        torch.testing.assert_close({name: w[:, :2] for name, w in longer.items()}, earlier)
        with pytest.raises(ValueError, match="is a checkpoint"):
            bk.load(path, build())


def test_a_checkpoint_survives_the_way_another_torch_prints_a_norm_layer():
    old = {"layer/1": "LayerNorm((4,), eps=1e-05, elementwise_affine=True)"}
    new = {"layer/1": "LayerNorm((4,), eps=1e-05, elementwise_affine=True, bias=True)"}
    assert differences(old, new) == differences(new, old) == []
    assert differences(old, {"layer/1": new["layer/1"].replace("1e-05", "0.1")})


@pytest.mark.filterwarnings("ignore:Only the 3 stored draws")
@pytest.mark.parametrize("name", RESUMABLE)
@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
def test_an_unfinished_run_goes_on_to_the_same_result(folder, name, tmp_path):
    path = shutil.copy(folder / f"unfinished/{name}.safetensors", tmp_path)
    assert not read_stored(path).header["is_finished"]
    found = torch.tensor(summary(resumable(name, path)))
    torch.testing.assert_close(found, expected(folder, f"resumed {name}"), rtol=1e-3, atol=1e-3)
