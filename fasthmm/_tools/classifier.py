"""Classify whole sequences, with one model for each class."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from fasthmm._data import checks
from fasthmm._data.arguments import read_lengths
from fasthmm._data.groups import Grouping, sort_arguments
from fasthmm._data.reading import as_list, read_layout
from fasthmm._data.symbols import is_missing
from fasthmm._data.tables import column_names, is_instance, n_dimensions
from fasthmm._docstrings import shared_parameters
from fasthmm._fit.fit import Fit
from fasthmm._model.observations import refuse_bag
from fasthmm._tools.many import (
    Task,
    copied,
    fit_all,
    require_estimator,
    varied,
    warn_of_unconverged,
)
from fasthmm._typing import Array, ArrayLike, Data
from fasthmm.base import BaseHMM


class HMMClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of sequences, which fits a copy of a model to each class.

    Each item of `X` is a sequence, unless `lengths` or `groups` cuts its rows into sequences.

    Parameters
    ----------
    model : BaseHMM
        The estimator to copy, with its settings and any parameters that are set. It does not
        change. The fits share `model.n_jobs` threads.
    class_prior : "uniform" or array-like of shape (n_classes,), optional
        The probability of each class, in sorted order. By default, its share of the sequences.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    class_prior_ : ndarray of shape (n_classes,)
        The probability of each class before a sequence is seen.
    models_ : list of BaseHMM
        The fitted model of each class.

    Examples
    --------
    >>> import fasthmm
    >>> X, y = [[1, 0, 2], [2, 1, 1, 0], [9, 12], [11, 8, 10]], ["low", "low", "high", "high"]
    >>> classifier = fasthmm.HMMClassifier(fasthmm.PoissonHMM(1)).fit(X, y)
    >>> classifier.predict([[10, 9], [0, 1, 1]]).tolist()
    ['high', 'low']
    """

    classes_: Array
    class_prior_: Array
    models_: list[BaseHMM]

    def __init__(self, model: BaseHMM, *, class_prior: ArrayLike | None = None) -> None:
        self.model, self.class_prior = model, class_prior

    @shared_parameters
    def fit(
        self,
        X: Data,
        y: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        groups: Data | str | None = None,
        sample_weight: ArrayLike | None = None,
        covariates: Data | None = None,
    ) -> Self:
        """Fit a model to the sequences of each class.

        Parameters
        ----------
        X
        y : array-like of shape (n_sequences,)
            The class of each sequence. With `groups`, it may be given for each row.
        lengths, groups, sample_weight, covariates

        Returns
        -------
        self
            The fitted classifier.

        Examples
        --------
        >>> import fasthmm
        >>> classifier = fasthmm.HMMClassifier(fasthmm.PoissonHMM(1))
        >>> classifier.fit([1, 0, 2, 9, 12], ["low", "high"], lengths=[3, 2]).classes_.tolist()
        ['high', 'low']
        """
        require_estimator(model := self.model)
        if model._hooks().take_part_in_fits() or type(model).fit is not BaseHMM.fit:
            raise ValueError(
                f"HMMClassifier cannot share one reading of the data among fits of "
                f"{type(model).__name__}, which overrides fit or its hooks. Write its emissions "
                "as a fasthmm.emissions.CustomEmission"
            )
        data, grouping = _read_sequences(X, lengths, groups, covariates)
        labels = _read_classes(y, data["lengths"], grouping)
        classes, which = np.unique(labels, return_inverse=True)
        weights = grouping.matched(sample_weight, "sample_weight") if grouping else sample_weight
        # Prepared on all the data, so that every class has the same symbols, levels and floors.
        with np.errstate(under="ignore"):
            whole, observed = copied(model)._prepare(**data, weights=weights)
        assert isinstance(whole, Fit)
        if not (counts := np.bincount(which, observed.weights)).all():
            raise ValueError(f"sample_weight is zero for all of class {classes[counts.argmin()]}")
        prior = self._read_prior(counts)

        def task(index: int, label: Any) -> Task:
            own, bounds, chosen = copied(model), observed.data.bounds, which == index
            rows = observed.take_ranges(bounds[:-1][chosen], bounds[1:][chosen])
            source = rows.without_weightless()
            fit = varied(whole, source=source, monitor=own.monitor_, random_state=own.random_state)
            return Task(f"class {label!r}", own, None, None, None, (fit, rows))

        tasks = (task(index, label) for index, label in enumerate(classes.tolist()))
        outcomes = fit_all(tasks, len(classes), model)
        warn_of_unconverged(outcomes)
        models = [outcome.task.estimator for outcome in outcomes]
        for fitted in models:  # One event that a class happened to lack must not rule it out.
            if not fitted._is_variational:
                fitted._open_unseen()
        self.classes_, self.class_prior_, self.models_ = classes, prior, models
        return self

    @shared_parameters
    def predict_log_proba(
        self,
        X: Data,
        *,
        lengths: ArrayLike | None = None,
        groups: Data | str | None = None,
        covariates: Data | None = None,
    ) -> Array:
        """Compute log p(class | sequence).

        Parameters
        ----------
        X, lengths, groups, covariates

        Returns
        -------
        ndarray of shape (n_sequences, n_classes)
            The logarithms, in the order of `classes_`.

        Examples
        --------
        >>> import fasthmm
        >>> classifier = fasthmm.HMMClassifier(fasthmm.PoissonHMM(1)).fit([[1, 3], [9]], [0, 1])
        >>> classifier.predict_log_proba([[2, 2, 1]]).shape
        (1, 2)
        """
        return self._log_posteriors(_read_sequences(X, lengths, groups, covariates)[0])

    @shared_parameters
    def predict_proba(
        self,
        X: Data,
        *,
        lengths: ArrayLike | None = None,
        groups: Data | str | None = None,
        covariates: Data | None = None,
    ) -> Array:
        """Compute p(class | sequence).

        Parameters
        ----------
        X, lengths, groups, covariates

        Returns
        -------
        ndarray of shape (n_sequences, n_classes)
            The probabilities, in the order of `classes_`.

        Examples
        --------
        >>> import fasthmm
        >>> classifier = fasthmm.HMMClassifier(fasthmm.PoissonHMM(1)).fit([[1, 3], [9]], [0, 1])
        >>> classifier.predict_proba([[2, 2, 1]]).round(2).tolist()
        [[1.0, 0.0]]
        """
        logs = self.predict_log_proba(X, lengths=lengths, groups=groups, covariates=covariates)
        with np.errstate(under="ignore"):
            return np.exp(logs)

    @shared_parameters
    def predict(
        self,
        X: Data,
        *,
        lengths: ArrayLike | None = None,
        groups: Data | str | None = None,
        covariates: Data | None = None,
    ) -> Array:
        """Find the likeliest class of each sequence.

        Parameters
        ----------
        X, lengths, groups, covariates

        Returns
        -------
        ndarray of shape (n_sequences,)
            The labels.

        Examples
        --------
        >>> import fasthmm
        >>> classifier = fasthmm.HMMClassifier(fasthmm.PoissonHMM(1)).fit([[1, 3], [9]], [0, 1])
        >>> classifier.predict([[2, 2, 1], [8, 11]]).tolist()
        [0, 1]
        """
        logs = self.predict_log_proba(X, lengths=lengths, groups=groups, covariates=covariates)
        return self.classes_[logs.argmax(axis=1)]

    @shared_parameters
    def score(
        self,
        X: Data,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        lengths: ArrayLike | None = None,
        groups: Data | str | None = None,
        covariates: Data | None = None,
    ) -> float:
        """Compute the share of sequences whose class is predicted correctly.

        Parameters
        ----------
        X
        y : array-like of shape (n_sequences,)
            The class of each sequence. With `groups`, it may be given for each row.
        sample_weight, lengths, groups, covariates

        Returns
        -------
        float
            The accuracy.

        Examples
        --------
        >>> import fasthmm
        >>> classifier = fasthmm.HMMClassifier(fasthmm.PoissonHMM(1)).fit([[1, 3], [9]], [0, 1])
        >>> classifier.score([[2, 2, 1], [8, 11]], [0, 0])
        0.5
        """
        data, grouping = _read_sequences(X, lengths, groups, covariates)
        best = self._log_posteriors(data).argmax(axis=1)
        labels = _read_classes(y, data["lengths"], grouping)
        weights = grouping.matched(sample_weight, "sample_weight") if grouping else sample_weight
        return float(accuracy_score(labels, self.classes_[best], sample_weight=weights))

    def __sklearn_clone__(self) -> Self:
        clone = super().__sklearn_clone__()
        if isinstance(self.model, BaseHMM):
            clone.model = copied(self.model)  # Parameters that are set are starting values.
        return clone

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags

    def _read_prior(self, counts: Array) -> Array:
        if self.class_prior is None:
            return counts / counts.sum()
        if isinstance(self.class_prior, str) and self.class_prior == "uniform":
            return np.full(len(counts), 1 / len(counts))
        prior = checks.as_floats(self.class_prior, "class_prior").copy()
        checks.require_shape(prior, "class_prior", counts.shape, "(n_classes,)")
        checks.require_distributions(prior, "class_prior")
        return prior

    def _log_posteriors(self, data: dict[str, Any]) -> Array:
        check_is_fitted(self)
        logs = np.column_stack([model.score_sequences(**data) for model in self.models_])
        with np.errstate(divide="ignore", under="ignore"):
            logs += np.log(self.class_prior_)
            largest = logs.max(axis=1, keepdims=True)
            if largest.min() == -np.inf:
                raise ValueError(f"sequence {largest.argmin()} of X is impossible in every class")
            logs -= largest
            return logs - np.log(np.exp(logs).sum(axis=1, keepdims=True))


