"""Do heavy tails help a dense net, once width is taken out, and is there a cold-posterior effect?

The net and the images are small enough for the chains to converge on one core.
"""

import common
import curves
import pandas as pd
import torch

import bnnkit as bk

SIZE = {
    "data": ["mnist", "fashion_mnist"],
    "rows": [200, 600, 1800],
    "test_rows": 10_000,
    "width": 32,
    "cold_rows": 600,
    "temperatures": [0.1, 0.3, 1.0],
    "repeats": 1,
    "steps": 400,
    "max_time": 240.0,
}
FIXED = {
    "Gaussian": bk.priors.Gaussian(),
    "Laplace": bk.priors.Laplace(),
    "Student-t": bk.priors.StudentT(df=3),
}
INFERRED = {f"{label}, inferred": bk.priors.Hierarchical(prior) for label, prior in FIXED.items()}
PRIORS = FIXED | INFERRED
SPARSE = {"Gaussian, inferred": PRIORS["Gaussian, inferred"], "horseshoe": bk.priors.Horseshoe()}
TEMPERED = ["Gaussian", "Student-t", "Gaussian, inferred"]
PAIRS = [
    *((label, "Gaussian") for label in ("Laplace", "Student-t", "Gaussian, inferred")),
    ("Gaussian, inferred", "Student-t"),
    *((label, "Gaussian, inferred") for label in list(PRIORS)[4:]),
]


def gains(studies):
    found = curves.scales(studies)
    found = found[(found["prior"] == "Gaussian, inferred") & found["scale"].str.contains("weight")]
    each = (
        f"{' and '.join(f'{gain:.1f}' for gain in own['median'])} on {rows:,} rows"
        for rows, own in found.groupby("rows")
    )
    return f"The Gaussian's median gains on He's scale, layer by layer: {'; '.join(each)}."


def cooling_table(study):
    found = study.cooling
    found["text"] = found.apply(curves.interval, axis=1)
    table = found.pivot(index="prior", columns="temperature", values="text").loc[TEMPERED]
    table.columns = [f"T = {value:g} − T = 1" for value in table.columns]
    cells = study.table
    converged = cells[cells["verdict"] == "converged"].groupby("prior")["temperature"]
    table["converged at T"] = converged.agg(lambda own: ", ".join(f"{t:g}" for t in own))
    return common.markdown(pd.DataFrame(table).reset_index())


def main():
    options = common.parse(__doc__, __file__, SIZE)
    torch.manual_seed(0)  # Stored cells depend on the net's weights.
    net = bk.nets.fcnn(14 * 14, 10, width=options.width, depth=2)
    figure, grid = common.panels(len(options.data), 2, width=5.5)
    parts = [
        f"The net is 196-{options.width}-10 with ReLU, on centred images of 14 × 14 pixels, with "
        f"{options.test_rows:,} test rows. The three fixed priors all have He's variance, so they "
        'differ only in their tails. "Inferred" gives each tensor a gain that is sampled '
        f"(`Hierarchical`). {curves.METHOD}"
    ]
    for name, (left, right) in zip(options.data, grid, strict=True):

        def sweep(rows, priors, label, temperatures=(1.0,), name=name):
            data = curves.split(name, rows, options.test_rows, curves.halved)
            return curves.sweep(net, data, priors, options, f"{name}-{label}", temperatures)

        studies = {rows: sweep(rows, PRIORS, rows) for rows in options.rows}
        tempered = {label: PRIORS[label] for label in TEMPERED}
        cold = sweep(options.cold_rows, tempered, "cold", options.temperatures)
        sparse = {options.cold_rows: sweep(options.cold_rows, SPARSE, "horseshoe")}
        title = common.TITLES[name]
        parts += [f"## {title}", curves.table(studies, PAIRS), gains(studies)]
        parts += ["The horseshoe:", curves.table(sparse, [("horseshoe", "Gaussian, inferred")])]
        cold_time = curves.COLD_SHARE * options.max_time
        limits = f"{cold_time:g} s for a cold cell and {options.max_time:g} s at T = 1"
        parts += [f"Tempering, on {options.cold_rows:,} rows, with at most {limits}:"]
        parts += [cooling_table(cold)]
        curves.draw_curve(left, studies, title, "Gaussian", PRIORS)
        curves.draw(right, cold.cooling, "temperature", f"{title}, tempered", "T = 1", PRIORS)
    curves.add_legend(figure)
    common.write_page(options, "Tails and scales in a dense net", parts, figure)


if __name__ == "__main__":
    main()
