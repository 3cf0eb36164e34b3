"""Views of a sample, free of units, in which hidden states may show as clusters."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np

from fasthmm.kernels.jit import Array

_LIMITING = threading.RLock()  # Fits in two threads would restore each other's limits.
_MOST_COLUMNS = 32  # Of views that cost the square of their width.
_LEAST_CONTEXT = 8
_CLIP = 6.0  # Standard deviations, so that no outlier gets a cluster to itself.


@contextmanager
def one_thread() -> Iterator[None]:
    """A context in which BLAS and OpenMP give the same bits on any number of cores."""
    with _LIMITING, _thread_pools().limit(limits=1):
        yield


@cache
def _thread_pools() -> Any:
    import sklearn.cluster  # noqa: F401 (the controller sees only libraries that are loaded)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def standardised(columns: Array) -> Array:
    """Mean 0 and variance 1, with 0 for what is missing or constant."""
    seen = np.isfinite(columns)
    counts = np.maximum(np.count_nonzero(seen, axis=0), 1)
    origin = columns[seen.argmax(axis=0), np.arange(columns.shape[1])]
    with np.errstate(invalid="ignore"):
        columns = np.where(seen, columns - origin, 0.0)  # Exactly zero in a constant column.
    columns -= np.einsum("td->d", columns) / counts
    columns *= seen
    spread = np.sqrt(np.einsum("td,td->d", columns, columns) / counts)
    columns /= np.where(spread > 0, spread, np.inf)
    return columns


def whitening(covariance: Array) -> Array:
    """W with Wᵀ covariance W = I, leaving out directions without variance."""
    variances, axes = np.linalg.eigh(covariance)
    kept = variances > max(1e-6 * variances[-1], 1e-12)
    return axes[:, kept] / np.sqrt(variances[kept])


def moving_average(columns: Array, width: int) -> Array:
    from scipy.ndimage import uniform_filter1d

    return uniform_filter1d(columns, width, axis=0)


class Features:
    """`plain` shows differences in level, and `rich` differences in spread as well."""

    def __init__(self, embedding: Array, rng: np.random.Generator) -> None:
        if not embedding.size:
            embedding = np.zeros((len(embedding), 1))
        self.plain, self._rng = standardised(embedding).clip(-_CLIP, _CLIP), rng

    @cached_property
    def narrow(self) -> Array:
        n_columns = self.plain.shape[1]
        if n_columns <= _MOST_COLUMNS:
            return self.plain
        return standardised(self.plain @ self._rng.standard_normal((n_columns, _MOST_COLUMNS)))

    @cached_property
    def rich(self) -> Array:
        narrow, head = self.narrow, self.narrow[:512]
        graded = ((head > head.min(axis=0)) & (head < head.max(axis=0))).any(axis=0)
        if not graded.any():  # The size of an indicator says nothing new.
            return narrow
        return np.hstack([narrow, standardised(np.sqrt(abs(narrow[:, graded])))])

    @cached_property
    def context(self) -> Array:
        """`rich`, and where it has few columns some bent copies that tell more levels apart."""
        n_bent = _LEAST_CONTEXT - self.rich.shape[1]
        if n_bent <= 0:
            return self.rich
        n_columns = self.narrow.shape[1]
        waves = self._rng.standard_normal((n_columns, n_bent)) * (3 / n_columns**0.5)
        return np.hstack([self.rich, np.cos(self.narrow @ waves + np.arange(n_bent))])

    @cached_property
    def predictable(self) -> Array:
        """The directions that neighbouring rows say most about, strongest first and to scale."""
        rich = self.rich
        white = whitening(rich.T @ rich / len(rich))
        if not white.size:
            return rich
        lagged = white.T @ (rich[:-1].T @ rich[1:]) @ white / len(rich)
        strengths, axes = np.linalg.eigh(lagged @ lagged.T + lagged.T @ lagged)
        directions = white @ (axes * np.sqrt(abs(strengths)))[:, :-9:-1]
        return rich @ (directions * np.where(directions.sum(axis=0) < 0, -1, 1))
