"""Moves arrays between a checkpoint's names and a model's paths, and accounts for every one of them."""

import collections
import logging
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from laminax.checkpoints.arrays import BFLOAT16, Arrays, LazyArray, LazyArrays, in_chunks
from laminax.errors import CheckpointError, as_list
from laminax.fastmath import random
from laminax.layers import Unembedding
from laminax.layers.base import calls, frames, initialization, loading, tree
from laminax.models.pretrained.description import CUSTOM, Pretrained, pretraining_names
from laminax.models.pretrained.family import Family, NameTable, WeightPaths
from laminax.models.pretrained.memory import Storage
from laminax.shapes import ShapeDtype

UNKNOWN = "not part of this architecture"
OTHER_HEAD = "part of a head that this model does not use"
_SPARE = ("head/", "pooler/")  # Any other array with no weight to go to, such as a bias, is a misfit.
_ALIGNMENT = 64  # Bytes. On a CPU, JAX takes over an array that starts on this boundary, with no copy.
_PRETRAINING = "only for pretraining"
logger = logging.getLogger("laminax")


def current_name(family: Family, name: str) -> str:
    """An array's name as the family's tables have it."""
    for pattern, replacement in family.renames.items():
        name = re.sub(pattern, replacement, name)
    return name.removeprefix(family.prefix)


def _is_transposed(name: str, target: WeightPaths) -> bool:
    # TensorFlow's kernels, unlike its other matrices, already have our layout.
    return target.is_transposed and not name.endswith("/kernel")


def to_ours(name: str, array: np.ndarray, target: WeightPaths) -> dict[str, np.ndarray]:
    array = array.T if _is_transposed(name, target) else array
    return dict(zip(target.paths, np.array_split(np.atleast_1d(array), len(target.paths), -1), strict=True))


def to_theirs(weights: Mapping[str, Any], target: WeightPaths) -> np.ndarray | LazyArray:
    """Our weights as the checkpoint's array. Nothing is copied until it is read."""
    parts = [weights[path].T if target.is_transposed else weights[path] for path in target.paths]
    if len(parts) == 1:
        return parts[0]
    axis, shape = 0 if target.is_transposed else -1, list(parts[0].shape)
    shape[axis] *= len(parts)
    dtype = np.result_type(*parts)
    return LazyArray(tuple(shape), dtype, lambda rows: np.concatenate(parts, axis)[rows or ...])


def match_names(names: Iterable[str], family: Family, table: NameTable) -> tuple[NameTable, dict[str, str]]:
    """The paths of each of a checkpoint's arrays that has any, and the reason for skipping each other."""
    matched: NameTable = {}
    skipped = {}
    for name in names:
        spelling = current_name(family, name)
        if spelling not in table:
            is_head = any(spelling in head for head in family.heads.values())
            reasons = (why for pattern, why in family.skipped.items() if re.search(pattern, name))
            skipped[name] = next(reasons, OTHER_HEAD if is_head else UNKNOWN)
        elif twin := next((other for other in matched if matched[other] == table[spelling]), None):
            raise CheckpointError(f'The checkpoint holds one weight twice, as "{twin}" and as "{name}".')
        else:
            matched[name] = table[spelling]
    return matched, skipped


def shapes_of(model: Pretrained) -> loading.Arrays:
    """The shape of each weight, by its path. Nothing is allocated."""
    return calls.named(initialization.infer(model, model.description.input_signature)[0], "weights")


