"""What is slow to import waits until it is needed, and is there when it is."""

import ast
import inspect
import subprocess
import sys

import ml_dtypes
import numpy as np

import workbench as wb
from support import build
from workbench.transforms.base import KINDS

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


def loaded_by(code):
    return set(printed_by(f"import sys; before = set(sys.modules); {code}; print(*set(sys.modules) - before)").split())


def test_importing_the_package_loads_none_of_its_parts_and_no_library():
    loaded = loaded_by("import workbench; dir(workbench)")
    assert {name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names} == {"workbench"}


def test_the_first_workspace_loads_no_slow_library_and_no_frontend():
    loaded = loaded_by("import workbench; workbench.example()")
    assert "workbench.workspace" in loaded
    assert not loaded & {*SLOW_TO_IMPORT, "workbench.frontends", "workbench.distributed", "workbench.widgets"}


def test_a_workspace_offers_every_transformation_whatever_else_was_imported():
    kinds = printed_by("import workbench as wb; wb.Workspace; print(*wb.transforms.base.KINDS)").split()
    offered = [getattr(module, name) for module in (wb.transforms, wb.distributed) for name in module.__all__]
    assert {each.__name__ for each in offered if each in KINDS.values()} <= set(kinds)


def test_type_checkers_and_completion_see_the_names_that_there_are():
    (block,) = [node for node in ast.parse(inspect.getsource(wb)).body if isinstance(node, ast.If)]
    declared = {}
    exec(ast.unparse(block.body), {}, declared)
    assert declared == {name: getattr(wb, name) for name in wb._HOMES}
    assert set(wb.__all__) <= set(declared) <= set(printed_by("import workbench; print(*dir(workbench))").split())
    assert not hasattr(wb, "lod")


def test_a_new_process_opens_and_runs_work_with_types_that_numpy_lacks(tmp_path):
    build(lambda x: x.cast(ml_dtypes.bfloat16).cast(np.float32), x=[1]).save(path := tmp_path / "narrow.wbench")
    run = f"workbench.open({str(path)!r}).compile()({{'x': numpy.float32([257])}})['y'][0]"
    assert printed_by(f"import numpy, workbench; print({run})") == "256.0\n"
