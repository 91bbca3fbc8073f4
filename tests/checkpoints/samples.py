"""Small foreign files, made by the standard pickler from classes that only bear the right names."""

import gzip
import io
import pickle
import sys
import types
from collections import OrderedDict
from unittest import mock

import numpy as np

from tests.fuzzing import zip_of


class Call:
    """Pickles as a call of a dotted name, followed by an optional state."""

    def __init__(self, name, *arguments, state=None):
        self.name, self.arguments, self.state = name, arguments, state


class Name(str):
    """Pickles as a reference to a dotted name."""


class Storage(tuple):
    """Pickles as a persistent id."""


def dumps(value, protocol=4):
    def named(dotted):
        module, _, name = dotted.rpartition(".")
        parts = module.split(".")
        for end in range(1, len(parts) + 1):
            modules.setdefault(".".join(parts[:end]), types.ModuleType(module))
        sys.modules.update(modules)
        return vars(modules[module]).setdefault(name, type(name, (), {"__module__": module}))

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, Storage):
                return tuple(named(part) if isinstance(part, Name) else part for part in value)

        def reducer_override(self, value):
            return (
                (named(value.name), value.arguments, value.state)
                if isinstance(value, Call)
                else NotImplemented
            )

    modules, file = {}, io.BytesIO()
    with mock.patch.dict(sys.modules):
        Pickler(file, protocol).dump(value)
    return file.getvalue()


def shape_dtype(shape, dtype):
    return Call("trax.shapes.ShapeDtype", state=(None, {"shape": shape, "dtype": dtype}))


def write_gzip(path, data):
    path.write_bytes(gzip.compress(data, mtime=0))
    return path


def npy_records(*arrays):
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array)
    return file.getvalue()


SIX_FLOATS = np.arange(6, dtype="<f4").tobytes()


def tensor(offset, shape, strides, stored=6):
    storage = Storage(("storage", Name("torch.FloatStorage"), "0", "cuda:0", stored, None))
    return Call("torch._utils._rebuild_tensor_v2", storage, offset, shape, strides, False, OrderedDict())


def torch_zip(pickled):
    return zip_of({"model/data.pkl": pickled, "model/byteorder": b"little", "model/data/0": SIX_FLOATS})


def torch_legacy(pickled):
    header = b"".join(
        pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True})
    )
    return header + pickled + pickle.dumps(["0"], 2) + (6).to_bytes(8, "little") + SIX_FLOATS
