"""Models that are chains of links: the nodes that the passes and the targets' rewrites match."""

import re

import numpy as np
from onnx import numpy_helper
from support.text_models import ints, text_model

# Each link reads $x, defines $y with the same shape, and may use the constants below. Every $name is its own.
IMAGE_LINKS = {
    "pointwise": "$y = Conv ($x, $pointwise, $bias)",
    "depthwise": "$y = Conv <group = 16, pads = [1, 1, 1, 1]> ($x, $depthwise, $bias)",
    "square": "$y = Conv <pads = [1, 1, 1, 1]> ($x, $square)",
    "stem": "$few = Slice ($x, first, three, channels) $y = Conv <pads = [1, 1, 1, 1]> ($few, $stem, $bias)",
    "norm": "$m = Mul ($x, $planes) $y = Add ($m, $planes)",
    "relu": "$y = Relu ($x)",
    "silu": "$g = Sigmoid ($x) $y = Mul ($x, $g)",
    "residual": "$y = Add ($x, v0)",
    "pool": "$y = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> ($x)",
    "concat": "$part = Slice ($x, first, three, channels) $c = Concat <axis = 1> ($part, $x, $x, v0) "
    "$y = Conv ($c, $narrowing)",
}
LAYER_LINKS = {
    name: IMAGE_LINKS[name].replace("$y", "$sums") + " $y = Relu ($sums)"
    for name in ("pointwise", "depthwise")
}
TOKEN_LINKS = {
    "linear": "$p = MatMul ($x, $matrix) $y = Add ($p, $bias)",
    "quantized": "$w = DequantizeLinear ($codes, step) $wide = MatMul ($x, $w) $y = MatMul ($wide, $tall)",
    "gated": "$a = MatMul ($x, $matrix) $b = MatMul ($x, $other) $y = Mul ($a, $b)",
    "attention": "$q = MatMul ($x, $matrix) $k = MatMul ($x, $other) $t = Transpose <perm = [0, 2, 1]> ($k) "
    "$s = MatMul ($q, $t) $z = Mul ($s, step) $p = Softmax ($z) $y = MatMul ($p, $x)",
    "layer norm": "$m = ReduceMean ($x, last) $d = Sub ($x, $m) $q = Mul ($d, $d) $v = ReduceMean ($q, last) "
    "$e = Add ($v, half) $r = Sqrt ($e) $y = Div ($d, $r)",
    "gelu": "$a = Div ($x, root) $e = Erf ($a) $g = Add ($e, one) $m = Mul ($x, $g) $y = Mul ($m, half)",
    "softmax": "$m = ReduceMax ($x, last) $d = Sub ($x, $m) $e = Exp ($d) $s = ReduceSum ($e, last) "
    "$y = Div ($e, $s)",
    "rotation": "$a, $b = Split <axis = -1, num_outputs = 2> ($x) $n = Neg ($b) "
    "$y = Concat <axis = -1> ($n, $a)",
    "residual": "$y = Add ($x, v0)",
    "concat": "$c = Concat <axis = -1> ($x, v0) $y = MatMul ($c, $halving)",
}

_WEIGHTS = {"pointwise": (16, 16, 1, 1), "depthwise": (16, 1, 3, 3), "square": (16, 16, 3, 3)}
_WEIGHTS |= {"stem": (16, 3, 3, 3), "narrowing": (16, 51, 1, 1), "bias": (16,), "planes": (16, 1, 1)}
_WEIGHTS |= {
    "matrix": (16, 16),
    "other": (16, 16),
    "halving": (32, 16),
    "tall": (272, 16),
    "codes": (16, 272),
}
_SHARED = ints("first", [0]) + ints("three", [3]) + ints("channels", [1]) + ints("last", [-1])
_SHARED += "".join(
    f"{name} = Constant <value = float {{{value}}}> () "
    for name, value in {"one": 1, "half": 0.5, "root": 2**0.5, "step": 1 / 64}.items()
)


def chain(links, shape):
    """A model from v0 to v{len(links)}, its feeds, and the values between. Each `v` also has a `v_again`."""
    rng, body, weights = np.random.default_rng(0), "", []
    for index, link in enumerate(links):
        body += re.sub(
            r"\$(\w+)", rf"\1_{index}", link.replace("$x", f"v{index}").replace("$y", f"v{index + 1}")
        )
        body += " "
        for name in sorted(_WEIGHTS.keys() & set(re.findall(r"\$(\w+)", link))):
            size = _WEIGHTS[name]
            array = rng.standard_normal(size, np.float32) * (16 / np.prod(size)) ** 0.5
            array = (array * 400).astype(np.int8) if name == "codes" else array.astype(np.float32)
            weights.append(numpy_helper.from_array(array, f"{name}_{index}"))
    feeds = {"v0": rng.standard_normal(shape, np.float32)}
    values = [name for node in text_model(body, feeds, []).graph.node for name in node.output]
    body += "".join(f"{name}_again = Neg ({name}) " for name in values)
    model = text_model(_SHARED + body, feeds, values[-1:])
    model.graph.initializer.extend(weights)
    return model, feeds, values
