"""Plain functions on probabilities, for use inside layers and losses."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def one_hot(x: Any, n_categories: int, dtype: Any = jnp.float32) -> jax.Array:
    """A new last axis that is 1 at each id and 0 elsewhere.

    >>> one_hot(np.array([2]), 3).tolist()
    [[0.0, 0.0, 1.0]]
    """
    return (jnp.asarray(x)[..., None] == jnp.arange(n_categories)).astype(dtype)


def log_softmax(x: Any, axis: int = -1) -> jax.Array:
    """Logits to log-probabilities."""
    return jax.nn.log_softmax(x, axis)


def logsoftmax_sample(log_probs: Any, temperature: float = 1.0) -> np.ndarray:
    """Draws an index along the last axis with NumPy's global generator; the likeliest at temperature 0."""
    return np.argmax(
        np.asarray(log_probs) + temperature * np.random.gumbel(size=np.shape(log_probs)), axis=-1
    )


def log_gaussian_pdf(x: Any, mu: Any, sigma: Any) -> jax.Array:
    """The log-density of a normal with mean `mu` and covariance matrix `sigma`."""
    offset = jnp.asarray(x - mu)
    distance = jnp.sum(offset * jnp.linalg.solve(sigma, offset[..., None])[..., 0], axis=-1)
    return -0.5 * (offset.shape[-1] * np.log(2 * np.pi) + jnp.linalg.slogdet(sigma)[1] + distance)


def log_gaussian_diag_pdf(x: Any, mu: Any, diag_sigma: Any) -> jax.Array:
    """The log-density of a normal with mean `mu` and independent variances `diag_sigma`."""
    return -0.5 * jnp.sum(jnp.log(2 * np.pi * diag_sigma) + (x - mu) ** 2 / diag_sigma, axis=-1)
