"""Writing a graph as ONNX."""

from workbench.frontends.onnx.export.model import Exported, export_model
from workbench.frontends.onnx.export.unfusing import unfused

__all__ = ["Exported", "export_model", "unfused"]
