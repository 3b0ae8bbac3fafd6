"""The options that all methods share, checked and turned into the setting of one run."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from bnnkit.checks import check_choice, check_count
from bnnkit.data.batches import Augment, Minibatches
from bnnkit.data.inputs import Nodes
from bnnkit.files import PathLike
from bnnkit.layout import Layout
from bnnkit.model.binding import bind
from bnnkit.model.bnn import BNN, check_bnn
from bnnkit.model.network import Weights
from bnnkit.model.scales import apply_scales, scale_sites
from bnnkit.run.chain_state import ChainStates
from bnnkit.runtime import Device, choose_device, choose_seed, seeded, threads, worker_threads
from bnnkit.torch_internals import CONVOLUTIONS

BatchSize = int | Literal["auto"] | None
Compile = bool | Literal["auto"]
Precision = Literal["fp32", "bf16"]

_BATCH_SIZE = 128
_STATISTICS_BATCHES = 50
# Below this many multiplications a batch, waking threads costs more than they save.
WORK_FOR_THREADS = 5e6


@dataclass(frozen=True)
class Options:
    """What every method takes. `sgmcmc` documents them."""

    batch_size: BatchSize = "auto"
    augment: Augment | None = None
    seed: int | None = None
    device: Device | None = None
    compile: Compile = "auto"
    precision: Precision = "fp32"
    checkpoint: PathLike | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        check_choice("compile", self.compile, ("auto", True, False))
        check_choice("precision", self.precision, ("fp32", "bf16"))
        if self.augment is not None and not callable(self.augment):
            raise TypeError(f"augment must be a function of (x, generator), got {self.augment!r}.")


@dataclass(frozen=True)
class Run:
    bnn: BNN  # adapted to the data, and on the run's device
    layout: Layout  # of the model's sites
    batches: Minibatches
    generator: torch.Generator
    settings: dict[str, Any]  # for the record: plain JSON values
    threads: int  # the caller's number of torch threads
    compile: Compile
    precision: Precision
    has_convolutions: bool
    workers: Executor  # `threads` of them
    chain_states: ChainStates | None = None  # if the net changes as it runs
    # The run before its trunk was cut off, if a machine with less memory would have left it whole.
    uncut: "Run | None" = None
    slow_path: list[str] = field(default_factory=list)  # why, and the fix. `Progress` logs it.

    @property
    def num_rows(self) -> int:
        return len(self.batches.rows)

    def keep_to_one_thread(self) -> None:
        """Until the run ends. Short operations stall for long if a thread loses its core."""
        torch.set_num_threads(1)

    def randn(self, *shape: int) -> Tensor:
        device, dtype = self.bnn.device, self.bnn.dtype
        return torch.randn(shape, generator=self.generator, device=device, dtype=dtype)

    def fresh_weights(self, count: int) -> Tensor:
        """Independent starting points as [count, weights]."""
        sites = self.bnn.sites.items()
        return self.layout.flatten(
            {name: s.loc + s.start_std * self.randn(count, *s.shape) for name, s in sites}
        )

    def weights_at(self, position: Tensor, power: int = 1) -> Tensor:
        """The weights at a sampler's non-centred position. Without latent scales, the same."""
        if not scale_sites(self.bnn.sites):
            return position
        return self.layout.flatten(apply_scales(self.bnn.sites, self.layout.views(position), power))

    def position_of(self, weights: Tensor) -> Tensor:
        return self.weights_at(weights, -1)

    @property
    def has_statistics(self) -> bool:
        """Whether a draw needs more than its weights to predict."""
        return self.bnn.network.has_statistics or self.chain_states is not None

    def statistics(self, weights: Weights, chain: int = 0) -> dict[str, Tensor]:
        """For one draw: its chain's state, and norm statistics from training batches."""
        network, states = self.bnn.network, self.chain_states
        state = {} if states is None else states.for_draw(chain, weights)
        if not network.has_statistics:
            return state
        return state | network.statistics(weights, self.batches.inputs(_STATISTICS_BATCHES), state)


@contextmanager
def start_run(
    bnn: BNN, data: Any, *, all_rows_up_to: int = 0, all_rows_if_dense: int = 0, **given: Any
) -> Iterator[Run]:
    """Check the data and the `Options` against the model, and seed all until the block ends.

    With `batch_size="auto"`, a small net takes up to `all_rows_up_to` rows in one batch, and any
    net without convolutions up to `all_rows_if_dense`.
    """
    check_bnn(bnn)
    options = Options(**given)
    batch_size, augment, precision = options.batch_size, options.augment, options.precision
    may_take_all = batch_size == "auto" and not isinstance(data, DataLoader)
    if batch_size == "auto":
        batch_size = (data.batch_size if isinstance(data, DataLoader) else None) or _BATCH_SIZE
    if batch_size is not None:
        batch_size = check_count("batch_size", batch_size)
    seed, device = choose_seed(options.seed), choose_device(options.device, bnn.device)
    with (
        seeded(seed, device) as generator,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),  # `precision` decides, not the caller's context
        torch.autocast("cuda", enabled=False),
    ):
        bnn, rows = bind(bnn, data, device)
        if precision == "bf16" and bnn.dtype != torch.float32:
            raise ValueError(
                f'precision="bf16" needs a float32 net, but this one is {bnn.dtype}. '
                "Lift net.float(), or leave precision out."
            )
        has_convolutions = any(isinstance(layer, CONVOLUTIONS) for layer in bnn.net.modules())
        size = sum(tensor.numel() for tensor in bnn.net.parameters())
        small_batch = 0 if has_convolutions else WORK_FOR_THREADS / size
        most = max(min(all_rows_up_to, small_batch), 0 if has_convolutions else all_rows_if_dense)
        if may_take_all and len(rows) <= most:
            batch_size = None
        if may_take_all and isinstance(getattr(rows, "x", None), Nodes):
            batch_size = None  # A batch of nodes costs as much as the whole graph.
        batch_size = min(batch_size or len(rows), len(rows))
        is_small = batch_size < small_batch
        settings = {
            "rows": len(rows),
            "batch_size": batch_size,
            "seed": seed,
            "device": str(device),
            "augment": None if augment is None else getattr(augment, "__name__", repr(augment)),
            "precision": precision,
        }
        callers_threads = torch.get_num_threads()
        with (
            threads(1 if is_small else callers_threads),
            worker_threads(callers_threads) as workers,
        ):
            yield Run(
                bnn,
                Layout({name: site.shape for name, site in bnn.sites.items()}),
                Minibatches(rows, batch_size, generator, augment),
                generator,
                settings=settings,
                threads=callers_threads,
                compile=options.compile,
                precision=precision,
                has_convolutions=has_convolutions,
                workers=workers,
            )
