"""What a training step may rely on, whichever optimizer it is given."""

import copy

import cloudpickle
import gin
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from laminax import optimizers as opt
from laminax import trees
from laminax.errors import ConfigError, TrainingError

BUILT_IN = [
    opt.SGD,
    opt.SGLD,
    opt.Momentum,
    opt.RMSProp,
    opt.Adam,
    opt.AdamW,
    opt.AdaBelief,
    opt.Lion,
    opt.SM3,
]


class UsersOptimizer(opt.Optimizer):
    def __init__(self, learning_rate=0.1, boost=2, **rules):
        super().__init__(learning_rate=learning_rate, boost=boost, **rules)

    def init(self, weights):
        zeros = jnp.zeros_like(weights)
        return [zeros, zeros, weights, 0, 0.0]

    def update(self, step, grads, weights, slots, opt_params):
        weights = weights - opt_params["learning_rate"] * opt_params["boost"] * grads
        return weights, (grads, slots[0], weights, slots[3] + 1, 1.0)


def adafactor(**rules):
    return opt.Adafactor(do_momentum=True, momentum_in_bfloat16=True, beta1=0.5, **rules)


def wrapped(**rules):
    return opt.OptaxOptimizer(optax.inject_hyperparams(optax.adam)(0.1), **rules)


def one_step(optimizer, weights, grads=None, **changes):
    slots, params = optimizer.tree_init(weights)
    return optimizer.tree_update(0, weights if grads is None else grads, weights, slots, params | changes)


def ones(*paths):
    return {path: jnp.ones(()) for path in paths}


@pytest.mark.parametrize("build", [*BUILT_IN, adafactor, wrapped, UsersOptimizer])
def test_a_donating_step_compiles_once_and_follows_its_hyperparameters(build):
    optimizer = cloudpickle.loads(cloudpickle.dumps(copy.deepcopy(build(frozen="ice", clip_grad_norm=9))))
    start = {"kernel": np.ones((2, 3), jnp.bfloat16), "gain": np.float32(1), "ice": np.ones(2, np.float32)}
    grads = {"kernel": 0 * start["kernel"], "gain": np.float32(2), "ice": np.full(2, np.nan, np.float32)}
    weights = jax.device_put(start)
    layout = jax.eval_shape(optimizer.initial_slots, weights)
    slots, traces = optimizer.initial_slots(weights), []
    assert slots.keys() == weights.keys() and slots["ice"] == ()

    def train(step, weights, slots, params):
        traces.append(step)
        return optimizer.tree_update(step, grads, weights, slots, params, store_slots=False)

    train, gains = jax.jit(train, donate_argnums=(1, 2)), []
    for step, rate in enumerate([0.0, 0.1, 0.1]):
        optimizer.opt_params["learning_rate"] = rate
        params = jax.tree.map(np.float32, optimizer.opt_params)
        weights, slots, metrics = train(np.int32(step), weights, slots, params)
        gains.append(float(np.array(weights["gain"])))

    assert len(traces) == 1 and optimizer.slots is None
    assert gains[0] == pytest.approx(1, abs=2e-5) and abs(gains[1] - 1) > 1e-3
    assert trees.first_difference((weights, slots), (start, layout)) is None
    assert not any(slot.weak_type for slot in jax.tree.leaves(slots))
    assert weights["ice"].tolist() == [1, 1]
    assert metrics["gradients_l2"] == 2 and np.isfinite(metrics["weights_l2"])


def test_other_trees_get_a_tuple_of_slots_in_leaf_order():
    weights = ((), (jnp.ones(()), [jnp.ones(2), jnp.arange(2)]))
    new, slots, _ = one_step(opt.Momentum(0.5, weight_decay_rate=0, nesterov=False), weights)
    assert jax.tree.map(jnp.shape, slots) == ((), (2,), ())
    assert jax.tree.map(lambda x: x.tolist(), new) == ((), (0.5, [[0.5, 0.5], [0, 1]]))


def test_nested_dicts_are_matched_by_their_joined_keys():
    new, slots, _ = one_step(opt.SGD(1, frozen="a/y"), {"a": ones("x", "y")})
    assert (new, slots) == ({"a": {"x": 0, "y": 1}}, {"a": {"x": (), "y": ()}})


