import json

import numpy as np
import pytest

import laminax
from laminax import cli, configurable, optimizers
from laminax import layers as tl
from laminax.errors import CheckpointError, ConfigError
from laminax.pipelines import convert
from laminax.supervised import Loop, TrainTask, decoding
from tests.trax_parity import cases, observe, saved_models

TRAX_GIN = """
import trax.models
train.model = @trax.models.TransformerLM
TransformerLM.vocab_size = 13
TransformerLM.d_model = 64
TransformerLM.d_ff = 128
TransformerLM.n_layers = 2
TransformerLM.max_len = 256
"""
BINDINGS = ["train.model = @NormalisedByTrax"]


@configurable
def NormalisedByTrax(mode="train"):
    return saved_models.normalised(tl, mode)


def test_the_command_makes_a_run_that_needs_neither_the_gin_file_nor_the_pickle(
    shared_data, tmp_path, capsys
):
    (tmp_path / "trax.gin").write_text(TRAX_GIN)
    arguments = [shared_data / "trax_checkpoints/transformerlm_copy.pkl.gz", "--output-dir", tmp_path / "run"]
    arguments += ["--config", tmp_path / "trax.gin", "--set", "TransformerLM.n_heads = 2"]
    with pytest.raises(SystemExit) as exit:
        cli.main(["--no-tuning", "convert", *map(str, arguments)])
    assert exit.value.code == 0
    assert "in 38 arrays" in capsys.readouterr().out

    model, prompt = laminax.load(tmp_path / "run"), np.array([[0, 3, 7, 5, 3, 2, 4, 0]])
    assert decoding.autoregressive_sample(model, prompt, temperature=0, max_length=6).tolist() == [
        [3, 7, 5, 3, 2, 4]
    ]


def test_a_converted_run_keeps_its_state(tmp_path):
    convert(saved_models.SAVED, tmp_path, overrides=BINDINGS)
    (expected,) = observe.decode(json.loads((saved_models.SAVED / "outputs.json").read_text())["normalised"])
    np.testing.assert_allclose(tl.Accelerate(laminax.load(tmp_path))(cases.IMAGES), expected, atol=1e-5)


@pytest.mark.slow
def test_a_loop_trains_on_from_a_converted_run(tmp_path):
    convert(saved_models.SAVED, tmp_path, overrides=BINDINGS)
    task = TrainTask([(cases.IMAGES, np.array([0, 1]))], tl.CategoryCrossEntropy(), optimizers.Adam())
    loop = Loop(NormalisedByTrax(), task, output_dir=tmp_path, progress=False)
    loop.run(1)
    assert loop.model.named_state()["batch_norm_0/count"] == 3 + 1


@pytest.mark.parametrize(
    ("bindings", "error", "complaint"),
    [
        ([], ConfigError, "does not say which model"),
        (["train.model = @MLP"], CheckpointError, "misshapen: dense_0/kernel"),
    ],
)
def test_a_failed_conversion_writes_nothing(tmp_path, bindings, error, complaint):
    with pytest.raises(error, match=complaint):
        convert(saved_models.SAVED, tmp_path / "run", overrides=bindings)
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten_or_converted_twice(tmp_path):
    convert(saved_models.SAVED, tmp_path / "run", overrides=BINDINGS)
    with pytest.raises(CheckpointError, match="is not empty"):
        convert(saved_models.SAVED, tmp_path / "run", overrides=BINDINGS)
    with pytest.raises(CheckpointError, match="already in laminax's format"):
        convert(tmp_path / "run", tmp_path / "again", overrides=BINDINGS)
