"""The race on a GPU: models against torch.compile, and array programs against plain CuPy and JAX.

python -m benchmarks.gpu                                             # all but the idioms
python -m benchmarks.gpu bert softmax --precision float32 --alone --profile

Inputs and outputs stay on the device. The host's clock times the Python call and the wait for its result; runtimes take
turns, warm, and the medians are reported. Results are checked on other inputs than those that we optimised with.
A build starts from empty caches and includes the first calls. All cases build at once, so they share the cores.
"""

import argparse
import os
from functools import partial
from pathlib import Path

from benchmarks.gpu import against_arrays, against_torch, ceilings, networks, workers
from benchmarks.gpu.contest import Row
from benchmarks.gpu.tables import table
from benchmarks.idioms import IDIOMS

GROUPS = {"models": list(networks.CASES), "programs": list(against_arrays.FUNCTIONS), "ceilings": ["ceilings"]}
ON_REQUEST = {"idioms": list(IDIOMS)}


def parse() -> tuple[list[str], argparse.Namespace]:
    known = [name for names in (GROUPS | ON_REQUEST).values() for name in names]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"models, programs, idioms, or the start of one of {', '.join(known)}")
    parser.add_argument("--precision", choices=against_torch.ALLOWED_ERROR, help="of the models; by default both")
    parser.add_argument("--alone", action="store_true", help="leave the peers out; results are still checked")
    parser.add_argument("--profile", action="store_true", help="print our slowest kernels in each case")
    parser.add_argument("--export-only", action="store_true", help="export the models for a later run")
    parser.add_argument("--folder", type=Path, default=networks.default_folder(), help="keeps the exported models")
    parser.add_argument("--seconds", type=float, default=300, help="a case that builds for longer is given up")
    options = parser.parse_intermixed_args()
    chosen = set()
    for word in options.cases or GROUPS:
        named = (GROUPS | ON_REQUEST).get(word) or [name for name in known if name.startswith(word)]
        chosen.update(named or parser.error(f"no case {word!r}"))
    return [name for name in known if name in chosen], options


def main() -> None:
    chosen, options = parse()
    models, programs = ([name for name in chosen if name in GROUPS[group]] for group in ("models", "programs"))
    idioms = [name for name in chosen if name in IDIOMS]
    precisions = [options.precision] if options.precision else list(against_torch.ALLOWED_ERROR)
    manner = options.alone, options.profile

    jobs: dict[str, workers.Job] = {
        f"export of {model}": partial(networks.export_job, model, options.folder)
        for model in (networks.CASES[name].model for name in models)
    }
    if not options.export_only:
        for precision in precisions:
            for name in models:
                jobs[f"{name} {precision}"] = partial(against_torch.prepare, name, precision, options.folder, *manner)
        jobs |= {name: partial(against_arrays.prepare, name, *manner) for name in programs}
        jobs |= {name: partial(against_arrays.prepare_idiom, name, *manner) for name in idioms}
        jobs |= {"ceilings": ceilings.prepare} if "ceilings" in chosen else {}

    # The workers share the cores and the device's memory.
    os.environ.update(OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="2", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    failures: list[str] = []
    results = workers.run(jobs, options.seconds, failures)

    if not options.export_only:
        for precision in precisions if models else []:
            rows = {name: results.get(f"{name} {precision}", Row()) for name in models}
            print(f"\n{table(f'At {precision} accuracy', rows, [against_torch.PEER])}")
        for title, names in {"Program": programs, "Idiom": idioms}.items():
            if rows := {name: results.get(name, Row()) for name in names}:
                print(f"\n{table(title, rows, against_arrays.PEERS)}")
        print(f"\n{results.get('ceilings', '')}", flush=True)
    failures += [failure for row in results.values() if isinstance(row, Row) for failure in row.failures]
    if failures:
        raise SystemExit("\n".join(f"FAILED {failure}" for failure in failures))


if __name__ == "__main__":
    main()
