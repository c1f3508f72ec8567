"""Libraries that are slow to import wait until they are needed, and are there when they are."""

import subprocess
import sys

import ml_dtypes
import numpy as np

from support import build

SLOW_TO_IMPORT = {
    "IPython",
    "cupy",
    "jinja2",
    "ml_dtypes",
    "mpi4py",
    "networkx",
    "onnx",
    "opt_einsum",
    "plotly",
    "psutil",
    "torch",
}


def printed_by(code):
    return subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout


def test_importing_the_package_loads_no_slow_library():
    loaded = set(printed_by("import sys, workbench; print(*sys.modules)").split())
    assert "workbench.workspace" in loaded
    assert not loaded & SLOW_TO_IMPORT


def test_a_new_process_opens_and_runs_work_with_types_that_numpy_lacks(tmp_path):
    build(lambda x: x.cast(ml_dtypes.bfloat16).cast(np.float32), x=[1]).save(path := tmp_path / "narrow.wbench")
    run = f"workbench.open({str(path)!r}).compile()({{'x': numpy.float32([257])}})['y'][0]"
    assert printed_by(f"import numpy, workbench; print({run})") == "256.0\n"
