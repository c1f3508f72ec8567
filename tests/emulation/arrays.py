"""Arrays in emulated device memory."""

import numpy as np


def _stored(value):
    if isinstance(value, np.ndarray):
        raise TypeError("as with CuPy, an array on the host must be uploaded first")
    return value.stored if isinstance(value, DeviceArray) else value


class DeviceArray:
    """As much of CuPy's array as the backend and the tests use. NumPy cannot read it by accident."""

    __array_ufunc__ = None

    def __init__(self, device, stored):
        self._device, self.stored = device, stored

    def __getattr__(self, name):
        if name not in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "flags", "strides", "item", "fill"):
            raise AttributeError(name)
        return getattr(self.stored, name)

    def _result(self, values):
        if isinstance(values, np.ndarray) and values.base is not None and np.may_share_memory(values, self.stored):
            return DeviceArray(self._device, values)
        return self._device.upload(np.asarray(values))

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_function__(self, function, types, args, kwargs):
        return function(*map(_stored, args)) if function is np.may_share_memory else NotImplemented

    def __dlpack_device__(self):
        return 2, 0

    def __deepcopy__(self, memo):
        return self.copy()

    def __len__(self):
        return len(self.stored)

    def __bool__(self):
        return bool(self.stored)

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        return self._result(self.stored[parts if ... in parts else (*parts, ...)])

    def __setitem__(self, index, value):
        self.stored[index] = _stored(value)

    def __eq__(self, other):
        return self._result(self.stored == _stored(other))

    def __ne__(self, other):
        return self._result(self.stored != _stored(other))

    @property
    def T(self):
        return self._result(self.stored.T)

    def any(self):
        return self._result(self.stored.any())

    def view(self, dtype):
        return self._result(self.stored.view(dtype))

    def reshape(self, *shape):
        return self._result(self.stored.reshape(*shape))

    def astype(self, dtype, order="K", copy=True):
        converted = self.stored.astype(dtype, order=order, copy=copy)
        if converted is self.stored:
            return self
        # Like CuPy, it keeps the order of the axes in memory unless told otherwise.
        dense = self._device.upload(converted.ravel("K")).stored
        return DeviceArray(self._device, np.ndarray(converted.shape, converted.dtype, dense, 0, converted.strides))

    def copy(self, order="C"):
        return self.astype(self.dtype, order)

    def get(self):
        return self.stored.copy()
