"""The distribution of a stay's length as a table, and its M-step under censoring.

Here n is a stay's length less one, and tables have a row for each state. p(n) is the probability,
S(n) the sum of p from n on, and G(n) the sum of S from n on, so that G(0) is the mean length. These
are the orders 0 to 2 of `_kernels.stays`. A Poisson is a negative binomial without dispersion.
"""

import math
from collections.abc import Set
from typing import Any

import numpy as np

from fasthmm._data import checks
from fasthmm._typing import Array

_LONGEST = 2**24  # Of a table.
_NEGLIGIBLE = 40.0  # Minus the log of the share of a sum that may be left out.
_SLACK = 4.0  # By which a given mean may exceed what a fit would go to.
DOUBT = 0.01  # The share of a start's probabilities that is spread over all that are possible.
_TAIL = 1e-6  # What a free table of no given size may leave out of its start.
_MOST_GROWTH = 4.0  # Of a mean or a dispersion in one step.


class Lengths:
    """log p as far as it matters to the first `size` entries of S and G."""

    def __init__(self, durations: "Durations", size: int) -> None:
        self.size = size
        with np.errstate(divide="ignore"):
            logs = durations.logs(size)
        if logs.shape[1] <= size:
            logs = np.pad(logs, ((0, 0), (0, size + 1 - logs.shape[1])), constant_values=-np.inf)
        self.logs = logs - _log_sum(logs)

    def log_tables(self) -> Array:
        """The logs of p, S and G."""
        tables, tail = np.empty((3, len(self.logs), self.size + 1)), self.logs[:, self.size :]
        tables[0] = self.logs[:, : self.size + 1]
        for order, logs in enumerate((tail, tail + np.log(np.arange(1, tail.shape[1] + 1))), 1):
            tables[order] = tables[order - 1]
            tables[order, :, -1:] = _log_sum(logs)
            tables[order] = np.logaddexp.accumulate(tables[order, :, ::-1], axis=1)[:, ::-1]
        return tables[..., :-1]

    def completed(self, counts: Array, log_tables: Array) -> Array:
        """The `[order, k, n]` counts, with each censored stay shared among its possible lengths."""
        with np.errstate(divide="ignore"):
            once, twice = np.log(counts[1:]) - np.where(log_tables[1:] > -np.inf, log_tables[1:], 0)
        twice = np.logaddexp.accumulate(twice, axis=1)
        factors = np.logaddexp.accumulate(np.logaddexp(once, twice), axis=1)
        head, tail = self.logs[:, : self.size], self.logs[:, self.size :]
        beyond = np.arange(1, tail.shape[1] + 1) * np.exp(tail + twice[:, -1:])
        return np.hstack(
            [counts[0] + np.exp(head + factors), np.exp(tail + factors[:, -1:]) + beyond]
        )

    def by_length(self) -> Array:
        """The chance that a given row lies in a stay of each length."""
        shares = np.exp(self.logs) * np.arange(1, self.logs.shape[1] + 1)
        return shares / shares.sum(axis=1, keepdims=True)


