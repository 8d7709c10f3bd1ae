"""Cases of ONNX Runtime's own operators, and their check against it."""

import numpy as np
import pytest
from support.peers import assert_agrees, codes, normal

DOMAIN = "com.microsoft"


def check(target, op_type, inputs, outputs=1, **attributes):
    assert_agrees(target, "onnxruntime", op_type, inputs, outputs, domain=DOMAIN, **attributes)


def case(op_type, *inputs, outputs=1, **attributes):
    return pytest.param(op_type, list(inputs), outputs, attributes, id=op_type)


def i32(values):
    return np.array(values, np.int32)


def scales(*shape):
    return np.asarray(abs(normal(*shape, scale=0.01)) + np.float32(0.01))


def quantized(*shape, dtype=np.uint8, seed=0):
    return codes(*shape, dtype=dtype, seed=seed), scales(), codes(dtype=dtype, low=60, high=120, seed=seed)


def grouped_inputs(tokens, past, lengths, packed=False):
    batch = len(lengths)
    parts = [normal(batch, tokens, 16 * heads, seed=seed) for seed, heads in enumerate([4, 2, 2])]
    if packed:
        parts = [np.concatenate(parts, axis=2), None, None]
    cache = [None, None] if past is None else [normal(batch, 2, past, 16, seed=seed) for seed in range(2)]
    return [*parts, *cache, i32(lengths) - 1, i32(max(lengths))]
