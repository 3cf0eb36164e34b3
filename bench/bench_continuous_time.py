"""Chains in continuous time, against constant transitions and against R's msm."""

import copy
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fasthmm
from bench.timing import Call, best_times
from fasthmm.emissions import Categorical, Gaussian
from fasthmm.transitions import Constant, ContinuousTime

DATA = Path(__file__).parents[2] / "shared" / "data"
N_STEPS = 50
# msm needs starting values.
MSM = {
    "cav": """
        q <- rbind(c(0, .148, 0, .0171), c(0, 0, .202, .081), c(0, 0, 0, .126), 0)
        e <- rbind(c(0, .1, 0, 0), c(.1, 0, .1, 0), c(0, .1, 0, 0), 0)
        fit <- function() msm(state ~ years, subject = PTNUM, data = cav, qmatrix = q, ematrix = e,
                              deathexact = 4, obstrue = firstobs)""",
    "fev": """
        q <- rbind(c(0, exp(-6), exp(-9)), c(0, 0, exp(-6)), 0)
        h <- list(hmmNorm(100, 16), hmmNorm(54, 18), hmmIdent(999))
        fit <- function() msm(fev ~ days, subject = ptnum, data = fev, qmatrix = q, hmodel = h,
                              deathexact = 3)""",
}


def fitting(model, *data, **more):
    return Call(lambda: copy.deepcopy(model).fit(*data, **more))


@pytest.mark.parametrize("steps", [1000, 10_000, 200_000])
@pytest.mark.parametrize("states", [2, 3, 5])
def test_continuous_steps(record, states, steps):
    """Fifty EM steps in continuous time with all gaps distinct, against constant transitions"""
    times = np.random.default_rng(0).exponential(size=steps).cumsum()
    chain = ContinuousTime(0, rates=np.full((states, states), 0.1 / (states - 1)))
    family = Gaussian(1.5 * np.arange(states)[:, None], np.ones((states, 1)))
    varying, constant = (
        fasthmm.HMM(states, family, transitions=each, init_params="", n_iter=N_STEPS, tol=-np.inf)
        for each in (chain, Constant(chain.matrix(1)))
    )
    varying.startprob_ = constant.startprob_ = np.full(states, 1 / states)
    X = varying.sample(steps, 0, covariates=times)[0]
    calls = {
        "fasthmm, continuous": fitting(varying, X, covariates=times),
        "fasthmm, constant": fitting(constant, X),
    }
    record({"case": f"{states} states, {steps} rows", "steps": steps, "seconds": best_times(calls)})


def heart_transplants(frame):
    errors = [[0.9, 0.1, 0, 0], [0.1, 0.8, 0.1, 0], [0, 0.1, 0.9, 0], [0, 0, 0, 1]]
    allowed = [[0, 1, 0, 1], [0, 0, 1, 1], [0, 0, 0, 1], [0, 0, 0, 0]]
    X = (frame.state - 1.0).mask(frame.firstobs == 1)
    return 4, Categorical(errors), ContinuousTime("years", allowed, [3]), X


def lung_function(frame):
    frame["died"] = frame.fev == 999
    chain = ContinuousTime("days", np.triu(np.ones((3, 3))), {2: "died"})
    return 3, Gaussian(), chain, frame.fev.mask(frame.died)


def run_msm(name):
    """The seconds of the faster of two fits, and their -2 log-likelihood."""
    script = f"""library(msm) {MSM[name]}
        seconds <- min(system.time(fit())[["elapsed"]], system.time(m <- fit())[["elapsed"]])
        cat(seconds, format(m$minus2loglik, digits = 12))"""
    done = subprocess.run(
        ["Rscript", "-"], input=script, text=True, capture_output=True, check=True
    )
    return tuple(map(float, done.stdout.split()))


@pytest.mark.r("msm")
@pytest.mark.parametrize(("name", "make"), [("cav", heart_transplants), ("fev", lung_function)])
def test_msm(record, name, make):
    """Whole default fits of patients' visits, against msm from good starting values"""
    if not (DATA / f"{name}.csv").exists():
        pytest.skip("../shared/data is absent")
    frame = pd.read_csv(DATA / f"{name}.csv")
    lengths = frame.groupby(frame.columns[0], sort=False).size().to_numpy()
    states, family, chain, X = make(frame)
    model = fasthmm.HMM(states, family, transitions=chain, init_params="te", random_state=0)
    model.startprob_ = np.eye(states)[0]
    seconds = best_times({"fasthmm": fitting(model, X, lengths, covariates=frame)})
    seconds["msm"], deviance = run_msm(name)
    score = model.fit(X, lengths, covariates=frame).score(X, lengths, covariates=frame)
    assert -2 * score < deviance + 0.01
    record({"case": name, "steps": len(frame), "seconds": seconds})
