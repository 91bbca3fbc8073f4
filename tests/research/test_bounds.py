import itertools

import jax
import numpy as np
import pytest
from scipy import optimize

from laminax import layers as tl
from laminax import optimizers, research, shapes
from laminax.errors import ConfigError, DataError
from laminax.supervised import Loop, TrainTask

METHODS = ("interval", "crown", "optimized")
ACTIVATIONS = [
    *(tl.Relu, tl.LeakyRelu, tl.Elu, tl.Selu, tl.Gelu, tl.FastGelu, tl.Sigmoid, tl.Tanh),
    *(tl.HardSigmoid, tl.HardTanh, tl.Softplus, tl.Swish, lambda: tl.ParametricRelu(-2.0)),
]


def with_random_weights(model, shape, seed):
    generator = np.random.default_rng(seed)
    model.init(shapes.ShapeDtype(shape), jax.random.PRNGKey(seed))
    tl.set_named_weights(
        model, {p: generator.normal(0, 0.7, it.shape) for p, it in model.named_weights().items()}
    )
    return model


def bounds(model, lower, upper, method):
    return jax.device_get(jax.jit(lambda *box: research.output_bounds(model, *box, method))(lower, upper))


def assert_sound_and_ordered(model, shape, seed, methods=METHODS):
    generator = np.random.default_rng(seed)
    centre = generator.normal(size=(4, *shape))
    radius = np.reshape([0, 0.05, 0.5, 30], (4, *[1] * len(shape))) * generator.random(centre.shape)
    lower, upper = np.float32(centre - radius), np.float32(centre + radius)
    shares = generator.random((1000, *lower.shape))
    shares[::2] = shares[::2].round()  # Corners.
    samples = np.float32(lower + shares * (upper - lower))
    outputs = np.asarray(jax.jit(jax.vmap(lambda x: model(x, mode="eval")))(samples))
    found = [bounds(model, lower, upper, method) for method in methods]
    rounding = 2e-5 * (1 + np.abs(outputs).max(axis=0))
    for low, high in found:
        assert np.all(low <= outputs + rounding) and np.all(outputs <= high + rounding)
        np.testing.assert_allclose(low[0], high[0], atol=1e-4)
    for (low, high), (tighter_low, tighter_high) in itertools.pairwise(found):
        assert np.all(tighter_low >= low - rounding) and np.all(tighter_high <= high + rounding)
        assert (tighter_high - tighter_low).sum() < (high - low).sum()


@pytest.mark.parametrize("make", ACTIVATIONS)
def test_an_activation_is_as_it_declares(make):
    layer, x, step = make(), np.linspace(-40, 40, 8001), 0.01
    with jax.enable_x64():
        y = np.asarray(layer(x))
    bends, x = np.abs(np.diff(y, 2)) / step**2, x[1:-1]
    is_smooth = np.all([np.abs(x - kink) > 1.5 * step for kink in (*layer.kinks, 99)], axis=0)
    assert bends[is_smooth].max() <= layer.curvature + 1e-8
    assert bends[np.abs(x) > 20].max() < 1e-7


@pytest.mark.parametrize(
    "seed",
    [0, 7, *(pytest.param(it, marks=pytest.mark.slow) for it in range(len(ACTIVATIONS)) if it not in (0, 7))],
)
def test_no_output_leaves_the_bounds_and_each_method_is_tighter(seed):
    make = ACTIVATIONS[seed]
    model = tl.Serial(tl.Dense(6), make(), tl.Residual(tl.Dense(6), make(), tl.Dropout(0.5)), tl.Dense(2))
    assert_sound_and_ordered(with_random_weights(model, (1, 3), seed), (3,), seed)


