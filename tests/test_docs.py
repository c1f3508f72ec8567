"""The manual: its generated pages are current, its examples run and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import api_page
import catalogue_page
import pytest
from write_docs import GENERATED

import workbench as wb
from workbench.transforms import Keeps
from workbench.transforms.base import KINDS, is_ours

ROOT = Path(__file__).parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """Each is a file, and an anchor in it or ""."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def catalogued():
    return [example for group in catalogue_page.examples().values() for example in group]


@pytest.mark.parametrize("module", GENERATED, ids=lambda module: module.PAGE.name)
def test_a_generated_page_is_current(module):
    assert module.PAGE.read_text() == module.page(), "run `python tests/write_docs.py`"


def test_every_transformation_has_one_example():
    ours = [name for name, kind in KINDS.items() if is_ours(kind)]
    assert sorted(each.kind.__name__ for each in catalogued()) == sorted(ours), "add it to docs/catalogue.py"


def test_every_example_changes_its_graph_and_keeps_its_results():
    for example in catalogued():
        ws = example.ws
        assert str(ws.graph) != str(ws.history.current.parent.graph), example.code
        is_lossy = ws.history.current.transform.keeps is Keeps.LOWER_PRECISION
        assert ws.verify(target="reference", tolerance=1e-2 if is_lossy else None), example.code


def test_the_reference_has_every_public_name():
    described = {name for members in api_page.parts().values() for name in members}
    assert {f"wb.{name}" for name in wb.__all__} - described == {"wb.distributed", "wb.transforms"}


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    assert set(PAGES) - {file for file, _ in links(index)} == {index}


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file)


@pytest.mark.parametrize(
    "page",
    [
        *[
            "estimates",
            "notebook",
            "numpy",
            "onnx",
            "operators",
            "running",
            "saved-work",
            "transformations",
            "workspace",
        ],
        pytest.param("training", marks=pytest.mark.slow),
    ],
)
def test_the_examples_run(page, tmp_path):
    """In a process of their own, as they register transformations and operators."""
    if page == "training":
        pytest.importorskip("torch")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)
    assert examples
    (script := tmp_path / "examples.py").write_text("\n".join(examples))
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)
