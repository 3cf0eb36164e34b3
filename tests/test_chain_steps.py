"""The EM steps of starts, transition models and variational parts: replays and Q functions."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fasthmm._data.covariates import Covariates
from fasthmm._fit.blending import entries, with_entries
from fasthmm._fit.em import em_step
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._variational.dirichlet import (
    DirichletCategorical,
    DirichletStart,
    DirichletTransitions,
)
from fasthmm._variational.normal_wishart import NormalWishart
from fasthmm.emissions import Gaussian
from fasthmm.transitions.constant import Constant
from fasthmm.transitions.logit import Logit
from fasthmm.transitions.start import FreeStart, StationaryStart
from tests.test_replay import assert_replays_are_steps

LENGTHS = [[400], [8] * 50, [2, 368, 3, 27]]


def random_matrix(n_states, zeros=False):
    matrix = np.random.default_rng(n_states).uniform(0.1, 1, (n_states, n_states))
    matrix += 3 * np.eye(n_states)
    if zeros:
        matrix[0, 2] = matrix[1, 1] = 0
    return matrix / matrix.sum(axis=1, keepdims=True)


def task(start, transitions, lengths=(400,), covariates=None, gap=2.0, weighted=False):
    n_states, rng = transitions.transmat.shape[0], np.random.default_rng(0)
    path = rng.integers(n_states, size=sum(lengths)).repeat(rng.integers(1, 5, sum(lengths)))
    family = Gaussian(gap * np.arange(n_states)[:, None] + 0.3, np.ones((n_states, 1)))
    data = family.read(rng.normal(gap * path[: sum(lengths)]), lengths, None)
    weights = rng.uniform(0.5, 3, len(lengths)) if weighted else None
    covariates = None if covariates is None else Covariates(covariates)
    model = Model(n_states, start, transitions, family).checked().prepare(data, covariates)
    return model, Observations(data, weights=weights, covariates=covariates)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("n_states", [2, 3, 6])
@pytest.mark.parametrize("prior", [1.0, 2.5])
def test_a_stationary_start_is_replayed(lengths, n_states, prior):
    chain = StationaryStart(prior), Constant(random_matrix(n_states)).under(prior, None)
    assert_replays_are_steps(*task(*chain, lengths, weighted=prior > 1))


def test_a_stationary_start_is_replayed_with_zeros_and_with_a_held_matrix():
    model, source = task(StationaryStart(), Constant(random_matrix(3, zeros=True)))
    assert_replays_are_steps(model, source)
    assert_replays_are_steps(model, source, {"means"})


def chain_q(model, sums):
    """`Model.q_function` without the emissions' term."""
    return model._replace(emission=SimpleNamespace(q_function=lambda _: (0.0, {}))).q_function(sums)


def assert_q_is_right(model, source, log_prior):
    """Its gradient against differences of itself and of the score, and its rise in an M-step."""
    sums, rng = source.expect(model), np.random.default_rng(1)
    parameters = model.start.parameters() + model.transitions.parameters()
    stepped = model.m_step(sums, {parameter.name for parameter in parameters})
    assert chain_q(stepped, sums)[0] > chain_q(model, sums)[0]

    def moved(model, name, domain, step):
        value = model.values()[name]
        if domain != "simplex":
            step = step * ~np.eye(len(value), dtype=bool)[..., None]  # Staying is the reference.
            return model.with_values({name: value + step})
        value = with_entries(value, entries(value) * np.exp(step))
        if sparse.issparse(value):
            totals = value.sum(axis=1).repeat(np.diff(value.indptr))
        else:
            totals = value.sum(axis=-1, keepdims=True)
        return model.with_values({name: with_entries(value, entries(value) / totals)})

    def score(model):
        return source.expect(model).log_likelihood + log_prior(model)

    for name, _, domain, _ in parameters * 3:
        step = 1e-5 * rng.normal(size=entries(model.values()[name]).shape)
        other = moved(model, name, domain, 3e4 * step[::-1])
        for at, function in (model, score), (other, lambda each: chain_q(each, sums)[0]):
            up, down = (moved(at, name, domain, sign * step) for sign in (1, -1))
            change = entries(up.values()[name]) - entries(down.values()[name])
            expected = (chain_q(at, sums)[1][name] * change).sum()
            assert_allclose(function(up) - function(down), expected, rtol=1e-5, atol=1e-11)
    return stepped, sums


@pytest.mark.parametrize("stationary", [False, True])
@pytest.mark.parametrize("form", ["dense", "zeros", "sparse", "two classes"])
@pytest.mark.parametrize("prior", [1.0, 2.5])
def test_the_q_function_of_a_constant_chain(stationary, form, prior):
    matrix = random_matrix(4, zeros=form != "dense")
    if form == "two classes":
        matrix = np.kron(np.eye(2), random_matrix(2))
    start = StationaryStart(prior) if stationary else FreeStart([0.1, 0.2, 0.3, 0.4], prior)
    transitions = Constant(sparse.csr_array(matrix) if form == "sparse" else matrix).under(
        prior, None
    )
    model, source = task(start, transitions, [8] * 50, weighted=True)

    def log_prior(model):
        chances = np.append(model.start_weights(), entries(model.transitions.transmat))
        return (prior - 1) * np.log(chances[chances > 0]).sum()

    stepped, sums = assert_q_is_right(model, source, log_prior)
    # At a maximum over a distribution, all of its possible entries have the same slope.
    found, gradient = stepped.transitions.transmat, chain_q(stepped, sums)[1]["transmat"]
    slopes = sparse.csr_array(with_entries(found, gradient)).toarray()
    for row, chances in zip(slopes, sparse.csr_array(found).toarray(), strict=True):
        assert_allclose(row[chances > 0], row @ chances, rtol=1e-4)


