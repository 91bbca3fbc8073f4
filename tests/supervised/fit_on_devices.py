"""Run as a script, with four CPU devices, by `test_fit.py`. Prints what it saw as JSON."""

import json
import sys

import numpy as np

import laminax
from laminax import layers as tl
from laminax.supervised import sharding

X = np.random.default_rng(0).normal(size=(50, 4))


def build():
    backbone = tl.Frozen([tl.Dense(8), tl.Dropout(0.5)])
    return tl.Serial(backbone, tl.BatchNorm(axis=0, momentum=0.5), tl.Dense(1))


def fitted(folder=None):
    settings = {"batch_size": 8, "epochs": 3, "validation": 0.2, "sharding": sharding.fully_sharded()}
    model = build()
    return model, laminax.fit(
        model, X, X[:, 0], loss=tl.L2Loss, output_dir=folder, progress=False, **settings
    )


if __name__ == "__main__":
    model, loop = fitted()
    reloaded = laminax.load(sys.argv[1], build())
    seen = {
        "weights": {path: it.tolist() for path, it in reloaded.named_weights().items()},
        "reloaded": laminax.predict(reloaded, X).tolist(),
        "fitted": laminax.predict(model, X).tolist(),
        "losses": [value for _, value in loop.history.get("eval", "metrics/loss")],
        "n_devices": loop.n_devices,
    }
    print(json.dumps(seen))
