"""A real JupyterLab on 127.0.0.1, driven in Chromium. The browser tests and `benchmarks.widgets` use it."""

import ast
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from jupyter_client import BlockingKernelClient
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parent.parent
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PATIENCE = 90  # seconds, for a loaded machine with an empty kernel cache
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
expect.set_options(timeout=PATIENCE * 1000)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


class Watched:
    """A page whose console errors are kept in `problems`, and so are its requests for anything but `home`."""

    def __init__(self, browser, home, width=1300, height=1000, **options):
        self.page = browser.new_context(viewport={"width": width, "height": height}, **options).new_page()
        self.page.set_default_timeout(PATIENCE * 1000)
        self.problems = []
        self.page.on("console", lambda message: message.type == "error" and self.problems.append(message.text))
        self.page.on("pageerror", lambda error: self.problems.append(str(error)))
        self.page.route(lambda url: not url.startswith((home, "blob:", "data:")), self._refuse)

    def _refuse(self, route):
        self.problems.append(f"an outside request: {route.request.url}")
        route.abort()


class Notebook(Watched):
    """An open notebook. `python` asks its kernel, by a connection of its own."""

    def __init__(self, lab, name, **options):
        super().__init__(lab.browser, lab.url, **options)
        self.lab, self.path, self._client = lab, lab.folder / name, None
        self.page.goto(f"{lab.url}lab/workspaces/{time.time_ns()}/tree/{name}?token={lab.token}")
        self.page.wait_for_function(f"window.jupyterapp?.shell.currentWidget?.context?.path === {json.dumps(name)}")
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")
        self.page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.kernelDisplayStatus === 'idle'")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")
        self.widget = self.page.locator(".wb-whole")

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, given]) => jupyterapp.commands.execute(name, given).then(() => 0)", [name, arguments]
        )

    def run_cell(self, index):
        self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
        self.command("notebook:run-cell")

    def settle(self):
        """Wait until the kernel has answered every click."""
        self.page.wait_for_function("!document.querySelector('.wb-live[aria-busy=true]')")

    def click(self, name, role="button", within=None):
        (within or self.widget).get_by_role(role, name=name, exact=True).first.click()
        self.settle()

    def slot(self, name):
        return self.widget.locator(f"[data-slot={name}]")

    def python(self, expression):
        if self._client is None:
            kernel = self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.id")
            self._client = BlockingKernelClient(connection_file=str(self.lab.runtime / f"kernel-{kernel}.json"))
            self._client.load_connection_file()
            self._client.start_channels()
        reply = self._client.execute(
            "", user_expressions={"value": f"repr(({expression}))"}, reply=True, timeout=PATIENCE
        )
        result = reply["content"]["user_expressions"]["value"]
        assert result["status"] == "ok", result["evalue"]
        return ast.literal_eval(ast.literal_eval(result["data"]["text/plain"]))

    def close(self):
        if self._client:
            self._client.stop_channels()
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        self.page.context.close()


class Lab:
    def __init__(self, browser, folder, runtime, server):
        self.browser, self.folder, self.runtime = browser, folder, runtime
        self.url, self.token = server["url"], server["token"]

    def open(self, name, **options):
        return Notebook(self, name, **options)

    def notebook(self, *cells, **options):
        name = f"notebook-{time.time_ns()}.ipynb"
        metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        made = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=metadata)
        nbformat.write(made, self.folder / name)
        return self.open(name, **options)


def _server_details(runtime, process):
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.2)
        if any(runtime.glob("jpserver-*-open.html")):  # it is written after the details
            return json.loads(next(runtime.glob("jpserver-*.json")).read_text())
    raise RuntimeError(f"JupyterLab did not start:\n{(runtime.parent / 'server.log').read_text()}")


@contextmanager
def jupyter_lab(folder, browser):
    """It serves `folder`, and keeps its settings there too, away from the user's."""
    private = folder / "jupyter"
    for name, settings in _SETTINGS.items():
        (path := private / "settings" / f"{name}.jupyterlab-settings").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    environment = os.environ | {
        "JUPYTER_CONFIG_DIR": str(private / "config"),
        "JUPYTER_DATA_DIR": str(private / "data"),
        "JUPYTER_RUNTIME_DIR": str(private / "runtime"),
        "JUPYTERLAB_SETTINGS_DIR": str(private / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(private / "workspaces"),
        "IPYTHONDIR": str(private / "ipython"),
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
    }
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    command = [sys.executable, "-m", "jupyterlab", *options, "--LabApp.extension_manager=readonly"]
    with (private / "server.log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        yield Lab(browser, folder, private / "runtime", _server_details(private / "runtime", process))
    finally:
        process.terminate()
        process.wait(PATIENCE)
