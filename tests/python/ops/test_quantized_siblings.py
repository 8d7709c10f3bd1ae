"""Quantized products of one input become one, where they are alike in all but their number of columns."""

import numpy as np
import pytest
from support.cuda_cases import case, powers_of_two, whole

import sardonyx as sx


def two_products(depth=64, block=32, level=0, first_zeros=False, second_zeros=False):
    def product(result, columns, parameters, block, level):
        form = f"K = {depth}, N = {columns}, bits = 4, block_size = {block}, accuracy_level = {level}"
        return f"{result} = com.microsoft.MatMulNBits <{form}> (x, {', '.join(parameters)}) "

    def codes(*shape):
        return whole(*shape, low=0, high=256, dtype=np.uint8)

    blocks = -(-depth // 32), -(-depth // block)
    body = product("p", 32, "abc"[: 2 + first_zeros], 32, 0) + product(
        "q", 16, "def"[: 2 + second_zeros], block, level
    )
    return case(
        "",
        body + "y = Softmax(p) z = Softmax(q)",
        "yz",
        constants="abcdef",
        x=whole(3, depth, low=0, high=2),
        a=codes(32, blocks[0], 16),
        b=powers_of_two(32, blocks[0]),
        c=codes(32, -(-blocks[0] // 2)),
        d=codes(16, blocks[1], block // 2),
        e=powers_of_two(16, blocks[1]),
        f=codes(16, -(-blocks[1] // 2)),
    )


@pytest.mark.targets("cpu", "cuda-sim")
@pytest.mark.parametrize(
    ("options", "products"),
    [
        ({}, 1),
        ({"depth": 72}, 1),
        ({"first_zeros": True, "second_zeros": True}, 1),
        ({"second_zeros": True}, 1),
        ({"block": 16}, 2),
        ({"level": 4}, 2),
    ],
)
def test_siblings_give_what_they_give_apart(target, options, products):
    source, feeds = two_products(**options).build()
    model = sx.load(source, target=target)
    got = model.run(feeds)
    for name, want in sx.load(source, optimize=False).run(feeds).items():
        sx.testing.assert_close(got[name], want, rtol=1e-4, atol=1e-6)
    assert model.explain(feeds).count("QuantizedMatMul") == products
