"""Run notebooks and store their outputs: `python notebooks/refresh.py [NOTEBOOK...]`, by default all of them."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
NOTEBOOKS = [path for pattern in ("*.ipynb", "experiments/*.ipynb") for path in Path(__file__).parent.glob(pattern)]


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, record_timing=False, store_widget_state=False, coalesce_streams=True).execute(
        cwd=path.parent
    )
    for cell in notebook.cells:
        if "downloads" in cell.metadata.get("tags", ()):
            cell.outputs = [output for output in cell.outputs if output.get("name") == "stdout"]  # no progress bars
        for output in cell.get("outputs", ()):
            output.get("data", {}).pop(WIDGET_VIEW, None)  # its model dies with the kernel
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for notebook_path in sys.argv[1:] or sorted(NOTEBOOKS):
        refresh(Path(notebook_path))
