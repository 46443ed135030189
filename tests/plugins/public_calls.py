"""With `--call-everything`, a run fails unless its tests call every public function.

The examples in the docs do not count, since those call every function in any case.
"""

import inspect
import sys

import pytest

import jaxops15

CODES = {
    inspect.unwrap(getattr(jaxops15, name)).__code__: name
    for name in jaxops15.__all__
    if name.islower()
}
called = set()


def pytest_addoption(parser):
    parser.addoption(
        "--call-everything",
        action="store_true",
        help="fail if a public function was never called; needs Python 3.12",
    )


def pytest_configure(config):
    if config.getoption("call_everything"):
        monitoring = sys.monitoring
        monitoring.use_tool_id(monitoring.PROFILER_ID, __name__)
        config.add_cleanup(lambda: monitoring.free_tool_id(monitoring.PROFILER_ID))
        for code in CODES:
            monitoring.set_local_events(monitoring.PROFILER_ID, code, monitoring.events.PY_START)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not item.config.getoption("call_everything") or item.get_closest_marker("docs"):
        return (yield)
    event = sys.monitoring.PROFILER_ID, sys.monitoring.events.PY_START
    sys.monitoring.register_callback(*event, lambda code, _: called.add(CODES[code]))
    try:
        return (yield)
    finally:
        sys.monitoring.register_callback(*event, None)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    called.update(getattr(node, "workeroutput", {}).get("called", ()))


def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "workeroutput"):
        config.workeroutput["called"] = sorted(called)
    elif config.getoption("call_everything") and (missed := {*CODES.values()} - called):
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        reporter.write_line(f"\nNo test called {', '.join(sorted(missed))}.", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