@pytest.fixture
def optimizations():
    """The quick tests turn XLA's optimisations off."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def test_narrow_boxes_are_enclosed_when_xla_optimises(optimizations):
    model = tl.Serial(tl.Dense(6), tl.Gelu(), tl.Residual(tl.Dense(6), tl.Gelu()), tl.Dense(2))
    model, generator = with_random_weights(model, (1, 3), 4), np.random.default_rng(0)
    centre, radius = generator.normal(size=(400, 3)), np.geomspace(1e-8, 0.03, 400)[:, None]
    lower, upper = np.float32(centre - radius), np.float32(centre + radius)
    corners = np.reshape(list(itertools.product([False, True], repeat=3)), (8, 1, 3))
    outputs = np.asarray(model(np.where(corners, lower, upper)))
    low, high = bounds(model, lower, upper, "crown")
    assert (np.maximum(low - outputs, outputs - high) / (1 + np.abs(outputs))).max() < 3e-6


@pytest.mark.parametrize("methods", [METHODS[:2], pytest.param(METHODS, marks=pytest.mark.slow)])
def test_convolutions_pooling_and_batch_norm_pass(methods):
    model = tl.Serial(
        *(tl.Conv(3, (3, 3), padding="SAME"), tl.BatchNorm(), tl.Relu(), tl.AvgPool((2, 2))),
        *(tl.Branch(tl.Conv(3, (2, 2), (2, 2), "SAME"), tl.Conv(3, (1, 1), (2, 2))), tl.SubtractTop()),
        *(tl.Negate(), tl.Flatten(), tl.Dense(2)),
    )
    assert_sound_and_ordered(with_random_weights(model, (1, 4, 4, 2), 0), (4, 4, 2), 0, methods)


def exact_minimum(layers, lower, upper, direction):
    """By integer programming: a binary variable says on which side of zero each ReLU's input lies."""
    sizes = [len(lower), *(len(bias) for _, bias in layers[:-1])]
    starts, n_values, big = np.cumsum([0, *sizes]), sum(sizes), 100.0
    pick = np.eye(2 * n_values - sizes[0])
    constraints = []
    for index, (kernel, bias) in enumerate(layers[:-1]):
        before = kernel.T @ pick[starts[index] : starts[index + 1]]
        after, is_on = (
            pick[it + starts[index + 1] : it + starts[index + 2]] for it in (0, n_values - sizes[0])
        )
        constraints += [
            optimize.LinearConstraint(after - before, lb=bias),
            optimize.LinearConstraint(after - before + big * is_on, ub=bias + big),
            optimize.LinearConstraint(after - big * is_on, ub=0),
        ]
    n_hidden, (kernel, bias) = n_values - sizes[0], layers[-1]
    limits = optimize.Bounds([*lower, *[0] * 2 * n_hidden], [*upper, *[big] * n_hidden, *[1] * n_hidden])
    cost = (kernel @ direction) @ pick[starts[-2] : starts[-1]]
    integrality = np.arange(len(pick)) >= n_values
    return (
        optimize.milp(cost, constraints=constraints, integrality=integrality, bounds=limits).fun
        + bias @ direction
    )


def test_the_bounds_enclose_those_of_integer_programming():
    model = with_random_weights(
        tl.Serial(tl.Dense(5), tl.Relu(), tl.Dense(5), tl.Relu(), tl.Dense(2)), (1, 3), 1
    )
    layers = np.array([*map(np.float64, model.named_weights().values()), None], object)[:-1].reshape(3, 2)
    centres = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
    exact_low, exact_high = (
        sign
        * np.array(
            [[exact_minimum(layers, it - 0.5, it + 0.5, sign * way) for way in np.eye(2)] for it in centres]
        )
        for sign in (1, -1)
    )
    for method in METHODS:
        low, high = bounds(model, centres - 0.5, centres + 0.5, method)
        assert np.all(low <= exact_low + 1e-4) and np.all(high >= exact_high - 1e-4)
    assert (high - low).sum() < 1.5 * (exact_high - exact_low).sum()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (tl.Softmax(), "in Softmax at softmax_0"),
        (tl.LayerNorm(name="norm"), "at norm"),
        (tl.Fn("Square", lambda x: x * x), '"mul" in Square'),
        (tl.Fn("Round", lambda x: x.astype("bfloat16")), '"convert_element_type" in Round'),
    ],
)
def test_an_operation_that_bounds_cannot_pass_is_named(layer, message):
    model = with_random_weights(tl.Serial(tl.Dense(2), layer), (1, 2), 0)
    with pytest.raises(ConfigError, match=message):
        research.output_bounds(model, np.zeros((1, 2)), np.ones((1, 2)))


