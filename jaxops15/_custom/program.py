"""The C++ around a user's source, and the compiler's complaints in the user's terms."""

import dataclasses
import functools
import re
import textwrap

from jaxops15._custom import preamble
from jaxops15._custom.definition import Definition

# These guess from the text how best to run it. They decide speed, and never a value.
_LOOP = re.compile(r"\b(for|while|goto)\b")
_LIBRARY_CALL = re.compile(
    r"\b(exp\w*|log\w*|pow|a?(sin|cos|tan)[h2]?|cbrt|hypot|erfc?|[lt]gamma|fmod|remainder)\s*\("
)
_ANGLE = re.compile(r"\b(sin|cos|tan)\s*\(")
# The functions take no vectors, and lanes part ways for each integer that they convert to.
_NOT_FOR_VECTORS = re.compile(r"\b([lt]gamma|fmod|remainder|u?int(\d+_t)?|long|unsigned)\b")
# Instructions per element. Too many cut the work finer than it needs; too few leave threads idle.
_LOOP_INSTRUCTIONS, _CALL_INSTRUCTIONS = 200, 30

# Code that looks at T's bytes would compile with any T, but means what it should only with a float.
_BYTES = re.compile(
    r"\b(sizeof|\w*mem(cpy|move|cmp)|\w*bit_cast|reinterpret_cast|union|\w*printf|is_same\w*)\b"
    r"|\*\s*\)\s*\(?\s*&"
)
_ARRAY_LENGTH = re.compile(r"sizeof\W+(\w+)\W*/\s*sizeof\W+\1\b")
_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")
_INCLUDE = re.compile(r'(?:#\s*|__has_)include\b[\s(]*(?:"(.+?)")?')

# GCC and Clang write source:3:14. NVRTC writes source(3), or "line 3 of source" in a note.
_PLACE = re.compile(r"(?<![\w/.])(source|preamble)[:(](\d+)|line (\d+) of (source|preamble)\b")
_COMPLAINT = re.compile(r"\berror\b.*?:|undefined (reference|symbol)|Unresolved", re.IGNORECASE)
_WIDEST_LINE = 400

_OPENING = "namespace jaxops15::user {"
_TEMPLATE = """\
#line 1 "jaxops15"
#define JAXOPS_SLOW {slow:d}
#define JAXOPS_FLAT {flat:d}
#include "custom/{platform}.h"
namespace jaxops::custom {{
using UsersT = {number};
}}
{opening}
using T = jaxops::custom::UsersT;
inline constexpr {scalar} epsilon = {epsilon};
#line 1 "preamble"
{preamble}

#line 1 "jaxops15"
JAXOPS_BODY {result} jaxops15_body({parameters}) {{
#line 1 "source"
{source}

}}
#line 2 "jaxops15"
}}
struct Source {{
  using T = jaxops15::user::T;
  static constexpr int kOrder = {order}, kArguments = {arguments}, kOutputs = {outputs};
  static constexpr bool kIndexed = {indexed:d};
  template <class... Arguments>
  static JAXOPS_INLINE auto evaluate(Arguments... arguments) {{
    return jaxops15::user::jaxops15_body(arguments...);
  }}
}};
JAXOPS_EXPORT(jaxops::custom::Functor<Source>, {scalar})
"""

# FlatMap keeps eight elements of each operand in registers.
_MOST_FLAT_OPERANDS = 6