class Durations:
    """The lengths of stays under `family`, of which none is longer than `limit` rows."""

    def __init__(self, family: Any, limit: int | None) -> None:
        self.family, self.limit = family, limit

    def check(self, most: tuple[float, float]) -> None:
        """Refuse what is no distribution of lengths. `most` is as in `proposal`."""
        raise NotImplementedError

    def logs(self, size: int) -> Array:
        """log p up to a constant, as far as `Lengths` needs it."""
        raise NotImplementedError

    def probabilities(self, longest: int) -> Array:
        """p, as `(K, longest)`."""
        n_states = len(next(iter(self.family.values().values())))
        checks.require_result_fits(longest, 8 * n_states, f"longest={longest:,}")
        return np.exp(Lengths(self, longest).logs[:, :longest])

    def longest(self) -> int | None:
        """The longest stay that is possible."""
        return self.limit

    def longest_drawn(self, age: int) -> int | None:
        """The longest stay to which a uniform number can lead, from this age."""
        return self.longest()

    def usual(self) -> float:
        """A length that nearly all stays keep within, if that is short of the longest."""
        return math.inf

    def scales(self) -> tuple[float, float]:
        """The largest mean and dispersion, or 1 where there is none."""
        return 1.0, 1.0

    def log_gains(self) -> Array:
        """By state, a bound on how far p(older + n) / p(younger + n) can rise with n, in logs.

        The bound holds for S in place of the first p too.
        """
        raise NotImplementedError

    def barred_entries(self) -> dict[str, Array]:
        """Masks of the parameters' entries that the limit keeps at zero."""
        return {}

    def values_like(self, guess: "Counts") -> dict[str, Array]:
        """Parameters under which the lengths are about those of `guess`."""
        raise NotImplementedError

    def with_prior(self, counts: Array) -> Array:
        """The `[order, k, n]` counts of stays, and the pseudo-counts of any prior."""
        return counts

    def gradient(self, lengths: Lengths, weights: Array) -> dict[str, Array]:
        """Of Σ `weights` log p, by the family's parameters."""
        raise NotImplementedError

    def proposal(
        self, lengths: Lengths, weights: Array, free: Set[str], most: tuple[float, float]
    ) -> dict[str, Array]:
        """New parameters in a direction in which Σ `weights` log p rises.

        `most` bounds the mean, and its product with the dispersion.
        """
        raise NotImplementedError


class Counts(Durations):
    """A negative binomial or a Poisson, whose first parameter is the mean."""

    def moments(self) -> tuple[Array, Array]:
        """The `(K, 1)` means and dispersions."""
        means, *others = self.family.values().values()
        return means, others[0] if others else np.zeros(means.shape)

    def check(self, most: tuple[float, float]) -> None:
        if any(value is None for value in self.family.values().values()):
            return
        means, dispersions = self.moments()
        if means.max() / _SLACK > most[0] or (means * dispersions).max() / _SLACK > most[1]:
            raise ValueError("the stays are far longer than the data could show")
        _reach(means, dispersions, self.limit, 0)

    def logs(self, size: int) -> Array:
        return _count_logs(*self.moments(), self.limit, size)

    def longest_drawn(self, age: int) -> int:
        return _reach(*self.moments(), self.limit, age + 1)

    def usual(self) -> float:
        means, dispersions = self.moments()
        return (means + 6 * np.sqrt(means * (1 + means * dispersions))).max()

    def scales(self) -> tuple[float, float]:
        values = [*self.family.values().values(), None]
        mean, dispersion = (1.0 if value is None else value.max() for value in values[:2])
        return mean, dispersion

    def log_gains(self) -> Array:
        # Up to a dispersion of one, p is log-concave. Past it, p(n) is geometric times a factor
        # that falls from one, and stays above 1 / (n · dispersion).
        dispersions = self.moments()[1][:, 0]
        return np.where(dispersions > 1, np.log(np.maximum(dispersions, 1) * 2.0**32), 0.0)

    def values_like(self, guess: "Counts") -> dict[str, Array]:
        return dict(zip(self.family.values(), guess.moments(), strict=False))

    def _scores(self, lengths: Lengths) -> Array:
        """The derivatives of log p by the mean and by the dispersion."""
        (means, dispersions), n = self.moments(), np.arange(lengths.logs.shape[1])
        means, terms = np.maximum(means, 1e-100), n / (1 + dispersions * n)
        by_mean = n / (1 + dispersions * means)
        scores = np.array([by_mean / means, terms.cumsum(axis=1) - terms - by_mean * means])
        return scores - np.einsum("ikn,kn->ik", scores, np.exp(lengths.logs))[..., None]

    def gradient(self, lengths: Lengths, weights: Array) -> dict[str, Array]:
        slopes = np.einsum("ikn,kn->ik", self._scores(lengths), weights)[..., None]
        return dict(zip(self.family.values(), slopes, strict=False))

    def proposal(
        self, lengths: Lengths, weights: Array, free: Set[str], most: tuple[float, float]
    ) -> dict[str, Array]:
        """By Fisher's scoring: the top of a quadratic, within bounds on both parameters.

        That top lies where one of them has its free step or its bound, and the other the best step
        given that. Under truncation they are so correlated that two clipped steps may descend.
        """
        names, scores = [*self.family.values(), ""], self._scores(lengths)
        slopes = np.einsum("ikn,kn->ik", scores, weights)
        n_stays = np.maximum(weights, 0).sum(axis=1)
        information = np.einsum("ikn,jkn->ijk", scores * np.exp(lengths.logs), scores) * n_stays
        old, coupling = np.array(self.moments())[..., 0], information[0, 1]
        curvatures = information.diagonal().T * [[1], [1 + 1e-9]] + 1e-100
        is_free = [name in free for name in names[:2]]

        def bounded(i: int, step: Array, other: Array) -> Array:
            """The step of parameter i, where the other one will be `other`."""
            if i:
                low, room = 0.0, most[1] / np.maximum(other, 1)
            else:
                low = old[0] / _MOST_GROWTH
                room = np.minimum(most[0], most[1] / np.maximum(other, 1e-100))
            room = np.minimum(room, _MOST_GROWTH * old[i] + 1)
            return step.clip(low - old[i], np.maximum(room - old[i], 0)) * is_free[i]

        steps = np.empty((2, *old.shape))  # By which parameter goes first.
        for i, j in (0, 1), (1, 0):
            share = is_free[j] * coupling / curvatures[j]
            rest = np.maximum(curvatures[i] - share * coupling, 1e-100)
            steps[i, i] = bounded(i, (slopes[i] - share * slopes[j]) / rest, old[j])
            given = (slopes[j] - coupling * steps[i, i]) / curvatures[j]
            steps[i, j] = bounded(j, given, old[i] + steps[i, i])
        gains = (steps * (slopes - curvatures * steps / 2)).sum(1) - coupling * steps.prod(1)
        new = old + np.where(gains[0] > gains[1], steps[0], steps[1])
        return dict(zip(names[:-1], new[..., None], strict=False))


