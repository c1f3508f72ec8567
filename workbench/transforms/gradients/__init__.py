"""Reverse-mode differentiation of a graph."""

from workbench.transforms.gradients.reverse import Reversed, differentiate, reverse

__all__ = ["Reversed", "differentiate", "reverse"]
