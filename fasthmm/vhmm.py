"""The variational Bayes estimators, at hmmlearn's import path."""

from __future__ import annotations

from typing import Any

from fasthmm._data import Schema, checks
from fasthmm._docstrings import shared_parameters
from fasthmm._hmmlearn import attributes
from fasthmm._model.model import Model
from fasthmm._typing import Array, ArrayAttribute, ArrayLike, Seed
from fasthmm._variational.dirichlet import DirichletCategorical
from fasthmm._variational.normal_wishart import NormalWishart, per_entry
from fasthmm.base import _N_ITER, _TOL, VariationalBaseHMM
from fasthmm.emissions._normal import covariance_types
from fasthmm.emissions._normal.matrices import whiten
from fasthmm.emissions.categorical import Categorical
from fasthmm.emissions.gaussian import Gaussian

__all__ = ["VariationalCategoricalHMM", "VariationalGaussianHMM"]


@shared_parameters
class VariationalCategoricalHMM(VariationalBaseHMM):
    """`CategoricalHMM` with Dirichlet posteriors over its parameters.

    Parameters
    ----------
    n_components, startprob_prior, transmat_prior, emissionprob_prior
    n_features : int, optional
        The number of symbols, M. By default there are as many as the data shows.
    algorithm, random_state, n_iter, tol, verbose, params, init_params, implementation
    n_init, n_jobs

    Attributes
    ----------
    emissionprob_prior_, emissionprob_posterior_ : ndarray of shape (K, M)
        The counts of the Dirichlet distributions over each state's symbols. Their letter is "e".
    emissionprob_ : ndarray of shape (K, M)
        The posterior mean.
    symbols_ : ndarray
        What the columns of `emissionprob_` stand for.
    startprob_prior_, startprob_posterior_, transmat_prior_, transmat_posterior_
        As in `VariationalBaseHMM`, which describes how a fit starts.
    startprob_, transmat_, feature_names_in_, monitor_
        As in `BaseHMM`, which also describes the methods.

    Examples
    --------
    >>> from fasthmm import VariationalCategoricalHMM
    >>> model = VariationalCategoricalHMM(2, random_state=0).fit([0] * 10 + [1] * 10)
    >>> round(float(model.emissionprob_posterior_.sum()))
    22
    """

    n_features: int | None = attributes.n_symbols

    emissionprob_prior_: ArrayAttribute
    emissionprob_posterior_: ArrayAttribute
    emissionprob_: ArrayAttribute
    symbols_: ArrayAttribute = attributes.symbols
    _n_features: int | None

    def __init__(
        self,
        n_components: int = 1,
        startprob_prior: ArrayLike | None = None,
        transmat_prior: ArrayLike | None = None,
        emissionprob_prior: ArrayLike | None = None,
        n_features: int | None = None,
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
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return attributes.with_given_n_symbols(self, super().get_params(deep))

    def _emission(self) -> Categorical:
        return Categorical(getattr(self, "emissionprob_", None), self._n_features)

    def _template(self) -> tuple[Model, Schema]:
        """The model to start from holds arrays already, so labels come from what was preset."""
        table = getattr(self, "emissionprob_posterior_", None)
        family = self._emission() if table is None else Categorical(table)
        model, schema = super()._template()
        return model, schema if "e" in self.init_params else family.by_name(schema)[1]

    def _believed_emission(self, n_states: int) -> DirichletCategorical:
        mean, total = self._dirichlet("emissionprob", "e", (n_states, self._n_features))
        prior = self._prior("emissionprob", "e")
        return DirichletCategorical(mean, self._n_features, prior, emissionprob_total=total)


@shared_parameters
class VariationalGaussianHMM(VariationalBaseHMM):
    """`GaussianHMM` with Normal-Wishart or Normal-Gamma posteriors over its parameters.

    Parameters
    ----------
    n_components, covariance_type, startprob_prior, transmat_prior
    means_prior : float or array-like, optional
        The centre of the prior on the means. By default it is the data's mean.
    beta_prior : float or array-like, optional
        The weight of `means_prior`, as a number of pseudo-observations. By default it is 1.
    dof_prior : float or array-like, optional
        The pseudo-observations that the prior on each precision rests on. By default there are D.
    scale_prior : float or array-like, optional
        Their scatter, in the compact shape of the type. One number stands for that multiple of
        the identity. By default it is a thousandth of each column's variance.
    algorithm, random_state, n_iter, tol, verbose, params, init_params, implementation
    n_init, n_jobs

    Attributes
    ----------
    means_prior_, means_posterior_, beta_prior_, beta_posterior_ : ndarray
        The distributions over the means. Their letter is "m".
    dof_prior_, dof_posterior_, scale_prior_, scale_posterior_ : ndarray
        The distributions over the precisions. Their letter is "c".
    means_ : ndarray of shape (K, D)
        The same as `means_posterior_`.
    covars_ : ndarray of shape (K, D, D)
        `scale_posterior_` over `dof_posterior_`.
    n_features : int
        The number of columns, D.
    startprob_prior_, startprob_posterior_, transmat_prior_, transmat_posterior_
        As in `VariationalBaseHMM`, which describes how a fit starts.
    startprob_, transmat_, feature_names_in_, monitor_
        As in `BaseHMM`, which also describes the methods.

    Examples
    --------
    >>> import numpy as np
    >>> from fasthmm import VariationalGaussianHMM
    >>> X = np.random.default_rng(0).normal([0] * 100 + [8] * 100)
    >>> VariationalGaussianHMM(2, random_state=0).fit(X).means_.round()
    array([[0.],
           [8.]])
    """

    covariance_type: str = attributes.covariance_type

    means_prior_: ArrayAttribute
    means_posterior_: ArrayAttribute
    beta_prior_: ArrayAttribute
    beta_posterior_: ArrayAttribute
    dof_prior_: ArrayAttribute
    dof_posterior_: ArrayAttribute
    scale_prior_: ArrayAttribute
    scale_posterior_: ArrayAttribute
    covars_: ArrayAttribute = attributes.covars
    n_features: int = attributes.width
    _widest_parameter = "means_"

    def __init__(
        self,
        n_components: int = 1,
        covariance_type: str = "full",
        startprob_prior: ArrayLike | None = None,
        transmat_prior: ArrayLike | None = None,
        means_prior: ArrayLike | None = None,
        beta_prior: ArrayLike | None = None,
        dof_prior: ArrayLike | None = None,
        scale_prior: ArrayLike | None = None,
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
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    @property
    def means_(self) -> Array:
        """The same as `means_posterior_`."""
        return self.means_posterior_

    @means_.setter
    def means_(self, means: Array) -> None:
        self.means_posterior_ = means

    def _emission(self) -> Gaussian:
        means, covars = getattr(self, "means_", None), getattr(self, "_covars_", None)
        return Gaussian(means, covars, self.covariance_type)

    def _believed_emission(self, n_states: int) -> NormalWishart:
        kind = covariance_types.read_covariance_type(self.covariance_type)
        dof = self._positive("dof_posterior_", "c", () if kind == "tied" else (n_states,))
        scale = self._preset("scale_posterior_", "c")
        if scale is None:
            covars = self._preset("_covars_", "c")
        elif dof is None:
            raise ValueError("scale_posterior_ is set, but means nothing without dof_posterior_")
        else:
            scale = covariance_types.compacted(scale, kind, n_states, "scale_posterior_")
            if kind in ("full", "tied"):
                whiten(scale, "scale_posterior_")
            else:
                checks.require_between(scale, "scale_posterior_", "finite and positive", 0.0)
            covars = scale / per_entry(dof, scale)
        return NormalWishart(
            self._preset("means_posterior_", "m"),
            covars,
            kind,
            means_prior=self._prior("means", "m"),
            beta=self._positive("beta_posterior_", "m", (n_states,)),
            dof=dof,
            beta_prior=self._prior("beta", "m"),
            dof_prior=self._prior("dof", "c"),
            scale_prior=self._prior("scale", "c"),
        )
