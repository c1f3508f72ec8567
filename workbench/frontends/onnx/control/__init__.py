"""Lowerings whose shapes or steps depend on data: control flow, containers, strings and computed extents."""

from workbench.frontends.onnx.control import containers, flow, recurrent, selection, strings

__all__ = ["containers", "flow", "recurrent", "selection", "strings"]
