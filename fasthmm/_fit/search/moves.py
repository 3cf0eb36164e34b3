"""Split-merge moves out of a local optimum, where two states do the job of one."""

import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from fasthmm._fit.search.assigned import (
    assigned_statistics,
    component_labels,
    fitted_components,
    has_free_components,
    posteriors,
)
from fasthmm._fit.search.features import (
    covariances_by_group,
    moving_average,
    products,
    project,
    whitening,
)
from fasthmm._fit.search.misfit import Residuals
from fasthmm._fit.search.partitions import halved_by_level, halved_by_role
from fasthmm._fit.search.starts import Starts, hedged
from fasthmm._model.model import Model
from fasthmm._typing import Array

_SHARE_BY_ROLE = 0.7
_MOST_RARE = 3  # States that get moves of their own.
_LEAST_ROWS = 8  # Of a state that is worth splitting.
_TELLING = 2.0  # Standard deviations more than chance gives.
_OUTLYING = 6.0  # Deviations of a row's residual.
_SURE = 0.9  # The mean posterior of a state over its own rows.
_EPISODE_ROWS = (6, 20, 100, 500)
_STRETCH_ROWS, _MOST_STRETCHES = (4, 12, 36, 108), 3
_CLIP = 3.0  # Standard deviations that one row may add to a stretch.


