"""What the two parts of the hidden chain provide: its start, and its transition model."""

import copy
from collections.abc import Callable, Iterable, Sequence, Set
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

    n_substates = 1  # Of an expanded chain: its states for each that users see.
    has_durations = False  # Whether the next state also depends on how long the stay has lasted.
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
            raise ValueError(
                f"{what} does not apply to {type(self).__name__} transitions, which have no matrix "
                "for one step. Rule out jumps by zeros in their own parameters"
            )
        return self

    def fitted(self) -> Self:
        """What an estimator keeps of a fit: a copy without the tables that `prepare` made."""
        new = object.__new__(type(self))
        new.__dict__ = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return new.with_values({name: copy.copy(value) for name, value in self.values().items()})

    def lacks_matrix(self) -> bool:
        """Whether `filled` needs a `transmat`."""
        return self.values().get("transmat", True) is None

    def support(self) -> Any:
        """A matrix that is zero for the impossible transitions, or None if that is not known."""
        return self.values().get("transmat")

    def exact_states(self) -> Sequence[int] | Array:
        """The states whose entry is seen at its exact time. By default none begins a sequence."""
        return ()

    def relies_on_emissions(self) -> bool:
        """Whether the emissions must tell the rows of `exact_states` from all others."""
        return False

    def barred_entries(self) -> dict[str, Array]:
        """Masks of the parameters' entries that its settings keep at zero."""
        return {}

    def last_axes(self) -> dict[str, Any]:
        """What the positions along a parameter's last axis stand for, if they are covariates."""
        return {}

    def require_probabilities(self, what: str) -> None:
        """Refuse `what`, if the matrices into observed rows may hold densities."""

    def tables(self, start: Array) -> Iterable[tuple[str, Sequence[str], Array]] | None:
        """For a summary, unless `transmat` tells all: titles, columns, and a row for each state."""
        return None

    def for_sequences_of(self, longest: int) -> Self:
        """If it `has_durations`: a copy that is ready for a fit to sequences up to this long."""
        return self

    def midway(self) -> Self:
        """The same model for sequences that began before their first rows, if that differs."""
        return self

    def filled(self, transmat: Array | None) -> Self:
        """A copy whose unset parameters start from the probabilities `transmat`."""
        raise NotImplementedError

    def restarted(self, entries: Array) -> Self:
        """A copy in which the masked `entries` of `transmat` or `rates` have no slopes."""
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

    def equilibria(self, covariates: Array) -> Array:
        """The stationary distribution of each row's matrix, by default the same for all."""
        return np.tile(self.equilibrium(), (len(covariates), 1))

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

    follows_transitions = False

    def filled(self, n_states: int) -> Self:
        """A copy that is uniform where it was unset."""
        return self

    def outside(self, states: Sequence[int] | Array, n_states: int) -> Self:
        """A copy that, if it was unset, begins in any but these states."""
        return self

    def weights(self, transitions: Transitions) -> Array:
        """What the forward recursion begins with."""
        raise NotImplementedError

    def by_sequence(self, transitions: Transitions, covariates: Array) -> Array:
        """If it `follows_transitions` that vary: `weights` for each of some first rows."""
        raise NotImplementedError

    def given_first_row(self, transitions: Transitions, covariates: Array | None) -> "Start":
        """The start of a sequence that begins with these rows of the transitions' covariates."""
        return self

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
