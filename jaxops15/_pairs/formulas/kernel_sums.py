"""kernel_matmul and kernel_logsumexp, with a user's function for the kernel or for the metric."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops15._pairs import scaling, sum_reference
from jaxops15._pairs.choice import Choice
from jaxops15._pairs.formulas import functions, primitive
from jaxops15._pairs.formulas.metrics import Traced
from jaxops15._pairs.formulas.pairs import Pairs
from jaxops15._pairs.formulas.reduction import Arguments, Reducer, Reduction, State
from jaxops15._pairs.reducers import logsumexp
from jaxops15._pairs.reducers.sums import SUM


class _Row(NamedTuple):
    features: Array
    scalar: Any  # A query's scale, or what the sum takes of a point.
    more: Any = None


@dataclasses.dataclass(frozen=True)
class KernelSum:
    """Of operands as the built-in kernel sums take them.

    Attributes:
        kernel: A name, or the user's function. So is `metric`.
        choice: Its rows are sorted by segment.
        w: The features' weights, or None.
    """

    kernel: str | Traced
    metric: str | Traced
    choice: Choice
    x: Array
    y: Array
    scales: Array
    log_weights: Array
    w: Array | None

    def logsumexp(self) -> Array:
        return logsumexp.log_total(*self._exponentials())[..., None]

    def product(self, v: Array, normalize: bool) -> Array:
        of_x: Array | None
        is_selective = self.choice.exclude is not None or self.choice.point_segments is not None
        if isinstance(self.kernel, Traced) and normalize and is_selective:
            # Each query has other points, and so another heaviest one.
            heaviest = self._reduce(
                logsumexp.LOGSUMEXP, lambda *row: row[-1], None, self._log_weights
            )
            of_x, of_y = jax.lax.stop_gradient(heaviest[0]), self._log_weights
        elif isinstance(self.kernel, Traced):
            of_x, of_y = self._relative_weights(normalize)
        else:  # Less their row's shift, the exponents are in range.
            shift = jax.lax.stop_gradient(self._exponentials()[0]) if normalize else None
            of_x, of_y = shift, self._log_weights

        def term(r: Array, kernel: Any, query: Any, point: Any) -> Array:
            if isinstance(kernel, Traced) and not point.ndim:
                return kernel(r).astype(r.dtype) * jnp.exp(point - query)
            if isinstance(kernel, Traced):
                weight = point[0] if query is None else jnp.where(query, point[1], point[0])
                return kernel(r).astype(r.dtype) * weight
            exponent, height = sum_reference.profile(r, r * r, kernel)
            logit = point - exponent
            return height * jnp.exp(logit if query is None else logit - query)

        def total(columns: Array) -> Array:
            return self._reduce(SUM, term, of_x, of_y, columns)[0]

        if not normalize:
            return total(v)
        # In a call of its own, so that the product stays linear in v as JAX sees it.
        totals = total(jnp.ones((1,) * (v.ndim - 2) + (v.shape[-2], 1), v.dtype))
        return total(v) * jnp.where(totals == 0, 0, 1 / jnp.where(totals == 0, 1, totals))

    @property
    def _log_weights(self) -> Array:
        return _for_each(self.y, self.log_weights)

    def _exponentials(self) -> State:
        def logit(r: Array, kernel: Any, _: Any, log_weight: Array) -> Array:
            return log_weight - sum_reference.profile(r, r * r, kernel)[0]

        return self._reduce(logsumexp.LOGSUMEXP, logit, None, self._log_weights)

    def _relative_weights(self, normalize: bool) -> tuple[Array | None, Array]:
        """Which queries take the second of two columns of weights, if there are two; and those.

        A common factor cancels under `normalize`, so the heaviest point gets a weight of 1, and
        none overflows. The query that leaves that point out needs the next heaviest's factor.
        """
        log_weights = self._log_weights
        if not normalize:
            return None, jnp.exp(log_weights)[..., None]
        peak, first = logsumexp.shifted(log_weights, -1)
        if not self.choice.exclude_self:
            return None, first[..., None]
        at_peak = log_weights == peak
        alone = at_peak & (at_peak.sum(-1, keepdims=True) == 1)
        _, second = logsumexp.shifted(jnp.where(alone, -jnp.inf, log_weights), -1)
        return alone, jnp.stack([first, second], -1)

    def _reduce(
        self,
        reducer: Reducer,
        term: Callable[..., Array],
        of_x: Any,
        of_y: Any,
        columns: Array | None = None,
    ) -> State:
        """Of `term(scaled distance, kernel, of_x's row, of_y's row)`, times any columns."""
        rank, both = self.x.ndim - 2, (self.kernel, self.metric)
        users = [a if isinstance(a, Traced) else None for a in both]

        def value(_: Pairs, given: Arguments) -> list[Array]:
            query, point, ((kernel, metric), w) = given.x, given.y, given.shared
            rows = query.features, point.features
            distance = metric(*rows) if metric else _distance(str(self.metric), *rows, w)
            r = query.scalar * distance.astype(query.scalar.dtype)
            found = term(r, kernel or self.kernel, query.more, point.scalar)
            return [found if point.more is None else found * point.more]

        given = Arguments(
            x=_Row(self.x, _for_each(self.x, self.scales), of_x),
            y=_Row(self.y, of_y, columns),
            shared=(
                functions.unbatched(users, rank),
                None if self.w is None else self.w[..., 0, :],
            ),
        )
        chosen = self.choice.but(where=self._log_weights != -jnp.inf)
        pairs = Pairs.chosen(chosen, self.x.shape[-2], self.y.shape[-2], rank)
        origin = next(a.function.origin for a in users if a)
        return primitive.reduce(*Reduction.trace(pairs, given, value, reducer, origin))[0]


def _for_each(rows: Array, a: Array) -> Array:
    return jnp.broadcast_to(a, (*a.shape[:-1], rows.shape[-2]))


def _distance(metric: str, x: Array, y: Array, w: Array | None) -> Array:
    if metric == "dot":
        return -(x * y).sum()
    delta = x - y
    terms = delta * (jnp.sign(delta) if metric == "cityblock" else delta)
    total = (terms if w is None else w * terms).sum()
    if metric == "euclidean":  # As in cdist, a coincident pair has no slope.
        return scaling.sqrt(total)
    return jnp.minimum(total / 2, 2) if metric == "cosine" else total
