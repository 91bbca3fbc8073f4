"""What the iterations since the last line of the log add up to."""

import math
from collections.abc import Mapping

import numpy as np


class Tally:
    """Weighted means by name. Values that are not finite, such as a loss with no updates, are left out."""

    def __init__(self, n_envs: int) -> None:
        self.totals: dict[str, tuple[float, float]] = {}
        self.open_returns = np.zeros(n_envs)  # Of the episodes under way.

    def add(self, figures: Mapping[str, float], weight: float = 1) -> None:
        for name, value in figures.items():
            if math.isfinite(value):
                total, total_weight = self.totals.get(name, (0.0, 0.0))
                self.totals[name] = total + weight * float(value), total_weight + weight

    def add_episodes(self, rewards: np.ndarray, ends: np.ndarray) -> None:
        """Counts the whole return of each episode that ends in these steps, `[copy, time]`."""
        is_closed = np.logical_or.accumulate(ends[:, ::-1], axis=1)[:, ::-1]  # An end comes now or later.
        has_ended, rewards = is_closed[:, 0], rewards.astype(np.float64)
        if n_episodes := int(ends.sum()):
            total = self.open_returns[has_ended].sum() + rewards[is_closed].sum()
            self.add({"return": total / n_episodes}, weight=n_episodes)
        self.open_returns = np.where(has_ended, 0, self.open_returns) + rewards.sum(axis=1, where=~is_closed)

    def means(self) -> dict[str, float]:
        first = sorted(self.totals, key=lambda name: name not in ("return", "loss"))
        return {name: self.totals[name][0] / self.totals[name][1] for name in first}
