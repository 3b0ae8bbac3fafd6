import copy
import importlib
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from bnnkit.storage.fingerprint import Fingerprints

SOURCE = """
import dataclasses, enum, functools, logging, re, typing
import numpy as np, torch
from torch import nn
import bnnkit as bk
import mine

SLOPE = 0.1
log = logging.getLogger("mine")

class Kind(enum.Enum):
    PLAIN = 1

class Sizes(typing.NamedTuple):
    width: int = 4

@dataclasses.dataclass(frozen=True)
class Own(bk.priors.Gaussian):
    power: float = 2.5

@functools.cache
def offset():
    return np.sqrt(7)

def bend(x, shift=11):
    return nn.functional.leaky_relu(x, SLOPE) + shift + offset()

def scaled(factor):
    return lambda layer, inputs, output: output * factor

class Base(nn.Module):
    limit = 13

    @property
    def floor(self):
        return -17

    @torch.no_grad()
    def noise(self):
        return [19 * k for k in range(2) if str(k) in {"a", "b"}]

class Net(Base):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.rnn = nn.Linear(2, 2), nn.Linear(2, 2), nn.GRU(2, 2)
        self.c = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
        self.a.bias.data, self.b.bias.data = torch.zeros(2), torch.zeros(2)
        self.acts = [torch.tanh, nn.functional.gelu, nn.LeakyReLU(0.23), np.sin, max]
        self.extras = Kind.PLAIN, Sizes(), Own(), re.compile("x+"), slice(3), self.a.weight.shape
        self.register_buffer("mask", torch.ones(2))
        self.a.register_forward_hook(scaled(29))

    def forward(self, x):
        from lazy import twist
        log.debug("forward")
        return twist(mine.used(bend(self.a(x)))).clamp(self.floor, self.limit)
"""
FILES = {
    "mine": "def used(x):\n    return x + 31\n\ndef unused():\n    return 37\n",
    "lazy": "def twist(x):\n    return x * 41\n",
}


@pytest.fixture
def digest(tmp_path, monkeypatch):
    """Of the net above, as a notebook would define it, after one edit of any of the sources."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def after(old="", new=""):
        assert any(old in text for text in (SOURCE, *FILES.values()))
        for name, text in FILES.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
        importlib.invalidate_caches()
        scope, fingerprint = {"__name__": "__main__"}, Fingerprints()
        try:
            exec(SOURCE.replace(old, new), scope)
            net = scope["Net"]()
            found = fingerprint(net)
            copy.deepcopy(net)
            assert fingerprint(net) == found
        finally:
            for name in FILES:
                sys.modules.pop(name, None)
        assert not fingerprint.opaque
        return found

    return after


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "3") for number in (2.5, 11, 13, 17, 19, 0.23, 29, 31, 41)),
        ("SLOPE = 0.1", "SLOPE = 0.2"),
        ("sqrt(7)", "sqrt(8)"),
        ("PLAIN = 1", "PLAIN = 2"),
        ("torch.tanh", "torch.relu"),
        ("functional.gelu", "functional.silu"),
        ("np.sin", "np.cos"),
        ("self.a(x)", "self.b(x)"),
        ('"b"}', '"c"}'),
    ],
)
def test_any_edit_that_the_net_can_reach_changes_the_digest(digest, old, new):
    assert digest(old, new) != digest()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SLOPE = 0.1", "\n\n# moved down\nOTHER = 5\nSLOPE = 0.1"),
        ("return 37", "return 38"),
        ("def forward(self, x):", 'def forward(self, x):\n        """Explained."""'),
    ],
)
def test_other_edits_do_not(digest, old, new):
    assert digest(old, new) == digest()


def test_tied_weights_differ_from_equal_ones():
    equal = nn.Sequential(layer := nn.Linear(2, 2), copy.deepcopy(layer))
    tied = copy.deepcopy(equal)
    assert Fingerprints()(tied) == Fingerprints()(equal)
    tied[1].weight = tied[0].weight
    assert Fingerprints()(tied) != Fingerprints()(equal)


def test_classes_with_no_module_count_by_their_code():
    first, second = {}, {}
    exec("class A:\n    size = 1", first)
    exec("class A:\n    size = 2", second)
    assert Fingerprints()(first["A"]) != Fingerprints()(second["A"])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from([1.0, "1", "", "list of 0"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=1), inner),
)


@given(VALUES, VALUES)
def test_digests_are_equal_just_if_the_values_are(a, b):
    fingerprint = Fingerprints()
    assert fingerprint(a) == fingerprint(copy.deepcopy(a))
    assert (fingerprint(a) == fingerprint(b)) == (repr(a) == repr(b))
