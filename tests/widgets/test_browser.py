"""Real JupyterLab in real Chromium. Each test also fails on a console error or a request to another host."""

import base64
import re
import shutil

import pytest
from lab import CHROMIUM, ROOT, Watched, chromium, jupyter_lab
from playwright.sync_api import expect

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium or google-chrome on PATH")]

LOAD = "import workbench as wb\nws = wb.example('encoder', sizes={'sequence_length': 16}, machine='avx512-2core')\n"
REPEATS = "layer \N{MULTIPLICATION SIGN} 2"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def lab(tmp_path_factory, browser):
    with jupyter_lab(tmp_path_factory.mktemp("lab"), browser) as started:
        yield started


@pytest.fixture
def notebook(lab):
    """Opens a notebook of these cells, and runs the first."""
    opened = []

    def start(*cells, **options):
        opened.append(made := lab.notebook(*cells, **options))
        made.run_cell(0)
        made.widget.locator(".wb-suggestion").first.wait_for()
        return made

    yield start
    for made in opened:
        problems = list(made.problems)
        made.close()
        assert problems == []


def kernels_shown(nb):
    return nb.widget.locator(".wb-tiles b").first


def test_the_whole_loop_by_mouse(notebook):
    nb = notebook(LOAD + "ws")
    first = nb.python("len(ws.graph.nodes)")
    expect(kernels_shown(nb)).to_have_text(str(first))
    expect(nb.page.locator(".wb-snapshot")).to_be_hidden()

    nb.click(f"Fold {REPEATS}")
    expect(nb.slot("graph")).not_to_contain_text("feed_forward")
    nb.click(f"Unfold {REPEATS}")
    nb.click("Next repeat")
    nb.click("Unfold feed_forward")
    nb.click("erf, Gelu_1")
    expect(nb.slot("inspector")).to_contain_text("layer.1/feed_forward/Gelu_1")
    nb.click("Generated code")
    expect(nb.slot("inspector")).to_contain_text("restrict out0")

    nb.click("Actions", "tab")
    expect(nb.slot("actions")).not_to_contain_text("Pack weights \N{MULTIPLICATION SIGN}")
    nb.widget.locator(".wb-suggestion", has_text="Recognize gelu").click()
    expect(nb.slot("diff")).to_contain_text("5 kernels became gelu, at 2 places")
    assert nb.python("len(ws.history)") == 1

    nb.click("Here", "radio")
    nb.click("Apply")
    expect(kernels_shown(nb)).to_have_text(str(first - 4))
    expect(nb.slot("diff").locator(".box.removed")).to_have_count(5)
    expect(nb.slot("diff").locator(".box.added")).to_have_count(1)
    assert nb.python("[name[:7] for name, node in ws.graph.nodes.items() if node.label == 'gelu']") == ["layer.1"]

    nb.click("Undo")
    expect(kernels_shown(nb)).to_have_text(str(first))
    assert nb.python("ws.history.current.number, len(ws.history)") == (0, 2)

    slider = nb.widget.get_by_role("slider", name="batch_size").bounding_box()
    nb.page.mouse.move(slider["x"] + 6, middle := slider["y"] + slider["height"] / 2)
    nb.page.mouse.down()
    nb.page.mouse.move(slider["x"] + slider["width"] / 5, middle, steps=8)
    nb.settle()
    batch, moved = nb.python("ws.sizes['batch_size'], wb.units.format_bytes(ws.cost().bytes)")
    assert batch > 1  # before the button is let go
    nb.page.mouse.up()
    expect(nb.widget.get_by_label("batch_size, exactly")).to_have_value(str(batch))
    expect(nb.slot("header")).to_contain_text(moved)

    nb.click("Optimize for cpu")
    nb.click("Run", "tab")
    nb.click("Profile")
    expect(nb.slot("run")).to_contain_text(re.compile(r"Done\..* a call on cpu"))
    assert nb.python("list(ws.profiles) == [(ws.history.current.number, 'cpu')]")
    nb.widget.locator(".wb-plot .bars .point").first.click(force=True)
    slowest = nb.python("next(iter(ws.profiles.values())).by_code[0].name")
    expect(nb.slot("graph").locator(".selected title").first).to_have_text(slowest)
    expect(nb.slot("graph").locator(".selected")).to_be_in_viewport()
    nb.click("Run", "tab")
    for plot, axis in [("Timeline", "since the call"), ("Roofline", "flop/B"), ("Memory", "measured time")]:
        nb.click(plot)
        expect(nb.widget.locator(".wb-plot")).to_contain_text(axis)
    nb.click("Verify")
    expect(nb.slot("run")).to_contain_text(re.compile(r"Done\..*error"))


