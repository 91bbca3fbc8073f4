"""The values that a run has logged."""

from typing import Any

__all__ = ["History"]


class History:
    """Lists of `(step, value)`, by mode ("train" or "eval") and metric.

    >>> history = History()
    >>> history.append("eval", "metrics/loss", 100, 1.9)
    >>> history.get("eval", "metrics/loss")
    [(100, 1.9)]
    """

    def __init__(self) -> None:
        self._values: dict[str, dict[str, list[tuple[int, float]]]] = {}

    def append(self, mode: str, metric: str, step: int, value: float) -> None:
        self._values.setdefault(mode, {}).setdefault(metric, []).append((step, value))

    def get(self, mode: str, metric: str) -> list[tuple[int, float]]:
        """Empty if nothing was logged under these names."""
        return list(self._values.get(mode, {}).get(metric, []))

    @property
    def modes(self) -> list[str]:
        return sorted(self._values)

    def metrics_for_mode(self, mode: str) -> list[str]:
        return sorted(self._values.get(mode, {}))

    def to_dict(self) -> dict[str, Any]:
        return {
            "_values": {mode: {it: self.get(mode, it) for it in held} for mode, held in self._values.items()}
        }

    @classmethod
    def from_dict(cls, json_object: dict[str, Any]) -> "History":
        history = cls()
        for mode, metrics in json_object["_values"].items():
            history._values[mode] = {name: [tuple(it) for it in points] for name, points in metrics.items()}
        return history

    def __repr__(self) -> str:
        return f"History({self._values})"
