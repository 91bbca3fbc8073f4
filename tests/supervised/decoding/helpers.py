"""Tiny models, and decoding done the slow and obvious way."""

import jax
import numpy as np

from laminax import layers as tl
from laminax import shapes
from laminax.layers.base import tree
from laminax.models.transformer_xl import _Previous

TOKENS = shapes.ShapeDtype((1, 8), np.int32)
KEY = np.zeros(2, np.uint32)


def randomized(model, seed=0, scale=0.7):
    """Large random weights, under which each token depends on all that came before it."""
    generator = np.random.default_rng(seed)
    weights, state = model.weights_and_state_signature(TOKENS if model.n_in == 1 else (TOKENS, TOKENS))
    model.weights = jax.tree.map(lambda it: generator.normal(0, scale, it.shape).astype(it.dtype), weights)
    model.state = jax.tree.map(lambda it: np.ones(it.shape, it.dtype), state)
    return model


def bigram(logits):
    """The next token's logits are the row of the token before it."""
    model = tl.Serial(tl.ShiftRight(), tl.Embedding(*np.shape(logits)))
    model.weights = (), np.float32(logits)
    return model


class FullPass:
    """The log-probabilities of each token given those before it, from one pass over one row in eval mode."""

    def __init__(self, model, width=16):
        self._width, self._model = width, model
        self._shifts = any(isinstance(layer, tl.ShiftRight | _Previous) for layer, _ in tree.walk(model))
        self._run = jax.jit(
            lambda inputs, weights: model.pure_fn(inputs, weights, model.state, KEY, mode="eval")[0]
        )

    def after(self, given, tokens):
        """[vocab_size], where `given` is a prompt, or a source if the model takes one."""
        has_source = self._model.n_in == 2
        row = [*([] if has_source else given), *tokens]
        inputs = (self._padded(given), self._padded(row)) if has_source else self._padded(row)
        outputs = self._run(inputs, self._model.weights)
        logits = np.float64(outputs[0] if has_source else outputs)[0, len(row) - (not self._shifts)]
        return logits - np.logaddexp.reduce(logits)

    def greedy(self, given, n_tokens):
        tokens = []
        for _ in range(n_tokens):
            tokens.append(int(self.after(given, tokens).argmax()))
        return tokens

    def log_probability(self, given, tokens):
        return sum(self.after(given, tokens[:at])[token] for at, token in enumerate(tokens))

    def _padded(self, row):
        return np.int32([[*row, *[0] * (self._width - len(row))]])
