"""Whole fits, which is what most users run: small, often many times over, and by default.

The shapes and the models come from SEED in the environment. Their states lie 1.5 to 5 standard
deviations apart and last 5 to 50 rows.
"""

import copy
import os
from statistics import geometric_mean
from time import perf_counter

import hmmlearn.hmm
import numpy as np
import pytest
from numba.core.registry import CPUDispatcher
from threadpoolctl import ThreadpoolController, threadpool_limits

import fasthmm
from bench.machine import CORES
from bench.timing import Call, best_times

SEED = int(os.environ.get("SEED", 10_000))


def log_uniform(rng, low, high):
    return low * (high / low) ** rng.random()


def drawn(n_states, width, rng):
    model, stay = fasthmm.GaussianHMM(n_states), 1 - log_uniform(rng, 0.02, 0.2)
    leave = (1 - np.eye(n_states)) * (1 - stay) / (n_states - 1)
    model.startprob_, model.transmat_ = (
        np.full(n_states, 1 / n_states),
        stay * np.eye(n_states) + leave,
    )
    levels = np.array([rng.permutation(n_states) for _ in range(width)]).T
    model.means_ = levels * log_uniform(rng, 1.5, 5) / width**0.5
    model.covars_ = rng.uniform(0.7, 1.4, (n_states, width))
    return model


def from_a_start(home, truth, n_iter):
    """A model that takes exactly `n_iter` steps, in hmmlearn's faster mode."""
    settings = {"implementation": "scaling", "covars_prior": 0, "tol": -np.inf, "n_iter": n_iter}
    model = home.GaussianHMM(truth.n_components, init_params="", **settings)
    model.startprob_, model.transmat_ = truth.startprob_, 0.5 * (truth.transmat_ + truth.startprob_)
    model.means_, model.covars_ = 0.8 * truth.means_, np.ones_like(truth.means_)
    return model


def test_default_fits(record):
    """Default fits to small data, against hmmlearn's default fit"""
    rng, ratios = np.random.default_rng(SEED), []
    for _ in range(24):
        n_states, width = int(rng.integers(2, 6)), int(rng.integers(1, 5))
        n_rows, truth = round(log_uniform(rng, 100, 5000)), drawn(n_states, width, rng)
        X = truth.sample(n_rows, random_state=rng)[0]
        models = {
            "fasthmm": fasthmm.GaussianHMM(n_states, random_state=0),
            "hmmlearn": hmmlearn.hmm.GaussianHMM(n_states, random_state=0),
        }
        calls = {name: Call(lambda m=m, X=X: m.fit(X)) for name, m in models.items()}
        seconds = best_times(calls)
        with threadpool_limits(1):  # Its k-means is often faster so.
            alone = best_times({"hmmlearn": Call(calls["hmmlearn"].run)})["hmmlearn"]
        seconds["hmmlearn"] = min(seconds["hmmlearn"], alone)
        lead = models["fasthmm"].score(X) - models["hmmlearn"].score(X)
        record(
            {"case": f"K{n_states} D{width} {n_rows}", "seconds": seconds, "lead in score": lead}
        )
        ratios.append(seconds)
    means = {name: geometric_mean(each[name] for each in ratios) for name in ratios[0]}
    record({"case": "geometric mean", "seconds": means})


@pytest.mark.parametrize("n_states", [2, 3, 4])
def test_steps(record, n_states):
    """100 EM steps on 300 rows, against hmmlearn's faster mode"""
    rng = np.random.default_rng([SEED, n_states])
    truth = drawn(n_states, 1, rng)
    X = truth.sample(300, random_state=rng)[0]

    def call(home):
        models = []
        return Call(
            lambda: models.pop().fit(X), lambda: models.append(from_a_start(home, truth, 100))
        )

    calls = {"fasthmm": call(fasthmm), "hmmlearn": call(hmmlearn.hmm)}
    assert calls["fasthmm"].answer().score(X) == pytest.approx(calls["hmmlearn"].answer().score(X))
    record({"case": f"K{n_states}", "seconds": best_times(calls)})


@pytest.mark.parametrize("start", ["50 steps from a start", "default fits"])
@pytest.mark.parametrize("n_states", [2, 3])
def test_many(record, n_states, start):
    """1,000 series of 500 rows in `fit_many`, against a loop over hmmlearn on a tenth of them"""
    rng = np.random.default_rng([SEED, n_states])
    truth = drawn(n_states, 1, rng)
    series = [truth.sample(500, random_state=rng)[0] for _ in range(1000)]

    def model(home):
        if start == "default fits":
            return home.GaussianHMM(n_states, random_state=0)
        return from_a_start(home, truth, 50)

    def loop_over_hmmlearn():
        with controller.limit(limits=1):
            return [model(hmmlearn.hmm).fit(X) for X in series[:100]]

    controller = ThreadpoolController()
    calls = {
        "fasthmm": Call(lambda: fasthmm.fit_many(model(fasthmm), series)),
        "fasthmm, a loop": Call(lambda: [model(fasthmm).fit(X) for X in series[:100]], scale=10),
        "hmmlearn": Call(loop_over_hmmlearn, scale=10),
    }
    record({"case": f"K{n_states}, {start}", "seconds": best_times(calls, rounds=2)})


