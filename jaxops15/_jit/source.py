"""Steps as C++, for src/custom/formula_cpu.h and formula_cuda.h."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from jaxops15._jit import steps
from jaxops15._jit.steps import OPERATIONS, Program, operands_of

# A statement per step is the fastest code, but compiling takes about a second per thousand
# instructions. Beyond the first number, the CPU takes like steps in loops if that is shorter.
_MOST_UNROLLED, _MOST_CODE = 1500, 8000
# The driver reserves a thread's frame for all the threads that a GPU can hold, outside XLA's pool.
MOST_FRAME_BYTES = 2048

_TYPES = {"r": "Real", "i": "Integer", "t": "Truth"}

_FORMULA = """\
#define JAXOPS_SCALAR {scalar}
#include "custom/formula_{platform}.h"

namespace jaxops::formula {{
{tables}
struct Formula {{
  static constexpr int kOwn = {own}, kOther = {other}, kReals = {reals}, kIntegers = {integers};
  static constexpr int kOtherReals = {other_reals}, kOtherIntegers = {other_integers};
  static constexpr int kParameters = {parameters}, kTable = {table}, kTotals = {totals};
  static constexpr int kDeposits = {deposits}, kDeposited = {deposited}, kCost = {cost};
  static constexpr bool kMasks = {masks}, kWithin = {within};

  template <class Lanes>
  static JAXOPS_STEP void run(const Lanes lanes) {{
{before}
    lanes.each(absent_for_{reducer}(), [&](const auto row) JAXOPS_LAMBDA {{
      Values<kReals, kIntegers> values{{}};
{body}
      return values;
    }});
  }}
}};
}}  // namespace jaxops::formula

