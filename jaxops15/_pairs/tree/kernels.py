"""The kernels of trees, whose layout is in src/ops/space/tree.h. None has a derivative."""

import jax.numpy as jnp
from jax import Array

from jaxops15._core.kernel import Kernel
from jaxops15._core.signature import Fold, Signature
from jaxops15._pairs import scratch
from jaxops15._pairs.tree import reduction, reference

# The rows, their order, the boxes and the first indices.
NODES = "md,m,lfd,lt"
# The fields of a reference.Space.
SPACE = f"nd,n,gdd,gd,{NODES},n,m,m,lt"


def _node_sizes(sizes: dict) -> dict:
    return {"l": reference.leaves_of(sizes["m"]), "f": 4, "t": 2}


# From the points, which of them there are, and their segments.
tree = Kernel(
    "tree",
    Signature(f"md,m,m->{NODES}", int32=(1, 3), derived=_node_sizes, announces="limits"),
    reference.tree,
    cpu=True,
)


def all_present(points: Array) -> Array:
    return jnp.ones((*(1,) * (points.ndim - 2), points.shape[-2]), bool)


def one_segment(points: Array) -> Array:
    return jnp.zeros((1,) * (points.ndim - 1), jnp.int32)


def leaving_out(rank: int, own: Array | None = None, omitted: Array | None = None) -> list[Array]:
    """The operands that say what each query leaves out, with this many batch dimensions."""
    return [
        jnp.full((1,) * (rank + 1), -1, jnp.int32) if own is None else own,
        jnp.full((*(1,) * (rank + 2), 2), -1, jnp.int32) if omitted is None else omitted,
    ]


# From a lattice. On a CPU, the reference would take as long to compile as the rest of a search.
reduced = Kernel(
    "reduce_basis", Signature("dd->dd,dd,dd", int32=(1, 2)), reduction.reduce, cpu=True
)

# After a space comes what each query leaves out: its own point, and within a radius some more, each
# as an index and the number of an image. With a box, then come both sides' wraps and the lattices'
# vectors in the basis of those, in which shifts are also given and ordered. The results are
# distances, indices, shifts and counts. Without a box, s is 0.
neighbours = Kernel(
    "tree_neighbours_v2",
    Signature(
        f"{SPACE},n,nxt,nd,md,gdd->nk,nk,nks,n",
        "n",
        (1, 3),
        int32=(2,),
        folds=[Fold("n", 0)],
        announces="limits",
    ),
    reference.neighbours,
    scratch.none,
)

# Likewise, with the offset of each query's pairs, and their end, ahead of the wraps.
pairs = Kernel(
    "tree_pairs_v2",
    Signature(f"{SPACE},n,nxt,o,nd,md,gdd->k,k,ks", indices=(0, 1), int32=(2,), announces="limits"),
    reference.pairs,
    scratch.none,
)


# A stretch of at most k of the pairs within the radius, which are numbered query after query. After
# a space with one batch dimension b come the queries' order in each batch, the counts of their
# pairs, and a cursor. The results are each pair's query, among those of all batches; its point; its
# shift; the next cursor; and room for a window of offsets. Beyond the last pair is anything.
Cursor = reference.Cursor
stretch = Kernel(
    "tree_stretch",
    Signature(
        f"{','.join('b' + core for core in SPACE.split(','))},bn,bn,uc->uk,uk,uks,uc,uo",
        int32=(0, 1, 2, 3, 4),
        derived=lambda sizes: {"o": sizes["window"] + 1},
        announces="limits",
    ),
    reference.stretch,
    scratch.none,
)
