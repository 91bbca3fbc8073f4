"""Records what Trax 1.4.1's optimizers and schedules compute, as trax_outputs.json.

Run it with a Python that has Trax: `python tests/optimizers/record_trax.py`.
"""

import json
from pathlib import Path

import numpy as np

OUTPUTS = Path(__file__).with_name("trax_outputs.json")
N_STEPS = 100
SHAPES = [(3,), (3, 4), (2, 3, 2)]

OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"clip_grad_norm": 0.5}),
    ("Momentum", {}),
    ("Momentum", {"mass": 0.5, "weight_decay_rate": 0.01, "nesterov": False}),
    ("RMSProp", {}),
    ("RMSProp", {"gamma": 0.5, "eps": 0.1, "clip_grad_norm": 1.0}),
    ("Adam", {}),
    ("Adam", {"learning_rate": 0.01, "weight_decay_rate": 0.01, "eps": 0.1}),
    ("Adafactor", {}),
    ("Adafactor", {"factored": False, "multiply_by_parameter_scale": False, "do_clipping": False}),
    ("Adafactor", {"do_momentum": True, "beta1": 0.8, "decay_rate": 0.5, "clipping_threshold": 0.5}),
    ("Adafactor", {"weight_decay_rate": 0.02, "weight_decay_n_steps": 50}),
    ("Adafactor", {"epsilon1": 0.1, "epsilon2": 2.0, "learning_rate": 0.01}),
    ("Adafactor", {"epsilon1": 0.1, "factored": False}),
    ("SM3", {}),
    ("SM3", {"momentum": 0.0}),
    ("SM3", {"second_moment_averaging": 0.9}),
    ("SM3", {"weight_decay": 0.1}),
]

STEPS = [1, 2, 5, 9, 10, 11, 20, 21, 25, 39, 40, 41, 75, 399, 400, 401, 100_000]
SCHEDULES = [
    ("constant", {"value": 0.3}),
    ("warmup", {"n_warmup_steps": 10, "max_value": 0.3}),
    ("warmup_and_rsqrt_decay", {"n_warmup_steps": 10, "max_value": 0.3}),
    ("multifactor", {}),
    ("multifactor", {"minimum": 0.001}),
    ("multifactor", {"factors": "constant * rsqrt_normalized_decay", "warmup_steps": 10}),
    ("multifactor", {"factors": "constant * decay_every", "steps_per_decay": 20}),
    ("multifactor", {"factors": "constant*cosine_decay", "warmup_steps": 10, "steps_per_cycle": 30}),
    ("multifactor", {"factors": "two_constants", "second_constant_step": 20}),
]


def initial_weights():
    rng = np.random.RandomState(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in SHAPES]


def gradients(step, weights):
    """A noisy pull towards zero, so that an error in the weights feeds back."""
    rng = np.random.RandomState(step + 1)
    return [(0.3 * np.asarray(w, np.float32) + rng.normal(size=w.shape)).astype(np.float32) for w in weights]


def final_weights(optimizer):
    weights = initial_weights()
    slots, opt_params = optimizer.tree_init(weights)
    for step in range(N_STEPS):
        weights, slots, _ = optimizer.tree_update(step, gradients(step, weights), weights, slots, opt_params)
    return np.concatenate([np.ravel(w) for w in weights])


def rounded(values):
    return [float(f"{float(value):.7g}") for value in values]


if __name__ == "__main__":
    import trax

    rows = [
        [name, kwargs, rounded(final_weights(getattr(trax.optimizers, name)(**kwargs)))]
        for name, kwargs in OPTIMIZERS
    ] + [[name, kwargs, rounded(map(getattr(trax.lr, name)(**kwargs), STEPS))] for name, kwargs in SCHEDULES]
    OUTPUTS.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
