"""EM's two steps for an estimator that keeps its own parameters and statistics."""

from itertools import pairwise
from typing import Any

import numpy as np

from fasthmm import _engine as engine
from fasthmm._data import checks, read_dataset
from fasthmm._engine import Statistics
from fasthmm._hmmlearn import tables
from fasthmm._hmmlearn.emission import Opaque, Overridden, refuse_regression, rows_for_hooks
from fasthmm._inference import arrays as inference
from fasthmm._model.labels import as_mask
from fasthmm._model.model import Model, Sums
from fasthmm._model.observations import Observations
from fasthmm._typing import Array


def with_settings(estimator: Any, **settings: Any) -> Any:
    """A shallow copy that gives no warning about presets."""
    twin = object.__new__(type(estimator))
    vars(twin).update(vars(estimator), **settings)
    twin._last_fit = twin._last_fit._replace(n_free={}, running=None)
    return twin


class Steps:
    """What the default hooks do. Outside a fit there is nothing `observed`.

    The named statistics are sums about zero, which lose digits. So the family's own are kept
    beside them, and serve unless a hook has changed the named ones.
    """

    def __init__(self, estimator: Any, observed: Observations | None = None) -> None:
        self.estimator, self.observed = estimator, observed
        self.model: Model | None = None  # Of the E-step that is under way.
        self.own: Statistics = {}
        self.named: Statistics = {}
        self.other_sums: Statistics = {}  # Sums of transitions that are not one matrix.
        self.weight = 1.0
        self.logs: tuple[Array, ...] = ()  # The lattices of a sequence, if its hook got others.

    def prepare(self, model: Model) -> Model:
        data = self.observed.data if self.observed else _blank_row(model)
        covariates = self.observed.covariates if self.observed else None
        model.emission.check_data(data)
        return self.estimator._prepared(model, data, covariates)

    def current(self) -> Model:
        """The model that the attributes describe now, ready for an M-step."""
        model = with_settings(self.estimator, init_params="")._template()[0]
        if unset := model.unset():
            names = ", ".join(name + "_" for name in unset)
            raise ValueError(f"_init left {names} unset: set them, or call super()._init")
        return self.prepare(model)

    def new_statistics(self) -> Statistics:
        model = self.model or self.current()
        refuse_regression(model.emission)
        tables.refuse_state_lags(model.emission)
        if model.transitions.has_durations:
            raise ValueError("hooks that take part in a fit do not serve semi-Markov transitions")
        self.own = model.emission.likelihoods(_blank_row(model)).new_statistics()
        self.named = model.emission.named_statistics(self.own)
        size = model.n_states
        stats = {"nobs": 0, "start": np.zeros(size), "trans": np.zeros((size, size))}
        return stats | model.emission.named_statistics(self.own)

    def add_sequence(self, stats: Statistics, X: Any, posteriors: Any, *lattices: Array) -> None:
        model = self.model or self.current()
        posteriors = checks.as_floats(posteriors, "posteriors")
        shape = (len(X), model.n_states)
        checks.require_shape(posteriors, "posteriors", shape, "(rows of X, n_components)")
        if self.estimator.implementation == "scaling":
            with np.errstate(divide="ignore"):
                lattices = self.logs or tuple(map(np.log, lattices))
        stats["nobs"] += 1
        stats["start"] += posteriors[0]
        stats["trans"] += self.weight * count_transitions(_matrix(model), *lattices)
        if not isinstance(model.emission, Opaque):
            model.emission.check_data(data := read_dataset(X, None))
            self._add_emission(stats, model, tables.weighted_sums(model.emission, data, posteriors))

    def _add_emission(self, stats: Statistics, model: Model, sums: Statistics) -> None:
        for name, value in model.emission.named_statistics(sums).items():
            stats[name] += value
            if name in self.named:
                self.named[name] += value
        self.own = engine.add_statistics(self.own, sums) if self.own else sums

    def expect(self, model: Model) -> Sums:
        """The objective and the hooks' statistics. `model` is a placeholder."""
        assert self.observed is not None
        estimator, observed = self.estimator, self.observed
        self.model = model = self.current()
        self.own, self.named = {}, {}
        hooked = model._replace(emission=self._with_densities(model))
        stats = estimator._initialize_sufficient_statistics()
        if "_accumulate_sufficient_statistics" in estimator._overrides():
            log_likelihood = self._visit_sequences(stats, hooked, observed)
        else:
            log_likelihood, starts, transitions, sums = observed.expect(hooked)
            stats["nobs"] += observed.data.n_sequences
            stats["start"] += starts
            self.other_sums = transitions
            if "transitions" in transitions:
                stats["trans"][_stored(model)] += transitions["transitions"]
            self._add_emission(stats, model, sums)
        self.model = None
        objective = model.objective(Sums(log_likelihood, stats.get("start"), {}, {}))
        return Sums(objective, np.empty(0), {}, stats)

    def _with_densities(self, model: Model) -> Any:
        densities, n_states = self.estimator._hooks().densities(), model.n_states
        if densities is None:
            return model.emission
        if not self.estimator._is_variational:
            return Overridden(model.emission, n_states, densities, None)
        points = self.estimator._emission().checked(n_states)

        def discounted(X: Array) -> Array:
            """The hook speaks of point estimates, so it lacks the posterior's discount."""
            data = read_dataset(X, None)
            believed, plain = (
                tables.log_densities(family, data, n_states) for family in (model.emission, points)
            )
            return densities(X) + (believed - plain)

        return Overridden(model.emission, n_states, discounted, None)

    def _visit_sequences(self, stats: Statistics, model: Model, observed: Observations) -> float:
        if observed.n_lags or observed.covariates is not None:
            raise ValueError("_accumulate_sufficient_statistics takes neither lags nor covariates")
        data, family, matrix = observed.data, model.emission, _matrix(model)
        if isinstance(family, Overridden):
            table = family.table(data).copy()
        else:
            table = tables.log_densities(family, data, model.n_states)
        if observed.labels is not None:
            table[~as_mask(observed.labels, model.n_states)] = -np.inf
        start = model.start_weights()
        arguments = inference.Arguments(start, matrix, table, data.bounds, observed.n_jobs)
        problem, posteriors = arguments.problem(), np.empty(table.shape)
        total = observed.total(observed.possible(problem, engine.smooth(problem, posteriors)))

        log_alpha = inference.log_predictions(arguments, None)[1] + table
        with np.errstate(divide="ignore"):
            log_alpha[data.bounds[:-1]] += np.log(start)
        log_beta = inference.log_predictions(arguments.time_reversed(), None)[1][::-1]
        logs = shown = (table, log_alpha, log_beta)
        if self.estimator.implementation == "scaling":
            with np.errstate(under="ignore"):
                shown = (np.exp(table), _scaled(log_alpha), _scaled(log_beta))
        rows, weights = rows_for_hooks(family, data), observed.weights
        for sequence, bounds in enumerate(pairwise(data.bounds.tolist())):
            own = slice(*bounds)
            self.weight = 1.0 if weights is None else weights[sequence]
            self.logs = tuple(each[own] for each in logs)
            lattice, forward, backward = (each[own] for each in shown)
            self.estimator._accumulate_sufficient_statistics(
                stats, rows[own], lattice, self.weight * posteriors[own], forward, backward
            )
        self.weight, self.logs = 1.0, ()
        return total

    def maximize(self, stats: Statistics) -> None:
        model = self.current()
        starts = self._counts(stats, "start", (model.n_states,))
        transitions = self.other_sums
        if not transitions or "transitions" in transitions:
            counts = self._counts(stats, "trans", (model.n_states, model.n_states))
            transitions = transitions | {"transitions": counts[_stored(model)]}
        sums = self.own or model.emission.likelihoods(_blank_row(model)).new_statistics()
        if not self.named or not all(np.array_equal(stats[k], v) for k, v in self.named.items()):
            sums = model.emission.revised_statistics(sums, stats)
        free = self.estimator._named(model, "params")
        self.estimator._store(model.m_step(Sums(0.0, starts, transitions, sums), free))

    @staticmethod
    def _counts(stats: Statistics, key: str, shape: tuple[int, ...]) -> Array:
        counts = checks.as_floats(stats[key], name := f"stats[{key!r}]")
        checks.require_shape(counts, name, shape, "that it began with")
        checks.require_non_negative(counts, name)
        return counts


