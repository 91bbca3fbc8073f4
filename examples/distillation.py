"""Distils a large classifier into a small one (Hinton et al. 2015), on points that have no labels.

python examples/distillation.py --epochs 50
"""

import argparse

import jax
import numpy as np

import laminax
from laminax import layers as tl
from laminax import optimizers

TEMPERATURE = 2.0


def distillation(student_logits, teacher_logits):
    """The cross-entropy of the student's softened probabilities against the teacher's."""
    targets = jax.nn.softmax(teacher_logits / TEMPERATURE)
    return -(targets * jax.nn.log_softmax(student_logits / TEMPERATURE)).sum(axis=-1).mean() * TEMPERATURE**2


def label(points):
    return (points[:, 0] * points[:, 1] > 0).astype(int)


def main(epochs):
    labelled, unlabelled, held_out = np.random.default_rng(0).normal(size=(3, 1000, 2))
    norm = tl.BatchNorm(axis=0, momentum=0.9)
    teacher = tl.Serial(tl.Dense(128), norm, tl.Relu(), tl.Dropout(0.1), tl.Dense(2), name="teacher")
    student = tl.Serial(tl.Dense(8), tl.Relu(), tl.Dense(2), name="student")
    settings = {"optimizer": optimizers.Adam(0.01), "epochs": epochs, "validation": None}

    def accuracy(model):
        return np.mean(laminax.predict(model, held_out).argmax(axis=1) == label(held_out))

    laminax.fit(teacher, labelled, label(labelled), loss=tl.CategoryCrossEntropy, **settings)
    print(f"teacher's accuracy before teaching: {accuracy(teacher):.3f}")
    pair = tl.Branch(student, tl.Frozen(teacher))  # student_logits, teacher_logits
    laminax.fit(pair, unlabelled, loss=distillation, **settings)
    print(f"teacher's accuracy after teaching: {accuracy(teacher):.3f}")
    print(f"student's accuracy: {accuracy(student):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    main(**vars(parser.parse_args()))
