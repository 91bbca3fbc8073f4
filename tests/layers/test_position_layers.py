"""Encodings of position, arithmetic on it, and gMLP's projection along it."""

import jax
import numpy as np
import pytest

from laminax import layers as tl
from laminax import shapes
from laminax.errors import ConfigError, LayerError
from tests.layers.contract_cases import floats
from tests.layers.long_sequences import KEY


def test_each_position_table_returns_the_right_position():
    codes = tl.position_codes(11)
    pointer, here = np.indices((11, 11))
    layer = tl.PerformPositionOperations(codes, n_heads=5)
    weights, state = layer.init(shapes.signature((codes[pointer], codes[here])), KEY)
    one_table_each = jax.tree.map(lambda _: 50 * np.eye(5, dtype=np.float32), weights)
    asked, _ = jax.jit(layer.pure_fn)((codes[pointer], codes[here]), one_table_each, state, KEY)
    expected = np.stack([pointer, pointer + 1, pointer - 1, here + pointer, here - pointer], axis=-1)
    np.testing.assert_allclose(np.reshape(asked, (11, 11, 5, -1)), codes[expected.clip(0, 10)], atol=0.01)


def test_a_head_that_asks_for_the_previous_position_moves_the_pointer_there():
    codes = tl.position_codes(8)
    inputs = np.zeros((1, 8, 2), np.float32), codes[None], codes[None]
    layer = tl.PositionLookupAttention(codes, 2, name="it")
    layer.init(shapes.signature(inputs), KEY)
    chosen = {
        "it/strength/bias": [10],
        "it/operations/mixture/logits": [[0, 0, 50, 0, 0]],
        "it/pointer/logits": [[0, 50]],
    }
    weights = [np.float32(chosen.get(path, np.zeros(it.shape))) for path, it in layer.named_weights().items()]
    layer.weights = jax.tree.unflatten(jax.tree.structure(layer.weights), weights)
    _, pointer, _ = jax.device_get(jax.jit(layer)(inputs))
    np.testing.assert_allclose(pointer[0], codes[[0, 0, 1, 2, 3, 4, 5, 6]], atol=1e-3)


def test_sinusoids_start_at_a_random_offset_in_training_and_often_at_zero():
    layer, x = (
        tl.SinCosPositionalEncoding(add_offset=3, start_from_zero_one_in=4),
        np.zeros((1, 2, 2), np.float32),
    )
    keys = np.random.default_rng(0).integers(0, 2**32, (1000, 2), dtype=np.uint32)
    vectors = np.asarray(jax.jit(jax.vmap(lambda key: layer(x, rng=key)))(keys))[:, 0]
    positions = np.rint(np.arctan2(vectors[..., 0], vectors[..., 1]) % (2 * np.pi)).astype(int)
    assert (positions[:, 1] == positions[:, 0] + 1).all()
    np.testing.assert_allclose(np.bincount(positions[:, 0]) / 1000, [0.5, 0.25, 0.25], atol=0.05)


def test_a_sequence_shorter_than_the_axial_grid_takes_its_first_places():
    layer, x = tl.AxialPositionalEncoding((2, 3), (1, 1)), np.zeros((1, 4, 2), np.float32)
    tables = np.float32([1, 2]).reshape(1, 2, 1, 1), np.float32([5, 6, 7]).reshape(1, 1, 3, 1)
    assert jax.jit(layer)(x, tables).tolist() == [[[1, 5], [1, 6], [1, 7], [2, 5]]]


def test_a_spatial_projection_mixes_positions_by_the_corner_of_its_kernel():
    x, kernel, bias = floats(2, 3, 4), floats(5, 5), floats(5)
    outputs = jax.jit(tl.SpatialProjection(5))(x, (kernel, bias))
    np.testing.assert_allclose(outputs, kernel[:3, :3] @ x + bias[:3, None], atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (tl.AxialPositionalEncoding((2, 2), (1, 2)), "got 5 positions, but the size of its grid is 4"),
        (tl.AxialPositionalEncoding((2, 3), (1, 1)), "d_embs that sum to the width, 3"),
        (tl.NewPositionalEncoding(tl.position_codes(4)), "got 5 positions, but max_len is 4"),
        (tl.Rotate(), "even width; got 3"),
        (tl.SpatialProjection(4), "up to max_len, 4"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(layer, message):
    with pytest.raises(LayerError, match=message):
        layer.output_signature(shapes.ShapeDtype((1, 5, 3)))


def test_a_table_needs_a_value_for_each_key():
    with pytest.raises(ConfigError, match="each of its 4 keys"):
        tl.QueryPositionKV(tl.position_codes(4), tl.position_codes(3))
