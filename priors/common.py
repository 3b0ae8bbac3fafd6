"""What the studies here and in guides/ share: their options, their data and their pages."""

import argparse
import functools
import warnings
from pathlib import Path

import matplotlib.pyplot as plt

import bnnkit as bk

TITLES = {"mnist": "MNIST", "fashion_mnist": "Fashion-MNIST", "cifar10": "CIFAR-10"}


def parse(doc, script, small, paper=None, is_trial=False):
    """Each key of the two sizes is also an option. A run that changes one writes under `--out`.

    So does the small size if it `is_trial`: too short to converge, and so to support a finding.
    """
    here, name = Path(script).resolve().parent, Path(script).stem
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.set_defaults(paper=False)
    if paper:
        parser.add_argument("--paper", action="store_true", help="run the published protocol")
    parser.add_argument("--out", type=Path, help=f"folder of the stored runs ({here.name}/runs)")
    if "repeats" in small or "splits" in small:
        parser.add_argument("--workers", type=int, help="processes (one per GPU or core)")
    usual = "the small size" if paper else "the default size"
    paper = small | (paper or {})
    for key, value in small.items():
        is_list = isinstance(value, list)
        parser.add_argument(
            f"--{key.replace('_', '-')}",
            type=type(value[0] if is_list else value),
            nargs="+" if is_list else None,
            help=f"default {value}" + f", or {paper[key]} with --paper" * (paper[key] != value),
        )
    options = parser.parse_args()
    size = paper if options.paper else small
    changed = {k: v for k in size if (v := getattr(options, k)) not in (None, size[k])}
    vars(options).update(size | changed)
    words = ["--paper"] * options.paper
    for key, value in changed.items():
        words += [
            f"--{key.replace('_', '-')}",
            *map(str, value if type(value) is list else [value]),
        ]
    options.command = " ".join([f"python {here.name}/{name}.py", *words])
    options.size = "the published protocol" if options.paper else usual
    options.size += ", with changes" * bool(changed)
    is_main = not changed and options.out is None and (options.paper or not is_trial)
    options.out = options.out or here / "runs"
    options.out.mkdir(parents=True, exist_ok=True)
    stem = "-".join([name, *(Path(word).name.lstrip("-") for word in words)])
    options.page = (here if is_main else options.out) / f"{stem[:200]}.md"
    return options


@functools.cache
def load(name):
    """(train, test, title), with a title that owns up to a lossy copy."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train, test = getattr(bk.datasets, name)()
    title = TITLES[name]
    for warning in caught:
        if "JPEG" in str(warning.message):
            title += " (a JPEG copy: not comparable with published results)"
        else:
            warnings.warn(warning.message, stacklevel=2)
    return train, test, title


def standardised(x, like):
    """By channel. The paper's code does this to CIFAR-10, and leaves MNIST in [0, 1]."""
    mean, std = (moment((0, 2, 3), keepdim=True) for moment in (like.mean, like.std))
    return (x - mean) / std


def first(data, rows):
    return data[0][:rows], data[1][:rows]


def train_by_sgd(net, data, options, name, *, members, epochs, batch_size=128, augment=None):
    """Maximum likelihood, at the rate and momentum of the paper's code. A rerun reads it back."""
    size = f"{members}x{epochs}-epochs-{len(data[1])}-rows"
    return bk.train(
        bk.lift(net),
        data,
        members=members,
        epochs=epochs,
        optimizer="sgd",
        lr=0.05,
        prior_weight=0,
        batch_size=batch_size,
        augment=augment,
        seed=0,
        checkpoint=options.out / f"sgd-{name}-{size}.safetensors",
    )


def markdown(table):
    cells = table.astype(object).where(table.notna(), "")
    rows = [table.columns, ["---"] * table.shape[1], *cells.itertuples(index=False)]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows)


def mean_and_error(values, digits=4):
    error = f" ± {values.sem():.{digits}f}" if values.count() > 1 else ""
    return f"{values.mean():.{digits}f}{error}" if values.count() else ""


def count_verdicts(cells):
    return ", ".join(f"{n} {verdict}" for verdict, n in cells["verdict"].value_counts().items())


def panels(rows, columns, width=4.2, **more):
    size = width * columns, 3.8 * rows
    return plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False, **more)


def write_page(options, title, parts, figure):
    """The study's tables and figure, under the size and the command that made them."""
    picture = options.page.with_suffix(".png")
    figure.savefig(picture, dpi=90)
    plt.close(figure)
    head = [f"# {title}", f"This is {options.size}, written by `{options.command}`."]
    text = "\n\n".join([*head, *parts, f"![{title}]({picture.name})"])
    options.page.write_text(text + "\n", encoding="utf-8")
    print(f"{text}\n\nWrote {options.page}")
