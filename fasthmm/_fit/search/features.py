"""Views of a sample, free of units, in which hidden states may show as clusters.

The tables are tall and narrow, and lie in Fortran order so that NumPy's inner loops are long.
"""

from functools import cached_property

import numpy as np
from scipy.ndimage import uniform_filter1d

from fasthmm._simd.jit import kernel
from fasthmm._typing import Array

_MOST_COLUMNS = 32  # Of views that cost the square of their width.
_LEAST_CONTEXT = 8
_ROWS_FOR_MEDIANS = 512
_RIDGE = 1e-6


def products(left: Array, right: Array) -> Array:
    """leftᵀ right for tall tables. The bits of a BLAS product may depend on its threads."""
    return np.einsum("it,jt->ij", np.ascontiguousarray(left.T), np.ascontiguousarray(right.T))


def project(points: Array, directions: Array) -> Array:
    """points @ directions, without BLAS."""
    return np.einsum("td,d...->t...", points, directions, order="F")


def tamed(columns: Array) -> Array:
    """Each column about its median, with far values drawn in, lest they dwarf all others."""
    rows = np.sort(columns[:: -(-len(columns) // _ROWS_FOR_MEDIANS)], axis=0)
    n_seen, positions = (rows == rows).sum(axis=0), np.arange(columns.shape[1])
    centre = np.where(n_seen, rows[n_seen // 2, positions], 0.0)
    sizes = np.sort(abs(rows - centre), axis=0)
    n_central = (sizes == 0).sum(axis=0)
    unit = 3 * sizes[np.minimum((n_seen + n_central) // 2, len(rows) - 1), positions]
    offsets = columns - centre
    return np.arcsinh(offsets / np.where(unit > 0, unit, np.fmax.reduce(abs(offsets)) + 1e-300))


def standardised(columns: Array) -> Array:
    """Mean 0 and variance 1, with 0 for what is missing or constant."""
    seen = np.isfinite(columns)
    counts = np.maximum(seen.sum(axis=0), 1)
    origin = columns[seen.argmax(axis=0), np.arange(columns.shape[1])]
    with np.errstate(invalid="ignore"):
        columns = np.where(seen, columns - origin, 0.0)  # Exactly zero in a constant column.
    columns -= np.einsum("td->d", columns) / counts
    columns *= seen
    spread = np.sqrt(np.einsum("td,td->d", columns, columns) / counts)
    columns /= np.where(spread > 0, spread, np.inf)
    return columns


def whitening(covariances: Array) -> tuple[Array, Array]:
    """W with Wᵀ C W = I for each matrix C, and the number of directions in which C has variance.

    A small ridge keeps W finite in the others.
    """
    identity = np.eye(covariances.shape[-1])
    ridge = _RIDGE * np.einsum("...ii->...", covariances) + _RIDGE**2
    white = np.linalg.inv(np.linalg.cholesky(covariances + ridge[..., None, None] * identity)).mT
    return white, abs(len(identity) - ridge * np.einsum("...ij,...ij->...", white, white))


def covariances_by_group(table: Array, groups: Array, n_groups: int) -> tuple[Array, Array]:
    """The number of rows in each group, and the covariance matrix of their columns."""
    width = table.shape[1]
    counts, means = np.zeros(n_groups), np.zeros((n_groups, width))
    scatter, offsets = np.zeros((n_groups, width, width)), np.empty(width)
    _add_scatter(np.ascontiguousarray(table), groups, offsets, counts, means, scatter)
    return counts, scatter / np.maximum(counts, 1)[:, None, None]


@kernel
def _add_scatter(
    table: Array, groups: Array, offsets: Array, counts: Array, means: Array, scatter: Array
) -> None:
    """Welford's update, a row at a time."""
    for t in range(len(table)):
        group = groups[t]
        counts[group] += 1
        share = 1 / counts[group]
        for i in range(len(offsets)):
            offsets[i] = table[t, i] - means[group, i]
            means[group, i] += share * offsets[i]
        for i in range(len(offsets)):
            factor = (1 - share) * offsets[i]
            for j in range(len(offsets)):
                scatter[group, i, j] += factor * offsets[j]


def moving_average(columns: Array, width: int) -> Array:
    return uniform_filter1d(columns, width, axis=0, output=np.empty_like(columns))


class Features:
    """`plain` shows differences in level, and `rich` differences in spread as well."""

    def __init__(self, embedding: Array, rng: np.random.Generator) -> None:
        if not embedding.size:
            embedding = np.zeros((len(embedding), 1))
        self.plain, self._rng = standardised(tamed(np.asfortranarray(embedding))), rng

    @cached_property
    def narrow(self) -> Array:
        n_columns = self.plain.shape[1]
        if n_columns <= _MOST_COLUMNS:
            return self.plain
        return standardised(project(self.plain, self._rng.normal(size=(n_columns, _MOST_COLUMNS))))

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
        return np.hstack([self.rich, np.cos(project(self.narrow, waves) + np.arange(n_bent))])

    @cached_property
    def predictable(self) -> Array:
        """The directions that neighbouring rows say most about, strongest first and to scale."""
        rich = self.rich
        white = whitening(products(rich, rich) / len(rich))[0]
        lagged = white.T @ products(rich[:-1], rich[1:]) @ white / len(rich)
        strengths, axes = np.linalg.eigh(lagged @ lagged.T + lagged.T @ lagged)
        directions = white @ (axes * np.sqrt(abs(strengths)))[:, :-9:-1]
        return project(rich, directions * np.where(directions.sum(axis=0) < 0, -1, 1))
