"""What must hold when a layer is compiled once and called many times."""

import jax
import numpy as np
import pytest

from laminax import layers as tl
from tests.layers.contract_cases import floats
from tests.layers.running import initialised, run


def test_an_accelerated_model_follows_a_change_of_mode_or_of_dropout_rate():
    dropout, ones = tl.Dropout(0.5), np.ones(100, np.float32)
    model = tl.Accelerate(tl.Serial(dropout))
    assert np.unique(model(ones)).tolist() == [0, 2]
    dropout.rate = 0.75
    assert np.unique(model(ones)).tolist() == [0, 4]
    model.mode = "eval"
    assert np.unique(model(ones)).tolist() == [1]


@pytest.mark.parametrize(
    "build",
    [
        lambda: tl.Serial(tl.LSTM(3), tl.GRU(3), tl.SRU(3), tl.MakeZeroState()),
        lambda: tl.AxialPositionalEncoding((2, 3), (1, 3)),
        lambda: tl.Chunk(tl.Dense(3), 2),
        lambda: tl.Scan(tl.Dense(3), n_carry=0),
    ],
    ids=["recurrent", "axial", "chunk", "scan"],
)
def test_a_layer_exports_with_its_batch_size_left_free(build):
    layer = initialised(build(), x := floats(4, 5, 4))
    free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 5, 4"), x.dtype)
    exported = jax.export.export(jax.jit(lambda x: layer.forward_with_state(x, mode="eval")[0]))(free)
    np.testing.assert_allclose(exported.call(x), run(layer, x, mode="eval"), atol=1e-6)
