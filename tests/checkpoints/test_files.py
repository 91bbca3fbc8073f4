import collections
import errno
import json
import os
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from laminax.checkpoints import (
    Checkpoint,
    DamagedCheckpointError,
    load_file,
    read_checkpoint,
    save_file,
    write_checkpoint,
)
from laminax.errors import CheckpointError

ARRAYS = {
    "z/transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "strided": np.arange(10)[::-3],
    "broadcast": np.broadcast_to(np.float32(2), (2, 2)),
    "bfloat16": np.array([1.5, -3], ml_dtypes.bfloat16),
    "bool": np.array([True, False]),
    "0-d": np.array(7, np.uint32),
    "empty": np.zeros((0, 3), np.float16),
    "accent é": np.array([1j], np.complex64),
}
EXTRAS = {
    "plain": [None, True, 1, 1.0, -0.0, "nan", "\udc80é", b"\x00\xff", (), [], {}],
    "not json": (float("nan"), float("inf"), -float("inf"), 2**128 + 1, -(10**5000)),
    "keys": {1: "a", "1": "b", (2, None): {"$tuple": [1]}},
    "scalars": [np.float64(1), np.int8(2), np.bool_(True), ml_dtypes.bfloat16(3), np.str_("ab"), np.str_("")],
    "arrays": ARRAYS,
    "unusual arrays": [
        np.array([["a", "bcd"], ["", "é"]]).T,
        np.array([1j]),
        np.array([1, 2], ">i4"),
        np.array("2020-01-02", "datetime64[D]"),
        np.array([(1, [2.0, 3.0])], [("a", "i2"), ("b", "f4", (2,))]),
        np.array([0.5], ml_dtypes.float8_e4m3fn),
        np.zeros((0, 2), "U3"),
    ],
    "queue": [(np.arange(n % 5), np.int32(n)) for n in range(1000)],
}
both_forms = pytest.mark.parametrize(
    ("write", "read"), [(write_checkpoint, read_checkpoint), (save_file, load_file)], ids=["folder", "file"]
)


def assert_identical(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert_identical(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    else:
        assert repr(got) == repr(expected) if isinstance(expected, float) else got == expected


def small(step=1):
    return Checkpoint(
        step, {"w": np.full(2, step, "f4")}, {"s": np.ones(1, "i4")}, {"at": (5,)}, {"loss": 0.5}
    )


@both_forms
def test_everything_comes_back_with_its_type_and_order(tmp_path, write, read):
    checkpoint = Checkpoint(3, ARRAYS, ARRAYS, EXTRAS, {"loss": float("nan"), "f1": 0.25})
    write(tmp_path / "new" / "c", checkpoint)
    loaded = read(tmp_path / "new" / "c")
    assert_identical(vars(loaded), vars(checkpoint))
    assert all(a.flags.writeable for a in [*loaded.weights.values(), *loaded.extras["unusual arrays"]])
    assert os.listdir(tmp_path / "new") == ["c"]


@both_forms
def test_an_empty_checkpoint_round_trips(tmp_path, write, read):
    write(tmp_path / "c", Checkpoint(0, {}))
    assert read(tmp_path / "c") == Checkpoint(0, {})


@both_forms
def test_weights_only_leaves_state_and_extras_empty(tmp_path, write, read):
    write(tmp_path / "c", small())
    loaded = read(tmp_path / "c", weights_only=True)
    assert (list(loaded.weights), loaded.state, loaded.extras, loaded.metrics) == (
        ["w"],
        {},
        {},
        {"loss": 0.5},
    )


def test_the_library_alone_reads_the_weights(tmp_path):
    write_checkpoint(tmp_path / "c", Checkpoint(1, ARRAYS, extras=EXTRAS))
    save_file(tmp_path / "one", Checkpoint(1, ARRAYS))
    for path in (tmp_path / "c" / "weights.safetensors", tmp_path / "one"):
        assert_identical(sorted(safetensors.numpy.load_file(path).items()), sorted(ARRAYS.items()))
    json.loads((tmp_path / "c" / "checkpoint.json").read_text(), parse_constant=pytest.fail)


def test_the_manifest_is_as_documented(tmp_path):
    write_checkpoint(tmp_path, Checkpoint(2, {"w": np.uint8([1, 2])}, extras={"at": (np.int8(3), 0.5)}))
    of_weight, of_extra = zlib.crc32(b"uint8[2]\x01\x02"), zlib.crc32(b"int8[]\x03")
    body = (
        '{"format_version":2,"step":2,"metrics":{},"extras":{"at":{"$tuple":[{"$scalar":"__extras__/0"},0.5]}},'
        f'"checksums":{{"weights":{{"w":{of_weight}}},"state":{{"__extras__/0":{of_extra}}}}}}}'
    )
    assert (
        tmp_path / "checkpoint.json"
    ).read_text() == f'{body[:-1]},"checksum":{zlib.crc32(body.encode())}}}'


def test_files_get_the_usual_permissions(tmp_path):
    write_checkpoint(tmp_path / "c", small())
    (tmp_path / "plain").touch()
    assert {p.stat().st_mode for p in (tmp_path / "c").iterdir()} == {(tmp_path / "plain").stat().st_mode}


def holding_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"extras": {"a": [0, {1}]}}, r"extras\['a'\]\[1\]: its type is set"),
        ({"extras": {"a": collections.OrderedDict()}}, "its type is OrderedDict"),
        ({"extras": {"a": np.array([None])}}, r"extras\['a'\]: its dtype is object"),
        ({"extras": {"a": np.ma.array([1], mask=[True])}}, "MaskedArray"),
        ({"extras": {"a": holding_itself()}}, "holds itself"),
        ({"weights": {"w": np.array(["a"])}}, r"weights\['w'\]: its dtype is <U1"),
        ({"state": {"__extras__/0": np.ones(1)}}, "reserved"),
        ({"weights": {"__state__/s": np.ones(1)}}, "reserved"),
        ({"metrics": {"loss": "low"}}, r"metrics\['loss'\]"),
        ({"step": -1}, "got -1"),
    ],
)
def test_what_cannot_be_stored_is_named_and_nothing_is_written(tmp_path, fields, message):
    with pytest.raises(CheckpointError, match=message):
        write_checkpoint(tmp_path / "c", Checkpoint(**{"step": 1, "weights": {}} | fields))
    assert os.listdir(tmp_path) == []