def test_the_keyboard_reaches_the_actions(notebook):
    nb = notebook(LOAD + "ws", width=900)

    def tab_to(name, key="Tab"):
        for _ in range(150):
            nb.page.keyboard.press(key)
            assert nb.page.evaluate("!!document.activeElement.closest('.wb-live')")
            if name in nb.page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText"):
                return
        pytest.fail(f"the keyboard does not reach {name}")

    def press(key):
        nb.page.keyboard.press(key)
        nb.settle()

    nb.widget.get_by_role("button", name="Optimize for cpu").focus()
    tab_to("sequence_length")
    press("ArrowRight")
    assert nb.python("ws.sizes['sequence_length']") == 24
    tab_to("sequence_length, exactly")
    nb.page.keyboard.type("-3")
    press("Enter")
    expect(nb.widget.get_by_role("alert")).to_contain_text("whole number")
    expect(nb.widget.get_by_label("sequence_length, exactly")).to_have_value("24")

    tab_to("Find a node")
    nb.page.keyboard.type("softmax")
    press("Enter")
    expect(nb.slot("inspector").locator("h4")).to_have_text("softmax")
    tab_to("The graph.")
    width = nb.slot("graph").locator("svg").bounding_box()["width"]
    press("+")
    assert nb.slot("graph").locator("svg").bounding_box()["width"] == pytest.approx(1.25 * width, abs=1)
    tab_to("Unfold softmax")
    press("Enter")
    expect(nb.widget.get_by_role("button", name="Fold softmax", exact=True)).to_be_focused()
    press("Escape")
    tab_to("Recognize gelu")
    press("Enter")
    tab_to("Apply", "Shift+Tab")
    press("Enter")
    assert nb.python("ws.history.current.title").startswith("Recognize gelu")
    tab_to("Undo", "Shift+Tab")
    press("Space")
    assert nb.python("ws.history.current.number") == 0
    assert nb.page.locator(".jp-Cell").count() == 1  # no key reached the notebook's own shortcuts


def test_parts_follow_code_and_a_saved_notebook_keeps_its_pictures(notebook, lab):
    nb = notebook(LOAD + "ws", "ws.view('history')", "ws.optimize(); ws.profile(threads=1).figure()")
    nb.run_cell(1)
    nb.run_cell(2)
    expect(nb.page.locator(".wb-parts")).to_contain_text("Recognize attention")
    expect(kernels_shown(nb)).to_have_text(str(nb.python("len(ws.graph.nodes)")))
    nb.page.locator(".wb-parts").get_by_role("button", name="Recognize gelu").click()
    expect(nb.slot("header")).to_contain_text("Recognize gelu")
    nb.click("Run", "tab")
    nb.click("Memory")
    nb.page.locator(".wb-saved-plot").wait_for(state="attached")
    nb.command("docmanager:save")
    assert nb.path.stat().st_size < 2_000_000

    shutil.copy(nb.path, lab.folder / "reopened.ipynb")  # under this name it has no kernel that knows the widgets
    reopened = lab.open("reopened.ipynb")
    expect(reopened.page.locator(".wb-snapshot").first).to_contain_text("Recognize gelu")
    expect(reopened.page.locator(".wb-snapshot img").first).to_be_visible()
    plot = reopened.page.locator(".wb-snapshot").get_by_alt_text("The plot of the Run tab")
    assert plot.evaluate("image => image.decode().then(() => image.height)") > 99
    assert b"memory in use" in base64.b64decode(plot.get_attribute("src").partition(",")[2])
    expect(reopened.page.get_by_text("model not found").first).to_be_hidden()
    expect(reopened.page.locator(".jp-RenderedPlotly").locator("img, svg").first).to_be_visible()
    reopened.close()


