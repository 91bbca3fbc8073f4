import concurrent.futures
import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from laminax import layers as tl
from laminax import models, shapes
from laminax.errors import CheckpointError, ConfigError, LayerError
from laminax.fastmath.random import get_prng
from laminax.shapes import ShapeDtype

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def ready(layer, inputs=X, seed=0):
    layer.init(shapes.signature(inputs), get_prng(seed))
    return layer


class Users(tl.Layer):
    """Weights of its own, a child in an attribute, and a child that is used twice."""

    def __init__(self):
        super().__init__()
        self.first = tl.Dense(3)
        self.twice = [shared := tl.Dense(3), shared]

    def init_weights_and_state(self, input_signature):
        self.weights = (np.ones(input_signature.shape[-1]), jax.random.normal(self.rng, ()))

    def forward(self, x):
        scale, shift = self.weights
        x = self.first(x * scale + shift)
        return self.twice[1](jnp.tanh(self.twice[0](x)))


class Counter(tl.Layer):
    def init_weights_and_state(self, input_signature):
        self.state = 0

    def forward(self, x):
        self.state += 1
        return x


def test_a_users_layer_computes_what_numpy_does():
    layer = ready(Users())
    w = {path: np.asarray(weight) for path, weight in layer.named_weights().items()}
    assert list(w) == [
        f"users_0/{leaf}"
        for leaf in ("0", "1", "dense_0/kernel", "dense_0/bias", "dense_1/kernel", "dense_1/bias")
    ]
    scale, shift, k0, b0, k1, b1 = w.values()
    expected = np.tanh(((X * scale + shift) @ k0 + b0) @ k1 + b1) @ k1 + b1
    np.testing.assert_allclose(layer(X), expected, atol=1e-5)


@pytest.mark.parametrize("transform", ["jit", "vmap", "scan"])
def test_every_weight_of_a_users_layer_trains(transform):
    layer = ready(tl.Scan(Users(), n_carry=0) if transform == "scan" else Users())

    def loss(weights):
        def call(x):
            return layer.pure_fn(x, weights, layer.state, None)[0]

        return jnp.mean(((jax.vmap(call) if transform == "vmap" else call)(X) - X) ** 2)

    step = jax.jit(lambda weights: jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights)))
    weights = layer.weights
    for _ in range(200):
        weights = step(weights)
    assert loss(weights) < loss(layer.weights) / 10
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: np.any(a != b), weights, layer.weights)))


def test_a_combinator_written_for_trax_gathers_its_sublayers_weights():
    class Twice(tl.Layer):
        def __init__(self, layer):
            super().__init__()
            self._sublayers = [layer]

        def init_weights_and_state(self, input_signature):
            weights, state = self.sublayers[0].init(input_signature, use_cache=True)
            self.weights, self.state = (weights,), (state,)

        def forward(self, x):
            state = self.state[0]
            for _ in range(2):
                x, state = self.sublayers[0].pure_fn(x, self.weights[0], state, self.rng, use_cache=True)
            self.state = (state,)
            return x

    layer = Twice(tl.Serial(tl.Dense(3, use_bias=False), counter := Counter()))
    assert layer.summary(shapes.signature(X)).n_weights == 9
    (kernel,) = jax.tree.leaves(ready(layer).weights)
    np.testing.assert_allclose(layer(X), X @ kernel @ kernel, atol=1e-5)
    assert counter.state == 2


def test_a_shared_layer_is_stored_once_and_its_gradients_add():
    dense = tl.Dense(1, use_bias=False)
    model = tl.Serial(dense, dense)
    model.weights = (np.array([[3.0]]), ())
    assert list(model.named_weights()) == ["dense_0/kernel"]
    grads = jax.grad(lambda w: model(np.ones((1, 1)), weights=w).sum())(model.weights)
    assert grads == (6.0, ())  # The derivative of w * w.


def test_shared_state_passes_through_every_use_and_transform():
    counter = Counter()
    always = tl.Fn("True", lambda: jnp.array(True))
    model = ready(
        tl.Serial(counter, tl.Scan(counter, n_carry=0), tl.Cond(always, counter), tl.Remat(counter))
    )
    assert counter.state == 0
    model(X)
    assert counter.state == 1 + len(X) + 1 + 1


