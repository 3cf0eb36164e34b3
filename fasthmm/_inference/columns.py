"""The families behind a model's columns."""

from fasthmm._data import Dataset
from fasthmm._hmmlearn.emission import Overridden
from fasthmm._model.emission import Emission
from fasthmm.emissions.independent import Independent


def families(emission: Emission, data: Dataset) -> list[tuple[Emission, list[int]]]:
    """Each plain family within `emission`, and the positions of its columns in `data`."""
    return _flattened(emission, list(range(data.n_columns)), data)


def _flattened(
    emission: Emission, positions: list[int], data: Dataset | None
) -> list[tuple[Emission, list[int]]]:
    if isinstance(emission, Overridden) and emission.densities is None:
        emission = emission.family
    if not isinstance(emission, Independent):
        return [(emission, positions)]
    groups = zip(emission.parts.values(), emission.layout(data), strict=True)
    return [
        found
        for part, own in groups
        for found in _flattened(part, [positions[index] for index in own], None)
    ]