def load(
    model: Pretrained, arrays: LazyArrays, head_names: NameTable, source: str, seed: int, storage: Storage
) -> Pretrained:
    """The model with its weights, which are taken out of `arrays` one at a time.

    A head or a pooler that the checkpoint lacks is drawn; any other gap is an error.
    """
    description, family = model.description, model.family
    table = family.weight_names(description.settings) | head_names
    _drop_copies(model, arrays, table, source)
    matched, skipped = match_names(arrays, family, table)
    found: Arrays = {}  # Only their shapes are the checkpoint's.
    for name, target in matched.items():
        if arrays[name].dtype.kind in "iubc":
            kind = "complex" if arrays[name].dtype.kind == "c" else "quantised"
            raise CheckpointError(
                f'"{name}" in {source} is {kind} ({arrays[name].dtype}), which laminax cannot read.'
            )
        found |= to_ours(name, np.broadcast_to(np.float32(0), arrays[name].shape), target)
    with frames.setting(initialization.placing, None):  # They are loaded with the rest.
        drawn = _draw_absent_parts(model, found, head_names, seed)
    fresh = {path: it for path, it in drawn.items() if path not in found or found[path].shape != it.shape}
    result = model.adapted(quantize=storage.quantize) if storage.quantize else model

    def weights(kind: tree.Kind, wanted: loading.Arrays) -> loading.Arrays | None:
        if kind == "state":
            return None
        floats = wanted if result is model else shapes_of(model)
        storage.require_room(floats, source)
        given = {
            path: it for path, it in (found | fresh).items() if path in floats or not path.startswith(_SPARE)
        }
        if problems := loading.misfits(floats, given):
            raise CheckpointError(f"The weights in {source} do not fit its config:{as_list(problems)}")
        for name, target in list(matched.items()):
            if target.paths[0] not in floats or target.paths[0] in fresh:
                skipped[name] = OTHER_HEAD
                del matched[name]
        return _read_into(result, floats, _Reader(arrays, matched, source), storage) | fresh

    loading.load_arrays(result, weights, description.input_signature, source, keeps_dtypes=True)
    _report(result, source, list(fresh), skipped)
    return result


class _Reader:
    """Gives each weight once, and lets go of the array that it came from."""

    def __init__(self, arrays: LazyArrays, matched: NameTable, source: str) -> None:
        self._arrays, self._matched, self._source = arrays, matched, source
        self.names = {path: name for name, target in matched.items() for path in target.paths}
        self._waiting: Arrays = {}  # The other parts of an array that holds several weights.

    def take(self, path: str, dtype: np.dtype) -> jax.Array:
        if path not in self._waiting:
            name = self.names[path]
            self._waiting |= to_ours(name, self._converted(name, dtype), self._matched[name])
        return jax.device_put(self._waiting.pop(path), may_alias=True).block_until_ready()

    def _converted(self, name: str, dtype: np.dtype) -> np.ndarray:
        """The array in memory that is already laid out as our weight."""
        stored = self._arrays.pop(name)
        n_bytes = math.prod(stored.shape) * dtype.itemsize
        memory = np.empty(n_bytes + _ALIGNMENT, np.uint8)
        aligned = memory[-memory.ctypes.data % _ALIGNMENT :][:n_bytes].view(dtype)
        array = aligned.reshape(stored.shape, order="F" if _is_transposed(name, self._matched[name]) else "C")
        for rows, chunk in in_chunks(stored):
            if loading.misfits({name: ShapeDtype(chunk.shape, dtype)}, {name: chunk}):
                raise CheckpointError(f'"{name}" in {self._source} has values that {dtype} cannot hold.')
            array[rows] = chunk
        return array


def _read_into(
    model: Pretrained, floats: loading.Arrays, reader: _Reader, storage: Storage
) -> dict[str, Any]:
    """The model's weights. A layer that keeps int8 converts its floats before the next ones are read."""
    layers = {path: layer for layer, path in tree.walk(model) if hasattr(layer, "set_floats")}
    of_layer = collections.defaultdict(list)
    for path in filter(reader.names.__contains__, floats):
        of_layer[path.rpartition("/")[0]].append(path)
    read: dict[str, Any] = {}
    # The largest go first, while there is the most room for a second copy.
    for owner, paths in sorted(of_layer.items(), key=lambda it: -math.prod(floats[it[1][0]].shape)):
        if owner in layers:
            layers[owner].set_floats(*(reader.take(path, floats[path].dtype) for path in paths))
            jax.block_until_ready(layers[owner].weights)
            initialization.place_own_weights(layers[owner], owner)
        else:
            for path in paths:
                dtype = BFLOAT16 if storage.dtype == "bfloat16" else floats[path].dtype
                read[path] = initialization.place(path, reader.take(path, dtype))
    return {**calls.named(model, "weights"), **read}


