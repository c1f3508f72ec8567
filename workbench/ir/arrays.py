"""A caller's data, as the array that a graph wants."""

from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.ir.types import DType, is_float


def is_on_gpu(given: Any) -> bool:
    """Whether this is an array in a CUDA device's memory, by what it tells DLPack."""
    return hasattr(given, "__dlpack_device__") and given.__dlpack_device__()[0] == 2


def on_host(given: Any) -> Any:
    """A copy of a CuPy array, which NumPy may not convert by itself; anything else as it is."""
    return given.get() if is_on_gpu(given) and hasattr(given, "get") else given


def _from_torch(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    # NumPy has no types of its own for the narrow floats, and float32 holds all of their values.
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def _as_strings(given: Any) -> np.ndarray:
    array = np.array(given, object)
    for place, element in enumerate(array.flat):
        if not isinstance(element, str | bytes):
            raise TypeError(f"it holds {element!r}")
        array.flat[place] = element.decode() if isinstance(element, bytes) else str(element)
    return array


def as_array(name: str, given: Any, dtype: DType) -> np.ndarray:
    """A contiguous array of `dtype`. Floats may round; no other conversion may change a value."""
    numbers = type(given) is np.ndarray and given.dtype == dtype and dtype.kind != "O"
    if numbers and (flags := given.flags).c_contiguous and flags.aligned:
        return given
    if np.ma.is_masked(given):
        raise InputError(f"the input {name!r} has masked elements; fill them first")
    try:
        if dtype.kind in "OUS":
            return _as_strings(given)
        array = _from_torch(given) if hasattr(given, "resolve_conj") else np.asarray(on_host(given))
        if array.dtype.kind in "OUSMmc" and not array.dtype.kind == dtype.kind == "c":
            raise TypeError(f"its elements are {array.dtype}")
        with np.errstate(all="ignore"):
            converted = np.require(array, dtype, ["C", "A", "E"])
    except (TypeError, ValueError) as error:
        wanted = "strings" if dtype.kind in "OUS" else f"{dtype} values"
        raise InputError(f"the input {name!r} is not an array of {wanted}: {error}") from error
    exact = not is_float(dtype) and dtype.kind != "c"
    if exact and array.dtype != dtype and (changed := converted != array).any():
        raise InputError(f"the input {name!r} must be {dtype}, which cannot hold its value {array[changed].flat[0]}")
    return converted


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The elements in row-major order, without a copy if they lie so already."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
