"""Laplace as users meet it: defaults, odd nets, files and refusals."""

import pandas as pd
import pytest
import torch
from torch import nn

import bnnkit as bk
from bnnkit.laplace import linearisation, links
from tests.architectures import dense, example, normalised
from tests.laplace.explicit import fit, trained


def blobs(rows, distance=2.0):
    y = torch.arange(rows) % 3
    return distance * torch.eye(3, 4)[y] + torch.randn(rows, 4), y


def wide():
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(inplace=True), nn.Linear(32, 3))


def scores(net, posterior, test):
    plain = net(test[0]).detach().softmax(-1)
    metrics = (bk.metrics.accuracy, bk.metrics.nll, bk.metrics.ece)
    before = {metric.__name__: metric(plain, test[1]) for metric in metrics}
    return before, bk.evaluate(posterior.predict(test[0], seed=0), test[1])


@pytest.mark.parametrize("subset", ["auto", "all"])
def test_defaults_help_an_overtrained_net_and_spare_a_well_trained_one(subset):
    data, test = blobs(150), blobs(3000)
    net = trained(wide(), *data, steps=15)
    before, after = scores(net, bk.guides.laplace(bk.lift(net), data, subset=subset), test)
    assert after["accuracy"] > before["accuracy"] - 0.01
    assert after["nll"] < 1.05 * before["nll"]
    net = trained(net, *data, steps=500)
    before, after = scores(net, bk.guides.laplace(bk.lift(net), data, subset=subset), test)
    assert after["accuracy"] > before["accuracy"] - 0.01
    assert after["nll"] < 0.8 * before["nll"]
    assert after["ece"] < before["ece"]


def test_adjustment_saves_a_net_that_separates_its_rows():
    data, test = blobs(150, 5.0), blobs(1000, 5.0)
    bnn = bk.lift(trained(wide(), *data, steps=400))
    options = [{"adjust": False}, {}, {"tune": "validation", "validation": blobs(300, 5.0)}]
    textbook, adjusted, validated = (
        bk.evaluate(bk.guides.laplace(bnn, data, **o).predict(test[0]), test[1])["ece"]
        for o in options
    )
    assert max(adjusted, validated) < textbook / 4


def test_a_small_net_on_noisy_labels_has_all_weights_random_and_shrunken_logits():
    data, test = blobs(400, 1.0), blobs(3000, 1.0)
    net = trained(nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3)), *data, steps=600)
    posterior = bk.guides.laplace(bk.lift(net), data)
    before, after = scores(net, posterior, test)
    assert len(posterior.prior_precision) == 4
    assert posterior.logit_scale < 1
    assert after["ece"] < before["ece"] / 2


def test_links_follow_from_the_moments():
    net, x, y = example("dense")
    posterior = fit(net, (x, y))
    mean, covariance = posterior.output_moments(x)
    count = 20_000
    reference = torch.distributions.MultivariateNormal(mean, covariance).sample((count,))
    probs = posterior.predict(x, draws=count).probs
    # A probability has an sd of at most a half, and there are two estimates of its mean.
    assert (probs - reference.softmax(-1).mean(0)).abs().max() < 4 * 0.5 * (2 / count) ** 0.5
    probit = fit(net, (x, y), link="probit").predict(x)
    scale = (1 + torch.pi / 8 * covariance.diagonal(dim1=1, dim2=2)).rsqrt()
    torch.testing.assert_close(probit.probs, (scale * mean).softmax(-1))
    with pytest.raises(ValueError, match='link="mc"'):
        _ = probit.epistemic


@pytest.mark.parametrize("subset", ["all", "last_layer"])
def test_a_row_does_not_depend_on_its_batch_or_on_the_pieces(subset, monkeypatch):
    net, x, y = example("convolutional")
    whole = fit(net, (x, y), subset=subset).predict(x, seed=1)
    monkeypatch.setattr(linearisation, "_PIECE_NUMBERS", 1)
    monkeypatch.setattr(links, "MOST_KEPT_DRAWS", 1)
    posterior = fit(net, (x, y), subset=subset, batch_size=5)
    with torch.inference_mode():
        part = posterior.predict(x[7:9], seed=1)
    assert len(part.draws) == 1
    for name in ("probs", "aleatoric", "epistemic"):
        torch.testing.assert_close(
            getattr(part, name), getattr(whole, name)[7:9], rtol=0, atol=1e-4
        )


class HeadsFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.scale = nn.Linear(5, 1), nn.Linear(5, 1)
        self.trunk, self.aside = nn.Linear(4, 5), nn.Linear(5, 2)

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        outputs = torch.cat([self.mean(hidden), self.scale(hidden)], 1)
        self.aside(hidden)
        return outputs


@pytest.mark.filterwarnings("ignore:The net's outputs have no gradient with respect to 'aside")
def test_the_last_layer_is_the_one_that_runs_last_before_each_output():
    data, likelihood = (torch.randn(9, 4), torch.randn(9)), bk.likelihoods.Heteroscedastic()
    posterior = fit(HeadsFirst(), data, likelihood=likelihood, subset="last_layer")
    assert {name.split(".")[0] for name in posterior.prior_precision} == {"mean", "scale"}
    assert posterior.sample(3)["trunk.weight"].std(0).max() == 0
    assert "point estimates: 'trunk.weight'" in repr(posterior)
    by_name = fit(HeadsFirst(), data, likelihood=likelihood, subset=["trunk.w*"])
    assert list(by_name.prior_precision) == ["trunk.weight"]


class ScaledHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.trunk = nn.Linear(5, 3), nn.Linear(4, 5)
        self.scale = nn.Parameter(torch.ones(1, 3))

    def forward(self, x):
        return self.head(self.trunk(x).tanh()) * self.scale


