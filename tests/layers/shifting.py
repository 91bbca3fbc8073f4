"""Layers that add a constant, and plain weights that must give the same: `(x w + b) + c = x w + (b + c)`."""

import zlib

import numpy as np

from laminax import layers as tl
from laminax.layers.base import tree


def constant(path, width):
    """Different for each feature, since a norm would remove an even shift."""
    return np.random.default_rng(zlib.crc32(path.encode())).uniform(-0.5, 0.5, width).astype(np.float32)


class ShiftedDense(tl.Dense):
    def forward(self, x):
        return super().forward(x) + self.shift


class ShiftedEmbedding(tl.Embedding):
    def forward(self, ids):
        return super().forward(ids) + self.shift


def paths_of_linear_layers(model):
    return [path for layer, path in tree.walk(model) if type(layer) in (tl.Dense, tl.Embedding)]


def with_subclasses(model):
    """Every `Dense` and `Embedding` becomes a new layer, which `replace` gives the old one's weights."""
    for path in paths_of_linear_layers(model):

        def shifted(old, path=path):
            if type(old) is tl.Dense:
                new, width = ShiftedDense(old.n_units, use_bias=old.use_bias), old.n_units
            else:
                new, width = ShiftedEmbedding(old.vocab_size, old.d_feature), old.d_feature
            new.shift = constant(path, width)
            return new

        model = _replace_one(model, path, shifted)
    return model


def with_shifted_weights(model):
    weights = model.named_weights()
    for path in paths_of_linear_layers(model):
        name = f"{path}/table" if f"{path}/table" in weights else f"{path}/bias"
        if name not in weights:
            model = _replace_one(model, path, lambda old: tl.Dense(old.n_units))
            weights[name] = np.zeros(weights[f"{path}/kernel"].shape[-1], np.float32)
        weights[name] = np.asarray(weights[name]) + constant(path, weights[name].shape[-1])
    model = tree.copies_of(model)[id(model)]
    tl.set_named_weights(model, weights)
    return model


def _replace_one(model, path, fn):
    """A path such as "logits" would also match "head/logits", which `fn` must leave."""
    n_before = sum(it.endswith(f"/{path}") for it in _until(path, [it for _, it in tree.walk(model)]))
    calls = iter(range(1000))
    return tl.replace(model, path, lambda old: fn(old) if next(calls) == n_before else old)


def _until(path, paths):
    return dict.fromkeys(paths[: paths.index(path)])
