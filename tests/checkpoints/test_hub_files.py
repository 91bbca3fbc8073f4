import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from laminax.checkpoints import read_hub_weights
from laminax.errors import CheckpointError
from tests.checkpoints.samples import dumps, tensor, torch_zip


def write_index(folder, name="model.safetensors", **weight_map):
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}), encoding="utf-8-sig")


def as_lists(folder):
    return {name: array.tolist() for name, array in read_hub_weights(folder).items()}


def test_safetensors_is_preferred_to_a_pickle(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(torch_zip(dumps({"w": tensor(4, (2,), (1,))})))
    assert as_lists(tmp_path) == {"w": [4, 5]}
    save_file({"w": np.array([1.5], ml_dtypes.bfloat16)}, tmp_path / "model.safetensors")
    assert as_lists(tmp_path) == {"w": [1.5]}


def test_shards_are_joined_even_through_the_links_of_a_cache(tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    save_file({"a": np.ones(1)}, snapshot / "one")
    save_file({"a": np.zeros(1), "b": np.zeros(2)}, tmp_path / "blob")
    (snapshot / "two").symlink_to("../blob")
    write_index(snapshot, a="one", b="two")
    assert as_lists(snapshot) == {"a": [1], "b": [0, 0]}


def test_pickled_shards_are_joined(tmp_path):
    for offset, name in enumerate("ab"):
        (tmp_path / name).write_bytes(torch_zip(dumps({name: tensor(offset, (), ())})))
    write_index(tmp_path, "pytorch_model.bin", a="a", b="b")
    assert as_lists(tmp_path) == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("two", "shards that are missing: two"),
        ("one", 'places "b" in one, which lacks it'),
        *[(name, "not a file inside its folder") for name in ("../one", "/one", "..\\one", "C:one", "", 3)],
    ],
)
def test_a_bad_shard_is_named(tmp_path, shard, message):
    save_file({"a": np.ones(1)}, tmp_path / "one")
    write_index(tmp_path, a="one", b=shard)
    with pytest.raises(CheckpointError, match=message):
        read_hub_weights(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", "{}", "has no weights"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors.index.json", "{}", "lacks 'weight_map'"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "x", "a": "y"}}', 'lists "a" 2 times'),
    ],
)
def test_a_folder_without_usable_weights_says_why(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(CheckpointError, match=message):
        read_hub_weights(tmp_path)


def test_quantised_weights_are_refused_by_name(tmp_path):
    save_file({"w": np.ones(1, ml_dtypes.float8_e4m3fn)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r'"w" in .* is quantised'):
        read_hub_weights(tmp_path)