class Table(Durations):
    """A `Categorical`, with a probability for each length."""

    def check(self, most: tuple[float, float]) -> None:
        prior = checks.as_floats(self.family.emissionprob_prior, "emissionprob_prior")
        checks.require_non_negative(prior - 1, "emissionprob_prior - 1")
        if self.family.emissionprob is not None and not self._possible().any(axis=1).all():
            raise ValueError(f"a state has no stay of up to max_duration={self.limit} rows")

    def _possible(self) -> Array:
        return self.family.emissionprob[:, : self.limit]

    def logs(self, size: int) -> Array:
        return np.log(self._possible())

    def longest(self) -> int:
        return int(self._possible().nonzero()[1].max()) + 1

    def log_gains(self) -> Array:
        table = self.family.emissionprob[:, : self.longest()]
        with np.errstate(divide="ignore"):
            return 2 * (np.log(table.max(axis=1)) - np.log(table.min(axis=1))) + np.log(table.size)

    def barred_entries(self) -> dict[str, Array]:
        if not self.limit:
            return {}
        return {"emissionprob": np.indices(self.family.emissionprob.shape)[1] >= self.limit}

    def values_like(self, guess: Counts) -> dict[str, Array]:
        if (size := self.family.n_symbols or self.limit) is None:
            with np.errstate(under="ignore"):
                lasting = Lengths(guess, _reach(*guess.moments(), None, 0)).log_tables()[1]
            size = int(np.count_nonzero(lasting.max(axis=0) > math.log(_TAIL)))
        table = guess.probabilities(size) + DOUBT / size
        table[:, self.limit or size :] = 0
        return {"emissionprob": table / table.sum(axis=1, keepdims=True)}

    def with_prior(self, counts: Array) -> Array:
        table = self.family.emissionprob
        prior = checks.broadcast(self.family.emissionprob_prior, "the prior", table.shape)
        extra = ((prior - 1) * (table > 0))[:, : self.limit]
        counts = np.pad(counts, ((0, 0), (0, 0), (0, max(extra.shape[1] - counts.shape[2], 0))))
        counts[0, :, : extra.shape[1]] += extra
        return counts

    def gradient(self, lengths: Lengths, weights: Array) -> dict[str, Array]:
        table = self.family.emissionprob
        excess = weights - weights.sum(axis=1, keepdims=True) * np.exp(lengths.logs)
        return {"emissionprob": _with_width(excess, table.shape[1]) / np.where(table > 0, table, 1)}

    def proposal(
        self, lengths: Lengths, weights: Array, free: Set[str], most: tuple[float, float]
    ) -> dict[str, Array]:
        table = self.family.emissionprob
        return {"emissionprob": rebalanced(table, _with_width(weights, table.shape[1]))}


