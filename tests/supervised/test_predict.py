import gc
import tracemalloc
import weakref

import jax
import numpy as np
import pandas as pd
import pytest

import laminax
from laminax import layers as tl
from laminax import shapes
from laminax.errors import DataError, LayerError

X = np.random.default_rng(0).normal(size=(21, 3))


def initialized(*layers, x=X):
    model = tl.Serial(*layers)
    model.init(shapes.signature(x))
    return model


@pytest.mark.parametrize("n_rows", [0, 1, 8, 21])
def test_any_number_of_rows_is_computed_in_eval_mode_and_the_model_is_unchanged(n_rows):
    model = initialized(tl.BatchNorm(axis=0, epsilon=3), tl.Dropout(0.5), dense := tl.Dense(2))
    outputs = laminax.predict(model, X[:n_rows], batch_size=8)
    assert (type(outputs), outputs.dtype, outputs.shape) == (np.ndarray, np.float32, (n_rows, 2))
    np.testing.assert_allclose(outputs, X[:n_rows] / 2 @ dense.weights[0] + dense.weights[1], atol=1e-5)
    assert (model.mode, model.named_state()["batch_norm_0/count"]) == ("train", 0)


def test_several_inputs_and_outputs_keep_their_structure():
    model = tl.Fn("Both", lambda a, b: (a + b, {"product": a * b}), n_out=2)
    total, rest = laminax.predict(model, [X, 2 * X], batch_size=8)
    np.testing.assert_allclose([total, rest["product"]], [3 * X, 2 * X**2], rtol=1e-6)


def test_it_compiles_once_and_follows_new_weights_and_settings():
    traced = []

    class Times(tl.Layer):
        factor = 1

        def forward(self, x):
            traced.append(x.shape)
            return self.factor * x

    model = initialized(times := Times(), tl.Dense(1, use_bias=False))
    traced.clear()
    laminax.predict(model, X, batch_size=8)
    tl.set_named_weights(model, {"dense_0/kernel": np.ones((3, 1))})
    np.testing.assert_allclose(laminax.predict(model, X[:11], batch_size=8)[:, 0], X[:11].sum(1), atol=1e-5)
    assert traced == [(8, 3)]
    times.factor = 5
    np.testing.assert_allclose(laminax.predict(model, X, batch_size=8)[:, 0], 5 * X.sum(1), atol=1e-5)


def test_it_does_not_keep_a_model_alive():
    model = initialized(tl.Dense(1))
    laminax.predict(model, X)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("as_given", [np.asarray, pd.DataFrame])
def test_two_million_rows_need_only_the_output_and_a_batch(as_given):
    held_on_device = []

    def note(x):
        jax.debug.callback(lambda: held_on_device.append(sum(it.nbytes for it in jax.live_arrays())))
        return x

    values = np.random.default_rng(0).random((2_000_000, 4))  # 64 MB, and 32 MB more if it were converted.
    model, x = initialized(tl.Fn("Note", note), tl.Dense(64), tl.Mean(), x=values[:1]), as_given(values)
    laminax.predict(model, x[:8192], batch_size=8192)
    tracemalloc.start()
    try:
        outputs = laminax.predict(model, x, batch_size=8192)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert outputs.nbytes == 8_000_000 <= peak < 9_500_000
    assert max(held_on_device) - held_on_device[0] < 1_000_000
    kernel, bias = map(np.asarray, model.named_weights().values())
    np.testing.assert_allclose(outputs[-3:], (values[-3:] @ kernel + bias).mean(axis=1), atol=1e-5)


def test_bad_input_gets_a_clear_error():
    with pytest.raises(DataError, match="missing value in the row at position 21"):
        laminax.predict(tl.Relu(), np.concatenate([X, [[0, np.nan, 0]]]), batch_size=8)
    with pytest.raises(LayerError, match="has no weights yet"):
        laminax.predict(tl.Dense(1), X)
    with pytest.raises(LayerError, match="a row of output for each row of input"):
        laminax.predict(tl.Mean(axis=0), X)
    with pytest.raises(LayerError, match="9, but has only 4"):
        laminax.predict(initialized(tl.Embedding(4, 2), x=np.arange(3)), [0, 1, 9], batch_size=2)