def test_a_folder_of_other_files_is_not_replaced(tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    with pytest.raises(CheckpointError, match=r"would delete thesis\.txt"):
        write_checkpoint(tmp_path, small())
    assert os.listdir(tmp_path) == ["thesis.txt"]


@pytest.mark.parametrize("name", ["checkpoint.json", "weights.safetensors", "state.safetensors"])
def test_any_changed_byte_or_missing_file_is_damage(tmp_path, name):
    write_checkpoint(tmp_path, small())
    original = (tmp_path / name).read_bytes()
    for at in range(len(original)):
        for changed in (original[:at], original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :]):
            (tmp_path / name).write_bytes(changed)
            with pytest.raises(DamagedCheckpointError, match=name):
                read_checkpoint(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(DamagedCheckpointError, match=f"has no {name}"):
        read_checkpoint(tmp_path)


@both_forms
def test_a_newer_format_is_named_and_is_not_damage(tmp_path, write, read, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("laminax.checkpoints.content.FORMAT_VERSION", 3)
        write(tmp_path / "c", small())
    with pytest.raises(CheckpointError, match=r"version 3.*version 2") as caught:
        read(tmp_path / "c")
    assert caught.type is CheckpointError


@pytest.mark.parametrize(
    ("field", "error", "message"),
    [
        ({"format_version": 3, "step": "spelt anew"}, CheckpointError, "Upgrade laminax"),
        ({"format_version": "1"}, DamagedCheckpointError, "'1' is not a format version"),
        ({"format_version": 0}, DamagedCheckpointError, "0 is not a format version"),
        ({"step": "1"}, DamagedCheckpointError, '"step" is malformed'),
        ({"metrics": {"loss": "low"}}, DamagedCheckpointError, '"metrics" is malformed'),
        ({"best_by": ["loss"]}, DamagedCheckpointError, '"best_by" is malformed'),
    ],
)
def test_a_right_checksum_does_not_excuse_a_wrong_field(tmp_path, field, error, message):
    fields = {"format_version": 1, "step": 1, "metrics": {}} | field
    checksum = zlib.crc32(json.dumps(fields, separators=(",", ":")).encode())
    (tmp_path / "checkpoint.json").write_text(json.dumps(fields | {"checksum": checksum}))
    with pytest.raises(CheckpointError, match=message) as caught:
        read_checkpoint(tmp_path)
    assert caught.type is error


@both_forms
def test_a_tilde_is_the_home_folder(tmp_path, write, read, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("~/c", small(4))
    assert (read("~/c").step, os.listdir(tmp_path)) == (4, ["c"])


@both_forms
@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.EMFILE])
def test_a_failure_of_the_system_is_not_damage(tmp_path, write, read, code, monkeypatch):
    def refuse(path, *args, **kwargs):
        if path.suffix != ".json":
            raise OSError(code, os.strerror(code))
        return open(path, *args, **kwargs)

    write(tmp_path / "c", small())
    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(CheckpointError, match=os.strerror(code)) as caught:
        read(tmp_path / "c")
    assert caught.type is CheckpointError


@both_forms
def test_a_missing_path_is_not_damage(tmp_path, write, read):
    with pytest.raises(CheckpointError, match="No such file") as caught:
        read(tmp_path / "c")
    assert caught.type is CheckpointError


@both_forms
def test_a_failed_replacement_leaves_the_old_one(tmp_path, write, read, monkeypatch):
    def refuse_to_install(source, target):
        if ".tmp" in str(source):
            raise OSError(errno.ENOSPC, "No space left on device")
        os.rename(source, target)

    write(tmp_path / "c", small(1))
    monkeypatch.setattr(Path, "rename", refuse_to_install)
    monkeypatch.setattr(Path, "replace", refuse_to_install)
    with pytest.raises(CheckpointError, match="No space left"):
        write(tmp_path / "c", small(2))
    assert (read(tmp_path / "c").step, os.listdir(tmp_path)) == (1, ["c"])


def test_a_foreign_safetensors_file_is_not_taken_for_ours(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(1)}, tmp_path / "f")
    with pytest.raises(CheckpointError, match="not one that laminax saved"):
        load_file(tmp_path / "f")
