"""Real pretrained models, by name and with no wrapper. Run with `pytest -m pretrained`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.datasets import load_sample_images

import bnnkit as bk

pytestmark = pytest.mark.pretrained

RESNET = "microsoft/resnet-50"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TAGGER = "dslim/bert-base-NER"
ROWS, PROBE_ROWS = 64, 64  # Checks of the model and the data run the net on a few rows each.

REOPEN = """
import json, sys, safetensors.torch, transformers, bnnkit as bk
kind, name, folder = sys.argv[1:]
net = getattr(transformers, kind).from_pretrained(name)
x = safetensors.torch.load_file(f"{folder}/x.safetensors")
results = (bk.load(f"{folder}/{method}.safetensors", net) for method in ("laplace", "sgmcmc"))
print(json.dumps([result.predict(x, draws=8, seed=0).probs.tolist() for result in results]))
"""


def reviews(transformers):
    good = ["wonderful", "moving", "superb", "delightful"]
    bad = ["dreadful", "boring", "awful", "clumsy"]
    things = ["film", "plot", "acting", "score", "script", "ending", "cast", "first half"]
    texts = [f"The {thing} was {word}." for thing in things for word in good + bad]
    x = transformers.AutoTokenizer.from_pretrained(DISTILBERT)(
        texts, padding=True, return_tensors="pt", return_token_type_ids=False
    )
    return x, torch.tensor([1] * 4 + [0] * 4).repeat(len(things))


def photos(net):
    """Crops of scikit-learn's two photographs, labelled by the net itself."""
    whole = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    corners = [(top, left) for top in range(0, 40, 10) for left in range(60, 220, 20)]
    crops = [whole[..., top : top + 384 : 3, left : left + 384 : 3] for top, left in corners]
    x = {"pixel_values": (torch.cat(crops) - 0.45) / 0.225}
    with torch.no_grad():
        return x, net(**x).logits.argmax(1)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("AutoModelForSequenceClassification", DISTILBERT),
        ("AutoModelForImageClassification", RESNET),
    ],
)
def test_laplace_and_the_sampler_over_the_head(kind, name, tmp_path):
    import safetensors.torch
    import transformers

    net = getattr(transformers, kind).from_pretrained(name)
    x, y = reviews(transformers) if name == DISTILBERT else photos(net)
    with torch.no_grad():
        before = net(**x).logits
    calls = []
    first_layer = next(m for m in net.modules() if not any(m.children()))
    first_layer.register_forward_hook(lambda layer, inputs, output: calls.append(len(output)))

    def once_a_row(result):
        assert sum(calls) <= ROWS + PROBE_ROWS
        calls.clear()
        return result

    head = {"classifier.*": bk.priors.Gaussian(0.02, center="net"), "*": None}
    schedule = bk.schedules.Cyclical(2, 10)
    results = {
        "laplace": once_a_row(
            bk.guides.laplace(bk.lift(net), (x, y), subset="last_layer", progress=False)
        ),
        "sgmcmc": once_a_row(
            bk.sgmcmc(
                bk.lift(net, head), (x, y), chains=2, schedule=schedule, seed=0, progress=False
            )
        ),
    }
    few = {key: values[:4].contiguous() for key, values in x.items()}
    expected = []
    for method, result in results.items():
        prediction = once_a_row(result.predict(x, draws=20, seed=0))
        assert (prediction.probs.argmax(1) == y).float().mean() > 0.8
        assert prediction.epistemic.max() > 0
        result.save(tmp_path / f"{method}.safetensors")
        expected.append(result.predict(few, draws=8, seed=0).probs)
        calls.clear()
    with torch.no_grad():
        assert torch.equal(net(**x).logits, before)

    safetensors.torch.save_file(few, tmp_path / "x.safetensors")
    command = [sys.executable, "-c", REOPEN, kind, name, tmp_path]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    torch.testing.assert_close(torch.tensor(json.loads(printed)), torch.stack(expected))


def test_a_token_tagger_with_ragged_batches(tmp_path):
    import transformers

    net = transformers.AutoModelForTokenClassification.from_pretrained(TAGGER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TAGGER)
    ends = ["", " today", " since last spring", " with two old friends from school"]
    items = []
    for text in (f"{who} lives in Paris{end}." for who in ("Anna", "Peter") for end in ends):
        item = tokenizer(text)
        tags = {"Anna": "B-PER", "Peter": "B-PER", "Paris": "B-LOC"}
        labels = [net.config.label2id[tags.get(word, "O")] for word in item.tokens()[1:-1]]
        items.append({**item, "labels": [-100, *labels, -100]})
    collate = transformers.DataCollatorForTokenClassification(tokenizer)
    loader = torch.utils.data.DataLoader(items, batch_size=3, collate_fn=collate)
    head = bk.lift(net, {"classifier.*": bk.priors.Gaussian(0.02, center="net"), "*": None})
    options = {"seed": 0, "progress": False}
    x = tokenizer(["Maria flew to Berlin."], return_tensors="pt")
    for posterior in (
        bk.guides.laplace(bk.lift(net), loader, subset="last_layer", **options),
        bk.sgmcmc(head, loader, chains=2, schedule=bk.schedules.Cyclical(2, 10), **options),
    ):
        assert bk.diagnose(posterior, loader).metrics["accuracy"] == 1
        prediction = posterior.predict(x, seed=0)
        found = [net.config.id2label[int(label)] for label in prediction.labels[0, 1:-1]]
        assert found == ["B-PER", "O", "O", "B-LOC", "O"]
        posterior.save(tmp_path / "tagger")
        assert bk.load(tmp_path / "tagger", net).predict(x, seed=0).probs.equal(prediction.probs)