def _blank_row(model: Model) -> Any:
    shape = (1 + model.emission.n_lags, model.emission.n_columns() or 1)
    return read_dataset(np.full(shape, np.nan), None)


def _matrix(model: Model) -> Array:
    matrix = model.transitions.matrices(None)
    return matrix.toarray() if checks.is_sparse(matrix) else matrix


def _stored(model: Model) -> Any:
    """The index of the entries that the transition matrix holds."""
    matrix = model.values()["transmat"]
    return matrix.tocoo().coords if checks.is_sparse(matrix) else ...


def _scaled(logs: Array) -> Array:
    values = np.exp(logs - logs.max(axis=1, keepdims=True))
    return values / values.sum(axis=1, keepdims=True)


def count_transitions(
    transmat: Array, log_densities: Array, log_alpha: Array, log_beta: Array
) -> Array:
    """Σξ over one sequence. Each row of the three tables may lack a constant."""
    before, after = np.asarray(log_alpha[:-1]), np.add(log_densities[1:], log_beta[1:])
    n_pairs, n_states = len(before), len(transmat)
    if not before.shape == after.shape == (n_pairs, n_states):
        raise ValueError(f"the lattices must have one shape, with {n_states} columns")
    if n_pairs == 0:
        return np.zeros(transmat.shape)
    # ξₜ ∝ αₜ₋₁(i) A(i, j) bₜ(j) βₜ(j) is the ξ of a sequence of two rows, with those densities.
    pairs = np.hstack([before, after]).reshape(-1, n_states)
    table = engine.Table(checks.read_log_densities(pairs, "the lattices", n_states))
    start, bounds = np.ones(n_states), np.arange(0, len(pairs) + 1, 2)
    problem = engine.Problem(start, engine.ConstantChain(transmat), table, bounds, n_jobs=1)
    return engine.expect(problem).chain["transitions"]
