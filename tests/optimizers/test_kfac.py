import jax
import numpy as np
import pytest
from scipy import special

from laminax import layers as tl
from laminax import optimizers, shapes
from laminax.errors import ConfigError
from laminax.optimizers.curvature import LinearMap
from laminax.supervised import Loop, TrainTask

GENERATOR = np.random.default_rng(0)
X = np.float32(GENERATOR.normal(size=(40, 3)) @ GENERATOR.normal(size=(3, 3)) + 1)
Y, LABELS = GENERATOR.normal(size=(40, 2)).astype(np.float32), GENERATOR.integers(3, size=40, dtype=np.int32)


def flat(model):
    return np.concatenate([np.ravel(it) for it in model.named_weights().values()], dtype=np.float64)


def first_step(model, batch, loss, n_microbatches=1, **options):
    """The weights, and the direction that the first step takes from them."""
    model.init(shapes.signature(batch[0]), jax.random.PRNGKey(0))
    before = flat(model)
    task = TrainTask([batch], loss, optimizers.KFAC(0.5, 0.01, **options))
    Loop(model, task, n_microbatches=n_microbatches, progress=False).run(1)
    return before, (before - flat(model)) / 0.5


def with_ones(rows):
    return np.hstack([rows, np.ones((len(rows), 1))])


