import errno
import re
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

import bnnkit as bk
from tests.checkpoints.runs import (
    Constant,
    Counter,
    Cyclical,
    assert_same,
    data,
    fit,
    jitter,
    model,
    sample,
    swag,
    train,
)

X, Y = data()


class Functional(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x):
        return self.activation(x)


def with_first_layer_fixed(value):
    net = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    for tensor in net[0].parameters():
        nn.init.constant_(tensor, value).requires_grad_(False)
    return bk.lift(net)


def assert_refused(path, words, run):
    content = path.read_bytes()
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{re.escape(words)}"):
        run(checkpoint=path)
    assert path.read_bytes() == content


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    path = tmp_path_factory.mktemp("finished") / "run.safetensors"
    sample(checkpoint=path)
    return path


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("chains is 2 there and 3 here", {"chains": 3}),
        ("temperature is 1.0 there and 0.5 here", {"temperature": 0.5}),
        ("lr is 0.01 there and None here", {"lr": None}),
        ("mass is None there", {"mass": 2.0}),
        ("seed is 0 there and 1 here", {"seed": 1}),
        ("batch_size is 10 there and 15 here", {"batch_size": 15}),
        ("metropolis is False there", {"metropolis": True}),
        ("augment is None there and jitter here", {"augment": jitter}),
        ("compile is False there", {"compile": "auto"}),
        ("init is fresh there and net here", {"init": "net"}),
        ("epochs is 3 there and 4 here", {"schedule": Cyclical(3, 4, burn_in=1)}),
        ("schedule is Cyclical there and Constant here", {"schedule": Constant(9)}),
        ("rows is 30 there and 29 here", {"rows": (X[1:], Y[1:])}),
        ("the data's input", {"rows": (X.index_fill(0, torch.tensor(29), 0.0), Y)}),
        ("the data's targets", {"rows": (X, Y.flip(0))}),
        ("layer 1 is Tanh() there and ReLU() here", {"bnn": model(nn.ReLU())}),
        ("0.weight is [4, 3] there and [5, 3] here", {"bnn": model(width=5)}),
        ("the prior of 0.weight is Gaussian", {"bnn": model(prior=bk.priors.Laplace())}),
    ],
)
def test_another_run_is_refused_by_what_differs(finished, words, change):
    assert_refused(finished, words, partial(sample, **change))


@pytest.mark.parametrize(
    ("words", "first", "second"),
    [
        ("bk.sgmcmc wrote it, not bk.svi", sample, fit),
        ("guide is", fit, partial(fit, guide=bk.guides.low_rank)),
        ("kl_weight is 1.0 there", fit, partial(fit, kl_weight=0.5)),
        ("epochs is 7 there and 8 here", train, partial(train, epochs=8)),
        ("optimizer is adam there", train, partial(train, optimizer="sgd")),
        ("rank is 2 there and 3 here", swag, partial(swag, rank=3)),
        ("the starting weights", swag, partial(swag, bk.lift(nn.Sequential(nn.Linear(3, 2))))),
        (
            "the net computes other outputs",
            partial(sample, model(Functional(torch.tanh))),
            partial(sample, model(Functional(torch.relu))),
        ),
        (
            "0.weight, which is fixed",
            partial(sample, with_first_layer_fixed(0.1)),
            partial(sample, with_first_layer_fixed(0.2)),
        ),
    ],
)
def test_other_differences(path, words, first, second):
    first(checkpoint=path)
    assert_refused(path, words, second)


EDITED = """
class Net(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.1, self.training).clamp(max=1000)

class Own(bk.priors.Gaussian):
    POWER = 2.0

    def scorer(self, std):
        return lambda out, w, alpha: out.sub_(self.POWER / 2 * w / std**2, alpha=alpha)

def augment(x, generator):
    return x + 0.25
"""


@pytest.mark.parametrize("run", [sample, fit, train, swag])
def test_an_edit_that_no_output_shows_is_refused(run, path):
    def edited(old="", new="", **options):
        exec(EDITED.replace(old, new), scope := {"nn": nn, "bk": bk, "__name__": "__main__"})
        return run(model(scope["Net"](), prior=scope["Own"]()), augment=scope["augment"], **options)

    first = edited(checkpoint=path)
    for part, old in [("net", "0.1"), ("net", "1000"), ("prior", "2.0"), ("augment", "0.25")]:
        assert_refused(path, f"the code of the {part}", partial(edited, old, f"{old} / 2"))
    assert_same(edited("class Own", "# A remark\nclass Own", checkpoint=path), first)


def test_a_truncated_or_foreign_file_is_refused_by_name(finished, path):
    whole = finished.read_bytes()
    foreign = safetensors.torch.save({"weight": torch.ones(2)})
    for content in (b"", whole[:5], whole[:200], whole[:-1], b"my only notes", foreign):
        path.write_bytes(content)
        assert_refused(path, "is cut short, or is not a checkpoint", sample)
    sample(checkpoint=finished).save(path)
    assert_refused(path, "holds saved 'samples', not a checkpoint", sample)


@pytest.mark.parametrize("run", [sample, fit, train, swag])
def test_an_unwritable_path_is_refused_before_the_first_step(run, tmp_path):
    (tmp_path / "file").touch()
    counter = Counter()
    for name, words in [("file/run", "cannot be"), ("x" * 300, "cannot be"), ("", "is a folder")]:
        with pytest.raises(ValueError, match=f"checkpoint=.* {words}"):
            run(checkpoint=tmp_path / name, augment=counter)
    with pytest.raises(TypeError, match="checkpoint must be the path of a file, got True"):
        run(checkpoint=True)
    assert counter.count == 0


@pytest.mark.usefixtures("at_every_milestone")
def test_a_full_disk_leaves_the_last_checkpoint_whole(path, monkeypatch):
    contents = []

    def fills_up(_):
        if path.exists():
            contents.append(path.read_bytes())
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fills_up)
        with pytest.raises(OSError, match=r"run\.safetensors could not be written \(No space"):
            sample(checkpoint=path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == contents
    assert_same(sample(checkpoint=path), sample())
