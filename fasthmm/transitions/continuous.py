"""A chain that runs in continuous time, and is seen at irregular times."""

import copy
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fasthmm._data import checks
from fasthmm._data.covariates import (
    Columns,
    CovariateReader,
    Covariates,
    read_keys,
    transition_inputs,
)
from fasthmm._engine import Chain, Statistics
from fasthmm._model.basis import Basis
from fasthmm._model.chain import Transitions
from fasthmm._model.part import Parameter
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array, ArrayLike, Values
from fasthmm.transitions import _by_row
from fasthmm.transitions._exponential import (
    FIRST_COVARIATE,
    FUTURE,
    GAP,
    IN_NONE,
    LARGEST_EFFECT,
    MISSING,
    OBSERVED,
    SEEN,
    ContinuousChain,
    ContinuousMatrices,
    Generator,
)
from fasthmm.transitions._stationary import stationary_distribution

RATES = Parameter("rates", "t", "non-negative", (0, 1))
SLOPES = Parameter("rate_slopes", "t", "real", (0, 1))
BASELINE = Parameter("baseline", "t", "real", ())
MOST_STATES = 64  # Each row takes the exponential of a dense matrix.
_LONGEST_STEP, _MOST_HALVINGS = 3.0, 20  # Of Newton's method, in the log rate of any row.


