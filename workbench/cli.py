"""The command line: `workbench optimize`, `workbench run` and `workbench lab`."""

import argparse
import os
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from workbench.backends.profile import Profile
from workbench.backends.program import find_sizes, take_inputs
from workbench.backends.targets import TARGETS
from workbench.errors import InputError, WorkbenchError
from workbench.files import as_path, replacing
from workbench.loading import load
from workbench.transforms.distribution import grid_of
from workbench.units import format_bytes, format_flops, format_seconds
from workbench.workspace import Workspace

FIRST_NOTEBOOK = "01_first_model.ipynb"


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.rpartition("=")
    if not name or not value.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=N, such as batch_size=8, not {text!r}")
    return name.strip(), int(value)


def _new_file(text: str) -> Path:
    """Checked at the start, so that a typing error does not cost the whole run."""
    path = as_path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must name a file in a folder that exists")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="workbench", description="Transform, compile and profile dataflow graphs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("optimize", help="optimise an ONNX model and compare it before and after")
    command.set_defaults(run=optimize)
    command.add_argument("model", metavar="MODEL", help="an ONNX file, or hf://org/repo/path.onnx")
    command.add_argument("--size", type=_size, action="append", default=[], metavar="NAME=N", help="a typical size")
    command.add_argument("--inputs", metavar="FEED.npz", help="arrays by input name (default: made up)")
    command.add_argument("--report", type=_new_file, metavar="OUT.html", help="also write a self-contained report")
    command.add_argument("--threads", type=int, metavar="N", help="default: every available core")

    command = commands.add_parser("run", help="run saved work; under mpiexec, if it is distributed")
    command.set_defaults(run=run)
    command.add_argument("study", metavar="STUDY", help="a file from ws.save")
    command.add_argument("--inputs", metavar="FEED.npz", required=True, help="arrays by input name")
    command.add_argument("--outputs", type=_new_file, metavar="OUT.npz", help="where to write the outputs")
    command.add_argument("--threads", type=int, metavar="N", help="for each process")

    command = commands.add_parser(
        "lab", help="open the tutorials in JupyterLab", epilog="Other options go to `jupyter lab`.", allow_abbrev=False
    )
    command.set_defaults(run=lab)
    command.add_argument(
        "--folder", type=Path, default=Path("workbench-notebooks"), help="for your copies (default: %(default)s)"
    )
    return parser


def read_feed(path: str) -> dict[str, np.ndarray]:
    try:
        with as_path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} as numpy.savez(path, input_name=array) writes it: {error}") from error


def _sizes_of_feed(ws: Workspace, feed: dict[str, np.ndarray], asked: dict[str, int]) -> dict[str, int]:
    found = find_sizes(ws.graph, take_inputs(ws.graph, feed))
    for name, value in asked.items():
        if found.get(name, value) != value:
            raise InputError(f"--size says that {name} is {value}, but in --inputs it is {found[name]}")
    return found


def _comparison(before: Profile, after: Profile) -> str:
    def column(profile: Profile) -> list[str]:
        cost = profile.cost
        amounts = [format_bytes(cost.bytes), format_flops(cost.flops), format_bytes(cost.peak_bytes)]
        return [f"{len(cost.nodes):,}", *amounts, format_seconds(cost.seconds), format_seconds(profile.seconds)]

    names = ["", "kernels", "bytes moved", "flops", "peak memory", "predicted time", "measured time"]
    rows = zip(names, ["before", *column(before)], ["after", *column(after)], strict=True)
    return "\n".join(f"{name:<15}{old:>12}{new:>12}" for name, old, new in rows)


def optimize(options: argparse.Namespace) -> int:
    feed = read_feed(options.inputs) if options.inputs else None
    ws = load(options.model, sizes=dict(options.size))
    if feed is not None:
        ws.sizes = _sizes_of_feed(ws, feed, dict(options.size))
    sizes = "".join(f", {name} = {value}" for name, value in ws.sizes.items())
    print(f"{ws.name}{sizes}{', made-up inputs' * (feed is None)}\n", flush=True)
    before = ws.profile(feed, threads=options.threads)
    ws.optimize("cpu")
    after = ws.profile(feed, threads=options.threads)
    print(f"{_comparison(before, after)}\n\n{before.seconds / after.seconds:.2f}x as fast", flush=True)
    verdict = ws.verify(feed, threads=options.threads)
    print(verdict)
    if options.report:
        ws.report(options.report)
        print(f"Report: {options.report}")
    return 0 if verdict.ok else 1


def run(options: argparse.Namespace) -> int:
    ws, feed = Workspace.open(options.study), read_feed(options.inputs)
    if grid_of(ws.graph):
        from workbench.distributed.batch import run_batch  # starts MPI

        outputs = run_batch(ws.graph, ws.setting, feed, options.threads)
    else:
        outputs = TARGETS["cpu"](ws.graph, ws.setting, options.threads)(feed)
    if outputs is None:  # on every rank but the first
        return 0
    print("\n".join(f"{name}: {array.dtype}{list(array.shape)}" for name, array in outputs.items()))
    if options.outputs:
        # numpy.savez would take an output named "file" for its own parameter.
        with replacing(options.outputs) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
    return 0


def copy_notebooks(folder: Path) -> None:
    """Those that the folder has already are left alone: the user may have edited them."""
    package = Path(__file__).parent
    # A wheel holds the notebooks; an editable install leaves them beside the package.
    source = next(each for each in (package / "notebooks", package.parent / "notebooks") if each.is_dir())
    for notebook in source.rglob("*.ipynb"):
        copy = folder / notebook.relative_to(source)
        if not copy.exists() and ".ipynb_checkpoints" not in notebook.parts:
            copy.parent.mkdir(parents=True, exist_ok=True)
            with replacing(copy) as file:  # half a copy would pass for an edited one
                file.write(notebook.read_bytes())


def lab(options: argparse.Namespace) -> int:
    folder = as_path(options.folder)
    copy_notebooks(folder)
    arguments = [f"--ServerApp.root_dir={folder}", f"--LabApp.default_url=/lab/tree/{FIRST_NOTEBOOK}", *options.others]
    if os.geteuid() == 0:  # as in most containers; the server still listens on loopback only, behind its token
        arguments.append("--allow-root")
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *arguments])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, others = parser.parse_known_args(arguments)
    if others and options.run is not lab:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    options.others = others
    try:
        return options.run(options)
    except (WorkbenchError, OSError) as error:
        print(f"workbench: {error}", file=sys.stderr)
        return 1
