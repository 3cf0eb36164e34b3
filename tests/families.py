"""Every emission family, with a three-state model of it and its density from scipy.stats."""

import doctest
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import stats

from fasthmm import HMM, emissions
from fasthmm.emissions._univariate import Univariate
from tests.oracles import log

START = np.array([0.5, 0.3, 0.2])
TRANSMAT = np.array([[0.8, 0.15, 0.05], [0.1, 0.8, 0.1], [0.08, 0.12, 0.8]])

MEANS = np.array([[0.0, 1.0], [4.0, -2.0], [-3.0, 5.0]])
VARIANCES = np.array([[1.0, 0.5], [0.7, 1.5], [2.0, 0.8]])
MATRICES = VARIANCES[:, None] * np.eye(2) + [[0, 0.3], [0.3, 0]]
RATES = np.array([[1.0, 12.0], [8.0, 2.0], [25.0, 30.0]])
CHANCES = np.array([[0.7, 0.1, 0.1, 0.1], [0.1, 0.6, 0.2, 0.1], [0.05, 0.05, 0.3, 0.6]])
ANGLES = np.array([[0.0, 2.9], [2.0, -1.0], [-2.0, 1.0]])


@dataclass(eq=False)
class Exponential(emissions.CustomEmission):
    """A user's family."""

    rates: Any = None

    domains: ClassVar = {"rates": "positive"}
    handles_gaps = True

    def in_support(self, X):
        return X > 0

    def initial(self, X):
        return {"rates": 1 / np.nanmean(X, axis=0)}

    def log_density(self, X):
        return np.nansum(np.log(self.rates) - self.rates * X[:, None], axis=2)

    def statistics(self, X, weights):
        return {
            "rows": np.einsum("nk,nd->kd", weights, X == X),
            "time": np.einsum("nk,nd->kd", weights, np.nan_to_num(X)),
        }

    def estimate(self, sums):
        return {"rates": sums["rows"] / sums["time"]}

    def sample(self, states, rng):
        return rng.exponential(1 / self.rates[states])

    def mean(self):
        return 1 / self.rates

    def cdf(self, values):
        return -np.expm1(-self.rates * np.maximum(values[:, None], 0))


def by_column(log_density):
    """From the `(n, K, D)` densities of each value to those of rows, without the missing."""

    def of_rows(family, X):
        return np.where(np.isnan(X[:, None]), 0, log_density(family, X[:, None])).sum(axis=2)

    return of_rows


def by_row(log_density):
    """From one state's density of rows that show the same columns to the whole table."""

    def of_rows(family, X):
        table, shown = np.zeros((len(X), 3)), ~np.isnan(X)
        for seen in np.unique(shown[shown.any(axis=1)], axis=0):
            rows = (shown == seen).all(axis=1)
            for k in range(3):
                table[rows, k] = log_density(family, k, X[rows][:, seen], seen)
        return table

    return of_rows


def normal(x, seen, mean, covar):
    matrix = covar if np.ndim(covar) == 2 else covar * np.eye(len(mean))
    return stats.multivariate_normal.logpdf(x, mean[seen], matrix[np.ix_(seen, seen)])


@by_row
def gaussian(family, k, x, seen):
    covar = family.covars if family.covariance_type == "tied" else family.covars[k]
    return normal(x, seen, family.means[k], covar)


@by_row
def mixture(family, k, x, seen):
    parts = zip(family.weights[k], family.means[k], family.covars[k], strict=True)
    return np.logaddexp.reduce([np.log(weight) + normal(x, seen, *rest) for weight, *rest in parts])


@by_row
def student(family, k, x, seen):
    matrix = (
        family.dispersions[k] if family.dispersions.ndim == 3 else np.diag(family.dispersions[k])
    )
    location, matrix = family.locations[k, seen], matrix[np.ix_(seen, seen)]
    return stats.multivariate_t.logpdf(x, location, matrix, family.dofs[k])


