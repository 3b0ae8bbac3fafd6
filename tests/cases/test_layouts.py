"""Targets per pixel, per token and per node, as PyTorch lays them out."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import bnnkit as bk
from bnnkit.likelihoods import Bernoulli, Categorical, Gaussian
from bnnkit.run.context import start_run
from bnnkit.run.trunk import past_trunk
from tests.cases.methods import LAPLACES, METHODS, STEPPERS, assert_same, each, only, without

BY_CHANNEL = Categorical(class_dim=1)


class UNet(nn.Module):
    def __init__(self, classes=3, width=4):
        super().__init__()
        self.down, self.middle = (
            nn.Conv2d(1, width, 3, padding=1),
            nn.Conv2d(width, width, 3, padding=1),
        )
        self.up, self.dropout = nn.ConvTranspose2d(width, width, 2, 2), nn.Dropout2d(0.1)
        self.head = nn.Conv2d(2 * width, classes, 1)

    def forward(self, x):
        near = self.down(x).relu()
        far = self.up(self.middle(functional.max_pool2d(near, 2)).relu())
        return self.head(self.dropout(torch.cat([near, far], 1)))


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.movedim(1, -1)


def masks(count, size):
    y = torch.randint(3, (count, 1, size // 4, size // 4)).float()
    y = functional.interpolate(y, size)
    return y + 0.3 * torch.randn_like(y), y[:, 0].long()


@pytest.mark.filterwarnings("ignore:Each batch holds all")
@each(without(METHODS, "diagonal Laplace", "Kronecker Laplace", "full Laplace"))
def test_a_unet_needs_no_wrapper(fit, tmp_path):
    (x, y), net = masks(4, 64), UNet()
    y[:, :5] = -100
    posterior = fit(bk.lift(net, likelihood=BY_CHANNEL), (x, y))
    prediction = posterior.predict(x, draws=2, seed=0)
    assert prediction.probs.shape == (4, 64, 64, 3)
    nll = functional.nll_loss(prediction.log_probs.movedim(-1, 1), y)
    assert bk.evaluate(prediction, y)["nll"] == pytest.approx(float(nll), rel=1e-4)
    posterior.save(tmp_path / "fit")
    assert_same(posterior, bk.load(tmp_path / "fit", net), x)


@pytest.mark.parametrize("structure", ["kron", "diag", "full"])
def test_laplace_of_a_convolution_is_that_of_the_dense_layer(structure):
    x, y = masks(6, 4)
    body, head, dense = nn.Conv2d(1, 5, 3, padding=1), nn.Conv2d(5, 3, 1), nn.Linear(5, 3)
    dense.weight.data, dense.bias.data = head.weight.data.view(3, 5), head.bias.data
    first = bk.lift(nn.Sequential(body, head).double(), likelihood=BY_CHANNEL)
    second = bk.lift(nn.Sequential(body, ChannelsLast(), dense).double())
    data, fit = (x, y, torch.rand(y.shape)), LAPLACES["Kronecker Laplace"]
    fits = [fit(bnn, data, structure=structure, subset="last_layer") for bnn in (first, second)]
    torch.testing.assert_close(*(posterior.output_moments(x) for posterior in fits))
    torch.testing.assert_close(*(posterior.predict(x, seed=0).probs for posterior in fits))


@pytest.mark.parametrize("likelihood", [Bernoulli(), Gaussian()], ids=repr)
def test_a_convolution_is_a_head_under_any_likelihood(likelihood):
    x, y = masks(3, 64)
    bnn, y = bk.lift(UNet(classes=2), likelihood=likelihood), torch.stack([y == 1, y == 2], 1)
    posterior = LAPLACES["last-layer Laplace"](bnn, (x, y))
    assert "nll[1]" in bk.evaluate(posterior.predict(x, draws=2), y, per_label=True)


def test_the_class_axis_is_asked_for_where_shapes_leave_doubt():
    x, y = torch.randn(2, 3, 3, 3), torch.randint(3, (2, 3, 3))
    net = nn.Sequential(nn.Dropout(), nn.Conv2d(3, 3, 1))
    with pytest.raises(ValueError, match=r"class_dim=1.*ends in a convolution"):
        STEPPERS["train"](bk.lift(net), (x, y))
    with pytest.raises(ValueError, match=r"class_dim=1.*ends in a convolution"):
        bk.mc_dropout(bk.lift(net)).predict(torch.randn(2, 3, 5, 6))
    with pytest.warns(UserWarning, match=r"class_dim=1.*The last is assumed"):
        STEPPERS["train"](bk.lift(nn.Sequential(net, ChannelsLast())), (x, y))
    STEPPERS["train"](bk.lift(net, likelihood=Categorical(class_dim=-1)), (x, y))
    STEPPERS["train"](bk.lift(nn.Linear(3, 3)), (x, y))
    doubt = r"class_dim=1.*The last is assumed"
    with pytest.warns(UserWarning, match=doubt):
        bk.mc_dropout(bk.lift(nn.Sequential(net, nn.Tanh()))).predict(torch.randn(2, 3, 5, 6))
    with pytest.warns(UserWarning, match=doubt), pytest.raises(ValueError, match="class_dim=1"):
        STEPPERS["train"](
            bk.lift(nn.Sequential(net, nn.Tanh())), (x.repeat(1, 1, 2, 2), y.repeat(1, 2, 2))
        )


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 5, batch_first=True)
        self.head = nn.Linear(5, 3)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


def pad(items):
    tokens, tags = zip(*items, strict=True)
    return pad_sequence(tokens, True), pad_sequence(tags, True, -100)


@pytest.mark.parametrize("is_frozen", [False, True])
@each(only("train", "sgmcmc", "mean field", "last-layer Laplace"))
def test_batches_padded_to_their_own_length(fit, is_frozen):
    sentences = [torch.randint(9, (2 + row // 60,)) for row in range(300)]
    items, rules = [(s, s % 3) for s in sentences], {"head.*": bk.priors.Gaussian(), "*": None}
    bnn = bk.lift(Tagger().double(), rules if is_frozen else bk.priors.Gaussian())
    loader, whole = DataLoader(items, 100, collate_fn=pad), pad(items)
    ragged, padded = fit(bnn, loader), fit(bnn, whole, batch_size=100)
    assert bk.diagnose(ragged, loader).metrics == pytest.approx(bk.diagnose(padded, whole).metrics)


class Centred(nn.Linear):
    """It mixes the positions, which its own weights of zero hide."""

    def reset_parameters(self):
        for tensor in self.parameters():
            nn.init.zeros_(tensor)

    def forward(self, x):
        return super().forward(x - x.mean(1, keepdim=True))


@pytest.mark.parametrize("padding", [-100, 0])
@pytest.mark.parametrize("head", [nn.Linear, Centred])
def test_a_fixed_trunk_runs_once_on_ragged_batches_unless_the_head_mixes_positions(head, padding):
    net = Tagger().double().requires_grad_(False)
    net.head = head(5, 3).double()

    def collate(items):
        tokens, tags = pad(items)
        return tokens, tags.where(tags >= 0, padding)

    sentences = [torch.randint(9, (2 + row // 3,)) for row in range(12)]
    loader = DataLoader([(s, s % 3) for s in sentences], 4, collate_fn=collate)
    with start_run(bk.lift(net), loader) as whole:
        run, weights = past_trunk(whole), whole.layout.views(whole.fresh_weights(1)[0])
        assert (run is whole) == (head is Centred)
        totals = (
            sum(each.bnn.log_likelihood(weights, *batch) for batch in each.batches.in_order())
            for each in (run, whole)
        )
        torch.testing.assert_close(*totals)


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x, edge_index=None, adj=None):
        def spread(h):
            if adj is not None:
                return h + adj @ h
            return h.index_add(0, edge_index[1], h[edge_index[0]])

        h = spread(self.first(x)).relu()
        return spread(self.second(functional.dropout(h, 0.1, self.training)))


def graph(nodes=20):
    x, y = torch.randn(nodes, 4).double(), torch.randint(2, (nodes,))
    return {"edge_index": torch.randint(nodes, (2, 50)), "x": x}, y.where(
        torch.arange(nodes) < 8, -100
    )


@each(METHODS)
def test_a_graph_with_a_loss_on_some_nodes(fit, tmp_path):
    (inputs, y), net = graph(), GraphNet().double()
    posterior = fit(bk.lift(net), (inputs, y))
    assert posterior.predict(graph(30)[0], draws=2).probs.shape == (30, 2)
    posterior.save(tmp_path / "fit")
    assert_same(posterior, bk.load(tmp_path / "fit", net), inputs)


def test_each_form_of_a_graph_has_the_same_density():
    (inputs, y), net = graph(), GraphNet().double().eval()
    bnn, edges = bk.lift(net), inputs["edge_index"]
    adj = (
        torch.zeros(20, 20).double().index_put((edges[1], edges[0]), torch.ones(50).double(), True)
    )
    loss = functional.cross_entropy(net(**inputs), y, reduction="sum").detach()
    samples = bk.Samples(bnn, {name: w[None, None] for name, w in bnn.net_weights().items()})
    for x in (inputs, *({"x": inputs["x"], "adj": a} for a in (adj, adj.to_sparse()))):
        torch.testing.assert_close(samples.log_likelihood((x, y))[0, 0], -loss)
        torch.testing.assert_close(samples.predict(x).draws[0], net(**inputs).detach())
    fits = (STEPPERS["sgmcmc"](bnn, (inputs, y), compile=fast) for fast in (False, True))
    torch.testing.assert_close(next(fits).weights, next(fits).weights)


def test_a_checkpoint_knows_its_graph(tmp_path):
    (inputs, y), bnn = graph(), bk.lift(GraphNet().double())
    STEPPERS["train"](bnn, (inputs, y), checkpoint=tmp_path / "run")
    inputs["x"][-1] += 1
    with pytest.raises(ValueError, match=r"checksum of the data's input x\['x'\]"):
        STEPPERS["train"](bnn, (inputs, y), checkpoint=tmp_path / "run")