JAXOPS_EXPORT_{reducer}(jaxops::formula::Formula)
"""


def instructions(program: Program, platform: str) -> float:
    """For a vector of pairs, roughly. Infinite if it should not be compiled."""
    varies = _varies(program, platform)
    writer = _writer(program, varies, platform)
    is_large = platform == "cuda" and _frame_bytes(program, varies) > MOST_FRAME_BYTES
    if writer.size > _MOST_CODE or is_large:
        return math.inf
    values = (
        len(program.reals) + len(program.integers) + OPERATIONS["lookup"].cost * program.deposits
    )
    return writer.slowness * (_cost_per_pair(program, varies) + values)


def least_instructions(products: float) -> float:
    """What `instructions` gives at least on a CPU, for a formula of so many multiply-adds."""
    return products * (_Rolled.slowness if products > _MOST_UNROLLED else 1)


def _varies(program: Program, platform: str) -> list[bool]:
    """For each step, whether it changes from one turn of the loop to the next."""
    is_packed = program.within and platform == "cpu"
    inputs = ("own", "other") if is_packed else ("other", "pair")
    varies: list[bool] = []
    for step in program.steps:
        varies.append(step[0] in inputs or any(varies[i] for i in operands_of(step)))
    return varies


def _cost_per_pair(program: Program, varies: Sequence[bool]) -> int:
    return sum(OPERATIONS[s[0]].cost for s, v in zip(program.steps, varies, strict=True) if v)


def _frame_bytes(program: Program, varies: Sequence[bool]) -> int:
    """The most that a thread holds at once, if it keeps nothing in registers."""
    end = len(program.steps)
    last_read = dict.fromkeys((*program.reals, *program.integers), end)
    for i, step in enumerate(program.steps):
        for k in operands_of(step):  # What the loop reads from before it lasts throughout.
            last_read[k] = max(last_read.get(k, 0), end if varies[i] > varies[k] else i)
    changes = [0] * (end + 1)
    for k, last in last_read.items():
        changes[k * (varies[k] or last < end)] += 1
        changes[last] -= 1
    state = 3 * len(program.reals) + len(program.integers)
    return (max(itertools.accumulate(changes)) + state) * (8 if program.float64 else 4)


def _writer(program: Program, varies: Sequence[bool], platform: str) -> "_Unrolled | _Rolled":
    unrolled = _Unrolled(program, varies)
    if platform != "cpu" or unrolled.size <= _MOST_UNROLLED:
        return unrolled
    rolled = _Rolled(program, varies)
    return rolled if rolled.size * rolled.slowness < unrolled.size else unrolled


def write(program: Program, platform: str) -> tuple[str, int]:
    """The source, and the vectors of scratch that it needs."""
    varies = _varies(program, platform)
    if (writer := _writer(program, varies, platform)).size > _MOST_CODE:
        raise ValueError(f"its {len(program.steps)} steps would take too long to compile")
    if program.is_for_cpu and platform != "cpu":
        raise ValueError("only a CPU's steps can add to a table, or to the other rows")

    before, body = "\n".join(writer.statements(False)), "\n".join(writer.statements(True))
    flags = (program.steps[number] for number in (program.keep, program.silent))
    text = _FORMULA.format(
        scalar="double" if program.float64 else "float",
        platform=platform,
        tables=writer.tables(),
        own=max(program.columns[0], 1),
        other=max(program.columns[1], 1),
        reals=len(program.reals),
        integers=len(program.integers),
        other_reals=program.for_other[0],
        other_integers=program.for_other[1],
        parameters=program.columns[2],
        table=program.table,
        totals=program.totals,
        deposits=program.deposits,
        deposited=program.deposited,
        cost=_cost_per_pair(program, varies),
        masks=int(program.within or [*flags] != [("truth", 1), ("truth", 0)]),
        within=int(program.within),
        before=before,
        body=body,
        reducer=program.reducer,
    )
    return text, len(program.steps) * isinstance(writer, _Rolled)


def _expression(name: str, operands: Iterable[str], per_pair: bool) -> str:
    reader = ("row." if per_pair else "lanes.") * (name in steps.INPUTS)
    return reader + OPERATIONS[name].text.format(*operands)


def _literal(step: steps.Step) -> str:
    return f"{step[1]}ull" if step[0] in ("real", "integer") else str(step[1])


class _Unrolled:
    """A variable for each step."""

    slowness = 1

    def __init__(self, program: Program, varies: Sequence[bool]) -> None:
        self._program, self._varies = program, varies
        self.size = program.cost + len(program.reals) + len(program.integers)

    def tables(self) -> str:
        return ""

    def statements(self, per_pair: bool) -> Iterator[str]:
        program = self._program
        for i, step in enumerate(program.steps):
            if self._varies[i] == per_pair:
                operands = [f"t{k}" for k in operands_of(step)] or [_literal(step)]
                kind = _TYPES[OPERATIONS[step[0]].result]
                yield f"const {kind} t{i} = {_expression(step[0], operands, per_pair)};"
        if per_pair:
            yield f"values.keep = t{program.keep}, values.silent = t{program.silent};"
            for kind in ("reals", "integers"):
                yield from (
                    f"values.{kind}[{c}] = t{i};" for c, i in enumerate(getattr(program, kind))
                )


class _Rolled:
    """A loop for each group of like steps at one depth, over tables of their operands' places."""

    # It goes through memory, and so must shorten the code by this much to be worth it.
    slowness = 3

    def __init__(self, program: Program, varies: Sequence[bool]) -> None:
        depths: list[int] = []
        groups = collections.defaultdict(list)
        for i, step in enumerate(program.steps):
            depths.append(1 + max((depths[k] for k in operands_of(step)), default=0))
            groups[varies[i], depths[i], step[0]].append(i)
        self._program, self._groups = program, sorted(groups.items())
        order = itertools.chain.from_iterable(members for _, members in self._groups)
        self._places = {number: place for place, number in enumerate(order)}
        self._table = [0]
        self.size = sum(OPERATIONS[name].cost + 8 for (_, _, name), _ in self._groups)

    def tables(self) -> str:
        wide = max(self._table) >= 1 << 32
        numbers = ",".join(f"{n}ull" if wide else f"{n}u" for n in self._table)
        return f"constexpr uint{64 if wide else 32}_t kPlaces[] = {{{numbers}}};"

    def statements(self, per_pair: bool) -> Iterator[str]:
        program, places = self._program, self._places
        if not per_pair:
            yield "Real* const t = lanes.scratch();"
        for (varies, _, name), members in self._groups:
            if varies != per_pair:
                continue
            kinds = OPERATIONS[name].operands
            rows = [
                [places[k] for k in operands_of(s)] or s[1:]
                for s in map(program.steps.__getitem__, members)
            ]
            columns = map(self._column, zip(*rows, strict=True))
            operands = (
                c if k == "#" else f"bit_cast<{_TYPES[k]}>(t[{c}])"
                for k, c in zip(kinds, columns, strict=True)
            )
            value = f"bit_cast<Real>({_expression(name, operands, per_pair)})"
            yield self._loop(len(members), f"t[{places[members[0]]} + k] = {value};")
        if per_pair:
            for flag in ("keep", "silent"):
                yield f"values.{flag} = bit_cast<Truth>(t[{places[getattr(program, flag)]}]);"
            for kind, name in (("reals", "Real"), ("integers", "Integer")):
                if numbers := [places[i] for i in getattr(program, kind)]:
                    value = f"bit_cast<{name}>(t[{self._column(numbers)}])"
                    yield self._loop(len(numbers), f"values.{kind}[k] = {value};")

    def _column(self, numbers: Sequence[int]) -> str:
        """Its k-th number, as an expression."""
        first, stride = numbers[0], numbers[-1] - numbers[-2] if len(numbers) > 1 else 0
        if max(numbers) < 1 << 24 and all(n == first + stride * k for k, n in enumerate(numbers)):
            return f"{first} + {stride} * k"
        self._table += numbers
        return f"kPlaces[{len(self._table) - len(numbers)} + k]"

    @staticmethod
    def _loop(count: int, statement: str) -> str:
        return f'_Pragma("GCC unroll 1") for (int k = 0; k < {count}; ++k) {statement}'
