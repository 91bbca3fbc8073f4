"""One Adam step of a tiny MLP, a small CNN and an LSTM classifier, in laminax and in PyTorch."""

import itertools

import numpy as np

from benchmarks.loops import steps_of

INPUT_SHAPES = {"mlp": (32, 16), "cnn": (64, 28, 28, 1), "lstm": (32, 64, 128)}
N_CLASSES = 10


def batch_for(kind):
    generator, shape = np.random.default_rng(0), INPUT_SHAPES[kind]
    return generator.normal(size=shape).astype(np.float32), generator.integers(
        0, N_CLASSES, shape[0], dtype=np.int32
    )


def laminax_step(kind):
    import laminax
    from laminax import layers as tl

    laminax.tune_cpu()
    body = {
        "mlp": [tl.Dense(64), tl.Relu(), tl.Dense(64), tl.Relu()],
        "cnn": [
            [
                [tl.Conv(width, (3, 3), padding="SAME"), tl.Relu(), tl.MaxPool((2, 2), (2, 2))]
                for width in (16, 32)
            ],
            tl.Flatten(),
        ],
        "lstm": [tl.LSTM(256), tl.Mean(axis=1)],
    }[kind]
    optimizer = laminax.optimizers.Adam(1e-3, weight_decay_rate=0, eps=1e-8)
    model = tl.Serial(body, tl.Dense(N_CLASSES))
    return steps_of(model, itertools.repeat(batch_for(kind)), tl.CategoryCrossEntropy(), optimizer)


def torch_step(kind, compiled=False):
    import torch
    from torch import nn

    class MeanOfLSTM(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0].mean(1)

    def convolution(n_in, n_out):
        return nn.Sequential(nn.Conv2d(n_in, n_out, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))

    model = nn.Sequential(
        *{
            "mlp": [nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, N_CLASSES)],
            "cnn": [convolution(1, 16), convolution(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, N_CLASSES)],
            "lstm": [MeanOfLSTM(128, 256, batch_first=True), nn.Linear(256, N_CLASSES)],
        }[kind]
    )
    inputs, labels = map(torch.from_numpy, batch_for(kind))
    labels = labels.long()
    if kind == "cnn":  # Channels last, which is the faster layout on a CPU.
        model, inputs = model.to(memory_format=torch.channels_last), inputs.permute(0, 3, 1, 2)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    forward = torch.compile(model) if compiled else model

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(forward(inputs), labels).backward()
        optimizer.step()

    return step
