import collections
import gzip
import os
import pickle

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from laminax.checkpoints import Checkpoint, DamagedCheckpointError, save_file
from laminax.checkpoints.trax_files import InputSignature, is_trax_checkpoint, read_trax_checkpoint
from laminax.errors import CheckpointError
from tests.checkpoints.samples import Call, dumps, npy_records, shape_dtype, write_gzip


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pkl.gz"


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_inline_weights_are_read_as_pickled(path, protocol):
    twice = np.arange(6.0).reshape(2, 3)
    weights = [
        twice,
        twice.T,
        twice,
        np.array([1, 2], ">i4"),
        np.zeros((0, 2)),
        jnp.full(2, 1.5, jnp.bfloat16),
    ]
    saved = {
        "flat_weights": weights,
        "flat_state": [0.5, np.int32(3)],
        "step": np.int64(40),
        "history": Call("trax.supervised.history.History", state={"_values": collections.defaultdict(list)}),
        "input_signature": [shape_dtype((2, None), np.float32), (shape_dtype((np.int64(4),), jnp.int32),)],
    }
    checkpoint = read_trax_checkpoint(write_gzip(path, dumps(saved, protocol)))
    for got, expected in zip(checkpoint.weights, weights, strict=True):
        assert (got.dtype.name, got.shape, got.tolist()) == (
            expected.dtype.name,
            expected.shape,
            expected.tolist(),
        )
        assert got.dtype.isnative
    assert ([leaf.item() for leaf in checkpoint.state], checkpoint.step) == ([0.5, 3], 40)
    assert checkpoint.input_signature == (InputSignature((2, None), "f4"), (InputSignature((4,), "i4"),))


def test_a_sidecar_holds_the_weights_and_its_uint16_is_bfloat16(tmp_path):
    path = write_gzip(tmp_path / "model_500.pkl.gz", dumps({"flat_weights": 2}))
    with pytest.raises(CheckpointError, match=r"model_500\.weights\.npy\.gz, which is missing"):
        read_trax_checkpoint(path)
    write_gzip(tmp_path / "model_500.weights.npy.gz", npy_records(np.eye(2), np.uint16([0x3FC0, 0xC000])))
    checkpoint = read_trax_checkpoint(path)
    assert [w.tolist() for w in checkpoint.weights] == [[[1, 0], [0, 1]], [1.5, -2]]
    assert checkpoint.weights[1].dtype == ml_dtypes.bfloat16
    assert (checkpoint.state, checkpoint.step, checkpoint.input_signature) == ([], 0, None)


@pytest.mark.parametrize(
    ("name", "step", "n_weights", "n_state", "first_shape", "input_shape"),
    [
        ("transformer_copy.pkl.gz", 4500, 93, 15, (13, 64), (128, 21)),
        ("transformerlm_copy.pkl.gz", 5100, 38, 7, (13, 64), (128, 12)),
        ("lstm_tagger/model.pkl.gz", 1000, 5, 0, (4691, 50), (64, 50)),
    ],
)
def test_real_checkpoints_open(shared_data, name, step, n_weights, n_state, first_shape, input_shape):
    checkpoint = read_trax_checkpoint(shared_data / "trax_checkpoints" / name)
    assert (checkpoint.step, len(checkpoint.weights), len(checkpoint.state)) == (step, n_weights, n_state)
    assert checkpoint.weights[0].shape == first_shape
    assert checkpoint.input_signature[0] == InputSignature(input_shape, np.int64)


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_any_other_name_is_refused_and_not_run(path, tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_gzip(path, pickle.dumps(MakesFolder(), protocol))
    with pytest.raises(CheckpointError, match=r"holds \w+\.mkdir, which laminax refuses"):
        read_trax_checkpoint(path)
    assert not (tmp_path / "ran").exists()


def test_object_arrays_are_refused_in_both_forms(path, tmp_path):
    write_gzip(path, dumps({"flat_weights": [np.array([None])]}))
    with pytest.raises(CheckpointError, match="array of dtype object"):
        read_trax_checkpoint(path)
    write_gzip(path, dumps({"flat_weights": 2}))
    write_gzip(tmp_path / "model.weights.npy.gz", npy_records(np.array([None])))
    with pytest.raises(CheckpointError, match="Object arrays"):
        read_trax_checkpoint(path)


def test_a_changed_weight_fails_the_gzip_checksum(path):
    stored = gzip.compress(dumps({"flat_weights": [np.frombuffer(b"AAAA", "f4")]}), compresslevel=0)
    path.write_bytes(stored.replace(b"AAAA", b"AAAB"))
    with pytest.raises(DamagedCheckpointError, match="CRC"):
        read_trax_checkpoint(path)


def test_content_and_not_the_name_marks_a_trax_checkpoint(path, tmp_path):
    assert not is_trax_checkpoint(path) and not is_trax_checkpoint(tmp_path)
    save_file(path, Checkpoint(0, {}))
    assert not is_trax_checkpoint(path)
    with pytest.raises(CheckpointError, match="not a Trax checkpoint"):
        read_trax_checkpoint(path)
    assert is_trax_checkpoint(write_gzip(tmp_path / "renamed", dumps({"flat_weights": []})))
