"""Trains a generative adversarial network (Goodfellow et al. 2014) to draw points on a ring.

python examples/gan.py --steps 20000
"""

import argparse

import jax
import numpy as np

import laminax
from laminax import layers as tl
from laminax import optimizers
from laminax.supervised import Loop, TrainTask

RADIUS, N_LATENTS = 2.0, 4


def Network(n_outputs, name):
    return tl.Serial([[tl.Dense(32), tl.LeakyRelu(0.2)] for _ in range(2)], tl.Dense(n_outputs), name=name)


def discriminator_loss(fake_logits, real_logits):
    return (jax.nn.softplus(fake_logits) + jax.nn.softplus(-real_logits)).mean()


def generator_loss(fake_logits, real_logits):
    return jax.nn.softplus(-fake_logits).mean()


def batches(seed, size=128):
    draws = np.random.default_rng(seed)
    while True:
        angles = draws.uniform(0, 2 * np.pi, size)
        points = RADIUS * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        yield draws.normal(size=(size, N_LATENTS)), points + draws.normal(0, 0.1, (size, 2))


def main(steps):
    generator, discriminator = Network(2, "generator"), Network(1, "discriminator")
    model = tl.Serial(  # noise, real
        generator,  # fake, real
        tl.Parallel(discriminator, discriminator),  # fake_logits, real_logits
    )
    tasks = [  # They take turns, and each leaves the other's weights alone.
        TrainTask(batches(seed), tl.Fn(loss.__name__, loss), optimizers.Adam(0.002, b1=0.5, frozen=other))
        for seed, loss, other in [(0, discriminator_loss, "generator"), (1, generator_loss, "discriminator")]
    ]
    Loop(model, tasks).run(steps)

    x, y = laminax.predict(generator, next(batches(seed=2, size=2000))[0]).T
    counts, _ = np.histogram(np.arctan2(y, x), bins=8, range=(-np.pi, np.pi))
    print(f"mean distance from the ring: {np.abs(np.hypot(x, y) - RADIUS).mean():.3f}")
    print(f"share of points in the emptiest eighth: {counts.min() / counts.sum():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    main(**vars(parser.parse_args()))
