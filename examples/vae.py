"""Trains a variational autoencoder (Kingma and Welling 2014) on curves with one bump, then draws new ones.

python examples/vae.py --epochs 100
"""

import argparse
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import laminax
from laminax import layers as tl
from laminax import optimizers

N_POINTS, N_LATENTS, NOISE = 16, 1, 0.1


class Sample(tl.Layer):
    """Draws a code from the encoder's Gaussian, and adds its divergence from the prior to the loss."""

    def forward(self, x):
        mean, log_variance = jnp.split(x, 2, axis=-1)
        tl.add_loss("kl", (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(axis=-1).mean() / 2)
        if self.mode != "train":
            return mean
        return mean + jnp.exp(log_variance / 2) * jax.random.normal(self.rng, mean.shape)


def VAE():
    return tl.Serial(
        tl.Serial(tl.Dense(64), tl.Relu(), tl.Dense(2 * N_LATENTS), name="encoder"),
        Sample(),
        tl.Serial(tl.Dense(64), tl.Tanh(), tl.Dense(N_POINTS), tl.Sigmoid(), name="decoder"),
    )


def reconstruction(outputs, targets):
    """The negative log-likelihood under Gaussian noise, up to a constant."""
    return jnp.mean(((outputs - targets) ** 2).sum(axis=-1)) / (2 * NOISE**2)


def main(epochs):
    generator = np.random.default_rng(0)
    curves = np.exp(-(((np.linspace(0, 1, N_POINTS) - generator.uniform(size=(1000, 1))) / 0.3) ** 2))
    with tempfile.TemporaryDirectory() as run:
        optimizer = optimizers.Adam(0.01)
        laminax.fit(
            VAE(), curves, curves, loss=reconstruction, optimizer=optimizer, epochs=epochs, output_dir=run
        )
        decoder = laminax.load(run, VAE(), part="decoder")

    drawn = laminax.predict(decoder, generator.normal(size=(200, N_LATENTS)))
    errors = np.sqrt(((drawn[:, None] - curves) ** 2).mean(axis=-1)).min(axis=1)
    print(f"error of a drawn curve against the nearest real one: {errors.mean():.3f}")
    print(f"places where a drawn bump peaks: {len(set(drawn.argmax(axis=1)))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    main(**vars(parser.parse_args()))
