"""Few rows by packed codes, where a thread reads several panels at once."""

import numpy as np
import onnx
import pytest
from support.one_node import one_node
from support.peers import normal

import sardonyx as sx

DEPTH = 1024
FORMS = pytest.mark.parametrize(
    ("bits", "block", "level"), [(4, 32, 4), (4, 16, 4), (4, 128, 4), (4, 32, 0), (8, 32, 0)]
)


def random_factor(columns, bits, block):
    rng = np.random.default_rng(columns)
    codes = rng.integers(0, 256, (columns, DEPTH // block, block * bits // 8), np.uint8)
    return codes, rng.random((columns, DEPTH // block), np.float32)


def product(codes, scales, bits, level):
    """A function of the threads and the rows, and the weights in float64."""
    columns, block = len(codes), DEPTH // codes.shape[1]
    model, feeds = one_node(
        "MatMulNBits", [normal(1, DEPTH), codes, scales], domain="com.microsoft",
        K=DEPTH, N=columns, bits=bits, block_size=block, accuracy_level=level,
    )  # fmt: skip
    model.opset_import.add(domain="com.microsoft", version=1)
    rows, *constants = model.graph.input
    model.graph.initializer.extend(onnx.numpy_helper.from_array(feeds[v.name], v.name) for v in constants)
    del model.graph.input[1:]
    rows.type.tensor_type.shape.dim[0].dim_param = "rows"

    unpacked = np.stack([codes & 15, codes >> 4], -1).reshape(columns, -1, block) if bits == 4 else codes
    weights = ((unpacked - 2.0 ** (bits - 1)) * scales[..., None]).reshape(columns, DEPTH)
    return lambda threads, x: sx.load(model, threads=threads)(x), weights


@FORMS
@pytest.mark.parametrize("columns", [40, 112, 300, 1100])
def test_a_row_has_the_same_bits_in_any_company_and_on_any_threads(columns, bits, block, level):
    run, weights = product(*random_factor(columns, bits, block), bits, level)
    x = normal(7, DEPTH)
    together, want = run(1, x), x @ weights.T
    assert np.abs(together - want).max() <= (2e-2 if level else 1e-5) * np.abs(want).max()
    for threads in (1, 2, 3, 7):
        for count in (1, 2, 3):
            assert run(threads, x[:count]).tobytes() == together[:count].tobytes()


@FORMS
@pytest.mark.parametrize("threads", [1, 2])
def test_a_scale_that_is_not_ordinary_reaches_only_its_own_column(threads, bits, block, level):
    codes, scales = random_factor(1100, bits, block)
    x = normal(1, DEPTH)
    plain = product(codes, scales, bits, level)[0](threads, x)[0]
    spoilt, silent, large = odd = [5, 400, 1099]
    scales[spoilt, 1], scales[silent] = np.nan, 0
    scales[large] *= np.float32(2**60)
    got = product(codes, scales, bits, level)[0](threads, x)[0]
    assert np.isnan(got[spoilt])
    assert (got[silent], got[large]) == (0, plain[large] * np.float32(2**60))
    assert np.delete(got, odd).tobytes() == np.delete(plain, odd).tobytes()


@FORMS
@pytest.mark.parametrize("element", [0, 1e20, np.nan])
def test_a_row_of_zeros_with_one_element(element, bits, block, level):
    run, weights = product(*random_factor(1100, bits, block), bits, level)
    x = np.zeros((1, DEPTH), np.float32)
    x[0, 700] = element
    want = x[:, 700:701] * weights[:, 700]
    np.testing.assert_allclose(run(2, x), want, rtol=0, atol=1e-5 * np.nan_to_num(element))
