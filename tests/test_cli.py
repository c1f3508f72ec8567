import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import workbench as wb
from support import assert_same, normal, onnx_model, run_onnxruntime
from workbench.cli import FIRST_NOTEBOOK, copy_notebooks, main


@pytest.fixture
def model(tmp_path):
    text = "g (float[rows,64] x) => (float[rows,32] y) { p = MatMul(x, w)\n q = Add(p, b)\n y = Relu(q) }"
    onnx.save(onnx_model(text, w=normal(64, 32), b=normal(32)), tmp_path / "a model.onnx")
    return str(tmp_path / "a model.onnx")


def test_optimize_prints_before_and_after_and_writes_a_report(model, tmp_path, capsys):
    assert main(["optimize", model, "--size", "rows=1000", "--report", str(tmp_path / "out.html")]) == 0
    printed = capsys.readouterr().out
    assert "rows = 1000" in printed
    assert re.search(r"kernels +3 +1\n", printed)
    assert re.search(r"bytes moved +904 kB +392 kB\n", printed)
    assert re.search(r"measured time +[\d.]+ .?s +[\d.]+ .?s\n", printed)
    assert "a model.onnx" in (tmp_path / "out.html").read_text()


def test_inputs_give_the_sizes(model, tmp_path, capsys):
    np.savez(tmp_path / "feed.npz", x=normal(7, 64, dtype=np.float64))
    assert main(["optimize", model, "--inputs", str(tmp_path / "feed.npz")]) == 0
    assert "rows = 7" in capsys.readouterr().out
    assert main(["optimize", model, "--inputs", str(tmp_path / "feed.npz"), "--size", "rows=8"]) == 1
    assert "rows is 8, but in --inputs it is 7" in capsys.readouterr().err


def test_mistakes_get_one_clear_line(model, tmp_path, capsys):
    np.save(tmp_path / "single.npy", normal(7, 64))
    mistakes = {
        "did you mean 'rows'": [model, "--size", "row=3"],
        "No such file": [str(tmp_path / "absent.onnx")],
        "numpy.savez": [model, "--inputs", str(tmp_path / "single.npy")],
    }
    for complaint, arguments in mistakes.items():
        assert main(["optimize", *arguments]) == 1
        assert complaint in capsys.readouterr().err
    for complaint, arguments in {
        "NAME=N": ["--size", "rows"],
        "folder that exists": ["--report", "no/such.html"],
    }.items():
        with pytest.raises(SystemExit):
            main(["optimize", model, *arguments])
        assert complaint in capsys.readouterr().err


def test_saved_work_runs(model, tmp_path, capsys):
    ws, x = wb.load(model), normal(7, 64)
    ws.optimize("cpu")
    ws.save(tmp_path / "study.wbench")
    np.savez(tmp_path / "in.npz", x=x)
    files = [str(tmp_path / name) for name in ("study.wbench", "in.npz", "out.npz")]
    assert main(["run", files[0], "--inputs", files[1], "--outputs", files[2]]) == 0
    assert capsys.readouterr().out == "y: float32[7, 32]\n"
    assert_same(dict(np.load(files[2])), run_onnxruntime(model, {"x": x}))


def test_lab_never_overwrites_an_edited_notebook(tmp_path):
    copy_notebooks(tmp_path / "mine")
    notebook = tmp_path / "mine" / FIRST_NOTEBOOK
    assert "MiniLM" in notebook.read_text()
    notebook.write_text("my work")
    copy_notebooks(tmp_path / "mine")
    assert notebook.read_text() == "my work"


def test_lab_brings_every_notebook_and_restores_a_deleted_one(tmp_path):
    source = Path(__file__).parent.parent / "notebooks"
    copy_notebooks(tmp_path)
    (tmp_path / "experiments" / "staged_collectives.ipynb").unlink()
    copy_notebooks(tmp_path)
    copies = {path.relative_to(tmp_path): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    shipped = [*source.glob("*.ipynb"), *source.glob("experiments/*.ipynb")]
    assert copies == {path.relative_to(source): path.read_bytes() for path in shipped}