class Moves:
    """Starts in which a merge frees a state of `model` for another job, the most promising first.

    The job is one half of another state, or rows that `model` explains badly.
    """

    def __init__(self, model: Model, starts: Starts) -> None:
        self.model, self.starts, self.rng = model, starts, starts.rng
        self.posteriors = posteriors(model, starts.sample)
        # Drawn, not the likeliest: that would give overlapping states false edges.
        chance = self.rng.random(len(self.posteriors))
        self.path = np.zeros(len(chance), np.int64)
        for shares in self.posteriors.T[:-1]:
            chance -= shares
            self.path += chance > 0

    @cached_property
    def _residuals(self) -> Residuals:
        return Residuals(self.model, self.starts.sample, self.posteriors)

    @property
    def has_distinct_states(self) -> bool:
        """Whether each state is sure of its rows, so that none is likely to be spare."""
        sureness = np.einsum("tk,tk->k", self.posteriors, self.posteriors)
        return bool((sureness > _SURE * np.einsum("tk->k", self.posteriors)).all())

    @cached_property
    def sees_misfit(self) -> bool:
        """Whether the model visibly fails to explain something."""
        strongest = self._dependences[0].max()
        return strongest > _TELLING or len(self._outliers) > 0 or len(self._episode) > 0

    def __iter__(self) -> Iterator[Model]:
        return itertools.chain.from_iterable(zip(self._splits(), self._transfers(), strict=True))

    def merged(self, kept: int, freed: int) -> Model:
        """A start with one state less: the two are copies, which EM leaves together."""
        table = self.posteriors.copy()
        table[:, [kept, freed]] = table[:, [kept, freed]].mean(axis=1, keepdims=True)
        model = _spliced(self.starts.from_guess(table), self.model, [kept, freed])
        states = np.arange(model.n_states)
        states[freed] = kept  # A mixture has drawn other components for it.
        return model._replace(emission=model.emission.take_states(states))

    def splits_of(self, states: Array) -> Iterator[Model]:
        """Splits of those of `states` that seem to hide two, with likely merges of others."""
        for state in states.tolist():
            if self._dependences[0][state] > _TELLING:
                for pair in self._merges_without(state)[:2]:
                    yield self._split(*pair, state, guided=True)

    def _merges_without(self, state: int) -> list[tuple[int, int]]:
        return [pair for pair in self.merges if state not in pair]

    def last_tries(self) -> Iterator[Model]:
        """A few starts for the faults that splits and merges leave, and that show as no misfit."""
        emission = self.model.emission
        yield self._trimmed()
        for rank, rows in enumerate(itertools.islice(self._shifted_stretches(), _MOST_STRETCHES)):
            for merge in self.merges[: 1 if rank else 2]:
                yield self._transferred(rows, *merge)
        yield from self._rare_states_halved()
        if emission.n_lags:
            yield from self._earlier_changes()
        if has_free_components(emission, self.starts.unset):
            yield from self._component_moves()

    def _trimmed(self) -> Model:
        """A start without the worst rows. An outlier widens the state that it is in, and stays."""
        guess = self.path.copy()
        guess[_least(self._residuals.of_sample, _LEAST_ROWS + len(guess) // 100)] = -1
        return self._hedged(self._refitted(self.model, guess))

    def _shifted_stretches(self) -> Iterator[Array]:
        """The stretches whose mean lies farthest from that of their states, the farthest first.

        That is the score test for an episode, which finds one that overlaps a common state.
        """
        offsets = self.starts.features.rich.copy()
        for state in np.unique(self.path):
            rows = np.flatnonzero(self.path == state)
            own = offsets[rows] - offsets[rows].mean(axis=0)
            offsets[rows] = project(own, whitening(products(own, own) / len(rows))[0])
        offsets = offsets.clip(-_CLIP, _CLIP)
        means = (moving_average(offsets, n) for n in _STRETCH_ROWS)
        scores = np.array([np.einsum("td,td->t", each, each) for each in means])
        scores *= np.array(_STRETCH_ROWS)[:, None]
        while scores.max() > 0:
            width, centre = divmod(int(scores.argmax()), len(self.path))
            half = _STRETCH_ROWS[width] // 2
            yield np.arange(max(centre - half, 0), min(centre + half, len(self.path)))
            scores[:, max(centre - 2 * half, 0) : centre + 2 * half] = 0

    def _rare_states_halved(self) -> Iterator[Model]:
        """A state with few rows may hide two, with too few to show that they depend on others."""
        for state in self._rarest_states:
            rows = np.flatnonzero(self.path == state)
            half = rows[halved_by_level(self.starts.features, rows, self.rng) > 0]
            for merge in self._merges_without(state)[:1]:
                yield self._transferred(half, *merge)

    @cached_property
    def _rarest_states(self) -> list[int]:
        return np.argsort(self.posteriors.sum(axis=0), kind="stable")[:_MOST_RARE].tolist()

    def _component_moves(self) -> Iterator[Model]:
        """Starts in which a mixture's least component takes half of another of the same state."""
        model, starts = self.model, self.starts
        labels = component_labels(model.emission, starts.sample, self.path)
        sizes = np.bincount(labels, minlength=len(model.emission.unimodal().mean()))
        for state, own in enumerate(np.arange(len(sizes)).reshape(model.n_states, -1)):
            freed, *others = own[np.argsort(sizes[own], kind="stable")]
            for split in others[::-1][:2]:
                guess, rows = np.where(labels == freed, -1, labels), np.flatnonzero(labels == split)
                guess[rows[halved_by_level(starts.features, rows, self.rng) > 0]] = freed
                new = fitted_components(model.emission, starts.sample, guess)
                yield self._hedged(_spliced(model._replace(emission=new), model, [state]))

    def _hedged(self, model: Model) -> Model:
        return hedged(model, self.starts.neutral, self.starts.unset, len(self.path))

    def _earlier_changes(self) -> Iterator[Model]:
        """Starts in which the visits to a rare state of an autoregression begin or end earlier.

        The row after a change of level has the leverage to bend the wrong state to itself, and EM
        cannot take it away.
        """
        path = self.path
        lasts = np.flatnonzero(path[:-1] != path[1:])
        densities = self._residuals.of_sample + self._residuals.usual[path]
        for state in self._rarest_states:
            before = lasts[path[lasts + 1] == state]
            worst = before[np.argsort(densities[before], kind="stable")[:1]]
            for rows, label in (worst, state), (lasts[path[lasts] == state], -1):
                guess = path.copy()
                guess[rows] = label
                yield self._hedged(self._refitted(self.model, guess))

    def _refitted(self, model: Model, path: Array) -> Model:
        sums = assigned_statistics(model.emission, self.starts.sample, path, model.n_states)
        return model._replace(emission=model.emission.m_step(sums, self.starts.unset))

    def _farthest_alone(self, kept: int, freed: int) -> Model:
        """A state for the very worst rows, such as a lone code, and with no share in any other.

        A state with heavy tails would go back to those, and take the code for an outlier.
        """
        by_row = self._residuals.of_sample
        rows = np.flatnonzero(by_row <= by_row.min() / 2)
        path = np.where(self.path == freed, kept, self.path)
        path[rows] = freed
        start = self._start(path, [kept, freed, *set(self.path[rows].tolist())])
        if self.starts.progress is not None:  # Its states have been renamed.
            return start
        return _spliced(self._refitted(start, path), start, [freed])

    def _splits(self) -> Iterator[Model]:
        splits = np.argsort(self._dependences[0], kind="stable")[::-1]
        for depth in itertools.count():
            for rank in range(max(depth - len(splits) + 1, 0), min(depth + 1, len(self.merges))):
                yield self._split(*self.merges[rank], splits[depth - rank], guided=True)
            for _ in range(min(depth, 2)):
                yield self._split(*self._some_merge(), self.rng.choice(splits), guided=False)

    def _transfers(self) -> Iterator[Model]:
        """Badly explained rows go to a freed state, or outliers to a state that has others."""
        outliers, n_states = self._outliers, self.model.n_states
        for merge in self.merges[:2]:
            for rows in outliers, self._episode, self._like(outliers, 0):
                if len(rows):
                    yield self._transferred(rows, *merge)
            if len(outliers):
                yield self._farthest_alone(*merge)
        hosts = np.argsort(self.posteriors.sum(axis=0), kind="stable")[: n_states * len(outliers)]
        for turn in itertools.count():
            if turn < len(hosts):
                yield self._transferred(self._worst_rows, hosts[turn], hosts[turn])
            yield self._transferred(self._some_misfit(turn), *self._some_merge())

    def _some_merge(self) -> tuple[int, int]:
        return self.merges[min(self.rng.geometric(0.4), len(self.merges)) - 1]

    @cached_property
    def _worst_rows(self) -> Array:
        """By rising residual, the rows that lie outside their states, and a few in any case."""
        by_row = self._residuals.of_sample
        count = max(int((by_row < -_OUTLYING * self._residuals.deviation).sum()), _LEAST_ROWS)
        return _least(by_row, count)

    @cached_property
    def _outliers(self) -> Array:
        """`_worst_rows`, if they are worse than chance would make them."""
        by_row, deviation = self._residuals.of_sample, self._residuals.deviation
        is_telling = by_row.min() < -(_OUTLYING + np.log(len(by_row))) * deviation
        return self._worst_rows[: None if is_telling else 0]

    @cached_property
    def _stretch_scores(self) -> Array:
        """For several widths, the standardised mean of the residuals around each row."""
        clipped = self._residuals.clipped(self._residuals.of_sample)
        clipped = (clipped - clipped.mean()) / (clipped.std() + 1e-100)
        return np.array([moving_average(clipped, n) * n**0.5 for n in _EPISODE_ROWS])

    @cached_property
    def _episode(self) -> Array:
        """The stretches with the most unusual residuals, if chance cannot explain them."""
        scores = self._stretch_scores
        width, row = np.unravel_index(abs(scores).argmax(), scores.shape)
        if scores[width, row] ** 2 < 4 * _TELLING**2 + 2 * np.log(len(self.path)):
            return np.empty(0, np.int64)
        return np.flatnonzero(scores[width] / scores[width, row] > 0.6)

    def _like(self, rows: Array, example: int) -> Array:
        """The quarter of `rows` that is nearest to one of them."""
        points = self.starts.features.plain[rows]
        distances = np.square(points - points[example : example + 1]).sum(axis=1)
        return rows[np.argsort(distances, kind="stable")[: -(-len(rows) // 4)]]

    def _some_misfit(self, turn: int) -> Array:
        """In turn, a short stretch that is explained badly, and bad rows that are alike."""
        n_rows, rng = len(self.path), self.rng
        if turn % 2:
            rows = _least(self._residuals.of_sample, 32 + n_rows // 100)
            return self._like(rows, min(rng.geometric(0.1), len(rows)) - 1)
        width = rng.integers(2) if turn else 0
        scores = self._stretch_scores[width]
        centre = scores.argmin()
        if turn:
            odds = np.exp(2 * (scores[centre] - scores)).cumsum()
            centre = odds[:-1].searchsorted(rng.random() * odds[-1])
        first = max(centre - _EPISODE_ROWS[width] // 2, 0)
        return np.arange(first, min(first + _EPISODE_ROWS[width], n_rows))

    def _transferred(self, rows: Array, kept: int, freed: int) -> Model:
        path = np.where(self.path == freed, kept, self.path)
        changed = [kept, freed, *set(path[rows].tolist())]
        path[rows] = freed
        return self._start(path, changed)

    def _split(self, kept: int, freed: int, split: int, *, guided: bool) -> Model:
        """If `split` is one of the merged pair, their rows are divided anew."""
        split = kept if split == freed else split
        path = np.where(self.path == freed, kept, self.path)
        if len(rows := np.flatnonzero(path == split)):
            path[rows[self._half(path, rows, split if guided else None)]] = freed
        return self._start(path, [kept, freed, split])

    def _start(self, path: Array, changed: list[int]) -> Model:
        if self.starts.progress is not None:
            return self.starts.from_guess(self.starts.named(path))
        return _spliced(self.starts.from_guess(path), self.model, changed)

    @cached_property
    def merges(self) -> list[tuple[int, int]]:
        """Pairs (kept, freed): the most confused states first, and early on the least used."""
        overlap = products(self.posteriors, self.posteriors)
        usage = overlap.sum(axis=0)
        sizes = np.sqrt(overlap.diagonal()) + 1e-9
        likeness = overlap / sizes / sizes[:, None]
        np.fill_diagonal(likeness, -1)
        pairs = _top_pairs(likeness)
        if not self.model.emission.closed_form:
            # Two modes of one mixture are never confused, but they lead to the same places.
            counts = products(self.posteriors[:-1], self.posteriors[1:])
            roots = np.sqrt(np.hstack([counts, counts.T]) / (usage[:, None] + 1e-9))
            alternating = zip(_top_pairs(products(roots.T, roots.T)), pairs, strict=True)
            pairs = list(dict.fromkeys(itertools.chain(*alternating)))
        rarest = int(usage.argmin())
        pair = (int(likeness[rarest].argmax()), rarest)
        is_first = usage[rarest] < 0.1 * usage.mean() or set(pairs[0]) == set(pair)
        pairs = [other for other in pairs if set(other) != set(pair)]
        pairs.insert(0 if is_first else 1, pair)
        return pairs

    @cached_property
    def _dependences(self) -> tuple[Array, Array]:
        """How strongly each state's rows depend on their neighbours, and along which direction.

        Given its state, a row is independent of the others. Where it is not, the state hides two.
        The strength is that of the first canonical correlation, beyond what chance gives.
        """
        rich, context = self.starts.features.rich, self.starts.features.context
        table = np.hstack([rich[1:-1], context[:-2], context[2:]])
        counts, covariances = covariances_by_group(table, self.path[1:-1], self.model.n_states)
        own, around = slice(rich.shape[1]), slice(rich.shape[1], None)
        (own_white, own_rank), (white, rank) = (
            whitening(covariances[:, block, block]) for block in (own, around)
        )
        link = own_white.mT @ covariances[:, own, around] @ white
        squares, axes = np.linalg.eigh(link @ link.mT)
        strengths = np.sqrt(counts * abs(squares[:, -1])) - np.sqrt(own_rank) - np.sqrt(rank)
        directions = (own_white @ axes[:, :, -1:])[:, :, 0]
        is_known = (counts >= _LEAST_ROWS) & (own_rank * rank > 0.25)
        signs = np.sign(directions.sum(axis=1, keepdims=True)) * is_known[:, None]
        return np.where(is_known, strengths, -np.inf), directions * signs

    def _half(self, path: Array, rows: Array, guide: int | None) -> Array:
        """Which of `rows` move to the freed state, along the dependence in `guide` if given."""
        features, rng = self.starts.features, self.rng
        # No straight cut parts two mixtures whose modes interleave.
        if not self.model.emission.closed_form and rng.random() < _SHARE_BY_ROLE:
            return halved_by_role(features, path, rows, rng) > 0
        rich = features.rich[rows]
        direction = rng.standard_normal(rich.shape[1:]) * (rng.random(rich.shape[1:]) ** 4)
        if guide is not None:
            direction = self._dependences[1][guide]
        scores = project(rich, direction)
        if guide is None and rng.random() < 0.5:
            scores = moving_average(scores, int(rng.integers(2, 32)))
        return scores > scores.mean()


def _least(values: Array, count: int) -> Array:
    """The places of the `count` least values, in rising order."""
    last = min(count, len(values)) - 1
    places = np.flatnonzero(values <= np.partition(values, last)[last])
    return places[np.argsort(values[places], kind="stable")[:count]]


def _top_pairs(likeness: Array) -> list[tuple[int, int]]:
    table, n_states = likeness.tolist(), len(likeness)
    pairs = itertools.combinations(range(n_states), 2)
    return sorted(pairs, key=lambda pair: -table[pair[0]][pair[1]])[:n_states]


def _spliced(new: Model, old: Model, changed: list[int]) -> Model:
    """`new`, with the emissions of `old` in the states that have not changed."""
    values, old_values = new.emission.values(), old.emission.values()
    is_changed = np.zeros(new.n_states, bool)
    is_changed[changed] = True
    for name, _, _, axes in new.emission.parameters():
        if axes == (0,):
            mask = is_changed.reshape((-1,) + (1,) * (values[name].ndim - 1))
            values[name] = np.where(mask, values[name], old_values[name])
    return new._replace(emission=new.emission.with_values(values))
