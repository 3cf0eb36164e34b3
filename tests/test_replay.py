"""A replayed EM step is the step that Python takes, whatever parameters it was recorded with."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fasthmm import emissions
from fasthmm._fit.em import EM, Run, Stop, em_step
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._simd import recordable
from fasthmm._simd.jit import kernel
from fasthmm._simd.recording import Recording, replay
from fasthmm.transitions.constant import Constant
from fasthmm.transitions.start import FreeStart
from tests.families import CASES, CHANCES, RATES, START, TRANSMAT, Case, Exponential

REPLAYED = ["gaussian-spherical", "gaussian-diag", "categorical"]
REPLAYED += ["bernoulli", "poisson", "multinomial", "negative-binomial", "independent"]
REPLAYED += ["gamma", "gamma-zeros", "von-mises", "weibull"]
REPLAYED += ["gaussian-full", "gaussian-tied", "lognormal", "mixture", "autoregressive"]
REPLAYED += ["student-diag", "student-full", "poisson-zeros", "negative-binomial-zeros"]


def task(family, X, lengths=None, start=START, transmat=TRANSMAT, **known):
    data = family.read(X, lengths, None)
    model = Model(len(start), FreeStart(start), Constant(transmat), family).checked()
    return model.prepare(data, None), Observations(data, n_lags=family.n_lags, **known)


def assert_replays_are_steps(model, source, free=None, n_steps=6, most_recordings=2):
    """Record at one model, and compare the replays from another with steps in Python."""
    free = set(model.values()) if free is None else free
    em = EM(model, source, free)
    Run(model, em, accelerated=False).advance(1)
    model = model.take_states(np.roll(np.arange(model.n_states), 1)) if is_dense(model) else model
    model = em_step(model, source, set(model.values()))[1]
    run, history = Run(model, em, accelerated=False), []
    run.advance(n_steps)
    assert 1 <= len(em.steps.recorded) <= most_recordings
    for _ in range(n_steps):
        objective, model = em_step(model, source, free)
        history.append(objective)
    assert_allclose(run.history, history, rtol=1e-11)
    for name, value in model.values().items():
        found = run.model.values()[name]
        if sparse.issparse(value):
            value, found = value.toarray(), found.toarray()
        assert_allclose(found, value, rtol=1e-7, atol=1e-10, err_msg=name)


def is_dense(model):
    return not sparse.issparse(model.transitions.transmat)


@pytest.mark.parametrize("name", REPLAYED)
@pytest.mark.parametrize("gaps", [False, True])
def test_every_family(name, gaps):
    case = CASES[name]
    assert_replays_are_steps(*task(case.family, case.draw(400, gaps=gaps)[0]))


@pytest.mark.parametrize("name", REPLAYED)
def test_parameters_that_are_held(name):
    case = CASES[name]
    model, source = task(case.family, case.draw(300)[0])
    for held in model.values():
        assert_replays_are_steps(model, source, set(model.values()) - {held}, n_steps=3)


@pytest.mark.parametrize("name", REPLAYED)
@pytest.mark.parametrize("lengths", [[9] * 48, [2, 400, 3, 27]])
def test_sequences_with_weights_and_known_states(name, lengths):
    case, rng = CASES[name], np.random.default_rng(0)
    X, states = case.draw(sum(lengths))
    labels = np.where(rng.random(len(X)) < 0.1, states, -1).astype(np.int64)
    weights = rng.uniform(0.5, 3, len(lengths))
    assert_replays_are_steps(*task(case.family, X, lengths, weights=weights, labels=labels))


@pytest.mark.parametrize("n_states", [1, 2, 4, 5, 8, 12])
@pytest.mark.parametrize("kind", ["dense", "far apart", "banded", "sparse"])
def test_every_form_of_transitions(n_states, kind):
    rng = np.random.default_rng(n_states)
    gap, path = 200 if kind == "far apart" else 2, np.arange(600) * n_states // 600
    transmat = rng.uniform(0.1, 1, (n_states, n_states))
    if kind != "dense":
        transmat = np.tril(np.triu(transmat), 1)
    transmat /= transmat.sum(axis=1, keepdims=True)
    transmat = sparse.csr_array(transmat) if kind == "sparse" else transmat
    family = emissions.Gaussian(gap * np.arange(n_states)[:, None] + 0.3, np.ones((n_states, 1)))
    start = np.full(n_states, 1 / n_states)
    model, source = task(family, rng.normal(gap * path), None, start, transmat)
    assert_replays_are_steps(model, source, n_steps=3, most_recordings=5)


_STEPS = np.array([[0.0, 1.0], [1.0, 2.0], [2.0, 0.0]])
_EXTREMES = {
    "poisson with a prior": emissions.Poisson(RATES, RATES / 2, 2.0),
    "large poisson": emissions.Poisson(1e8 + 2e4 * _STEPS),
    "large multinomial": emissions.Multinomial(0.25 + 1e-3 * (CHANCES - 0.25), 10**7),
    "large negative binomial": emissions.NegativeBinomial(1e4 * RATES, 0.1 + _STEPS / 10),
    "tight gamma": emissions.Gamma(1e4 + 2 * _STEPS, np.ones((3, 2))),
    "tight gamma with zeros": emissions.Gamma(1e4 + 2 * _STEPS, np.ones((3, 2)), 0.1 + _STEPS / 9),
    "tight von mises": emissions.VonMises(1 + 2e-4 * _STEPS, np.full((3, 2), 1e8)),
    "normal, binary and symbols": emissions.Independent(
        {
            (0, 2): CASES["gaussian-diag"].family,
            1: emissions.Bernoulli(CHANCES[:, :1]),
            3: CASES["categorical"].family,
        }
    ),
}


@pytest.mark.parametrize("name", _EXTREMES)
@pytest.mark.parametrize("gaps", [False, True])
def test_priors_tight_states_and_large_counts(name, gaps):
    X = Case(_EXTREMES[name], None).draw(400, gaps=gaps)[0]
    assert_replays_are_steps(*task(_EXTREMES[name], X, [150, 250], weights=np.array([0.7, 3.0])))


@pytest.mark.parametrize(
    ("name", "broad"),
    [("tight gamma", {"sds": 1e3}), ("tight von mises", {"concentrations": 10.0})],
)
def test_states_that_become_tight_after_the_recording(name, broad):
    family = _EXTREMES[name]
    model, source = task(family, Case(family, None).draw(400)[0])
    broad = {parameter: np.full((3, 2), value) for parameter, value in broad.items()}
    assert_replays_are_steps(model.with_values(broad), source)


def test_independent_is_replayed_only_if_all_its_parts_are():
    assert emissions.Independent({0: emissions.Poisson(), 1: emissions.Gamma()}).is_recordable
    assert not emissions.Independent({0: emissions.Poisson(), 1: Exponential()}).is_recordable


def test_a_subclass_is_not_replayed():
    class Rounded(emissions.Gaussian):
        def m_step(self, sums, free):
            fitted = super().m_step(sums, free)
            return fitted.replace(means=fitted.means.round(1))

    case = CASES["gaussian-diag"]
    model, source = task(Rounded(case.family.means + 1, case.family.covars), case.draw(300)[0])
    run = Run.alone(model, source, set(model.values()), accelerated=False, n_steps=9)
    run.advance(9)
    for _ in range(9):
        model = em_step(model, source, run.em.free)[1]
    assert_array_equal(run.model.emission.means, model.emission.means)


def test_runs_give_the_same_bits_on_any_thread_and_after_any_other():
    case = CASES["gaussian-diag"]
    model, source = task(case.family, case.draw(500)[0])
    far = model.with_values({"covars": model.emission.covars * 1e-4, "transmat": np.eye(3)})
    em, histories = EM(model, source, set(model.values())), []

    def work(*starts):
        for start in starts:
            run = Run(start, em, accelerated=True)
            run.advance(20)
        histories.append(run.history)

    work(model)
    thread = threading.Thread(target=work, args=(far, model))
    thread.start()
    thread.join()
    assert histories[0] == histories[1]


@pytest.mark.parametrize("name", ["gaussian-full", "von-mises", "bernoulli", "poisson"])
def test_squarem_against_its_formula(name):
    """The third step of an accelerated run begins two plain steps past the extrapolation."""
    case = CASES[name]
    model, source = task(case.family, case.draw(300)[0], transmat=np.full((3, 3), 1 / 3))
    domains, free = {p.name: p.domain for p in model.parameters()}, set(model.values())
    model = model.with_values(
        {n: 0.1 * v + 0.9 * v.mean(axis=0) for n, v in model.emission.values().items()}
    )
    iterates = [model]
    for _ in range(2):
        iterates.append(em_step(iterates[-1], source, free)[1])
    there = {
        "probability": lambda x: np.arcsin(np.sqrt(x)),
        "positive": np.log,
        "covariance": np.linalg.cholesky,
        "angle": lambda x: np.unwrap(x, axis=0),
        "real": np.array,
    }
    points = {
        name: there.get(domain, np.sqrt)(np.array([each.values()[name] for each in iterates]))
        for name, domain in domains.items()
    }
    sizes = np.zeros(2)
    for name, (a, b, c) in points.items():
        scale = {"simplex": 1, "probability": 1, "positive": 0.35}.get(domains[name], 0)
        if domains[name] == "covariance":
            scale = 0.7 / np.linalg.norm(c, axis=-1, keepdims=True)
        sizes += [np.sum(((b - a) * scale) ** 2), np.sum(((c - 2 * b + a) * scale) ** 2)]
    length, target = min(np.sqrt(sizes[0] / sizes[1]), 4), {}
    for name, (a, b, c) in points.items():
        point = a + 2 * length * (b - a) + length**2 * (c - 2 * b + a)
        root = np.maximum(point, 0.05 * c)
        target[name] = {
            "simplex": lambda: root**2 / (root**2).sum(axis=-1, keepdims=True),  # noqa: B023
            "non-negative": lambda: root**2,  # noqa: B023
            "probability": lambda: np.sin(np.minimum(root, 0.95 * np.pi / 2 + 0.05 * c)) ** 2,  # noqa: B023
            "positive": lambda: np.exp(point.clip(c - 3, c + 3)),  # noqa: B023
            "covariance": lambda: point @ point.swapaxes(-1, -2),  # noqa: B023
        }.get(domains[name], point.copy)()
    stabilised = em_step(model.with_values(target), source, free)[1]
    expected = [em_step(each, source, free)[0] for each in (*iterates, stabilised)]
    is_kept = length >= 1.3 and expected[3] >= expected[1]
    run = Run.alone(model, source, free, accelerated=True, n_steps=3)
    run.advance(3)
    assert_allclose(run.history, [*expected[:2], expected[2 + is_kept]], rtol=1e-10)
    assert run.n_passes == (3 if length < 1.3 else 5 - is_kept)


def test_the_rules_that_stop_a_run():
    case = CASES["categorical"]
    model, source = task(case.family, case.draw(300)[0], transmat=np.full((3, 3), 1 / 3))
    em = EM(model, source, set(model.values()))

    def n_steps(**rule):
        run = Run(model, em, accelerated=False)
        assert run.advance(300, Stop(**rule)) == (run.n_steps < 300)
        return run.n_steps, np.array(run.history)

    n_all, history = n_steps()
    assert n_all == 300
    assert n_steps(tol=0.01)[0] == 2 + np.argmax(np.diff(history) < 0.01)
    assert n_steps(span=3, least_progress=0.1)[0] == 4 + np.argmax(history[3:] - history[:-3] < 0.1)
    rival, progress = history[-1] + 5, history[2:] - history[:-2]
    hopeless = 10 * progress < rival - history[2:] - 3
    assert n_steps(rival=rival, horizon=10.0, margin=3.0)[0] == 3 + np.argmax(hopeless)


@kernel
def _is_below(values, limit):
    return values[0] < limit


@kernel
def _add_all(numbers, counts, flag, nothing, out):
    out[0] += numbers[0] + 10 * numbers[1] + counts[0] * counts[1][1, 0] + flag


@kernel
def _replays(words):
    return replay(words)


def test_a_recording_follows_its_arrays_and_stops_where_a_result_differs():
    source, table, out = (
        np.array([1.0, 2.0]),
        np.arange(6, dtype=np.int32).reshape(2, 3),
        np.zeros(1),
    )
    with Recording() as recording:
        doubled = recordable.copy(source)
        recordable.add(doubled, source)
        recordable.scale(doubled, 3.0)
        recordable.multiply(doubled, source)
        swapped = recordable.rearranged(doubled, lambda each: each[::-1])
        total = recordable.zeros(1)
        recordable.rely_on_zeros(source)
        _is_below(source, 5.0)
        _add_all(recordable.as_tuple(swapped), (-2, table[:, 1:]), True, None, total)
        recordable.assign(out, total)
    words = np.array(recording.words)
    assert out[0] == 24 + 60 - 8 + 1
    source[:] = 3, 1
    assert _replays(words)
    assert out[0] == 6 + 540 - 8 + 1
    for source[0] in (0, 7):
        assert not _replays(words)
        assert out[0] == 6 + 540 - 8 + 1