def test_paths_and_initial_weights_ignore_dropout_and_wrapping():
    plain = ready(tl.Serial(tl.Dense(4), tl.Serial(tl.Dense(2), tl.LayerNorm(), name="head")))
    wrapped = ready(
        tl.Serial(
            tl.Dropout(0.1),
            [[tl.Serial(tl.Dense(4))]],
            tl.Serial(tl.Dense(2), tl.Dropout(), tl.LayerNorm(), name="head"),
        )
    )
    assert list(plain.named_weights()) == [
        "dense_0/kernel",
        "dense_0/bias",
        "head/dense_0/kernel",
        "head/dense_0/bias",
        "head/layer_norm_0/scale",
        "head/layer_norm_0/bias",
    ]
    np.testing.assert_equal(jax.device_get(plain.named_weights()), jax.device_get(wrapped.named_weights()))


def test_a_duplicate_path_is_refused_and_leaves_no_weights():
    model = tl.Serial(tl.Dense(3, name="a"), tl.Dense(3, name="a"))
    with pytest.raises(LayerError, match='path "a/kernel"'):
        ready(model)
    assert model.weights == ((), ())


def test_init_fills_only_what_is_empty_unless_reset():
    pretrained = ready(tl.Dense(3))
    kernel = pretrained.weights[0]
    model = ready(tl.Serial(pretrained, tl.Dense(2)), seed=1)
    assert model.weights[0][0] is kernel
    model.init(shapes.signature(X), reset=True)
    assert np.all(model.weights[0][0] != kernel)


def test_init_runs_once_and_concretely():
    class Concrete(tl.Layer):
        n_runs = 0

        def init_weights_and_state(self, input_signature):
            self.n_runs += 1
            self.weights = np.asarray(jax.random.normal(self.rng, (3,))) * float(jnp.ones(()))

        def forward(self, x):
            return x * self.weights

    layer = Concrete()
    model = tl.Serial(tl.Scan(layer, n_carry=0), layer)
    assert model.summary(shapes.signature(X)).n_weights == 3
    ready(ready(model))
    assert layer.n_runs == 1


def test_each_use_of_dropout_draws_its_own_mask():
    dropout, ones = tl.Dropout(0.5), np.ones((4, 200), np.float32)
    first, second = tl.Branch(dropout, dropout)(ones)
    rows = tl.Scan(dropout, n_carry=0)(ones)
    assert 0.4 < np.mean(first == second) < 0.6
    assert 0.35 < np.mean(rows[0] == rows[1]) < 0.65


def test_a_calls_mode_is_not_lost_in_a_cached_trace():
    dropout, ones = tl.Dropout(0.5), np.ones(50, np.float32)
    inner = jax.jit(lambda x: dropout(x, rng=get_prng(0)))
    model = tl.Fn("Jitted", lambda x: inner(x))
    assert np.any(model(ones) == 0)
    assert np.all(model(ones, mode="eval") == 1)


def test_remat_changes_no_mask_and_no_gradient():
    def gradient(remat):
        model = ready(
            models.TransformerLM(5, 8, 8, 2, 2, dropout=0.3, remat=remat), tokens := np.ones((1, 4), int)
        )
        return jax.jit(jax.grad(lambda w: model(tokens, weights=w).sum()))(model.weights)

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), gradient(True), gradient(False))


def test_backward_replaces_the_gradient_and_sees_the_calls_mode():
    class Doubling(tl.Layer):
        has_backward = True

        def init_weights_and_state(self, input_signature):
            self.weights = 1.0

        def forward(self, x):
            return x * self.weights

        def backward(self, inputs, output, grad, weights, state, new_state, rng):
            return grad * (2 if self.mode == "eval" else 3), self.weights * 5

    model = ready(tl.Serial(Doubling()))
    grads = jax.jit(jax.grad(lambda x, w: model(x, weights=w, mode="eval").sum(), (0, 1)))(X, model.weights)
    np.testing.assert_equal(jax.device_get(grads), (np.full_like(X, 2), (5.0,)))


def test_threads_do_not_see_each_others_weights():
    model = ready(tl.Serial(tl.Dense(1, use_bias=False), tl.Negate()), one := np.ones((1, 1)))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: model.pure_fn(one, (one * n, ()), (), None)[0].item(), range(100))
    assert list(results) == [-n for n in range(100)]


def test_an_error_names_the_layer_its_place_and_the_users_line_once():
    model = tl.Serial(tl.Serial(tl.Residual(tl.Dense(5), name="feed_forward"), name="block_1"))
    with pytest.raises(LayerError) as caught:
        ready(model)
    line = test_an_error_names_the_layer_its_place_and_the_users_line_once.__code__.co_firstlineno + 1
    assert str(caught.value).splitlines() == [
        "Add in block_1/feed_forward needs inputs of one shape, got float32[4, 3] and float32[4, 5].",
        f"  built at test_base.py:{line}",
        "  A Residual's body must end at the width that it started with (3).",
    ]


