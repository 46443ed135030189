"""A case is a test function with a value for each of its parameters, the back end aside."""

# Each back end, with its markers.
MARKERS = {
    "baseline": ["baseline"],
    "avx2": ["avx2"],
    "avx512": ["avx512"],
    "cuda-emulated": ["emulated"],
    "cuda-emulated-reversed": ["emulated", "reversed"],
    "cuda": ["gpu"],
    "cuda-small": ["gpu"],
    "reference": ["reference"],
}


def function_of(item):
    return item.nodeid.partition("[")[0]


def _is_backend(value):
    return isinstance(value, str) and value in MARKERS


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def backend_of(item):
    return next(filter(_is_backend, _parameters(item).values()), None)


def case_of(item):
    """Each parameter's name, with the text of a string or a number, or else with its identity."""
    return frozenset(
        (name, repr(value) if isinstance(value, str | int | float) else id(value))
        for name, value in _parameters(item).items()
        if not _is_backend(value)
    )
