"""The parametric bootstrap: data like the user's is drawn from the model, and fitted again."""

from collections.abc import Set
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fasthmm._data import Dataset
from fasthmm._engine.threads import Poll, run_tasks
from fasthmm._fit.constraints import Constraints
from fasthmm._fit.em import Run, Stop
from fasthmm._fit.search.assigned import posteriors
from fasthmm._fit.vector import Layout
from fasthmm._inference.sampling import sample_path
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm._typing import Array

_BATCH = 20  # Replicates that share a stream of random numbers, and so a thread.
_LARGE = 2**14  # Rows times states, from which a fit is mostly outside Python.


@dataclass
class Bootstrap:
    """Replicates of `source` from `model`, each fitted by accelerated EM from `start`."""

    model: Model
    start: Model  # With room for the events that the first fit did not see.
    source: Observations
    free: Set[str]
    may_relabel: bool
    n_iter: int
    tol: float

    def run(self, n_replicates: int, rng: np.random.Generator) -> tuple[Array, int]:
        """The entries of each refitted model as a row, and how many fits did not converge."""
        layout, source = Layout(self.model), self.source
        replicates = np.empty((n_replicates, layout.size))
        seeds = rng.integers(2**63, size=-(-n_replicates // _BATCH))
        gaps = np.isnan(source.data.values) if source.data.has_missing else None

        def run_batch(batch: int, poll: Poll) -> int:
            own, n_late = np.random.default_rng(seeds[batch]), 0
            for row in replicates[batch * _BATCH :][:_BATCH]:
                poll()
                data, path = self._simulate(gaps, own)
                model, has_converged = self._refit(data)
                n_late += not has_converged
                layout.write(self._matched(model, data, path), row)
            return n_late

        is_large = source.n_rows * self.model.n_states >= _LARGE
        return replicates, sum(run_tasks(run_batch, len(seeds), source.n_jobs if is_large else 1))

    def _refit(self, data: Observations) -> tuple[Model, bool]:
        def converge(start: Model) -> tuple[Model, bool]:
            run = Run.alone(start, data, self.free, accelerated=True, n_steps=self.n_iter)
            has_converged = run.advance(self.n_iter, Stop(self.tol))
            return run.model, has_converged

        if not isinstance(constraints := self.start.constraints, Constraints):
            return converge(self.start)
        return converge(constraints.on(converge(constraints.on(self.start, False))[0], True))

    def _simulate(self, gaps: Array | None, rng: np.random.Generator) -> tuple[Observations, Array]:
        """With the same lengths, gaps, covariates, weights and rows of known state."""
        model, source, data, n_lags = self.model, self.source, self.source.data, self.source.n_lags
        path, spans = np.zeros(data.n_rows, np.int64), list(pairwise(data.bounds.tolist()))
        for begin, end in spans:
            covariates = source.covariates and source.covariates[begin:end]
            path[begin:end] = sample_path(model, end - begin, None, covariates, False, rng)
        if n_lags and not model.emission.covariate_keys():
            values = data.values.astype(np.float64)
            for begin, end in spans:
                history = values[begin : begin + n_lags]
                if np.isnan(history).any():
                    history = np.where(history == history, history, np.nanmean(data.values, axis=0))
                states = path[None, begin + n_lags : end]
                values[begin + n_lags : end] = model.emission.simulate(states, history, rng)[0]
        else:
            values = model.emission.sample_like(data, path, rng)
        if gaps is not None:
            values = np.where(gaps, np.nan, values)
        labels = None if source.labels is None else np.where(source.labels < 0, -1, path)
        drawn = Dataset(values, data.bounds, data.schema)
        given = labels, source.weights, source.covariates, n_lags, source.n_jobs
        return Observations(drawn, *given), path

    def _matched(self, model: Model, data: Observations, path: Array) -> Model:
        """`model` with its states named after those that drew the rows which they explain."""
        from scipy.optimize import linear_sum_assignment

        if not self.may_relabel:
            return model
        n_states = model.n_states
        overlap = [np.bincount(path, shares, n_states) for shares in posteriors(model, data).T]
        states = linear_sum_assignment(np.transpose(overlap), maximize=True)[1]
        return model if (np.diff(states) > 0).all() else model.take_states(states)
