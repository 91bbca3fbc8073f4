"""Learns whether two images show the same digit, with one encoder for both and a loss of our own.

python examples/siamese.py FOLDER_OF_MNIST_FILES --steps 2000
"""

import argparse

import jax.numpy as jnp
import numpy as np

from laminax import data, optimizers
from laminax import layers as tl
from laminax.supervised import EvalTask, Loop, TrainTask

MARGIN = 1.0


def Siamese():
    encoder = tl.Serial(tl.Flatten(), tl.Dense(128), tl.Relu(), tl.Dense(16), name="encoder")
    return tl.Serial(
        tl.Parallel(encoder, encoder),  # One object used twice has one set of weights.
        tl.Fn("Distance", lambda left, right: jnp.sqrt(((left - right) ** 2).sum(axis=-1) + 1e-9)),
    )


def contrastive_loss(distance, is_same):
    """Pulls like pairs together, and pushes the rest apart up to the margin (Hadsell et al. 2006)."""
    return jnp.mean(jnp.where(is_same, distance, jnp.maximum(MARGIN - distance, 0)) ** 2)


def accuracy(distance, is_same):
    return jnp.mean((distance < MARGIN / 2) == is_same)


def as_pairs(batch):
    """Pairs images with their neighbours in the order of labels, mostly alike, then in the order given."""
    images, labels, _ = batch
    left = np.concatenate([np.argsort(labels), np.arange(len(labels))])
    right = np.roll(left, 1)
    return images[left], images[right], labels[left] == labels[right]


def main(folder, steps):
    digits, pairs = data.idx_inputs(folder, batch_size=100), data.Map(as_pairs)
    train = TrainTask(
        pairs(digits.train_stream()), tl.Fn("Contrastive", contrastive_loss), optimizers.Adam(0.002)
    )
    held_out = EvalTask(
        lambda: pairs(digits.eval_stream()), [tl.Fn("accuracy", accuracy)], n_eval_batches=None
    )
    loop = Loop(Siamese(), train, eval_tasks=held_out, eval_at=lambda step: step == steps)
    loop.run(steps)
    print("weights:", ", ".join(loop.model.named_weights()))
    print(f"accuracy on held-out pairs: {loop.history.get('eval', 'metrics/accuracy')[-1][1]:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    main(**vars(parser.parse_args()))