def has_own_output(family: Family, arrays: LazyArrays) -> bool:
    """Whether the checkpoint's output layer differs from its embedding, whatever its config says."""
    stored = {current_name(family, name): array for name, array in arrays.items()}
    output, embedding = stored.get("lm_head.weight"), stored.get(family.tied.get("lm_head.weight", ""))
    return output is not None and embedding is not None and not _are_equal(output, embedding)


def _are_equal(first: np.ndarray | LazyArray, second: np.ndarray | LazyArray) -> bool:
    pairs = zip(in_chunks(first), in_chunks(second), strict=True)
    return first.shape == second.shape and all(np.array_equal(one, other) for (_, one), (_, other) in pairs)


def has_tied_output(model: Pretrained) -> bool:
    return any(isinstance(layer, Unembedding) for layer in tree.layers(model))


def _drop_copies(model: Pretrained, arrays: LazyArrays, table: NameTable, source: str) -> None:
    """A tied weight may be stored under either of its names, or under both."""
    names = {current_name(model.family, name): name for name in arrays}
    must_agree = has_tied_output(model) or not model.family.is_encoder
    for copy, original in model.family.tied.items():
        if copy not in names or copy in table:  # In the table, it is a weight of its own.
            continue
        array = arrays.pop(names[copy])
        if original not in names:
            arrays[original], names[original] = array, original
        elif must_agree and not _are_equal(array, arrays[names[original]]):
            raise CheckpointError(
                f'In {source}, "{names[copy]}" differs from "{names[original]}", but laminax implements only '
                "tie_word_embeddings, under which they are one weight."
            )


def _draw_absent_parts(
    model: Pretrained, found: Arrays, head_names: NameTable, seed: int
) -> dict[str, np.ndarray]:
    # A new head may still take some of its weights from the checkpoint's pretraining head.
    is_new = model.description.task == CUSTOM or not model.description.head_names.keys() <= head_names.keys()
    width = model.description.settings["d_model"]
    stack = ShapeDtype((1, width)), ShapeDtype((1, 1, width)), ShapeDtype((1, 1, 1, 1), bool)
    drawn = []
    for layer, path in list(tree.walk(model)):
        is_absent = path in ("pooler", "head") and not any(it.startswith(f"{path}/") for it in found)
        if layer.name == path and (is_absent or (path == "head" and is_new)):
            layer.init(stack[0] if layer.n_in == 1 else stack[: layer.n_in], random.get_prng(seed))
            drawn.append(f"{path}/")
    return jax.device_get(
        {path: it for path, it in model.named_weights().items() if path.startswith(tuple(drawn))}
    )


def _report(model: Pretrained, source: str, fresh: list[str], skipped: dict[str, str]) -> None:
    """Logs one line for an ordinary fine-tuning, and names the weights in any other case."""
    family = model.family
    by_reason = collections.defaultdict(list)
    for name, reason in skipped.items():
        is_pretraining = reason == OTHER_HEAD and current_name(family, name) in pretraining_names(family)
        by_reason[_PRETRAINING if is_pretraining else reason].append(name)
    for reason, names in by_reason.items():
        level = {UNKNOWN: logging.WARNING, OTHER_HEAD: logging.INFO}.get(reason, logging.DEBUG)
        logger.log(level, "Unused in %s (%s): %s.", source, reason, _first_few(names))

    expected = [] if model.description.uses_pooler else ["pooler/"]
    head = {path for path in model.named_weights() if path.startswith("head/")}
    if model.mode == "train" and head and head <= set(fresh):
        instead = " in place of its pretraining head" if _PRETRAINING in by_reason else ""
        logger.info("Starting from %s, with a new head%s.", source, instead)
        expected.append("head/")
    if unexpected := [path for path in fresh if not path.startswith(tuple(expected))]:
        level = logging.INFO if model.mode == "train" else logging.WARNING
        message = "Missing from %s, and so random until trained: %s."
        logger.log(level, message, source, _first_few(unexpected), extra={"missing": unexpected})


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
