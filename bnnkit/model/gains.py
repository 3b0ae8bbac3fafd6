"""The former name of `noncentred_log_prior`, which the sampler still imports."""

from bnnkit.model.scales import noncentred_log_prior as independent_log_prior

__all__ = ["independent_log_prior"]
