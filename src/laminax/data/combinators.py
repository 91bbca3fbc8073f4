"""Stages that join other stages: one after another, or side by side."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from laminax.arguments import require_counts
from laminax.config import configurable
from laminax.data.streams import Example, Source, State, Stream
from laminax.errors import ConfigError


@configurable
def Serial(*fns: Any) -> Source:
    """Passes a stream through each function in turn. Lists are flattened.

    >>> def double(stream):
    ...     return (2 * x for x in stream)
    >>> list(Serial(lambda _: range(3), double, [double])())
    [0, 4, 8]
    """
    stages = list(_flatten(fns))
    for index, stage in enumerate(stages):
        if not callable(stage):
            raise ConfigError(
                f"data.Serial needs functions from a stream to a stream, but stage {index} is a "
                f"{type(stage).__name__}. Wrap data in Examples(data) or `lambda _: data`."
            )

    def pipeline(generator: Any = None) -> Iterator[Example]:
        for stage in stages:
            generator = stage(generator)
        return iter(generator)

    return pipeline


def _flatten(stages: Iterable[Any]) -> Iterator[Any]:
    for stage in stages:
        yield from _flatten(stage) if isinstance(stage, list | tuple) else [stage]


@configurable
def Parallel(
    fns: Sequence[Any] | None = None,
    counters: Sequence[int] | None = None,
    reweight_by_minimum: bool = False,
    gradually_reweight: bool = False,
    use_remainders: bool = False,
) -> Source:
    """Takes turns among sources: `counters[i]` examples of `fns[i]` in each round, until all have ended.

    `reweight_by_minimum` divides the counters by the smallest. `gradually_reweight` sorts the sources by
    counter and rounds each ratio between neighbours down; `use_remainders` then makes up the rest.

    >>> "".join(Parallel([lambda _: "aaa", lambda _: "bbbb"], counters=[1, 2])())
    'abbabba'
    """
    if not fns:
        raise ConfigError("data.Parallel needs at least one source in fns.")
    counts = [1] * len(fns) if counters is None else list(counters)
    for count in counts:
        require_counts("data.Parallel", **{"each counter": count}, least=0)
    if len(counts) != len(fns) or not any(counts):
        raise ConfigError(f"data.Parallel needs {len(fns)} counters, not all zero, got {counts}.")
    unit = min(filter(None, counts)) if reweight_by_minimum else 1
    used = [(int(count // unit), Serial(fn)) for count, fn in zip(counts, fns, strict=True) if count]
    if gradually_reweight:
        used.sort(key=lambda pair: pair[0])
    counts = [count for count, _ in used]
    turns, remainders = counts, [0] * len(counts)
    if gradually_reweight:
        turns = [1]
        for index in range(1, len(counts)):
            turns.append(turns[-1] * (counts[index] // counts[index - 1]))
        if use_remainders:
            remainders = [count - turn for count, turn in zip(counts, turns, strict=True)]
    return lambda stream=None: Interleaved([fn() for _, fn in used], turns, remainders, gradually_reweight)


class Interleaved(Stream):
    """In each round, `turns[i]` examples of each stream, then `runs[i]` of each in a row.

    Turns go by rotation, or `evenly`: to the stream with the greatest share of its turns left.
    """

    def __init__(
        self, streams: list[Iterator[Example]], turns: list[int], runs: list[int], evenly: bool
    ) -> None:
        super().__init__(*streams)
        self._round, self._evenly = (turns, runs), evenly
        self._turns, self._runs = list(turns), list(runs)
        self._ended = [False] * len(streams)
        self._next = 0

    def __next__(self) -> Example:
        while not all(self._ended):
            index = self._choose()
            try:
                return next(self._upstreams[index])
            except StopIteration:
                self._ended[index] = True
        raise StopIteration

    def _choose(self) -> int:
        live = [index for index, ended in enumerate(self._ended) if not ended]
        if waiting := [index for index in live if self._turns[index]]:
            if self._evenly:
                index = max(waiting, key=lambda each: self._turns[each] / self._round[0][each])
            else:
                index = next((each for each in waiting if each >= self._next), waiting[0])
            self._turns[index] -= 1
            self._next = index + 1
            return index
        for index in live:
            if self._runs[index]:
                self._runs[index] -= 1
                return index
        self._turns, self._runs = map(list, self._round)
        return self._choose()

    def _save(self) -> State:
        return {"left": [list(self._turns), list(self._runs), list(self._ended)], "next": self._next}

    def _restore(self, state: State) -> None:
        self._turns, self._runs, self._ended = map(list, state["left"])
        self._next = state["next"]
