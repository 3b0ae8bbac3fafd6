"""What trained weights look like, and the priors that match them."""

from bnnkit.weights.fitting import fit_priors, weight_statistics

__all__ = ["fit_priors", "weight_statistics"]
