"""What standard errors and intervals cost."""

import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hmmlearn import hmm as hmmlearn
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
from statsmodels.tsa.regime_switching.tests.test_markov_regression import fedfunds

import fasthmm
from bench.timing import Call, best_times
from fasthmm.emissions import Autoregressive, Bernoulli, Gaussian, Independent, Poisson
from tests.families import CASES

DATA = Path(__file__).parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="../shared/data is absent")


@pytest.mark.parametrize("kind", ["switching mean", "on its own lag"])
def test_errors_statsmodels(record, kind):
    """A default fit of fedfunds with its standard errors, against statsmodels"""
    X = np.array(fedfunds)
    family, theirs = Gaussian(), {"endog": X}
    if kind == "on its own lag":
        family, theirs = Autoregressive(1), {"endog": X[1:], "exog": X[:-1]}
    model = fasthmm.HMM(2, family, stationary=True, tied={"covars": True}, random_state=0)
    calls = {
        "fasthmm": Call(lambda: model.fit(X).uncertainty(X).standard_errors["covars"].item(0)),
        "statsmodels": Call(lambda: MarkovRegression(k_regimes=2, **theirs).fit().bse[-1]),
    }
    assert calls["fasthmm"].answer() == pytest.approx(calls["statsmodels"].answer(), rel=0.01)
    record({"case": kind, "steps": len(X), "seconds": best_times(calls)})


DEPMIX = """
suppressMessages(library(depmixS4))
data <- read.csv(commandArgs(TRUE)[1])
model <- {model}
seconds <- sapply(1:3, function(seed) {{
  set.seed(seed)
  system.time(standardError(fit(model, verbose = FALSE)))[["elapsed"]]
}})
cat("\\n", min(seconds), "\\n")
"""
R_MODELS = {
    "earthquakes": "depmix(count ~ 1, data = data, nstates = 2, family = poisson())",
    "speed": "depmix(list(rt ~ 1, corr ~ 1), data = data, nstates = 2, transition = ~Pacc, "
    "family = list(gaussian(), binomial()), ntimes = as.vector(table(data$series)))",
}


@needs_data
@pytest.mark.r("depmixS4")
@pytest.mark.parametrize("name", R_MODELS)
def test_errors_depmixs4(record, name):
    """A default fit with its standard errors, against depmixS4"""
    table = pd.read_csv(path := DATA / f"{name}.csv")
    if name == "earthquakes":
        family, given = Poisson(), {"X": table["count"]}
    else:
        family = Independent({"rt": Gaussian(), "corr": Bernoulli()})
        given = {"X": table[["rt", "corr"]], "lengths": table.groupby("series").size()}
        given["covariates"] = table["Pacc"].shift(fill_value=0)
    model = fasthmm.HMM(2, family, random_state=0)
    call = Call(lambda: model.fit(**given).uncertainty(**given))
    assert not call.answer().problems
    command = ["Rscript", "-e", DEPMIX.format(model=R_MODELS[name]).strip(), str(path)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds = best_times({"fasthmm": call}) | {"depmixS4": float(printed.split()[-1])}
    record({"case": name, "steps": len(table), "seconds": seconds})


@needs_data
def test_bootstrap(record):
    """1,000 bootstrap replicates of the earthquake model, against 30 default hmmlearn fits"""
    X = pd.read_csv(DATA / "earthquakes.csv")[["count"]].to_numpy()
    model = fasthmm.PoissonHMM(2, random_state=0).fit(X)
    calls = {
        "fasthmm": Call(lambda: model.uncertainty(X, method="bootstrap")),
        "hmmlearn": Call(
            lambda: [hmmlearn.PoissonHMM(2, random_state=n).fit(X) for n in range(30)]
        ),
    }
    assert not calls["fasthmm"].answer().problems
    record({"case": "earthquakes", "steps": len(X), "seconds": best_times(calls)})


@pytest.mark.parametrize("steps", [3000, 200_000])
@pytest.mark.parametrize("name", ["poisson", "gaussian-full", "independent"])
def test_hessian(record, name, steps):
    """The time of a Hessian, in fits of one EM step"""
    X = CASES[name].draw(steps)[0]
    model, step = (CASES[name].model(init_params="").fit(X) for _ in range(2))
    step.n_iter = 1
    calls = {
        "fasthmm, Hessian": Call(lambda: model.uncertainty(X)),
        "fasthmm, one step": Call(lambda: step.fit(X)),
    }
    hessian, one_step = best_times(calls).values()
    ratio = round(hessian / one_step / model.n_parameters(), 2)
    row = {"case": f"{name}, {steps:,} rows", "parameters": model.n_parameters()}
    record(row | {"seconds": {"fasthmm": hessian}, "EM steps for each parameter": ratio})
