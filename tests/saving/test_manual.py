import re
from pathlib import Path

import pytest

from workbench.transforms import base


@pytest.mark.parametrize("page", ["workspace.md", "saved-work.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert len(examples) >= 3
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(base, "KINDS", {})  # keeps the page's class from the other tests
    exec("\n".join(examples), {"__name__": "__main__"})
