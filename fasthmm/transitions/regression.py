"""The M-step of covariate-driven transitions: a weighted multinomial logistic regression."""

import numpy as np

from fasthmm.kernels import logit
from fasthmm.kernels.jit import Array
from fasthmm.kernels.vectors import LANES

_CALL_WORK = 2e6  # Coefficients times steps in one kernel call.
_FLAT = 2e-7  # A whitened slope below this promises a gain that is lost in rounding.


class Regression:
    """Q(θ) = Σ moments · θ - Σ leaving log Σ exp(logit), which is concave.

    It works on standardised covariates and weights, so that their units change nothing. An
    infinite `scale` marks a constant covariate.
    """

    def __init__(
        self, moments: Array, blocks: list[tuple[Array, Array]], centre: Array, scale: Array
    ) -> None:
        self.centre, self.scale = centre, scale
        self.covariates, self.leaving = map(np.concatenate, zip(*blocks, strict=True))
        self.covariates -= centre[:, None]
        self.covariates /= scale[:, None]
        self.moments = moments.copy()
        self.moments[..., 1:] = (moments[..., 1:] - moments[..., :1] * centre) / scale
        self.size = moments[..., 0].sum()

    def _evaluate(self, coefs: Array, barriers: Array, curvature: Array) -> tuple[float, Array]:
        """Q and its slope, for each unit of weight."""
        value, barred = (self.moments * coefs).sum(), coefs + barriers
        expected, odds = np.zeros((*coefs.shape, LANES)), np.empty((len(coefs), LANES))
        stride = int(_CALL_WORK / coefs.size) + 1
        for begin in range(0, len(self.leaving), stride):
            rows = self.covariates[begin : begin + stride], self.leaving[begin : begin + stride]
            value -= logit.add_expected(barred, *rows, odds, expected, curvature)
        return value / self.size, (self.moments - expected.sum(axis=-1)) / self.size

    def maximized(self, coefs: Array, barriers: Array, free: Array) -> Array:
        """Coefficients that are no worse than `coefs`, changed only for the moves in `free`."""
        from scipy.optimize import minimize

        if not (self.size > 0 and free.any()):
            return coefs
        origin = coefs * np.append(1.0, np.where(self.scale < np.inf, self.scale, 0.0))
        origin[..., 0] += (coefs[..., 1:] * self.centre).sum(axis=-1)
        curvature = np.zeros((*coefs.shape, coefs.shape[-1], LANES))
        before, slope = self._evaluate(origin, barriers, curvature)
        axes = _whitening(curvature[free].sum(axis=-1) / self.size, slope[free])
        first = np.einsum("mp,mpq->mq", slope[free], axes)
        length = np.sqrt(np.square(first).sum())
        if not length > _FLAT:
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

        options = {"ftol": 1e-15, "gtol": _FLAT / length, "maxiter": 200}
        found = minimize(loss, np.zeros(first.size), jac=True, method="L-BFGS-B", options=options)
        if not found.fun < 0:
            return coefs
        change = shift(found.x) / np.append(1.0, self.scale)
        change[..., 0] -= (change[..., 1:] * self.centre).sum(axis=-1)
        return coefs + change


def _whitening(curvature: Array, slope: Array) -> Array:
    """For each move, axes along which the curvature is about one.

    The ridge keeps a first step within one logit, and steps along what the data leave open small.
    """
    bends, axes = np.linalg.eigh(curvature)
    ridge = np.abs(slope).max(axis=1, keepdims=True) + 1e-10 * bends[:, -1:] + 1e-16
    return axes / np.sqrt(np.abs(bends) + ridge)[:, None, :]
