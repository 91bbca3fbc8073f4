"""Feeds damaged files to the readers, with a cap on memory and on the time that each file takes.

Run it as `python -m tests.checkpoints.fuzz FOLDER ROUNDS [tensorflow]`. It fails on anything but a result
or a CheckpointError, and on a changed result from a format that has checksums.
"""

import gzip
import json
import pickle
import random
import re
import sys
import zipfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

from laminax.checkpoints import (
    Checkpoint,
    CheckpointStore,
    load_file,
    read_checkpoint,
    read_hub_weights,
    read_tensorflow_checkpoint,
    read_torch_checkpoint,
    read_trax_checkpoint,
    save_file,
    write_checkpoint,
)
from laminax.errors import CheckpointError
from tests.checkpoints.samples import Call, dumps, npy_records, shape_dtype, tensor, torch_legacy, torch_zip
from tests.fuzzing import assert_refused, cap_memory, gzip_bomb, outcome, zip_of

HUGE = [b"\xff" * 4, b"\xff\xff\xff\x7f", (2**40).to_bytes(8, "little"), b"\xff" * 7 + b"\x7f"]
DOUBLING_TUPLE = b")" + b"q\x00h\x00\x86" * 60
HOSTILE_PICKLES = [
    b"\x80\x04" + body + b"."
    for body in [
        b"\x8e" + HUGE[2],  # A terabyte of bytes.
        b"Nr" + HUGE[1],  # A memo with two billion slots.
        b"}" + DOUBLING_TUPLE + b"Ns",  # A key that takes for ever to hash.
        b"})" + b"\x85" * 100_000 + b"Ns",  # A key whose hash overflows the stack.
        b"}(\x8c\x0cflat_weights]\x8c\x0finput_signature" + DOUBLING_TUPLE + b"u",
        b"}\x8c\x0cflat_weights" + DOUBLING_TUPLE + b"s",
        b"cnumpy\ndtype\n" + DOUBLING_TUPLE + b"\x85R",
        DOUBLING_TUPLE + b"N\x93",
    ]
]


def mutate(data, rng):
    at = rng.randrange(len(data))
    match rng.randrange(6):
        case 0:
            return data[:at]
        case 1:
            return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
        case 2:
            return bytes(rng.randrange(256) if rng.random() < 3 / len(data) else byte for byte in data)
        case 3:
            huge = rng.choice(HUGE)
            return data[:at] + huge + data[at + len(huge) :]
        case 4 if numbers := list(re.finditer(rb"[0-9]+|K.", data)):  # In text, or a pickle's small integer.
            number = rng.choice(numbers)
            huge = b"\x8a\x08" + rng.choice(HUGE[2:]) if number[0][:1] == b"K" else b"9" * rng.randint(9, 20)
            return data[: number.start()] + huge + data[number.end() :]
    return data[:at] + data[rng.randrange(len(data)) :]


def attempt(path, data, read):
    found = outcome(path, data, read)
    assert isinstance(found, CheckpointError) or not isinstance(found, Exception), found
    return None if isinstance(found, CheckpointError) else repr(found)


def signed(text):
    """A manifest with the right checksum, if it is still an object."""
    try:
        fields = json.loads(text)
        fields.pop("checksum", None)
    except (ValueError, AttributeError, TypeError):
        return text
    compact = partial(json.dumps, separators=(",", ":"))
    return compact(fields | {"checksum": zlib.crc32(compact(fields).encode())}).encode()


def fuzz(rounds, path, read, data=None, wrap=bytes, checksummed=False):
    """Damages `data`, or else the file as it is. `wrap` adds a sound outer layer, to reach the parser."""
    data, rng = data or path.read_bytes(), random.Random(path.name)
    expected = attempt(path, wrap(data), read)
    assert expected, f"{path} is refused before any damage"
    results = [attempt(path, wrap(mutate(data, rng)), read) for _ in range(rounds)]
    assert not checksummed or set(results) <= {expected, None}, f"{path} was misread"
    path.write_bytes(wrap(data))
    print(f"{path.name}: {results.count(None)} of {rounds} refused", flush=True)


def newest_and_best(run):
    return CheckpointStore(run).best_step(), CheckpointStore(run).latest()


