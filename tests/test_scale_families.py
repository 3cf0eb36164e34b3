"""Every kind of model learns online, and from a bag, what it learns from an array."""

import numpy as np
import pytest
from sklearn.base import clone

from fasthmm import HMM, emissions, vhmm

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def normal(rng, z):
    return rng.normal(4 * z, 1 + z, (len(z), 2))


def symbols(rng, z):
    return rng.binomial(4, 0.15 + 0.7 * z)


def humps(rng, z):
    return rng.normal(10 * z + 4 * rng.integers(2, size=z.shape))


def shares(rng, z):
    return rng.multinomial(10, np.where(z, [0.6, 0.3, 0.1], [0.1, 0.3, 0.6]))


def mixed(rng, z):
    return np.hstack([symbols(rng, z), normal(rng, z)])


def of(family, **settings):
    return HMM(2, family, **settings)


PARTS = {0: emissions.Categorical(), (1, 2): emissions.Gaussian()}
CASES = {
    "categorical": (of(emissions.Categorical()), symbols),
    **{
        kind: (of(emissions.Gaussian(covariance_type=kind)), normal)
        for kind in ("spherical", "diag", "full", "tied")
    },
    "stationary": (of(emissions.Gaussian(), stationary=True), normal),
    "mixture": (of(emissions.GaussianMixture(n_mix=2)), humps),
    "student": (of(emissions.StudentT()), lambda rng, z: 5 * z + rng.standard_t(4, z.shape)),
    "lognormal": (of(emissions.LogNormal()), lambda rng, z: np.exp(normal(rng, z))),
    "autoregressive": (of(emissions.Autoregressive()), normal),
    "independent": (of(emissions.Independent(PARTS)), mixed),
    "poisson": (of(emissions.Poisson()), lambda rng, z: rng.poisson(2 + 8 * z)),
    "multinomial": (of(emissions.Multinomial()), shares),
    "bernoulli": (
        of(emissions.Bernoulli()),
        lambda rng, z: rng.random((len(z), 3)) < 0.1 + 0.7 * z,
    ),
    "negative binomial": (
        of(emissions.NegativeBinomial()),
        lambda rng, z: rng.negative_binomial(4, 0.6 - 0.45 * z),
    ),
    "gamma": (of(emissions.Gamma()), lambda rng, z: rng.gamma(2 + 6 * z, 1 + z)),
    "von mises": (of(emissions.VonMises()), lambda rng, z: rng.vonmises(np.pi * z, 4)),
    "variational categorical": (vhmm.VariationalCategoricalHMM(2), symbols),
    "variational gaussian": (vhmm.VariationalGaussianHMM(2), normal),
}


def case(name, n_sequences, length):
    model, draw = CASES[name]
    rng = np.random.default_rng(0)
    paths = (rng.random((n_sequences, length, 1)) < 0.1).cumsum(axis=1) % 2
    return clone(model).set_params(random_state=0, n_init=1), [draw(rng, z) for z in paths]


@pytest.mark.parametrize("name", CASES)
def test_partial_fit_approaches_the_batch_optimum(name):
    model, batches = case(name, 30, 300)
    best = clone(model).fit(batches).score(batches)
    first = best - model.partial_fit(batches[0]).score(batches)
    for batch in 4 * batches:
        model.partial_fit(batch)
    # Half a unit for each parameter is what chance puts between the truth and the optimum.
    assert abs(best - model.score(batches)) < min(model.n_parameters() / 2, first / 4)


@pytest.mark.parametrize("name", CASES)
def test_a_bag_gives_the_local_fit(name):
    bag = pytest.importorskip("dask.bag")
    model, sequences = case(name, 10, 2000)
    local = clone(model.set_params(n_iter=4)).fit(sequences)
    model.fit(bag.from_sequence(sequences, npartitions=3))
    expected = local._model().values()
    for parameter, value in model._model().values().items():
        np.testing.assert_allclose(value, expected[parameter], 1e-10, 1e-10, err_msg=parameter)
    assert model.sample(5, 0)[0].shape == local.sample(5, 0)[0].shape
