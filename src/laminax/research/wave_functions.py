"""Neural quantum states (Carleo and Troyer 2017): a model gives `log ψ` for each configuration of spins."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from laminax import layers as tl
from laminax.arguments import require_counts
from laminax.errors import ConfigError, LayerError
from laminax.fastmath import random
from laminax.layers import Layer, Serial
from laminax.layers.base import frames
from laminax.layers.core.linear import require_width
from laminax.layers.initializers import Initializer
from laminax.research.spins import LogAmplitudes, SpinOperator, evaluate
from laminax.shapes import ShapeDtype

_SMALL = tl.RandomNormalInitializer(0.05)


class ComplexDense(Layer):
    """`x @ kernel + bias`, with complex weights. `initializer` draws their real and imaginary parts.

    >>> ComplexDense(3).output_signature(ShapeDtype((2, 5)))
    ShapeDtype((2, 3), complex64)
    """

    weight_names = ("kernel", "bias")

    def __init__(self, n_units: int, initializer: Initializer = _SMALL, *, name: str | None = None) -> None:
        require_counts("ComplexDense", n_units=n_units)
        super().__init__(name=name)
        self.n_units, self._initializer = n_units, initializer

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        shape = input_signature.shape[-1] + 1, self.n_units
        real, imaginary = (self._initializer(shape, random.derive(self.rng, part)) for part in range(2))
        both = real + 1j * imaginary
        self.weights = both[:-1], both[-1]

    def forward(self, x: jax.Array) -> jax.Array:
        kernel, bias = self.weights
        require_width(x, len(kernel))
        return x @ kernel + bias  # The policy's bfloat16 has no complex form.


def LogCosh() -> Layer:
    """`log(cosh(x))` of real or complex values, without overflow.

    >>> round(float(LogCosh()(jnp.array(-200.0))), 2)
    199.31
    """

    def log_cosh(x: jax.Array) -> jax.Array:
        x = jnp.where(x.real < 0, -x, x)
        return x + jnp.log1p(jnp.exp(-2 * x)) - math.log(2)

    return tl.Fn("LogCosh", log_cosh)


def RBM(n_hidden: int, *, is_complex: bool = True) -> Serial:
    """A restricted Boltzmann machine: spins `[batch, n_sites]` to `a·s + Σ log cosh(W s + b)`, `[batch]`."""

    def dense(n_units: int, name: str) -> Layer:
        return (
            ComplexDense(n_units, name=name) if is_complex else tl.Dense(n_units, _SMALL, _SMALL, name=name)
        )

    return Serial(
        tl.Branch([dense(n_hidden, "hidden"), LogCosh()], dense(1, "visible")),
        tl.Concatenate(),
        tl.Sum(axis=-1),
    )


def metropolis(log_amplitudes: LogAmplitudes, spins: jax.Array, key: jax.Array, n_steps: int) -> jax.Array:
    """Moves each row's Markov chain towards `|ψ|²`, by `n_steps` proposals to flip one spin."""
    n_chains, n_sites = spins.shape
    which, whether = jax.random.split(key)
    # One proposal in `n_sites + 1` flips nothing. Otherwise a chain that accepts all would be periodic.
    flips = jax.random.randint(which, (n_steps, n_chains, 1), 0, n_sites + 1) == jnp.arange(n_sites)
    thresholds = jnp.log(jax.random.uniform(whether, (n_steps, n_chains)))

    def step(carry: tuple[jax.Array, jax.Array], drawn: Any) -> tuple[tuple[jax.Array, jax.Array], None]:
        (spins, log_prob), (flip, threshold) = carry, drawn
        proposed = jnp.where(flip, -spins, spins)
        proposed_log_prob = 2 * evaluate(log_amplitudes, proposed).real
        accepts = threshold < proposed_log_prob - log_prob
        return (
            jnp.where(accepts[:, None], proposed, spins),
            jnp.where(accepts, proposed_log_prob, log_prob),
        ), None

    return jax.lax.scan(step, (spins, 2 * evaluate(log_amplitudes, spins).real), (flips, thresholds))[0][0]


def energy(
    hamiltonian: SpinOperator, log_amplitudes: LogAmplitudes, spins: jax.Array, weights: Any = None
) -> jax.Array:
    """`⟨ψ|H|ψ⟩ / ⟨ψ|ψ⟩` for a Hermitian `H`, from samples of `|ψ|²`, with the expectation's own gradient.

    That gradient is `2 Re ⟨conj(E(s) - E) ∇ log ψ(s)⟩`, where `E(s)` is the local value. With `weights`, the
    mean is weighted; all configurations with their probabilities give the exact value and gradient.
    """
    if not hamiltonian.is_hermitian:
        raise ConfigError("energy needs a Hermitian operator. For a lindbladian, use squared_norm instead.")
    values = jax.lax.stop_gradient(hamiltonian.local_values(log_amplitudes, spins))
    return _expectation(values, evaluate(log_amplitudes, spins), weights)


def squared_norm(
    operator: SpinOperator, log_amplitudes: LogAmplitudes, spins: jax.Array, weights: Any = None
) -> jax.Array:
    """Estimates `⟨L†L⟩` as `energy` does `⟨H⟩`. For a `lindbladian` it is zero only at the steady state."""
    local = operator.local_values(log_amplitudes, spins)
    return _expectation(local.real**2 + local.imag**2, evaluate(log_amplitudes, spins), weights)


def _expectation(values: jax.Array, logs: jax.Array, weights: Any) -> jax.Array:
    """The mean, plus a zero term whose gradient is the score-function estimator."""
    weights = None if weights is None else jax.lax.stop_gradient(jnp.asarray(weights))
    mean = jnp.average(values, weights=weights)
    score = 2 * jax.lax.stop_gradient(values - mean).conj() * (logs - jax.lax.stop_gradient(logs))
    return (mean + jnp.average(score, weights=weights)).real


class MonteCarlo(Layer):
    """Samples a wave function, and gives `estimator(operator, model, samples)` as a loss for a `Loop`.

    Its input is the chains' starting spins, `[n_chains, n_sites]`. The chains are its state, so each call
    continues them with `n_sweeps` proposals for each site, and a run resumes exactly.
    """

    state_names = ("spins",)

    def __init__(
        self,
        model: Layer,
        operator: SpinOperator,
        estimator: Callable[..., jax.Array] = energy,
        *,
        n_sweeps: int = 2,
        name: str | None = None,
    ) -> None:
        require_counts("MonteCarlo", n_sweeps=n_sweeps)
        super().__init__(name=name)
        self.model, self._operator, self._estimator, self._n_sweeps = model, operator, estimator, n_sweeps

    def init_weights_and_state(self, input_signature: ShapeDtype) -> None:
        self.state = jnp.zeros(input_signature.shape)  # No spin is zero, so this marks a new chain.

    def forward(self, starts: jax.Array) -> jax.Array:
        if starts.shape != self.state.shape:
            raise LayerError(f"keeps chains of the shape {list(self.state.shape)}, so it needs those spins.")
        spins = jnp.where(self.state == 0, jnp.where(starts > 0, 1.0, -1.0), self.state)
        if not frames.init_trace.get():  # During `init`, the estimator's call initialises the model.
            fixed = *jax.lax.stop_gradient((self.model.weights, self.model.state)), self.rng
            n_steps = self._n_sweeps * spins.shape[1]
            spins = metropolis(lambda it: self.model.pure_fn(it, *fixed)[0], spins, self.rng, n_steps)
        self.state = spins
        return self._estimator(self._operator, self.model, spins)
