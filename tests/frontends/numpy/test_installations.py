import numpy as np

import workbench as wb
from workbench.frontends.numpy import source


def test_numpy_outside_site_packages_is_still_a_library(monkeypatch):
    others = tuple(path for path in source._LIBRARIES if not np.__file__.startswith(path))
    monkeypatch.setattr(source, "_LIBRARIES", others)

    def differences(x):
        return x[1:] - x[:-1]

    x = np.arange(6.0) ** 2
    np.testing.assert_array_equal(wb.trace(differences, x).compile("reference")(x), np.diff(x))
