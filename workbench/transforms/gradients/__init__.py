"""Reverse-mode differentiation of a graph."""

from workbench.transforms.gradients.recompute import RecomputeActivation
from workbench.transforms.gradients.reverse import differentiate

__all__ = ["RecomputeActivation", "differentiate"]
