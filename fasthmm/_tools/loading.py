"""Open a saved model."""

import os
from collections.abc import Iterable

from fasthmm import _io, base, emissions, hmm, transitions, vhmm
from fasthmm._io.registry import BUILT_IN

_CLASSES = [
    getattr(module, name)
    for module in (base, emissions, hmm, transitions, vhmm)
    for name in module.__all__
    if name in BUILT_IN
]


def load(path: str | os.PathLike[str], *, classes: Iterable[type] = ()) -> base.BaseHMM:
    """Read the model that `save` wrote. Nothing that the file names is imported or run.

    Parameters
    ----------
    path : str or path-like
        The file.
    classes : iterable of classes
        The estimator, family and monitor classes of your own that the model uses.

    Returns
    -------
    BaseHMM
        The estimator, of whichever class was saved.

    Examples
    --------
    >>> import tempfile
    >>> import fasthmm
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fasthmm.PoissonHMM(3).save(f"{folder}/model.hmm")
    ...     fasthmm.load(f"{folder}/model.hmm")
    PoissonHMM(n_components=3)
    """
    if not isinstance(classes, Iterable):
        raise ValueError(f"classes must be a list of classes, but is {classes!r}")
    return _io.load(path, [*_CLASSES, *classes])
