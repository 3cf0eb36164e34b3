"""Observations with transcripts: the states that each sequence visits, but not for how long."""

from __future__ import annotations

import numpy as np

from fasthmm import _engine as engine
from fasthmm._engine.transcripts import TranscribedChain
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._typing import Array


class Transcribed(Observations):
    """`plain`, in which sequence s visits `states[entries[s]:entries[s + 1]]` after any lags."""

    __slots__ = ("entries", "states")

    def __init__(self, plain: Observations, states: Array, entries: Array) -> None:
        for name in Observations.__slots__:
            setattr(self, name, getattr(plain, name))
        self.states, self.entries = states, entries
        sizes, lengths = np.diff(entries), self.data.lengths - self.n_lags
        if (sizes > lengths).any():
            at = np.argmax(sizes > lengths)
            raise ValueError(
                f"transcripts[{at}] has {sizes[at]} states, but sequence {at} has only "
                f"{lengths[at]} rows for them"
            )

    @property
    def tells_states_apart(self) -> bool:
        return True

    def problem(self, model: Model) -> engine.Problem:
        problem = super().problem(model)
        if model.emission.n_state_lags:
            raise ValueError(
                "transcripts do not go with form='mean', whose densities depend on earlier states"
            )
        if type(chain := problem.chain) is not engine.ConstantChain:
            raise ValueError(
                "transcripts need one transition matrix for all rows, and so do not go with "
                f"{type(model.transitions).__name__} transitions"
            )
        states, entries = self.states, self.entries
        if self.n_lags:  # To the engine, each row that is conditioned on is a sequence.
            firsts = entries[:-1].repeat(self.n_lags)
            states, sizes = (
                np.insert(states, firsts, states[firsts]),
                np.ones(len(problem.bounds) - 1, np.int64),
            )
            self.by_sequence(sizes)[:] = np.diff(entries)
            entries = np.append(0, sizes.cumsum())
        return problem._replace(chain=TranscribedChain(chain.transmat, states, entries))

    def sample(
        self, n_rows: int, rng: np.random.Generator, including: tuple[Array, Array] | None = None
    ) -> Observations:
        """All the rows, since a piece of a sequence has no transcript."""
        return self

    def take_ranges(self, starts: Array, stops: Array) -> Transcribed:
        bounds = self.data.bounds
        sequences = bounds.searchsorted(starts, "right") - 1
        if (starts != bounds[sequences]).any() or (stops != bounds[sequences + 1]).any():
            raise ValueError("a sequence with a transcript cannot be cut into pieces")
        sizes = np.diff(self.entries)[sequences]
        entries = np.append(0, sizes.cumsum())
        chosen = np.arange(entries[-1]) + (self.entries[sequences] - entries[:-1]).repeat(sizes)
        return Transcribed(super().take_ranges(starts, stops), self.states[chosen], entries)

    def segmented(self, rng: np.random.Generator | None = None) -> Array:
        """A path that gives the states of each transcript equal shares of rows, or random ones."""
        shares = np.ones(len(self.states)) if rng is None else rng.gamma(2, size=len(self.states))
        ends = np.append(0, shares.cumsum())
        begin, end = (
            ends[at].repeat(self.data.lengths) for at in (self.entries[:-1], self.entries[1:])
        )
        return self.states[ends[1:-1].searchsorted(begin + self.progress() * (end - begin))]
