import functools
import itertools

import jax
import numpy as np
import pytest

from laminax import layers as tl
from laminax import optimizers, research, shapes
from laminax.errors import ConfigError, DataError
from laminax.supervised import Loop, TrainTask

X, Z, LOWERING = np.array([[0, 1], [1, 0]]), np.diag([1, -1]), np.array([[0, 0], [1, 0]])
KEY = jax.random.PRNGKey(0)


def all_spins(n_sites):
    return np.array(list(itertools.product([1, -1], repeat=n_sites)), np.float32)


def on_site(matrix, site, n_sites):
    return functools.reduce(np.kron, [matrix if it == site else np.eye(2) for it in range(n_sites)])


def ising_matrix(n, field, n_bonds):
    bonds = sum(on_site(Z, it, n) @ on_site(Z, (it + 1) % n, n) for it in range(n_bonds))
    return -bonds - field * sum(on_site(X, it, n) for it in range(n))


def machine(n_sites, is_complex):
    model = research.RBM(3, is_complex=is_complex)
    model.init(shapes.ShapeDtype((1, n_sites)), KEY)
    return model, jax.tree.map(lambda it: 5 * it, model.weights)


def assert_value_and_gradient(estimator, operator, exact, is_complex):
    """`exact` is plain linear algebra on the whole state vector."""
    spins, (model, weights) = all_spins(operator.n_sites), machine(operator.n_sites, is_complex)

    def estimated(weights, samples, probabilities=None):
        return estimator(operator, lambda it: model(it, weights), samples, probabilities)

    def flat(value_and_gradient):
        return np.concatenate([np.ravel(it) for it in jax.tree.leaves(value_and_gradient)])

    expected = flat(jax.jit(jax.value_and_grad(lambda it: exact(jax.numpy.exp(model(spins, it)))))(weights))
    probabilities = np.abs(np.exp(jax.jit(lambda: model(spins, weights))())) ** 2
    differentiated = jax.jit(jax.value_and_grad(estimated))
    np.testing.assert_allclose(flat(differentiated(weights, spins, probabilities)), expected, atol=1e-4)

    chains = np.tile(spins[:1], (20_000, 1))
    samples = jax.jit(lambda: research.metropolis(lambda it: model(it, weights), chains, KEY, 40))()
    error = np.linalg.norm(flat(differentiated(weights, samples)) - expected)
    assert error < 0.06 * np.linalg.norm(expected)


@pytest.mark.parametrize("is_complex", [False, True])
def test_the_energy_and_its_gradient_are_exact(is_complex):
    matrix = ising_matrix(3, 0.7, n_bonds=2)

    def exact(state):
        return (state.conj() @ matrix @ state).real / (state.conj() @ state).real

    hamiltonian = research.transverse_field_ising(3, 0.7, periodic=False)
    assert_value_and_gradient(research.energy, hamiltonian, exact, is_complex)