def test_a_scale_after_the_head_is_not_taken_for_the_last_layer():
    posterior = fit(ScaledHead(), blobs(9), subset="last_layer")
    assert set(posterior.prior_precision) == {"head.weight", "head.bias", "scale"}


def test_the_last_layer_is_the_same_as_naming_it_even_where_auto_takes_all():
    data = blobs(90)
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    bnn = bk.lift(trained(net, *data, steps=30))
    auto, last, named = (
        bk.guides.laplace(bnn, data, subset=subset) for subset in ("auto", "last_layer", ["2.*"])
    )
    assert len(auto.prior_precision) == 4
    assert list(last.prior_precision) == ["2.weight", "2.bias"]
    assert torch.equal(last.predict(data[0], seed=0).draws, named.predict(data[0], seed=0).draws)


def test_a_centre_from_training_keeps_its_columns_and_labels():
    x, y = blobs(60)
    frame, labels = pd.DataFrame(x, columns=list("abcd")), pd.Series(["uvw"[c] for c in y])
    bnn = bk.lift(nn.Linear(4, 3))
    run = bk.train(bnn, (frame, labels), epochs=30, lr=0.1, seed=0, compile=False)
    rows = labels != "u"
    posterior = bk.guides.laplace(bnn, (frame.loc[rows, list("dcba")], labels[rows]), at=run)
    assert posterior.predict(frame).classes == ("u", "v", "w")
    torch.testing.assert_close(posterior.output_moments(frame)[0], run.net()(x).detach())


def test_the_trunk_of_a_last_layer_runs_once_per_row_without_autograd():
    data, seen = blobs(600), []
    net = trained(wide(), *data, steps=10)
    net[0].register_forward_hook(lambda _, x, out: seen.append((len(out), out.requires_grad)))
    bk.guides.laplace(bk.lift(net), data, subset="last_layer").predict(data[0])
    trial_rows = 40
    assert 1200 <= sum(rows for rows, _ in seen) <= 1200 + trial_rows
    assert sum(rows for rows, has_graph in seen if has_graph) <= trial_rows


def test_a_full_hessian_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match=r"full Hessian over 1,000,010 weights .* GB.*kron"):
        fit(nn.Linear(100_000, 10), (torch.randn(2, 100_000), [0, 1]), structure="full")


@pytest.mark.parametrize("structure", ["diag", "kron", "full"])
@pytest.mark.parametrize("case", ["twin columns", "saddle", "saturated", "no residuals"])
def test_singular_curvature_gives_finite_results(structure, case):
    net, (x, y), likelihood = dense(), blobs(12), None
    x[:, 1] = x[:, 0]
    with torch.no_grad():
        for weight in net.parameters():
            weight *= {"saddle": 0, "saturated": 1e4}.get(case, 1)
        if case == "no residuals":
            y, likelihood = net(x), bk.likelihoods.Gaussian()
    posterior = fit(net, (x, y), None, likelihood, structure=structure, tune="marglik")
    assert posterior.predict(torch.randn(5, 4)).draws.isfinite().all()
    assert all(draws.isfinite().all() for draws in posterior.sample(2).values())


@pytest.mark.parametrize("structure", ["diag", "kron", "full"])
def test_centred_on_a_training_run_it_saves_loads_and_is_diagnosed(structure, tmp_path):
    x, y = blobs(60)
    data, net = (x, ["abc"[label] for label in y]), normalised().double()
    bnn = bk.lift(net)
    run = bk.train(bnn, data, epochs=60, lr=0.05, seed=0, compile=False)
    posterior = bk.guides.laplace(bnn, data, at=run, structure=structure, subset="all")
    torch.testing.assert_close(posterior.output_moments(x)[0], run.net()(x.double()).detach())
    posterior.save(tmp_path / "laplace.safetensors")
    loaded = bk.load(tmp_path / "laplace.safetensors", normalised())
    first, second = (p.predict(x, seed=0) for p in (posterior, loaded))
    assert first.probs.dtype == torch.float64
    assert torch.equal(first.probs, second.probs)
    assert second.classes == ("a", "b", "c")
    assert repr(loaded) == repr(posterior)
    torch.testing.assert_close(loaded.sample(2, seed=0), posterior.sample(2, seed=0))
    assert bk.diagnose(loaded, data).verdict == "not assessed"


@pytest.mark.parametrize("likelihood", [bk.likelihoods.Categorical(), bk.likelihoods.Gaussian()])
def test_an_untrained_net_is_warned_of(likelihood):
    x, y = blobs(150)
    targets = y if isinstance(likelihood, bk.likelihoods.Categorical) else x[:, :3]
    with pytest.warns(UserWarning, match="looks untrained") as caught:
        bk.guides.laplace(bk.lift(wide(), likelihood=likelihood), (x, targets))
    assert caught[0].filename == __file__


def _draws(net, count):
    bnn = bk.lift(net)
    return bk.Samples(bnn, {name: site.sample((count, 1)) for name, site in bnn.sites.items()})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"structure": "lowrank"}, "structure must be"),
        ({"link": "bridge"}, "link must be"),
        ({"subset": "2.*"}, "list of name globs"),
        ({"subset": []}, "list of name globs"),
        ({"subset": ["head.*"]}, "matches no random weight"),
        ({"tune": "validation"}, "needs held-out rows"),
        ({"validation": blobs(3)}, "would go unused"),
        ({"at": dense()}, "result of bk.train"),
        ({"at": _draws(dense(), 2)}, "one centre"),
        ({"at": _draws(wide(), 1)}, "another model"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bk.guides.laplace(bk.lift(dense()), blobs(6), **options)