def test_on_one_linear_layer_a_step_is_the_natural_gradient():
    weights, step = first_step(tl.Dense(2), (X, Y), tl.L2Loss(), estimator="exact")
    jacobian = np.kron(with_ones(X), np.eye(2))  # Of all outputs, by all weights.
    fisher, gradient = (2 * jacobian.T @ it / Y.size for it in (jacobian, jacobian @ weights - Y.ravel()))
    np.testing.assert_allclose(
        step, np.linalg.solve(fisher + 0.01 * np.eye(8), gradient), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize(
    ("estimator", "tolerance"), [("exact", 1e-3), ("empirical", 1e-3), ("sampled", 0.03)]
)
def test_each_estimator_gives_its_kronecker_factors_of_a_softmax(estimator, tolerance):
    n_copies = 2000 if estimator == "sampled" else 1
    batch = np.tile(X, (n_copies, 1)), np.tile(LABELS, n_copies)
    weights, step = first_step(tl.Dense(3), batch, tl.CategoryCrossEntropy(), estimator=estimator)
    rows = with_ones(X)
    p = special.softmax(rows @ weights.reshape(4, 3), axis=1)
    errors = p - np.eye(3)[LABELS]
    of_outputs = errors.T @ errors if estimator == "empirical" else np.diag(p.sum(axis=0)) - p.T @ p
    fisher = np.kron(rows.T @ rows / 40, of_outputs / 40)
    expected = np.linalg.solve(fisher + 0.01 * np.eye(12), (rows.T @ errors / 40).ravel())
    assert np.linalg.norm(step - expected) < tolerance * np.linalg.norm(expected)


def test_a_vector_of_outputs_is_one_for_each_example():
    model = tl.Serial(tl.Dense(1), tl.Fn("Squeeze", lambda it: it[:, 0]))
    weights, step = first_step(model, (X, Y[:, 0]), tl.L2Loss(), estimator="empirical")
    rows = with_ones(X)
    errors = 2 * (rows @ weights - Y[:, 0])
    fisher = rows.T @ rows / 40 * (errors**2).mean()
    np.testing.assert_allclose(step, np.linalg.solve(fisher + 0.01 * np.eye(4), rows.T @ errors / 40), 1e-3)


def test_a_summed_loss_has_the_curvature_of_all_its_microbatches():
    batch = X.repeat(4, axis=0), LABELS.repeat(4), np.ones(160, np.float32)
    model = tl.Serial(tl.Dense(3), tl.LogSoftmax())
    weights, step = first_step(model, batch, tl.CrossEntropySum(), n_microbatches=4, estimator="exact")
    rows = with_ones(X)
    p = special.softmax(rows @ weights.reshape(4, 3), axis=1)
    fisher = 4 * np.kron(rows.T @ rows / 40, np.diag(p.sum(axis=0)) - p.T @ p)
    expected = np.linalg.solve(fisher + 0.01 * np.eye(12), 4 * (rows.T @ (p - np.eye(3)[LABELS])).ravel())
    assert np.linalg.norm(step - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("estimator", ["sampled", "exact"])
def test_a_loss_with_no_curvature_gets_the_empirical_one(estimator):
    picking = tl.Fn("Picking", lambda log_probs, labels: -log_probs[np.arange(40), labels].mean())
    model = tl.Serial(tl.Dense(3), tl.LogSoftmax())
    weights, step = first_step(model, (X, LABELS), picking, estimator=estimator)
    rows = with_ones(X)
    errors = special.softmax(rows @ weights.reshape(4, 3), axis=1) - np.eye(3)[LABELS]
    fisher = np.kron(rows.T @ rows / 40, errors.T @ errors / 40)
    expected = np.linalg.solve(fisher + 0.01 * np.eye(12), (rows.T @ errors / 40).ravel())
    assert np.linalg.norm(step - expected) < 1e-3 * np.linalg.norm(expected)


def test_a_convolutions_step_is_that_of_a_dense_layer_on_its_windows():
    images, targets = (GENERATOR.normal(size=it).astype(np.float32) for it in [(9, 2, 5), (9, 4, 3)])
    conv = tl.Conv(3, (2,), dimension_numbers=("NCW", "OIW", "NWC"))
    weights, step = first_step(conv, (images, targets), tl.L2Loss(), estimator="exact")
    weights, step = (np.append(it[:12].reshape(3, 4).T, it[12:]) for it in (weights, step))
    windows = np.array([image[:, at : at + 2].ravel() for image in images for at in range(4)])
    jacobian, wanted = np.kron(with_ones(windows), np.eye(3)), targets.ravel()
    fisher, gradient = (2 * jacobian.T @ it / wanted.size for it in (jacobian, jacobian @ weights - wanted))
    expected = np.linalg.solve(fisher + 0.01 * np.eye(15), gradient)
    np.testing.assert_allclose(step, expected, rtol=1e-3, atol=1e-4)


def padded_windows(signals, before, after, stride):
    padded = np.pad(signals, [(0, 0), (before, after), (0, 0)])
    return [it[at : at + 3].ravel() for it in padded for at in range(0, len(it) - 2, stride)]


@pytest.mark.parametrize(
    ("make", "windows_of"),
    [
        (tl.Conv, lambda it: padded_windows(it, 0, 1, stride=2)),
        (tl.ConvTranspose, lambda it: padded_windows(np.insert(it, [1, 2, 3], 0, axis=1), 2, 1, stride=1)),
    ],
)
def test_strides_and_padding_change_only_the_windows(make, windows_of):
    generator = np.random.default_rng(0)
    signals = generator.normal(size=(9, 4, 2)).astype(np.float32)
    jacobian = np.kron(with_ones(windows_of(signals)), np.eye(3))
    targets = generator.normal(size=len(jacobian)).astype(np.float32)
    conv = make(3, (3,), (2,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))
    weights, step = first_step(conv, (signals, targets.reshape(9, -1, 3)), tl.L2Loss(), estimator="exact")
    fisher, gradient = (2 * jacobian.T @ it / targets.size for it in (jacobian, jacobian @ weights - targets))
    np.testing.assert_allclose(step, np.linalg.solve(fisher + 0.01 * np.eye(21), gradient), 1e-3, 1e-4)


def test_any_other_weight_gets_the_diagonal():
    ids = np.arange(4, dtype=np.int32)
    weights, step = first_step(tl.Embedding(5, 2), (ids, Y[:4]), tl.L2Loss(), estimator="exact")
    np.testing.assert_allclose(step[:8], (weights[:8] - Y[:4].ravel()) / 4 / (1 / 4 + 0.01), rtol=1e-4)
    assert not step[8:].any()


def test_it_trains_a_mixed_model_and_resumes_exactly(tmp_path):
    def trained(n_steps, folder):
        shared = tl.Dense(3, name="shared")
        model = tl.Serial(
            shared, tl.LayerNorm(), tl.Dropout(0.1), shared, tl.Frozen(tl.Dense(8)), tl.Tanh(), tl.Dense(2)
        )
        optimizer = optimizers.KFAC(0.05, 0.01, inverse_period=4, curvature_period=2, norm_constraint=0.01)
        task = TrainTask([(X, np.sin(X[:, :2]))] * 40, tl.L2Loss(), optimizer, n_steps_per_checkpoint=10)
        loop = Loop(model, task, output_dir=folder, n_microbatches=2, progress=False)
        loop.run_until(n_steps)
        return loop

    trained(7, tmp_path)
    resumed, whole = trained(40, tmp_path), trained(40, None)
    np.testing.assert_array_equal(flat(resumed.model), flat(whole.model))
    losses = [it for _, it in whole.history.get("train", "training/loss")]
    assert losses[-1] < 0.5 * losses[0]


def test_a_layer_too_wide_for_factors_gets_the_diagonal():
    optimizer = optimizers.KFAC(max_factor_size=3).for_model(
        [LinearMap("a", None, 1), LinearMap("b", None, 1)]
    )
    slots = optimizer.initial_slots({"a": np.ones((3, 3)), "b": np.ones((3, 4))})
    assert "factors" in slots["a"] and "diagonal" in slots["b"]


def test_it_says_that_it_needs_a_model():
    with pytest.raises(ConfigError, match="TrainTask"):
        optimizers.KFAC().tree_init({"a": np.ones(2)})
