"""Conditions that stay conditions under vmap."""

from typing import Any

import jax
from jax import Array


@jax.custom_batching.custom_vmap
def in_any_batch(flags: Array) -> Array:
    """Over vmap's batches too. With a flag for each, `cond` would always take both branches."""
    return flags.any()


@in_any_batch.def_vmap
def _(size: int, batched: Any, flags: Array) -> tuple[Array, bool]:
    return in_any_batch(flags), False