def test_slots_are_stored_unless_traced():
    optimizer = opt.Momentum()
    one_step(optimizer, ones("a"))
    jax.eval_shape(lambda weights: one_step(optimizer, weights), ones("b"))
    assert optimizer.slots == {"a": 1}


@pytest.mark.parametrize(("limit", "expected"), [(2.5, {"a": -0.5, "b": -1}), (50.0, {"a": -2, "b": -3})])
def test_clipping_is_by_the_joint_length_of_the_trainable_gradients(limit, expected):
    optimizer = opt.SGD(1, clip_grad_norm=1, frozen="ice")
    new, _, metrics = one_step(optimizer, ones("a", "b", "ice"), {"a": 3.0, "b": 4.0}, clip_grad_norm=limit)
    assert new == expected | {"ice": 1}
    assert metrics == {"gradients_l2": 5, "weights_l2": pytest.approx(np.hypot(*expected.values()))}


def test_multipliers_that_match_one_path_multiply():
    optimizer = UsersOptimizer(0.5, lr_multipliers={"body": 0.25, "bias": 2})
    new, _, _ = one_step(optimizer, ones("body/bias", "body/kernel", "head/kernel"))
    assert new == {"body/bias": 0.5, "body/kernel": 0.75, "head/kernel": 0}


@pytest.mark.parametrize(
    ("build", "decay"),
    [(build, "weight_decay_rate") for build in (opt.Adam, opt.Momentum, opt.Adafactor)]
    + [(build, "weight_decay") for build in (opt.AdamW, opt.AdaBelief, opt.Lion, opt.SM3)],
)
def test_no_decay_spares_only_its_weights(build, decay):
    new, _, _ = one_step(build(no_decay="bias", **{decay: 0.5}), ones("bias", "w"), {"bias": 0.0, "w": 0.0})
    assert new["bias"] == 1 and new["w"] < 1


def test_no_decay_without_a_decay_is_reported(caplog):
    UsersOptimizer(no_decay="a").initial_slots(ones("a"))
    assert "no_decay has no effect" in caplog.text


@pytest.mark.parametrize("build", [opt.Adam, wrapped])
def test_everything_may_be_frozen(build):
    assert build(frozen="a").trainable(["c", "a/x", "b"]) == ["c", "b"]
    assert one_step(build(frozen="*"), ones("a"))[:2] == ({"a": 1}, {"a": ()})


def test_bfloat16_weights_get_float32_slots():
    slots = jax.eval_shape(opt.Adam().initial_slots, {"a": np.ones(2, jnp.bfloat16)})
    assert {slot.dtype.name for slot in slots["a"]} == {"float32"}


def test_optax_state_is_kept_with_the_weight_that_it_belongs_to():
    slots = jax.eval_shape(
        opt.OptaxOptimizer(optax.adam(1)).initial_slots, {"b": jnp.ones(2), "a": jnp.ones(())}
    )
    assert jax.tree.map(jnp.shape, slots) == {
        "a": {"0.count": (), "0.mu": (), "0.nu": ()},
        "b": {"0.mu": (2,), "0.nu": (2,)},
    }


def test_optaxs_random_keys_become_slots_that_a_checkpoint_can_hold():
    noisy, ours = optax.add_noise(1.0, 0.5, key=3), ones("a")
    optimizer, theirs = opt.OptaxOptimizer(noisy), ours
    slots, state = optimizer.initial_slots(ours), noisy.init(theirs)
    for step in range(2):
        ours, slots, _ = optimizer.tree_update(step, ones("a"), ours, jax.tree.map(np.array, slots), {})
        updates, state = noisy.update(ones("a"), state)
        theirs = optax.apply_updates(theirs, updates)
    assert ours == theirs


def test_optax_may_need_real_weights_to_start():
    assert opt.OptaxOptimizer(optax.lbfgs(0.1, linesearch=None)).opt_params == {}


def test_an_infinite_limit_clips_nothing():
    assert one_step(opt.SGD(1, clip_grad_norm=np.inf), ones("a"))[0] == {"a": 0}


