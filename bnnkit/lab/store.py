"""Finished cells on disk: one JSON file each, named by its key. Only the driver writes them."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from bnnkit.errors import warn
from bnnkit.files import write_atomically
from bnnkit.lab.job import Outcome
from bnnkit.lab.keys import key_of
from bnnkit.storage.identity import Identity

CELL_VERSION = 1
_FORMAT = "bnnkit cell"


class _NewerError(Exception):
    pass


class CellStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, key: str) -> Outcome | None:
        path = self.folder / f"{key}.json"
        try:
            return _outcome(_record(path))
        except FileNotFoundError:
            return None
        except _NewerError as error:
            raise ValueError(str(error)) from None
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            warn(f"{path} is damaged ({error!r}), so its cell runs again.")
            return None

    def write(self, identity: Identity, labels: dict[str, Any], outcome: Outcome) -> None:
        record = {
            "format": _FORMAT,
            "format_version": CELL_VERSION,
            "labels": {name: _stored(label) for name, label in labels.items()},
            "identity": identity,
            "verdict": outcome.verdict,
            "reason": outcome.reason,
            "metrics": {name: _stored(value) for name, value in outcome.metrics.items()},
            "r_hat": _stored(outcome.r_hat),
            "seconds": outcome.seconds,
            "warnings": outcome.warnings,
        }
        text = json.dumps(record, indent=1, allow_nan=False, default=str) + "\n"
        write_atomically(self.folder / f"{key_of(identity)}.json", text.encode())

    def warn_of_other_weights(self, missing: Iterable[Identity]) -> None:
        """The usual reason for a script's not going on where it stopped."""
        wanted = {key_of(identity | {"weights": ""}) for identity in missing}
        for path in self.folder.glob("*.json") if wanted else ():
            with suppress(ValueError, TypeError, KeyError, OSError, _NewerError):
                if key_of(_record(path)["identity"] | {"weights": ""}) not in wanted:
                    continue
                warn(
                    f"{self.folder} holds cells of this sweep for a net with other weights, which "
                    "the fit may use, so they run again. If the net is untrained, call "
                    "torch.manual_seed before you build it."
                )
                return


def _record(path: Path) -> dict[str, Any]:
    record = json.loads(path.read_bytes())
    if record["format"] != _FORMAT:
        raise ValueError(f"its format is {record['format']!r}")
    if record["format_version"] > CELL_VERSION:
        raise _NewerError(
            f"{path} has format version {record['format_version']}, and this bnnkit reads up to "
            f"{CELL_VERSION}. Upgrade bnnkit."
        )
    return record


def _outcome(record: dict[str, Any]) -> Outcome:
    return Outcome(
        verdict=record["verdict"],
        reason=record["reason"],
        metrics={name: float(value) for name, value in record["metrics"].items()},
        r_hat=float(record["r_hat"]),
        seconds=float(record["seconds"]),
        warnings=list(record["warnings"]),
    )


def _stored(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are the texts that `float` reads."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
