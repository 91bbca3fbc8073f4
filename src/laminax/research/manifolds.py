"""The spaces that a factor graph's variables lie in. Each method takes any batch axes in front."""

import abc
import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp


class Manifold(abc.ABC):
    """A Lie group. A point is stored as `size` numbers, and can move in `n_dimensions` directions."""

    size: int
    n_dimensions: int

    @abc.abstractmethod
    def compose(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """The product `a * b`. For poses, it maps `b` from the frame of `a` to the outer frame."""

    @abc.abstractmethod
    def inverse(self, a: jax.Array) -> jax.Array:
        """The point whose product with `a` is the identity."""

    @abc.abstractmethod
    def exp(self, tangent: jax.Array) -> jax.Array:
        """The exponential map, from a tangent vector at the identity to a point."""

    @abc.abstractmethod
    def log(self, a: jax.Array) -> jax.Array:
        """The inverse of `exp`."""

    def contains(self, a: jax.Array) -> jax.Array:
        """Whether each row of `size` numbers is a point."""
        return jnp.ones(a.shape[:-1], bool)

    def between(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """`b` in the frame of `a`."""
        return self.compose(self.inverse(a), b)

    def retract(self, a: jax.Array, tangent: jax.Array) -> jax.Array:
        """`a`, moved by a tangent vector in its own frame."""
        return self.compose(a, self.exp(tangent))

    def local(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """The tangent vector that `retract` needs to move `a` to `b`."""
        return self.log(self.between(a, b))


@dataclasses.dataclass(frozen=True)
class Vectors(Manifold):
    """Plain vectors of `size` numbers.

    >>> Vectors(1).local(jnp.array([1.0]), jnp.array([3.0])).tolist()
    [2.0]
    """

    size: int

    @property
    def n_dimensions(self) -> int:  # type: ignore[override]
        return self.size

    def compose(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return a + b

    def inverse(self, a: jax.Array) -> jax.Array:
        return -a

    def exp(self, tangent: jax.Array) -> jax.Array:
        return tangent

    def log(self, a: jax.Array) -> jax.Array:
        return a


@dataclasses.dataclass(frozen=True)
class SE2(Manifold):
    """Poses in a plane: `[x, y, angle]`. A tangent vector has the same order.

    >>> SE2().compose(jnp.array([1.0, 0.0, jnp.pi / 2]), jnp.array([2.0, 0.0, 0.0]))[:2].round(5).tolist()
    [1.0, 2.0]
    """

    size, n_dimensions = 3, 3

    def compose(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return _concatenate(
            a[..., :2] + _rotate_2d(b[..., :2], a[..., 2:]), _wrap_angle(a[..., 2:] + b[..., 2:])
        )

    def inverse(self, a: jax.Array) -> jax.Array:
        return -_concatenate(_rotate_2d(a[..., :2], -a[..., 2:]), a[..., 2:])

    def exp(self, tangent: jax.Array) -> jax.Array:
        half = tangent[..., 2:] / 2  # The chord of an arc points halfway round it.
        return _concatenate(_sinc(half**2) * _rotate_2d(tangent[..., :2], half), 2 * half)

    def log(self, a: jax.Array) -> jax.Array:
        half = _wrap_angle(a[..., 2:]) / 2
        return _concatenate(_rotate_2d(a[..., :2], -half) / _sinc(half**2), 2 * half)


@dataclasses.dataclass(frozen=True)
class SE3(Manifold):
    """Poses in space: `[x, y, z]`, then a unit quaternion `[qx, qy, qz, qw]`.

    A tangent vector is a velocity, then a rotation vector.
    """

    size, n_dimensions = 7, 6

    def contains(self, a: jax.Array) -> jax.Array:
        return jnp.abs(_squared_norm(a[..., 3:])[..., 0] - 1) < 1e-3

    def compose(self, a: jax.Array, b: jax.Array) -> jax.Array:
        (u, s), (v, t) = (a[..., 3:6], a[..., 6:]), (b[..., 3:6], b[..., 6:])
        quaternion = _concatenate(
            s * v + t * u + jnp.cross(u, v), s * t - (u * v).sum(axis=-1, keepdims=True)
        )
        # Normalizing keeps rounding errors from accumulating.
        unit = quaternion * jax.lax.rsqrt(_squared_norm(quaternion))
        return _concatenate(a[..., :3] + _rotate_3d(b[..., :3], a[..., 3:]), unit)

    def inverse(self, a: jax.Array) -> jax.Array:
        conjugate = _concatenate(-a[..., 3:6], a[..., 6:])
        return _concatenate(-_rotate_3d(a[..., :3], conjugate), conjugate)

    def exp(self, tangent: jax.Array) -> jax.Array:
        velocity, turn = tangent[..., :3], tangent[..., 3:]
        square, once = _squared_norm(turn), jnp.cross(turn, velocity)
        second = _even(square, lambda it: (it - jnp.sin(it)) / it**3, [1 / 6, -1 / 120, 1 / 5040])
        place = velocity + _sinc(square / 4) ** 2 / 2 * once + second * jnp.cross(turn, once)
        return _concatenate(
            place, _sinc(square / 4) / 2 * turn, _even(square / 4, jnp.cos, [1, -1 / 2, 1 / 24])
        )

    def log(self, a: jax.Array) -> jax.Array:
        axis, scalar = jnp.where(a[..., 6:] < 0, -a[..., 3:6], a[..., 3:6]), jnp.abs(a[..., 6:])
        turn = (
            2 * axis * _even(_squared_norm(axis), lambda it: jnp.arctan2(it, scalar) / it, [1, 1 / 6, 3 / 40])
        )
        second = _even(
            _squared_norm(turn),
            lambda it: (1 - it / 2 / jnp.tan(it / 2)) / it**2,
            [1 / 12, 1 / 720, 1 / 30240],
        )
        once = jnp.cross(turn, a[..., :3])
        return _concatenate(a[..., :3] - once / 2 + second * jnp.cross(turn, once), turn)


def _concatenate(*parts: jax.Array) -> jax.Array:
    return jnp.concatenate(parts, axis=-1)


def _squared_norm(x: jax.Array) -> jax.Array:
    return (x * x).sum(axis=-1, keepdims=True)


def _wrap_angle(angle: jax.Array) -> jax.Array:
    return angle - 2 * jnp.pi * jnp.round(angle / (2 * jnp.pi))


def _rotate_2d(point: jax.Array, angle: jax.Array) -> jax.Array:
    return jnp.cos(angle) * point + jnp.sin(angle) * _concatenate(-point[..., 1:], point[..., :1])


def _rotate_3d(point: jax.Array, quaternion: jax.Array) -> jax.Array:
    twice = 2 * jnp.cross(quaternion[..., :3], point)
    return point + quaternion[..., 3:] * twice + jnp.cross(quaternion[..., :3], twice)


def _even(square: jax.Array, function: Callable[[jax.Array], jax.Array], series: list[float]) -> jax.Array:
    """An even function of `sqrt(square)`. Near zero, where `sqrt` has no derivative, it uses the series."""
    is_small = square < 1e-3
    near_zero = series[0] + square * (series[1] + square * series[2])
    return jnp.where(is_small, near_zero, function(jnp.sqrt(jnp.where(is_small, 1, square))))


def _sinc(square: jax.Array) -> jax.Array:
    return _even(square, lambda it: jnp.sin(it) / it, [1, -1 / 6, 1 / 120])
