"""Few rows by packed codes, where a thread reads several panels at once."""

import numpy as np
import onnx
import pytest
from support.one_node import one_node
from support.peers import normal

import sardonyx as sx


@pytest.mark.parametrize(
    ("bits", "block", "level"), [(4, 32, 4), (4, 16, 4), (4, 128, 4), (4, 32, 0), (8, 32, 0)]
)
@pytest.mark.parametrize("columns", [40, 112, 300, 1100])
def test_a_row_has_the_same_bits_in_any_company_and_on_any_threads(columns, bits, block, level):
    depth, rng = 1024, np.random.default_rng(columns)
    codes = rng.integers(0, 256, (columns, depth // block, block * bits // 8), np.uint8)
    scales = rng.random((columns, depth // block), np.float32)
    x = normal(7, depth)
    model, feeds = one_node(
        "MatMulNBits", [x, codes, scales], domain="com.microsoft",
        K=depth, N=columns, bits=bits, block_size=block, accuracy_level=level,
    )  # fmt: skip
    model.opset_import.add(domain="com.microsoft", version=1)
    rows, *constants = model.graph.input
    model.graph.initializer.extend(onnx.numpy_helper.from_array(feeds[v.name], v.name) for v in constants)
    del model.graph.input[1:]
    rows.type.tensor_type.shape.dim[0].dim_param = "rows"

    unpacked = np.stack([codes & 15, codes >> 4], -1).reshape(columns, -1, block) if bits == 4 else codes
    weights = ((unpacked - 2.0 ** (bits - 1)) * scales[..., None]).reshape(columns, depth)
    together = sx.load(model, threads=1).run({rows.name: x})["y0"]
    want = x @ weights.T
    assert np.abs(together - want).max() <= (2e-2 if level else 1e-5) * np.abs(want).max()
    for threads in (1, 2, 3, 7):
        loaded = sx.load(model, threads=threads)
        for count in (1, 2, 3):
            assert loaded.run({rows.name: x[:count]})["y0"].tobytes() == together[:count].tobytes()
