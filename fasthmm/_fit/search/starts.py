"""Starting models, made from guesses at the states of a sample's rows."""

import itertools
from collections.abc import Iterator, Mapping, Set
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from fasthmm._data import checks
from fasthmm._fit.blending import entries
from fasthmm._fit.search import partitions
from fasthmm._fit.search.assigned import (
    assigned_statistics,
    fitted_components,
    has_free_components,
    posteriors,
)
from fasthmm._fit.search.features import Features, products
from fasthmm._model.emission import Emission
from fasthmm._model.labels import as_path
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._model.part import CLOSED_DOMAINS, Part
from fasthmm._typing import Array

SomePart = TypeVar("SomePart", bound=Part)

OPEN_FORM_STEPS = 3  # M-steps for a family that one does not fit.
_DOUBT = 0.1  # Rows' worth, for each number that a sample has estimated.
LARGEST_TABLE = 2**23  # Of posteriors.
_SHARE_CLUSTERED = 0.7
_DOUBTED_ROWS = (0, 0, 1, 2, 4)  # At the end of each visit, for an autoregression.
_SOFTNESS = 0.2  # Of a start. EM is slow to revive a probability that begins near zero.


class Starts:
    """Fills in what `template` leaves unset. No start has a zero that `template` has not."""

    def __init__(self, template: Model, sample: Observations, rng: np.random.Generator) -> None:
        self.template, self.sample, self.rng = template, sample, rng
        self.n_states, self.unset = template.n_states, set(template.unset())
        self.given = {name: x for name, x in template.values().items() if name not in self.unset}
        self.sets_emission = not self.unset.isdisjoint(template.emission.values())
        self.known = sample.labels if sample.tells_states_apart else None
        in_order = _is_left_to_right(template.transitions.support())
        self.progress = sample.progress() if in_order else None
        self.neutral = self._completed(self._initialized(), None)

    @cached_property
    def features(self) -> Features:
        return Features(self.neutral.emission.embed(self.sample.data), self.rng)

    def __iter__(self) -> Iterator[Model]:
        """Endless starts, the most promising first."""
        if not self.sets_emission:
            yield self.neutral
        if self._presets_tell_states_apart():
            yield self._from_presets()
        if self.known is not None and _shows_each_state(self.known):
            yield self.from_guess(self.known / self.known.sum(axis=1, keepdims=True))
        for path in self._guesses():
            yield self.from_guess(self.named(path))

    def _guesses(self) -> Iterator[Array]:
        n_states, known = self.n_states, None if self.known is None else as_path(self.known)
        if known is not None and len(np.unique(known[known >= 0])) == n_states:
            yield partitions.by_example(self.features, known, n_states)
        kinds = partitions.KINDS
        if self.neutral.emission.symbol_probabilities() is not None:
            kinds = kinds[1:] + kinds[:1]  # Symbols have no levels: all lie equally far apart.
        for turn, kind in enumerate(itertools.cycle(kinds)):
            if self.progress is not None:
                yield partitions.by_progress(self.progress, n_states, self.rng if turn else None)
            yield kind(self.features, n_states, self.rng)
            if turn == 0:
                yield from partitions.by_ties(self.features, n_states, self.rng)
            if kind is partitions.by_level and self.neutral.emission.n_lags:
                # Its many features of dynamics can drown levels that lie far apart.
                width = self.sample.data.n_columns
                yield partitions.by_first_columns(self.features, width, n_states, self.rng)

    def named(self, path: Array) -> Array:
        """`path`, with its states renamed to suit an order in time, and then known states."""
        if self.progress is not None:
            path = partitions.in_time_order(path, self.progress, self.n_states)
        if self.known is None:
            return path
        match = partitions.agreeing if self.known.ndim == 1 else partitions.allowed_by
        return match(path, self.known, self.n_states)

    def _presets_tell_states_apart(self) -> bool:
        return any(
            np.ptp(self.given[name], axis=axes[0]).any()
            for name, _, _, axes in self.template.emission.parameters()
            if axes and name in self.given
        )

    def _from_presets(self) -> Model:
        """Emission parameters that suit those that are given."""
        if self.sample.n_rows * self.n_states > LARGEST_TABLE:
            return self.neutral
        return self.from_guess(posteriors(self.neutral, self.sample))

    def from_guess(self, guess: Array) -> Model:
        """The model that fits one state for each row, or a `(T, K)` table of responsibilities."""
        emission = self.neutral.emission
        if self.sets_emission:
            if emission.unimodal() is not emission:
                emission = self._new_components(emission, guess)
            elif not emission.starts_in_one_step():
                emission = self._initialized()  # It may hold a mixture, which draws new components.
            emission, trusted = emission.for_start(), guess
            if emission.n_lags and guess.ndim == 1 and self.known is None:
                trusted = _without_ends(guess, self.rng.choice(_DOUBTED_ROWS))
            for _ in range(1 if emission.starts_in_one_step() else OPEN_FORM_STEPS):
                sums = assigned_statistics(
                    emission, self.sample, trusted, self.n_states, starting=True
                )
                emission = emission.m_step(sums, self.unset)
            softness = dict.fromkeys(self.unset, _SOFTNESS)
            emission = _drawn_towards(emission, self.neutral.emission, softness)
        return self._completed(emission, guess)

    def _new_components(self, mixture: Emission, guess: Array) -> Emission:
        """Components on clusters of each state's rows, or else spread at random about its mean."""
        is_open = guess.ndim == 1 and has_free_components(mixture, self.unset)
        if not is_open or self.rng.random() > _SHARE_CLUSTERED:
            return self._initialized()
        n_mix = len(mixture.unimodal().mean()) // self.n_states
        labels = partitions.subdivided(self.features, guess, n_mix, self.rng)
        return fitted_components(mixture, self.sample, labels)

    def _initialized(self) -> Any:
        emission = self.template.emission
        if self.sets_emission:
            emission = emission.initialize(self.n_states, self.sample.data, self.rng)
        return emission.with_values(self.given)

    def _completed(self, emission: Any, guess: Array | None) -> Model:
        """A model whose unset transitions follow `guess`, or are flat."""
        n_states, matrix = self.n_states, None
        if self.template.transitions.lacks_matrix():
            matrix = np.full((n_states, n_states), 1 / n_states)
            if guess is not None:
                matrix += _count_transitions(guess, n_states)
                matrix /= matrix.sum(axis=1, keepdims=True)
                # Transitions that the guess lacks get a share of those that it has.
                leaving = _SOFTNESS * (1 - matrix.diagonal())[:, None]
                matrix = (matrix + leaving / n_states) / (1 + leaving)
        return self.template._replace(emission=emission).with_chain(matrix)


