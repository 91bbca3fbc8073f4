"""Feeds damaged files to the readers, with a cap on memory and on the time that each file takes.

Run it as `python -m tests.checkpoints.fuzz FOLDER ROUNDS [tensorflow]`. It fails on anything but a result
or a CheckpointError, and on a changed result from a format that has checksums.
"""

import faulthandler
import gzip
import json
import pickle
import random
import re
import resource
import sys
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy

from laminax.checkpoints import Checkpoint, load_file, read_checkpoint, save_file, write_checkpoint
from laminax.checkpoints.hub_files import read_hub_weights
from laminax.checkpoints.tensorflow_files import read_tensorflow_checkpoint
from laminax.checkpoints.torch_files import read_torch_file
from laminax.checkpoints.trax_files import read_trax_checkpoint
from laminax.errors import CheckpointError
from tests.checkpoints.samples import dumps, npy_records, shape_dtype, tensor, torch_legacy, torch_zip

SECONDS_PER_FILE, SPARE_MEMORY = 20, 2**30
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
    path.write_bytes(data)
    faulthandler.dump_traceback_later(SECONDS_PER_FILE, exit=True)
    try:
        return repr(read())
    except CheckpointError:
        return None
    finally:
        faulthandler.cancel_dump_traceback_later()


def fuzz(rounds, path, read, data=None, wrap=bytes, checksummed=False):
    """Damages `data`, or else the file as it is. `wrap` adds a sound outer layer, to reach the parser."""
    data, rng = data or path.read_bytes(), random.Random(path.name)
    expected = attempt(path, wrap(data), read)
    assert expected, f"{path} is refused before any damage"
    results = [attempt(path, wrap(mutate(data, rng)), read) for _ in range(rounds)]
    assert not checksummed or set(results) <= {expected, None}, f"{path} was misread"
    path.write_bytes(wrap(data))
    print(f"{path.name}: {results.count(None)} of {rounds} refused", flush=True)


def cap_memory():
    if sys.platform == "linux":
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_MEMORY,) * 2)


def fuzz_own_readers(folder, rounds):
    cap_memory()
    run = partial(fuzz, rounds)
    weights = {"a": np.eye(2, dtype="f4"), "b": np.arange(3)}
    checkpoint = Checkpoint(5, weights, weights, {"at": (1, np.array(["a"]), b"x")}, {"loss": 0.5})
    write_checkpoint(folder / "ours", checkpoint)
    for path in sorted((folder / "ours").iterdir()):
        run(path, partial(read_checkpoint, path.parent), checksummed=True)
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

    torch = partial(read_torch_file, path := folder / "torch.bin")
    state_dict = dumps({"a": tensor(0, (3, 2), (1, 3)), "b": tensor(1, (2,), (2,))}, 2)
    run(path, torch, torch_zip(state_dict), checksummed=True)
    run(path, torch, state_dict, torch_zip)
    run(path, torch, torch_legacy(state_dict))
    assert not any(attempt(path, torch_zip(hostile), torch) for hostile in HOSTILE_PICKLES)

    safetensors.numpy.save_file(weights, folder / "shard")
    index = json.dumps({"weight_map": dict.fromkeys(weights, "shard")}).encode()
    run(folder / "model.safetensors.index.json", partial(read_hub_weights, folder), index)
    run(folder / "shard", partial(read_hub_weights, folder))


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