HMMClassifier.__module__ = "fasthmm"


def _read_sequences(
    X: Any, lengths: Any, groups: Any, covariates: Any
) -> tuple[dict[str, Any], Grouping | None]:
    """The arguments of a model's methods, with the sequences joined once for all classes."""
    refuse_bag(X)
    data = {"X": X, "lengths": lengths, "covariates": covariates}
    if groups is not None:
        return data, sort_arguments(groups, data)
    if lengths is None:
        X = as_list(X.tolist() if is_instance(X, "pandas", "Series") else X)
        if isinstance(X, np.ndarray) and X.ndim == 2:
            X = X[:, :, None]
        elif isinstance(X, list | tuple) and column_names(X) is None:
            X = [np.array(each, object) if _is_flat_list(each) else each for each in X]
    table, own = read_layout(X, lengths is None, "X")
    if (own is None) == (lengths is None):
        raise ValueError(
            "X must be either a list of sequences, or rows that come with lengths or groups"
        )
    data["lengths"] = np.diff(read_lengths(lengths, len(table))) if own is None else own
    return data | {"X": table}, None


def _is_flat_list(item: Any) -> bool:
    return type(item) in (list, tuple) and n_dimensions(item) == 1


def _read_classes(y: Any, lengths: Array, grouping: Grouping | None) -> Array:
    """One label for each sequence."""
    if grouping is not None and np.shape(y)[:1] == (lengths.sum(),) != lengths.shape:
        by_row = grouping.sorted(_read_column(y), "y")
        y = by_row[lengths.cumsum() - 1]
        if (differs := y.repeat(lengths) != by_row).any():
            group = grouping.ids.repeat(lengths)[differs.argmax()]
            raise ValueError(f"y must have one class for each group, but varies within {group}")
    elif grouping is not None and np.shape(y)[:1] != (lengths.sum(),):
        y = grouping.matched(y, "y")
    labels = _read_column(y)
    if len(labels) != len(lengths):
        raise ValueError(f"y has {len(labels)} labels, but X has {len(lengths)} sequences")
    return labels


def _read_column(y: Any) -> Array:
    labels = column_or_1d(y)
    if labels.dtype.kind in "OSU" and any(map(is_missing, set(items := labels.tolist()))):
        raise ValueError(f"y lacks a class at position {list(map(is_missing, items)).index(True)}")
    check_classification_targets(labels)
    return labels
