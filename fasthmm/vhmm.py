"""The variational Bayes estimators, at hmmlearn's import path."""

from typing import Any

from fasthmm._data import Schema, checks
from fasthmm._estimators.categorical import Alphabet
from fasthmm._estimators.gaussian import Covariances
from fasthmm._estimators.named_columns import by_name
from fasthmm._estimators.training import N_ITER, TOL
from fasthmm._estimators.variational import VariationalBaseHMM
from fasthmm._model.model import Model
from fasthmm._typing import Array
from fasthmm._variational.dirichlet import DirichletCategorical
from fasthmm._variational.normal_wishart import NormalWishart, per_entry
from fasthmm.emissions._normal import shapes
from fasthmm.emissions._normal.factors import whiten
from fasthmm.emissions.categorical import Categorical
from fasthmm.emissions.gaussian import Gaussian

__all__ = ["VariationalCategoricalHMM", "VariationalGaussianHMM"]


class VariationalCategoricalHMM(Alphabet, VariationalBaseHMM):
    """`CategoricalHMM` with Dirichlet posteriors over its parameters.

    `emissionprob_prior` defaults to 1 / `n_features`. A fit leaves `emissionprob_prior_`,
    `emissionprob_posterior_` (letter "e") and the latter's mean, `emissionprob_`.
    `VariationalBaseHMM` describes the rest.
    """

    def __init__(
        self,
        n_components: int = 1,
        startprob_prior: Any = None,
        transmat_prior: Any = None,
        emissionprob_prior: Any = None,
        n_features: int | None = None,
        algorithm: str = "viterbi",
        random_state: Any = None,
        n_iter: int = N_ITER,
        tol: float = TOL,
        verbose: bool = False,
        params: str = "ste",
        init_params: str = "ste",
        implementation: str = "log",
        *,
        n_init: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self._keep_settings(locals())

    def _emission(self) -> Categorical:
        return Categorical(getattr(self, "emissionprob_", None), self._n_features)

    def _template_and_schema(self) -> tuple[Model, Schema]:
        """The model to start from holds arrays already, so labels come from what was preset."""
        table = getattr(self, "emissionprob_posterior_", None)
        family = self._emission() if table is None else Categorical(table)
        model, schema = super()._template_and_schema()
        return model, schema if "e" in self.init_params else by_name(family, schema)[1]

    def _believed_emission(self, n_states: int) -> DirichletCategorical:
        mean, total = self._dirichlet("emissionprob", "e", (n_states, self._n_features))
        prior = self._prior("emissionprob", "e")
        return DirichletCategorical(mean, self._n_features, prior, emissionprob_total=total)


class VariationalGaussianHMM(Covariances, VariationalBaseHMM):
    """`GaussianHMM` with Normal-Wishart or Normal-Gamma posteriors over its parameters.

    Parameters
    ----------
    covariance_type
        "full", "tied", "diag" or "spherical".
    means_prior, beta_prior
        Each mean is pulled to `means_prior` as if by `beta_prior` rows (letter "m"). The defaults
        are the data's mean and 1.
    dof_prior, scale_prior
        Each precision rests on `dof_prior` rows whose scatter is `scale_prior` (letter "c"), in
        the compact shape of the type; one number stands for that multiple of the identity. The
        defaults are the number of columns and a thousandth of each column's variance.

    A fit leaves each of the four as `NAME_prior_` and `NAME_posterior_`. `means_` is
    `means_posterior_`, and `covars_` is `scale_posterior_` over `dof_posterior_`.
    `VariationalBaseHMM` describes the rest.
    """

    means_posterior_: Array

    def __init__(
        self,
        n_components: int = 1,
        covariance_type: str = "full",
        startprob_prior: Any = None,
        transmat_prior: Any = None,
        means_prior: Any = None,
        beta_prior: Any = None,
        dof_prior: Any = None,
        scale_prior: Any = None,
        algorithm: str = "viterbi",
        random_state: Any = None,
        n_iter: int = N_ITER,
        tol: float = TOL,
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
        return self.means_posterior_

    @means_.setter
    def means_(self, means: Array) -> None:
        self.means_posterior_ = means

    def _emission(self) -> Gaussian:
        means, covars = getattr(self, "means_", None), getattr(self, "_covars_", None)
        return Gaussian(means, covars, self.covariance_type)

    def _believed_emission(self, n_states: int) -> NormalWishart:
        kind = shapes.read_covariance_type(self.covariance_type)
        dof = self._positive("dof_posterior_", "c", () if kind == "tied" else (n_states,))
        scale = self._preset("scale_posterior_", "c")
        if scale is None:
            covars = self._preset("_covars_", "c")
        elif dof is None:
            raise ValueError("scale_posterior_ is set, but means nothing without dof_posterior_")
        else:
            scale = shapes.compacted(scale, kind, n_states, "scale_posterior_")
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
