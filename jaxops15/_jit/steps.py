"""A formula as a list of scalar steps. Exported programs store this form, so it is fixed.

It is data, and never source text: a step is the name of an operation in OPERATIONS and some
integers. `parse` checks all of it, so a saved program can make no code but such steps.
"""

import dataclasses
import functools
import hashlib
import json
from typing import Any, NamedTuple

# Format 1 is the same without tables, and with values only for the own rows.
FORMAT = 2
# In the order of FormulaReducer in src/problems/formulas.h.
REDUCERS = "sum", "store", "logsumexp", "smallest"
# Where words come from: the kept row, the other row, what all pairs share, the pair itself, and
# within a radius the shift of the other row's image.
INPUTS = "own", "other", "parameter", "pair", "shift"
MOST_AXES = 8

# Beyond these, translating takes seconds, and a thread's values no longer fit on its stack.
MOST_STEPS, MOST_VALUES = 1 << 17, 1 << 12
MOST_TABLE = 1 << 30


class Operation(NamedTuple):
    """Types are letters: r for reals, i for integers, t for truths, and # for a number itself."""

    operands: str
    result: str
    text: str
    cost: int = 1  # In instructions, roughly.


def _functions(arity: int, **costs: int) -> dict[str, Operation]:
    slots = ", ".join(["{}"] * arity)
    return {k: Operation("r" * arity, "r", f"math::{k}({slots})", c) for k, c in costs.items()}


_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}

OPERATIONS = {
    **{k: Operation("#", "r", f"{k}({{}})") for k in INPUTS},
    **{k: Operation("#", k[0], f"{k}({{}})", 0) for k in ("real", "integer", "truth")},
    **{
        k: Operation("rr", "r", f"{{}} {sign} {{}}", 4 if k == "div" else 1)
        for k, sign in {"add": "+", "sub": "-", "mul": "*", "div": "/"}.items()
    },
    "fma": Operation("rrr", "r", "fma({}, {}, {})"),
    "neg": Operation("r", "r", "-{}"),
    "abs": Operation("r", "r", "abs({})"),
    "sqrt": Operation("r", "r", "sqrt({})", 5),
    "sign": Operation("r", "r", "sign_of({})", 4),
    "max": Operation("rr", "r", "greater({}, {})", 3),
    "min": Operation("rr", "r", "lesser({}, {})", 3),
    **_functions(1, floor=1, ceil=1, round_away=5, round_even=1, rsqrt=8, exp=16, exp2=14),
    **_functions(1, expm1=25, logistic=25, log=25, log1p=30, sin=30, cos=30, tanh=30, tan=40),
    **_functions(1, asin=35, acos=35, atan=35, sinh=35, cosh=30, asinh=50, acosh=50, atanh=40),
    **_functions(1, cbrt=40, erf=50, erfc=60),
    **_functions(2, pow=90, atan2=45, fmod=20),
    **{k: Operation("rr", "t", f"{{}} {sign} {{}}") for k, sign in _COMPARISONS.items()},
    **{f"i{k}": Operation("ii", "t", f"{{}} {sign} {{}}") for k, sign in _COMPARISONS.items()},
    **{k: Operation("tt", "t", f"Truth({{}} {sign} {{}})") for k, sign in _BITWISE.items()},
    **{f"i{k}": Operation("ii", "i", f"{{}} {sign} {{}}") for k, sign in _BITWISE.items()},
    "not": Operation("t", "t", "!{}"),
    **{f"select_{k}": Operation(f"t{k}{k}", k, "{} ? {} : {}") for k in "rit"},
    **{
        k: Operation("ii", "i", f"{k}({{}}, {{}})", 30 if k == "quotient" else 1)
        for k in ("plus", "minus", "times", "quotient", "shift_left", "shift_right", "shift_sign")
    },
    "to_real": Operation("i", "r", "convert<Real>({})"),
    "to_integer": Operation("r", "i", "to_integer({})", 6),
    "bits": Operation("r", "i", "bit_cast<Integer>({})", 0),
    "from_bits": Operation("i", "r", "bit_cast<Real>({})", 0),
    "muted": Operation("tr", "r", "muted({}, {})"),
    "lookup": Operation("i", "r", "lanes.lookup({})", 40),
}

Step = tuple[Any, ...]  # An operation's name, and then earlier steps' numbers or a number itself.


