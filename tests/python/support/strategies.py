"""Hypothesis strategies for tensors and sliding windows."""

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from sardonyx.testing._matrix import data
from sardonyx.testing._matrix.dtypes import BFLOAT16, STRING


def seeded(examples):
    """The same examples on every run. The `target` fixture holds no state, so examples may share it."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )


def dtypes(*names):
    return st.sampled_from([np.dtype(name) for name in names])


floats = dtypes("float32", "float32", "float64", "float16", BFLOAT16)
one_of_each_width = dtypes("float32", "int64", "float16", "uint8", "bool", "complex128", STRING)
flags = st.integers(0, 1)
generators = st.integers(0, 2**16).map(np.random.default_rng)
# Usually not empty, or most examples would check a shape and nothing else.
lengths = st.sampled_from([2, 3, 1, 4, 5, 7, 2, 3, 17, 0])
batches = st.sampled_from([1, 2, 1, 3, 1, 2, 0])


def shapes(min_rank=1, max_rank=4):
    return st.lists(lengths, min_size=min_rank, max_size=max_rank).map(tuple)


def tensors(shape, dtype):
    return generators.map(lambda rng: data.spanning(rng, tuple(shape), dtype))


def numbers(shape, dtype, low=-2, high=2):
    return generators.map(lambda rng: data.between(rng, tuple(shape), dtype, low, high))


def axis_of(rank):
    return st.integers(-rank, rank - 1)


def axes_of(rank, min_size=1):
    return st.lists(axis_of(rank), min_size=min_size, max_size=rank, unique_by=lambda axis: axis % rank)


def per_axis(rank, low, high):
    return st.lists(st.integers(low, high), min_size=rank, max_size=rank)


def fed_or_constant(values, dtype=np.int64):
    """Parameters are planned differently when they are known at load time."""
    return st.sampled_from([list(values), np.array(values, dtype)])


@st.composite
def windows(draw, pooling=False, symmetric=False):
    """Spatial sizes and attributes under which the window fits, and in pooling always meets the input."""
    rank = draw(st.sampled_from([2, 1, 2, 3]))
    kernel = draw(per_axis(rank, 1, 5 if rank < 3 else 3) | st.just([3] * rank))
    strides, dilations = (draw(st.just([1] * rank) | per_axis(rank, 1, 3)) for _ in range(2))
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    sizes = [span + draw(st.integers(0, (40, 12, 3)[rank - 1])) for span in spans]
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    automatic = (
        None if symmetric else draw(st.sampled_from([None] * 4 + ["SAME_UPPER", "SAME_LOWER", "VALID"]))
    )
    if automatic:
        return sizes, attributes | {"auto_pad": automatic}
    most = [k // 2 if symmetric else k - 1 if pooling else k + 1 for k in kernel]
    before, after = ([draw(st.integers(0, each)) for each in most] for _ in range(2))
    attributes["pads"] = before + (before if symmetric else after)
    if pooling:
        attributes["ceil_mode"] = draw(flags)
    elif not symmetric:  # the padding may be what makes the window fit
        sizes = [max(1, size - a - b) for size, a, b in zip(sizes, before, after, strict=True)]
    return sizes, attributes


@st.composite
def channels(draw):
    """Groups, and input and output channels in each: dense, grouped and depthwise, around vector widths."""
    some = st.sampled_from([1, 2, 3, 8, 17])
    return draw(
        st.tuples(st.just(1), some, some)
        | st.tuples(st.integers(2, 3), st.integers(1, 4), st.integers(1, 4))
        | st.tuples(some, st.just(1), st.integers(1, 2))
    )
