"""The trial's steps, from the most valuable down."""

import dataclasses
import importlib.metadata
import os
import pathlib
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

ROOT = pathlib.Path(__file__).parents[2]
# What a worker of the tests may take, with its CUDA context.
_WORKER_MEBIBYTES = 3000

_SQUARE = "(2048 x 2048|8192 x 8192)"  # On a CPU, and on a GPU.
HEADLINES = [
    f"cdist {_SQUARE} x 3",
    f"cdist {_SQUARE} x 128",
    f"cdist {_SQUARE} x 128, p = 1",
    rf"cdist \+ gradients {_SQUARE} x 128",
    f"cdist {_SQUARE} x 128, photo patches",
    r"pdist \d+ x 128",
    "knn 4096 x 65536 x 128, k = 16",
    "kernel_logsumexp (8192 x 8192|32768 x 32768) x 3",
    r"atanh 2\^2[46]",
    r"mean BCE \+ gradient 2\^2[46]",
]


@dataclasses.dataclass(frozen=True)
class Step:
    """Commands that run at once.

    Attributes:
        share: Of the time, in proportion to the other steps'. None marks a step that all others
            need: it may take half of the time that is left, and its failure ends the trial.
        commands: With none, the step is skipped.
        refusal: In its output, this means that the step cannot work on this machine.
    """

    name: str
    share: float | None
    commands: Sequence[Sequence[object]]
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    refusal: str | None = None


def all_steps(site: pathlib.Path, output: pathlib.Path, rehearsal: bool) -> list[Step]:
    """The packages go into `site`."""
    custom = [*sorted(ROOT.glob("tests/test_custom*.py")), ROOT / "tests/test_pair_reduce.py"]
    paths = sorted(ROOT.glob("tests/test_cuda_*.py"))
    others = sorted({*ROOT.glob("tests/test_*.py")} - {*custom, *paths})
    tests = _pytest(rehearsal)
    # Other plugins of this machine's may refuse to run in parallel.
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    captured = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_graph_min_graph_size=1".strip()
    benchmark = [
        *(sys.executable, "-m", "benchmarks", "--only", f"^({'|'.join(HEADLINES)})$"),
        *("--rounds", 5, "--patience", 15),
        *("--json", output / "benchmark.json", "--picture", output / "benchmark.png"),
    ]
    return [
        Step("install", None, [_install(site)]),
        Step("machine", None, [_program("machine")]),
        Step("readme", 50, [_program("readme")]),
        Step("float64", 45, [_program("float64")]),
        Step("nvrtc", 50, [[*tests, *custom]], alone),
        Step("graphs", 30, [_program("graphs")], {"XLA_FLAGS": captured}),
        Step("suite", 185, [[*tests, *paths, *others]], alone),
        Step(
            "sanitizer",
            55,
            [] if rehearsal else _sanitizers(),
            # With an allocation for each buffer, an overrun cannot hide in XLA's pool.
            {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"},
            refusal="Device not supported",
        ),
        Step("benchmark", 95, [benchmark]),
    ]


def _program(name: str) -> list[object]:
    return [sys.executable, "-m", "tools.trial.programs", name]


def _install(site: pathlib.Path) -> list[object]:
    """Our wheel, and those of the others that this machine lacks."""

    def is_wanted(name: str) -> bool:
        return name == "jaxops15" or not any(importlib.metadata.distributions(name=name))

    wheels = [w for w in ROOT.glob("wheels/*.whl") if is_wanted(w.name.partition("-")[0])]
    options = "--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check"
    return [sys.executable, "-m", "pip", "install", *options, "--target", site, *wheels]


def _pytest(rehearsal: bool) -> list[object]:
    workers = len(os.sched_getaffinity(0))
    if not rehearsal:
        workers = max(min(workers, _free_mebibytes() // _WORKER_MEBIBYTES), 1)
    return [
        *(sys.executable, "-m", "pytest", "-p", "xdist.plugin", "-p", "tools.trial.plugin"),
        *("-m", "emulated and not reversed" if rehearsal else "gpu"),
        # Small chunks keep the order of the files, and a hung worker holds few tests back.
        *("-n", workers, "--dist", "load", "--maxschedchunk", 8, "--max-worker-restart", 99),
        *("-q", "--tb=short", "--no-summary", "--continue-on-collection-errors"),
        # Another version of some library must not fail every test with a warning.
        *("-W", "default"),
    ]


def _free_mebibytes() -> int:
    """Of the fullest GPU. If nvidia-smi cannot tell, enough for four workers is assumed."""
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    try:
        return min(map(int, subprocess.check_output(query, timeout=10).split()))
    except (OSError, ValueError, subprocess.SubprocessError):
        return 4 * _WORKER_MEBIBYTES


def _sanitizers() -> list[list[object]]:
    if not shutil.which("compute-sanitizer"):
        return []
    options = "--error-exitcode", 1, "--report-api-errors", "no", "--print-limit", 20
    return [
        ["compute-sanitizer", "--tool", tool, "--prefix", f"{tool}:", *options, *_program("small")]
        for tool in ("memcheck", "racecheck", "initcheck")
    ]
