"""PyTorch modules, through PyTorch's ONNX exporter."""

from workbench.frontends.torch.exporter import Exported, import_module

__all__ = ["Exported", "import_module"]
