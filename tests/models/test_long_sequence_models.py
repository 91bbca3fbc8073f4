"""The Reformer, the position-lookup Transformer and gMLP as whole language models."""

import functools
import itertools

import jax
import numpy as np
import pytest

from laminax import layers as tl
from laminax import models, optimizers, shapes
from laminax.errors import ConfigError
from laminax.supervised import decoding, training
from tests.layers.long_sequences import assert_decodes, training_memory

KEY = np.array([0, 7], np.uint32)
TOKENS = np.random.default_rng(0).integers(1, 7, (2, 8), dtype=np.int32)
LOCAL = functools.partial(tl.SelfAttention, chunk_len=2, n_chunks_before=1)
HASHED = functools.partial(tl.LSHSelfAttention, chunk_len=2, n_hashes=2)


def reformer(**options):
    sizes = {
        "d_model": 4,
        "d_ff": 6,
        "d_attention_key": 3,
        "d_attention_value": 3,
        "n_heads": 2,
        "max_len": 8,
    }
    return models.ReformerLM(7, **{**sizes, "n_layers": 1, **options})


def scrambled(model):
    """With weights far from their first values, at which gMLP hardly mixes positions."""
    weights, _ = model.init(shapes.signature(TOKENS), KEY)
    generator = np.random.default_rng(0)
    model.weights = jax.tree.map(lambda it: generator.normal(size=it.shape).astype(np.float32), weights)
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: reformer(attention_type=[LOCAL, tl.RelativeAttention], n_layers=2, attention_chunk_size=1),
        lambda: models.PositionLookupTransformerLM(7, 4, 6, n_layers=1, n_heads=2, max_len=8),
        lambda: models.GatedMLPLM(7, 4, 6, n_layers=1, max_len=8),
        pytest.param(
            lambda: reformer(pos_type="sin-cos", ff_use_sru=1, ff_chunk_size=2), marks=pytest.mark.slow
        ),
    ],
    ids=["reformer", "position lookup", "gmlp", "reformer with sru"],
)
def test_ragged_prompts_decode_to_the_logits_of_the_full_pass(build):
    """Decoding is never shown a later token, so this also shows that the full pass reads none."""
    model = scrambled(build())
    full = np.asarray(jax.jit(lambda tokens: model(tokens, mode="eval"))(TOKENS))
    assert_decodes(model, np.pad(TOKENS, [(0, 0), (1, 0)])[:, :-1], full, tolerance=1e-4)


def test_a_reformers_paths_name_its_parts_whatever_its_attention_and_chunks():
    def paths(model):
        model.init(shapes.signature(TOKENS), KEY)
        return set(model.named_weights())

    plain = paths(reformer())
    assert {"block_0/attention/query/kernel", "block_0/feed_forward/hidden/bias", "positions/table"} <= plain
    hashed = paths(reformer(attention_type=HASHED, ff_chunk_size=2, attention_chunk_size=1))
    assert hashed == plain - {"block_0/attention/key/kernel"}


def test_an_unknown_kind_of_position_is_refused():
    with pytest.raises(ConfigError, match=r"pos_type is None, .* got 'fixed-base'"):
        reformer(pos_type="fixed-base")


@pytest.mark.slow
def test_a_reformers_gradient_is_the_ordinary_one_with_hashing_chunks_and_dropout():
    tokens = np.random.default_rng(0).integers(0, 7, (2, 64), dtype=np.int32)
    options = {"attention_type": [HASHED, LOCAL], "ff_chunk_size": 32, "attention_chunk_size": 1}

    def gradient(keep_activations):
        model = models.ReformerLM(
            7, 32, 64, 16, 16, 2, 2, 0.1, 64, keep_activations=keep_activations, **options
        )
        weights, state = model.init(shapes.signature(tokens), KEY)
        return jax.jit(jax.grad(lambda it: (model.pure_fn(tokens, it, state, KEY)[0] ** 2).mean()))(weights)

    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), gradient(False), gradient(True))


@pytest.mark.slow
def test_a_reformer_needs_about_as_much_activation_memory_with_twelve_blocks_as_with_two():
    def memory(n_layers, keep_activations=False):
        local = functools.partial(LOCAL, chunk_len=32)
        model = models.ReformerLM(
            16, 32, 128, 16, 16, n_layers, 2, attention_type=local, keep_activations=keep_activations
        )
        return training_memory(model, shapes.ShapeDtype((8, 1024), np.int32))

    two, twelve, ordinary = memory(2), memory(12), memory(12, keep_activations=True)
    print(f"{two=} {twelve=} {ordinary=}")
    assert twelve < 1.05 * two
    assert ordinary > 4 * twelve


def copy_batches(seed, lengths, batch_size=32):
    """Rows of `word 1 word`, then padding. Only the second word counts."""
    generator = np.random.default_rng(seed)
    while True:
        tokens, weights = np.zeros((2, batch_size, 2 * max(lengths) + 1), np.int32)
        for row, length in enumerate(generator.choice(lengths, batch_size)):
            word = generator.integers(2, 10, length)
            tokens[row, : 2 * length + 1] = [*word, 1, *word]
            weights[row, length + 1 : 2 * length + 1] = 1
        yield tokens, tokens, weights.astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "lengths", "n_steps"),
    [
        (lambda: models.ReformerLM(10, 32, 32, 16, 16, 1, 2, 0.0, 16), [7], 400),
        (
            lambda: models.ReformerLM(
                10, 32, 32, 16, 16, 1, 2, 0.0, 16, functools.partial(HASHED, chunk_len=4, n_hashes=4)
            ),
            [7],
            800,
        ),
        (lambda: models.PositionLookupTransformerLM(10, 32, 32, 2, 2, 0.0, 16), [3, 4, 5, 6, 7], 1200),
    ],
    ids=["reformer", "reformer with hashing", "position lookup"],
)
def test_a_model_learns_to_copy(build, lengths, n_steps):
    task = training.TrainTask(
        copy_batches(0, lengths),
        tl.WeightedCategoryCrossEntropy(),
        optimizers.Adam(0.01, clip_grad_norm=1.0),
        lr_schedule=lambda step: 0.01 * min(step / 50, 1.01 - step / n_steps),
        n_steps_per_checkpoint=n_steps // 4,
    )
    loop = training.Loop(build(), task, random_seed=0)
    loop.run(n_steps)

    # Sampled, not scored: the answer is then nowhere in the input, not even in the order of hash buckets.
    rows = next(copy_batches(1, lengths, batch_size=100))[0]
    words = [list(itertools.takewhile(lambda token: token != 1, row)) for row in rows.tolist()]
    prompts = [[*word, 1] for word in words]
    copies = decoding.autoregressive_sample(loop.model, prompts, temperature=0, eos_id=None, max_length=7)
    n_right = sum(copy[: len(word)] == word for copy, word in zip(copies.tolist(), words, strict=True))
    print(f"{n_right=}")
    assert n_right >= 95
