"""Run as a script, with eight CPU devices, by `test_devices.py`. Prints what it saw as JSON."""

import json
import sys

import jax
import numpy as np

from laminax import layers as tl
from laminax import optimizers
from laminax.supervised import hosts, sharding
from tests.supervised import small_runs


def transformer():
    return tl.Serial(
        small_runs.model(), tl.Dense(16), tl.CausalAttention(16, 2, 0.1), tl.FeedForward(16, 32), tl.Dense(8)
    )


def mixed_batches():
    """24 rows divide by 2, 3 and 8; 13 by none of them."""
    for pair in zip(small_runs.batches(24), small_runs.batches(13), strict=True):
        yield from pair


def loop(output_dir=None, **settings):
    layer = transformer() if settings.pop("attends", False) else small_runs.model()
    return small_runs.loop(output_dir, layer, mixed_batches(), optimizers.Adam(0.01), log_at=1, **settings)


def losses(run, n_steps=20):
    run.run(n_steps)
    return [
        value
        for key in (("train", "training/loss"), ("eval", "metrics/loss"))
        for _, value in run.history.get(*key)
    ]


def share_on_each_device(tree):
    leaves = jax.tree.leaves(tree)
    held = np.sum([[shard.data.nbytes for shard in leaf.addressable_shards] for leaf in leaves], axis=0)
    return (held / sum(leaf.nbytes for leaf in leaves)).tolist()


def compiled_text(run):
    batch, settings = run._placement.split(next(mixed_batches())), run._monitors[0].hyperparameters(1)
    return run._compiled[0].lower(run.state, batch, settings).compile().as_text()


def on_eight_devices(folder):
    seen = {"losses": {n: losses(loop(n_devices=n)) for n in (1, 3, 8)}}
    seen["has_all_reduce"] = "all-reduce" in compiled_text(loop())

    sharded = loop(folder, sharding=sharding.fully_sharded())
    sharded.run(6)
    seen["shares"] = share_on_each_device((sharded.model.weights, sharded.state.tasks[0].slots))
    loop(folder, n_devices=2, sharding=sharding.fully_sharded()).run(7)
    seen["moved_losses"] = losses(loop(folder, n_devices=1), 7)

    plain = loop(attends=True, n_devices=1, eval_tasks=None)
    split = loop(
        attends=True, n_devices=4, model_axis_size=2, sharding=sharding.tensor_parallel(), eval_tasks=None
    )
    seen["tensor_parallel_losses"] = [losses(run, 3) for run in (plain, split)]
    seen["query_shares"] = share_on_each_device(split.state.weights["causal_attention_0/query/kernel"])
    return seen


if __name__ == "__main__":
    if len(sys.argv) == 2:
        print(json.dumps(on_eight_devices(sys.argv[1])))
    else:
        hosts.join(sys.argv[2], 2, int(sys.argv[3]))
        print(json.dumps(losses(loop(sys.argv[1], sharding=sharding.fully_sharded()))))
