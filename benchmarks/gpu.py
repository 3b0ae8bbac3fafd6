"""Run the CUDA tests, the speed table and the MNIST example. It needs no network.

BNNKIT_DATA=folder python benchmarks/gpu.py      # every part, each in under 8 minutes
python benchmarks/gpu.py --parts tests dense     # the folder keeps the other parts' results
python benchmarks/gpu.py --device cpu --quick    # a rehearsal on tiny stand-ins

Each job has a process of its own, so a failure or a hang costs that job alone. A peer that is not
installed is skipped. The folder gets summary.md, results.json, log.txt and report.html.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # bnnkit need not be installed.

PART_SECONDS = 450
SECONDS_FOR_EACH_LATER_WAVE = 40
PACKAGES = ("torch", "pyro-ppl", "arviz", "posteriors", "jax", "blackjax")
OURS, POSTERIORS = "bnnkit", "posteriors"
# The net, the chains, the batches in an epoch, and by how many times we must beat posteriors.
PROBLEMS = {
    "784-100-100-10, 16 chains": ("fcnn", 16, 40, 50),
    "12-20-20-3, 4 chains": ("small", 4, 40, None),
    "ResNet20, 4 chains": ("resnet20", 4, 10, 2),
}
DENSE, SMALL, RESNET = PROBLEMS

Result = dict[str, Any]
Wave = dict[str, Callable[["Setting"], Result]]  # jobs that run side by side


class Setting(NamedTuple):
    device: str
    quick: bool
    out: Path


class SkippedError(Exception):
    pass


def machine(setting: Setting) -> Result:
    import torch

    found = {"Python": platform.python_version(), "cores": psutil.cpu_count()}
    if setting.device == "cuda":
        found |= {"GPU": torch.cuda.get_device_name(), "CUDA": torch.version.cuda}
    for name in PACKAGES:
        found[name] = next((each.version for each in metadata.distributions(name=name)), "missing")
    return {"text": ", ".join(f"{name} {value}" for name, value in found.items())}


def tests(path: Path, setting: Setting) -> Result:
    import pytest

    class Counter:
        def pytest_terminal_summary(self, terminalreporter: Any) -> None:
            for outcome in ("passed", "failed", "error", "skipped"):
                counts[outcome] = len(terminalreporter.stats.get(outcome, ()))

    counts: dict[str, int] = {}
    chosen = ["-m", "cuda" if setting.device == "cuda" else "not cuda"]
    chosen += ["-k", "replay_follows"] * setting.quick
    code = pytest.main(
        [str(path), "-v", "--tb=short", "-p", "no:cacheprovider", *chosen], [Counter()]
    )
    text = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
    if code or not counts["passed"]:  # Without a GPU, pytest would skip them all and succeed.
        raise RuntimeError(text or f"pytest ended with {code}")
    return {"text": text}


def speed(job: str, title: str, setting: Setting, on_cpu: bool = False, **options: Any) -> Result:
    """`job` is a function of the package `timing`."""
    module, function = job.split(".")
    peer = module.removesuffix("_peer")
    if peer != module and not any(metadata.distributions(name=peer)):
        raise SkippedError(f"{peer} is not installed")
    import torch
    from timing.problems import Problem
    from timing.turns import Effort, Turns

    class Alone(Turns):
        def wait(self) -> None:
            """No other contender is running."""

    if peer == "blackjax":  # It takes its arrays from the host, and finds its own device.
        os.environ["JAX_PLATFORMS"], on_cpu = setting.device, True
        try:
            importlib.import_module("jax").devices()
        except (RuntimeError, AssertionError):
            raise SkippedError(f"this JAX cannot use {setting.device}") from None
    device = "cpu" if on_cpu else setting.device
    problem, effort = Problem(*PROBLEMS[title][:3], device=device), Effort(rounds=3, seconds=1.5)
    if setting.quick:
        problem, effort = Problem("small", 1, 2, device=device), Effort(1, 0.002, quick=True)
    if module == "ours":
        options["compile"] = not setting.quick
    torch.set_num_threads(1)
    run = getattr(importlib.import_module(f"timing.{module}"), function)
    found = run(problem, Alone(None, effort, device), **options)
    if setting.quick:  # A stand-in's time must not pass for that of the net in the title.
        return {"text": "rehearsed on a stand-in"}
    text = "{us:,.1f} µs a step and chain ({lowest_us:,.1f} to {highest_us:,.1f})".format(**found)
    return found | {"text": "; ".join(filter(None, [text, found.get("path")]))}


def mnist(setting: Setting) -> Result:
    import bnnkit as bk

    if setting.quick:
        (train, test), net = bk.datasets.digits(), bk.nets.fcnn(64, 10, width=4)
        options = {"schedule": bk.schedules.Constant(1, draws=4, burn_in=0), "lr": 0.01}
    else:
        (train, test), net, options = bk.datasets.mnist(), bk.nets.fcnn(), {}
    began, bnn = time.monotonic(), bk.lift(net, bk.priors.Auto())
    samples = bk.sgmcmc(bnn, train, seed=0, device=setting.device, **options)
    seconds, report = time.monotonic() - began, bk.diagnose(samples, test)
    if not setting.quick:  # Its plots would take a third of the rehearsal.
        report.save(setting.out / "report.html")
    scores = ", ".join(f"{name} {value:.4f}" for name, value in report.metrics.items())
    text = f"{scores}; {report.verdict}; sampled in {seconds:.0f} s; {samples.settings['gradient']}"
    if setting.quick:
        return {"text": "rehearsed on a stand-in"}
    return {"metrics": report.metrics, "sampling_seconds": seconds, "text": text}


def race(title: str, contenders: dict[str, Callable[..., Result]]) -> list[Wave]:
    """One at a time, so that each has the device to itself."""
    return [{f"{title}: {label}": partial(job, title)} for label, job in contenders.items()]


def parts(quick: bool) -> dict[str, list[Wave]]:
    ours, theirs = partial(speed, "ours.time_sgmcmc"), partial(speed, "posteriors_peer.time_sghmc")
    files = sorted((ROOT / "tests" / "devices").glob("test_graphs.py" if quick else "test_*.py"))
    dense = {
        OURS: ours,
        POSTERIORS: theirs,
        "bnnkit, fresh noise each step": partial(ours, refresh=1),
    }
    dense["BlackJAX"] = partial(speed, "blackjax_peer.time_sghmc", vmap=True)
    return {
        "tests": [{path.name: partial(tests, path) for path in files}],
        "dense": race(DENSE, dense)
        + race(SMALL, {OURS: ours, "bnnkit, one CPU core": partial(ours, on_cpu=True)}),
        "resnet20": race(RESNET, {OURS: ours, POSTERIORS: theirs}),
        "mnist": [{"MNIST under Auto()": mnist}],
    }


def work(job: Callable[[Setting], Result], setting: Setting, scratch: Path) -> None:
    """In the job's own process. All that it prints goes to the log."""
    with scratch.with_suffix(".log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True, encoding="utf-8")
    began = time.monotonic()
    try:
        result = job(setting) | {"status": "done"}
    except SkippedError as reason:
        result = {"status": "skipped", "text": str(reason)}
    except Exception as error:
        traceback.print_exc()
        result = {"status": "failed", "text": f"{type(error).__name__}: {error}".splitlines()[0]}
    scratch.write_text(json.dumps(result | {"seconds": round(time.monotonic() - began, 1)}))


def run_wave(wave: Wave, setting: Setting, deadline: float) -> dict[str, Result]:
    # A fork spares the rehearsal its imports, but CUDA does not survive one.
    forks = setting.quick and setting.device == "cpu" and sys.platform == "linux"
    if forks:
        importlib.import_module("bnnkit")
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        files = {name: Path(folder, f"{place}.json") for place, name in enumerate(wave)}
        running = {n: context.Process(target=work, args=(wave[n], setting, files[n])) for n in wave}
        for process in running.values():
            process.start()
        for name, process in running.items():
            process.join(max(0.0, deadline - time.monotonic()))
            text = f"its process ended with {process.exitcode}"
            if process.is_alive():
                text = "it ran out of time"
                kill(process)
            results[name] = {"status": "failed", "text": text}
            with suppress(OSError, ValueError):
                results[name] = json.loads(files[name].read_text())
            with suppress(OSError), (setting.out / "log.txt").open("ab") as log:
                log.write(
                    f"\n#### {name}\n".encode() + files[name].with_suffix(".log").read_bytes()
                )
    return results


def kill(process: Any) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            child.kill()
    process.kill()
    process.join()


def summary(results: dict[str, Result]) -> str:
    rows = [("job", "status", "result"), ("---",) * 3]
    rows += [(name, result["status"], result["text"]) for name, result in results.items()]
    for title, (*_, target) in PROBLEMS.items():
        ours, theirs = (results.get(f"{title}: {n}", {}).get("us", 0) for n in (OURS, POSTERIORS))
        if target and ours > 0 and theirs > 0:
            status = "met" if theirs / ours >= target else "not met"
            text = f"{theirs / ours:.1f} times as fast as posteriors"
            rows.append((f"{title}: target of {target} times", status, text))
    return "".join(f"| {' | '.join(cell.replace('|', '/') for cell in row)} |\n" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="*", choices=parts(False), default=list(parts(False)))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--quick", action="store_true", help="a rehearsal, which gives no figures")
    parser.add_argument("--out", type=Path, help="default: gpu-results, but temporary if --quick")
    options = parser.parse_args()
    out = options.out or Path(tempfile.mkdtemp(prefix="gpu-") if options.quick else "gpu-results")
    out.mkdir(parents=True, exist_ok=True)
    setting, record = Setting(options.device, options.quick, out.resolve()), out / "results.json"
    results = json.loads(record.read_text("utf-8")) if record.exists() else {}
    has_failed = False
    for waves in ([{"machine": machine}], *map(parts(options.quick).get, options.parts)):
        end = time.monotonic() + PART_SECONDS
        for later, wave in zip(reversed(range(len(waves))), waves, strict=True):
            found = run_wave(wave, setting, end - later * SECONDS_FOR_EACH_LATER_WAVE)
            for name, result in found.items():
                print(f"{name}: {result['status']}", flush=True)
                has_failed |= result["status"] == "failed"
            results |= found
            record.write_text(json.dumps(results, indent=1) + "\n", "utf-8")
            (out / "summary.md").write_text(summary(results), "utf-8")
    print(f"\n{summary(results)}\nThe results and the log are in {out}.")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
