"""Pose graphs, and a reader for g2o files."""

import dataclasses
import os
from typing import Any

import jax
import numpy as np

from laminax.arguments import PathLike
from laminax.data.text_files import open_text
from laminax.errors import DataError
from laminax.layers.base import frames
from laminax.research.factor_graphs import Factors, Solution, solve
from laminax.research.manifolds import SE2, SE3, Manifold

_KINDS = {"SE2": SE2(), "SE3:QUAT": SE3()}
_GRID = 128  # Origins are multiples of it, so most files get zero, and float32 holds the others exactly.
_TAGS = [f"{role}_{kind}" for kind in _KINDS for role in ("VERTEX", "EDGE")]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PoseGraph:
    """Poses, and the measured motions between pairs of them.

    It is a pytree, so `jax.jit(PoseGraph.solve)(graph)` compiles once for all graphs of one size.

    Attributes:
        ids, poses: Each pose's name in the file, and its first estimate, less `origin`.
        edges: `[n_edges, 2]`, the indices of two poses.
        motions: For each edge, its second pose as measured from its first.
        whitening: For each edge, a matrix whose transpose times itself is the inverse of the covariance.
        fixed: The indices of the poses that stay where they are.
        origin: What to add to each row of `poses`. float32 could not resolve a map's coordinates without it.
    """

    manifold: Manifold = dataclasses.field(metadata={"static": True})
    ids: Any
    poses: Any
    edges: Any
    motions: Any
    whitening: Any
    fixed: Any
    origin: Any = 0.0

    def factors(self) -> Factors:
        """One factor for each edge, on the variables "poses"."""

        def residual(start: jax.Array, end: jax.Array, motion: jax.Array, whitening: jax.Array) -> jax.Array:
            error = self.manifold.local(motion, self.manifold.between(start, end))
            return (whitening * error[:, None]).sum(axis=-1)

        return Factors(residual, [("poses", it) for it in self.edges.T], [self.motions, self.whitening])

    def solve(self, **options: Any) -> Solution:
        """The likeliest poses, with `origin` added, as `values["poses"]`. The options are `solve`'s."""
        variables = {"poses": self.poses}, {"poses": self.manifold}
        found = solve([self.factors()], *variables, fixed={"poses": self.fixed}, **options)
        poses: Any = found.values["poses"]
        poses = poses if frames.has_tracers((poses, self.origin)) else np.asarray(poses, np.float64)
        return found._replace(values={"poses": poses + self.origin})


def read_g2o(path: PathLike) -> PoseGraph:
    """Reads a file of `VERTEX_SE2` and `EDGE_SE2` lines, or of `VERTEX_SE3:QUAT` and `EDGE_SE3:QUAT` lines.

    The poses that `FIX` lines name are fixed, or else the first. A line that starts with `#` is a comment.
    """
    name, reader = os.fspath(path), _Reader()
    with open_text(name) as file:
        for number, line in enumerate(file, 1):
            if words := line.partition("#")[0].split():
                try:
                    reader.read(words[0], words[1:], number)
                except ValueError as error:
                    raise DataError(f"{name}, line {number}: {error}") from None
    if reader.manifold is None or not reader.edges:
        raise DataError(f"{name} has no edges, so it is not a pose graph in g2o's format.")
    indices = {id_: index for index, id_ in enumerate(reader.poses)}
    for id_, number in reader.first_uses.items():
        if id_ not in indices:
            raise DataError(f"{name}, line {number}: no VERTEX line defines pose {id_}.")
    ends, motions, whitening = zip(*reader.edges, strict=True)
    poses = np.array(list(reader.poses.values()))
    origin = _GRID * np.round(poses[0] / _GRID)
    origin[2 if isinstance(reader.manifold, SE2) else 3 :] = 0
    return PoseGraph(
        reader.manifold,
        ids=np.array(list(indices)),
        poses=poses - origin,
        edges=np.array([[indices[it] for it in pair] for pair in ends], np.int32),
        motions=np.array(motions),
        whitening=np.array(whitening),
        fixed=np.array([indices[it] for it in reader.fixed] or [0], np.int32),
        origin=origin,
    )


class _Reader:
    """Collects a file's lines. It raises a `ValueError` for an invalid one."""

    def __init__(self) -> None:
        self.manifold: Manifold | None = None
        self.poses: dict[int, np.ndarray] = {}
        self.edges: list[tuple[list[int], np.ndarray, np.ndarray]] = []
        self.fixed: list[int] = []
        self.first_uses: dict[int, int] = {}  # The number of the first line that names each id.

    def read(self, tag: str, words: list[str], number: int) -> None:
        if tag == "FIX":
            self.fixed += self._ids(words, number)
            return
        if tag not in _TAGS:
            raise ValueError(f"unknown tag {tag!r:.40}. The known tags are {', '.join(_TAGS)} and FIX.")
        role, _, kind = tag.partition("_")
        if self.manifold not in (None, manifold := _KINDS[kind]):
            raise ValueError("the file mixes poses in a plane with poses in space.")
        self.manifold = manifold
        n_ids, upper = 1 if role == "VERTEX" else 2, np.triu_indices(manifold.n_dimensions)
        if len(words) != (wanted := n_ids + manifold.size + (role == "EDGE") * len(upper[0])):
            raise ValueError(f"{tag} takes {wanted} numbers, got {len(words)}.")
        ids, numbers = self._ids(words[:n_ids], number), np.array([float(it) for it in words[n_ids:]])
        if not np.isfinite(numbers).all():
            raise ValueError("a number is not finite.")
        pose = numbers[: manifold.size]
        if isinstance(manifold, SE3):
            if abs((length := np.linalg.norm(pose[3:])) - 1) > 0.01:
                raise ValueError(f"the quaternion has length {length:.3g}, and not 1.")
            pose[3:] /= length
        if role == "EDGE":
            information = np.zeros(2 * (manifold.n_dimensions,))
            information[upper] = numbers[manifold.size :]
            eigenvalues, eigenvectors = np.linalg.eigh(information, UPLO="U")
            if eigenvalues[0] < -1e-6 * eigenvalues[-1]:
                raise ValueError("the information matrix is not positive semi-definite.")
            self.edges.append((ids, pose, (eigenvectors * np.sqrt(eigenvalues.clip(0))).T))
        elif self.poses.setdefault(ids[0], pose) is not pose:
            raise ValueError(f"pose {ids[0]} is defined a second time.")

    def _ids(self, words: list[str], number: int) -> list[int]:
        if wrong := [it for it in words if not (it.isdecimal() and int(it) < 2**63)]:
            raise ValueError(f"{wrong[0]!r:.40} is not the id of a pose, which is a whole number.")
        for id_ in (ids := list(map(int, words))):
            self.first_uses.setdefault(id_, number)
        return ids
