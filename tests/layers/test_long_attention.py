"""Chunked, hashed and relative attention, against the formula in NumPy."""

import jax
import numpy as np
import pytest

from laminax import layers as tl
from laminax import shapes
from laminax.errors import ConfigError, LayerError
from laminax.layers.reversible import choices
from tests.layers.contract_cases import floats
from tests.layers.long_sequences import KEY, assert_decodes, training_memory

HEADS = {"n_heads": 2, "d_qk": 3, "d_v": 2}
X = floats(2, 11, 4)
HERE, THERE = np.indices((11, 11))
EARLIER = THERE <= HERE


def ready(layer, inputs=X):
    layer.init(shapes.signature(inputs), KEY)
    return layer


def by_formula(layer, n_times_seen, x=X, bias=0):
    """Attention in which query i meets key j `n_times_seen[..., i, j]` times."""
    weights = {path.split("/")[1]: it for path, it in jax.device_get(layer.named_weights()).items()}
    queries, values = (np.einsum("bld,hde->bhle", x, weights[part]) for part in ("query", "value"))
    if "key" in weights:
        keys = np.einsum("bld,hde->bhle", x, weights["key"])
    else:
        keys, bias = queries / np.sqrt((queries**2).mean(-1, keepdims=True) + 1e-6), -50 * np.eye(x.shape[1])
    mass = n_times_seen * np.exp(np.float64(queries @ keys.swapaxes(-1, -2)) / np.sqrt(keys.shape[-1]) + bias)
    return np.einsum("bhle,hed->bld", mass / mass.sum(-1, keepdims=True) @ values, weights["output"])


def test_chunks_see_their_neighbours_round_the_ends_at_any_length():
    layer = ready(tl.SelfAttention(**HEADS, chunk_len=3, n_chunks_before=1, n_chunks_after=1))
    expected = by_formula(layer, (HERE // 3 - THERE // 3) % 4 != 2)
    np.testing.assert_allclose(jax.jit(layer)(X), expected, atol=1e-5)


def test_causal_chunks_decode_from_a_cache_no_longer_than_their_window():
    layer = ready(tl.SelfAttention(**HEADS, share_qk=True, causal=True, chunk_len=2, n_chunks_before=1))
    expected = by_formula(layer, EARLIER & (HERE // 2 - THERE // 2 <= 1))
    assert_decodes(layer, X, expected)

    @jax.jit
    def in_two_calls(x):
        _, state = layer.forward_with_state(x[:, :5], mode="predict")
        return layer.forward_with_state(x[:, 5:], state=state, mode="predict")

    outputs, state = in_two_calls(X)
    np.testing.assert_allclose(outputs, expected[:, 5:], atol=1e-5)
    assert {leaf.shape[2] for leaf in jax.tree.leaves(state) if leaf.ndim > 1} == {4}


def test_only_layers_that_a_cache_cannot_match_ask_for_full_passes():
    def asks(**chunks):
        return tl.SelfAttention(causal=True, chunk_len=2, **chunks).decodes_by_full_passes

    assert not asks(n_chunks_before=1)
    assert asks(n_chunks_before=2) and asks(n_chunks_after=1) and tl.LSHSelfAttention().decodes_by_full_passes


def test_a_position_with_only_padding_before_it_does_not_look_ahead():
    mask = np.broadcast_to(np.arange(11) >= 3, (2, 11))
    run = jax.jit(ready(tl.SelfAttention(**HEADS, causal=True, masked=True), (X, mask)))
    changed = np.concatenate([X[:, :2], -X[:, 2:]], axis=1)
    np.testing.assert_array_equal(np.asarray(run((X, mask)))[:, :2], np.asarray(run((changed, mask)))[:, :2])


def test_hashed_attention_is_attention_within_neighbouring_chunks_of_the_bucket_order():
    layer = ready(tl.LSHSelfAttention(**HEADS, causal=True, chunk_len=3, n_hashes=2, n_buckets=[2, 4]))

    @jax.jit
    def run(x):
        with choices.recording() as chosen:
            return layer(x), chosen[id(layer)][0]

    outputs, buckets = jax.device_get(run(X))
    ranks = buckets.argsort(kind="stable").argsort()[..., :11]
    chunks = ranks // 3 + 4 * np.arange(2)[:, None]  # The two rounds lie end to end.
    is_near = (chunks[:, :, :, None, :, None] - chunks[:, :, None, :, None, :]) % 8 <= 1
    np.testing.assert_allclose(outputs, by_formula(layer, is_near.sum((2, 3)) * EARLIER), atol=1e-5)
    assert buckets[..., :11].max() < 8 and (buckets[:, :, 0] != buckets[:, :, 1]).any()


def test_hashing_brings_far_off_twins_together():
    half = floats(1, 128, 32)
    x = 4 * np.concatenate([half, half], axis=1)
    layer = ready(tl.LSHSelfAttention(1, 32, 32, causal=True, chunk_len=8), x)
    layer.weights = (np.eye(32, dtype=np.float32)[None],) * 3
    errors = np.abs(np.asarray(jax.jit(layer)(x)) - x)[0, 128:].max(axis=-1)
    assert (errors < 1e-2).mean() > 0.95  # Chunks of the unsorted sequence would find none.


def test_hashed_attention_decodes_by_hand_as_exact_attention():
    layer = ready(tl.LSHSelfAttention(**HEADS, causal=True, chunk_len=2))
    assert_decodes(layer, X, by_formula(layer, EARLIER))


def test_relative_attention_adds_a_bias_for_each_head_and_clipped_offset():
    layer, table = ready(tl.RelativeAttention(4, 2, max_distance=2, causal=False)), floats(2, 5)
    layer.distances.weights = table
    expected = by_formula(layer, 1, bias=table[:, np.clip(THERE - HERE, -2, 2) + 2])
    np.testing.assert_allclose(jax.jit(layer)(X), expected, atol=1e-5)


def test_bad_settings_and_inputs_are_refused():
    with pytest.raises(ConfigError, match="n_buckets must be even"):
        tl.LSHSelfAttention(n_buckets=3)
    with pytest.raises(ConfigError, match="chunk_len to be a whole number of at least 1, got 0"):
        tl.SelfAttention(chunk_len=0)
    with pytest.raises(LayerError, match=r"needs a mask of shape \[2, 11\], got float32\[11, 11\]"):
        ready(tl.SelfAttention(masked=True), (X, floats(11, 11)))
    with pytest.raises(LayerError, match="position 11, but predict_mem_len is 8"):
        ready(tl.SelfAttention(causal=True, predict_mem_len=8, mode="predict"))


@pytest.mark.slow
def test_hashed_attentions_memory_grows_linearly_and_full_attentions_does_not():
    def memory(layer, length):
        return training_memory(layer, shapes.ShapeDtype((1, length, 64)))

    hashed = [memory(tl.LSHSelfAttention(causal=True, chunk_len=64, n_hashes=2), n) for n in (1024, 8192)]
    full = [memory(tl.SelfAttention(causal=True), n) for n in (1024, 8192)]
    print(f"{hashed=} {full=}")
    assert hashed[1] < 9 * hashed[0]
    assert full[1] > 40 * full[0]
