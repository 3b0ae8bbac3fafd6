"""Checkpoints and schedules of format version 1, in today's terms."""

import ast
from typing import Any

from bnnkit.storage.identity import from_version_1

_SCHEDULE = "the schedule's "


def run_record(header: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `RunRecord`. Version 1 kept them in one dict, under English phrases."""
    if "run" in header:
        return header["run"]
    facts = header["facts"]
    fields = {k.removeprefix(_SCHEDULE): v for k, v in facts.items() if k.startswith(_SCHEDULE)}
    return {
        "method": facts["the method"],
        "options": facts | {"guide": facts.get("the guide"), "sampler": "langevin"},
        "schedule": {"type": facts["schedule"], **fields} if fields else None,
        # It did not say which options were left out, so any of these may have been.
        "defaults": ["momentum", "refresh"] + ["schedule"] * ("cycles" in fields),
        "identity": from_version_1(facts),
        "start": facts["the checksum of the starting weights"],
    }


def run_state(header: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 stored the names of private attributes, most of which are now fields."""
    if "run" in header:
        return state
    if "recorder" in state:
        columns = state["recorder"].pop("points") or [[], [], []]
        state["recorder"] |= zip(("steps", "means", "kls"), columns, strict=True)
    state = _renamed(state)
    return state | {"chains": _chains(state["chains"])} if "chains" in state else state


def _chains(old: dict[str, Any]) -> dict[str, Any]:
    """One object held the loop, the sampler and the recovery."""
    integrator, tuner, metropolis = old["langevin"], old["tuner"], old["metropolis"]
    sampler = {
        "integrator": _taken(integrator, "momentum mass batches steps", pending_kick="owed"),
        "tuner": _taken(tuner, "batches count origin shift sums", stiffest_direction="direction")
        | {"noise_along_itself": float(tuner["along"])},
        "metropolis": metropolis
        and _taken(metropolis, "accepted proposed adaptations", step_factor="scale"),
        "energy_limit": 1e3 * old["energy"],
        "is_warming_up": bool(old["windows"]) or not old["taken"],
        **_taken(old, "is_tuning_due was_noisy", step_size="h", halvings="retries"),
    }
    return _taken(old, "windows draws", steps="taken", records="recorder") | {
        "position": integrator["position"],
        "sampler": sampler,
        "recovery": _taken(old, "safe_position watch retries"),
        "final_diagnostics": {name: float(v[0, 0]) for name, v in old["step_stats"].items()},
    }


def _taken(old: dict[str, Any], same: str, **renamed: str) -> dict[str, Any]:
    return {name: old[name] for name in same.split()} | {k: old[v] for k, v in renamed.items()}


def schedule_record(header: dict[str, Any]) -> dict[str, Any] | None:
    """Of a saved posterior. Version 1 kept only the schedule's repr, in the settings."""
    if "schedule" in header["state"] or "schedule" not in header["settings"]:
        return header["state"].get("schedule")
    call: Any = ast.parse(header["settings"]["schedule"], mode="eval").body
    return {"type": call.func.id} | {each.arg: each.value.value for each in call.keywords}


def origin_record(header: dict[str, Any]) -> dict[str, Any] | None:
    """Of saved draws. Version 1 did not say which options were given, so any may have been."""
    if "origin" in header["state"] or header["method"] != "SG-MCMC":
        return header["state"].get("origin")
    given = ["chains", "temperature", "metropolis", "batch_size", "lr", "mass", "momentum"]
    return {"given": given, "default_epochs": 1, "default_draws": 1}


def _renamed(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    return {"batch" if k == "_place" else k.lstrip("_"): _renamed(v) for k, v in state.items()}
