"""Time bk.sgmcmc and bk.svi beside their peers, and rewrite the pages that show the times.

python benchmarks/speed.py                     # every CPU section; needs a quiet Linux machine
python benchmarks/speed.py --only fcnn cores   # the other sections keep their figures
python benchmarks/speed.py --device cuda
python benchmarks/speed.py --quick             # a smoke run, written to a temporary folder
"""

import argparse
import json
import os
import platform
import re
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import torch
from timing import chart, page
from timing.sections import SECTIONS
from timing.turns import Effort

from bnnkit.files import write_atomically

HERE = Path(__file__).resolve().parent
PAGE, RECORD = HERE.parent / "docs" / "performance.md", HERE / "timing" / "results.json"
DETAILS, CHART = HERE / "README.md", "performance.png"
PACKAGES = {
    "cpu": ("bnnkit", "torch", "pyro-ppl", "posteriors", "jax", "blackjax"),
    "cuda": ("bnnkit", "torch", "posteriors"),
}
FULL, QUICK = Effort(rounds=5, seconds=0.25), Effort(rounds=1, seconds=0.02, quick=True)


def main() -> int:
    options = parse_options()
    torch.set_num_threads(1)  # A pool of threads would not survive a fork.
    record_path, page_path, details_path = RECORD, PAGE, DETAILS
    if folder := options.out or (options.quick and Path(tempfile.mkdtemp(prefix="speed-"))):
        folder.mkdir(parents=True, exist_ok=True)
        record_path, page_path, details_path = (folder / p.name for p in (RECORD, PAGE, DETAILS))
    record = json.loads(record_path.read_text("utf-8")) if record_path.exists() else {}
    failed = []
    for name in options.only:
        section, began = SECTIONS[name], time.perf_counter()
        machine = describe_machine(section.device)
        print(f"{name}: ", end="", flush=True)
        try:
            results = section.run(QUICK if options.quick else FULL)
        except ChildProcessError as error:
            print(error)
            failed.append(name)
            continue
        print(f"{time.perf_counter() - began:.0f} s", flush=True)
        rounded = json.loads(json.dumps(results), parse_float=lambda x: float(f"{float(x):.4g}"))
        record[name] = {"machine": machine, "results": rounded}
        write_atomically(record_path, (json.dumps(record, indent=1) + "\n").encode())
    write_atomically(page_path, page.manual(PAGE.read_text("utf-8"), record, CHART).encode())
    write_atomically(details_path, page.details(DETAILS.read_text("utf-8"), record).encode())
    if steps := page.step_sections(record):
        chart.draw(steps, page_path.with_name(CHART))
    print(f"Wrote {page_path} and {details_path}.")
    if failed:
        print(f"Not updated: {', '.join(failed)}.")
    return 1 if failed else 0


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only",
        nargs="*",
        choices=SECTIONS,
        metavar="SECTION",
        help=f"of {', '.join(SECTIONS)}; with none, only redraw the pages",
    )
    parser.add_argument("--device", choices=PACKAGES, default="cpu")
    parser.add_argument("--quick", action="store_true", help="a smoke run, with useless figures")
    parser.add_argument("--out", type=Path, help="a folder to write to, in place of the repository")
    options = parser.parse_args()
    if options.only is None:
        options.only = [name for name, s in SECTIONS.items() if s.device == options.device]
    if sys.platform != "linux":
        parser.error("Pinning a process to a core needs Linux.")
    for device in {SECTIONS[name].device for name in options.only}:
        if device == "cuda" and not torch.cuda.is_available():
            parser.error("torch finds no GPU. Use --device cpu.")
        missing = [name for name in PACKAGES[device] if not any(metadata.distributions(name=name))]
        if missing:
            parser.error(f"Install the peers first: pip install {' '.join(missing)}")
    return options


def describe_machine(device: str) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = [
        *([torch.cuda.get_device_name()] if device == "cuda" else []),
        model[1] if model else platform.machine(),
        torch.backends.cpu.get_cpu_capability(),
        f"{len(os.sched_getaffinity(0))} cores",
        f"Python {platform.python_version()}",
        *(f"{name} {metadata.version(name)}" for name in PACKAGES[device]),
    ]
    return ", ".join(parts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # so that no earlier run shortens the start-up
        os.environ["XDG_CACHE_HOME"] = cache
        sys.exit(main())
