"""Tensors as arrays and back, sharing their memory."""

import ml_dtypes
import numpy as np
import torch

from workbench.errors import InputError


def to_array(name: str, tensor: torch.Tensor) -> np.ndarray:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided:
        raise InputError(f"{name!r} must be a dense tensor on the CPU, but it is {tensor.layout} on {tensor.device}")
    plain = tensor.detach().resolve_neg()
    # NumPy has no bfloat16 of its own, so PyTorch does not hand one over.
    return plain.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if plain.dtype == torch.bfloat16 else plain.numpy()


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
