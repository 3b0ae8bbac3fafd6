"""All that a report states, as plain values. The page and the JSON file both show these."""

import copy
import json
import math
import platform
from importlib.metadata import version
from typing import Any

from bnnkit.diagnostics.causes import LOW_ACCEPTANCE, MINIBATCH_TOLERANCE, MOST_INFLATION
from bnnkit.diagnostics.dynamics import Dynamics
from bnnkit.diagnostics.mixing import Mixing
from bnnkit.diagnostics.prior import InferredScales
from bnnkit.diagnostics.temperature import Temperatures
from bnnkit.diagnostics.verdict import Diagnostics
from bnnkit.laplace.posterior import Laplace
from bnnkit.posterior.base import Posterior
from bnnkit.report.figures import Scored
from bnnkit.variational.elbo import ElboTrace
from bnnkit.version import __version__

_PACKAGES = ("torch", "pyro-ppl", "arviz", "numpy")


def collect(
    posterior: Posterior,
    diagnostics: Diagnostics,
    scored: Scored | None,
    scales: InferredScales | None,
) -> dict[str, Any]:
    mixing, temperatures, bnn = diagnostics.mixing, diagnostics.temperatures, posterior.bnn
    random = posterior.prior_precision if isinstance(posterior, Laplace) else bnn.sites
    ranked = None if scales is None else scales.relevance
    return {
        "verdict": diagnostics.verdict,
        "reasons": diagnostics.reasons,
        "warnings": diagnostics.warnings,
        "metrics": {} if scored is None else dict(scored.metrics),
        "rows": None if scored is None else len(scored.prediction),
        "method": posterior.method,
        "description": list(posterior.describe()),
        "settings": copy.deepcopy(dict(posterior.settings)),
        "convergence": None if mixing is None else _convergence(mixing),
        "temperatures": None if temperatures is None else _temperatures(temperatures),
        "dynamics": None if diagnostics.dynamics is None else _dynamics(diagnostics.dynamics),
        "elbo": None if diagnostics.elbo is None else _elbo(diagnostics.elbo),
        "likelihood": repr(bnn.likelihood),
        "priors": {
            name: {
                "shape": list(site.shape),
                "size": site.size,
                "prior": repr(site.prior),
                "std": site.std,
            }
            for name, site in bnn.sites.items()
            if name in random
        },
        "gains": {} if scales is None else scales.gains.to_dict("index"),
        "lengthscales": {} if scales is None else scales.lengthscales.to_dict("index"),
        "relevance": []
        if ranked is None
        else [{"input": k, "relevance": v} for k, v in ranked.items()],
        "fixed": [*bnn.fixed, *(name for name in bnn.sites if name not in random)],
        "versions": {"python": platform.python_version(), "bnnkit": __version__}
        | {package: version(package) for package in _PACKAGES},
        "summary": {} if mixing is None else mixing.summary.to_dict("index"),
    }


def to_json(contents: dict[str, Any]) -> str:
    """Strict JSON, which has no NaN or infinity: those become null."""
    return json.dumps(_finite(contents), indent=2, allow_nan=False) + "\n"


def _convergence(mixing: Mixing) -> dict[str, Any]:
    summary, has_rhat, judged = mixing.summary, mixing.has("r_hat"), mixing.obstacle is None
    return {
        "chains": mixing.chains,
        "draws": mixing.draws,
        "quantities": len(summary),
        "constants": mixing.constants,
        "worst": mixing.worst if has_rhat else None,
        "r_hat_95": mixing.typical_rhat if has_rhat else None,
        "r_hat_95_limit": mixing.limits.typical if judged else None,
        "r_hat_max": float(summary["r_hat"].max()) if has_rhat else None,
        "r_hat_max_limit": mixing.limits.worst if judged else None,
        **{
            f"{ess}_median": float(summary[ess].median()) if mixing.has(ess) else None
            for ess in ("ess_bulk", "ess_tail")
        },
    }


def _temperatures(temperatures: Temperatures) -> dict[str, Any]:
    readings = {kind: temperatures.table.loc[kind].to_dict("index") for kind in temperatures.kinds}
    return {"target": temperatures.target, "readings": readings}


def _dynamics(dynamics: Dynamics) -> dict[str, Any]:
    settling = None
    if dynamics.settling is not None:
        settling = dict(vars(dynamics.settling))
        settling["profile"] = settling.pop("table").to_dict("list")
    return vars(dynamics) | {
        "settling": settling,
        "minibatch_limit": 1 + MINIBATCH_TOLERANCE,
        "inflation_limit": MOST_INFLATION,
        "acceptance_limit": LOW_ACCEPTANCE,
    }


def _elbo(trace: ElboTrace) -> dict[str, Any]:
    return {name: values.tolist() for name, values in trace._asdict().items()}


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
