"""Checkpoints that Trax wrote load, and give what they gave there."""

import json

import jax
import numpy as np
import pytest

from laminax import layers as tl
from laminax import models, shapes
from laminax.checkpoints.trax_files import read_trax_checkpoint
from laminax.errors import CheckpointError
from laminax.supervised import decoding
from tests.trax_parity import cases, observe, saved_models

OUTPUTS = json.loads((saved_models.SAVED / "outputs.json").read_text(encoding="utf-8"))
COPIER = {"d_model": 64, "d_ff": 128, "n_heads": 2, "max_len": 256, "mode": "predict"}


def assert_gives_traxs_outputs(model, inputs, name):
    (expected,) = observe.decode(OUTPUTS[name])
    np.testing.assert_allclose(tl.Accelerate(model)(inputs), expected, rtol=1e-5, atol=1e-5)


def test_a_users_lstm_tagger_gives_traxs_outputs(shared_data):
    model = saved_models.tagger(tl)
    model.init_from_file(shared_data / "trax_checkpoints/lstm_tagger/model.pkl.gz")
    assert_gives_traxs_outputs(model, saved_models.SENTENCES, "tagger")


def test_running_statistics_are_found_among_traxs_dropout_state():
    assert len(read_trax_checkpoint(saved_models.SAVED / "model.pkl.gz").state) == 2 * 3 + 3
    model = saved_models.normalised(tl, "eval")
    model.init_from_file(saved_models.SAVED / "model.pkl.gz")
    assert_gives_traxs_outputs(model, cases.IMAGES, "normalised")
    assert [model.named_state()[f"batch_norm_{index}/count"] for index in (0, 1)] == [3, 3]


def test_weights_only_leaves_the_statistics_fresh():
    model = saved_models.normalised(tl, "eval")
    model.init_from_file(saved_models.SAVED / "model.pkl.gz", weights_only=True)
    assert model.named_state()["batch_norm_1/variance"].ravel().tolist() == [1, 1, 1, 1]
    assert np.all(model.named_weights()["batch_norm_1/scale"] != 1)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: saved_models.tagger(tl, 40), r"lstm_0/cell/kernel is \[100, 200\].* needs \[90, 160\]"),
        (lambda: tl.Serial(saved_models.tagger(tl), tl.Dense(2)), "missing: dense_1/kernel"),
        (lambda: tl.Serial(tl.Embedding(4691, 50), tl.LSTM(50)), "extra: array 3 of the file"),
    ],
    ids=["narrower", "longer", "shorter"],
)
def test_the_wrong_model_loads_nothing_and_names_the_weight(shared_data, build, complaint):
    model = build()
    before = jax.device_get(model.init(shapes.signature(saved_models.SENTENCES)))
    with pytest.raises(CheckpointError, match=complaint):
        model.init_from_file(shared_data / "trax_checkpoints/lstm_tagger/model.pkl.gz")
    jax.tree.map(np.testing.assert_array_equal, (model.weights, model.state), before)


def test_traxs_language_model_copies_its_prompt(shared_data):
    model = models.TransformerLM(13, n_layers=2, **COPIER)
    model.init_from_file(shared_data / "trax_checkpoints/transformerlm_copy.pkl.gz")
    prompt = np.array([[0, 3, 7, 5, 3, 2, 4, 0]])
    copied = decoding.autoregressive_sample(model, prompt, temperature=0, max_length=6)
    assert copied.tolist() == [[3, 7, 5, 3, 2, 4]]


def test_traxs_transformer_copies_its_source_up_to_the_end_token(shared_data):
    model = models.Transformer(13, n_encoder_layers=2, n_decoder_layers=2, **COPIER)
    model.init_from_file(shared_data / "trax_checkpoints/transformer_copy.pkl.gz")
    copied = decoding.autoregressive_sample(
        model, np.array([[3, 7, 5, 3, 2, 4, 1, 8]]), temperature=0, eos_id=1
    )
    assert copied.tolist() == [[3, 7, 5, 3, 2, 4, 1]]
