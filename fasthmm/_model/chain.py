"""What the two parts of the hidden chain provide: its start, and its transition model."""

import copy
from collections.abc import Callable, Set
from typing import Any, Self

import numpy as np

from fasthmm._data.covariates import Columns, CovariateReader
from fasthmm._engine import Chain, Statistics
from fasthmm._model.part import Part
from fasthmm._typing import Array


class Transitions(Part):
    """The base of the transition models, which `HMM` takes as `transitions`.

    A model gives the probability of each state at a row, from the state at the row before and from
    any covariates. Parameters that it sets are starting values, and serve before any fit.

    Examples
    --------
    >>> from fasthmm.transitions import Logit, Transitions
    >>> isinstance(Logit(on=["wind"]), Transitions)
    True
    """

    # Its methods take `covariates` as `read` made them, or None if it is the same for all rows.

    takes_unnamed = False  # Whether it reads all the covariates that no family names.
    terms: tuple[str, ...] | None = None  # The names of the coded covariates in its last fit.

    def read(self, reader: CovariateReader) -> Columns | None:
        """What the transition into each row depends on, such that any rows can be taken alone."""
        return None

    def refers_to_covariates(self) -> bool:
        """Whether a parameter is set whose entries stand for coded covariates."""
        return False

    def under(self, transmat_prior: Any, max_jump: int | None) -> Self:
        """Take on these settings of its estimator, in place."""
        if max_jump is not None or np.any(np.not_equal(transmat_prior, 1)):
            what = "transmat_prior" if max_jump is None else "left_to_right"
            raise ValueError(f"{what} does not apply to {type(self).__name__} transitions")
        return self

    def fitted(self) -> Self:
        """What an estimator keeps of a fit: a copy without the tables that `prepare` made."""
        new = object.__new__(type(self))
        new.__dict__ = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return new.with_values({name: copy.copy(value) for name, value in self.values().items()})

    n_substates = 1  # Of an expanded chain: its states for each that users see.

    def filled(self, transmat: Array | None) -> Self:
        """A copy whose unset parameters start from the probabilities `transmat`."""
        raise NotImplementedError

    def restarted(self, entries: Array) -> Self:
        """A copy whose other parameters agree with `transmat` on the masked `entries`."""
        return self

    def matrices(self, covariates: Array | None) -> Any:
        """The `(K, K)` matrix, dense or CSR, or the `(n, K, K)` ones into n rows of covariates."""
        raise NotImplementedError

    def chain(self, covariates: Array | None) -> Chain:
        """The matrices as the engine takes them. It sums the statistics that `m_step` needs."""
        raise NotImplementedError

    def walk(self, covariates: Array | None, uniforms: Array, path: Array) -> None:
        """Draw `path[1:]`, given `path[0]` and a uniform number for each row."""
        raise NotImplementedError

    def equilibrium(self) -> Array:
        """The distribution that a stationary chain starts from."""
        raise NotImplementedError

    def long_run_shares(
        self, startprob: Array | None, unseen: Array | None, covariates: Array | None
    ) -> Array:
        """The stationary distribution reached from `startprob`, at one row of `covariates`.

        `unseen` marks the transitions that a fit never saw.
        """
        raise NotImplementedError

    def counts(self, statistics: Statistics) -> Array | None:
        """The expected transitions as `(K, K)`, if `statistics` has them. It may be recorded."""
        return None

    def concluded(self, expect: Callable[[], Statistics], free: Set[str]) -> Self:
        """A copy with what a fit reports beside the parameters. `expect` runs one more E-step."""
        return self

    def log_odds(self) -> tuple[Array, Array | None] | None:
        """With covariates: their coefficients, and a mask of those that the data did not bound."""
        return None


class Start(Part):
    """p(first state). Its statistics are the expected number of sequences that begin in each."""

    def filled(self, n_states: int) -> Self:
        """A copy that is uniform where it was unset."""
        return self

    def weights(self, transitions: Transitions) -> Array:
        """What the forward recursion begins with."""
        raise NotImplementedError

    def attributes_with(self, transitions: Transitions) -> dict[str, Any]:
        """`attributes`, and those that follow from the transitions."""
        return self.attributes()

    def joined(self, starts: Array, statistics: Statistics) -> Statistics:
        """The transitions' `statistics`, with whatever the first states say about them."""
        return statistics

    def long_run_shares(
        self, transitions: Transitions, unseen: Array | None, covariates: Array | None
    ) -> Array:
        """The share of time that a chain which starts so spends in each state."""
        raise NotImplementedError
