"""The M-step of covariate-driven transitions: a weighted multinomial logistic regression."""

from typing import NamedTuple

import numpy as np

from fasthmm._kernels import logit
from fasthmm._simd.vectors import LANES
from fasthmm._typing import Array
from fasthmm.transitions._descent import descend

_CALL_WORK = 2e6  # Coefficients times steps in one kernel call.
_FLAT = 2e-7  # A whitened slope below this promises a gain that is lost in rounding.
_LARGE_LOGIT = 10.0


class Basis(NamedTuple):
    """Coordinates in which covariates have no unit: mean 0, variance 1 and no correlation.

    A direction in which they vary only by rounding is zero in both matrices, and gets no slope.
    """

    centre: Array
    whiten: Array  # z = (x - centre) @ whiten
    restore: Array  # x - centre = restore @ z

    @classmethod
    def of(cls, covariates: Array) -> "Basis":
        columns = covariates.T.copy()
        low, high = columns.min(axis=1), columns.max(axis=1)
        varies = high - low > 1e-14 * np.abs(high)
        span = np.where(varies, high - low, 1.0)
        columns -= low[:, None]
        columns *= (varies / span)[:, None]  # Now squares neither overflow nor vanish.
        mean = columns.mean(axis=1)
        columns -= mean[:, None]
        covariance = np.array([[(a * b).mean() for a in columns] for b in columns])
        variances, axes = np.linalg.eigh(covariance)
        kept = variances > 1e-14 * variances[-1]
        axes, deviations = axes * kept * varies[:, None], np.sqrt(np.where(kept, variances, 1.0))
        span = span[:, None]
        return cls(low + mean * span[:, 0], axes / deviations / span, axes * deviations * span)

    @property
    def varying(self) -> Array:
        """Which coordinates the covariates span."""
        return np.asarray(self.whiten.any(axis=0))


class Information(NamedTuple):
    """Each transition's coefficients and the curvature of Q in them, in the basis's terms."""

    coefs: Array
    curvature: Array
    known: Array  # The transitions that have a curvature.

    def unbounded(self) -> Array:
        """Where the standard error, in some direction, exceeds any log-odds that matter.

        That is the mark of separation: a coefficient runs off, and its error grows still faster.
        """
        bends, axes = np.linalg.eigh(self.curvature)
        sizes = abs(np.einsum("imp,ijpq->ijmq", self.coefs, axes)).max(axis=2)
        return np.asarray(
            self.known & (bends * np.maximum(sizes, _LARGE_LOGIT) ** 2 < 1).any(axis=-1)
        )


class Regression:
    """Q(θ) = Σ moments · θ - Σ leaving log Σ exp(logit), which is concave."""

    information: Information | None = None  # Where `m_step` began.

    def __init__(self, moments: Array, blocks: list[tuple[Array, Array]], basis: Basis) -> None:
        self.basis, self.size = basis, moments[..., 0].sum()
        covariates, self.leaving = map(np.concatenate, zip(*blocks, strict=True))
        covariates -= basis.centre[:, None]
        self.covariates = np.einsum("tcl,cz->tzl", covariates, basis.whiten, order="C")
        self.moments = moments.copy()
        centred = moments[..., 1:] - moments[..., :1] * basis.centre
        self.moments[..., 1:] = np.einsum("ijc,cz->ijz", centred, basis.whiten)

    def _evaluate(self, coefs: Array, barriers: Array, curvature: Array) -> tuple[float, Array]:
        """Q and its slope, for each unit of weight."""
        value, barred = (self.moments * coefs).sum(), coefs + barriers
        expected, odds = np.zeros((*coefs.shape, LANES)), np.empty((len(coefs), LANES))
        stride = int(_CALL_WORK / coefs.size) + 1
        for begin in range(0, len(self.leaving), stride):
            rows = self.covariates[begin : begin + stride], self.leaving[begin : begin + stride]
            value -= logit.add_expected(barred, *rows, odds, expected, curvature)
        return value / self.size, (self.moments - expected.sum(axis=-1)) / self.size

    def _highest_logit(self, coefs: Array) -> float:
        """A bound on the log-odds of any transition against staying, over all rows."""
        ends = [coefs[..., 1:] * end(end(self.covariates, 0), 1) for end in (np.min, np.max)]
        return float((coefs[..., 0] + np.maximum(*ends).sum(axis=-1)).max())

    def _information(self, coefs: Array, barriers: Array, curvature: Array) -> Information:
        """The kernel leaves out staying, which matters if several states may displace it."""
        states, known = np.arange(len(coefs)), barriers[..., 0] == 0
        known[states, states] = False
        if len(coefs) > 2 and self._highest_logit(coefs) > _LARGE_LOGIT / 2:
            shifted = np.zeros((*curvature.shape, LANES))
            self._evaluate(np.roll(coefs, 1, axis=1), np.roll(barriers, 1, axis=1), shifted)
            curvature = curvature.copy()
            curvature[states, states] = shifted[states, (states + 1) % len(coefs)].sum(axis=-1)
            known = barriers[..., 0] == 0
        terms = np.append(True, self.basis.varying)
        return Information(coefs[..., terms], curvature[..., terms, :][..., terms], known)

    def m_step(self, coefs: Array, barriers: Array, free: Array) -> Array:
        """Coefficients that are no worse than `coefs`, changed only where `free` is set."""
        if not (self.size > 0 and free.any()):
            return coefs
        origin, (centre, whiten, restore) = coefs.copy(), self.basis
        origin[..., 0] += (coefs[..., 1:] * centre).sum(axis=-1)
        origin[..., 1:] = np.einsum("ijc,cz->ijz", coefs[..., 1:], restore)
        curvature = np.zeros((*coefs.shape, coefs.shape[-1], LANES))
        before, slope = self._evaluate(origin, barriers, curvature)
        summed = curvature.sum(axis=-1)
        self.information = self._information(origin, barriers, summed)
        axes = _whitening(summed[free] / self.size, slope[free])
        first = np.einsum("mp,mpq->mq", slope[free], axes)
        length = np.sqrt(np.square(first).sum())
        flat = _FLAT * np.sqrt(1 + np.abs(self.moments * origin).sum() / self.size)
        if not length > flat:
            return coefs
        axes *= length  # L-BFGS-B begins with a step of length one, which is then Newton's.

        def shift(point: Array) -> Array:
            change = np.zeros_like(coefs)
            change[free] = np.einsum("mpq,mq->mp", axes, point.reshape(first.shape))
            return change

        def loss(point: Array) -> tuple[float, Array]:
            if not point.any():
                return 0.0, -first.ravel() / length
            value, slope = self._evaluate(origin + shift(point), barriers, curvature[:0])
            whitened = np.einsum("mp,mpq->mq", slope[free], axes).ravel()
            return (before - value) / length**2, -whitened / length**2

        if (point := descend(loss, first.size, flat / length)) is None:
            return coefs
        change = shift(point)
        change[..., 1:] = np.einsum("ijz,cz->ijc", change[..., 1:], whiten)
        change[..., 0] -= (change[..., 1:] * centre).sum(axis=-1)
        return coefs + change


def _whitening(curvature: Array, slope: Array) -> Array:
    """For each transition, axes along which the curvature is about one.

    The ridge keeps a first step near one logit, and steps along what the data leave open small.
    """
    bends, axes = np.linalg.eigh(curvature)
    ridge = np.sqrt(np.square(slope).sum(axis=1, keepdims=True)) + 1e-10 * bends[:, -1:] + 1e-16
    return axes / np.sqrt(np.abs(bends) + ridge)[:, None, :]
