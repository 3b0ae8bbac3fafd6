"""Learning curves of converged runs: what `tails.py` and `filters.py` share."""

from functools import partial

import common
import pandas as pd
import protocol
from torch.nn.functional import avg_pool2d

import bnnkit as bk

COLD_SHARE = 0.25  # of the time limit, for a cell below T = 1. It keeps the study short.
METHOD = (
    'Each cell is one call of `bk.sgmcmc` with four isokinetic chains and `until="converged"`. '
    "Its verdict is that of `bk.diagnose` on the test rows. A difference is in nats of test NLL, "
    "so a negative one favours its first term. It is bold if both cells converged and its "
    "interval leaves out 0, and its point is hollow if a cell did not converge. The interval "
    "allows for the choice of test rows, training rows and seeds. The intervals of all pairs of "
    "priors at one size hold jointly with a chance of 95%."
)


def halved(images):
    return avg_pool2d(images, 2)


def split(name, rows, test_rows, prepare):
    """The first rows of each part, centred by the training rows and given one scale."""
    train, test, _ = common.load(name)
    (x, y), (x_test, y_test) = common.first(train, rows), common.first(test, test_rows)
    x, x_test = prepare(x), prepare(x_test)
    mean = x.mean(0)
    scale = (x - mean).std()
    return ((x - mean) / scale, y), ((x_test - mean) / scale, y_test)


def sample(bnn, train, *, seed, steps, max_time, temperature=1.0):
    return bk.sgmcmc(
        bnn,
        train,
        sampler="isokinetic",
        schedule=bk.schedules.Cyclical(24, steps),
        temperature=temperature,
        until="converged",
        max_time=max_time if temperature == 1 else COLD_SHARE * max_time,
        seed=seed,
        progress=False,
    )


def sweep(net, data, priors, options, name, temperatures=(1.0,)):
    return protocol.sweep(
        *(net, *data, options, name),
        priors=priors,
        grid={"temperature": list(temperatures)},
        repeats=options.repeats,
        method=partial(sample, steps=options.steps, max_time=options.max_time),
        baseline=False,
    )


def interval(row):
    text = f"{row['difference']:+.3f} [{row['low']:+.3f}, {row['high']:+.3f}]".replace("-", "−")
    return f"**{text}**" if row["decided"] and row["converged"] == row["cells"] else text


def differences(studies):
    """`studies` maps a number of training rows to its study."""
    return pd.concat(study.differences.assign(rows=rows) for rows, study in studies.items())


def scales(studies):
    return pd.concat(study.scales.assign(rows=rows) for rows, study in studies.items())


def table(studies, pairs):
    """The reference's own scores, then each (prior, reference), with a column for each size."""
    found = differences(studies).set_index(["prior", "reference", "rows"]).sort_index()
    first = pairs[0][1]
    columns = {"training rows": [f"{first}: NLL, error", *(" − ".join(pair) for pair in pairs)]}
    columns["training rows"].append("cells converged")
    for rows, study in studies.items():
        own, verdicts = study.summary.set_index("prior").loc[first], study.table["verdict"]
        others = study.table[verdicts != "converged"]
        missed = "; ".join(f"{c.prior} has R̂ {c.r_hat:.2f}" for c in others.itertuples())
        columns[f"{rows:,}"] = [
            f"{own['nll']:.3f}, {own['error']:.1%}",
            *(interval(found.loc[(*pair, rows)]) for pair in pairs),
            f"{(verdicts == 'converged').sum()} of {len(verdicts)}" + f" ({missed})" * bool(missed),
        ]
    return common.markdown(pd.DataFrame(columns))


def draw(ax, found, x, title, reference, priors):
    """A curve of differences for each prior, set a little apart. `priors` fixes their colours."""
    groups = found.groupby("prior", sort=False)
    for place, (prior, own) in enumerate(groups):
        errors = own["difference"] - own["low"], own["high"] - own["difference"]
        at = own[x] * 1.05 ** (place - (len(groups) - 1) / 2)
        style = {"color": f"C{list(priors).index(prior)}", "ms": 5, "lw": 1}
        ax.errorbar(at, own["difference"], errors, fmt="o-", label=prior, **style)
        failed = own["converged"] < own["cells"]
        ax.plot(at[failed], own["difference"][failed], "o", mfc="white", zorder=3, **style)
    ax.axhline(0, color="black", lw=0.8)
    ax.set(xscale="log", title=title, ylabel=f"test NLL − that of {reference}")
    ax.set_xlabel("training rows" if x == "rows" else x)
    ax.set_xticks(ticks := sorted(set(found[x])), [f"{tick:,g}" for tick in ticks])
    ax.minorticks_off()


def draw_curve(ax, studies, title, reference, priors):
    found = differences(studies)
    draw(ax, found[found["reference"] == reference], "rows", title, reference, priors)


def add_legend(figure):
    pairs = (zip(*ax.get_legend_handles_labels(), strict=True) for ax in figure.axes)
    lines = {label: line for own in pairs for line, label in own}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=6, frameon=False)
