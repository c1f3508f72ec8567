"""The standard interface of `onnx.backend`. This module is the backend, as ONNX's test runner expects.

>>> import numpy as np, onnx
>>> from workbench import onnx_backend
>>> onnx_backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [np.float32([-1, 2])]).y
array([0., 2.], dtype=float32)
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from workbench.backends.gpu import device as gpu
from workbench.errors import DeviceError, InputError
from workbench.loading import load
from workbench.workspace import Workspace

_TARGET_OF_DEVICE = {"CPU": "cpu", "CUDA": "gpu"}


def _by_name(inputs: Any, names: Sequence[str], taker: str) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    given = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(given) != len(names):
        raise InputError(f"the {taker} takes the inputs {names}, but {len(given)} were given")
    return dict(zip(names, given, strict=True))


class BackendRep(base.BackendRep):
    """A compiled model. Its `workspace` can be inspected like any other."""

    def __init__(self, model: onnx.ModelProto, workspace: Workspace, target: str, threads: int | None) -> None:
        self.workspace, self.program = workspace, workspace.compile(target, threads=threads)
        defaults = {tensor.name for tensor in model.graph.initializer}
        self.inputs = [info.name for info in model.graph.input if info.name not in defaults]
        self.outputs = [info.name for info in model.graph.output]
        self._results = base.namedtupledict("Outputs", self.outputs)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Inputs by name, in the model's order, or a lone array. Outputs answer to their place and to their name."""
        results = self.program(_by_name(inputs, self.inputs, "model"))
        return self._results(*(results[name] for name in self.outputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether it is there. "CUDA" is CuPy's current GPU, whose number may follow a colon."""
        kind, _, number = device.partition(":")
        if kind != "CUDA":
            return kind == "CPU"
        try:
            current = gpu.current_device().number
        except DeviceError:
            return False
        return number in ("", str(current))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
        """Only the device is looked at, so that a test runner shows a model that is refused, and does not skip it."""
        return cls.supports_device(device)

    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto,
        device: str = "CPU",
        *,
        target: str | None = None,
        optimize: bool = True,
        threads: int | None = None,
        machine: str | None = None,
        **_: Any,  # ONNX's test runner passes its tolerances
    ) -> BackendRep:
        kind = device.partition(":")[0]
        if kind == "CUDA":
            gpu.current_device()  # says what is missing
        if not cls.supports_device(device):
            raise InputError(f"there is no device {device!r}; there are 'CPU' and 'CUDA', which is CuPy's current GPU")
        target = target or _TARGET_OF_DEVICE[kind]
        workspace = load(model, machine=machine)
        if optimize:
            workspace.optimize(target)
        return BackendRep(model, workspace, target, threads)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """One node, in the newest opset or in `opset_version`. It is given an array for each input that it names."""
        given = _by_name(inputs, [name for name in node.input if name], "node")
        feed = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feed.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, options.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, declared, results), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(feed)


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
