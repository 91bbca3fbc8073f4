import re

import jax
import numpy as np
import pytest

from laminax.checkpoints.tensorflow_files import list_tensorflow_variables
from laminax.errors import CheckpointError
from laminax.layers.base import initialization
from laminax.models import Description, Pretrained, from_pretrained
from laminax.models.pretrained import sources, weights
from laminax.models.pretrained.families.bert import FAMILY as BERT_FAMILY
from laminax.models.pretrained.family import read_config
from laminax.models.pretrained.weights import to_ours
from tests.models.pretrained import samples

pytestmark = pytest.mark.peers


def test_googles_checkpoint_agrees_with_a_forward_pass_in_numpy(shared_data):
    import tensorflow as tf

    folder = shared_data / "tf_checkpoints/tiny_bert"
    reader, arrays = tf.train.load_checkpoint(str(folder / "bert_model.ckpt")), {}
    for name in reader.get_variable_to_shape_map():
        if "adam" in name:
            continue
        *parts, last = name.replace("layer_", "layer.").split("/")
        is_bias = last in ("beta", "bias", "output_bias")
        parts += [last] * last.endswith("embeddings") + ["bias" if is_bias else "weight"]
        arrays[".".join(parts)] = reader.get_tensor(name).T if last == "kernel" else reader.get_tensor(name)
    pooled, sequence = samples.bert_forward(arrays, [2, 5, 6, 3, 11, 3], [0, 0, 0, 0, 1, 1], 4, 2)
    heads = (
        samples.linear(arrays, "cls.seq_relationship", pooled),
        samples.masked_lm_forward(arrays, sequence),
    )

    for path, head, expected in [
        (folder, None, (pooled, sequence)),
        (folder / "bert_model.ckpt", "pretraining", heads),
    ]:
        model, tokenizer = from_pretrained(path, head)
        first, second = jax.jit(model)(
            tokenizer.encode_batch(["All work", "no play makes a"], ["Jack", "dull boy"])
        )
        gap = max(abs(first[0] - expected[0]).max(), abs(second[0, :6] - expected[1]).max())
        print(f"tiny_bert, head {head}: {gap:.1e}")
        assert gap < 1e-5


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("cased_L-12_H-768_A-12", "pretraining"),
        ("cased_L-24_H-1024_A-16", "pretraining"),
        ("finetuned_with_adam", "classification"),
    ],
)
def test_every_variable_is_mapped_with_the_right_shape_or_skipped_for_a_reason(shared_data, name, task):
    folder = shared_data / "tf_checkpoints/index_only" / name
    shapes = list_tensorflow_variables(folder)
    labels = tuple(map(str, range(shapes["output_bias"][0]))) if task == "classification" else ()
    _, settings = read_config(sources.find(folder))
    places = BERT_FAMILY.weight_names(settings) | BERT_FAMILY.heads[task]
    placed, skipped = weights.match_names(shapes, BERT_FAMILY, places)
    print(f"{name}: {len(placed)} mapped, {len(skipped)} skipped")

    found = {}
    for variable, place in placed.items():
        found |= to_ours(variable, np.broadcast_to(np.float32(0), shapes[variable]), place)
    description = Description("bert", settings, task, labels)
    wanted = initialization.infer(Pretrained(description), description.input_signature)[0].named_weights()
    assert {path: it.shape for path, it in found.items()} == {path: it.shape for path, it in wanted.items()}
    assert skipped == {
        variable: "training progress" if variable == "global_step" else "optimizer slots"
        for variable in shapes
        if re.search("adam_[mv]$|^global_step$", variable)
    }
    with pytest.raises(CheckpointError, match="needs shards that are missing"):
        from_pretrained(folder)


def test_a_checkpoint_from_googles_fine_tuning_script_brings_its_classifier(shared_data, tmp_path):
    import tensorflow as tf

    folder = shared_data / "tf_checkpoints/tiny_bert"
    reader = tf.train.load_checkpoint(str(folder / "bert_model.ckpt"))
    arrays = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map() if "bert/" in name}
    kernel = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays |= {
        "output_weights": kernel,
        "output_weights/adam_m": -kernel,
        "output_bias": np.ones(3, np.float32),
    }
    tf.raw_ops.SaveV2(
        prefix=str(tmp_path / "model.ckpt-7"),
        tensor_names=list(arrays),
        shape_and_slices=[""] * len(arrays),
        tensors=list(arrays.values()),
    )
    samples.write_files(
        tmp_path, {name: (folder / name).read_text() for name in ("bert_config.json", "vocab.txt")}
    )
    model, _ = from_pretrained(tmp_path)
    assert model.description.labels == ("LABEL_0", "LABEL_1", "LABEL_2")
    np.testing.assert_array_equal(model.named_weights()["head/classifier/kernel"], kernel.T)
