"""Between a family's lanes and the `(T, K)` tables that hooks speak in."""

from fasthmm import engine
from fasthmm.data import Dataset
from fasthmm.emissions.base import Emission
from fasthmm.engine import Frames, Statistics, Window
from fasthmm.kernels.jit import Array


class Replaced(engine.Table):
    """The statistics of `frames`, under log-densities from a table."""

    def __init__(self, frames: Frames, log_densities: Array) -> None:
        super().__init__(log_densities)
        self.frames, self.n_statistics = frames, frames.n_statistics
        self.width, self.cost = frames.width + log_densities.shape[1], self.cost + frames.cost

    def new_statistics(self) -> Statistics:
        return self.frames.new_statistics()

    def accumulate(self, window: Window, observed: None, weights: Array, sums: Statistics) -> None:
        own = self.frames.read(window)
        # A family may keep what it finds on the way to its densities.
        self.frames.log_density(window, own, window.buffer(weights.shape[1]))
        self.frames.accumulate(window, own, weights, sums)


def log_densities(family: Emission, data: Dataset, n_states: int) -> Array:
    return engine.log_densities(family.frames(data), n_states, data.bounds, 0, data.n_rows)


def weighted_sums(family: Emission, data: Dataset, posteriors: Array) -> Statistics:
    table = posteriors.view()
    table.flags.writeable = False
    frames, n_states = family.frames(data), table.shape[1]
    return engine.weighted_statistics(frames, n_states, data.bounds, lambda w: w.gather(table))