@by_row
def multinomial(family, k, x, seen):
    chances = family.emissionprob[k]
    if not seen.all():
        x = np.column_stack([x, family.n_trials - x.sum(axis=1)])
        chances = [*chances[seen], chances[~seen].sum()]
    return stats.multinomial.logpmf(x, x.sum(axis=1), chances)


def autoregressive(family, X):
    table = np.zeros((len(X), 3))
    noise = emissions.Gaussian(family.intercepts, family.covars, "full")
    for k in range(3):  # A missing lag leaves the whole residual missing.
        residuals = X[1:] - (X[:-1, None] * family.coefficients[k, 0]).sum(axis=2)
        table[1:, k] = gaussian(noise, residuals)[:, k]
    return table


def categorical(family, X):
    return np.where(np.isnan(X), 0, log(family.emissionprob).T[np.nan_to_num(X[:, 0]).astype(int)])


@by_column
def gamma(family, x):
    shapes, zero_mass = (family.means / family.sds) ** 2, family.zero_mass
    positive = stats.gamma.logpdf(np.where(x == 0, 1, x), shapes, scale=family.means / shapes)
    return np.where(x == 0, log(zero_mass), log(1 - zero_mass) + positive)


@by_column
def negative_binomial(family, x):
    dispersions = np.where(family.dispersions > 0, family.dispersions, 1)
    spread = stats.nbinom.logpmf(x, 1 / dispersions, 1 / (1 + dispersions * family.means))
    return np.where(family.dispersions > 0, spread, stats.poisson.logpmf(x, family.means))


poisson = by_column(lambda f, x: stats.poisson.logpmf(x, f.lambdas))
bernoulli = by_column(lambda f, x: stats.bernoulli.logpmf(x, f.probs))
von_mises = by_column(lambda f, x: stats.vonmises.logpdf(x, f.concentrations, f.means))
lognormal = by_column(lambda f, x: stats.lognorm.logpdf(x, f.covars**0.5, scale=np.exp(f.means)))
weibull = by_column(lambda f, x: stats.weibull_min.logpdf(x, f.shapes, scale=f.scales))
exponential = by_column(lambda f, x: stats.expon.logpdf(x, scale=1 / f.rates))


def zero_inflated(log_density):
    def of_column(family, x, d):
        own = family.with_values({name: each[:, [d]] for name, each in family.values().items()})
        mass, counts = own.zero_mass.T, log_density(own, x)
        mixed = np.logaddexp(log(mass * (x == 0)), log(1 - mass) + counts)
        return np.where(np.isnan(x), 0, mixed)

    return lambda family, X: sum(of_column(family, X[:, [d]], d) for d in range(X.shape[1]))


def independent(family, X):
    parts = zip((gamma, von_mises, poisson), family.parts.values(), X.T, strict=True)
    return sum(density(part, column[:, None]) for density, part, column in parts)


def model_of(family, **settings):
    model = HMM(3, family, **settings)
    model.startprob_, model.transmat_ = START.copy(), TRANSMAT.copy()
    return model


@dataclass
class Case:
    family: emissions.Emission
    log_density: Callable  # (family, X of one sequence) -> (T, K)

    def model(self, **settings):
        return model_of(self.family, **settings)

    def blank(self):
        return self.family.with_values(dict.fromkeys(self.family.values()))

    def draw(self, n_rows, seed=0, gaps=False):
        """Rows and their states. With `gaps`, some rows and some single values are missing."""
        X, states = self.model().sample(n_rows, random_state=seed)
        if gaps:
            rng, X = np.random.default_rng(seed), X.astype(float)
            X[3::7] = np.nan
            X[np.arange(1, n_rows, 5), rng.integers(X.shape[1], size=(n_rows + 3) // 5)] = np.nan
        return X, states


_COMPONENTS = MEANS[:, None] * 2 + [[-1.5, -1.5], [1.5, 1.5]]
_COEFFICIENTS = np.array([[[0.5, 0.1], [0, 0.3]], [[-0.4, 0], [0.2, 0.1]], [[0.1, -0.3], [0, 0.4]]])
_BITS = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 0], [1, 0, 0, 0, 1, 1]])
_DOFS = np.array([3.0, 4.0, 5.0])
_PARTS = {
    0: emissions.Gamma(RATES[:, :1], RATES[:, :1] / 2, np.array([[0.2], [0.05], [0.1]])),
    1: emissions.VonMises(ANGLES[:, :1], 4 * VARIANCES[:, :1]),
    2: emissions.Poisson(RATES[:, 1:]),
}