@dataclasses.dataclass(frozen=True)
class Program:
    """A formula and its reducer.

    Attributes:
        float64: Whether reals and integers have 64 bits, and not 32.
        columns: How many each of the INPUTS has. With a shift, it is for the pairs within a radius.
        keep: The step that says whether a pair counts.
        silent: The step that says whether its values count only where they are finite.
        reals: The steps that are its values; `integers` likewise, for a sum only.
        table: How many words follow the parameters, among which "lookup" finds one by its place.
        deposits: How many of the last reals are not summed for each row. Each is added to a place
            in one array of `deposited` sums, which the last integers give in the same order.
        totals: How many reals ahead of those are summed over all pairs, within a radius.
        for_other: How many reals ahead of those, and how many integers, go to the other row.
        mutual: Whether both sides are the same rows, and each unordered pair is met once.
    """

    reducer: str
    float64: bool
    columns: tuple[int, ...]
    steps: tuple[Step, ...]
    keep: int
    silent: int
    reals: tuple[int, ...]
    integers: tuple[int, ...]
    table: int = 0
    deposits: int = 0
    deposited: int = 0
    totals: int = 0
    for_other: tuple[int, ...] = (0, 0)
    mutual: bool = False

    @property
    def for_own(self) -> tuple[int, int]:
        """How many reals and integers go to the own row."""
        reals, integers = self.for_other
        return (
            len(self.reals) - reals - self.totals - self.deposits,
            len(self.integers) - integers - self.deposits,
        )

    @property
    def has_other_results(self) -> bool:
        return any(self.for_other) and not self.mutual

    @property
    def is_for_cpu(self) -> bool:
        """Whether it adds to sums that other threads add to."""
        return bool(self.deposits or self.totals or any(self.for_other) or self.mutual)

    @property
    def within(self) -> bool:
        return self.columns[-1] > 0

    @functools.cached_property
    def text(self) -> str:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return json.dumps({"format": FORMAT, **fields}, separators=(",", ":"))

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    @functools.cached_property
    def cost(self) -> int:
        return sum(OPERATIONS[step[0]].cost for step in self.steps)


def operands_of(step: Step) -> Step:
    """The numbers of the steps that it reads."""
    return () if OPERATIONS[step[0]].operands == "#" else step[1:]


def parse(text: bytes) -> Program:
    """Raises ValueError for anything but a well-formed program."""
    try:
        fields = json.loads(text)
        version = fields.pop("format")
        _require(version in (1, FORMAT), f"they have format {version!r}; upgrade jaxops15")
        steps = tuple(map(tuple, fields.pop("steps")))
        fields = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        program = Program(steps=steps, **fields)
        _check(program)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ValueError(f"the steps of a saved formula are not valid: {error}") from None
    return program


def _check(program: Program) -> None:
    _require(
        program.reducer in REDUCERS and type(program.float64) is bool, "unknown reducer or type"
    )
    _require(len(program.steps) <= MOST_STEPS, "there are too many")
    _require(len(program.columns) == len(INPUTS), "an input is missing")
    for count in program.columns:
        _require_below(count, 1 << 24)
    _require_below(program.columns[-1], MOST_AXES + 1)
    for size in (program.table, program.deposited):
        _require_below(size, MOST_TABLE)
    of_all_pairs = program.reducer == "store" or program.columns[3] > 0
    _require(not (program.within and of_all_pairs), "a radius leaves no array of all pairs")
    limits = dict(zip(INPUTS, program.columns, strict=True))
    limits |= dict.fromkeys(("real", "integer"), 1 << (64 if program.float64 else 32)) | {
        "truth": 2
    }

    types: list[str] = []
    for name, *operands in program.steps:
        operation = OPERATIONS[name]
        for wanted, operand in zip(operation.operands, operands, strict=True):
            _require_below(operand, limits[name] if wanted == "#" else len(types))
            _require(
                wanted == "#" or types[operand] == wanted, f"{name} has an operand of another type"
            )
        _require(name != "lookup" or program.table > 0, "there is no table to look up")
        types.append(operation.result)

    results = {"t": (program.keep, program.silent), "r": program.reals, "i": program.integers}
    for wanted, numbers in results.items():
        for number in numbers:
            _require_below(number, len(types))
            _require(types[number] == wanted, "a value has another type")
    reals, integers = len(program.reals), len(program.integers)
    _require(0 < reals + integers <= MOST_VALUES, "there are no values, or too many")
    _require(program.reducer == "sum" or not integers, "only a sum takes integers")
    _require_below(program.deposits, min(reals, integers) + 1)
    _require(bool(program.deposits) == bool(program.deposited), "deposits need an array")
    _require(program.reducer != "store" or reals == 1, "only one value can be stored")

    for count in (program.totals, *program.for_other, *program.for_own):
        _require_below(count, MOST_VALUES + 1)
    _require(program.within or not program.totals, "only a radius has totals")
    is_sum = program.reducer == "sum"
    _require(is_sum or not (program.totals or program.has_other_results), "those must be sums")
    if program.mutual is not False:
        own, other, *_ = program.columns
        is_alike = own == other and program.for_own == program.for_other
        _require(program.mutual is True and is_alike, "mutual sides must be alike")
        _require(is_sum or program.within, "only a sum of all pairs can be mutual")


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _require_below(number: Any, limit: int) -> None:
    _require(type(number) is int and 0 <= number < limit, f"{number!r} is no integer below {limit}")
