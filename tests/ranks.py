"""What the tests of distribution share."""

import itertools

from workbench.ir.placement import Algorithm


def algorithms(shape):
    """Every scheduled variant."""
    yield from (Algorithm(kind, shape) for kind in ("ring", "two-way ring", "line", "grid ring"))
    for kind, staged, integrated in itertools.product(("mesh", "torus"), (True, False), (True, False)):
        yield Algorithm(kind, shape, staged, integrated)
