"""Where values lie in a mixture of the states' distributions, as standard normal scores."""

import math
from typing import Any

import numpy as np

from fasthmm._data import Dataset
from fasthmm._inference.mixtures import mixture_mean
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array
from fasthmm.emissions.autoregressive import Autoregressive
from fasthmm.emissions.gaussian import Gaussian
from fasthmm.emissions.lognormal import LogNormal
from fasthmm.emissions.multinomial import Multinomial
from fasthmm.emissions.von_mises import VonMises

_LEAST, _MOST = np.finfo(float).tiny, 1 - 2.0**-53
_FAR = 4.5  # Beyond this many deviations, a probability near 1 has lost too many digits.


def normal_scores(family: Any, data: Dataset, log_weights: Array) -> Array:
    """For the last rows of `data`, one for each row of weights. Earlier rows serve as lags."""
    from scipy.special import ndtri

    n_before = data.n_rows - len(log_weights)
    _normalise(log_weights, weights := np.empty(log_weights.shape))
    with np.errstate(all="ignore"):
        if isinstance(family, VonMises):  # The tails of a circle lie opposite the prediction.
            angles = np.nan_to_num(data.values[n_before:].astype(np.float64), copy=False)
            by_state = family.cdf_around(mixture_mean(family, weights), angles)
        elif isinstance(family, Autoregressive):
            by_state = family.row_cdf(data)[n_before:]
        else:
            by_state = _mid_cdf(family, data)[n_before:]
    scores = ndtri(np.einsum("nk,nkd->nd", weights, by_state).clip(_LEAST, _MOST))
    if data.has_missing:
        scores[np.isnan(data.values[n_before:])] = np.nan
    if isinstance(family, Gaussian | LogNormal | Autoregressive):
        rows = np.flatnonzero((abs(scores) > _FAR).any(axis=1))
        if len(rows):
            deviations = _deviations(family, data.values, rows + n_before)
            far = _far_scores(deviations, np.sign(scores[rows]), log_weights[rows])
            scores[rows] = np.where(abs(scores[rows]) > _FAR, far, scores[rows])
    return scores


def _mid_cdf(family: Any, data: Dataset) -> Array:
    """`cdf`, but the middle of the jump wherever a value has a probability of its own."""
    values = np.nan_to_num(data.values.astype(np.float64), copy=False)
    if not isinstance(family, Multinomial) or (
        family.n_trials is not None and np.ptp(family.n_trials) == 0
    ):
        return _middle_of_jumps(family, values)
    totals, shares = values.sum(axis=1), np.empty((len(values), *family.emissionprob.shape))
    for total in np.unique(totals):  # Each row has as many trials as it shows.
        rows = totals == total
        shares[rows] = _middle_of_jumps(family.replace(n_trials=total), values[rows])
    return shares


def _middle_of_jumps(family: Any, values: Array) -> Array:
    if family.discrete and len(distinct := np.unique(values)) < len(values):  # Counts repeat.
        table = _middle_of_jumps(family, distinct[:, None].repeat(values.shape[1], axis=1))
        return np.take_along_axis(table, distinct.searchsorted(values)[:, None], axis=0)
    shares = family.cdf(values)
    # Families of continuous values can have a mass at zero, and nowhere else.
    rows = slice(None) if family.discrete else np.flatnonzero((values == 0).any(axis=1))
    if len(own := values[rows]):
        below = own - 1 if family.discrete else np.nextafter(own, -np.inf)
        shares[rows] = 0.5 * (shares[rows] + family.cdf(below))
    return shares


def _deviations(family: Gaussian | LogNormal | Autoregressive, values: Array, rows: Array) -> Array:
    """How many standard deviations these rows lie above each state's mean, as `(n, K, D)`."""
    own = values[rows].astype(np.float64)
    normal = family if isinstance(family, Gaussian) else family.as_normal()
    means, variances = normal.means, normal.variances()
    if isinstance(family, Autoregressive):
        means = family.given(values[rows[:, None] + np.arange(-family.n_lags, 0)]).means
    with np.errstate(over="ignore"):
        own = np.log(own) if isinstance(family, LogNormal) else own
        return (own[:, None] - means) / np.sqrt(variances)


def _far_scores(deviations: Array, signs: Array, log_weights: Array) -> Array:
    """From the mixture's tail on the side of `signs`, worked out in logs."""
    from scipy.special import log_ndtr, log_softmax, logsumexp, ndtri_exp

    log_tails = log_ndtr(-(signs[:, None] * deviations).clip(-1e150, 1e150))
    log_tail = logsumexp(log_softmax(log_weights, axis=1)[:, :, None] + log_tails, axis=1)
    return -signs * ndtri_exp(log_tail)


@kernel
def _normalise(log_weights: Array, weights: Array) -> None:
    for t in range(len(weights)):
        largest, total = -math.inf, 0.0
        for k in range(weights.shape[1]):
            largest = max(largest, log_weights[t, k])
        for k in range(weights.shape[1]):
            weights[t, k] = math.exp(log_weights[t, k] - largest)
            total += weights[t, k]
        for k in range(weights.shape[1]):
            weights[t, k] /= total
