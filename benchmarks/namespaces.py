"""One run across two network namespaces, launched as on a cluster. It needs Linux, `ip`, `unshare` and `nsenter`.

python -m benchmarks.namespaces

The namespaces are anonymous and joined only to each other, so they, and the link between them, end with the script.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

import workbench as wb
from workbench import distributed

NEAR, FAR = "10.77.0.1", "10.77.0.2"

# Stands in for ssh: skips the options and the host, and runs the rest in the far namespace.
REMOTE_SHELL = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
shift
exec nsenter --target {pid} --net --uts sh -c "$*"
"""


def shell(commands: str, *prefix: str) -> None:
    subprocess.run([*prefix, "sh", "-ec", commands], check=True)


def run_across(remote_shell: Path) -> None:
    ws = wb.example("encoder", machine="avx512-2core")
    feed = ws.example_inputs()
    expected = ws.compile("reference")(feed)["output"]
    ws.optimize("reference")
    ws.apply(distributed.TensorParallel(2))
    ws.apply(distributed.LowerCollective("ring"))

    launcher = [
        "mpiexec",
        "-launcher",
        "ssh",
        "-launcher-exec",
        remote_shell,
        "-localhost",
        NEAR,
        "-hosts",
        f"{NEAR},{FAR}",
    ]
    launcher += ["-genv", "MPIR_CVAR_CH4_NETMOD", "ofi", "-genv", "FI_PROVIDER", "tcp", "-genv", "FI_TCP_IFACE", "wire"]
    with distributed.Ranks(2, launcher) as ranks:
        program = ws.compile("mpi", on=ranks)
        before = psutil.net_io_counters(pernic=True)["wire"]
        np.testing.assert_allclose(program(feed)["output"], expected, atol=1e-4)
        after = psutil.net_io_counters(pernic=True)["wire"]
        crossed = after.bytes_sent + after.bytes_recv - before.bytes_sent - before.bytes_recv
        networks = {os.readlink(f"/proc/{each['pid']}/ns/net") for each in ranks.processes}
        predicted = distributed.predict(ws).traffic.bytes
        print(f"The result is right. {len(networks)} namespaces; {crossed} bytes crossed, for {predicted} of payload.")
        print(ranks.calibrate().between)
    assert len(networks) == 2 and crossed >= predicted


def inside() -> None:
    holder = ["unshare", "--net", "--uts", "sh", "-c", "hostname far; echo; exec cat"]
    with (
        subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as far,
        tempfile.TemporaryDirectory() as folder,
    ):
        far.stdout.readline()
        shell(f"ip link add wire type veth peer name wire netns {far.pid}")
        ends = {NEAR: (), FAR: ("nsenter", "--target", str(far.pid), "--net")}
        for address, prefix in ends.items():
            shell(f"ip link set lo up; ip address add {address}/24 dev wire; ip link set wire up", *prefix)
        # Linux may take a second to mark a link as running. Until then MPI finds no interface, and fails to start.
        for prefix in ends.values():
            shell("until ip link show wire | grep -q 'state UP'; do sleep 0.1; done", "timeout", "30", *prefix)
        (remote_shell := Path(folder, "remote-shell")).write_text(REMOTE_SHELL.format(pid=far.pid))
        remote_shell.chmod(0o700)
        run_across(remote_shell)


if __name__ == "__main__":
    script = "from benchmarks.namespaces import inside; inside()"
    os.execvp("unshare", ["unshare", "--user", "--map-root-user", "--net", sys.executable, "-c", script])
