"""Nets as PEFT and Lightning make them. Run with `pytest -m pretrained`."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bnnkit as bk
from tests.architectures import example
from tests.cases.methods import METHODS, assert_same, each
from tests.pretrained.test_hugging_face import DISTILBERT

pytestmark = pytest.mark.pretrained

QUIET = {"seed": 0, "progress": False}
ON_ADAPTERS = {
    "train": lambda bnn, data: bk.train(bnn, data, epochs=2, init="net", lr=1e-3, **QUIET),
    "sgmcmc": lambda bnn, data: bk.sgmcmc(
        bnn, data, chains=2, init="net", lr=1e-5, schedule=bk.schedules.Cyclical(2, 1), **QUIET
    ),
    "svi": lambda bnn, data: bk.svi(
        bk.guides.mean_field(bnn), data, chains=1, schedule=bk.schedules.Constant(2), **QUIET
    ),
    "laplace": lambda bnn, data: bk.guides.laplace(bnn, data, subset="all", **QUIET),
}


@each(ON_ADAPTERS)
def test_lora_on_a_bfloat16_trunk_with_dynamic_padding(fit, tmp_path):
    import peft
    import transformers

    kind = transformers.AutoModelForSequenceClassification
    adapters = peft.LoraConfig(r=2, target_modules=r".*layer\.[45]\.attention\.[qv]_lin")
    net = peft.get_peft_model(kind.from_pretrained(DISTILBERT, dtype=torch.bfloat16), adapters)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    texts = [f"A {'very ' * n}{word} film." for n in range(4) for word in ("dull", "superb")]
    items = [dict(tokenizer(text), labels=row % 2) for row, text in enumerate(texts)]
    loader = DataLoader(items, 4, collate_fn=transformers.DataCollatorWithPadding(tokenizer))

    bnn = bk.lift(net, bk.priors.Gaussian(0.02, center="net"))
    assert (bnn.dtype, len(bnn.sites)) == (torch.float32, 8)
    posterior = fit(bnn, loader)
    x = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    prediction = posterior.predict(x, draws=2, seed=0)
    assert prediction.probs.argmax(1).tolist() == [0, 1] * 4
    if posterior.method != "Laplace":
        plain = posterior.to_module(seed=0)(**x).logits.float()
        torch.testing.assert_close(posterior.predict(x, draws=1, seed=0).draws[0], plain)
    posterior.save(tmp_path / "fit")
    assert_same(posterior, bk.load(tmp_path / "fit", net), x)


@pytest.fixture(scope="module")
def after_a_trainer():
    """A LightningModule that a Trainer has fitted, and the plain net inside it."""
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self, width=5):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(4, width), nn.Dropout(), nn.Linear(width, 3))

        def forward(self, x):
            return self.net(x.to(self.device))

        def training_step(self, batch):
            self.log("loss", loss := nn.functional.cross_entropy(self(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module, data = Classifier(), DataLoader(TensorDataset(*example("dense")[1:]), 4)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with warnings.catch_warnings(action="ignore"):  # its advice on workers
        lightning.Trainer(max_epochs=1, accelerator="cpu", **options).fit(module, data)
    return module, nn.Sequential(module.net)


@each(METHODS)
def test_a_lightning_module_is_as_the_net_inside_it(fit, after_a_trainer, tmp_path):
    _, x, y = example("dense")
    posterior, expected = (fit(bk.lift(net), (x, y)) for net in after_a_trainer)
    posterior.save(tmp_path / "fit")
    assert_same(bk.load(tmp_path / "fit", after_a_trainer[0]), expected, x)