STRANGER = ready(tl.Dense(3))


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: tl.Dense(2)(X), "Dense_2 has no weights yet"),
        (lambda: Users()(X), "Users has no weights yet"),
        (lambda: tl.CausalAttention(3)(X[None]), "has no weights yet"),
        (lambda: tl.Serial(tl.Relu(), tl.Add())(X), "Serial needs 2 values on the stack, got 1"),
        (lambda: tl.Fn("Calls", lambda x: STRANGER(x))(X), "Calls calls Dense_3 .* but does not hold it"),
        (lambda: ready(tl.Fn("Builds", lambda x: tl.Dense(2)(x))), "Builds calls Dense_2"),
        (lambda: tl.Serial(tl.Fn("One", lambda x: x, n_out=2))(X), "One has n_out=2, but returned float32"),
        (lambda: tl.Fn("Bad", lambda x: x @ x)(X), r"(?s)Bad failed with TypeError.*inputs: float32\[4, 3\]"),
        (lambda: STRANGER(X.T), "weights for inputs of width 3, got width 4"),
        (lambda: ready(tl.Embedding(5, 2), np.array([1]))(np.array([5])), "token id 5, but has only 5"),
        (lambda: ready(tl.Accelerate(tl.Embedding(5, 2)), np.array([1]))(np.array([-1])), "token id -1"),
        (lambda: tl.CategoryCrossEntropy()((X, np.array([0, 1, 2, 3]))), "got class 3, but has only 3"),
        (lambda: ready(tl.PositionalEncoding(2), X[None]), "sequence of 4 positions, but max_len is 2"),
    ],
)
def test_bad_calls_say_what_is_wrong(act, message):
    with pytest.raises(LayerError, match=message):
        act()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: tl.Serial(tl.Relu), r"call it: Relu\(\)"),
        (lambda: models.TransformerLM(5, d_model=10, n_heads=4), "4 heads and width 10"),
        (lambda: tl.Dropout(1.0), "less than 1, got 1.0"),
        (lambda: tl.Relu()(X, mode="test"), 'got "test"'),
        (lambda: tl.Fn("Any", lambda *xs: xs), "Give n_in"),
    ],
)
def test_bad_arguments_raise_one_plain_error(act, message):
    with pytest.raises(ConfigError, match=message) as caught:
        act()
    assert type(caught.value) is ConfigError
    assert "In call to configurable" not in str(caught.value)


def test_the_older_spellings_work():
    @tl.layer(n_in=2)
    def Mix(xs, share=0.5, **unused_kwargs):
        return xs[0] * share + xs[1]

    assert Mix(share=2)((3, 1)) == 7
    assert tl.Fn(lambda a, b: (b, a)).n_out == 2
    assert tl.Fn(lambda *xs: sum(xs), n_in=3)((1, 2, 3)) == 6
    assert tl.PureLayer(abs).forward(-2, weights=()) == 2
    assert tl.check_shape_agreement(tl.Branch(tl.Dense(2), None), ShapeDtype((4, 3))) == ((4, 2), (4, 3))


def test_repr_nests_and_counts():
    model = tl.Serial(tl.Dense(3), tl.Branch(tl.Relu(), tl.Add()))
    assert repr(model) == "Serial_in2_out2[\n  Dense_3\n  Branch_in2_out2[\n    Relu\n    Add_in2\n  ]\n]"


def test_a_summary_of_a_huge_model_allocates_nothing():
    model = models.TransformerLM(2**20, d_model=2**16, d_ff=8, n_layers=1, n_heads=1, max_len=4)
    summary = model.summary(ShapeDtype((1, 4), np.int32))
    rows = {row.path: row for row in summary.rows}
    assert rows["embedding"].n_weights == 2**36
    assert rows["block_0/attention/query"].n_weights == 2**32 + 2**16
    assert rows["logits"].outputs == ShapeDtype((1, 4, 2**20))
    assert summary.n_weights == sum(row.n_weights for row in summary.rows)


def test_a_wrong_file_loads_nothing_and_names_each_weight(tmp_path):
    ready(tl.Serial(tl.Dense(3), tl.Dense(4), tl.LayerNorm())).save_to_file(tmp_path / "saved")
    model = ready(tl.Serial(tl.Dense(3), tl.Dense(5), tl.RMSNorm()), seed=1)
    before = copy.deepcopy(model.named_weights())
    with pytest.raises(CheckpointError) as caught:
        model.init_from_file(tmp_path / "saved")
    for line in ("missing: rms_norm_0/scale", "extra: layer_norm_0/bias", "misshapen: dense_1/bias is [4]"):
        assert line in str(caught.value)
    np.testing.assert_equal(jax.device_get(model.named_weights()), jax.device_get(before))


