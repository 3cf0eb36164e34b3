"""Real vectors with heavy tails: a multivariate Student's t in each state."""

import math
import sys
from collections.abc import Set
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fasthmm._data import Dataset, checks
from fasthmm._docstrings import shared_parameters
from fasthmm._engine import Likelihoods, Statistics, Window
from fasthmm._kernels.dirichlet import NO_WEIGHT
from fasthmm._model.part import Parameter
from fasthmm._simd import recordable
from fasthmm._simd.elementary import log
from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.rows import indices, take
from fasthmm._simd.vectors import (
    dot,
    flush_subnormals,
    load,
    maximum,
    minimum,
    restore_mode,
    splat,
    store,
    total,
    where,
)
from fasthmm._typing import Array, Values
from fasthmm.emissions._normal import floors
from fasthmm.emissions._normal.density import NormalLikelihoods
from fasthmm.emissions._normal.matrices import whiten
from fasthmm.emissions._normal.moments import Moments
from fasthmm.emissions._normal.rows import count_seen
from fasthmm.emissions.gaussian import AroundGaussian

_LOCATIONS, _DOFS = Parameter("locations", "m", "real"), Parameter("dofs", "d", "positive")
_DISPERSIONS = {
    "diag": Parameter("dispersions", "c", "positive"),
    "full": Parameter("dispersions", "c", "covariance"),
}
_FIRST_DOFS = 8.0
_LARGEST = sys.float_info.max
# Weighted sums of 1, b, b², b³, log(1 + q), and of the `_log_sizes` under which they were taken.
_N_TAIL_SUMS = 6
_FEWEST_DOFS, _MOST_DOFS = 0.5, 1e4
_REACH = 4.0  # The factor by which the degrees of freedom may change in one step.
_LOG_TWO = math.log(2)  # The scale may halve or double.
_GOLDEN = (math.sqrt(5) - 1) / 2


