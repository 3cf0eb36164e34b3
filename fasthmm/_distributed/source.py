"""Observations that stay on the workers, as a source for the one EM loop."""

import copy
from functools import partial, reduce
from typing import Any, cast

import numpy as np
from dask.sizeof import sizeof

from fasthmm._data import Dataset
from fasthmm._data.dataset import bounds_of
from fasthmm._distributed.partitions import Partitions, Work
from fasthmm._distributed.representative import (
    Records,
    Scattered,
    best_records,
    find_records,
    representative_rows,
)
from fasthmm._engine import add_statistics
from fasthmm._model.model import Model, Sums
from fasthmm._model.observations import Observations
from fasthmm._typing import Array


class RemoteRows:
    """As much of a `Dataset` as sampling needs. Rows are numbered through the whole bag."""

    def __init__(self, shards: Partitions) -> None:
        self._shards = shards
        outlines = shards.map("outline", _outline).gather()
        self._indices = [index for index, outline in enumerate(outlines) if outline]
        lengths, records, dtypes, widths = zip(*filter(None, outlines), strict=True)
        self._dtype, self.n_columns = np.result_type(*set(dtypes)), widths[0]
        self._first_rows = bounds_of([part.sum() for part in lengths])
        self._records = best_records(records, self._first_rows[:-1])
        self.lengths = np.concatenate(lengths)
        self.bounds, self.n_sequences = bounds_of(self.lengths), len(self.lengths)
        self.n_rows = self.bounds.item(-1)

    def take_ranges(self, starts: Array, stops: Array) -> Dataset:
        """The rows `starts[i]:stops[i]`, in ascending order, each range as one sequence."""
        cuts, works = starts.searchsorted(self._first_rows), dict[int, Work]()
        for rank, index in enumerate(self._indices):
            own, first = slice(*cuts[rank : rank + 2]), self._first_rows[rank]
            if own.start < own.stop:
                works[index] = partial(_take, starts[own] - first, stops[own] - first)
        parts = self._shards.map_each("take", works).gather()
        values = np.concatenate([part.values for part in parts], dtype=self._dtype)
        return Dataset(values, bounds_of(stops - starts), parts[0].schema, parts[0].origin)

    def map(self, work: Work) -> list[tuple[int, Any]]:
        results = self._shards.map("map", work).gather()
        return [(int(self._first_rows[rank]), results[i]) for rank, i in enumerate(self._indices)]

    def representative(self, model: Model) -> Dataset:
        """A bounded number of rows, from which the family prepares as it would from the whole."""
        data = self._take_rows(representative_rows(self.n_rows, self._records))
        if not model.emission.n_values_averaged:
            return data
        # Its default priors are the moments of many more rows, which the records would distort.
        model.emission.prepare(model.n_states, data)  # Refuses records that are too large.
        stride = -(-self.n_rows * data.n_columns // model.emission.n_values_averaged)
        return self._take_rows(np.arange(0, self.n_rows, stride))

    def _take_rows(self, rows: Array) -> Dataset:
        distinct, positions = np.unique(rows, return_inverse=True)
        data = self.take_ranges(distinct, distinct + 1)
        origin = Scattered(data.origin, rows, self.bounds)
        return Dataset(data.values[positions], np.array([0, len(rows)]), data.schema, origin)


class BagSource(Observations):
    """Only parameters, sums and samples travel. A sample has the rows that a local one has."""

    def __init__(self, shards: Partitions, n_lags: int, n_jobs: int | None) -> None:
        self._shards, self.rows = shards, RemoteRows(shards)
        super().__init__(cast(Dataset, self.rows), n_lags=n_lags, n_jobs=n_jobs)

    @property
    def _is_here(self) -> bool:
        return isinstance(self.data, Dataset)

    def expect(self, model: Model) -> Sums:
        if self._is_here:
            return super().expect(model)
        return self._shards.map("expect", partial(_expect, model)).reduce(_add_sums)

    def map(self, work: Work) -> list[tuple[int, Any]]:
        return super().map(work) if self._is_here else self.rows.map(work)

    def sample(
        self, n_rows: int, rng: np.random.Generator, including: tuple[Array, Array] | None = None
    ) -> Observations:
        if self.n_rows <= n_rows and not self._is_here:  # The sample is all that there is.
            self.data = self.rows.take_ranges(self.rows.bounds[:-1], self.rows.bounds[1:])
        return super().sample(n_rows, rng, including)


@sizeof.register(Observations)
def _count_bytes(shard: Observations) -> int:
    return shard.data.values.nbytes + shard.data.bounds.nbytes


def _outline(shard: Observations) -> tuple[Array, Records, np.dtype, int]:
    data = shard.data
    return data.lengths, find_records(data), data.values.dtype, data.n_columns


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