def test_a_partial_load_takes_what_fits_and_reports_the_rest(tmp_path, caplog):
    saved = ready(tl.Serial(tl.Dense(3), tl.Dense(4)))
    saved.save_to_file(tmp_path / "saved")
    model = tl.Serial(tl.Dense(3), tl.Dense(5))
    model.init_from_file(tmp_path / "saved", partial=True)
    np.testing.assert_array_equal(model.weights[0][0], saved.weights[0][0])
    assert model(X).shape == (4, 5)
    assert "misshapen: dense_1/kernel" in caplog.text


def test_state_is_loaded_unless_only_weights_are_asked_for(tmp_path):
    saved = ready(tl.Serial(tl.Dense(3), Counter()))
    saved(X)
    saved.save_to_file(tmp_path / "saved")
    assert tl.Serial(tl.Dense(3), Counter()).init_from_file(tmp_path / "saved")[1] == ((), 1)
    assert tl.Serial(tl.Dense(3), Counter()).init_from_file(tmp_path / "saved", weights_only=True)[1] == (
        (),
        0,
    )


class Affine(tl.Layer):
    """As many Trax programs write one: a fixed name, a weightless child, and a test of `_mode`."""

    def __init__(self, mode="train"):
        super().__init__(name="shift")
        self._mode, self._activation, self._library = mode, tl.Relu(), np

    def init_weights_and_state(self, input_signature):
        self.weights = (np.ones(3), np.zeros(3))

    def forward(self, x):
        return self._activation(x * self.weights[0] + self.weights[1] + (100 if self._mode == "train" else 0))


def test_a_layer_written_for_trax_keeps_its_bare_weights_and_follows_the_calls_mode():
    model = tl.Serial(Affine(), Affine())
    assert model.output_signature(shapes.signature(X)) == shapes.signature(X)
    assert list(ready(model).named_weights()) == ["affine_0/0", "affine_0/1", "affine_1/0", "affine_1/1"]
    model.sublayers[0].weights = (np.array([1, 2, 3.0]), np.full(3, 10.0))
    assert model(np.ones(3), mode="eval").tolist() == [11, 12, 13]
    assert model(np.ones(3)).tolist() == [211, 212, 213]
    model.mode = "eval"
    assert model(np.ones(3)).tolist() == [11, 12, 13]


@pytest.mark.parametrize("inner", [lambda: tl.Dense(2), lambda: tl.Serial(tl.Dense(2), Counter())])
def test_a_wrapper_written_for_trax_takes_its_childs_weights_as_its_own(inner):
    class Wrapper(tl.Layer):
        def __init__(self):
            super().__init__()
            self._inner = inner()

        def init_weights_and_state(self, input_signature):
            self.weights, self.state = self._inner.init(input_signature)

        def forward(self, x):
            y, self.state = self._inner.pure_fn(x, self.weights, self.state, self.rng)
            return y

    assert Wrapper().summary(shapes.signature(X)).n_weights == 8
    kernel, bias = jax.tree.leaves((layer := ready(Wrapper())).weights)
    np.testing.assert_allclose(layer(X), X @ kernel + bias, atol=1e-5)


def test_weights_nest_as_in_trax():
    dense = ready(tl.Dense(3))
    assert tl.Branch(dense).weights is dense.weights
    assert tl.Residual(dense).weights[0][1][1] is dense.weights


def test_a_lone_layer_needs_no_signature_and_may_use_numpy():
    class Doubling(tl.Layer):
        def forward(self, x):
            return np.dot(x, 2)

    assert tl.Embedding(4, 2).init(None)[0].shape == (4, 2)
    np.testing.assert_array_equal(ready(Doubling())(X), 2 * X)
    with pytest.raises(LayerError, match="forward is traced"):
        ready(tl.Serial(Doubling()))


@pytest.mark.parametrize("wrap", [tl.Remat, lambda layer: tl.Scan(layer, n_carry=0)])
def test_a_bad_id_is_named_from_inside_a_transform(wrap):
    with pytest.raises(LayerError, match="token id 7"):
        ready(tl.Accelerate(wrap(tl.Embedding(5, 2))), np.array([1, 1]))(np.array([1, 7]))


def test_a_bad_class_gives_nan_under_a_users_own_jit():
    assert np.isnan(jax.jit(tl.CategoryCrossEntropy())((X, np.array([0, 1, 2, 7]))))


def test_an_error_in_a_users_forward_names_the_line_that_raised_it():
    def faulty(x):
        return x.absent

    with pytest.raises(tl.LayerError, match=f"raised at test_base.py:{faulty.__code__.co_firstlineno + 1}\n"):
        tl.Fn("Faulty", faulty)(np.ones(2))
