"""The lowerings, one file for each family of operators. Importing them registers them."""

from workbench.frontends.onnx.operators import creation, elementwise, indexing, products, reductions, shapes, windows

__all__ = ["creation", "elementwise", "indexing", "products", "reductions", "shapes", "windows"]
