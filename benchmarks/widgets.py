"""How long the workbench takes to paint and to answer, in real JupyterLab: `python -m benchmarks.widgets [MODEL...]`.

The page's own clock times each action, from the event to the frame after the one in which its result appears.
Each model gets a new kernel, so the first paint includes importing the widget libraries and every estimate.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper

from tests.lab import Notebook, chromium, jupyter_lab

UNSCOPED = "6000-nodes"
_TIMED = """async ([action, outcome]) => {
  const find = (selector) => document.querySelector(selector);
  const click = (selector) => find(selector).dispatchEvent(new MouseEvent("click", { bubbles: true }));
  const before = find(outcome)?.textContent, start = performance.now();
  eval(action);
  const isDone = () => find(outcome)?.checkVisibility() && find(outcome).textContent !== before;
  while (!isDone()) await new Promise(requestAnimationFrame);
  await new Promise(requestAnimationFrame);
  return performance.now() - start;
}"""
# What is done, and the element whose new text shows that it is done.
_RUN_THE_CELL = (
    "jupyterapp.shell.currentWidget.content.activeCellIndex = 1; jupyterapp.commands.execute('notebook:run-cell')"
)
ACTIONS = {
    "first paint": (_RUN_THE_CELL, ".wb-viewport svg"),
    "unfold": ("click('[aria-label^=Unfold]')", ".wb-viewport svg"),
    "select": ("click('.box [role=button]')", ".wb-inspector"),
    "preview": ("click('.wb-suggestion')", ".wb-diff"),
    "apply": ("click('.wb-form .primary')", "[data-slot=diff]"),
    "undo": ("click('[data-do*=undo]')", "[data-slot=diff]"),
    "slider": (
        "find('[type=range]').stepUp(); find('[type=range]').dispatchEvent(new Event('input', {bubbles: true}))",
        ".wb-tiles",
    ),
}


def unscoped_model(count: int = 6000) -> ModelProto:
    """A random graph with skip connections, whose nodes have no names."""
    rng, values, nodes = np.random.default_rng(0), ["x"], []
    for number in range(count):
        op = str(rng.choice(["Add", "Mul", "Tanh", "Sigmoid", "Softmax"]))
        skip = [values[-int(rng.integers(1, min(len(values), 8) + 1))]] if op in ("Add", "Mul") else []
        nodes.append(helper.make_node(op, [values[-1], *skip], [f"v{number}"]))
        values.append(f"v{number}")
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", 256])] for name in ("x", values[-1]))
    return helper.make_model(helper.make_graph(nodes, "unscoped", *ends), opset_imports=[helper.make_opsetid("", 20)])


def loading_cell(model: str) -> str:
    source = "unscoped_model()" if model == UNSCOPED else f"model_path({model!r})"
    return (
        "import workbench as wb\nfrom benchmarks.models import model_path\n"
        f"from benchmarks.widgets import unscoped_model\nws = wb.load({source}, machine='avx512-2core')"
    )


def milliseconds(notebook: Notebook, action: str) -> float:
    if action == "preview":
        notebook.slot("graph").locator(".wb-viewport").press("Escape")
        notebook.settle()
    taken = notebook.page.evaluate(_TIMED, ACTIONS[action])
    notebook.widget.locator(".wb-suggestion").first.wait_for(state="attached")
    notebook.settle()
    return taken


def main(models: list[str]) -> None:
    print(f"{'ms':12}", *(f"{action:>11}" for action in ACTIONS))
    with tempfile.TemporaryDirectory() as folder, chromium() as browser, jupyter_lab(Path(folder), browser) as lab:
        for model in models:
            notebook = lab.notebook(loading_cell(model), "ws")
            notebook.run_cell(0)
            print(f"{model:12}", *(f"{milliseconds(notebook, action):11.0f}" for action in ACTIONS), flush=True)
            notebook.close()


if __name__ == "__main__":
    main(sys.argv[1:] or ["bert", "resnet50", UNSCOPED])
