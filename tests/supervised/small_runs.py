"""A small job with everything that makes resuming and sharding hard: dropout, state, padding, odd batches."""

import jax
import numpy as np

from laminax import data, optimizers
from laminax import layers as tl
from laminax.supervised.training import EvalTask, Loop, TrainTask


def examples(n=61, seed=0):
    generator = np.random.default_rng(seed)
    tokens = generator.integers(0, 8, (n, 6), dtype=np.int32)
    weights = (np.arange(6) < generator.integers(0, 7, (n, 1))).astype(np.float32)
    return list(zip(tokens, (tokens + 1) % 8, weights, strict=True))


def batches(size=12, repeat=True, seed=0):
    source = data.Examples(examples(seed=seed), shuffle=repeat, repeat=repeat)
    return data.Serial(source, data.Batch(size))()


def model(dropout=0.2, width=16, normalizes=True):
    return tl.Serial(
        tl.Embedding(8, width),
        tl.BatchNorm(axis=(0, 1), momentum=0.9) if normalizes else None,
        tl.Dropout(dropout),
        tl.Dense(8),
    )


def loop(output_dir=None, layer=None, stream=None, optimizer=None, schedule=None, **settings):
    loss = tl.WeightedCategoryCrossEntropy()
    task = TrainTask(stream or batches(), loss, optimizer or optimizers.Adam(0.02), schedule, 5)
    eval_task = EvalTask(batches(repeat=False, seed=1), [loss], ["loss"], n_eval_batches=None)
    settings = {"eval_tasks": eval_task, "progress": False} | settings
    return Loop(layer or model(), task, output_dir=output_dir, **settings)


def arrays(run):
    return jax.device_get(run.model.named_weights() | run.model.named_state())


def without_speeds(lines):
    return [{name: value for name, value in line.items() if "per_second" not in name} for line in lines]
