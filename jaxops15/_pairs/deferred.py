"""Plain JAX around other kernels, for which it matters what will run them."""

import functools
from collections.abc import Callable
from typing import Any

from jaxops15._core import compat, lowering
from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Call, Signature
from jaxops15._jit import backends


class Deferred(Kernel):
    """Where there are handlers, its reference gets their platform as one more attribute."""

    def __init__(self, name: str, signature: Signature, reference: Callable[..., Any]) -> None:
        super().__init__(name, signature, reference)
        for platform in "cpu", "cuda":
            compat.set_lowering(self.primitive, functools.partial(self._lower, platform), platform)

    def _lower(self, platform: str, ctx: Any, *operands: Any, call: Call) -> Any:
        if not compat.combiner_of(ctx, self.primitive):
            call = call.with_attributes(platform=backends.kind_of(ctx, platform))
        return lowering.lower_reference(self, ctx, *operands, call=call)