def rebalanced(probabilities: Array, weights: Array) -> Array:
    """Distributions in proportion to `weights`, after the least shift that makes those positive.

    They lie in a direction in which Σ `weights` log `probabilities` rises. Zeros stay zero.
    """
    ratios = np.divide(weights, probabilities, out=np.zeros_like(weights), where=probabilities > 0)
    shift = 2 * np.maximum(-ratios.min(axis=1, keepdims=True), 0)
    new = (ratios + shift) * probabilities
    totals = new.sum(axis=1, keepdims=True)
    return np.divide(new, totals, out=probabilities.copy(), where=totals > 1e-100)


def _reach(means: Array, dispersions: Array, limit: int | None, size: int) -> int:
    """The length of a table that leaves out nothing of S and G below `size`."""
    if limit is not None and limit <= max(size, 1024):
        return limit
    spread = means * dispersions
    bulk = max(size, float((means + 3 * np.sqrt(means * (1 + spread))).max())) + 1
    # From there on p falls at least by this ratio, which is monotone in n and ends at the second.
    ratio = np.maximum((means + spread * bulk) / (bulk + 1), spread) / (1 + spread)
    fall = -math.log(min(max(float(ratio.max()), 1e-10), 1 - 1e-15))
    needed = min(bulk + (_NEGLIGIBLE - 2 * math.log(min(fall, 1))) / fall + 1, limit or math.inf)
    if not needed <= _LONGEST + 2 * size:
        raise ValueError(
            f"durations allows stays of over {_LONGEST:,} rows, which is the limit. Give shorter "
            "ones, or a max_duration"
        )
    return int(needed)


def _count_logs(means: Array, dispersions: Array, limit: int | None, size: int) -> Array:
    """log p up to a constant, from the ratios of neighbours."""
    n = np.arange(_reach(means, dispersions, limit, size) - 1)
    steps = np.log(means / (1 + dispersions * means) * (1 + dispersions * n) / (n + 1))
    logs = np.zeros((len(means), len(n) + 1))
    for own, row in zip(steps, logs, strict=True):  # Outward from the mode, to round least there.
        mode = np.count_nonzero(own > 0)
        row[mode + 1 :], row[:mode] = own[mode:].cumsum(), -own[:mode][::-1].cumsum()[::-1]
    return logs


def _log_sum(logs: Array) -> Array:
    top = np.maximum(logs.max(axis=1, keepdims=True), -1e300)
    with np.errstate(divide="ignore", under="ignore"):
        return top + np.log(np.exp(logs - top).sum(axis=1, keepdims=True))


def _with_width(table: Array, width: int) -> Array:
    return np.pad(table[:, :width], ((0, 0), (0, max(width - table.shape[1], 0))))
