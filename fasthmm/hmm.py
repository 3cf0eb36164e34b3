"""The maximum-likelihood estimators, at hmmlearn's import path."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any, Self, TypeVar

import numpy as np

from fasthmm._data import Dataset
from fasthmm._data.covariates import Coding, Covariates, transition_inputs
from fasthmm._data.tables import as_one_row, is_block, is_instance
from fasthmm._docstrings import shared_parameters
from fasthmm._fit.fit import Fit
from fasthmm._hmmlearn import attributes
from fasthmm._model.chain import Transitions
from fasthmm._model.emission import Emission
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._model.part import Part
from fasthmm._typing import Array, ArrayAttribute, ArrayLike, Data, Seed
from fasthmm.base import _N_ITER, _TOL, BaseHMM
from fasthmm.emissions import Categorical, Gaussian, GaussianMixture, Multinomial, Poisson
from fasthmm.emissions._normal.covariance_types import COMPACT_SHAPES, as_matrices
from fasthmm.transitions import Constant
from fasthmm.transitions._inputs import read_covariates, refuse_lack
from fasthmm.transitions.logit import by_default

__all__ = [
    "COVARIANCE_TYPES",
    "GMMHMM",
    "HMM",
    "CategoricalHMM",
    "GaussianHMM",
    "MultinomialHMM",
    "PoissonHMM",
]

COVARIANCE_TYPES = frozenset(COMPACT_SHAPES)
_CODING = ("covariate_names_", "covariate_levels_")
# Attributes of an `HMM` that stand for those of its `transitions_`.
_TRANSITION_ATTRIBUTES = {
    "transmat_": "transmat",
    "transition_coefs_": "transition_coefs",
    "covariate_rank_": "rank",
    "separated_": "separated",
}

SomePart = TypeVar("SomePart", bound=Part)


def _of_transitions(name: str) -> Any:
    """An attribute that lives in `transitions_` once a fit has made that, and else by itself."""
    field = _TRANSITION_ATTRIBUTES[name]

    def get(model: Any) -> Any:
        held = model.__dict__
        if name in held:
            return held[name]
        if (value := getattr(held.get("transitions_"), field, None)) is None:
            raise AttributeError(f"{type(model).__name__!r} object has no attribute {name!r}")
        return value

    def assign(model: Any, value: Any) -> None:
        held = model.__dict__
        if name not in held and hasattr(held.get("transitions_"), field):
            # A copy, since a shallow copy of the estimator shares the part.
            held["transitions_"] = held["transitions_"].replace(**{field: value})
        else:
            held[name] = value

    def delete(model: Any) -> None:
        get(model)
        assign(model, None)
        model.__dict__.pop(name, None)

    return property(get, assign, delete, f"After a fit, the same as `transitions_.{field}`.")


@shared_parameters
class HMM(BaseHMM):
    """A hidden Markov model whose states emit from any family of `fasthmm.emissions`.

    Its methods take `covariates`, of which each part reads the columns that it names.

    Parameters
    ----------
    n_components
    emission : Emission
        The family. Parameters that it sets are starting values, whatever `init_params` says, and
        serve for inference before any fit. `set_params` reaches its arguments as
        "emission__covariance_type" and the like.
    transitions : Transitions, optional
        A model from `fasthmm.transitions`, whose parameters and arguments work as the family's do.
        By default it is a `Logit` on the covariates that no family names, or else `Constant`.
    startprob_prior, transmat_prior
    algorithm, random_state, n_iter, tol, verbose, params, init_params, implementation
    n_init, stationary, fixed, tied, n_jobs

    Attributes
    ----------
    emission_ : Emission
        The fitted family. The letter "e" stands for all its parameters. Some families have
        letters for single ones too, such as "m" and "c" in `Gaussian`. `fit` refuses any other
        letter, except in a subclass with hooks.
    transitions_ : Transitions
        The fitted transition model. Its letter is "t". Where it has them, `transmat_`,
        `transition_coefs_`, `covariate_rank_` and `separated_` read and write its attributes.
    symbols_ : ndarray or dict
        What the columns of a categorical table stand for. For data of several columns, it is a
        dict from each labelled column to its labels.
    transition_coefs_ : ndarray of shape (K, K, 1 + C)
        The intercepts and slopes of the log-odds, with C covariates. Its letter is "t".
    covariate_names_ : tuple or None
        The covariates' column names, if they had any.
    covariate_levels_ : dict
        The levels of each categorical covariate, of which the first is the reference.
    covariate_rank_ : int
        How many of the fit's covariates were neither constant nor collinear.
    separated_ : ndarray of shape (K, K)
        True for the transitions whose coefficients the fit's data did not bound.
    startprob_, transmat_, feature_names_in_, monitor_
        As in `BaseHMM`, which also describes the methods.

    Examples
    --------
    >>> from fasthmm import HMM
    >>> from fasthmm.emissions import Poisson
    >>> X = [1, 0, 2, 1, 21, 19, 22, 18]
    >>> HMM(2, Poisson(), random_state=0).fit(X).emission_.lambdas.round()
    array([[ 1.],
           [20.]])
    """

    emission: Emission
    transitions: Transitions | None = None

    emission_: Any  # Its attributes are those of whichever family was given.
    symbols_: Array | dict[str | int, Array] = attributes.symbols
    transitions_: Any
    transmat_: ArrayAttribute = _of_transitions("transmat_")
    transition_coefs_: ArrayAttribute = _of_transitions("transition_coefs_")
    covariate_levels_: dict[str | int, Array]
    covariate_names_: tuple[str | int, ...] | None
    covariate_rank_: int = _of_transitions("covariate_rank_")
    separated_: Array | None = _of_transitions("separated_")

    def __init__(
        self,
        n_components: int = 1,
        emission: Emission | None = None,
        *,
        transitions: Transitions | None = None,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        algorithm: str = "viterbi",
        random_state: Seed = None,
        n_iter: int = _N_ITER,
        tol: float = _TOL,
        verbose: bool = False,
        params: str = "ste",
        init_params: str = "ste",
        implementation: str = "log",
        n_init: int | None = None,
        stationary: bool = False,
        fixed: Mapping[str, ArrayLike] | None = None,
        tied: Mapping[str, bool | ArrayLike] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    def set_params(self, **params: object) -> Self:
        """Change settings, as in scikit-learn.

        Parameters
        ----------
        **params : dict
            The new values by name. A name such as "emission__min_covar" changes a copy of the
            part, so other estimators that share it, and `emission_`, stay as they are.

        Returns
        -------
        self
            The estimator.

        Examples
        --------
        >>> from fasthmm import HMM
        >>> from fasthmm.emissions import Gaussian
        >>> model = HMM(2, Gaussian()).set_params(emission__covariance_type="full")
        >>> model.emission.covariance_type
        'full'
        """
        for setting in ("emission", "transitions"):
            part, prefix = params.get(setting, getattr(self, setting)), setting + "__"
            if names := [name for name in params if name.startswith(prefix)]:
                if not isinstance(part, Part):
                    raise ValueError(f"cannot set {names[0]}, since {setting} is {part!r}")
                changes = {name.removeprefix(prefix): params.pop(name) for name in names}
                params[setting] = part.replace().set_params(**changes)
        return super().set_params(**params)

    def get_stationary_distribution(self, covariates: Data | None = None) -> Array:
        """Compute the long-run share of time in each state.

        Parameters
        ----------
        covariates : array-like of shape (C,) or (n, C), dict, frame or its row, optional
            The values at which the covariates are held, for transitions that depend on them.

        Returns
        -------
        ndarray of shape (K,) or (n, K)
            The stationary distribution, at each row of a table. Where there are several,
            `startprob_` decides.

        Examples
        --------
        >>> from fasthmm import HMM
        >>> model = HMM(2)
        >>> model.transition_coefs_ = [[[0, 0], [-2, 1]], [[0, 0], [0, 0]]]
        >>> model.get_stationary_distribution([2.0])
        array([0.5, 0.5])
        """
        is_many = is_block(covariates)
        if covariates is not None and not is_many:
            covariates = as_one_row(covariates, "covariates")
        emission = self.emission_ if "emission_" in vars(self) else self.emission
        model = Model(self.n_components, self._start(), self._transitions(), emission or Emission())
        inputs = transition_inputs(self._read_covariates(model, covariates, None))
        return (
            self._long_run_shares(inputs)
            if is_many or inputs is None
            else self._long_run_shares(inputs)[0]
        )

    def _emission(self) -> Emission:
        family = getattr(self, "emission_", self.emission)
        if not isinstance(family, Emission):
            raise ValueError(f"emission must be a family such as Gaussian(), but is {family!r}")
        return family

    def _transitions(self) -> Transitions:
        held = self.__dict__
        transitions = _copy_of(held.get("transitions_", self.transitions))
        if self.transitions is None:
            coefs = held.get("transition_coefs_", transitions.__dict__.get("transition_coefs"))
            transitions = by_default(transitions, coefs is not None)
        for name, field in _TRANSITION_ATTRIBUTES.items():  # Those assigned before any fit.
            if name not in held:
                continue
            if hasattr(transitions, field):
                setattr(transitions, field, held[name])
            elif held[name] is not None and field not in ("rank", "separated"):
                raise ValueError(f"{name} is set, but {type(transitions).__name__} has no {field}")
        return transitions.under(self.transmat_prior, self._max_jump)

    def _prepared(self, model: Model, data: Dataset, covariates: Covariates | None) -> Model:
        if self.transitions is None and transition_inputs(covariates) is not None:
            transitions = by_default(model.transitions, True).checked(model.n_states)
            model = model._replace(transitions=transitions)
        return super()._prepared(model, data, covariates)

    def _read_covariates(
        self,
        model: Model,
        covariates: Any,
        rows: Dataset | Array | None,
        *,
        learn: bool = False,
        after: Covariates | None = None,
    ) -> Covariates | None:
        if covariates is None:
            refuse_lack(model, rows is not None)
            return None
        coding = Coding._make(map(self.__dict__.get, _CODING))
        may_choose = learn and self.transitions is None
        return read_covariates(model, covariates, rows, coding, learn, may_choose, after)

    def _named(self, model: Model | Part, setting: str) -> Set[str]:
        names, family = super()._named(model, setting), getattr(model, "emission", model)
        is_named = isinstance(family, Emission) and "e" in getattr(self, setting)
        return names | family.values().keys() if is_named else names

    def _starting_part(self, given: SomePart, current: Part) -> SomePart:
        """The settings of `given`, with the `current` parameters that `init_params` leaves out."""
        named = self._named(given, "init_params") | self._named(current, "init_params")
        kept = {n: x for n, x in current.values().items() if n not in named and x is not None}
        for parameter in set(given.parameters()) - set(current.parameters()):
            if parameter.name in kept:
                raise ValueError(
                    f"the fitted {parameter.name} mean something else under the new settings. "
                    f"Put {parameter.letter!r} in init_params"
                )
        return given.with_values(kept) if kept else given

    def _starting_model(self) -> Model:
        model, family = self._unchecked_model(), self.emission
        if not isinstance(family, Emission):
            family = model.emission
        family = self._starting_part(family, model.emission)
        for setting in () if self._overrides() else ("params", "init_params"):
            self._named(family, setting)  # Refuses what is no string of letters.
            _require_known_letters(getattr(self, setting), setting, family)
        # What `emission` and `transitions` set is never overwritten, so it gets no warning.
        given, current = _copy_of(self.transitions), model.transitions
        own = {name: None for name, x in given.values().items() if x is current.values().get(name)}
        blank = family.with_values(dict.fromkeys(family.values()))
        model = self._blanked(model.with_parts([model.start, current.with_values(own), blank]))
        if self.transitions is None:  # Without coefficients to keep, the fit's data decides.
            is_kept = "t" not in self.init_params and hasattr(self, "transition_coefs_")
            given = by_default(given, is_kept and self.transition_coefs_ is not None)
        transitions = self._starting_part(given, current).under(self.transmat_prior, self._max_jump)
        return Model(model.n_states, model.start, transitions, family)

    def _store(self, model: Model) -> None:
        for name in _TRANSITION_ATTRIBUTES:
            self.__dict__.pop(name, None)
        self.transitions_ = model.transitions.fitted()
        self._store_start(model)
        # Copies, or an edit of a parameter that was held fixed would reach `emission` too.
        values = {name: value.copy() for name, value in model.emission.values().items()}
        self.emission_ = model.emission.with_values(values)

    def _keep(self, fit: Fit, model: Model, observed: Observations) -> None:
        super()._keep(fit, model, observed)
        for name in _CODING:
            self.__dict__.pop(name, None)
        if observed.covariates is not None:
            self.__dict__.update(zip(_CODING, observed.covariates.coding, strict=True))


def _copy_of(transitions: Any) -> Transitions:
    if transitions is None:
        return Constant()
    if not isinstance(transitions, Transitions):
        raise ValueError(f"transitions must be a model such as Logit(), but is {transitions!r}")
    return transitions.replace()


def _require_known_letters(letters: Any, setting: str, family: Emission) -> None:
    meanings = {"s": "startprob_", "t": "transmat_", "e": "all of the emissions"}
    for name, letter, *_ in family.parameters():
        meanings.setdefault(letter, name.rpartition(".")[2])
    if unknown := sorted(set(map(str, letters)) - meanings.keys()):
        valid = ", ".join(f"{letter!r} ({meaning})" for letter, meaning in meanings.items())
        raise ValueError(
            f"{setting} has {''.join(unknown)!r}, which means nothing in an HMM of "
            f"{type(family).__name__} emissions. The letters are {valid}"
        )


@shared_parameters
class CategoricalHMM(BaseHMM):
    """A hidden Markov model that emits one symbol a row: a whole number, string or category.

    Parameters
    ----------
    n_components, startprob_prior, transmat_prior, emissionprob_prior
    n_features : int, optional
        The number of symbols, M. By default there are as many as the data shows.
    algorithm, random_state, n_iter, tol, verbose, params, init_params, implementation
    n_init, stationary, fixed, tied, n_jobs, min_count, unknown_symbols

    Attributes
    ----------
    emissionprob_ : ndarray of shape (K, M)
        The probability of each symbol in each state. Its letter is "e".
    symbols_ : ndarray
        What the columns of `emissionprob_` stand for, but for a last, pooled column. Assign it to
        name the columns of a preset table, or None to go by number.
    startprob_, transmat_, feature_names_in_, monitor_
        As in `BaseHMM`, which also describes the methods.

    Examples
    --------
    >>> from fasthmm import CategoricalHMM
    >>> model = CategoricalHMM(2, random_state=0).fit(list("aaaaaabbbbbbaaaaaa"))
    >>> model.symbols_.tolist(), model.emissionprob_.shape
    (['a', 'b'], (2, 2))
    """

    emissionprob_prior: ArrayLike
    n_features: int | None = attributes.n_symbols
    min_count: int | None
    unknown_symbols: str

    emissionprob_: ArrayAttribute
    symbols_: ArrayAttribute = attributes.symbols
    _n_features: int | None

    def __init__(
        self,
        n_components: int = 1,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        *,
        emissionprob_prior: ArrayLike = 1.0,
        n_features: int | None = None,
        algorithm: str = "viterbi",
        random_state: Seed = None,
        n_iter: int = _N_ITER,
        tol: float = _TOL,
        verbose: bool = False,
        params: str = "ste",
        init_params: str = "ste",
        implementation: str = "log",
        n_init: int | None = None,
        stationary: bool = False,
        fixed: Mapping[str, ArrayLike] | None = None,
        tied: Mapping[str, bool | ArrayLike] | None = None,
        n_jobs: int | None = None,
        min_count: int | None = None,
        unknown_symbols: str = "error",
    ) -> None:
        self._keep_settings(locals())

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return attributes.with_given_n_symbols(self, super().get_params(deep))

    def _emission(self) -> Categorical:
        return Categorical(
            getattr(self, "emissionprob_", None),
            self._n_features,
            self.emissionprob_prior,
            min_count=self.min_count,
            unknown_symbols=self.unknown_symbols,
        )


@shared_parameters
class GaussianHMM(BaseHMM):
    """A hidden Markov model with normal emissions.

    Parameters
    ----------
    n_components, covariance_type, min_covar, startprob_prior, transmat_prior
    means_prior, means_weight
    covars_prior : float or array-like, optional
        What is added to each state's scatter. By default there is no prior, so units do not
        matter.
    covars_weight : float or array-like
        What it has above 1, or above D for matrices, is added to each state's count of rows.
    algorithm, random_state, n_iter, tol, verbose, params, init_params, implementation
    n_init, stationary, fixed, tied, n_jobs

    Attributes
    ----------
    means_ : ndarray of shape (K, D)
        The mean of each state. Its letter is "m".
    covars_ : ndarray of shape (K, D, D)
        The covariance of each state. Its letter is "c". It may also be assigned as `(K,)` if
        "spherical", `(K, D)` if "diag" and `(D, D)` if "tied". Unless "full" it reads as a
        read-only copy, so assign it whole.
    n_features : int
        The number of columns, D.
    startprob_, transmat_, feature_names_in_, monitor_
        As in `BaseHMM`, which also describes the methods.

    Examples
    --------
    >>> import fasthmm
    >>> X = [0.1, -0.2, 0.0, 0.2, 5.1, 4.9, 5.2, 4.8]
    >>> model = fasthmm.GaussianHMM(2, random_state=0).fit(X)
    >>> model.predict(X)
    array([0, 0, 0, 0, 1, 1, 1, 1])
    """

    covariance_type: str = attributes.covariance_type
    min_covar: float | None
    means_prior: ArrayLike
    means_weight: ArrayLike
    covars_prior: ArrayLike | None
    covars_weight: ArrayLike

    means_: ArrayAttribute
    covars_: ArrayAttribute = attributes.covars
    n_features: int = attributes.width
    _widest_parameter = "means_"

    def __init__(
        self,
        n_components: int = 1,
        covariance_type: str = "diag",
        min_covar: float | None = None,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        means_prior: ArrayLike = 0,
        means_weight: ArrayLike = 0,
        covars_prior: ArrayLike | None = None,
        covars_weight: ArrayLike = 1,
        algorithm: str = "viterbi",
        random_state: Seed = None,
        n_iter: int = _N_ITER,
        tol: float = _TOL,
        verbose: bool = False,
        params: str = "stmc",
        init_params: str = "stmc",
        implementation: str = "log",
        *,
        n_init: int | None = None,
        stationary: bool = False,
        fixed: Mapping[str, ArrayLike] | None = None,
        tied: Mapping[str, bool | ArrayLike] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    def _attribute_places(self, model: Model) -> dict[str, Array]:
        covars, shape = model.values()["covars"], model.values()["means"].shape
        numbers = np.arange(1.0, covars.size + 1).reshape(covars.shape)
        return {"covars": as_matrices(numbers, self.covariance_type, *shape).astype(np.int64) - 1}

    def _emission(self) -> Gaussian:
        return Gaussian(
            getattr(self, "means_", None),
            getattr(self, "_covars_", None),
            self.covariance_type,
            self.min_covar,
            self.means_prior,
            self.means_weight,
            self.covars_prior,
            self.covars_weight,
        )


@shared_parameters
class GMMHMM(BaseHMM):
    """A hidden Markov model in which each state emits from a mixture of normal distributions.

    Parameters
    ----------
    n_components, n_mix, min_covar, startprob_prior, transmat_prior, weights_prior
    means_prior, means_weight
    covars_prior : float or array-like, optional
        The shape of an inverse-gamma prior on variances, or the scale matrix of an
        inverse-Wishart prior on matrices. None adds nothing.
    covars_weight : float or array-like, optional
        The scale of that inverse-gamma prior, or the degrees of freedom of the inverse-Wishart.
    algorithm, covariance_type, random_state, n_iter, tol, verbose, params, init_params
    implementation, n_init, stationary, fixed, tied, n_jobs

    Attributes
    ----------
    weights_ : ndarray of shape (K, M)
        The probability of each component in each state. Its letter is "w".
    means_ : ndarray of shape (K, M, D)
        The mean of each component. Its letter is "m".
    covars_ : ndarray
        The covariances: `(K, M)` if "spherical", `(K, M, D)` if "diag", `(K, M, D, D)` if "full",
        and `(K, D, D)` if "tied", which ties the components of each state. Its letter is "c".
    n_features : int
        The number of columns, D.
    startprob_, transmat_, feature_names_in_, monitor_
        As in `BaseHMM`, which also describes the methods.

    Examples
    --------
    >>> import numpy as np
    >>> from fasthmm import GMMHMM
    >>> X = np.random.default_rng(0).normal([0, 5] * 50 + [20, 25] * 50)
    >>> GMMHMM(2, n_mix=2, random_state=0).fit(X).means_.shape
    (2, 2, 1)
    """

    n_mix: int
    covariance_type: str
    min_covar: float | None
    weights_prior: ArrayLike
    means_prior: ArrayLike
    means_weight: ArrayLike
    covars_prior: ArrayLike | None
    covars_weight: ArrayLike | None

    weights_: ArrayAttribute
    means_: ArrayAttribute
    covars_: ArrayAttribute
    n_features: int = attributes.width
    _widest_parameter = "means_"

    def __init__(
        self,
        n_components: int = 1,
        n_mix: int = 1,
        min_covar: float | None = None,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        weights_prior: ArrayLike = 1.0,
        means_prior: ArrayLike = 0.0,
        means_weight: ArrayLike = 0.0,
        covars_prior: ArrayLike | None = None,
        covars_weight: ArrayLike | None = None,
        algorithm: str = "viterbi",
        covariance_type: str = "diag",
        random_state: Seed = None,
        n_iter: int = _N_ITER,
        tol: float = _TOL,
        verbose: bool = False,
        params: str = "stmcw",
        init_params: str = "stmcw",
        implementation: str = "log",
        *,
        n_init: int | None = None,
        stationary: bool = False,
        fixed: Mapping[str, ArrayLike] | None = None,
        tied: Mapping[str, bool | ArrayLike] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    def _emission(self) -> GaussianMixture:
        return GaussianMixture(
            getattr(self, "weights_", None),
            getattr(self, "means_", None),
            getattr(self, "covars_", None),
            self.n_mix,
            self.covariance_type,
            self.min_covar,
            self.weights_prior,
            self.means_prior,
            self.means_weight,
            self.covars_prior,
            self.covars_weight,
        )


@shared_parameters
class MultinomialHMM(BaseHMM):
    """A hidden Markov model whose rows count trials by outcome.

    For one symbol a row, use `CategoricalHMM`. Without `n_trials`, `sample` uses the total that
    all rows had in the fit.

    Parameters
    ----------
    n_components, n_trials, startprob_prior, transmat_prior
    algorithm, random_state, n_iter, tol, verbose, params, init_params, implementation
    n_init, stationary, fixed, tied, n_jobs

    Attributes
    ----------
    emissionprob_ : ndarray of shape (K, D)
        The probability of each outcome of a trial, in each state. Its letter is "e".
    n_features : int
        The number of columns, D.
    startprob_, transmat_, feature_names_in_, monitor_
        As in `BaseHMM`, which also describes the methods.

    Examples
    --------
    >>> from fasthmm import MultinomialHMM
    >>> X = [[1, 9], [2, 8], [0, 10], [9, 1], [8, 2], [10, 0]]
    >>> MultinomialHMM(2, random_state=0).fit(X).emissionprob_.round(1)
    array([[0.1, 0.9],
           [0.9, 0.1]])
    """

    n_trials: ArrayLike | None

    emissionprob_: ArrayAttribute
    n_features: int = attributes.width
    _widest_parameter = "emissionprob_"

    def __init__(
        self,
        n_components: int = 1,
        n_trials: ArrayLike | None = None,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        algorithm: str = "viterbi",
        random_state: Seed = None,
        n_iter: int = _N_ITER,
        tol: float = _TOL,
        verbose: bool = False,
        params: str = "ste",
        init_params: str = "ste",
        implementation: str = "log",
        *,
        n_init: int | None = None,
        stationary: bool = False,
        fixed: Mapping[str, ArrayLike] | None = None,
        tied: Mapping[str, bool | ArrayLike] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    def _emission(self) -> Multinomial:
        table = getattr(self, "emissionprob_", None)
        if table is not None and self.n_components == 1:
            table = _as_rows(table)
        return Multinomial(table, self.n_trials).replace(_fitted_trials=self._last_fit.n_trials)

    def _store(self, model: Model) -> None:
        super()._store(model)
        self._last_fit = self._last_fit._replace(
            n_trials=getattr(model.emission, "_fitted_trials", None)
        )


@shared_parameters
class PoissonHMM(BaseHMM):
    """A hidden Markov model whose columns are independent Poisson counts.

    A state's rate is estimated as (`lambdas_prior` + its events) / (`lambdas_weight` + its rows).
    Each of the two is a number, `(K,)` or `(K, D)`.

    Parameters
    ----------
    n_components, startprob_prior, transmat_prior, lambdas_prior, lambdas_weight
    algorithm, random_state, n_iter, tol, verbose, params, init_params, implementation
    n_init, stationary, fixed, tied, n_jobs

    Attributes
    ----------
    lambdas_ : ndarray of shape (K, D)
        The mean counts of each state. Its letter is "l".
    n_features : int
        The number of columns, D.
    startprob_, transmat_, feature_names_in_, monitor_
        As in `BaseHMM`, which also describes the methods.

    Examples
    --------
    >>> from fasthmm import PoissonHMM
    >>> PoissonHMM(2, random_state=0).fit([1, 0, 2, 1, 21, 19, 22, 18]).lambdas_.round()
    array([[ 1.],
           [20.]])
    """

    lambdas_prior: ArrayLike
    lambdas_weight: ArrayLike

    lambdas_: ArrayAttribute
    n_features: int = attributes.width
    _widest_parameter = "lambdas_"

    def __init__(
        self,
        n_components: int = 1,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        lambdas_prior: ArrayLike = 0.0,
        lambdas_weight: ArrayLike = 0.0,
        algorithm: str = "viterbi",
        random_state: Seed = None,
        n_iter: int = _N_ITER,
        tol: float = _TOL,
        verbose: bool = False,
        params: str = "stl",
        init_params: str = "stl",
        implementation: str = "log",
        *,
        n_init: int | None = None,
        stationary: bool = False,
        fixed: Mapping[str, ArrayLike] | None = None,
        tied: Mapping[str, bool | ArrayLike] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    def _emission(self) -> Poisson:
        lambdas = getattr(self, "lambdas_", None)
        if lambdas is not None and self.n_components == 1:
            lambdas = _as_rows(lambdas)
        return Poisson(lambdas, self.lambdas_prior, self.lambdas_weight)


def _as_rows(value: Any) -> Any:
    """The table of a model with one state, which may be given as its row. Labels are kept."""
    if np.ndim(value) >= 2:
        return value
    return [value] if is_instance(value, "pandas", "Series") else np.atleast_2d(value)
