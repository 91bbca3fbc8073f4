"""Each optimizer against Trax's recorded output, Optax or its paper, over 100 steps."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from laminax import optimizers as opt
from tests.optimizers import record_trax

RECORDED = [row for row in json.loads(record_trax.OUTPUTS.read_text()) if row[0] in opt.__all__]
PATHS = ["a/bias", "a/kernel", "b/kernel"]
INJECTED_ADAMW = optax.inject_hyperparams(optax.adamw)(0.01, weight_decay=0.3)
KERNELS = {path: "kernel" in path for path in PATHS}


def descend(step_fn, init_fn):
    weights = dict(zip(PATHS, record_trax.initial_weights(), strict=True))
    state, step_fn = jax.jit(init_fn)(weights), jax.jit(step_fn)
    for step in range(record_trax.N_STEPS):
        grads = dict(zip(PATHS, record_trax.gradients(step, weights.values()), strict=True))
        weights, state = step_fn(step, grads, weights, state)
    return np.concatenate([np.ravel(weight) for weight in weights.values()])


def ours(optimizer):
    return descend(
        lambda *args: optimizer.tree_update(*args, optimizer.opt_params)[:2], optimizer.initial_slots
    )


def theirs(transformation):
    def step_fn(step, grads, weights, state):
        updates, state = transformation.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state

    return descend(step_fn, transformation.init)


@pytest.mark.parametrize(("name", "kwargs", "expected"), RECORDED, ids=[f"{n}{k}" for n, k, _ in RECORDED])
def test_agrees_with_trax(name, kwargs, expected):
    np.testing.assert_allclose(ours(getattr(opt, name)(**kwargs)), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "transformation"),
    [
        (
            opt.Adam(0.01, 0, clip_grad_norm=5),
            optax.chain(optax.clip_by_global_norm(5), optax.adam(0.01, eps=1e-5)),
        ),
        (opt.AdamW(0.01, 0.3, b1=0, b2=0.9, eps=0.1), optax.adamw(0.01, 0, 0.9, 0.1, weight_decay=0.3)),
        (opt.AdamW(0.01, 0.3, no_decay="bias"), optax.adamw(0.01, weight_decay=0.3, mask=KERNELS)),
        (opt.AdaBelief(0.01, eps=1e-3), optax.adabelief(0.01, eps=1e-3, eps_root=1e-3)),
        (opt.Lion(0.01, 0.3), optax.lion(0.01, weight_decay=0.3)),
        (opt.SGLD(0.01, temperature=0), optax.sgd(0.01)),
        (opt.OptaxOptimizer(optax.lamb(0.01)), optax.lamb(0.01)),
        (opt.OptaxOptimizer(optax.MultiSteps(optax.sgd(0.1), 3)), optax.MultiSteps(optax.sgd(0.1), 3)),
        (
            opt.OptaxOptimizer(INJECTED_ADAMW, no_decay="bias"),
            optax.adamw(0.01, weight_decay=0.3, mask=KERNELS),
        ),
        (
            opt.OptaxOptimizer(optax.adam(0.01), frozen="a/bias", lr_multipliers={"b": 2}),
            optax.multi_transform(
                dict(zip(PATHS, [optax.set_to_zero(), optax.adam(0.01), optax.adam(0.02)], strict=True)),
                {path: path for path in PATHS},
            ),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_agrees_with_optax(optimizer, transformation):
    np.testing.assert_allclose(ours(optimizer), theirs(transformation), atol=1e-5, rtol=1e-5)


def test_sgld_reaches_the_variance_that_its_formula_gives():
    # On the loss w**2 / 2 a step is (1 - r) w + sqrt(2 r T) z. Its variance settles at T / (1 - r / 2).
    optimizer, weights = opt.SGLD(0.1, temperature=3.0), jnp.full(20_000, 5.0)
    slots, params = optimizer.tree_init(weights)
    weights = jax.lax.fori_loop(
        0, 100, lambda step, w: optimizer.tree_update(step, w, w, slots, params)[0], weights
    )
    assert np.mean(weights) == pytest.approx(0, abs=0.05)
    assert np.var(weights) == pytest.approx(3.0 / 0.95, rel=0.03)


def test_sgld_noise_depends_on_seed_step_and_path_alone():
    def noise(seed=0, step=0, path="b", others=()):
        optimizer, zeros = opt.SGLD(seed=seed), {name: jnp.zeros(3) for name in (path, *others)}
        return optimizer.tree_update(step, zeros, zeros, *optimizer.tree_init(zeros))[0][path].tolist()

    assert noise() == noise(others=["a"])
    assert noise() not in [noise(seed=1), noise(step=1), noise(path="c")]
