"""A store of the latest transitions, on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from laminax.trees import Tree


class Replay(NamedTuple):
    """A ring of rows, each a tree of arrays. New rows take the places of the oldest.

    >>> replay = Replay.empty(3, like=jnp.zeros(1, int)).added(jnp.array([1, 2])).added(jnp.array([3, 4]))
    >>> replay.rows.tolist(), int(replay.size)
    ([4, 2, 3], 3)
    """

    rows: Tree
    size: jax.Array
    cursor: jax.Array  # Where the next row goes.

    @classmethod
    def empty(cls, capacity: int, like: Tree) -> "Replay":
        """Room for `capacity` rows like those of the batch `like`."""
        rows = jax.tree.map(lambda batch: jnp.zeros((capacity, *batch.shape[1:]), batch.dtype), like)
        return cls(rows, jnp.zeros((), np.int32), jnp.zeros((), np.int32))

    def added(self, batch: Tree) -> "Replay":
        """With these rows too, which must be no more than the capacity."""
        capacity, n_new = len(jax.tree.leaves(self.rows)[0]), len(jax.tree.leaves(batch)[0])
        places = (self.cursor + np.arange(n_new, dtype=np.int32)) % capacity
        rows = jax.tree.map(lambda old, new: old.at[places].set(new), self.rows, batch)
        return Replay(rows, jnp.minimum(self.size + n_new, capacity), (self.cursor + n_new) % capacity)

    def draw(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Places of stored rows, each as likely as any other."""
        return jax.random.randint(key, shape, 0, self.size)