def test_optax_exposes_the_injected_numbers_that_it_does_not_schedule():
    sgd, scale = optax.inject_hyperparams(optax.sgd), optax.inject_hyperparams(optax.scale)
    assert opt.OptaxOptimizer(optax.sgd(1)).opt_params == {}
    assert opt.OptaxOptimizer(sgd(optax.constant_schedule(1.0), momentum=0.5)).opt_params == {"momentum": 0.5}
    twice = opt.OptaxOptimizer(optax.chain(scale(2.0), scale(-1.0)))
    assert twice.opt_params == {"0.step_size": 2, "1.step_size": -1}
    assert one_step(twice, ones("a"), **{"0.step_size": 4.0})[0] == {"a": -3}


def test_optax_with_a_mask_by_path_exposes_its_numbers_once_it_sees_the_weights():
    masked = optax.inject_hyperparams(optax.add_decayed_weights)(0.5, mask={"a": True, "b": False})
    assert opt.OptaxOptimizer(masked).tree_init(ones("a", "b"))[1] == {"weight_decay": 0.5}


@pytest.mark.parametrize("build", [*BUILT_IN, opt.Adafactor, opt.OptaxOptimizer])
def test_gin_refuses_a_misspelt_binding(build):
    with pytest.raises(ValueError, match="frozn"):
        gin.parse_config(f"{build.__name__}.frozn = 'a'")


def test_gin_bindings_reach_only_their_own_optimizer():
    gin.parse_config("Adam.b1 = 0.5\nAdam.lr_multipliers = {'a': 2}")
    assert (opt.Adam().opt_params["b1"], opt.Adam().lr_multipliers) == (0.5, {"a": 2})
    assert (opt.AdamW().opt_params["b1"], opt.AdamW().lr_multipliers) == (0.9, {})


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: opt.SGD(-1), "SGD needs learning_rate to be a number of at least 0, got -1"),
        (lambda: opt.SGD("1e-3"), "got '1e-3'"),
        (lambda: opt.SGD(float("nan")), "got nan"),
        (lambda: opt.SGD(lambda step: 1), "as lr_schedule"),
        (lambda: opt.SGD(clip_grad_norm=0), "clip_grad_norm"),
        (lambda: opt.Adam(b2=1), "Adam needs b2 to be a number of at least 0 and below 1, got 1"),
        (lambda: opt.SGLD(seed=0.5), "SGLD needs seed"),
        (lambda: opt.SGLD(seed=2**32), "SGLD needs seed"),
        (lambda: opt.SGD(float("inf")), "got inf"),
        (lambda: opt.SGD(frozen=[0]), "takes path patterns"),
        (lambda: opt.SGD(lr_multipliers=["a"]), "maps path patterns"),
        (lambda: opt.SGD(lr_multipliers={"a": -1}), r'lr_multipliers\["a"\]'),
        (lambda: opt.Adam(frozen="baias").tree_init(ones("bias")), 'Adam.frozen.*Did you mean "bias"'),
        (lambda: opt.Adam(no_decay="x").tree_init(ones("a")), "no_decay.*matches no weight"),
        (lambda: opt.Adam(lr_multipliers={"x": 1}).trainable(["a"]), "lr_multipliers.*matches no weight"),
        (lambda: opt.OptaxOptimizer(opt.Adam), "Call it first"),
        (lambda: opt.OptaxOptimizer(optax.adam), "Call it first"),
        (lambda: opt.OptaxOptimizer("adam"), "got 'adam'"),
        (lambda: opt.OptaxOptimizer(optax.adamw(1), no_decay="a").tree_init(ones("a")), "inject_hyperparams"),
    ],
)
def test_bad_settings_are_refused(act, message):
    with pytest.raises(ConfigError, match=message):
        act()


@pytest.mark.parametrize(
    ("grads", "slots", "message"),
    [
        ({}, {"a": 0.0}, "a needs a gradient of shape .*got none"),
        ({"a": np.ones(2)}, {"a": 0.0}, r"got one of shape \(2,\)"),
        ({"a": 1.0}, {"b": 0.0}, "slots do not belong"),
        ({"a": 1.0}, None, "tree_init"),
        ({"a": 1.0}, {"a": 0}, r"changed the slots of a from \(int\[\]\) to \(float\[\]\)"),
    ],
)
def test_trees_that_do_not_fit_are_refused(grads, slots, message):
    with pytest.raises(TrainingError, match=message):
        opt.Momentum().tree_update(0, grads, ones("a"), slots, {})
