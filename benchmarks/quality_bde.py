"""`bde` on one problem, for `quality.py`. It runs in an environment of its own, without bnnkit.

python3 -m venv bde && bde/bin/pip install sklearn-contrib-bde
bde/bin/python benchmarks/quality_bde.py problem.npz prediction.npz
"""

import sys
import time

import numpy as np

MEMBERS = 10


def main(source: str, destination: str) -> None:
    from bde import BdeRegressor
    from bde.loss import GaussianNLL

    problem = np.load(source)
    x, y = problem["x"], problem["y"]
    start = time.process_time()
    model = BdeRegressor(
        n_members=MEMBERS,
        hidden_layers=[16] * 4,
        seed=0,
        loss=GaussianNLL(),
        epochs=1000,
        validation_split=0.15,
        lr=1e-3,
        weight_decay=1e-4,
        patience=20,
        warmup_steps=50_000,
        n_samples=1000,
        n_thinning=10,
    ).fit(x, (y - y.mean()) / y.std())
    seconds = time.process_time() - start
    mean, sd = (np.ravel(each) for each in model.predict(problem["x_test"], mean_and_std=True))
    np.savez(destination, mean=mean * y.std() + y.mean(), sd=sd * y.std(), seconds=seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