@dataclasses.dataclass(frozen=True)
class Program:
    """One order of derivative of a definition, in one compute type. Order 0 is its value."""

    definition: Definition
    order: int
    float64: bool

    @functools.cached_property
    def instructions(self) -> int:
        """Per element, or 0 if it is likely to keep up with memory."""
        calls = len(_LIBRARY_CALL.findall(self._code))
        return max(self._loops * _LOOP_INSTRUCTIONS, calls * _CALL_INSTRUCTIONS)

    @property
    def flat(self) -> bool:
        """Whether a GPU gets a FlatMap too, which pays only where memory is the limit."""
        d = self.definition
        narrow = self.order + len(d.arguments) <= _MOST_FLAT_OPERANDS and not self.float64
        return narrow and not (self._loops or d.indexed or (d.outputs > 1 and self.order == 0))

    @property
    def includes(self) -> list[str]:
        """For each #include and __has_include, the name that it has in quotes, or else ""."""
        return _INCLUDE.findall(f"{self.definition.preamble}\n{self.definition.source}")

    def texts(self, platform: str) -> list[str]:
        """Translation units for "cpu" or "cuda". The first that compiles is the fastest that can.

        T is a vector, one element, or at last a built-in type, which admits any C++ but has no
        derivatives.
        """
        scalar = "double" if self.float64 else "float"
        reals = [f"Real<{scalar}>"]
        if platform == "cpu" and self._suits_vectors():
            reals.insert(0, f"Real<Vec<{scalar}>>")
        numbers = ["Dual<" * self.order + real + ">" * self.order for real in reals]
        if found := _BYTES.search(_ARRAY_LENGTH.sub("", self._code)):
            if self.order:
                raise ValueError(
                    f"{self.definition.name}: a source with `{found[0]}` has no derivatives, since "
                    "it would see the bytes of dual numbers. For a tolerance, use the constant "
                    "`epsilon`. Otherwise wrap the kernel in jax.custom_jvp."
                )
            numbers = []
        if self.order == 0:
            numbers.append(scalar)
        return [self._text(platform, scalar, number) for number in numbers]

    def explain(self, compiler: str, log: str) -> str:
        """The first complaint in a compiler's log, under the user's line that caused it."""
        lines = log.strip().splitlines() or ["it failed without a message"]
        first = next((line for line in lines if _COMPLAINT.search(line)), lines[0])
        # An error inside a template has the user's line among the notes around it.
        before, _, after = log.partition(first)
        places = _PLACE.findall(first + after) or _PLACE.findall(before)[::-1]
        what = ("its source", "its derivative", "its second derivative")[self.order]
        report = [f"{self.definition.name}: {compiler} cannot compile {what}."]
        if places:
            part, number, noted_number, noted_part = places[0]
            report += self._excerpt(part or noted_part, int(number or noted_number))
        report.append(first)
        if "dynamic initialization" in first:
            report.append(
                "A GPU runs no code while it loads a kernel. Make the functions that this calls "
                "constexpr, or compute the value in the source."
            )
        elif self.order:
            report.append(
                "In a derivative, T is a dual number: keep real values in T rather than float or "
                "double, convert with int(x), and call functions without std::. Or wrap the kernel "
                "in jax.custom_jvp."
            )
        elif "std::" in self._code and "std" in first:
            report.append("Call maths functions without std::, as in exp(x).")
        return "\n".join(line[:_WIDEST_LINE] for line in report)

    def _excerpt(self, part: str, number: int) -> list[str]:
        lines = getattr(self.definition, part).rstrip().split("\n")
        number = min(number, len(lines))  # A missing brace or return shows only after the end.
        start = max(number - 3, 0)
        shown = textwrap.dedent("\n".join(lines[start:number])).split("\n")
        return [
            f"In line {number} of the {part}:",
            *(f"{'>' if i == number else ' '} {i:3} | {s}" for i, s in enumerate(shown, start + 1)),
        ]

    @functools.cached_property
    def _code(self) -> str:
        return _COMMENT.sub(" ", f"{self.definition.preamble}\n{self.definition.source}")

    @property
    def _loops(self) -> bool:
        return bool(_LOOP.search(self._code))

    def _suits_vectors(self) -> bool:
        """The compiler vectorises by itself, and takes both sides of a branch, unless there is a
        loop or a call. A sine has a call, for huge angles."""
        angles = bool(_ANGLE.search(self._code)) and not _NOT_FOR_VECTORS.search(self._code)
        return (self._loops or angles) and not self.definition.indexed

    def _text(self, platform: str, scalar: str, number: str) -> str:
        d = self.definition
        parameters = [*(f"T {a}" for a in d.arguments), "const ::int64_t" + " index" * d.indexed]
        return _TEMPLATE.format(
            slow=self.instructions > 2 * _CALL_INSTRUCTIONS,
            flat=self.flat,
            platform=platform,
            number=number,
            scalar=scalar,
            epsilon="0x1p-52" if self.float64 else "0x1p-23f",
            opening=_OPENING,
            preamble=preamble.enclosed(d.preamble, _OPENING),
            result="T" if d.outputs == 1 else f"jaxops::custom::Outputs<T, {d.outputs}>",
            parameters=", ".join(parameters),
            source=d.source,
            order=self.order,
            arguments=len(d.arguments),
            outputs=d.outputs,
            indexed=d.indexed,
        )
