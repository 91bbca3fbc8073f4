"""Trains a convolutional network to read digits.

python examples/digits.py FOLDER_OF_MNIST_FILES --steps 750
"""

import argparse

from laminax import data, lr, optimizers
from laminax import layers as tl
from laminax.supervised import EvalTask, Loop, TrainTask


def DigitReader():
    return tl.Serial(
        [tl.Conv(32, (3, 3)), tl.MaxPool((2, 2), strides=(2, 2)), tl.Relu()],  # 13 x 13 x 32
        [tl.Conv(64, (3, 3)), tl.MaxPool((2, 2), strides=(2, 2)), tl.Relu()],  # 5 x 5 x 64
        [tl.Flatten(), tl.Dense(128), tl.Relu(), tl.Dropout(0.25)],
        tl.Dense(10),
    )


def main(folder, steps):
    digits = data.idx_inputs(folder, batch_size=64)
    schedule = lr.warmup_and_linear_decay(n_warmup_steps=steps // 10, max_value=0.003, n_steps=steps)
    train = TrainTask(digits.train_stream(), tl.WeightedCategoryCrossEntropy(), optimizers.AdamW(), schedule)
    held_out = EvalTask(
        digits.eval_stream, [tl.WeightedCategoryAccuracy()], ["accuracy"], n_eval_batches=None
    )
    loop = Loop(DigitReader(), train, eval_tasks=held_out, eval_at=lambda step: step == steps)
    loop.run(steps)
    _, accuracy = loop.history.get("eval", "metrics/accuracy")[-1]
    print(f"accuracy on held-out digits: {accuracy:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=50)
    main(**vars(parser.parse_args()))
