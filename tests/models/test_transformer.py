"""What `Transformer` adds to Trax's, whose outputs tests/trax_parity compares with a recording."""

import jax
import numpy as np

from laminax import models, shapes

BATCH = np.int32([[3, 4, 5, 0]]), np.int32([[6, 2, 1]])
TINY = {"d_model": 4, "d_ff": 4, "n_heads": 2, "max_len": 8, "mode": "eval"}


def test_tied_and_scaled_embeddings_follow_the_papers_formula():
    model = models.Transformer(
        7, n_encoder_layers=0, n_decoder_layers=0, tie_embeddings=True, scale_embeddings=True, **TINY
    )
    model.init(shapes.signature(BATCH))
    weights = jax.device_get(model.named_weights())
    [table] = [weight for weight in weights.values() if 7 in weight.shape]
    x = 2 * table[[0, 6, 2]] + weights["decoder/positions/table"][:3]
    normed = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)
    np.testing.assert_allclose(jax.jit(model)(BATCH)[0][0], normed @ table.T, atol=1e-4)


def test_a_decoding_step_does_not_read_the_source_again():
    model = models.Transformer(7, n_encoder_layers=1, n_decoder_layers=1, **TINY)
    weights, state = shapes.as_abstract(model.weights_and_state_signature(shapes.signature(BATCH)))
    source, token = np.ones((1, 5), np.int32), np.zeros((1, 1), np.int32)

    def step(weights, state):
        return model.pure_fn((source, token), weights, state, np.zeros(2, np.uint32), mode="predict")

    first = jax.jit(step).trace(weights, state)
    second = jax.jit(step).trace(weights, jax.eval_shape(step, weights, state)[1])
    source_rows = "f32[5,4] = dot_general"  # A projection of the source's five vectors.
    assert source_rows in str(first.jaxpr)
    assert source_rows not in str(second.jaxpr)
