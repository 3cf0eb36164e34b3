"""Turn input as people hold it into checked arrays that kernels can trust."""

from fasthmm._data.arguments import read_labels, read_lengths, read_weights
from fasthmm._data.dataset import Dataset, Schema
from fasthmm._data.reading import read_dataset

__all__ = ["Dataset", "Schema", "read_dataset", "read_labels", "read_lengths", "read_weights"]
