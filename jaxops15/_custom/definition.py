"""What a user wrote, checked."""

import dataclasses
import functools
import hashlib
import json
import operator
import re
from collections.abc import Sequence
from typing import Any

# As in src/common/functor.h, which also leaves room for seeds and an origin.
MOST_ARGUMENTS, MOST_OUTPUTS = 16, 8

_RESERVED = re.compile(
    r"""T | NAN | INFINITY | NULL | M_PI | M_E | JAXOPS_\w* | _[A-Z_]\w*
    | alignas | alignof | and | and_eq | asm | auto | bitand | bitor | bool | break | case | catch
    | char | char(8|16|32)_t | class | compl | concept | const | const(eval|expr|init) | continue
    | (const|dynamic|reinterpret|static)_cast | co_(await|return|yield) | decltype | default
    | delete | do | double | else | enum | explicit | export | extern | false | float | for | friend
    | goto | if | inline | int | long | mutable | namespace | new | noexcept | not | not_eq
    | nullptr | operator | or | or_eq | private | protected | public | register | requires | return
    | short | signed | sizeof | static | static_assert | struct | switch | template | this
    | thread_local | throw | true | try | typedef | typeid | typename | union | unsigned | using
    | virtual | void | volatile | wchar_t | while | xor | xor_eq""",
    re.VERBOSE,
)


@dataclasses.dataclass(frozen=True)
class Definition:
    """The arguments of `elementwise`."""

    arguments: tuple[str, ...]
    source: str
    preamble: str
    outputs: int
    indexed: bool
    name: str

    @functools.cached_property
    def digest(self) -> str:
        """Names all that decides the results. Exported programs store it, so it must not change."""
        fields = [self.arguments, self.source, self.preamble, self.outputs, self.indexed]
        return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


# Those of this process, by digest. A program can run nothing else.
DEFINITIONS: dict[str, Definition] = {}


def define(
    arguments: Any, source: Any, preamble: Any, outputs: Any, indexed: Any, name: Any
) -> Definition:
    for label, text in {"source": source, "preamble": preamble, "name": name}.items():
        if not isinstance(text, str):
            raise TypeError(f"elementwise: {label} must be a string, not {type(text).__name__}.")
    if not (name and name.isprintable()):
        raise ValueError(f"elementwise: name must be one printable line, not {name!r}.")
    if not isinstance(indexed, bool):
        raise TypeError(f"elementwise: indexed must be True or False, not {indexed!r}.")
    names = _checked_names(arguments, indexed)
    definition = Definition(names, source, preamble, _checked_count(outputs), indexed, name)
    DEFINITIONS[definition.digest] = definition
    return definition


def _checked_names(arguments: Any, indexed: bool) -> tuple[str, ...]:
    if isinstance(arguments, str) or not isinstance(arguments, Sequence):
        raise TypeError(
            f'elementwise: arguments must be a list of names such as ["x", "y"], not {arguments!r}.'
        )
    if not 1 <= len(arguments) <= MOST_ARGUMENTS:
        raise ValueError(
            f"elementwise: a kernel takes from 1 to {MOST_ARGUMENTS} arguments, not "
            f"{len(arguments)}. Constants can go in the source or the preamble."
        )
    for i, name in enumerate(arguments):
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise ValueError(
                f"elementwise: the argument name {name!r} is not a C++ identifier. Use ASCII "
                "letters, digits and underscores, and do not start with a digit."
            )
        if _RESERVED.fullmatch(name) or (indexed and name == "index"):
            raise ValueError(
                f"elementwise: the argument name {name!r} already has a meaning in the source. "
                "Choose another."
            )
        if name in arguments[:i]:
            raise ValueError(f"elementwise: two arguments are named {name!r}. Rename one.")
    return tuple(arguments)


def _checked_count(outputs: Any) -> int:
    try:
        count = operator.index(outputs)
    except TypeError:
        raise TypeError(
            f"elementwise: outputs must be the number of results, not {outputs!r}. "
            "The source gives several as in `return {a, b};`."
        ) from None
    if not 1 <= count <= MOST_OUTPUTS:
        raise ValueError(f"elementwise: outputs must be from 1 to {MOST_OUTPUTS}, not {count}.")
    return count
