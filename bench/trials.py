"""Default fits to data drawn from a seed, each judged against EM from the true parameters.

    python -m bench.trials 0:200 [--most-rows N] [--no-peer]    The misses, and the totals.
    python -m bench.trials 17 -v                                The models of one trial.

Judge a change on seeds that played no part in making it. trial_data.py draws the trials.

The reference is plain EM from the truth, until a step gains under 0.001, for at most 300 steps
(100 above 100,000 rows). A fit that raises an exception misses. Otherwise these rules decide.

Collapse. A state, or a mixture's component, has collapsed if in some column its spread is under
a fifth of the narrowest true one or a third of the rounding step, and it either holds at most 10
rows or the data has ties. Its density then reflects the floor on variances, not the data.

"likelihood". Without ties in a continuous column, and with no collapse in the reference, a fit
matches if it is at most 2 nats below the reference. A likelihood ratio test at 5% can barely tell
such a gap in one parameter. A fit that has collapsed must also pass one of the next two rules.

"states". With ties or a collapse, a fit matches if it recovers the true path about as well as the
reference. Recovery is the mean over the true states of the share of their rows that Viterbi finds,
under the best matching of labels. The allowance is 0.02, plus a quarter of what the reference gets
wrong, since estimates vary most where states overlap, plus two standard errors, with each visit to
a state counted as one observation.

"likelihood of the rest". The data may favour other states than the true ones, above all when it is
short or has outliers. So a fit that fails on states still matches if it is at most 2 nats below the
reference once everything that either has collapsed onto is hidden from both. Only a few rows,
a useless column, and the rows of a true single-valued state that both have found can be hidden so.
A model that has collapsed onto other ties has no likelihood to compare: such a fit stands on its
states alone, and such a reference is replaced by the first step of EM from the truth.

hmmlearn's default fit runs where it has the family and the data has no gaps. A fit is worse than
it if it misses by the same rules, with hmmlearn's model as the reference. That model is set aside
if it is invalid, or has collapsed onto rows other than those of a true single-valued state.
"""

import argparse
from collections import Counter
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from bench.timing import silence
from bench.trial_data import Trial, count_rows, draw, model_of
from bench.trial_families import spreads, unfitted
from fasthmm import HMM
from fasthmm import emissions as e

MARGIN = 2.0
FEW_ROWS = 10


class Fit(NamedTuple):
    """A model, and how it does on a trial."""

    model: HMM
    log_likelihood: float
    recovery: float
    allowance: float
    collapsed_rows: np.ndarray
    collapsed_columns: np.ndarray  # Of the useless ones.
    feeds_on_ties: bool


class Record(NamedTuple):
    seed: int
    family: str
    traits: tuple[str, ...]
    description: str
    seconds: float
    matches: bool
    rule: str
    against_peer: str  # "not run", "set aside", "no worse" or "worse".
    # These two are keyed by "truth", "reference", "fit" and "hmmlearn".
    log_likelihoods: dict[str, float]
    recoveries: dict[str, float]
    models: dict[str, HMM]

    def __str__(self) -> str:
        base = self.log_likelihoods["reference"]
        figures = "; ".join(
            f"{name} {value - base:+.1f} nats, {self.recoveries[name]:.3f}"
            for name, value in self.log_likelihoods.items()
        )
        verdict = f"{'match' if self.matches else 'MISS'} by {self.rule}"
        verdict += ", WORSE than hmmlearn" * (self.against_peer == "worse")
        return f"{self.seed}: {self.description}: {verdict} [{figures}] {self.seconds:.2f} s"


def _family(model: HMM) -> Any:
    return getattr(model, "emission_", model.emission)


def _recovery(true: np.ndarray, found: np.ndarray, n_states: int) -> tuple[float, float]:
    """The balanced accuracy of `found`, and how far below it another model may fall."""
    counts = np.bincount(true * n_states + found, minlength=n_states**2).reshape(n_states, -1)
    visits = np.bincount(true[np.r_[True, true[1:] != true[:-1]]], minlength=n_states)
    counts, visits = counts[visits > 0], visits[visits > 0]
    shares = counts / counts.sum(axis=1, keepdims=True)
    recalls = shares[linear_sum_assignment(shares, maximize=True)]
    error = np.sqrt((recalls * (1 - recalls) / visits).sum()) / len(visits)
    return recalls.mean(), 0.02 + (1 - recalls.mean()) / 4 + 2 * error