@pytest.mark.parametrize("is_complex", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_gradient_of_an_open_systems_residual_is_exact(is_complex):
    turning = np.array([[0.2, -0.5j], [0.5j, 0]])  # Complex and not symmetric, so a transpose would show.
    matrix = ising_matrix(2, 0.7, n_bonds=1) + on_site(turning, 1, 2)
    jumps = [([0], 0.8 * LOWERING), ([1], LOWERING + 0.3j * Z)]

    def exact(state):
        density = state.reshape(4, 4)
        change = -1j * (matrix @ density - density @ matrix)
        for (site,), small in jumps:
            jump = on_site(small, site, 2)
            loss = jump.conj().T @ jump
            change += jump @ density @ jump.conj().T - (loss @ density + density @ loss) / 2
        return (change * change.conj()).real.sum() / (state.conj() @ state).real

    terms = [*research.transverse_field_ising(2, 0.7, periodic=False).terms, ([1], turning)]
    operator = research.lindbladian(research.SpinOperator(2, terms), jumps)
    assert_value_and_gradient(research.squared_norm, operator, exact, is_complex)


def test_chains_of_a_flat_wave_function_reach_both_parities():
    spins = research.metropolis(lambda it: 0 * it[:, 0], np.ones((4000, 2), np.float32), KEY, 20)
    assert abs(np.prod(spins, axis=1).mean()) < 0.05


def test_a_term_on_a_site_that_is_not_there_is_refused():
    with pytest.raises(ConfigError, match=r"sites \[2\]"):
        research.SpinOperator(2, [([2], X)])


def test_a_model_may_give_a_column_but_no_more():
    spins, matrix, start = all_spins(3), ising_matrix(3, 1, n_bonds=3), np.float32([[0.3], [-0.2], [0.1]])
    hamiltonian, probabilities = research.transverse_field_ising(3), np.exp(2 * spins @ start[:, 0])

    def exact(kernel):
        state = jax.numpy.exp(spins @ kernel[:, 0])
        return state @ matrix @ state / (state @ state)

    def estimated(kernel):
        return research.energy(hamiltonian, lambda it: it @ kernel, spins, probabilities)

    np.testing.assert_allclose(jax.grad(estimated)(start), jax.grad(exact)(start), atol=1e-5)
    assert research.metropolis(lambda it: it @ start, spins, KEY, 2).shape == spins.shape
    with pytest.raises(ConfigError, match="one number for each"):
        estimated(np.ones((3, 2)))


def test_bits_are_not_taken_for_spins():
    bits, flat = (all_spins(2) + 1) / 2, lambda it: 0 * it[:, 0]
    with pytest.raises(DataError, match="Each spin"):
        research.energy(research.transverse_field_ising(2), flat, bits)
    with pytest.raises(DataError, match="Each spin"):
        research.metropolis(flat, bits, KEY, 2)


def test_an_energy_needs_a_hermitian_sum_of_terms():
    hop, flat = np.kron(LOWERING, LOWERING.T), lambda it: 0 * it[:, 0]
    both_ways = research.SpinOperator(2, [([0, 1], hop), ([1, 0], hop)])
    assert research.energy(both_ways, flat, all_spins(2)) == pytest.approx(0.5)
    with pytest.raises(ConfigError, match="Hermitian"):
        research.energy(research.SpinOperator(2, [([0, 1], hop)]), flat, all_spins(2))


@pytest.mark.slow
def test_training_finds_the_steady_state_of_a_driven_spin_that_decays():
    operator = research.lindbladian(research.SpinOperator(1, [([0], 0.5 * X)]), [([0], LOWERING)])
    sampler = research.MonteCarlo(model := research.RBM(4), operator, research.squared_norm)
    task = TrainTask([(np.ones((256, 2), np.float32),)] * 1500, tl.Mean(axis=None), optimizers.Adam(0.01))
    Loop(sampler, task, progress=False).run(1500)
    density = np.exp(np.asarray(model(all_spins(2)))).reshape(2, 2)
    # The optical Bloch equations' solution, where the Rabi frequency equals the rate of decay.
    np.testing.assert_allclose(density / np.trace(density), np.array([[1, -1j], [1j, 2]]) / 3, atol=0.01)


def trained(n_sites, is_complex, n_steps, folder=None):
    model = research.RBM(2 * n_sites, is_complex=is_complex)
    sampler = research.MonteCarlo(model, research.transverse_field_ising(n_sites))
    task = TrainTask([(np.ones((64, n_sites), np.float32),)] * 200, tl.Mean(axis=None), optimizers.Adam(0.02))
    Loop(sampler, task, output_dir=folder, progress=False).run_until(n_steps)
    return np.exp(np.asarray(model(all_spins(n_sites))))


def test_a_resumed_run_finds_the_ground_state_with_the_same_bits(tmp_path):
    trained(3, True, 70, tmp_path)
    state, matrix = trained(3, True, 200, tmp_path), ising_matrix(3, 1, n_bonds=3)
    np.testing.assert_array_equal(state, trained(3, True, 200))
    energy = (state.conj() @ matrix @ state).real / np.linalg.norm(state) ** 2
    np.testing.assert_allclose(energy, np.linalg.eigvalsh(matrix)[0], rtol=1e-3)
