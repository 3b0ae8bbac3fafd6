"""Methods built on ordinary training: MAP, deep ensembles, SWAG and MC dropout."""

from bnnkit.baselines.dropout import MCDropout, mc_dropout
from bnnkit.baselines.swag_posterior import SWAG
from bnnkit.baselines.swag_run import SWAGCollector, swag
from bnnkit.baselines.training import Ensemble, train

__all__ = ["SWAG", "Ensemble", "MCDropout", "SWAGCollector", "mc_dropout", "swag", "train"]