def logit_task(n_states, lengths=(400,), form="dense", prior=1.0, scale=0.5, **options):
    rng, matrix = np.random.default_rng(0), random_matrix(n_states, zeros=form != "dense")
    coefs = rng.normal([-2, 0, 0], scale, (n_states, n_states, 3))
    coefs[np.eye(n_states, dtype=bool)] = 0
    logit = Logit(None, coefs, sparse.csr_array(matrix) if form == "sparse" else matrix).under(
        prior, None
    )
    covariates = rng.normal(size=(sum(lengths), 2)) @ [[1, 0.5], [0, 2]] + [1, -0.5]
    start = FreeStart(np.full(n_states, 1 / n_states))
    return task(start, logit, lengths, covariates, **options)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize(("n_states", "prior"), [(1, 1.0), (2, 1.0), (3, 1.0), (3, 2.5), (5, 1.5)])
def test_logit_steps_are_replayed(lengths, n_states, prior):
    assert_replays_are_steps(*logit_task(n_states, lengths, prior=prior, weighted=prior > 1))


@pytest.mark.parametrize("form", ["zeros", "sparse"])
@pytest.mark.parametrize("gap", [2.0, 200.0])
def test_logit_steps_are_replayed_with_zeros_and_in_wide_numbers(form, gap):
    model, source = logit_task(3, form=form, prior=1.5, gap=gap)
    assert_replays_are_steps(model, source, n_steps=3, most_recordings=4)
    assert_replays_are_steps(model, source, {"means"}, n_steps=3, most_recordings=4)


@pytest.mark.parametrize("form", ["dense", "zeros", "sparse"])
@pytest.mark.parametrize("prior", [1.0, 2.5])
@pytest.mark.parametrize(("n_states", "lengths"), [(3, [8] * 50), (7, [1500])])
def test_the_q_function_of_a_logit(form, prior, n_states, lengths):
    model, source = logit_task(n_states, lengths, form, prior, weighted=True)

    def log_prior(model):
        chances = model.transitions.matrices(source.transition_inputs.mean(axis=0)[None])
        return (prior - 1) * np.log(chances[chances > 0]).sum()

    assert_q_is_right(model, source, log_prior)


@pytest.mark.parametrize("n_states", [2, 4, 14])
@pytest.mark.parametrize("scale", [0.1, 3.0, 20.0])
def test_logit_steps_never_fall_however_far_off_they_begin(n_states, scale):
    model, source = logit_task(n_states, [3000], scale=scale)
    history = []
    for _ in range(15):
        objective, model = em_step(model, source, {"transition_coefs"})
        history.append(objective)
    assert np.diff(history).min() > -1e-9
    assert history[-1] > history[0]


def assert_variational_replays_are_steps(family, X):
    data, rng = family.read(X, [100, 200], None), np.random.default_rng(0)
    chain = DirichletStart(None, None), DirichletTransitions().under(None, None)
    model = Model(3, *chain, family).checked().prepare(data, None).with_chain(random_matrix(3))
    emission = model.emission.initialize(3, data, rng).with_values(
        {name: value for name, value in model.emission.values().items() if value is not None}
    )
    model, source = model._replace(emission=emission), Observations(data)
    assert_replays_are_steps(model, source, most_recordings=4)
    held = set(model.values()) - {"means", "beta", "startprob"}
    assert_replays_are_steps(model, source, held, most_recordings=4)


@pytest.mark.parametrize("kind", ["spherical", "diag", "tied", "full"])
@pytest.mark.parametrize("gaps", [0, 0.2])
def test_variational_normal_steps_are_replayed(kind, gaps):
    rng = np.random.default_rng(0)
    X = rng.normal(2.0 * rng.integers(3, size=(30, 1)).repeat(10, axis=0), size=(300, 2))
    X[rng.random(X.shape) < gaps] = np.nan
    means = np.array([[0.0, 1], [2, 2], [4, 3]])
    assert_variational_replays_are_steps(
        NormalWishart(means, covariance_type=kind, means_prior=None), X
    )


@pytest.mark.parametrize("prior", [1.0, 1e-4])
def test_variational_categorical_steps_are_replayed(prior):
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(30, 1)).repeat(10, axis=0) + rng.integers(2, size=(300, 1))
    family = DirichletCategorical(rng.dirichlet(np.ones(5), 3), emissionprob_prior=prior)
    assert_variational_replays_are_steps(family, X)


@pytest.mark.parametrize(("n_states", "n_steps"), [(16, 25), (49, 2)])
def test_known_states_of_a_large_chain_reach_the_maximum(n_states, n_steps):
    model, source = logit_task(n_states, [1500], prior=2.0, gap=10.0)
    source.labels = (source.data.values[:, 0] / 10).round().clip(0, n_states - 1).astype(np.int64)
    for _ in range(n_steps):
        model = em_step(model, source, {"transition_coefs"})[1]
    gradient = chain_q(model, source.expect(model))[1]["transition_coefs"]
    assert np.abs(gradient).max() < 1e-2
