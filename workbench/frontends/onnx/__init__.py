"""ONNX models."""

from workbench.frontends.onnx.importer import import_model
from workbench.frontends.onnx.registry import lowers
from workbench.frontends.onnx.source import Source

__all__ = ["Source", "import_model", "lowers"]
