"""Small kernels on whole rows of `[step, column, lane]` buffers."""

from fasthmm._engine import Window
from fasthmm._simd.elementary import log
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import load, splat, store, where
from fasthmm._typing import Array


def count_seen(window: Window, x: Array) -> Array:
    """How many columns of each row are not missing, as a buffer of one column."""
    counts = window.take(len(x), 1, x.shape[2])
    _count_seen(x, counts)
    return counts


@kernel
def _count_seen(x: Array, counts: Array) -> None:
    for t in range(len(x)):
        count = splat(0.0)
        for d in range(x.shape[1]):
            value = load(x, t, d)
            count += where(value == value, splat(1.0), 0.0)
        store(counts, count, t, 0)


@kernel
def keep_rows(wanted: Array, values: Array, out: Array) -> None:
    """`values` in the rows where the one column of `wanted` is positive, and 0 in the others."""
    for t in range(len(out)):
        keep = load(wanted, t, 0) > 0.0
        for k in range(out.shape[1]):
            store(out, where(keep, load(values, t, k), 0.0), t, k)


@kernel
def take_logs(values: Array) -> None:
    """Of a `[step, column, lane]` buffer, in place."""
    for t in range(len(values)):
        for d in range(values.shape[1]):
            store(values, log(load(values, t, d)), t, d)


def past_lags(window: Window, bounds: Array, n_lags: int) -> Array:
    """A buffer of one column: 0 in the first `n_lags` rows of each sequence, and 1 after them.

    `bounds` are the data's. In the window's own, each of those rows is a sequence by itself.
    """
    marks, origins = window.buffer(1), window.cuts[:-1] - window.begin
    firsts = bounds.searchsorted(origins - n_lags, "right")
    _mark_lags(bounds, origins, firsts, n_lags, marks)
    return marks


@kernel
def _mark_lags(bounds: Array, origins: Array, firsts: Array, n_lags: int, marks: Array) -> None:
    for t in range(len(marks)):
        store(marks, splat(1.0), t, 0)
    for lane in range(len(origins)):
        for sequence in range(firsts[lane], len(bounds)):
            start = bounds[sequence] - origins[lane]
            if start >= len(marks):
                break
            for t in range(max(start, 0), min(start + n_lags, len(marks))):
                marks[t, 0, lane] = 0.0
