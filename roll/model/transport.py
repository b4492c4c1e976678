"""Weights travel as arrays, which Ray moves through shared memory without pickling."""

import warnings

import numpy as np
import torch
from torch import Tensor

Bucket = dict[str, np.ndarray]


def to_array(tensor: Tensor) -> np.ndarray:
    """NumPy has no bfloat16, so its bits go as int16."""
    tensor = tensor.detach().cpu()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def to_tensor(array: np.ndarray) -> Tensor:
    """A view, for reading only."""
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory
        tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.int16 else tensor
