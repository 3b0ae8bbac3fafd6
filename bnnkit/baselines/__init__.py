"""Methods built on ordinary training: MAP, deep ensembles, SWAG and MC dropout."""

from bnnkit.baselines.training import Ensemble, train

__all__ = ["Ensemble", "train"]
