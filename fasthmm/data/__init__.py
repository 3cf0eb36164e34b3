"""Turn input as people hold it into checked arrays that kernels can trust."""

from .arguments import read_labels, read_lengths, read_weights
from .dataset import Dataset, Schema
from .reading import read_dataset

__all__ = ["Dataset", "Schema", "read_dataset", "read_labels", "read_lengths", "read_weights"]
