"""Task graphs over a bag's partitions. This is all that knows Dask's interfaces."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any
from uuid import uuid4

from dask.bag import Bag
from dask.base import get_scheduler
from dask.highlevelgraph import HighLevelGraph

from fasthmm._distributed.outcomes import Outcome, joined

_FAN_IN = 16  # Bounds how many partial sums one task holds. The order of addition is fixed.
Work = Callable[[Any], Any]


@dataclass
class Partitions:
    """A lazy bag with one `Outcome` in each partition."""

    bag: Bag

    @staticmethod
    def of(bag: Bag) -> "Partitions":
        """Each partition's items, as a list."""
        return Partitions(_layer(bag, "items", [(_listed, key) for key in bag.__dask_keys__()]))

    def map(self, name: str, work: Work) -> "Partitions":
        return self.map_each(name, dict.fromkeys(range(self.bag.npartitions), work))

    def map_each(self, name: str, works: dict[int, Work]) -> "Partitions":
        """The chosen partitions alone, each after its own work."""
        keys = self.bag.__dask_keys__()
        tasks = [(partial(_then, work), keys[index]) for index, work in works.items()]
        return Partitions(_layer(self.bag, name, tasks))

    def persist(self) -> "Partitions":
        """Keep the values where they are computed. Dask recomputes those of a lost worker."""
        return Partitions(self.bag.persist(scheduler=_scheduler()))

    def reduce(self, add_values: Callable[[list[Any]], Any]) -> Any:
        """Compute `add_values` over a tree of neighbours, or raise the first fault."""
        bag, join = self.bag, partial(_join, add_values)
        while bag.npartitions > _FAN_IN:
            keys = bag.__dask_keys__()
            groups = (keys[first : first + _FAN_IN] for first in range(0, len(keys), _FAN_IN))
            bag = _layer(bag, "add", [(join, *group) for group in groups])
        return _result(add_values, bag.compute(scheduler=_scheduler()))

    def gather(self) -> list[Any]:
        """Each partition's value, or None where it is empty. The first fault is raised."""
        outcomes = self.bag.compute(scheduler=_scheduler())
        _result(len, outcomes)
        return [outcome.value for outcome in outcomes]

    def flatten(self) -> Bag:
        """A lazy bag of the items in each value. No partition depends on another."""
        keys = enumerate(self.bag.__dask_keys__())
        return _layer(self.bag, "paths", [(partial(_unwrapped, at), key) for at, key in keys])


def _scheduler() -> Any:
    """The active one, or threads: a bag's own default would start processes for every pass."""
    return get_scheduler() or "threads"


def _result(add_values: Callable[[list[Any]], Any], outcomes: list[Outcome]) -> Any:
    outcome = joined(add_values, *outcomes)
    if not len(outcome):
        raise ValueError("X is empty: the bag has no sequences")
    return outcome.result()


def _layer(bag: Bag, label: str, tasks: list[Any]) -> Bag:
    # A random name, since hashing a model and its data would cost more than it could save.
    name = f"fasthmm-{label}-{uuid4().hex}"
    layer = {(name, index): task for index, task in enumerate(tasks)}
    return Bag(HighLevelGraph.from_collections(name, layer, [bag]), name, len(tasks))


def _listed(partition: Iterable[Any]) -> list[Outcome]:
    items = list(partition)
    return [Outcome(len(items), items)]


def _then(work: Work, partition: list[Outcome]) -> list[Outcome]:
    return [partition[0].then(work)]


def _join(add_values: Callable[[list[Any]], Any], *partitions: list[Outcome]) -> list[Outcome]:
    return [joined(add_values, *chain(*partitions))]


def _unwrapped(index: int, partition: list[Outcome]) -> list[Any]:
    return partition[0].result(f" of partition {index}") or []
