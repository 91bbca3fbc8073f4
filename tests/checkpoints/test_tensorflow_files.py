import sys

import numpy as np
import pytest

from laminax.checkpoints import list_tensorflow_variables, read_tensorflow_checkpoint
from laminax.errors import CheckpointError, MissingExtraError


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ([], "", r"no \.index file"),
        ([], "a.ckpt", r"a\.ckpt\.index is missing"),
        (["a.index", "b.index"], "", "several TensorFlow checkpoints: a, b"),
        (["a.index", "._a.index"], "", r"missing: a\.data-\*"),
        (["a.index", "b.index", "checkpoint"], "", r"missing: b\.data-\*"),
        (["a.index", "a.data-00001-of-00002"], "a.data-00001-of-00002", r"missing: a\.data-00000-of-00002\."),
    ],
)
def test_missing_files_are_named(tmp_path, files, given, message):
    for name in files:
        (tmp_path / name).write_text('model_checkpoint_path: "/another/machine/b"\n')
    with pytest.raises(CheckpointError, match=message):
        read_tensorflow_checkpoint(tmp_path / given)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    (tmp_path / "a.index").touch()
    with pytest.raises(MissingExtraError, match=r"laminax\[tensorflow\]"):
        list_tensorflow_variables(tmp_path)


@pytest.mark.peers
def test_variables_come_back_as_saved(tmp_path):
    import tensorflow as tf

    variables = {"w": tf.Variable([[1.0, 2.0]]), "half": tf.Variable(1.5, dtype=tf.bfloat16)}
    prefix = tf.train.Checkpoint(**variables).write(str(tmp_path / "model.ckpt"))
    w, half = (f"{name}/.ATTRIBUTES/VARIABLE_VALUE" for name in variables)
    assert list_tensorflow_variables(prefix) == {half: (), w: (1, 2)}
    arrays = read_tensorflow_checkpoint(tmp_path)
    assert (arrays[w].tolist(), arrays[half].item(), arrays[half].dtype.name) == ([[1, 2]], 1.5, "bfloat16")
    assert list(read_tensorflow_checkpoint(f"{prefix}.index", [w])) == [w]
    with pytest.raises(CheckpointError, match='no variable "absent"'):
        read_tensorflow_checkpoint(prefix, ["absent"])


@pytest.mark.peers
def test_a_path_is_not_taken_for_a_pattern(tmp_path):
    import tensorflow as tf

    tf.train.Checkpoint(w=tf.Variable(2.0)).write(str(tmp_path / "plain" / "model"))
    folder = (tmp_path / "plain").rename(tmp_path / "bert [copy]")
    assert [array.item() for array in read_tensorflow_checkpoint(folder).values()] == [2]


@pytest.mark.peers
def test_a_checkpoint_of_tensorflow_1_is_read_whole(shared_data):
    arrays = read_tensorflow_checkpoint(shared_data / "tf_checkpoints" / "tiny_bert")
    assert arrays["bert/encoder/layer_1/attention/self/query/kernel"].shape == (4, 4)
    assert all(np.isfinite(array).all() for array in arrays.values())
    assert sum(array.nbytes for array in arrays.values()) == 8420  # The size of its one shard.


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "width"),
    [("cased_L-12_H-768_A-12", 768), ("cased_L-24_H-1024_A-16", 1024), ("finetuned_with_adam", 768)],
)
def test_an_index_alone_can_be_listed_but_not_read(shared_data, name, width):
    folder = shared_data / "tf_checkpoints" / "index_only" / name
    assert list_tensorflow_variables(folder)["bert/pooler/dense/kernel"] == (width, width)
    with pytest.raises(CheckpointError, match="shards that are missing"):
        read_tensorflow_checkpoint(folder)
