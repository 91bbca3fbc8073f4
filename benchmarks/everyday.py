"""`fit` and `predict` beside Keras 3 on JAX, and `Accelerate`: `python -m benchmarks.everyday [JOB...]`.

A unit of `fit` is a user's whole call on a new model, compilation included, with validation after each epoch.
Keras runs in PEER_PYTHON. Give that Python the same JAX, or run the benchmark with it.
"""

import argparse
import os

import numpy as np

from benchmarks.harness import Contender, machine, race, report

N_FEATURES, WIDTHS, BATCH_SIZE = 16, (64, 64, 1), 32


def regression(n_rows):
    x = np.random.default_rng(0).normal(size=(n_rows, N_FEATURES)).astype(np.float32)
    return x, x[:, :1] * x[:, 1:2]


def laminax_mlp(tuned=True):
    import laminax

    if tuned:
        laminax.tune_cpu()
    return laminax.models.MLP(WIDTHS, flatten=False)


def keras_mlp():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    hidden = [keras.layers.Dense(width, activation="relu") for width in WIDTHS[:-1]]
    model = keras.Sequential([keras.Input((N_FEATURES,)), *hidden, keras.layers.Dense(WIDTHS[-1])])
    model.compile(keras.optimizers.Adam(1e-3), loss="mse", jit_compile=True)
    return model


def laminax_fit(n_rows, epochs, tuned):
    import laminax

    x, y = regression(n_rows)
    settings = {"epochs": epochs, "batch_size": BATCH_SIZE, "validation": 0.1, "progress": False}
    return lambda: laminax.fit(laminax_mlp(tuned), x, y, loss=laminax.layers.L2Loss(), **settings)


def keras_fit(n_rows, epochs):
    x, y = regression(n_rows)
    return lambda: keras_mlp().fit(x, y, BATCH_SIZE, epochs, verbose=0, validation_split=0.1)


def laminax_predict(n_rows, batch_size, tuned):
    import laminax

    model, (x, _) = laminax_mlp(tuned), regression(n_rows)
    model.init(laminax.shapes.signature(x[:1]))
    return lambda: laminax.predict(model, x, batch_size=batch_size)


def keras_predict(n_rows, batch_size):
    model, (x, _) = keras_mlp(), regression(n_rows)
    return lambda: model.predict(x, batch_size, verbose=0)


def tiny_call(accelerated):
    import jax

    import laminax

    model, x = laminax_mlp(), jax.device_put(regression(BATCH_SIZE)[0])
    weights, state = model.init(laminax.shapes.signature(x))
    if accelerated:
        fast = laminax.layers.Accelerate(model)
        return lambda: fast(x).block_until_ready()
    compiled, key = jax.jit(model.pure_fn), jax.random.PRNGKey(0)
    return lambda: compiled(x, weights, state, key)[0].block_until_ready()


def beside_keras(ours, theirs, **settings):
    return [
        Contender("laminax", ours, settings | {"tuned": False}),
        Contender("Keras 3 on JAX", theirs, settings, needs_torch=True),
        Contender("laminax, with tune_cpu", ours, settings | {"tuned": True}),
    ]


JOBS = {
    "short": ("fit: 2,000 rows, 5 epochs", beside_keras(laminax_fit, keras_fit, n_rows=2000, epochs=5)),
    "fit": ("fit: 20,000 rows, 10 epochs", beside_keras(laminax_fit, keras_fit, n_rows=20_000, epochs=10)),
    "predict": (
        "predict: 200,000 rows, 256 at a time",
        beside_keras(laminax_predict, keras_predict, n_rows=200_000, batch_size=256),
    ),
    "call": (
        "One call of a tiny MLP",
        [
            Contender("Accelerate", tiny_call, {"accelerated": True}),
            Contender("jit(pure_fn)", tiny_call, {"accelerated": False}),
        ],
    ),
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of: {', '.join(JOBS)}")
    parser.add_argument("--quick", action="store_true", help="run one round")
    options = parser.parse_args(arguments)
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    print(machine())
    for name in options.jobs or JOBS:
        title, contenders = JOBS[name]
        report(title, race(contenders, 1 if options.quick else 7))


if __name__ == "__main__":
    main()
