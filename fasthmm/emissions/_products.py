"""The product of the densities of independent parts."""

from typing import Any

from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._typing import Array
from fasthmm.emissions._normal.rows import keep_rows, past_lags


class ProductLikelihoods(Likelihoods):
    """The statistics of each part are named with its index and a dot in front."""

    def __init__(self, parts: list[Likelihoods], n_states: int, bounds: Array, n_lags: int) -> None:
        self.parts, self.bounds, self.n_lags = parts, bounds, n_lags
        self.width = n_states + 1 + sum(part.width for part in parts)
        self.cost = sum(part.cost + 0.2 * n_states for part in parts)
        self.n_statistics = sum(part.n_statistics for part in parts)

    def read(self, window: Window) -> list[Any]:
        return [part.read(window) for part in self.parts]

    def log_density(self, window: Window, observed: list[Any], out: Array) -> None:
        first, *others = self.parts
        first.log_density(window, observed[0], out)
        term = window.take(*out.shape)
        for part, seen in zip(others, observed[1:], strict=True):
            part.log_density(window, seen, term)
            out += term
        if self.n_lags:  # No part may rule out a state in a row that is conditioned on.
            keep_rows(past_lags(window, self.bounds, self.n_lags), out, out)

    def new_statistics(self) -> Statistics:
        return {
            f"{index}.{name}": value
            for index, part in enumerate(self.parts)
            for name, value in part.new_statistics().items()
        }

    def accumulate(
        self, window: Window, observed: list[Any], weights: Array, sums: Statistics
    ) -> None:
        by_part = sums_by_part(sums, len(self.parts))
        for index, (part, seen, own) in enumerate(zip(self.parts, observed, by_part, strict=True)):
            part.accumulate(window, seen, weights, own)
            sums.update((f"{index}.{name}", value) for name, value in own.items())


def sums_by_part(sums: Statistics, n_parts: int) -> list[Statistics]:
    by_index: dict[str, Statistics] = {}
    for name, value in sums.items():
        index, _, own_name = name.partition(".")
        by_index.setdefault(index, {})[own_name] = value
    return [by_index.get(str(index), {}) for index in range(n_parts)]
