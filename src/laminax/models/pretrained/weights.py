"""Puts a checkpoint's arrays into a model, and accounts for every one of them."""

import collections
import logging
from collections.abc import Iterable

import jax
import numpy as np

from laminax.checkpoints.arrays import Arrays
from laminax.errors import CheckpointError
from laminax.fastmath import random
from laminax.layers.base import loading, tree
from laminax.models.pretrained.description import CUSTOM, Pretrained
from laminax.models.pretrained.families import FAMILIES
from laminax.models.pretrained.family import Family, Places, to_ours
from laminax.shapes import ShapeDtype

UNKNOWN = "not part of this architecture"
OTHER_HEAD = "part of a head that this model does not use"
_PRETRAINING = "only for pretraining"
_USES_NO_POOLER = ("tagging", "embedding", "masked_lm")
logger = logging.getLogger("laminax")


def place_names(names: Iterable[str], family: Family, places: Places) -> tuple[Places, dict[str, str]]:
    """The place of each of a checkpoint's arrays that has one, and the reason for skipping each other."""
    placed: Places = {}
    skipped = {}
    for name in names:
        spelling = family.respell(name)
        if spelling not in places:
            is_head = any(spelling in head for head in family.heads.values())
            skipped[name] = family.reason_to_skip(name) or (OTHER_HEAD if is_head else UNKNOWN)
        elif twin := next((other for other in placed if placed[other] == places[spelling]), None):
            raise CheckpointError(f'The checkpoint holds one weight twice, as "{twin}" and as "{name}".')
        else:
            placed[name] = places[spelling]
    return placed, skipped


def fill(model: Pretrained, arrays: Arrays, head_places: Places, source: str, seed: int) -> None:
    """Loads the model. A head or a pooler that the checkpoint lacks is drawn; any other gap is an error."""
    description, family = model.description, FAMILIES[model.description.family]
    placed, skipped = place_names(arrays, family, family.body(description.settings["n_layers"]) | head_places)
    found: Arrays = {}
    for name, place in placed.items():
        if arrays[name].dtype.kind in "iub":
            raise CheckpointError(
                f'"{name}" in {source} is quantised ({arrays[name].dtype}), which laminax cannot read.'
            )
        found |= to_ours(name, arrays[name], place)
    drawn = _draw_absent_parts(model, found, seed)
    fresh = {path: it for path, it in drawn.items() if path not in found or found[path].shape != it.shape}

    def weights(kind: tree.Kind, wanted: loading.Arrays) -> loading.Arrays | None:
        if kind == "state":
            return None
        given = {path: array for path, array in (found | fresh).items() if path in wanted}
        if problems := loading.misfits(wanted, given):
            raise CheckpointError(f"The weights in {source} do not fit its config:{loading.listed(problems)}")
        for name, place in placed.items():
            if place.paths[0] not in wanted or place.paths[0] in fresh:
                skipped[name] = OTHER_HEAD
        return given

    loading.load_arrays(model, weights, description.input_signature, source)
    _report(model, source, list(fresh), skipped)


def _draw_absent_parts(model: Pretrained, found: Arrays, seed: int) -> dict[str, np.ndarray]:
    width = model.description.settings["d_model"]
    stack = ShapeDtype((1, width)), ShapeDtype((1, 1, width)), ShapeDtype((1, 1, 1, 1), bool)
    drawn = []
    for layer, path in list(tree.walk(model)):
        is_absent = path in ("pooler", "head") and not any(it.startswith(f"{path}/") for it in found)
        if layer.name == path and (is_absent or (path, model.description.task) == ("head", CUSTOM)):
            layer.init(stack[0] if layer.n_in == 1 else stack[: layer.n_in], random.get_prng(seed))
            drawn.append(f"{path}/")
    return jax.device_get(
        {path: it for path, it in model.named_weights().items() if path.startswith(tuple(drawn))}
    )


def _report(model: Pretrained, source: str, fresh: list[str], skipped: dict[str, str]) -> None:
    """What every fine-tuning does gets one line. Weights are named where something else happened."""
    family = FAMILIES[model.description.family]
    by_reason = collections.defaultdict(list)
    for name, reason in skipped.items():
        is_pretraining = reason == OTHER_HEAD and family.respell(name) in family.heads.get("pretraining", {})
        by_reason[_PRETRAINING if is_pretraining else reason].append(name)
    for reason, names in by_reason.items():
        level = {UNKNOWN: logging.WARNING, OTHER_HEAD: logging.INFO}.get(reason, logging.DEBUG)
        logger.log(level, "Unused in %s (%s): %s.", source, reason, _some(names))

    expected = ["pooler/"] if model.description.task in _USES_NO_POOLER else []
    head = {path for path in model.named_weights() if path.startswith("head/")}
    if model.mode == "train" and head and head <= set(fresh):
        instead = " in place of its pretraining head" if _PRETRAINING in by_reason else ""
        logger.info("Starting from %s, with a new head%s.", source, instead)
        expected.append("head/")
    if unexpected := [path for path in fresh if not path.startswith(tuple(expected))]:
        level = logging.INFO if model.mode == "train" else logging.WARNING
        logger.log(level, "Missing from %s, and so random until trained: %s.", source, _some(unexpected))


def _some(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