@pytest.mark.skipif(CORES < 2, reason="needs two cores")
@pytest.mark.parametrize("n_rows", [20_000, 100_000, 1_000_000])
@pytest.mark.parametrize("n_states", [3, 6])
def test_fit_threads(record, n_states, n_rows):
    """A default fit on two threads, against one"""
    rng = np.random.default_rng([SEED, n_states, n_rows])
    X = drawn(n_states, 3, rng).sample(n_rows, random_state=rng)[0]
    calls = {
        f"fasthmm, {name}": Call(
            lambda n=n_jobs: fasthmm.GaussianHMM(n_states, random_state=0, n_jobs=n).fit(X)
        )
        for name, n_jobs in [("2 threads", 2), ("1 thread", 1)]
    }
    record({"case": f"K{n_states} D3 {n_rows}", "seconds": best_times(calls)})


@pytest.mark.parametrize(
    ("work", "n_states", "n_rows"),
    [
        ("score", 4, 5_000_000),
        ("predict", 4, 5_000_000),
        ("predict_proba", 16, 1_000_000),
        ("1,000 steps", 4, 5000),
        ("fit", 6, 5000),
        ("fit", 4, 1_000_000),
    ],
)
def test_gil(record, monkeypatch, work, n_states, n_rows):
    """The share of a call on one thread that is spent outside kernels, and so may hold the GIL"""
    rng = np.random.default_rng([SEED, n_states])
    model = drawn(n_states, 3, rng)
    X = model.sample(n_rows, random_state=rng)[0]
    if work == "1,000 steps":
        model = from_a_start(fasthmm, model, 1000)
    model.set_params(n_jobs=1, random_state=0)
    inside = [0.0]

    def timed(*arguments):
        begun = perf_counter()
        result = dispatch(*arguments)
        inside[0] += perf_counter() - begun
        return result

    dispatch = CPUDispatcher.__call__
    monkeypatch.setattr(CPUDispatcher, "__call__", timed, raising=False)
    found = []
    for _ in range(4):
        call = getattr(copy.deepcopy(model), work if hasattr(model, work) else "fit")
        inside[0], begun = 0.0, perf_counter()
        call(X)
        found.append((perf_counter() - begun, inside[0]))
    seconds, in_kernels = min(found)
    case = f"{work} K{n_states} D3 {n_rows}"
    record(
        {"case": case, "seconds": {"fasthmm": seconds}, "share outside": 1 - in_kernels / seconds}
    )


def test_gaps(record):
    """An EM step with full covariances and 5% of the values missing, against none missing"""
    rng = np.random.default_rng(SEED)
    X = rng.normal(size=(3000, 100)) @ (np.eye(100) + rng.normal(0, 0.05, (100, 100)))
    X += rng.normal(size=(3, 100))[rng.integers(3, size=150).repeat(20)]
    start = fasthmm.GaussianHMM(3, "full", n_init=1, n_iter=2, random_state=0).fit(X)
    start.set_params(init_params="", n_iter=1)

    def call(data):
        models = []
        return Call(lambda: models.pop().fit(data), lambda: models.append(copy.deepcopy(start)))

    gaps = np.where(rng.random(X.shape) < 0.05, np.nan, X)
    calls = {"fasthmm, no gaps": call(X), "fasthmm, gaps": call(gaps)}
    record({"case": "K3 D100 3000", "seconds": best_times(calls)})


@pytest.mark.filterwarnings("ignore")
def test_classifier_against_a_loop_over_hmmlearn():
    """Nine classes of 30 short utterances, shaped like the Japanese vowels, at 20 steps a fit."""
    rng = np.random.default_rng(SEED)
    speakers, y = [drawn(5, 12, rng) for _ in range(9)], np.arange(270) % 9
    X = [speakers[label].sample(rng.integers(7, 30), rng)[0] for label in y]
    settings = {"n_components": 5, "n_iter": 20, "random_state": 0}

    def ours():
        model = fasthmm.GaussianHMM(**settings, n_init=1)
        return fasthmm.HMMClassifier(model).fit(X, y).predict(X)

    def theirs():
        models = [
            hmmlearn.hmm.GaussianHMM(**settings).fit(np.vstack(own), list(map(len, own)))
            for own in (X[label::9] for label in range(9))
        ]
        return np.argmax([[model.score(each) for model in models] for each in X], axis=1)

    def seconds(classify):
        began = perf_counter()
        classify()
        return perf_counter() - began

    assert (ours() == y).mean() >= (theirs() == y).mean() - 0.02
    ratio = min(seconds(theirs) for _ in range(3)) / min(seconds(ours) for _ in range(3))
    print(f"HMMClassifier is {ratio:.1f} times as fast as a loop over hmmlearn")
    assert ratio >= 5
