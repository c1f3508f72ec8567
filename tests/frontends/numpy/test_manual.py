import re
from pathlib import Path


def test_the_manuals_examples_run(tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "numpy.md").read_text()
    namespace = {"__name__": "manual"}
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)):
        exec(compile(block, str(tmp_path / f"example{number}.py"), "exec"), namespace)
    assert namespace["counts"].max() == 200
