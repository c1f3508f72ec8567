import dataclasses
import json
import os
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from random_graphs import RandomGraph, random_step

import workbench as wb
from support import MACHINE, assert_same, build, normal
from workbench.analysis.machine import stock_machine
from workbench.ir import Constant, Kernel, Layout, Stored, Symbol
from workbench.ir.integers import maximum
from workbench.ops import Softmax
from workbench.ops.elementwise import Elementwise
from workbench.saving import classes
from workbench.saving.classes import find_class, is_plain, saved_name
from workbench.saving.decoding import Decoder
from workbench.saving.encoding import Encoder
from workbench.saving.plain import UndefinedTransform, fields_of
from workbench.transforms import Draft, Everywhere, Expand, Keeps, Transform
from workbench.transforms.base import KINDS, is_ours

CASES = sorted(path.parent for path in (Path(__file__).parents[1] / "cases").glob("*/model.onnx"))
reopen = wb.Workspace.open


def round_trip(value):
    encoder = Encoder()
    encoder.add([value])
    entries = json.loads(json.dumps(encoder.entries, allow_nan=False))
    return Decoder(lambda number, dtype, shape: encoder.arrays[number].copy()).decode(entries)[0]


def assert_alike(found, expected):
    """Equality that also looks into graphs and weights, which compare by identity."""
    assert type(found) is type(expected) or isinstance(expected, Constant)
    if isinstance(expected, Constant):
        assert found.type == expected.type
        assert found.array().tobytes() == expected.array().tobytes()
    elif isinstance(expected, Kernel):
        assert found == expected
    elif dataclasses.is_dataclass(expected) and not isinstance(expected, type):
        assert_alike(fields_of(found), fields_of(expected))
    elif isinstance(expected, dict):
        assert_alike(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    else:
        assert found is expected or repr(found) == repr(expected)


def small():
    ws = build(lambda x, w: (x @ w + 1.0).apply(Softmax((1,))), x=["rows", 5], w=normal(5, 7), sizes={"rows": 3})
    ws.apply(Expand("softmax"))
    return ws


def edited(path, change):
    """Change the table of a saved file, as another release or a careless editor might."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def replacing_text(old, new):
    def change(members):
        assert f'"{old}"'.encode() in members["objects.json"]
        members["objects.json"] = members["objects.json"].replace(f'"{old}"'.encode(), f'"{new}"'.encode())

    return change


@pytest.fixture
def saved(tmp_path):
    small().save(path := tmp_path / "study.wbench")
    return path


def test_the_whole_tree_comes_back(tmp_path):
    ws = wb.example("encoder", sizes={"sequence_length": 9}, machine="neon-8core")
    ws.apply(ws.suggest()[0])
    ws.name_version("by hand")
    ws.undo()
    ws.optimize()
    ws.checkout("by hand")
    ws.undo()
    ws.save(tmp_path / "a")
    again = reopen(tmp_path / "a")
    assert (repr(again), repr(again.history), again.machine) == (repr(ws), repr(ws.history), ws.machine)
    for found, expected in zip(again.history, ws.history, strict=True):
        assert (str(found.graph), found.transform) == (str(expected.graph), expected.transform)
        assert (found.sizes, found.target) == (expected.sizes, expected.target)
        assert repr(again.diff(after=found)) == repr(ws.diff(after=expected))
    assert again.script(-1) == ws.script(-1)
    assert again.redo().title == ws.history["by hand"].title
    again.undo()
    again.save(tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == (tmp_path / "a").read_bytes()
    other = reopen(tmp_path / "a", sizes={"batch_size": 2}, machine=MACHINE)
    assert (other.sizes, other.machine) == ({"batch_size": 2, "sequence_length": 9}, stock_machine(MACHINE))


def test_weights_are_written_once_and_versions_share_nodes(tmp_path):
    ws = wb.example("convnet", machine=MACHINE)
    weights = ws.cost().weight_bytes
    ws.apply(Expand("stem/MaxPool"))
    ws.optimize()
    ws.save(tmp_path / "a")
    with zipfile.ZipFile(tmp_path / "a") as archive:
        assert sum(each.file_size for each in archive.infolist() if each.filename.startswith("arrays/")) == weights
    first, second, *_ = (version.graph for version in reopen(tmp_path / "a").history)
    assert [name for name, node in first.nodes.items() if second.nodes[name] is not node] == ["stem/MaxPool"]
    assert all(second.constants[name] is constant for name, constant in first.constants.items())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_operator_and_step_of_the_cases_survives(case, tmp_path):
    ws = wb.load(case / "model.onnx", machine=MACHINE)
    draft = Draft(ws.graph, ws.setting)
    kinds = [kind for kind in KINDS.values() if is_ours(kind)]
    options = [each for kind in kinds for node in list(draft.nodes.values())[:4] for each in kind.options(draft, node)]
    assert_alike(round_trip(options), options)
    ws.optimize()
    ws.save(tmp_path / "a")
    for found, expected in zip(reopen(tmp_path / "a").history, ws.history, strict=True):
        assert_alike((found.graph, found.transform), (expected.graph, expected.transform))


def test_every_class_of_ours_can_be_found_by_its_saved_name():
    def descendants(kind):
        return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]

    wb.load(CASES[0] / "model.onnx")
    kinds = [kind for root in (Transform, Kernel.__base__) for kind in descendants(root) if is_ours(kind)]
    concrete = [kind for kind in kinds if is_plain(kind) or not kind.__subclasses__()]
    assert len(concrete) > 40
    assert [kind for kind in concrete if find_class(saved_name(kind)) is not kind] == []


n = Symbol("n")


@pytest.mark.parametrize(
    "value",
    [
        (1, 1.0, True, 0.0, -0.0, float("nan"), float("-inf"), 2**70, None, "1", "é\0\ud800", b"\xff"),
        [np.float32(-0.0), np.int8(3), np.float64(2), np.dtype("bfloat16"), np.dtype("U3"), np.float16],
        {(1, 2): frozenset({1, 2}), "keeps": Keeps.ROUNDING, "cut": slice(1, None, 2)},
        (maximum((n + 1) // 2, 3) * n - n % 3, Layout((1, 0), (0, 4))),
        (Stored(np.array([[1, 2]], "int4").T), Stored(np.zeros((0, 3))), Stored(np.array(True))),
    ],
    ids=["literals", "numpy", "collections", "expressions", "weights"],
)
def test_plain_values_survive(value):
    assert_alike(round_trip(value), value)


def test_text_weights_and_deep_bodies_survive():
    assert round_trip(np.array([["a", "bc"]], object)).tolist() == [["a", "bc"]]
    body = small().graph["add"].op.formula
    for _ in range(5000):
        body = body * 2.0
    assert round_trip(body) is body


@dataclass(frozen=True)
class Cube(Elementwise):
    def element(self, x):
        return x * x * x


@dataclass(frozen=True)
class UseCube(Transform, abstract=True):
    node: str
    note: object = None

    @classmethod
    def propose(cls, graph, node):
        return [cls(node.name)] if node.label == "mul" and node.inputs[0] != node.inputs[-1] else []

    def rewrite(self, graph):
        graph.replace(graph[self.node], Cube(), ["x"])


def cubed(step):
    ws = build(lambda x, w: (x * x * x) @ w, x=["rows", 5], w=normal(5, 20), sizes={"rows": 3})
    ws.apply(step)
    return ws


def test_another_process_gets_the_same_code_without_the_users_classes(tmp_path):
    ws = cubed(Everywhere(UseCube))
    ws.optimize()
    ws.save(tmp_path / "a")
    program = (
        "import sys, workbench as wb; ws = wb.Workspace.open(sys.argv[1]); print(ws.compile().source, ws.script())"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "a"],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONHASHSEED": "7"},
    )
    assert result.stdout == f"{ws.compile().source} {ws.script()}\n", result.stderr


def test_a_users_step_is_a_stand_in_until_it_is_defined(tmp_path, monkeypatch):
    ws = cubed(UseCube("mul_1", (1, "a")))
    ws.save(tmp_path / "a")
    again = reopen(tmp_path / "a")
    (step,) = again.recipe()
    assert isinstance(step, UndefinedTransform) and repr(step) == "UseCube(node='mul_1', note=(1, 'a'))"
    feed = {"x": normal(2, 5)}
    assert_same(again.compile("reference")(feed), ws.compile("reference")(feed))
    again.undo()
    assert "UseCube was not defined" in again.replay([step]).skipped[0].reason
    again.save(tmp_path / "b")
    monkeypatch.setitem(KINDS, "UseCube", UseCube)
    assert reopen(tmp_path / "b").recipe(1) == [UseCube("mul_1", (1, "a"))]


def test_parameters_that_are_not_data_lose_no_work(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "UseCube", UseCube)
    note = {"function": print, "thing": object()}
    note["itself"] = note
    object.__setattr__(step := UseCube("mul_1"), "note", note)
    ws = cubed(step)
    ws.save(tmp_path / "a")
    again = reopen(tmp_path / "a")
    assert str(again.graph["mul_1"].kernel) == str(ws.graph["mul_1"].kernel)
    assert isinstance(again.recipe()[0], UndefinedTransform) and "'function': print, 'thing': <object" in again.script()


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    before, ws = saved.read_bytes(), small()
    ws.signature = object()
    with pytest.raises(wb.WorkbenchError, match=r"cannot be saved.*not plain data"):
        ws.save(saved)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(wb.WorkbenchError, match="No space left"):
        wb.example(machine=MACHINE).save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
    for path, message in [
        (saved.parent, "not a regular file"),
        (saved / "x", "cannot write"),
        (3, "expected the path"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            small().save(path)


def test_a_file_that_changes_later_changes_no_result(saved):
    ws, feed = reopen(saved), {"x": normal(2, 5)}
    saved.write_bytes(bytes(saved.stat().st_size))
    assert_same(ws.compile("reference")(feed), small().compile("reference")(feed))


def test_cut_and_flipped_bytes_never_open_wrong(saved):
    whole, expected = saved.read_bytes(), reopen(saved)
    for length in range(0, len(whole), 97):
        saved.write_bytes(whole[:length])
        with pytest.raises(wb.WorkbenchError, match=r"cut short|empty"):
            reopen(saved)
    refused = 0
    for place in range(0, len(whole), 11):
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        try:
            assert_alike(reopen(saved).graph, expected.graph)
        except wb.WorkbenchError:
            refused += 1
    assert refused > len(whole) / 11 * 0.8


def test_other_files_are_named_for_what_they_are(saved):
    with pytest.raises(wb.WorkbenchError, match="No such file"):
        reopen(saved.with_name("missing"))
    with pytest.raises(wb.WorkbenchError, match="`load` reads ONNX"):
        reopen(CASES[0] / "model.onnx")
    with pytest.raises(wb.WorkbenchError, match=r"has format 99.*upgrade"):
        reopen(edited(saved, lambda members: members.update({"workbench.json": '{"format": 99}'})))
    with pytest.raises(wb.WorkbenchError, match="a zip archive, but not"):
        reopen(edited(saved, lambda members: members.pop("workbench.json")))


@pytest.mark.parametrize(
    "name", ["os.system", "subprocess.Popen", "backends.cpu.program.CpuProgram", "ir.graph.difflib", "cli.main", "ir"]
)
def test_a_file_can_name_only_our_plain_data(saved, name):
    assert find_class(name) is None
    with pytest.raises(wb.WorkbenchError, match="does not know"):
        reopen(edited(saved, replacing_text("ir.graph.Value", name)))


def test_classes_may_move_and_be_renamed(saved, monkeypatch):
    edited(saved, replacing_text("ir.graph.Value", "ir.gone.Value"))
    edited(saved, replacing_text("ops.reductions.Softmax", "ops.old.Normalise"))
    edited(saved, replacing_text("log", "logarithm"))
    assert isinstance(reopen(saved).history[0].graph["softmax"].op, Kernel)
    monkeypatch.setitem(classes.RENAMED, "ops.old.Normalise", "ops.reductions.Softmax")
    monkeypatch.setitem(
        classes.UPGRADES, saved_name(Softmax), lambda old: {"axes": old["axes"], "log": old["logarithm"]}
    )
    assert reopen(saved).history[0].graph["softmax"].op == Softmax((1,))


def test_missing_fields_take_defaults_and_unknown_ones_are_refused(saved):
    def without_layouts(members):
        entries = json.loads(members["objects.json"])
        field = entries.index("layout")
        records = (each for each in entries if isinstance(each, list) and each[0] == "record" and field in each[2::2])
        for record in records:
            del record[record.index(field) : record.index(field) + 2]
        members["objects.json"] = json.dumps(entries)

    assert_alike(reopen(edited(saved, without_layouts)).graph, small().graph)
    with pytest.raises(wb.WorkbenchError, match=r"form of Node.*colour.*upgrade"):
        reopen(edited(saved, replacing_text("origins", "colour")))


@pytest.mark.parametrize("seed", range(30))
def test_random_histories_survive_as_files_and_as_scripts(seed, tmp_path):
    ws, fresh, rng = RandomGraph(seed).workspace, RandomGraph(seed).workspace, np.random.default_rng(seed)
    for _ in range(8):
        if step := random_step(ws, rng):
            ws.apply(step)
    ws.save(tmp_path / "a")
    again = reopen(tmp_path / "a")
    for found, expected in zip(again.history, ws.history, strict=True):
        assert_alike((found.graph, found.transform), (expected.graph, expected.transform))
    exec(again.script(), {"ws": fresh})
    assert str(fresh.graph) == str(ws.graph)