def test_a_gpu_is_planned_by_mouse(notebook):
    nb = notebook(LOAD.replace("avx512-2core", "h100") + "ws")
    nb.click("Optimize for gpu")
    nb.click("Graph", "tab")
    nb.widget.get_by_role("searchbox").fill(product := "layer.0/feed_forward/down/MatMul")
    nb.page.keyboard.press("Enter")
    nb.click("Mapping")
    expect(nb.slot("inspector")).to_contain_text("multiprocessors")
    nb.click("Actions", "tab")
    nb.widget.get_by_label("Any transformation").select_option("MapThreads")
    others = nb.widget.get_by_label("Other choices of mapping")
    (chosen,) = others.select_option(index=2)
    expect(nb.widget.locator("textarea[name=mapping]")).to_have_value(chosen)
    expect(others).to_have_value("")
    nb.click("Apply")
    assert nb.python(f"ws.graph['{product}'].kernel.mapping == wb.transforms.{chosen}")
    nb.click("Run", "tab")
    nb.click("Roofline")
    expect(nb.widget.locator(".wb-plot")).to_contain_text("predicted speed")


def test_a_workspace_lives_while_it_is_shown_and_no_longer(notebook):
    show = "weights = weakref.ref(next(iter(ws.graph.constants.values())))\ndisplay(ws)\ndel ws"
    nb = notebook(f"import gc, weakref\n{LOAD}{show}")
    is_freed = "(gc.collect(), weights() is None)[1]"
    nb.click("Optimize for cpu")
    assert not nb.python(is_freed)
    nb.click("Run", "tab")
    nb.click("Compile")
    expect(nb.slot("run")).to_contain_text("Done.")
    nb.command("notebook:clear-all-cell-outputs")
    assert any(nb.python(is_freed) or nb.page.wait_for_timeout(200) for _ in range(50))


def test_the_first_notebook_shows_its_pictures_before_it_is_trusted_or_run(lab):
    shutil.copy(ROOT / "notebooks" / "01_first_model.ipynb", lab.folder)
    nb = lab.open("01_first_model.ipynb")
    for kind in ("snapshot", "diff"):
        assert (
            nb.page.locator(f".wb-{kind} img").first.evaluate("image => image.decode().then(() => image.height)") > 99
        )
    expect(nb.page.locator(".js-plotly-plot")).to_be_visible()
    assert nb.problems == []
    nb.close()


def test_odd_names_stay_text_in_the_widget_and_the_report(notebook, lab, browser):
    nb = notebook("import pages, workbench as wb\nws = wb.load(pages.oddly_named_model(), machine='avx512-2core')\nws")
    nb.widget.get_by_role("searchbox").fill("first")
    nb.page.keyboard.press("Enter")
    expect(nb.slot("inspector")).to_contain_text('<injected onload="alert(1)">')
    nb.widget.get_by_role("slider").press("ArrowLeft")
    nb.click("Optimize for cpu")
    assert nb.python("list(ws.sizes.values())") == [96]
    nb.python("ws.profile(threads=1) and ws.report('report.html')")

    report = Watched(browser, address := (lab.folder / "report.html").as_uri())
    report.page.goto(address)
    expect(report.page.locator(".js-plotly-plot")).to_have_count(6)
    (bar := report.page.locator(".bars .point").first).hover(force=True)
    expect(report.page.locator(".hovertext").first).to_contain_text('<injected onload="alert(1)">')
    bar.click(force=True)
    expect(report.page.locator("[data-slot=inspector]")).to_contain_text("restrict out0")
    assert nb.page.locator("injected").count() == report.page.locator("injected").count() == 0
    assert report.problems == []
