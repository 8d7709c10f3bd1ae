"""Matrix products and determinants."""

from __future__ import annotations

import math

import numpy as np

from ..builder import Builder
from ..dtypes import Array, convert, is_float, limits, wide
from ..registry import recipe


def _operand(b: Builder, *shape: int, terms: int = 128) -> Array:
    """Integers are as large as a sum of so many products allows."""
    bound = 2 if is_float(b.dtype) else math.isqrt(limits(b.dtype)[1] // terms)
    return b.data(*shape, low=-bound, high=bound)


@recipe("MatMul")
def matmul(b: Builder) -> None:
    for left, right in [((7, 67), (67, 19)), ((2, 1, 3, 5), (3, 5, 4)), ((5,), (2, 5, 3)), ((9, 5), (5,))]:
        x, y = _operand(b, *left), _operand(b, *right)
        b.node([x, y], wide(x) @ wide(y))


@recipe("Gemm")
def gemm(b: Builder) -> None:
    x, y, c = _operand(b, 7, 33), _operand(b, 33, 19), _operand(b, 7, 19)
    product = wide(x) @ wide(y)
    b.node([x, y, c], product + wide(c))
    alpha, beta = (0.5, -1.5) if is_float(b.dtype) else (2, 3)
    attributes = {"transA": 1, "transB": 1, "alpha": alpha, "beta": beta, **b.known(broadcast=1)}
    b.node([x.T, y.T, c[0]], alpha * product + beta * wide(c[0]), **attributes)
    if b.version >= 11:
        b.node([x, y.T], product, transB=1)
    if b.version >= 29:
        batch = _operand(b, 2, 33, 3)
        b.node([batch, y, c[0]], wide(batch).swapaxes(1, 2) @ wide(y) + wide(c[0]), transA=1)
        b.node([x[0], y], product[0])


@recipe("GroupedMatMul")
def grouped_matmul(b: Builder) -> None:
    x, weights, bias = _operand(b, 5, 9), _operand(b, 3, 9, 7), _operand(b, 3, 7)
    groups = b.rng.integers(0, 3, (5, 2))
    want = np.einsum("mk,mskn->msn", wide(x), wide(weights)[groups])
    b.node([x, weights, groups], want)
    b.node([x, weights.swapaxes(1, 2), groups, bias], want + wide(bias)[groups], transB=1)


@recipe("Einsum")
def einsum(b: Builder) -> None:
    variants: list[tuple[str, list[tuple[int, ...]]]] = [
        ("bij, bkj -> bik", [(2, 5, 6), (2, 7, 6)]),
        ("...ii->...i", [(3, 5, 5)]),
        ("kj,ji", [(3, 4), (4, 5)]),
        ("ijk->j", [(2, 4, 3)]),
    ]
    for equation, shapes in variants:
        inputs = [_operand(b, *shape, terms=6) for shape in shapes]
        b.node(inputs, np.einsum(equation, *map(wide, inputs)), equation=equation)


@recipe("Det")
def determinant(b: Builder) -> None:
    # Well conditioned, with the large entries off the diagonal, so that rows must be exchanged.
    x = convert(b.rng.uniform(-1, 1, (5, 4, 4)) + 4 * np.eye(4)[[1, 2, 3, 0]], b.dtype)
    x[0, 0, 0] = 0
    b.node([x], np.linalg.det(wide(x)))
    b.node([x[1, :3, 1:]], np.linalg.det(wide(x[1, :3, 1:])))
