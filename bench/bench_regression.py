"""What regression within states costs: a step against a plain one, and fits against its peers."""

import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
from statsmodels.tsa.regime_switching.tests.test_markov_regression import fedfunds

import fasthmm
from bench.timing import Call, best_times
from fasthmm import emissions
from fasthmm.emissions import Bernoulli, Gaussian, Independent, Regression
from fasthmm.transitions import Logit

SPEED = Path(__file__).parents[2] / "shared" / "data" / "speed.csv"
DRAWS = {
    "Gaussian": lambda rng, signal: rng.normal(3 * signal),
    "StudentT": lambda rng, signal: 3 * signal + rng.standard_t(5, len(signal)),
    "Poisson": lambda rng, signal: rng.poisson(np.exp(signal)),
    "NegativeBinomial": lambda rng, signal: rng.poisson(rng.gamma(4, np.exp(signal) / 4)),
    "Gamma": lambda rng, signal: rng.gamma(4, np.exp(signal) / 4),
    "Bernoulli": lambda rng, signal: rng.logistic(2 * signal - 2) > 0,
}
DEPMIX = """
suppressMessages(library(depmixS4))
data <- read.csv(commandArgs(TRUE)[1])
model <- depmix(list(rt ~ Pacc, corr ~ Pacc), data = data, nstates = 2, transition = ~Pacc,
  family = list(gaussian(), binomial()), ntimes = as.vector(table(data$series)))
seconds <- sapply(1:3, function(seed) {
  set.seed(seed)
  system.time(fit(model, verbose = FALSE))[["elapsed"]]
})
cat("\\n", min(seconds), "\\n")
"""


def simulated(name, steps, n_covariates=3):
    rng = np.random.default_rng(0)
    x, states = rng.normal(size=(steps, n_covariates)), rng.integers(3, size=steps // 20).repeat(20)
    return DRAWS[name](rng, states + 0.3 * x.sum(axis=1)), x


def em_steps(family, n_steps, X, covariates=None):
    """The time of one plain EM step, among `n_steps` from the same parameters each time."""
    model = fasthmm.HMM(3, family, random_state=0, n_init=1, n_iter=5).fit(X, covariates=covariates)
    before = dict(vars(model.set_params(init_params="", n_iter=n_steps, tol=-np.inf)))
    return Call(
        lambda: model.fit(X, covariates=covariates),
        lambda: vars(model).update(before),
        scale=1 / n_steps,
    )


@pytest.mark.parametrize(("steps", "n_steps"), [(1000, 200), (200_000, 10)])
@pytest.mark.parametrize("name", DRAWS)
def test_regression_step(record, name, steps, n_steps):
    """An EM step of 3 states with 3 regressors, against one of the plain family"""
    (X, x), family = simulated(name, steps), getattr(emissions, name)()
    calls = {
        "fasthmm, regression": em_steps(Regression(family, [0, 1, 2]), n_steps, X, x),
        "fasthmm, plain": em_steps(family, n_steps, X),
    }
    regression, plain = (seconds := best_times(calls)).values()
    row = {"case": name, "steps": steps, "seconds": seconds}
    record(row | {"plain steps": round(regression / plain, 1)})


@pytest.mark.parametrize("case", ["fedfunds on its own lag", "3 states, 3 regressors"])
def test_regression_statsmodels(record, case):
    """A default fit of a switching regression with one variance, against statsmodels"""
    X, x, n_states = np.array(fedfunds[1:]), np.array(fedfunds[:-1])[:, None], 2
    if "regressors" in case:
        (X, x), n_states = simulated("Gaussian", 2000), 3
    family = Regression(Gaussian(covariance_type="tied"), range(x.shape[1]))
    model = fasthmm.HMM(n_states, family, stationary=True, random_state=0)
    calls = {
        "fasthmm": Call(lambda: model.fit(X, covariates=x), read=lambda m: m.monitor_.history[-1]),
        "statsmodels": Call(
            lambda: MarkovRegression(X, n_states, exog=x).fit(), read=lambda result: result.llf
        ),
    }
    lead = calls["fasthmm"].answer() - calls["statsmodels"].answer()
    assert lead > -1e-3
    row = {"case": case, "steps": len(X), "seconds": best_times(calls)}
    record(row | {"lead in log-likelihood": round(lead, 3)})


@pytest.mark.skipif(not SPEED.exists(), reason="../shared/data is absent")
@pytest.mark.r("depmixS4")
def test_regression_depmixs4(record):
    """A default fit of response times and accuracy on the pay-off, against depmixS4"""
    table = pd.read_csv(SPEED)
    table["before"], lengths = table["Pacc"].shift(), table.groupby("series").size()
    parts = {"rt": Regression(Gaussian(), ["Pacc"]), "corr": Regression(Bernoulli(), ["Pacc"])}
    model = fasthmm.HMM(2, Independent(parts), transitions=Logit(on=["before"]), random_state=0)
    call = Call(lambda: model.fit(table, lengths, covariates=table))
    assert call.answer().monitor_.history[-1] == pytest.approx(-246.651297, abs=1e-3)
    command = ["Rscript", "-e", DEPMIX.strip(), str(SPEED)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds = best_times({"fasthmm": call}) | {"depmixS4": float(printed.split()[-1])}
    record({"case": "response times", "steps": len(table), "seconds": seconds})
