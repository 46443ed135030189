"""Runs Python in a new process, for what happens once per process."""

import os
import pathlib
import socket
import subprocess
import sys
import textwrap

ROOT = pathlib.Path(__file__).parent.parent
DEFAULTS = {
    "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}",
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "",
}


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **DEFAULTS, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """Its standard output, once it has succeeded."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{errors}"
    return output


def run(*arguments, **environment):
    return finish(start(*arguments, **environment))


def run_together(count, script, **environment):
    """The outputs of the processes of a cluster on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        cluster = "--coordinator", f"127.0.0.1:{unused.getsockname()[1]}", "--processes", count
    workers = [start(script, *cluster, "--index", i, **environment) for i in range(count)]
    try:
        return [*map(finish, workers)]
    finally:
        for worker in workers:
            worker.kill()


def run_code(source, *arguments, **environment):
    return run("-c", textwrap.dedent(source), *arguments, **environment)