@pytest.mark.parametrize("upper", [[[-1.0]], [[np.nan]], [[np.inf]], [1.0]])
def test_a_box_that_is_none_is_refused(upper):
    with pytest.raises(DataError, match="The bounds"):
        research.output_bounds(tl.Relu(), [[0.0]], upper)


def test_training_on_worst_case_logits_gives_up_a_feature_that_the_box_can_flip():
    labels = np.arange(64, dtype=np.int32) % 2
    noise = np.random.default_rng(0).normal(0, 0.1, 64)
    x = np.float32(np.stack([2 * labels - 1 + noise, 0.2 * (2 * labels - 1)], axis=1))
    model = tl.Dense(2, name="logits")
    robust = research.WorstCaseLogits(model, 0.5, n_warmup_steps=10)
    task = TrainTask([(x, labels)] * 100, tl.CategoryCrossEntropy(), optimizers.Adam(0.05))
    Loop(robust, task, progress=False).run(100)
    assert list(robust.named_weights()) == ["logits/kernel", "logits/bias"]
    strong, weak = np.abs(np.diff(model.weights[0], axis=1))
    assert weak < 0.05 * strong
    assert np.all(np.argmax(robust((x, labels[:, None]), mode="eval")[0], axis=1) == labels)


@pytest.mark.parametrize(
    ("model", "box", "expected"),
    [
        (tl.Residual(tl.StopGradient()), (-1, 3), (-2, 6)),
        (tl.Activation("Sine", jax.numpy.sin, curvature=1), (22, 29), (-1, 1)),
    ],
)
def test_a_stopped_gradient_and_a_curve_far_from_zero_are_enclosed(model, box, expected):
    low, high = np.ravel(bounds(model, *np.float32(box).reshape(2, 1, 1), "crown"))
    assert expected[0] - 0.01 < low <= expected[0] and expected[1] <= high < expected[1] + 0.01


def test_an_activation_that_declares_nothing_is_refused():
    with pytest.raises(ConfigError, match="kinks"):
        tl.Activation("Square", jax.numpy.square)


def test_linear_bounds_refuse_a_model_that_mixes_rows():
    model, x = tl.Fn("Centre", lambda x: x - x.mean(axis=0)), np.float32([[0], [4]])
    np.testing.assert_array_equal(research.output_bounds(model, x, x, "interval"), 2 * [[[-2], [2]]])
    with pytest.raises(ConfigError, match="mixes"):
        research.output_bounds(model, x, x, "crown")
    low, high = bounds(model, x, x, "crown")
    assert np.all(low <= model(x)) and np.all(model(x) <= high)


@pytest.mark.parametrize("method", METHODS[:2])
def test_limits_hold_only_the_values_that_lie_within_them(method):
    x, labels = np.float32([[0.1, 0.9], [5, 200]]), np.zeros(2, np.int32)
    robust = research.WorstCaseLogits(tl.Negate(), 0.5, method=method, limits=(0, 1), mode="eval")
    np.testing.assert_allclose(robust((x, labels))[0], [[-0.6, -0.4], [-5.5, -199.5]], 1e-6)
    with pytest.raises(ConfigError, match="lowest, highest"):
        research.WorstCaseLogits(tl.Negate(), 0.5, limits=(1, 0))