def _by_component(model: HMM) -> HMM:
    """The same distribution, with a state for each component of a mixture."""
    family = _family(model)
    means, covars = (np.concatenate(each) for each in (family.means, family.covars))
    n_mix, weights = family.weights.shape[1], family.weights.ravel()
    return model_of(
        e.Gaussian(means, covars, family.covariance_type),
        np.repeat(model.startprob_, n_mix) * weights,
        np.kron(model.transmat_, np.ones((n_mix, n_mix))) * weights,
    )


def assess(trial: Trial, model: HMM) -> Fit:
    data, family = (trial.X, trial.lengths), _family(model)
    path = model.predict(*data).astype(np.int64)
    recovery = _recovery(trial.path, path, model.n_components)
    is_narrow = spreads(family) < trial.narrowest
    if is_narrow.any() and isinstance(family, e.GaussianMixture):
        path = _by_component(model).predict(*data)
    is_counted = ~trial.single_valued & ~np.isnan(trial.X[:, ~trial.useless]).all(axis=1)
    is_large = np.bincount(path[is_counted], minlength=len(is_narrow)) > FEW_ROWS
    has_collapsed = is_narrow[:, ~trial.useless].any(axis=1) & (trial.has_ties | ~is_large)
    return Fit(
        model,
        model.score(*data),
        *recovery,
        collapsed_rows=has_collapsed[path],
        collapsed_columns=is_narrow.any(axis=0) & trial.useless,
        feeds_on_ties=bool((has_collapsed & is_large).any()),
    )


def compare(trial: Trial, fit: Fit, reference: Fit) -> tuple[bool, str]:
    """Whether `fit` matches `reference`, and the rule that says so."""
    hidden = fit.collapsed_rows | reference.collapsed_rows
    is_as_likely = fit.log_likelihood >= reference.log_likelihood - MARGIN
    is_meaningful = not (trial.has_ties or reference.collapsed_rows.any())
    if is_meaningful and not (is_as_likely and hidden.any()):
        return is_as_likely, "likelihood"
    if fit.recovery >= reference.recovery - reference.allowance:
        return True, "states"
    if not (fit.feeds_on_ties or reference.feeds_on_ties):
        hidden &= ~trial.single_valued | (fit.collapsed_rows & reference.collapsed_rows)
        columns = fit.collapsed_columns | reference.collapsed_columns
        rest = np.where(hidden[:, None] | columns, np.nan, trial.X)
        ours, theirs = (each.model.score(rest, trial.lengths) for each in (fit, reference))
        if ours >= theirs - MARGIN and not np.isnan(rest).all():
            return True, "likelihood of the rest"
    return False, "states"


def _from_truth(trial: Trial, n_iter: int) -> Fit:
    truth = trial.truth
    model = model_of(truth.emission, truth.startprob_, truth.transmat_, n_iter=n_iter, tol=1e-3)
    return assess(trial, model.fit(trial.X, trial.lengths))


def _peer(trial: Trial) -> Any:
    """hmmlearn's estimator for the trial, if it has one."""
    from hmmlearn import hmm

    family = trial.truth.emission
    name, settings = {
        e.Gaussian: ("GaussianHMM", {"covariance_type": "covariance_type"}),
        e.GaussianMixture: ("GMMHMM", {"covariance_type": "covariance_type", "n_mix": "n_mix"}),
        e.Poisson: ("PoissonHMM", {}),
        e.Categorical: ("CategoricalHMM", {"n_features": "n_symbols"}),
        e.Multinomial: ("MultinomialHMM", {"n_trials": "n_trials"}),
    }.get(type(family), ("", {}))
    if not name or np.isnan(trial.X).any():
        return None
    settings = {theirs: getattr(family, ours) for theirs, ours in settings.items()}
    return getattr(hmm, name)(trial.truth.n_components, random_state=trial.seed, **settings)


