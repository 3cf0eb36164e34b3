import subprocess

import numpy as np
import pytest

import fasthmm
from bench.timing import Call, best_times
from fasthmm.emissions import Categorical, Gaussian, NegativeBinomial
from fasthmm.transitions import SemiMarkov

ROWS = 100_000
# It times the compiled routine alone, by wrapping the `.C` that mhsmm's functions call.
MHSMM = """
suppressMessages(library(mhsmm))
arguments <- commandArgs(TRUE)
x <- scan(arguments[1], quiet = TRUE); d <- t(as.matrix(read.table(arguments[2]))); k <- ncol(d)
normal <- list(mu = 2 * (1:k - 1), sigma = rep(1, k))
model <- hsmmspec(rep(1 / k, k), (1 - diag(k)) / (k - 1), normal,
                  list(d = d, type = "nonparametric"), dnorm.hsmm, mstep = mstep.norm)
seconds <- c()
clock <- list2env(list(.C = function(...) {
  seconds <<- c(seconds, system.time(result <- base::.C(...))[["elapsed"]]); result
}), parent = asNamespace("mhsmm"))
clocked <- function(f) { environment(f) <- clock; f }
data <- structure(list(x = x, N = length(x)), class = "hsmm.data")
fit <- suppressMessages(clocked(hsmmfit)(data, model, mstep.norm, M = nrow(d), maxit = 1))
step <- max(seconds); seconds <- c()
path <- clocked(mhsmm:::predict.hsmm)(fit, data, method = "viterbi")
cat("\\nseconds", step, max(seconds))
"""


def semi_markov(states, longest, family):
    """Stays of a fifth to half of the longest, as a negative binomial or as its table."""
    durations = NegativeBinomial(np.linspace(0.2, 0.5, states) * longest, np.full(states, 0.1))
    if family == "table":
        durations = Categorical(SemiMarkov(durations, longest).duration_probabilities(longest))
    transitions = SemiMarkov(durations, longest, (1 - np.eye(states)) / (states - 1))
    emission = Gaussian(2.0 * np.arange(states)[:, None], np.ones((states, 1)))
    model = fasthmm.HMM(states, emission, transitions=transitions)
    model.startprob_ = np.full(states, 1 / states)
    return model


def mhsmm_seconds(model, X, folder):
    """Of an E-step and of Viterbi."""
    files = [folder / name for name in ("race.R", "x.txt", "d.txt")]
    files[0].write_text(MHSMM)
    np.savetxt(files[1], X)
    np.savetxt(files[2], model.transitions.duration_probabilities(model.transitions.max_duration))
    output = subprocess.run(["Rscript", *files], capture_output=True, text=True, check=True).stdout
    return [float(word) for word in output.split()[-2:]]


@pytest.mark.r("mhsmm")
@pytest.mark.parametrize("family", ["negative binomial", "table"])
@pytest.mark.parametrize(("states", "longest"), [(3, 100), (8, 500)])
def test_semi_markov(record, states, longest, family, tmp_path):
    """One sequence of a semi-Markov model, against the C code of mhsmm"""
    estimator = semi_markov(states, longest, family)
    X = estimator.sample(ROWS, 0)[0]
    model = estimator._model()
    observed = estimator._observe(model, X, None)
    calls = {"E-step": lambda: observed.expect(model), "Viterbi": lambda: estimator.predict(X)}
    rivals = mhsmm_seconds(estimator, X, tmp_path)
    for at, (operation, call) in enumerate(calls.items()):
        seconds = best_times({"fasthmm": Call(call)}) | {"mhsmm": rivals[at]}
        case = f"{operation} {states} states, {family} up to {longest}"
        record({"case": case, "steps": ROWS, "seconds": seconds})
