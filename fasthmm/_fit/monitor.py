"""The record of a fit, and the rule that ends it."""

import math
import sys
from collections import deque
from typing import Any, Self


class ConvergenceMonitor:
    """Keeps each iteration's log-likelihood in `history` and counts them in `iter`.

    To stop by another rule, override `converged` and assign an instance to `monitor_`.

    Parameters
    ----------
    tol : float
        The change in the log-likelihood below which EM has converged.
    n_iter : int
        The most iterations that EM may take.
    verbose : bool
        Whether to show progress.

    Examples
    --------
    >>> from fasthmm.base import ConvergenceMonitor
    >>> monitor = ConvergenceMonitor(tol=0.01, n_iter=10, verbose=False)
    >>> for log_likelihood in (-12.0, -10.0, -9.999):
    ...     monitor.report(log_likelihood)
    >>> monitor.converged
    True
    """

    _solved = False  # Whether the fit reached its maximum in closed form.
    _has_bar = False

    def __init__(self, tol: float, n_iter: int, verbose: bool) -> None:
        self.tol, self.n_iter, self.verbose = tol, n_iter, verbose
        self.history: deque[float] = deque()
        self.iter = 0

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in ("tol", "n_iter", "iter"))
        return f"{type(self).__name__}({settings}, last={list(self.history)[-2:]})"

    def _reset(self) -> None:
        self.history, self.iter, self._solved = deque(), 0, False

    def _is_plain(self) -> bool:
        """Whether no code of the user's needs to see each step as it is taken."""
        return type(self) is ConvergenceMonitor and "report" not in vars(self)

    def _report_all(self, objectives: list[float]) -> None:
        """`report` each of a plain monitor's steps. If it is verbose, a progress bar shows them."""
        self.history.extend(objectives)
        self.iter += len(objectives)

    def report(self, log_prob: float) -> None:
        """Record the log-likelihood of the parameters that an iteration started from.

        Parameters
        ----------
        log_prob : float
            That log-likelihood.

        Examples
        --------
        >>> monitor = fasthmm.base.ConvergenceMonitor(tol=0.01, n_iter=10, verbose=False)
        >>> monitor.report(-12.0)
        >>> monitor.iter, monitor.history[-1]
        (1, -12.0)
        """
        gain = log_prob - self.history[-1] if self.history else math.nan
        self.history.append(log_prob)
        self.iter += 1
        if self.verbose and not self._has_bar:
            print(f"step {self.iter}: log-likelihood {log_prob:.6f}, {gain:+.3g}", file=sys.stderr)

    @property
    def converged(self) -> bool:
        """Whether the last step changed the log-likelihood by less than `tol`."""
        if self._solved:
            return True
        return len(self.history) > 1 and abs(self.history[-1] - self.history[-2]) < self.tol


class ProgressBar:
    """Counts the steps of all candidates if `monitor` is verbose, in place of its printed lines."""

    def __init__(self, monitor: ConvergenceMonitor) -> None:
        self._monitor = monitor
        self._bar: Any = None

    def __enter__(self) -> Self:
        if self._monitor.verbose:
            from tqdm.auto import tqdm

            self._bar, self._monitor._has_bar = tqdm(desc="fit", unit=" steps"), True
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._monitor._has_bar = False
            self._bar.close()

    def advance(self, log_likelihood: float, n_steps: int = 1) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(f"log-likelihood {log_likelihood:.4f}", refresh=False)
            self._bar.update(n_steps)