def _fit_peer(trial: Trial, peer: Any) -> Fit | None:
    """hmmlearn's fit as a model of ours, or None if it is invalid."""
    family = trial.truth.emission
    try:
        is_continuous = hasattr(family, "covariance_type")
        peer.fit(trial.X if is_continuous else trial.X.astype(np.int64), trial.lengths)
        values = {name: getattr(peer, f"{name}_") for name in family.values()}
        if isinstance(family, e.Gaussian):  # Its `covars_` are full, whatever their type.
            width = trial.X.shape[1]
            family = e.Gaussian(covariance_type="full")
            values["covars"] = values["covars"].reshape(peer.n_components, -1, width, width)[:, 0]
        return assess(trial, model_of(family.with_values(values), peer.startprob_, peer.transmat_))
    except ValueError:
        return None


def judge(trial: Trial, with_peer: bool = True) -> Record:
    """Run the default fit, and give the verdict."""
    truth = assess(trial, trial.truth)
    reference = _from_truth(trial, 300 if len(trial.X) <= 100_000 else 100)
    if reference.feeds_on_ties:
        reference = _from_truth(trial, 1)
    fits, against_peer = {"truth": truth, "reference": reference}, "not run"
    model = HMM(trial.truth.n_components, unfitted(trial.truth.emission), random_state=trial.seed)
    start = perf_counter()
    try:
        model.fit(trial.X, trial.lengths)
        seconds = perf_counter() - start
        fits["fit"] = assess(trial, model)
    except Exception as error:
        seconds, matches, rule = perf_counter() - start, False, f"exception ({error!r})"
    else:
        matches, rule = compare(trial, fits["fit"], reference)
    if with_peer and (estimator := _peer(trial)) is not None:
        against_peer = "set aside"
        if peer := _fit_peer(trial, estimator):
            fits["hmmlearn"] = peer
            if not (peer.collapsed_rows & ~trial.single_valued).any():
                is_no_worse = "fit" in fits and compare(trial, fits["fit"], peer)[0]
                against_peer = "no worse" if is_no_worse else "worse"
    return Record(
        *(trial.seed, trial.family, trial.traits, trial.description, seconds),
        *(bool(matches), rule, against_peer),
        log_likelihoods={name: fit.log_likelihood for name, fit in fits.items()},
        recoveries={name: fit.recovery for name, fit in fits.items()},
        models={name: fit.model for name, fit in fits.items()},
    )


def _show(record: Record) -> None:
    with np.printoptions(precision=4, suppress=True, linewidth=120):
        for name, model in record.models.items():
            print(f"\n== {name}: {record.log_likelihoods[name]:.2f}")
            for label, value in {"transmat": model.transmat_, **_family(model).values()}.items():
                print(f"{label}\n{np.squeeze(value)}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Judge default fits to data drawn from seeds.")
    parser.add_argument("seeds", nargs="+", help="a seed, or a range such as 0:200")
    parser.add_argument("--most-rows", type=int, default=10**6, help="skip larger trials")
    parser.add_argument("--no-peer", action="store_true", help="do not run hmmlearn")
    parser.add_argument("-v", "--verbose", action="store_true", help="show every trial's models")
    options, records = parser.parse_args(), []
    silence()
    for text in options.seeds:
        for seed in range(*map(int, text.split(":"))) if ":" in text else [int(text)]:
            if count_rows(seed) <= options.most_rows:
                records.append(record := judge(draw(seed), not options.no_peer))
                if options.verbose or not record.matches or record.against_peer == "worse":
                    print(record, flush=True)
                if options.verbose:
                    _show(record)
    seconds = sum(record.seconds for record in records)
    print(f"\n{sum(r.matches for r in records)} of {len(records)} match; fits took {seconds:.1f} s")
    for label, outcomes in {
        "Matches": [r.rule for r in records if r.matches],
        "Misses": [r.rule.split(" (")[0] for r in records if not r.matches],
        "Against hmmlearn": [r.against_peer for r in records],
    }.items():
        print(f"{label}: {', '.join(f'{k} {n}' for k, n in Counter(outcomes).items()) or 'none'}")


if __name__ == "__main__":
    main()