def hedged(model: Model, neutral: Model, free: Set[str], n_rows: int) -> Model:
    """`model`, fit for other data: estimates from `n_rows` rows rule out whatever those lack."""
    values = model.values()
    shares = {name: min(_DOUBT * entries(values[name]).size / n_rows, _SOFTNESS) for name in free}
    pairs = zip(model.parts, neutral.parts, strict=True)
    return model.with_parts(_drawn_towards(*pair, shares) for pair in pairs)


def _without_ends(path: Array, n_rows: int) -> Array:
    """`path`, with -1 for the last `n_rows` of each visit, unless a state is left with few rows.

    The level of an autoregression lags behind its state, so a guess sees each change too late. A
    few such rows have the leverage to turn a state's least squares into a random walk.
    """
    is_late = np.zeros(len(path), bool)
    for ahead in range(1, n_rows + 1):
        is_late[:-ahead] |= path[:-ahead] != path[ahead:]
    is_spared = np.bincount(path, ~is_late) < np.bincount(path) / 4
    return np.where(is_late & ~is_spared[path], -1, path)


def _count_transitions(guess: Array, n_states: int) -> Array:
    if guess.ndim == 2:
        return products(guess[:-1], guess[1:])
    return partitions.count_transitions(guess, n_states)


def _shows_each_state(known: Array) -> bool:
    """Whether this is a mask under which sharing each row among its states leaves no twins."""
    if known.ndim == 1 or known.all(axis=1).mean() > 0.5:
        return False
    return len({column.tobytes() for column in known.T}) == known.shape[1]


def _is_left_to_right(transmat: Any) -> bool:
    if transmat is None:
        return False
    sources, targets = transmat.nonzero()
    return bool((sources <= targets).all() and (sources < targets).any())


def _drawn_towards(part: SomePart, neutral: SomePart, shares: Mapping[str, float]) -> SomePart:
    """`part`, with its probabilities and rates mixed with a share of those of `neutral`."""
    values, targets = part.values(), neutral.values()
    for name, _, domain, _ in part.parameters():
        if name not in shares or domain not in CLOSED_DOMAINS:
            continue
        share = shares[name] ** (4 if domain == "non-negative" else 1)  # Rates lie orders apart.
        if checks.is_sparse(values[name]):
            values[name] = values[name].copy()
            values[name].data += share * (targets[name].data - values[name].data)
        else:
            values[name] = values[name] + share * (targets[name] - values[name])
    return part.with_values(values)
