"""The record of a fit, and the rule that ends it."""

import math
import sys
from collections import deque


class ConvergenceMonitor:
    """Keeps each iteration's log-likelihood in `history` and counts them in `iter`.

    To stop by another rule, override `converged` and assign an instance to `monitor_`.
    """

    def __init__(self, tol: float, n_iter: int, verbose: bool) -> None:
        self.tol, self.n_iter, self.verbose = tol, n_iter, verbose
        self.history: deque[float] = deque()
        self.iter = 0

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in ("tol", "n_iter", "iter"))
        return f"{type(self).__name__}({settings}, last={list(self.history)[-2:]})"

    def _reset(self) -> None:
        self.history, self.iter = deque(), 0

    def report(self, log_prob: float) -> None:
        """Record the log-likelihood of the parameters that an iteration started from."""
        gain = log_prob - self.history[-1] if self.history else math.nan
        self.history.append(log_prob)
        self.iter += 1
        if self.verbose:
            print(f"step {self.iter}: log-likelihood {log_prob:.6f}, {gain:+.3g}", file=sys.stderr)

    @property
    def converged(self) -> bool:
        """Whether the last step changed the log-likelihood by less than `tol`."""
        return len(self.history) > 1 and abs(self.history[-1] - self.history[-2]) < self.tol
