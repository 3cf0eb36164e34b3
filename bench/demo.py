"""Two hidden states, fitted to English letters, discover the vowels."""

import re
from copy import deepcopy
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from hmmlearn import hmm as hmmlearn

from bench.cells import largest_error
from bench.tables import duration, times
from bench.timing import Call, best_times, silence
from fasthmm import hmm as fasthmm

ALPHABET = np.array(list("_abcdefghijklmnopqrstuvwxyz"))
EM_STEPS = 20


def letters() -> np.ndarray:
    text = re.sub("[^a-z]+", "_", " ".join(topics.values()).lower())
    return np.searchsorted(ALPHABET, list(text))[:, None]


def show_fit(name: str, model: Any, X: np.ndarray) -> None:
    call = Call(lambda: model.fit(X))
    call.once()
    print(f"\n{name}: {duration(call.best)}, log-likelihood {model.score(X):,.1f}")
    for state in range(2):
        print(f"  state {state}:", *ALPHABET[model.emissionprob_.argmax(axis=0) == state])


def em_steps(library: Any, X: np.ndarray) -> Call:
    start = library.CategoricalHMM(
        2, n_iter=EM_STEPS, tol=-np.inf, init_params="", implementation="scaling"
    )
    start.startprob_, start.transmat_ = np.array([0.5, 0.5]), np.array([[0.4, 0.6], [0.6, 0.4]])
    start.emissionprob_ = np.random.default_rng(0).dirichlet(np.full(len(ALPHABET), 10), 2)
    return Call(lambda: deepcopy(start).fit(X), read=lambda m: {"emissions": m.emissionprob_})


def main() -> None:
    silence()
    X = letters()
    print(f"{len(X):,} letters of Python's documentation; _ is the gap between words.")
    print("Compiling, on the first run only, and warming up...", flush=True)
    fasthmm.CategoricalHMM(2, random_state=0).fit(X).score(X)

    show_fit("fasthmm, default fit", fasthmm.CategoricalHMM(2, random_state=0), X)
    theirs = hmmlearn.CategoricalHMM(2, random_state=0, implementation="scaling")
    show_fit("hmmlearn, default fit in its faster mode", theirs, X)

    calls = {"fasthmm": em_steps(fasthmm, X), "hmmlearn": em_steps(hmmlearn, X)}
    error = largest_error(*(call.answer() for call in calls.values()))
    seconds = best_times(calls)
    print(f"\nThe same {EM_STEPS} EM steps from the same start (results differ by {error:.0e}):")
    for name, time in seconds.items():
        print(f"  {name:9}{duration(time)}")
    print(f"  speed-up {times(seconds['hmmlearn'] / seconds['fasthmm'])}")


if __name__ == "__main__":
    main()
