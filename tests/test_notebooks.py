"""What the stored notebooks must say. nbval checks that a new run says the same, but not that a refresh made sense."""

import re
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).parent.parent / "notebooks"
TUTORIALS, EXPERIMENTS = sorted(FOLDER.glob("*.ipynb")), sorted(FOLDER.glob("experiments/*.ipynb"))


def each_of(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def cells_of(path, tag=None):
    cells = nbformat.read(path, as_version=4).cells
    return [cell for cell in cells if tag is None or tag in cell.metadata.get("tags", ())]


def printed(cells):
    return "".join(output.get("text", "") for cell in cells for output in cell.get("outputs", ()))


@each_of(TUTORIALS)
def test_an_exercise_starts_unsolved_and_its_hidden_solution_solves_it(path):
    assert printed(cells_of(path, "exercise")).endswith("Not yet.\n")
    (solution,) = cells_of(path, "solution")
    assert printed([solution]).endswith("Solved.\n")
    assert solution.metadata.jupyter.source_hidden


@each_of(EXPERIMENTS)
def test_an_experiment_states_its_claim_and_records_where_it_held(path):
    cells = cells_of(path)
    assert "**Claim.**" in cells[0].source
    assert re.search(r"(?s)On this machine: .* cores?, .* Python 3.* numpy \d.*claim holds", printed(cells))


@each_of(TUTORIALS + EXPERIMENTS)
def test_only_downloads_and_measurements_go_uncompared(path):
    assert all({"downloads", "measured"} & set(cell.metadata.tags) for cell in cells_of(path, "nbval-ignore-output"))


def test_the_first_notebook_links_to_all_the_others():
    first, *others = TUTORIALS + EXPERIMENTS
    links = re.findall(r"\]\((\S+\.ipynb)\)", "\n".join(cell.source for cell in cells_of(first)))
    assert sorted(FOLDER / link for link in links) == sorted(others)