@shared_parameters
@dataclass(eq=False)
class StudentT(AroundGaussian):
    """Real vectors with heavy tails: a multivariate Student's t in each state.

    With n degrees of freedom, the density is Γ((n + D) / 2) / (Γ(n / 2) √det(n π Σ)) times
    (1 + q / n)^(-(n + D) / 2), where q = (x - μ)ᵀ Σ⁻¹ (x - μ) for the location μ and the
    dispersion Σ. The covariance is n / (n - 2) times Σ.

    Parameters
    ----------
    locations : array-like of shape (K, D), optional
        Each state's centre. Its letter in `params` is m.
    dispersions : array-like of shape (K, D) or (K, D, D), optional
        Squared scales if "diag", and matrices if "full", with the letter c.
    dofs : array-like of shape (K,), optional
        The degrees of freedom, with the letter d. In the thousands, a state is as good as normal.
    covariance_type : {"diag", "full"}, default "diag"
        The form of `dispersions`.
    min_covar : float, optional
        A fixed floor on the dispersions. By default the floor follows the data.

    Examples
    --------
    >>> from fasthmm.emissions import StudentT
    >>> X = np.random.default_rng(0).standard_t(3, 2000) + 10 * (np.arange(2000) // 50 % 2)
    >>> model = fasthmm.HMM(2, StudentT(), random_state=0).fit(X)
    >>> sorted(round(centre) for centre in model.emission_.locations[:, 0])
    [0, 10]
    >>> bool(model.emission_.dofs.max() < 5)
    True
    """

    locations: Values = None
    dispersions: Values = None
    dofs: Values = None
    covariance_type: str = "diag"
    min_covar: float | None = None

    closed_form, unbounded, is_recordable = False, True, True

    def parameters(self) -> tuple[Parameter, ...]:
        if self.covariance_type not in ("diag", "full"):
            raise ValueError(
                f"covariance_type must be 'diag' or 'full', but is {self.covariance_type!r}"
            )
        return _LOCATIONS, _DISPERSIONS[self.covariance_type], _DOFS

    def _means_and_covars(self) -> tuple[Any, Any]:
        return self.locations, self.dispersions

    def checked(self, n_states: int) -> Self:
        family = super().checked(n_states)
        size, n_axes = family.n_columns() or 0, 1 + (self.covariance_type == "full")
        for name, n_features in (("locations", 1), ("dispersions", n_axes), ("dofs", 0)):
            if (value := getattr(family, name)) is not None:
                meaning = f"(n_components{', n_features' * n_features or ','})"
                checks.require_shape(value, name + "_", (n_states, *[size] * n_features), meaning)
        if family.dispersions is not None and self.covariance_type == "full":
            whiten(family.dispersions, "dispersions_")
        return family

    def initialize(self, n_states: int, data: Dataset, rng: np.random.Generator) -> Self:
        # Outliers can be far enough to leave the mean and variance saying nothing of the rest.
        columns = np.sort(data.values.astype(np.float64), axis=0)
        last = (columns == columns).sum(axis=0, keepdims=True) - 1
        low, high = (np.take_along_axis(columns, i, 0) for i in (last // 50, last - last // 50))
        winsorised = Dataset(np.clip(columns, low, high), data.bounds, data.schema)
        normal = self.as_normal().initialize(n_states, winsorised, rng)
        dofs = np.full(n_states, _FIRST_DOFS)
        return self.replace(locations=normal.means, dispersions=normal.covars, dofs=dofs)

    def likelihoods(self, data: Dataset) -> Likelihoods:
        return StudentLikelihoods(self.as_normal().likelihoods(data), self.dofs)

    def m_step(self, sums: Statistics, free: Set[str]) -> Self:
        moments, old = sums["moments"], self.locations
        normal = self.as_normal().m_step(sums, {"means"} if "locations" in free else set())
        scatters = moments.scatter_about(old), moments.scatter_about(normal.means)
        new = recordable.copy(normal.means)
        return self._better_step(sums, free, normal.means, *scatters, old, new).replace(
            locations=new
        )

    def _better_step(
        self,
        sums: Statistics,
        free: Set[str],
        centres: Array,
        old_scatter: Array,
        scatter: Array,
        old_locations: Array,
        locations: Array,
    ) -> Self:
        """Each state takes the step that is sure to gain more: EM's, or that of `best_tails`.

        EM's has moved whatever gives the `locations`, which leaves `scatter` about the `centres`.
        States that take the other step get their `old_locations` back, in place.
        """
        counts, old = sums["counts"], self.dispersions
        normal, resize = self.as_normal().replace(means=centres), np.zeros(len(old), bool)
        if "dispersions" in free:
            normal = normal.m_step({"moments": Moments.of(counts, centres, scatter)}, {"covars"})
            floor = floors.shared_floors(self.locations, self._floor, len(old))
            resize = floors.clear_of_floor(_with_three_axes(old), floor)
        before = _deviances(old, counts, old_scatter)
        after = _deviances(normal.covars, counts, scatter)
        tails = best_tails(sums["tails"], old, self.dofs, "dofs" in free, resize)
        dispersions, dofs = recordable.copy(normal.covars), recordable.copy(self.dofs)
        _take_better_step(
            before,
            after,
            tails,
            old_locations.reshape(len(old), -1),
            _with_three_axes(old),
            locations.reshape(len(old), -1),
            _with_three_axes(dispersions),
            dofs,
        )
        return self.replace(dispersions=dispersions, dofs=dofs)

    def q_function(self, sums: Statistics) -> tuple[float, dict[str, Array]]:
        """That of EM on a row's hidden precision u. `m_step` may find a step that gains more."""
        from scipy.special import digamma, gammaln

        value, slopes = self.as_normal()._q_of_moments(sums["moments"], sums["counts"])
        counts, first, _, _, logs, _ = np.moveaxis(sums["tails"], 2, 0)
        sizes, damped = np.arange(counts.shape[1]), counts - first
        # With s columns, u has the mean (1 + s / dofs)(1 - b). The moments have summed that up,
        # and so tell under which dofs the sums were taken.
        n_columns = sizes[-1] if self.covariance_type == "full" else sizes
        added = sums["moments"].count.sum(axis=1) - (n_columns * damped).sum(axis=1)
        inverse = added / np.maximum((n_columns * sizes * damped).sum(axis=1), NO_WEIGHT)
        inverse = np.maximum(inverse, NO_WEIGHT)[:, None]
        shapes, boosts = (1 / inverse + sizes) / 2, sizes * inverse
        jensen = np.log(shapes) - digamma(shapes) - np.log1p(boosts)
        spread = (boosts * damped - first + logs + counts * jensen).sum(axis=1)  # Σ u - log u - 1
        n_rows, halves = counts.sum(axis=1), self.dofs / 2
        of_dofs = n_rows * (halves * (np.log(halves) - 1) - gammaln(halves)) - halves * spread
        return value + float(of_dofs.sum()), {
            "locations": slopes["means"],
            "dispersions": slopes["covars"],
            "dofs": (n_rows * (np.log(halves) - digamma(halves)) - spread) / 2,
        }

    def sample(self, states: Array, rng: np.random.Generator) -> Array:
        noise = self.as_normal().replace(means=0 * self.locations).sample(states, rng)
        halves = self.dofs.take(states) / 2
        noise *= np.sqrt(halves / rng.standard_gamma(halves))[:, None]
        return noise + self.locations.take(states, axis=0)

    def mean(self) -> Array:
        """The locations, which are the means wherever there are any: above 1 degree of freedom.

        Returns
        -------
        ndarray of shape (K, D)

        Examples
        --------
        >>> from fasthmm.emissions import StudentT
        >>> StudentT([[2.0]], [[1.0]], [0.5]).checked(1).mean()
        array([[2.]])
        """
        return self.locations.copy()

    def cdf(self, values: Array) -> Array:
        from scipy.special import stdtr

        scales = np.sqrt(self.as_normal().variances())
        return stdtr(self.dofs[:, None], (values[:, None] - self.locations) / scales)


def _deviances(dispersions: Array, counts: Array, scatter: Array) -> Array:
    """Minus twice what EM's step for the locations and dispersions maximises, for each state."""
    factors = _with_three_axes(dispersions)
    factors = whiten(factors) if factors.shape[2] > 1 else factors
    _find_deviances(factors, counts, scatter, deviances := np.empty(len(counts)))
    return deviances


@kernel
def _find_deviances(factors: Array, counts: Array, scatter: Array, deviances: Array) -> None:
    """N log det Σ + tr(Σ⁻¹ S), where `factors` are variances or else whiteners."""
    n_states, size, width = factors.shape
    for k in range(n_states):
        deviances[k] = 0.0
        for i in range(size):
            row = factors[k, i]
            if width == 1:
                deviances[k] += counts[k, i] * math.log(row[0]) + scatter[k, i, 0] / row[0]
                continue
            deviances[k] -= 2 * counts[k, i] * math.log(row[i])
            for j in range(i + 1):
                deviances[k] += row[j] * dot(scatter[k, j], 0, row, 0, i + 1)


@kernel
def _take_better_step(
    before: Array,
    after: Array,
    tails: Array,
    old_locations: Array,
    old_dispersions: Array,
    locations: Array,
    dispersions: Array,
    dofs: Array,
) -> None:
    """The last three come in as EM's step, whose deviances are `before` and `after`."""
    for k in range(len(dofs)):
        if tails[2, k] > 0 and tails[2, k] > (before[k] - after[k]) / 2:
            dofs[k] = tails[0, k]
            for i in range(locations.shape[1]):
                locations[k, i] = old_locations[k, i]
            for i in range(dispersions.shape[1]):
                for j in range(dispersions.shape[2]):
                    dispersions[k, i, j] = tails[1, k] * old_dispersions[k, i, j]


@dataclass(slots=True)
class _Rows:
    """A window's data, and then what `log_density` finds of each row in each state."""

    of_normal: Any  # What the normal likelihoods have read.
    x: Array
    seen: Array | None = None  # How many columns each row has, if any are missing.
    zeros: Any = None  # With the gaps of `x`.
    excess: Any = None  # The squared Mahalanobis distance over the degrees of freedom.
    logs: Any = None  # log(1 + excess)


class StudentLikelihoods(Likelihoods):
    """Its sums are "moments", in which far rows weigh less, their plain "counts", and "tails".

    "tails" is `[state, columns seen, sum]`, with the sums that `best_tails` describes.
    """

    def __init__(self, normal: NormalLikelihoods, dofs: Array) -> None:
        self.normal, self.dofs, self.peaks = normal, dofs, normal.peaks()
        self.log_ratios = np.zeros(((size := normal.means.shape[1]) + 1, len(dofs)))
        _find_log_ratios(dofs, 1 if normal.has_missing else size, self.log_ratios)
        self.width, self.cost = normal.width + 3 * len(dofs), normal.cost + 1.5 * len(dofs)
        self.n_statistics = normal.n_statistics + (_N_TAIL_SUMS + 1) * self.log_ratios.size
        if normal.has_missing:
            origins = np.zeros(normal.means.shape)
            self.centred = NormalLikelihoods(
                origins, normal.covars, normal.values, True, normal.factors
            )
            self.width, self.cost = 2 * self.width, self.cost + normal.cost

    def read(self, window: Window) -> _Rows:
        x = self.normal.values_in(read := self.normal.read(window))
        if not self.normal.has_missing:
            return _Rows(read, x)
        return _Rows(read, x, count_seen(window, x), np.multiply(x, 0, window.take(*x.shape)))

    def log_density(self, window: Window, observed: _Rows, out: Array) -> None:
        n_states, row_peaks = len(self.dofs), None
        observed.excess, observed.logs = window.buffer(n_states), window.buffer(n_states)
        self.normal.log_density(window, observed.of_normal, observed.excess)
        if self.normal.has_missing:
            self.centred.log_density(window, observed.zeros, row_peaks := window.buffer(n_states))
        _find_excess(self.peaks, row_peaks, self.dofs, observed.excess, observed.logs)
        _densities(
            self.peaks, row_peaks, observed.seen, self.log_ratios, self.dofs, observed.logs, out
        )

    def new_statistics(self) -> Statistics:
        return self.normal.new_statistics() | {
            "counts": recordable.zeros(self.normal.means.shape),
            "tails": recordable.zeros((*self.log_ratios.T.shape, _N_TAIL_SUMS)),
        }

    def accumulate(self, window: Window, observed: _Rows, weights: Array, sums: Statistics) -> None:
        normal, own, x = self.normal, slice(window.begin, window.end), observed.x
        if observed.logs is None:
            self.log_density(window, observed, window.buffer(len(self.dofs)))
        counts, damped = sums["counts"], window.buffer(len(self.dofs))
        seen, widths = None, [x.shape[1]]
        if observed.seen is not None:
            seen = observed.seen[own]
            widths = (np.flatnonzero(np.bincount(seen.astype(np.intp).ravel())[1:]) + 1).tolist()
            recordable.assign(damped, np.zeros(damped.shape))
            if not normal.full:  # Each column has a count of its own.
                window.add_outer_products(weights, (x == x).astype(np.float64), counts)
                counts = np.empty((len(counts), 0))
        sizes = _log_sizes(normal.covars, self.dofs)
        rows = observed.excess[own], observed.logs[own], weights[own], damped[own]
        for n_seen in widths:
            _sum_tails(n_seen, seen, self.dofs, sizes, *rows, sums["tails"], counts)
        normal.accumulate(window, observed.of_normal, damped, sums, weights)


@kernel
def _find_log_ratios(dofs: Array, fewest: int, log_ratios: Array) -> None:
    """Of a t's density to a normal's at the centre, for each number of columns from `fewest`."""
    for size in range(fewest, len(log_ratios)):
        for k in range(len(dofs)):
            half = dofs[k] / 2
            log_ratios[size, k] = _log_gamma_ratio(half, size / 2) - size / 2 * math.log(half)


@kernel
def _find_excess(
    peaks: Array, row_peaks: Array | None, dofs: Array, excess: Array, logs: Array
) -> None:
    """`excess` comes in as the normal log-densities."""
    for t in range(len(excess)):
        for k in range(len(dofs)):
            peak = splat(load(peaks, k)) if row_peaks is None else load(row_peaks, t, k)
            value = maximum((peak - load(excess, t, k)) * (2.0 / load(dofs, k)), 0.0)
            more = 1.0 + value
            lost = (value - (more - 1.0)) * maximum(2.0 - more, 0.0)  # To rounding, in adding 1.
            store(logs, where(value < math.inf, log(more) + lost, math.inf), t, k)
            store(excess, minimum(value, _LARGEST), t, k)


@kernel
def _densities(
    peaks: Array,
    row_peaks: Array | None,
    seen: Array | None,
    log_ratios: Array,
    dofs: Array,
    logs: Array,
    out: Array,
) -> None:
    size = len(log_ratios) - 1
    for t in range(len(out)):
        n_seen = splat(float(size)) if seen is None else load(seen, t, 0)
        for k in range(len(dofs)):
            if row_peaks is None:
                peak = splat(load(peaks, k) + load(log_ratios, size, k))
            else:
                peak = load(row_peaks, t, k) + take(log_ratios, indices(n_seen), k)
            store(out, peak - 0.5 * (n_seen + load(dofs, k)) * load(logs, t, k), t, k)


@kernel
def _sum_tails(
    n_seen: int,
    seen: Array | None,
    dofs: Array,
    log_sizes: Array,
    excess: Array,
    logs: Array,
    weights: Array,
    damped: Array,
    tails: Array,
    counts: Array,
) -> None:
    """For the rows with `n_seen` columns. `damped` is the weight times the expected precision."""
    mode = flush_subnormals()
    for k in range(len(dofs)):
        count = logged = first = second = third = splat(0.0)
        boost = 1.0 + n_seen / dofs[k]
        for t in range(len(weights)):
            weight, value, before = load(weights, t, k), load(excess, t, k), splat(0.0)
            if seen is not None:
                weight = where(load(seen, t, 0) == float(n_seen), weight, 0.0)
                before = load(damped, t, k)
            precision = 1.0 / (1.0 + value)
            store(damped, before + weight * precision * boost, t, k)
            share = value * precision
            count += weight
            logged += weight * minimum(load(logs, t, k), _LARGEST)
            first += weight * share
            second += weight * share * share
            third += weight * share * share * share
        own, n_rows = tails[k, n_seen], total(count)
        own[0] += n_rows
        own[1] += total(first)
        own[2] += total(second)
        own[3] += total(third)
        own[4] += total(logged)
        own[5] += n_rows * log_sizes[k]
        for d in range(counts.shape[1]):
            counts[k, d] += n_rows
    restore_mode(mode)


def _with_three_axes(dispersions: Array) -> Array:
    """Variances as `(K, D, 1)`, like a diagonal scatter."""
    return dispersions.reshape(*dispersions.shape[:2], -1)


def _log_sizes(dispersions: Array, dofs: Array) -> Array:
    """The log of dofs · dispersion in each state, averaged over the columns."""
    _find_log_sizes(_with_three_axes(dispersions), dofs, sizes := np.empty(len(dofs)))
    return sizes


@kernel
def _find_log_sizes(dispersions: Array, dofs: Array, sizes: Array) -> None:
    n_states, size, width = dispersions.shape
    for k in range(n_states):
        sizes[k] = math.log(dofs[k])
        for d in range(size):
            sizes[k] += math.log(dispersions[k, d, d if width > 1 else 0]) / size


def best_tails(
    tails: Array, dispersions: Array, dofs: Array, fit_dofs: bool, resize: Array
) -> Array:
    """Three rows: each state's new dofs, a factor for its dispersion, and the least they gain.

    EM's own step for the two crawls when tails are light. Here, with q a row's excess and
    b = q / (1 + q), stretching dofs · dispersion by c adds log(1 - b + b / c) to log(1 + q). Its
    fourth derivative in b is negative, so two-point Gaussian quadrature from three moments of b
    bounds its sum from above for every c. That gives a close lower bound on the likelihood, which
    is maximised. The factor is 1 in the states where `resize` is false.
    """
    best, nodes = np.empty((3, len(dofs))), np.empty((tails.shape[1], 2, 2))
    reach = _REACH if fit_dofs else 1.0
    _search(tails, _log_sizes(dispersions, dofs), dofs, reach, resize, nodes, best)
    return best


@inline
def _find_nodes(sums: Array, nodes: Array) -> None:
    """The places and weights of two points with the first three moments of b."""
    mean, square, cube = sums[1] / sums[0], sums[2] / sums[0], sums[3] / sums[0]
    variance, below, above, share = square - mean**2, 0.0, 0.0, 0.5
    if variance > 1e-10 * square + NO_WEIGHT:
        skew = (cube - 3 * mean * variance - mean**3) / (2 * variance)
        half_gap = math.sqrt(skew**2 + variance)
        below, above, share = skew - half_gap, skew + half_gap, 0.5 + skew / (2 * half_gap)
    nodes[0, 0], nodes[0, 1] = max(mean + below, 0.0), sums[0] * share
    nodes[1, 0], nodes[1, 1] = min(mean + above, 1.0), sums[0] * (1 - share)


@inline
def _log_gamma_ratio(x: float, step: float) -> float:
    """log Γ(x + step) - log Γ(x); by Stirling's series where the two would cancel."""
    if x < 1000:
        return math.lgamma(x + step) - math.lgamma(x)
    leading = (x + step - 0.5) * math.log1p(step / x) + step * (math.log(x) - 1)
    return leading - step / (12 * x) / (x + step)


@kernel
def _bound(
    tails: Array, nodes: Array, dofs: float, stretch: float, room: float
) -> tuple[float, float]:
    """The bound at the best log c within `room` of `stretch`, and how far from it that is."""
    move = 0.0
    for _ in range(4 if room else 0):  # Newton's method.
        slope, curvature, c = 0.0, NO_WEIGHT, math.exp(stretch + move)
        for size in range(1, len(tails)):
            for i in range(2 if tails[size, 0] > NO_WEIGHT else 0):
                b, weight = nodes[size, i, 0], nodes[size, i, 1]
                b /= b + c * (1 - b)
                slope += weight * ((dofs + size) * b - size)
                curvature += weight * (dofs + size) * b * (1 - b)
        move = min(max(move + slope / curvature, -room), room)
    value, shrink = 0.0, math.expm1(-stretch - move)
    for size in range(1, len(tails)):
        if tails[size, 0] > NO_WEIGHT:
            logs, power = tails[size, 4], (dofs + size) / 2
            for i in range(2):
                logs += nodes[size, i, 1] * math.log1p(shrink * nodes[size, i, 0])
            constant = _log_gamma_ratio(dofs / 2, size / 2) - size / 2 * (stretch + move)
            value += tails[size, 0] * constant - power * logs
    return value, move


@kernel
def _search(
    tails: Array, sizes: Array, dofs: Array, reach: float, resize: Array, nodes: Array, best: Array
) -> None:
    for k in range(len(dofs)):
        own, old, count, size_then = tails[k], dofs[k], NO_WEIGHT, 0.0
        for size in range(1, len(own)):
            if own[size, 0] > NO_WEIGHT:
                _find_nodes(own[size], nodes[size])
                count, size_then = count + own[size, 0], size_then + own[size, 5]
        since = sizes[k] - size_then / count  # Zero, unless online learning kept older sums.
        low = math.log(max(1 / reach, min(_FEWEST_DOFS / old, 1.0)))
        high = math.log(min(reach, max(_MOST_DOFS / old, 1.0)))
        if reach > 1 and old > _MOST_DOFS:  # Out there, no nearby value would gain anything.
            low = math.log(_MOST_DOFS / reach / old)
        ends, room = (low, high), _LOG_TWO if resize[k] else 0.0
        # Golden-section search for the log of the factor on the dofs.
        inner = low + _GOLDEN * (high - low)
        at_inner = _bound(own, nodes, old * math.exp(inner), since + inner, room)[0]
        while high - low > 1e-5:
            is_right = inner - low > high - inner
            probe = high - _GOLDEN * (high - low) if is_right else low + _GOLDEN * (high - low)
            at_probe = _bound(own, nodes, old * math.exp(probe), since + probe, room)[0]
            keeps_left = at_probe > at_inner if is_right else at_inner > at_probe
            left, right = (probe, inner) if is_right else (inner, probe)
            low, high = (low, right) if keeps_left else (left, high)
            if keeps_left == is_right:
                inner, at_inner = probe, at_probe
        change = low if low == ends[0] else high if high == ends[1] else (low + high) / 2
        value, move = _bound(own, nodes, old * math.exp(change), since + change, room)
        best[0, k], best[1, k] = old * math.exp(change), math.exp(move)
        best[2, k] = value - _bound(own, nodes, old, since, 0.0)[0]