def refuse_bombs(folder):
    trax = partial(read_trax_checkpoint, path := folder / "model.pkl.gz")
    array = np.zeros(2**18, ">f4")
    assert_refused(path, gzip_bomb(b"\x80\x04\x8e" + HUGE[2], b"\0"), trax, "unpacks to")
    assert_refused(path, gzip.compress(b"\x80\x04" + b"N" * 10**6), trax, "unpacks to")
    assert_refused(path, gzip.compress(dumps({"flat_weights": [array] * 5000})), trax, "unpacks to")
    pairs = [(str(n), n) for n in range(10_000)]
    copies = [Call("collections.OrderedDict", pairs) for _ in range(10_000)]
    assert_refused(path, gzip.compress(dumps(copies)), trax, "no flat_weights")
    path.write_bytes(gzip.compress(pickle.dumps({"flat_weights": 2})))
    sidecar = gzip_bomb(b"", npy_records(array[:50_000].view("f4")))
    assert_refused(folder / "model.weights.npy.gz", sidecar, trax, "unpacks to")

    torch = partial(read_torch_checkpoint, path := folder / "torch.bin")
    members = {"m/data.pkl": dumps({"a": tensor(0, (1,), (1,), stored=2**23)}, 2), "m/data/0": bytes(2**25)}
    assert_refused(path, zip_of(members, zipfile.ZIP_DEFLATED), torch, "unpacks to")
    assert_refused(path, zip_of(members | {"m/data/0": b""}, zipfile.ZIP_BZIP2), torch, "other than deflate")

    for shape in [[2**40], [0, 2**63], [2**32, 2**32]]:
        header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
        content = len(header).to_bytes(8, "little") + header
        assert_refused(folder / "model.safetensors", content, partial(read_hub_weights, folder), "is damaged")


def fuzz_own_readers(folder, rounds):
    cap_memory()
    run = partial(fuzz, rounds)
    weights = {"a": np.eye(2, dtype="f4"), "b": np.arange(3)}
    checkpoint = Checkpoint(5, weights, weights, {"at": (1, np.array(["a"]), b"x")}, {"loss": 0.5})
    write_checkpoint(folder / "ours", checkpoint)
    for path in sorted((folder / "ours").iterdir()):
        run(path, partial(read_checkpoint, path.parent), checksummed=True)
    store = CheckpointStore(folder, lowest="loss")
    store.save(checkpoint)
    store.wait()
    run(store.folder(5) / "checkpoint.json", partial(newest_and_best, folder), wrap=signed)
    save_file(path := folder / "single", checkpoint)
    run(path, partial(load_file, path), checksummed=True)

    trax = partial(read_trax_checkpoint, pickled := folder / "model.pkl.gz")
    saved = {
        "flat_weights": [*weights.values()],
        "step": np.int32(1),
        "input_signature": shape_dtype((2,), np.int32),
    }
    run(pickled, trax, gzip.compress(dumps(saved), mtime=0), checksummed=True)
    run(pickled, trax, dumps(saved), gzip.compress)
    assert not any(attempt(pickled, gzip.compress(hostile), trax) for hostile in HOSTILE_PICKLES)
    pickled.write_bytes(gzip.compress(pickle.dumps({"flat_weights": 2})))
    run(folder / "model.weights.npy.gz", trax, npy_records(*weights.values()), gzip.compress)

    torch = partial(read_torch_checkpoint, path := folder / "torch.bin")
    state_dict = dumps({"a": tensor(0, (3, 2), (1, 3)), "b": tensor(1, (2,), (2,))}, 2)
    run(path, torch, torch_zip(state_dict), checksummed=True)
    run(path, torch, state_dict, torch_zip)
    run(path, torch, torch_legacy(state_dict))
    assert not any(attempt(path, torch_zip(hostile), torch) for hostile in HOSTILE_PICKLES)

    safetensors.numpy.save_file(weights, folder / "shard")
    index = json.dumps({"weight_map": dict.fromkeys(weights, "shard")}).encode()
    run(folder / "model.safetensors.index.json", partial(read_hub_weights, folder), index)
    run(folder / "shard", partial(read_hub_weights, folder))
    refuse_bombs(folder)


def fuzz_tensorflow(folder, rounds):
    import tensorflow as tf

    tf.raw_ops.SaveV2(
        prefix=str(folder / "m"),
        tensor_names=["a", "b"],
        shape_and_slices=["", ""],
        tensors=[tf.eye(2), tf.range(3)],
    )
    cap_memory()
    for path in sorted(folder.glob("m.*")):
        fuzz(rounds, path, partial(read_tensorflow_checkpoint, folder), checksummed=True)


if __name__ == "__main__":
    (fuzz_tensorflow if "tensorflow" in sys.argv[3:] else fuzz_own_readers)(
        Path(sys.argv[1]), int(sys.argv[2])
    )
