"""The views of a workspace that is planned for a GPU. None of them needs one."""

import json

import numpy as np
import pytest
from emulation import emulated
from pages import Page

import workbench as wb
from workbench.errors import DeviceError
from workbench.transforms import Draft, Tiles
from workbench.widgets import panels
from workbench.widgets.session import Session

PRODUCT = "layer.0/feed_forward/down/MatMul"


@pytest.fixture
def planned():
    session = Session(wb.example("encoder", sizes={"sequence_length": 128}, machine="h100"))
    session.do("optimize")
    session.do("reveal", name=PRODUCT)
    assert session.notice is None
    return session


def text(panel, session):
    return Page(panel(session)).text


def test_the_inspector_shows_the_mapping_and_the_cuda_that_would_run(planned):
    ws = planned.workspace
    assert "Optimize for gpu" in text(panels.header, planned)
    assert "Predicted on h100" in text(panels.header, planned)
    planned.do("choose", detail="loops")
    assert ws.graph[PRODUCT].kernel.mapping.summary in text(panels.inspector, planned)
    planned.do("choose", detail="code")
    shown = text(panels.inspector, planned)
    body = shown[shown.index("kernel(") + len("kernel") : shown.index("Operands")]
    assert "".join(body.split()) in "".join(ws.source("gpu").split())


def test_a_mapping_is_typed_or_chosen_in_a_form_and_its_diff_is_of_cuda(planned):
    ws = planned.workspace
    planned.do("begin", kind="MapThreads")
    planned.do("edit", mapping="Tiles(rows=128, columns=128, stages=12)")
    assert "of shared memory, and the h100 has" in planned.refusal.text
    planned.do("edit", mapping="Tiles(rows=128, columns=128, stages=2)")
    assert "1 block of 256 threads" in text(panels.diff, planned)
    planned.do("choose", show_code=True)
    assert "+KERNEL(256, " in text(panels.diff, planned)

    _, mapping = planned.form.fields(Draft(ws.graph, ws.setting))
    planned.do("edit", mapping=mapping.text, **{"other-mapping": mapping.options[-1]})
    planned.do("apply")
    assert ws.graph[PRODUCT].kernel.mapping == eval(mapping.options[-1], {"Tiles": Tiles})


def test_the_form_of_a_precision_hints_at_its_formats(planned):
    planned.do("begin", kind="HalvePrecision")
    assert {"float16", "bfloat16"} <= set(Page(panels.actions(planned)).attributes("value"))


def test_the_roofline_is_predicted_and_has_the_roof_of_the_tensor_cores(planned):
    machine = planned.workspace.machine
    planned.do("choose", plot="roofline")
    (figure,) = map(json.loads, Page(panels.run(planned)).attributes("data-figure"))
    traces = {trace["name"]: trace for trace in figure["data"]}
    assert max(traces["memory roof"]["y"]) == machine.tensor_flops_per_second / 4
    assert traces["float32 multiply-adds"]["y"] == [machine.flops_per_second] * 2
    assert "measured" not in json.dumps(figure)


def test_the_target_follows_a_cell_and_trends_compare_like_with_like(ws, session):
    ws.optimize("gpu")
    session.follow()
    assert session.target == "gpu"
    on_gpu = wb.example("encoder", sizes=ws.sizes, machine=ws.machine)
    change = ws.cost().seconds / on_gpu.cost().seconds - 1
    assert f"{-change:.0%}" in text(panels.header, session)
    ws.optimize("cpu")
    session.follow()
    assert session.target == "cpu"


def test_optimizing_for_another_target_shows_all_that_changed(ws, session):
    session.do("optimize")
    for_cpu = ws.graph
    session.do("choose", target="gpu")
    session.do("optimize")
    assert (session.diff.before.graph, session.diff.after.graph) == (for_cpu, ws.graph)


def test_a_tolerance_is_not_offered_as_a_target(ws, session):
    ws.optimize("cpu", tolerance=0.5, inputs=ws.example_inputs())
    assert "within" in ws.history.current.target
    assert "cpu within" not in text(panels.run, session)


def run_job(session, job):
    session.do("start", job=job)
    session.job.thread.join()


def test_without_a_gpu_the_buttons_say_so(planned, monkeypatch):
    def absent():
        raise DeviceError("there is no NVIDIA GPU")

    monkeypatch.setattr("workbench.backends.gpu.device.current_device", absent)
    run_job(planned, "profile")
    assert (planned.notice.text, planned.notice.trace) == ("there is no NVIDIA GPU", "")


def test_the_buttons_verify_and_profile_on_a_gpu():
    session = Session(wb.trace(lambda x: np.tanh(x) + 1, np.ones(64, np.float32), machine="h100"))
    session.do("optimize")
    with emulated():
        for job in ("verify", "profile"):
            run_job(session, job)
            assert session.notice is None
            assert session.job.outcome.ok
    assert "Measured on gpu" in text(panels.header, session)
    assert all(figure()["data"] for figure in panels.figures(session).values())
