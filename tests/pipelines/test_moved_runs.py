"""Runs that began with a pretrained model, after they have moved and the model has gone."""

import gzip
import pickle
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from laminax import config, load, models, pipelines
from laminax import layers as tl
from laminax.data import Inputs
from laminax.pipelines import training
from laminax.runs.run import Run
from laminax.supervised import train
from tests.models.pretrained import samples
from tests.processes import sets

TEXT = "ab a b ab ab b " * 30


def bindings(folder, steps):
    sizes = "text_inputs.context=8", "train.eval_steps=1", "train.eval_first_step=False"
    still = "train.lr_schedule_fn=@constant", "constant.value=0.0"  # So the source's outputs are expected.
    return f"checkpoint='{folder / 'gpt2'}'", f"train.steps={steps}", *sizes, *still


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moved")
    source, text = samples.write_gpt2(folder / "gpt2"), folder / "text.txt"
    text.write_text(TEXT)
    with config.isolated():
        training.configure("gpt2_finetune", [text], bindings(folder, 1))
        train(folder / "first")
    shutil.rmtree(source)
    text.unlink()
    return (folder / "first").rename(folder / "run")


def test_gpt2_generates(run, laminax):
    ids = [5, 3]
    while len(ids) < 6 and (next_id := int(samples.gpt2_forward(ids)[-1].argmax())) != 5:
        ids.append(next_id)
    expected = "".join(samples.GPT2_PIECES[it] for it in ids[1:]).replace("Ġ", " ")
    assert (
        laminax("generate", run, "--prompt", "ab", "--temperature", 0, "--max-tokens", 4) == f"{expected}\n"
    )


def test_gpt2_is_exported(run, tmp_path):
    pipelines.export(run, tmp_path)
    expected = {f"transformer.{name}": array for name, array in samples.gpt2_arrays().items()}
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), expected)
    assert models.pretrained_tokenizer(tmp_path).encode("ab ab") == [3, 4]


def test_gpt2_is_evaluated_on_another_text(run, tmp_path):
    (tmp_path / "other.txt").write_text("ab ab ab ab ab ab ab ab" + " ab" * 8)
    losses = []
    for ids in ([3, *[4] * 7], [4] * 8):
        logits = samples.gpt2_forward([5, *ids[:-1]])
        losses.append(np.log(np.exp(logits).sum(-1)) - logits[range(8), ids])
    found = pipelines.evaluate(run, tmp_path / "other.txt", whole=True)
    assert found["loss"] == pytest.approx(np.mean(losses), abs=1e-4)


def test_gpt2_resumes_but_a_new_run_needs_the_source(run, laminax, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (tmp_path / "text.txt").write_text(TEXT)
    flags = "--data", tmp_path / "text.txt", *sets(*bindings(run.parent, 2))
    assert "imported" not in laminax("train", "gpt2_finetune", *flags, "--output-dir", copy)
    assert Run.open(copy).read().step == 2
    np.testing.assert_equal(Run.open(copy).read().weights, Run.open(run).read().weights)
    record, source = Run.open(copy).record, str(run.parent / "gpt2")
    assert list(record.imported_models) == list(record.imported_tokenizers) == [source]
    printed = laminax("train", run / "config.gin", *flags, "--output-dir", tmp_path / "new", status=1)
    assert "There is no folder" in printed


def test_a_later_format_of_description_is_refused(run, laminax, tmp_path):
    written = shutil.copytree(run, tmp_path / "run") / "run.json"
    written.write_text(written.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert "format version 2" in laminax("generate", written.parent, status=1)


@config.configurable
def PooledBERT(source):
    return tl.Serial(models.BERT(init_checkpoint=source, head=tl.Select([0], n_in=2)), tl.Dense(2))


def test_a_users_model_round_a_bert_is_exported(tmp_path):
    ids, source = np.int32([[2, 6, 3]]), samples.write_bert(tmp_path / "bert")
    batch = ids, 0 * ids, ids[:, 0], np.int32([1]), np.ones(1, np.float32)
    config.parse(None, ["train.model = @PooledBERT", f"PooledBERT.source = '{source}'"])
    trained = train(tmp_path / "run", inputs=Inputs(lambda _: iter([batch] * 9)), steps=1, eval_steps=1).model
    shutil.rmtree(source)
    pipelines.export(tmp_path / "run", tmp_path / "model.jax", format="jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    expected = jax.jit(lambda inputs: trained(inputs, mode="eval"))(batch[:3])
    np.testing.assert_allclose(exported.call(*batch[:3]), expected, atol=1e-5)


def test_an_earlier_step_opens_after_the_source_was_renamed(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (tmp_path / "text.txt").write_text(TEXT)
    samples.write_gpt2(tmp_path / "gpt2")
    training.configure("gpt2_finetune", [tmp_path / "text.txt"], bindings(tmp_path, 2))
    train(copy)
    np.testing.assert_equal(load(copy, step=1).named_weights(), Run.open(run).read().weights)


def test_a_converted_run_needs_no_source(tmp_path):
    weights = models.from_pretrained(source := samples.write_gpt2(tmp_path / "gpt2"))[0].named_weights()
    saved = {"step": 0, "flat_weights": [np.asarray(it) for it in weights.values()], "flat_state": []}
    (tmp_path / "model.pkl.gz").write_bytes(gzip.compress(pickle.dumps(saved)))
    overrides = "train.model = @GPT2", f"GPT2.init_checkpoint = '{source}'"
    pipelines.convert(tmp_path / "model.pkl.gz", tmp_path / "run", overrides=overrides)
    shutil.rmtree(source)
    np.testing.assert_equal(load(tmp_path / "run").named_weights(), jax.device_get(weights))
