"""Ways out of a local optimum, where two states share one job and another state has two."""

import itertools
from collections.abc import Iterator

import numpy as np

from fasthmm.fitting.features import moving_average, one_thread, whitening
from fasthmm.fitting.partitions import halved_by_role
from fasthmm.fitting.starts import Starts
from fasthmm.kernels.jit import Array
from fasthmm.model import Model

_SHARE_BY_ROLE = 0.7
_LEAST_ROWS = 8  # Of a state that is worth splitting.


class Moves:
    """Starts that differ from `model` by one merge and one split, the most promising first."""

    def __init__(self, model: Model, starts: Starts) -> None:
        self.model, self.starts, self.rng = model, starts, starts.rng
        self.posteriors = starts.posteriors(model)
        # Drawn, not the likeliest: that would give overlapping states false edges.
        chance = self.rng.random((len(self.posteriors), 1))
        self.path = (self.posteriors.cumsum(axis=1)[:, :-1] < chance).sum(axis=1)
        with one_thread():
            self.merges = self._ranked_merges()
            self.strains, self.sides = zip(*map(self._strain, range(model.n_states)), strict=True)

    def __iter__(self) -> Iterator[Model]:
        splits = np.argsort(self.strains, kind="stable")[::-1]
        for depth in range(len(self.merges) + len(splits)):
            for rank in range(max(depth - len(splits) + 1, 0), min(depth + 1, len(self.merges))):
                yield self._moved(*self.merges[rank], splits[depth - rank], guided=True)
        while True:
            kept, freed = self.merges[self.rng.integers(len(self.merges))]
            yield self._moved(kept, freed, self.rng.choice(splits), guided=False)

    def _ranked_merges(self) -> list[tuple[int, int]]:
        """Pairs (kept, freed): the most confused states first, and early on the least used."""
        overlap = self.posteriors.T @ self.posteriors
        usage = self.posteriors.sum(axis=0)
        sizes = np.sqrt(overlap.diagonal()) + 1e-9
        likeness = overlap / sizes / sizes[:, None]
        np.fill_diagonal(likeness, -1)
        pairs = _top_pairs(likeness)
        if not self.model.emission.closed_form:
            # Two modes of one mixture are never confused, but they lead to the same places.
            moves = self.posteriors[:-1].T @ self.posteriors[1:]
            roots = np.sqrt(np.hstack([moves, moves.T]) / (usage[:, None] + 1e-9))
            alternating = zip(_top_pairs(roots @ roots.T), pairs, strict=True)
            pairs = list(dict.fromkeys(itertools.chain(*alternating)))
        rarest = int(usage.argmin())
        pair = (int(likeness[rarest].argmax()), rarest)
        pairs = [other for other in pairs if set(other) != set(pair)]
        pairs.insert(0 if usage[rarest] < 0.1 * usage.mean() else 1, pair)
        return pairs

    def _strain(self, state: int) -> tuple[float, Array]:
        """How strongly the state's rows depend on their neighbours, and along which direction.

        Given its state, a row is independent of the others. Where it is not, the state hides two.
        """
        rich = self.starts.features.rich
        rows = np.flatnonzero(self.path[1:-1] == state) + 1
        if len(rows) < _LEAST_ROWS:
            return -np.inf, np.zeros(rich.shape[1])
        context = self.starts.features.context
        own, around = rich[rows], np.hstack([context[rows - 1], context[rows + 1]])
        own, around = own - own.mean(axis=0), around - around.mean(axis=0)
        own_white = whitening(own.T @ own / len(rows))
        link = own_white.T @ (own.T @ around) @ whitening(around.T @ around / len(rows))
        if not link.size:
            return -np.inf, np.zeros(rich.shape[1])
        axes, strengths, _ = np.linalg.svd(link / len(rows) ** 0.5, full_matrices=False)
        by_chance = np.sqrt(link.shape).sum()
        direction = own_white @ axes[:, 0]
        return float(strengths[0] - by_chance), direction * np.sign(direction.sum())

    def _moved(self, kept: int, freed: int, split: int, *, guided: bool) -> Model:
        """If `split` is one of the merged pair, their rows are divided anew."""
        split = kept if split == freed else split
        path = np.where(self.path == freed, kept, self.path)
        if len(rows := np.flatnonzero(path == split)):
            path[rows[self._half(path, rows, split if guided else None)]] = freed
        changed = np.isin(np.arange(self.model.n_states), (kept, freed, split))
        if self.starts.progress is not None:
            return self.starts.from_guess(self.starts.named(path))
        return _spliced(self.starts.from_guess(path), self.model, changed)

    def _half(self, path: Array, rows: Array, guide: int | None) -> Array:
        """Which of `rows` move to the freed state, by the strain of the state `guide` if any."""
        features, rng = self.starts.features, self.rng
        # No straight cut parts two mixtures whose modes interleave.
        if not self.model.emission.closed_form and rng.random() < _SHARE_BY_ROLE:
            with one_thread():
                return halved_by_role(features, path, rows, rng) > 0
        rich = features.rich[rows]
        direction = rng.standard_normal(rich.shape[1]) if guide is None else self.sides[guide]
        scores = np.einsum("td,d->t", rich, direction)
        if guide is None and rng.random() < 0.5:
            scores = moving_average(scores, int(rng.integers(2, 32)))
        return scores > scores.mean()


def _top_pairs(likeness: Array) -> list[tuple[int, int]]:
    first, second = np.triu_indices(len(likeness), 1)
    order = np.argsort(-likeness[first, second], kind="stable")[: len(likeness)]
    return list(zip(first[order].tolist(), second[order].tolist(), strict=True))


def twinned(model: Model, spurious: Array, starts: Starts) -> Model:
    """A start in which the `spurious` states are copies of another, which EM leaves together."""
    table = starts.posteriors(model)
    table[:, spurious] = 0.0
    twins = spurious.copy()
    twins[host := table.sum(axis=0).argmax()] = True
    table[:, twins] = table[:, [host]] / twins.sum()
    return starts.from_guess(table)


def _spliced(new: Model, old: Model, changed: Array) -> Model:
    """`new`, with the emissions of `old` in the states that have not changed."""
    values, old_values = new.emission.values(), old.emission.values()
    for name, _, _, axes in new.emission.parameters():
        if axes == (0,):
            mask = changed.reshape((-1,) + (1,) * (values[name].ndim - 1))
            values[name] = np.where(mask, values[name], old_values[name])
    return new.with_values(values)
