"""Rewrites against each other: every short chain, with its inner values also read twice or made outputs."""

import itertools

import numpy as np
import pytest
from support.chains import IMAGE_LINKS, LAYER_LINKS, TOKEN_LINKS, chain

import sardonyx as sx

IMAGE, TOKENS = (1, 16, 11, 11), (2, 12, 16)


def check(links, names, shape, inside_links=True):
    model, feeds, (*inner, result) = chain([links[name] for name in names], shape)
    inner = [name for name in inner if inside_links or "_" not in name]
    extras = [*inner, *(f"{name}_again" for name in inner)]
    want = sx.load(model, optimize=False).run(feeds, [result, *extras])
    optimized = sx.load(model)
    for extra in [[], *([name] for name in extras)]:
        for name, got in optimized.run(feeds, [result, *extra]).items():
            error = np.abs(got - want[name]).max() / np.abs(want[name]).max(initial=0.1)
            assert error < 2e-5, f"{name} of {names}, with the outputs {extra}"


@pytest.mark.parametrize("length", range(2, 7))
def test_pointwise_and_depthwise_layers_in_any_order(length):
    for names in itertools.product(LAYER_LINKS, repeat=length):
        check(LAYER_LINKS, names, IMAGE, inside_links=length < 5)


@pytest.mark.parametrize(
    ("links", "first", "shape"),
    [pytest.param(IMAGE_LINKS, name, IMAGE, id=f"image-{name}") for name in IMAGE_LINKS]
    + [pytest.param(TOKEN_LINKS, name, TOKENS, id=f"tokens-{name}") for name in TOKEN_LINKS],
)
@pytest.mark.parametrize("length", [2, 3, pytest.param(4, marks=[pytest.mark.heavy, pytest.mark.large])])
def test_every_chain(links, first, shape, length):
    for rest in itertools.product(links, repeat=length - 1):
        check(links, (first, *rest), shape, inside_links=length == 2)


@pytest.mark.parametrize(
    ("links", "names", "shape", "kernels"),
    [
        (LAYER_LINKS, ["pointwise", "depthwise"] * 2, IMAGE, ["SeparableConv"] * 2),
        (IMAGE_LINKS, ["stem", "depthwise", "pointwise"], IMAGE, ["SeparableConv"]),
        (IMAGE_LINKS, ["square", "norm", "silu"], IMAGE, ["Conv"]),
        (TOKEN_LINKS, ["layer norm", "attention"], TOKENS, ["Normalize", "MatMul", "Attention"]),
        (TOKEN_LINKS, ["quantized", "gelu", "softmax"], TOKENS, ["QuantizedMatMul", "MatMul", "Softmax"]),
        (TOKEN_LINKS, ["rotation", "residual"], TOKENS, ["Map"]),
    ],
)
def test_the_links_are_what_the_rewrites_match(links, names, shape, kernels):
    model, feeds, _ = chain([links[name] for name in names], shape)
    ran = [row.kernel.split()[0] for row in sx.load(model).profile(feeds).rows]
    assert ran in (kernels, [*kernels, "Copy"])  # which makes the output row-major


@pytest.mark.parametrize(
    "name", ["simplify", "patterns", "widening", "fold", "scales", "fuse", "siblings", "target"]
)
def test_a_pass_that_fails_its_check_is_left_out_with_a_warning(name, monkeypatch):
    model, feeds, _ = chain([IMAGE_LINKS[link] for link in ("square", "pool", "square")], IMAGE)
    want = sx.load(model, optimize=False)(**feeds)
    monkeypatch.setenv("SARDONYX_FAIL_PASSES", name)
    loaded = sx.load(model)
    with pytest.warns(RuntimeWarning, match=rf"pass '{name}' failed.*node 'v2_node' \(MaxPool") as caught:
        sx.testing.assert_close(loaded(**feeds), want)
        sx.testing.assert_close(loaded(**feeds), want)
    assert len(caught) == 1
    with pytest.raises(RuntimeWarning):  # as in all of these tests
        sx.load(model).run(feeds)
