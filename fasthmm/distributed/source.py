"""Observations that stay on the workers, as a source for the one EM loop."""

import copy
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from dask.sizeof import sizeof

from fasthmm.data import Dataset
from fasthmm.data.dataset import Origin, bounds_of
from fasthmm.distributed.partitions import Partitions, Work
from fasthmm.emissions.normal.floors import SAMPLE_ROWS
from fasthmm.engine import add_statistics
from fasthmm.kernels.jit import Array
from fasthmm.model import Model, Sums
from fasthmm.observations import Observations


class _Outline(NamedTuple):
    """What the client knows of the data."""

    bounds: Array

    @property
    def n_sequences(self) -> int:
        return len(self.bounds) - 1


class _Somewhere(Origin):
    def place(self, bounds: Array, row: int, column: int) -> str:
        return f"column {self.columns[column] if self.columns else column!r} of the bag"


class BagSource:
    """Rows are numbered through the whole bag. Only parameters, sums and samples travel."""

    all_labelled = False

    def __init__(self, shards: Partitions, n_jobs: int | None) -> None:
        self._shards = shards
        self.n_jobs = n_jobs  # For samples, on which the client works.
        outlines = shards.map("outline", _outline).gather()
        self._indices = [index for index, outline in enumerate(outlines) if outline]
        lengths, extremes, n_lags = zip(*filter(None, outlines), strict=True)
        self._extremes, self.n_lags = _extremes(np.concatenate(extremes)), n_lags[0]
        self._first_rows = bounds_of([part.sum() for part in lengths])
        self.data = _Outline(bounds_of(np.concatenate(lengths)))
        self.n_rows = self._first_rows.item(-1)

    def expect(self, model: Model) -> Sums:
        return self._shards.map("expect", partial(_expect, model)).reduce(_add_sums)

    def sample(self, n_rows: int, rng: np.random.Generator) -> Observations:
        """The rows that `Observations.sample` takes from the same sequences."""
        if self.n_rows <= n_rows:
            return self.take_ranges(self.data.bounds[:-1], self.data.bounds[1:])
        return Observations.sample(self, n_rows, rng)  # type: ignore[arg-type]

    def take_ranges(self, starts: Array, stops: Array) -> Observations:
        return Observations(self._fetch(starts, stops), n_lags=self.n_lags, n_jobs=self.n_jobs)

    def stand_in(self) -> Observations:
        """A few rows, to which a family adapts as it would to the whole.

        Families read evenly spaced rows and the range of each column. Here the same rows are
        every second one, which is the spacing that families then choose; the range lies between.
        """
        rows = np.arange(0, self.n_rows, -(-self.n_rows // SAMPLE_ROWS))
        data = self._fetch(rows, rows + 1)
        values = data.values
        if len(rows) < self.n_rows:
            values = values.repeat(2, axis=0)
            values[1:6:2] = self._extremes
        bounds = np.array([0, len(values)])
        return Observations(Dataset(values, bounds, data.schema, _Somewhere(*data.origin)))

    def _fetch(self, starts: Array, stops: Array) -> Dataset:
        """The rows `starts[i]:stops[i]`, in ascending order, each range as one sequence."""
        cuts, works = starts.searchsorted(self._first_rows), dict[int, Work]()
        for index, first, begin, end in zip(
            self._indices, self._first_rows, cuts, cuts[1:], strict=False
        ):
            if begin < end:
                works[index] = partial(_take, starts[begin:end] - first, stops[begin:end] - first)
        parts = self._shards.map_each("take", works).gather()
        values = np.concatenate([part.values for part in parts]).astype(self._extremes.dtype)
        return Dataset(values, bounds_of(stops - starts), parts[0].schema, parts[0].origin)


@sizeof.register(Observations)
def _count_bytes(shard: Observations) -> int:
    return shard.data.values.nbytes + shard.data.bounds.nbytes


def _outline(shard: Observations) -> tuple[Array, Array, int]:
    return shard.data.lengths, _extremes(shard.data.values), shard.n_lags


def _extremes(values: Array) -> Array:
    """The least and greatest value of each column, and a row with NaN where any is missing."""
    return np.stack([each.reduce(values, axis=0) for each in (np.fmin, np.fmax, np.minimum)])


def _take(starts: Array, stops: Array, shard: Observations) -> Dataset:
    return shard.data.take_ranges(starts, stops)


def _expect(model: Model, shard: Observations) -> Sums:
    return shard.expect(model)


def _add_sums(parts: list[Any]) -> Sums:
    # Sums are added in place, and Dask may hand the same part to a task that runs again.
    totals, starts, transitions, emission = zip(copy.deepcopy(parts[0]), *parts[1:], strict=True)
    return Sums(
        sum(totals),
        reduce(np.add, starts),
        reduce(add_statistics, transitions),
        reduce(add_statistics, emission),
    )
