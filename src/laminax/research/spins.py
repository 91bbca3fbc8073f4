"""Operators on quantum spins. A configuration is a row of +1 (up, the first basis state) and -1 (down)."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from laminax.arguments import require_counts, require_numbers
from laminax.errors import ConfigError, DataError
from laminax.layers.base import frames

Term: TypeAlias = tuple[Sequence[int], ArrayLike]  # Some sites, and a matrix of side `2 ** len(sites)`.
LogAmplitudes: TypeAlias = Callable[[jax.Array], jax.Array]  # From configurations `[batch, n_sites]`.

PAULI_X, PAULI_Z = np.array([[0.0, 1.0], [1.0, 0.0]]), np.diag([1.0, -1.0])


def evaluate(log_amplitudes: LogAmplitudes, spins: jax.Array) -> jax.Array:
    """The function's results as `[batch]`. A model that ends in `Dense(1)` gives `[batch, 1]`."""
    if not frames.has_tracers(spins) and np.any(np.abs(np.asarray(spins)) != 1):
        raise DataError("Each spin must be +1 or -1. For bits, pass 2 * bits - 1.")
    if (logs := log_amplitudes(spins)).shape not in [(len(spins),), (len(spins), 1)]:
        raise ConfigError(
            f"A wave function gives one number for each configuration, but for {len(spins)} it gave the "
            f"shape {list(logs.shape)}."
        )
    return logs.reshape(-1)


def _rows(spins: Any, sites: Sequence[int]) -> Any:
    """For each configuration, its row in a matrix on these sites."""
    return ((spins[:, np.array(sites, int)] < 0) << np.arange(len(sites))[::-1]).sum(axis=1)


class SpinOperator:
    """A sum of terms that each act on a few sites. A term's first site is the outer one of its `np.kron`.

    >>> field = SpinOperator(2, [([0], PAULI_Z), ([1], PAULI_Z)])
    >>> field.local_values(lambda spins: jnp.zeros(len(spins)), jnp.array([[1, 1], [1, -1]])).tolist()
    [2.0, 0.0]
    """

    def __init__(self, n_sites: int, terms: Iterable[Term]) -> None:
        require_counts(self, n_sites=n_sites)
        self.n_sites, self.terms = n_sites, [(list(sites), np.asarray(matrix)) for sites, matrix in terms]
        # Terms that flip the same sites share one evaluation of the wave function.
        self._by_flips: dict[frozenset[int], list[tuple[list[int], np.ndarray]]] = collections.defaultdict(
            list
        )
        for sites, matrix in self.terms:
            if len(set(sites) & set(range(n_sites))) < len(sites) or matrix.shape != 2 * (2 ** len(sites),):
                raise ConfigError(
                    f"A term needs different sites from 0 to {n_sites - 1}, and a square matrix of side 2 to "
                    f"the power of their number. This one has the sites {sites} and the shape {matrix.shape}."
                )
            rows = np.arange(len(matrix))
            for pattern in rows:
                if (elements := matrix[rows, rows ^ pattern]).any():
                    flipped = frozenset(site for bit, site in enumerate(sites[::-1]) if pattern >> bit & 1)
                    self._by_flips[flipped].append((sites, elements))

    def local_values(self, log_amplitudes: LogAmplitudes, spins: jax.Array) -> jax.Array:
        """`(O ψ)(s) / ψ(s)` for each configuration `s`."""
        if spins.shape[1:] != (self.n_sites,):
            raise ConfigError(f"The operator needs spins [batch, {self.n_sites}], got {list(spins.shape)}.")
        signs = np.array(
            [[1 - 2 * (site in it) for site in range(self.n_sites)] for it in [(), *self._by_flips]]
        )
        reached = spins * signs[:, None].astype(spins.dtype)
        logs = evaluate(log_amplitudes, reached.reshape(-1, self.n_sites)).reshape(len(signs), len(spins))
        total = jnp.zeros(len(spins))
        for ratios, terms in zip(jnp.exp(logs[1:] - logs[0]), self._by_flips.values(), strict=True):
            for sites, elements in terms:
                total += jnp.asarray(elements)[_rows(spins, sites)] * ratios
        return total

    @functools.cached_property
    def is_hermitian(self) -> bool:
        """As far as 256 random rows of its matrix show. Its terms need not each be Hermitian."""
        spins = np.random.default_rng(0).choice([-1, 1], (256, self.n_sites))
        for flipped, terms in self._by_flips.items():
            reached = np.where(np.isin(np.arange(self.n_sites), list(flipped)), -spins, spins)
            there, back = (sum(it[_rows(at, sites)] for sites, it in terms) for at in (spins, reached))
            if not np.allclose(there, np.conj(back), atol=1e-6 * sum(np.abs(it).max() for _, it in terms)):
                return False
        return True


def transverse_field_ising(n_sites: int, field: float = 1.0, *, periodic: bool = True) -> SpinOperator:
    """The Hamiltonian `-Σ Z[i] Z[i + 1] - field Σ X[i]` of a ring, or of an open chain."""
    require_counts("transverse_field_ising", n_sites=n_sites, least=2)
    require_numbers("transverse_field_ising", field=field)
    bonds = [
        ([site, (site + 1) % n_sites], np.kron(-PAULI_Z, PAULI_Z)) for site in range(n_sites - (not periodic))
    ]
    return SpinOperator(n_sites, bonds + [([site], -field * PAULI_X) for site in range(n_sites)])


def lindbladian(hamiltonian: SpinOperator, jumps: Iterable[Term]) -> SpinOperator:
    """The operator `L` for which `drho/dt = L rho = -i [H, rho] + Σ (J rho J† - {J† J, rho} / 2)`.

    It acts on twice as many sites: a row index of the density matrix, followed by a column index.
    """
    n_sites, terms = hamiltonian.n_sites, []

    def add(sites: list[int], left: np.ndarray, right: np.ndarray) -> None:
        """The term `left rho right`."""
        terms.append((sites + [site + n_sites for site in sites], np.kron(left, right.T)))

    for sites, matrix in hamiltonian.terms:
        add(sites, -1j * matrix, np.eye(len(matrix)))
        add(sites, np.eye(len(matrix)), 1j * matrix)
    for sites, jump in SpinOperator(n_sites, jumps).terms:
        add(sites, jump, jump.conj().T)
        add(sites, -jump.conj().T @ jump / 2, np.eye(len(jump)))
        add(sites, np.eye(len(jump)), -jump.conj().T @ jump / 2)
    return SpinOperator(2 * n_sites, terms)
