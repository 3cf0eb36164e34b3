"""What the engine works on: a start, a `Chain` of transitions, and the data's log-densities."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from fasthmm._engine.window import Window
from fasthmm._kernels import posteriors
from fasthmm._kernels.semirings import Semiring
from fasthmm._kernels.substates import write_shared_xi
from fasthmm._kernels.transitions import Transitions
from fasthmm._typing import Array

# Sums over rows, so that threads and machines add theirs up: arrays, or whatever else takes
# `+=` with its like and `*=` with a weight.
Statistics = dict[str, Any]

UNWEIGHTED = np.empty(0)
LENGTHS = "lengths of stays"  # A statistic whose last axis is as long as its data needs.


def add_statistics(total: Statistics, more: Statistics) -> Statistics:
    for name, value in more.items():
        if name == LENGTHS:
            value, longer = sorted((value, total[name]), key=np.size)
            total[name] = longer.copy()
            total[name][..., : value.shape[-1]] += value
        else:
            total[name] += value
    return total


class Likelihoods:
    """Log-densities for each row of the data, computed a window at a time from any thread."""

    width = 0  # Floats of scratch memory a row.
    cost = 0.0  # Rough nanoseconds a row, which decide how the work is divided.
    n_statistics = 0  # Floats in `new_statistics`.

    def read(self, window: Window) -> Any:
        """Whatever the other methods need of the window's data."""
        return None

    def log_density(self, window: Window, observed: Any, out: Array) -> None:
        """Fill `out[step, state, lane]` with values that are finite or -inf."""
        raise NotImplementedError

    def probability(self, window: Window, observed: Any, out: Array) -> bool:
        """Fill `out` with probabilities and say so, if none has underflowed and logs are slower."""
        return False

    def new_statistics(self) -> Statistics:
        """Zeros for `accumulate` to add to."""
        return {}

    def accumulate(self, window: Window, observed: Any, weights: Array, sums: Statistics) -> None:
        """Add the steps `window.begin` to `window.end`, under `weights[step, state, lane]`."""


class Wrapped(Likelihoods):
    """Passes everything on to `likelihoods`, for subclasses that change one thing."""

    def __init__(self, likelihoods: Likelihoods) -> None:
        self.likelihoods = likelihoods
        self.width, self.cost, self.n_statistics = (
            likelihoods.width,
            likelihoods.cost,
            likelihoods.n_statistics,
        )

    def read(self, window: Window) -> Any:
        return self.likelihoods.read(window)

    def log_density(self, window: Window, observed: Any, out: Array) -> None:
        self.likelihoods.log_density(window, observed, out)

    def probability(self, window: Window, observed: Any, out: Array) -> bool:
        return self.likelihoods.probability(window, observed, out)

    def new_statistics(self) -> Statistics:
        return self.likelihoods.new_statistics()

    def accumulate(self, window: Window, observed: Any, weights: Array, sums: Statistics) -> None:
        self.likelihoods.accumulate(window, observed, weights, sums)


class Table(Likelihoods):
    """Log-densities that exist already, as a `(T, K)` array."""

    def __init__(self, log_densities: Array) -> None:
        self.log_densities = log_densities
        self.cost = 1.5 * log_densities.shape[1]

    def log_density(self, window: Window, observed: None, out: Array) -> None:
        window.gather(self.log_densities, out=out)


class Smoothed(Protocol):
    """What a chain reads of a `Lattice` that has been through both recursions."""

    semiring: Semiring
    window: Window
    transitions: Transitions
    covariates: Any  # What `Chain.load` gave beside the transitions.
    alpha: Array
    emission: Array  # By now it holds the weighted β.
    gamma: Array


class Chain:
    """The transitions of a `Problem`. `chains` has the constant and the time-varying kind."""

    n_states: int
    n_edges: int
    # Neighbouring states that users see as one. Posteriors, filters, paths and statistics speak of
    # the states that they see, and everything else of the chain's own.
    n_substates = 1

    def of_histories(self, n_substates: int) -> "Chain":
        """The chain whose states also hold the earlier ones, as `_model.history` numbers them."""
        raise NotImplementedError

    def cost(self, semiring: Semiring) -> float:
        """Rough nanoseconds for one step of one lane."""
        raise NotImplementedError

    def width(self, semiring: Semiring) -> int:
        """Floats of scratch memory a row."""
        return 0

    def n_statistics(self) -> int:
        """Floats in `new_counts`."""
        return self.n_edges

    def may_forget(self) -> bool:
        """False if the chain is known to remember its start for ever."""
        return True

    def may_have_zeros(self) -> bool:
        """False if every state is known to lead to every other."""
        return True

    def load(self, semiring: Semiring, window: Window) -> tuple[Transitions, Any]:
        """The transitions for a window, and whatever `count` needs besides."""
        raise NotImplementedError

    def new_counts(self, semiring: Semiring) -> Statistics:
        """Zeros for `count` to add to."""
        raise NotImplementedError

    def count(self, smoothed: Smoothed, counts: Statistics) -> None:
        """Add a window's ξ to `counts`."""
        raise NotImplementedError

    def edges(self, transitions: Any) -> Transitions:
        """What `load` gave, as a list of edges."""
        return transitions

    def xi(self, smoothed: Smoothed) -> Array:
        """ξ as `[step, edge, lane]`, where the transitions are a list of edges."""
        semiring, window, edges = (
            smoothed.semiring,
            smoothed.window,
            self.edges(smoothed.transitions),
        )
        vectors = smoothed.alpha, smoothed.emission, smoothed.gamma
        out = window.buffer(self.n_edges)
        write = posteriors.write_xi if self.n_substates == 1 else write_shared_xi
        for steps in window.slices(self.cost(semiring), window.begin, window.end):
            write(semiring, edges, *vectors, *steps, out)
        return out

    def finish(self, semiring: Semiring, counts: Statistics) -> Statistics:
        """Turn the sums over all windows into the chain's statistics."""
        return counts


class Problem(NamedTuple):
    """A checked model and its data. The start and the rows of the chain need not sum to one."""

    start: Array  # float64, C order, writable.
    chain: Chain
    likelihoods: Likelihoods
    bounds: Array  # int64: the row at which each sequence begins, and then T.
    weights: Array = UNWEIGHTED  # Of each sequence in the statistics.
    n_jobs: int | None = None

    def with_single_start(self) -> "Problem":
        """With each state's start in its first substate, so that no two paths look alike."""
        start = np.zeros_like(self.start)
        start[:: self.chain.n_substates] = self.start.reshape(-1, self.chain.n_substates).sum(1)
        return self._replace(start=start)