@dataclass(eq=False)
class ContinuousTime(Transitions):
    """A chain that may jump at any time, so that it passes between rows by expm(Q Δt).

    Parameters
    ----------
    time : str or int
        The column of `covariates` that has each row's time: numbers in any unit, or dates, whose
        unit is the day.
    allowed : array-like of shape (K, K), optional
        True where a direct jump from the row's state to the column's is possible. The diagonal is
        ignored. By default all are, except out of the `exact` states.
    exact : sequence of int, or dict
        Absorbing states whose entry is seen at its exact time, as deaths are. The emissions must
        tell their rows from all others, unless a dict gives each state a column of `covariates`
        that is true at its rows.
    on : sequence of str or int
        Columns of `covariates` in which the log rates are linear. Each keeps its value from one row
        until the next.
    rates : array-like of shape (K, K), optional
        The generator Q, in jumps per unit of time, at the `baseline` covariates. Its diagonal is
        ignored, and a fit leaves there minus the sum of the others.
    rate_slopes : array-like of shape (K, K, C), optional
        The log hazard ratios for a unit of each covariate.
    baseline : array-like of shape (C,), optional
        The covariates at which `rates` holds. It is zero where `rate_slopes` is given, and a fit
        otherwise takes their means.

    Attributes
    ----------
    terms : tuple of str
        What the slopes of the fit stand for, such as "age" and "site[north]".
    rank : int
        How many of those were neither constant nor collinear.
    dated : bool
        Whether the fit's times were dates.

    Examples
    --------
    >>> from fasthmm.emissions import Categorical
    >>> from fasthmm.transitions import ContinuousTime
    >>> model = fasthmm.HMM(2, Categorical(), transitions=ContinuousTime(time=0))
    >>> seen, years = [0, 0, 0, 0, 1, 1, 1, 0], [0, 0.5, 2, 2.1, 4, 4.5, 5, 8]
    >>> model.fit(seen, states=seen, covariates=years).transitions_.rates.round(1)
    array([[-0.3,  0.3],
           [ 0.4, -0.4]])
    """

    time: str | int = "time"
    allowed: ArrayLike | None = None
    exact: Sequence[int] | Mapping[int, str | int] = ()
    on: Sequence[str | int] = ()
    rates: Values = None
    rate_slopes: Values = None
    baseline: Values = None
    rank: int | None = field(default=None, init=False, repr=False)
    dated: bool | None = field(default=None, init=False, repr=False)

    closed_form = False  # Known states at the rows do not tell what happened between them.
    _possible: Array = field(init=False, repr=False)
    _exact: Array = field(init=False, repr=False)
    _typical_gap: float = field(init=False, repr=False)
    _whiten: Array = field(init=False, repr=False)

    def matrix(self, dt: ArrayLike, covariates: ArrayLike | None = None) -> Array:
        """Compute the probability of each state after an interval, from each state.

        Parameters
        ----------
        dt : float or array-like
            The length of the interval, or of several, in the unit of the times.
        covariates : array-like of shape (C,), optional
            Their values throughout, in the order of the slopes. By default they are `baseline`.

        Returns
        -------
        ndarray of shape (K, K)
            expm(Q dt), after the axes of `dt` if it has any.

        Examples
        --------
        >>> from fasthmm.transitions import ContinuousTime
        >>> ContinuousTime(rates=[[-0.1, 0.1], [0, 0]]).matrix(10).round(3)
        array([[0.368, 0.632],
               [0.   , 1.   ]])
        """
        if self.rates is None:
            raise ValueError("rates is not set: use transitions_ of a fitted model, or set it")
        part = self.checked(n_states := len(np.atleast_1d(checks.as_floats(self.rates, "rates"))))
        if self._varies and part.rate_slopes is None:
            raise ValueError(
                "rate_slopes is not set: use transitions_ of a fitted model, or set it"
            )
        if np.asarray(dt).dtype.kind in "mM":
            raise ValueError("dt must be a number, which counts days if the times are dates")
        gaps, held = checks.as_floats(dt, "dt"), part._baseline
        checks.require_non_negative(gaps, "dt")
        checks.require_result_fits(gaps.size, n_states**2, "the matrices")
        if covariates is not None:
            held = np.atleast_1d(checks.as_floats(covariates, "covariates"))
            checks.require_shape(held, "covariates", part._baseline.shape, "(slopes,)")
            checks.require_between(held, "covariates", "finite")
        inputs = np.empty((gaps.size, FIRST_COVARIATE + len(held)))
        inputs[:, GAP], inputs[:, SEEN], inputs[:, FIRST_COVARIATE:] = gaps.ravel(), FUTURE, held
        return part.matrices(inputs).reshape(*gaps.shape, n_states, n_states)

    @property
    def _varies(self) -> bool:
        return not (type(self.on) is tuple and not self.on) and bool(read_keys(self.on, "on"))

    @property
    def _baseline(self) -> Array:
        return self.baseline if self._varies else np.empty(0)

    @property
    def is_recordable(self) -> bool:  # type: ignore[override]
        return not self._varies

    def parameters(self) -> tuple[Parameter, ...]:
        return (RATES, SLOPES, BASELINE) if self._varies else (RATES,)

    def values(self) -> dict[str, Any]:
        """With zeros on the diagonal of `rates`, which is no parameter."""
        values, rates = super().values(), self.rates
        if type(rates) is np.ndarray and rates.ndim == 2 and np.count_nonzero(rates.diagonal()):
            values[RATES.name] = np.where(np.eye(*rates.shape) > 0, 0, rates)
        return values

    def covariate_keys(self) -> tuple[str | int, ...]:
        if len(time := read_keys(self.time, "time")) != 1:
            raise ValueError(f"time must name one column of covariates, but is {self.time!r}")
        marks = list(self.exact.values()) if isinstance(self.exact, Mapping) else ()
        return time + read_keys(self.on, "on") + read_keys(marks, "exact")

    def refers_to_covariates(self) -> bool:
        return self.rate_slopes is not None

    def read(self, reader: CovariateReader) -> Columns:
        time, keys = self.covariate_keys()[0], read_keys(self.on, "on")
        (gaps, is_dated), (values, names) = reader.gaps(time), reader.numbers(keys, "departures")
        if is_dated and self.dated is False:
            raise ValueError(
                f"column {time!r} of covariates has dates, but the model was fitted on numbers, "
                "whose unit it does not know"
            )
        unit = "days" if is_dated else "time"
        return Columns(np.column_stack([gaps, self._seen(reader), values]), (unit, "seen", *names))

    def _seen(self, reader: CovariateReader) -> Array:
        """The column `SEEN`."""
        if (is_observed := reader.observed_rows()) is None:
            return np.full(reader.bounds[-1], FUTURE)
        if not isinstance(self.exact, Mapping):
            return np.where(is_observed, OBSERVED, MISSING)
        seen = np.full(len(is_observed), IN_NONE)
        for state, key in self.exact.items():
            marks = reader.numbers([key], "all").values
            if marks.shape[1] > 1 or not ((marks == 0) | (marks == (seen < 0)[:, None])).all():
                raise ValueError(
                    f"column {key!r} of covariates must hold Booleans, or 0 and 1, and mark no row "
                    "that another exact state has"
                )
            if marks[firsts := reader.first_rows, 0].any():
                raise ValueError(
                    f"column {key!r} of covariates marks row {firsts[marks[firsts, 0].argmax()]}, "
                    "but a sequence cannot begin in an exact state"
                )
            seen[marks[:, 0] == 1] = state
        return seen

    def checked(self, n_states: int) -> Self:
        if n_states > MOST_STATES:
            raise ValueError(
                f"ContinuousTime allows up to {MOST_STATES} states, but n_components is {n_states}"
            )
        new, shape = self.structured(n_states).replace(), (n_states, n_states)
        new._exact, new._possible = self._structure(n_states)
        if self.rates is not None:
            rates = checks.as_floats(self.rates, "rates")
            checks.require_shape(rates, "rates", shape, "(n_components, n_components)")
            new.rates = np.where(np.eye(n_states, dtype=bool), 0.0, rates)
            checks.require_non_negative(new.rates, "rates", "non-negative and below 1e150", 1e150)
            if (barred := new.rates * ~new._possible).any():
                i, j = np.argwhere(barred)[0]
                raise ValueError(
                    f"rates[{i}, {j}] is {rates[i, j]}, but allowed or exact rules that jump out"
                )
        if not self._varies:
            if self.rate_slopes is not None or self.baseline is not None:
                raise ValueError("rate_slopes or baseline is set, but `on` names no covariates")
            return new
        if new.baseline is not None:
            new.baseline = BASELINE.checked(new.baseline, n_states).reshape(-1)
        if new.rate_slopes is not None:
            new.rate_slopes = SLOPES.checked(new.rate_slopes, n_states)
            meaning = "(n_components, n_components, covariates)"
            checks.require_shape(
                new.rate_slopes, SLOPES.name, (*shape, len(new._baseline)), meaning
            )
        return new

    def _structure(self, n_states: int) -> tuple[Array, Array]:
        """The exact states, and the mask of possible jumps."""
        states = list(self.exact) if isinstance(self.exact, Mapping) else self.exact
        exact = [checks.read_count(state, "exact", 0) for state in np.ravel(states).tolist()]
        if max(exact, default=0) >= n_states or len(set(exact)) == n_states:
            raise ValueError(
                f"exact must list some of the states below {n_states}, but is {self.exact!r}"
            )
        possible = ~np.eye(n_states, dtype=bool)
        if self.allowed is None:
            possible[exact] = False
        else:
            allowed = checks.as_floats(self.allowed, "allowed")
            checks.require_shape(allowed, "allowed", possible.shape, "(n_components, n_components)")
            if not ((allowed == 0) | (allowed == 1))[possible].all():
                raise ValueError("allowed must hold Booleans, or 0 and 1. Give rates as `rates`")
            possible &= allowed == 1
        for state in exact:
            if possible[state].any():
                raise ValueError(
                    f"the exact state {state} must be absorbing, but allowed leaves it"
                )
        return np.array(sorted(set(exact)), np.int64), possible

    def structured(self, n_states: int) -> Self:
        if self.baseline is None and self.rate_slopes is not None:
            return self.replace(baseline=np.zeros(np.shape(self.rate_slopes)[-1:]))
        return self

    def prepare(self, n_states: int, covariates: Covariates | None) -> Self:
        inputs = self._required(transition_inputs(covariates))
        assert covariates is not None
        if not len(gaps := inputs[inputs[:, GAP] > 0, GAP]) and n_states > 1:
            raise ValueError("no time passes within any sequence, so the data cannot tell rates")
        unit, _, *terms = covariates.transition_names
        typical = float(np.median(gaps[:: len(gaps) // 4096 + 1])) if len(gaps) else 1.0
        new = self.replace(_typical_gap=typical, dated=unit == "days")
        if not self._varies:
            return new
        basis = Basis.of(inputs[:, FIRST_COVARIATE:])
        return new.replace(
            baseline=basis.centre if self.baseline is None else self.baseline,
            terms=tuple(terms),
            rank=int(basis.varying.sum()),
            _whiten=basis.whiten[:, basis.varying],
        )

    def exact_states(self) -> Array:
        return self._exact

    def relies_on_emissions(self) -> bool:
        return len(self._exact) > 0 and not isinstance(self.exact, Mapping)

    def lacks_matrix(self) -> bool:
        return self.rates is None

    def support(self) -> Array:
        return self._possible if self.rates is None else self.rates > 0

    def filled(self, transmat: Array | None) -> Self:
        """Unset rates keep each state over a typical gap about as often as `transmat` does."""
        new = self.replace()
        if self.rates is None:
            assert transmat is not None
            leaving = (1 - transmat.diagonal()).clip(1e-12, 1 - 1e-3)
            speeds = -np.log1p(-leaving) / leaving / self._typical_gap
            new.rates = transmat * speeds[:, None] * self._possible
        if self._varies and self.rate_slopes is None:
            new.rate_slopes = np.zeros((*new.rates.shape, len(self.baseline)))
        return new

    def restarted(self, entries: Array) -> Self:
        if self.rate_slopes is None:
            return self
        return self.replace(rate_slopes=np.where(entries[..., None], 0.0, self.rate_slopes))

    def fitted(self) -> Self:
        new = super().fitted()
        np.fill_diagonal(new.rates, 0 - new.rates.sum(axis=1))
        return copy.deepcopy(new)  # Or an edit of `allowed` would reach the fitted model too.

    def states_are_alike(self) -> bool:
        return int(self._possible.sum()) == self._possible.size - len(self._possible)

    def take_states(self, states: Array) -> Self:
        new = super().take_states(states)
        new.rates = np.where(np.eye(len(states), dtype=bool), 0.0, new.rates)
        new.allowed = None if self.allowed is None else self._possible[np.ix_(states, states)]
        if len(self._exact):
            exact, given = np.flatnonzero(np.isin(states, self._exact)).tolist(), self.exact
            new.exact = (
                {k: given[states[k]] for k in exact} if isinstance(given, Mapping) else exact
            )
        new._exact, new._possible = new._structure(len(states))
        return new

    def count_free(self, free: Set[str]) -> dict[str, int]:
        n_rates, width = int(np.count_nonzero(self.rates * self._possible)), len(self._baseline)
        n_slopes = n_rates * (width if self.rank is None else min(self.rank, width))
        counts = {RATES.name: n_rates, SLOPES.name: n_slopes, BASELINE.name: 0}
        return {p.name: counts[p.name] for p in self.parameters() if p.name in free}

    def barred_entries(self) -> dict[str, Array]:
        return {RATES.name: ~self._structure(len(self.rates))[1]}

    def held_entries(self) -> dict[str, Array]:
        held = self.barred_entries()
        if self._varies:
            shape = (*self._possible.shape, len(self.baseline))
            held[SLOPES.name] = np.broadcast_to(~self._possible[..., None], shape)
            held[BASELINE.name] = np.ones(len(self.baseline), bool)
        return held

    def last_axes(self) -> dict[str, Any]:
        return {} if self.terms is None else dict.fromkeys((SLOPES.name, BASELINE.name), self.terms)

    def _required(self, inputs: Array | None) -> Array:
        if inputs is None:
            raise ValueError(f"covariates are required, for the times in column {self.time!r}")
        width = inputs.shape[1] - FIRST_COVARIATE
        if self.baseline is not None and width != len(self.baseline):
            raise ValueError(
                f"`on` gives {width} columns of covariates, but rate_slopes and baseline have "
                f"{len(self.baseline)}"
            )
        return inputs

    def _generator(self) -> Generator:
        slopes = self.rate_slopes if self._varies else np.empty((*self.rates.shape, 0))
        return Generator.of(self.rates, slopes, self._baseline, self._exact)

    def matrices(self, covariates: Array | None) -> Array:
        inputs = self._required(covariates)
        return ContinuousMatrices(self._generator(), inputs).stacked()

    def chain(self, covariates: Array | None) -> Chain:
        inputs = self._required(covariates)
        return ContinuousChain(self._generator(), inputs)

    def require_probabilities(self, what: str) -> None:
        if len(self._exact):
            raise ValueError(
                f"{what} takes the times of the rows as given, but entering an exact state decides "
                "the time of its row. With exact=(), a row shows whether it was entered by then"
            )

    def walk(self, covariates: Array | None, uniforms: Array, path: Array) -> None:
        self.require_probabilities("sampling")
        _by_row.walk(self.matrices, len(self.rates), self._required(covariates), uniforms, path)

    def equilibrium(self) -> Array:
        raise ValueError("stationary=True does not suit ContinuousTime: fit or set startprob_")

    def long_run_shares(
        self, startprob: Array | None, unseen: Array | None, covariates: Array | None
    ) -> Array:
        """At one row of `covariates`, or else at the baseline."""
        rates = self.rates
        if covariates is not None and self._varies:
            offsets = self._required(covariates)[0, FIRST_COVARIATE:] - self.baseline
            rates = rates * _ratios((self.rate_slopes * offsets).sum(axis=2))
        matrix = rates / (2 * rates.sum(axis=1).max() or 1.0)
        return stationary_distribution(matrix + np.diag(1 - matrix.sum(axis=1)), startprob)

    def tables(self, start: Array) -> Iterator[tuple[str, Sequence[str], Array]]:
        leaving, targets = self.rates.sum(axis=1), [f"to {k}" for k in range(len(start))]
        where = " at the baseline" if self._varies else ""
        with np.errstate(divide="ignore"):
            columns = np.column_stack([start, 1 / leaving, self.long_run_shares(start, None, None)])
        yield "States" + where, ["start", "expected dwell", "stationary share"], columns
        unit = "day" if self.dated else f"unit of {self.time!r}"
        yield f"Rates per {unit}{where}", targets, self.rates - np.diag(leaving)
        for at, value in enumerate(self._baseline):
            name = self.terms[at] if self.terms and at < len(self.terms) else at
            title = f"Log hazard ratios of {name}, whose baseline is {value:.4g}"
            yield title, targets, self.rate_slopes[:, :, at] * self._possible

    def m_step(self, statistics: Statistics, free: Set[str]) -> Self:
        """A rate is its jumps over the time at risk. Slopes take a step of Newton's method."""
        if not self._varies:
            if RATES.name not in free:
                return self
            rates = np.empty(self.rates.shape)
            _estimate(self.rates, statistics["jumps"], statistics["durations"], rates)
            return self.replace(rates=rates)
        rates, slopes = self.rates.copy(), self.rate_slopes.copy()
        offsets, durations = _rows(statistics)
        whitened = np.einsum("ct,cz->zt", offsets, self._whiten)
        for i, j in np.argwhere(rates > 0):
            jumps = statistics["jumps"][i, j]
            at_risk = _at_risk(slopes[i, j], offsets, durations[i])
            if SLOPES.name in free and jumps > 0:
                moments = np.einsum("c,cz->z", statistics["moments"][i, j], self._whiten)
                rate = None if RATES.name in free else rates[i, j]
                step = _newton_step(whitened, at_risk, jumps, moments, rate)
                slopes[i, j] += np.einsum("cz,z->c", self._whiten, step)
                at_risk = _at_risk(slopes[i, j], offsets, durations[i])
            if RATES.name in free and (exposure := at_risk.sum()) > 0:
                rates[i, j] = jumps / exposure
        return self.replace(rates=rates, rate_slopes=slopes)

    def q_function(self, statistics: Statistics) -> tuple[float, dict[str, Array]]:
        rates, jumps, gradient = self.rates, statistics["jumps"], {}
        is_positive = rates > 0
        value = (jumps * np.log(np.where(is_positive, rates, 1.0))).sum()
        if self._varies:
            (offsets, durations), moments = _rows(statistics), statistics["moments"].copy()
            value += (moments * self.rate_slopes).sum()
            exposures = np.zeros(rates.shape)
            for i, j in np.argwhere(self._possible):
                at_risk = _at_risk(self.rate_slopes[i, j], offsets, durations[i])
                exposures[i, j] = at_risk.sum()
                moments[i, j] -= rates[i, j] * np.einsum("ct,t->c", offsets, at_risk)
            gradient = {SLOPES.name: moments, BASELINE.name: np.zeros(len(self.baseline))}
        else:
            exposures = statistics["durations"][:, None] * self._possible
        gradient[RATES.name] = jumps / np.where(is_positive, rates, 1.0) - exposures
        return float(value - (rates * exposures).sum()), gradient


@kernel
def _estimate(rates: Array, jumps: Array, durations: Array, out: Array) -> None:
    """A state that was never held keeps its rates."""
    for i in range(len(out)):
        for j in range(len(out)):
            out[i, j] = jumps[i, j] / durations[i] if durations[i] > 0 else rates[i, j]


def _rows(statistics: Statistics) -> tuple[Array, ...]:
    """Each row's covariates less the baseline, as `(C, T)`, and its time in each state."""
    by_kind = zip(*statistics["departures"].blocks, strict=True)
    joined = (np.concatenate(blocks).transpose(1, 0, 2) for blocks in by_kind)
    return tuple(each.reshape(len(each), -1) for each in joined)


def _ratios(effects: Array) -> Array:
    return np.exp(effects.clip(-LARGEST_EFFECT, LARGEST_EFFECT))


def _at_risk(slopes: Array, offsets: Array, durations: Array) -> Array:
    return durations * _ratios(np.einsum("c,ct->t", slopes, offsets))


def _newton_step(
    covariates: Array, at_risk: Array, jumps: float, moments: Array, rate: float | None
) -> Array:
    """A change of the slopes of a Poisson regression that gains, at this `rate` or the best one."""
    if not (exposure := at_risk.sum()) > 0 or not len(covariates):
        return np.zeros(len(covariates))
    shares, expected = at_risk / exposure, jumps if rate is None else rate * exposure
    mean = np.einsum("zt,t->z", covariates, shares)
    spread = covariates - mean[:, None] if rate is None else covariates
    information = np.einsum("yt,zt->yz", spread * shares, spread)
    information += 1e-10 * np.eye(len(mean))  # These covariates have a variance of one.
    step = np.linalg.solve(information, moments / expected - mean)
    effects = np.einsum("z,zt->t", step, covariates)
    length = min(_LONGEST_STEP / (abs(effects).max() or 1.0), 1.0)
    for _ in range(_MOST_HALVINGS):
        growth = (shares * np.expm1(length * effects)).sum()
        if length * (step * moments).sum() >= expected * (
            np.log1p(growth) if rate is None else growth
        ):
            return length * step
        length /= 2
    return np.zeros(len(step))