CASES = {
    "gaussian-spherical": Case(emissions.Gaussian(MEANS, VARIANCES[:, 0], "spherical"), gaussian),
    "gaussian-diag": Case(emissions.Gaussian(MEANS, VARIANCES, "diag"), gaussian),
    "gaussian-full": Case(emissions.Gaussian(MEANS, MATRICES, "full"), gaussian),
    "gaussian-tied": Case(emissions.Gaussian(MEANS, MATRICES[0], "tied"), gaussian),
    "categorical": Case(
        emissions.Categorical(np.kron(0.91 * np.eye(3) + 0.03, [0.7, 0.3]), 6), categorical
    ),
    "mixture": Case(
        emissions.GaussianMixture(
            np.array([[0.4, 0.6], [0.5, 0.5], [0.7, 0.3]]),
            _COMPONENTS,
            np.stack([VARIANCES, VARIANCES[::-1]], axis=1) / 2,
            n_mix=2,
        ),
        mixture,
    ),
    "lognormal": Case(emissions.LogNormal(MEANS / 2, VARIANCES / 4), lognormal),
    "student-diag": Case(emissions.StudentT(MEANS * 2, VARIANCES, _DOFS), student),
    "student-full": Case(emissions.StudentT(MEANS * 2, MATRICES, _DOFS, "full"), student),
    "autoregressive": Case(
        emissions.Autoregressive(1, MEANS, _COEFFICIENTS[:, None], MATRICES), autoregressive
    ),
    "independent": Case(emissions.Independent(_PARTS), independent),
    "poisson": Case(emissions.Poisson(RATES), poisson),
    "multinomial": Case(emissions.Multinomial(CHANCES, 8), multinomial),
    "bernoulli": Case(emissions.Bernoulli(0.1 + 0.8 * _BITS), bernoulli),
    "negative-binomial": Case(emissions.NegativeBinomial(RATES, VARIANCES / 6), negative_binomial),
    "poisson-zeros": Case(
        emissions.Poisson(RATES + 1, zero_mass=VARIANCES / 8), zero_inflated(poisson)
    ),
    "negative-binomial-zeros": Case(
        emissions.NegativeBinomial(RATES + 2, VARIANCES / 8, VARIANCES / 8),
        zero_inflated(negative_binomial),
    ),
    "gamma": Case(emissions.Gamma(RATES, RATES * VARIANCES / 3), gamma),
    "gamma-zeros": Case(emissions.Gamma(RATES, RATES * VARIANCES / 3, VARIANCES / 10), gamma),
    "von-mises": Case(emissions.VonMises(ANGLES, 4 * VARIANCES), von_mises),
    "weibull": Case(emissions.Weibull(1.5 + VARIANCES, RATES), weibull),
    "custom": Case(Exponential(RATES**2), exponential),
}


def from_docstring(kind):
    """The case of a `Univariate` family: the `family` of its example, with its own density."""
    namespace = {"np": np}
    for example in doctest.DocTestParser().get_examples(kind.__doc__):
        exec(example.source, namespace)
    return Case(namespace["family"].checked(3), by_column(kind.log_density))


UNIVARIATE = [
    name
    for name in emissions.__all__
    if issubclass(kind := getattr(emissions, name), Univariate) and not kind.is_recordable
]
CASES |= {name: from_docstring(getattr(emissions, name)) for name in UNIVARIATE}
