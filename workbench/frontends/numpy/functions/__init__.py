"""NumPy's functions, one family a file. Importing a file registers its handlers."""

from workbench.frontends.numpy.functions import joining, lookups, methods, products, reductions, statistics, views

__all__ = ["joining", "lookups", "methods", "products", "reductions", "statistics", "views"]
