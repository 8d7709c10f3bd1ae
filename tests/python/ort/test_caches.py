"""Key/value caches over many steps: bound to one buffer, or as a sliding window."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from support.microsoft import DOMAIN, grouped_inputs, i32
from support.one_node import one_node
from support.peers import normal

import sardonyx.ort

TABLES = [np.cos(normal(80, 8)), np.sin(normal(80, 8))]
GQA = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
WINDOW = {"local_window_size": 4, "sliding_window_cache": 1}
INT8 = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}


def session_of(module, op_type, inputs, providers=None, **attributes):
    model, _ = one_node(op_type, inputs, 3, domain=DOMAIN, **attributes)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return module.InferenceSession(model.SerializeToString(), providers=providers)


def step(session, inputs, caches, is_shared):
    """The output, and the caches for the next step."""
    binding = session.io_binding()
    for index, array in enumerate(inputs):
        if array is not None:
            binding.bind_cpu_input(f"x{index}", array)
    binding.bind_output("y0")
    for index, cache in enumerate(caches):
        binding.bind_ortvalue_input(f"x{3 + index}", cache)
        binding.bind_ortvalue_output(f"y{1 + index}", cache) if is_shared else binding.bind_output(
            f"y{1 + index}"
        )
    session.run_with_iobinding(binding)
    y, *presents = binding.get_outputs()
    return y.numpy().copy(), caches if is_shared else presents


def inputs_for(counts, lengths, slots, attributes, is_padded, has_bias):
    inputs = grouped_inputs(max(counts), slots, lengths)
    inputs[:3] = [np.roll(x, sum(lengths)) for x in inputs[:3]]
    scale = np.float32([0.03]) if "k_quant_type" in attributes else None
    if scale is not None:
        inputs[3:5] = [cache.astype(np.int8) for cache in inputs[3:5]]
    bias = normal(len(counts), 1, max(counts), max(lengths)) if has_bias else None
    return [*inputs, *TABLES, None, bias, None, scale, scale, None, None, i32(counts) if is_padded else None]


def resident(length, slots, attributes):
    if "sliding_window_cache" not in attributes or length <= slots:
        return length
    slack = slots - attributes["local_window_size"] + 1
    return length + slack * ((slots - length) // slack)


def decode(module, steps, slots, attributes, is_shared, is_padded=False, has_bias=False, device="cpu"):
    """Each step has a count of new tokens for each row. Gives what is specified of its results."""
    lengths, seen, session = np.zeros(len(steps[0]), int), [], None
    for counts in steps:
        lengths += counts
        inputs = inputs_for(counts, lengths, slots, attributes, is_padded, has_bias)
        if session is None:
            providers = None if device == "cpu" else ["CUDAExecutionProvider"]
            session = session_of(module, "GroupQueryAttention", inputs, providers, **GQA, **attributes)
            caches = [module.OrtValue.ortvalue_from_numpy(cache, device) for cache in inputs[3:5]]
        y, caches = step(session, inputs, caches, is_shared)
        for row, length in enumerate(lengths):
            seen += [y[row, : counts[row]].copy()]
            seen += [cache.numpy()[row, :, : resident(length, slots, attributes)].copy() for cache in caches]
    return seen


ONE_ROW = [[3], *[[1]] * 7, [2], [9], [1]]
RAGGED = [[7, 2], *[[1, 1]] * 6]
CHUNKS = [[3, 1], [3, 3], [0, 2], [1, 3], [3, 0], [1, 1]]
SCRIPTS = {
    "roomy": (ONE_ROW, 24, {}, {}),
    "local": (ONE_ROW, 24, {"local_window_size": 4}, {"has_bias": True}),
    "int8": (ONE_ROW, 24, INT8, {}),
    "ragged": (RAGGED, 16, {}, {}),
    "chunks": (CHUNKS, 16, {}, {"is_padded": True}),
    "tight window": (ONE_ROW, 4, WINDOW, {}),
    "window": (ONE_ROW, 6, WINDOW, {"has_bias": True}),
    "int8 window": (ONE_ROW, 6, WINDOW | INT8, {}),
    "two rows in a window": ([[3, 3], *[[1, 1]] * 5], 5, WINDOW, {}),
    "chunks in a window": (CHUNKS, 5, WINDOW, {"is_padded": True, "has_bias": True}),
}


def assert_same_steps(script, is_shared, device="cpu"):
    *arguments, options = SCRIPTS[script]
    got = decode(sardonyx.ort, *arguments, is_shared, device=device, **options)
    for ours, theirs in zip(got, decode(onnxruntime, *arguments, is_shared, **options), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("script", SCRIPTS)
def test_steps(script, is_shared):
    assert_same_steps(script, is_shared)


@pytest.mark.heavy
@pytest.mark.large
@pytest.mark.targets("cuda*")
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("script", SCRIPTS)
def test_steps_on_cuda(target, monkeypatch, script, is_shared):
    monkeypatch.setattr(sardonyx.ort._providers, "_cuda_choice", lambda settings: {"target": target.name})
    assert_same_steps(script, is_shared, target.name)


@pytest.mark.parametrize("lengths", [[4], [4, 2]])
def test_a_step_touches_only_its_own_slots_of_a_shared_buffer(ort, lengths):
    """The rest of the buffer is NaN, which would show if it were read, and stays so."""
    inputs = [*grouped_inputs(1, 64, lengths), *TABLES]
    for row, length in enumerate(lengths):
        inputs[3][row, :, length - 1 :] = inputs[4][row, :, length - 1 :] = np.nan
    session = session_of(ort, "GroupQueryAttention", inputs, **GQA)
    y, _ = step(session, inputs, [*map(ort.OrtValue.ortvalue_from_numpy, inputs[3:5])], is_shared=True)
    assert np.isfinite(y[0]).all()
    for cache in inputs[3:5]:
        assert np.isfinite(cache).all((1, 3)).sum(1).tolist() == lengths


@pytest.mark.parametrize("lengths", [[4], [4, 2]])
def test_a_shared_buffer_is_not_copied(lengths):
    """Under a limit that has no room for a copy."""
    inputs = [*grouped_inputs(1, 4096, lengths), *TABLES]
    session = session_of(sardonyx.ort, "GroupQueryAttention", inputs, **GQA)
    session._sess.move([{"memory_limit": inputs[3].nbytes // 8}])
    caches = [*map(sardonyx.ort.OrtValue.ortvalue_from_numpy, inputs[3:5])]
    assert np.isfinite(step(session, inputs, caches, is_shared=True)[0]).all()
    with pytest.raises(MemoryError):
        step(session, inputs, caches, is_shared=False)


@pytest.mark.parametrize(("slots", "attributes"), [(64, {}), (64, {"local_window_size": 4}), (6, WINDOW)])
def test_a_few_plans_serve_every_step(slots, attributes):
    inputs = [*grouped_inputs(1, slots, [1]), *TABLES]
    session = session_of(sardonyx.ort, "GroupQueryAttention", inputs, **GQA, **attributes)
    for length in range(1, 60):
        session.run(
            None,
            {f"x{index}": x for index, x in enumerate(inputs)} | {"x5": i32([length - 1]), "x6": i32(length)},
        )
    assert session._sess.model.lowerings <= 3


def sparse_steps(module, device="cpu"):
    starts = i32([[0, 1, 3, 5, 8], [0, 1, 2, 4, 6]])
    columns = i32([[0, 0, 1, 1, 2, 1, 2, 3], [0, 1, 0, 2, 1, 3, -1, -1]])
    seen, session = [], None
    for tokens, length in ((47, 47), (1, 48), (1, 49)):
        *parts, _, total = grouped_inputs(tokens, 64, [length] * 2)
        inputs = [*parts, starts, columns, total, i32([length] * 2), *TABLES]
        if session is None:
            providers = None if device == "cpu" else ["CUDAExecutionProvider"]
            session = session_of(module, "SparseAttention", inputs, providers, sparse_block_size=16, **GQA)
            caches = [module.OrtValue.ortvalue_from_numpy(cache, device) for cache in inputs[3:5]]
        y, caches = step(session, inputs, caches, is_shared=True)
        seen += [y.copy(), *(cache.numpy()[:, :, :length].copy() for cache in caches)]
    return np.concatenate(seen, axis=None)


def test_sparse_attention():
    np.testing.assert_allclose(sparse_steps(sardonyx.ort), sparse_steps(onnxruntime), rtol=1e-5, atol=1e-5)


@pytest.mark.heavy
@pytest.mark.large
@pytest.mark.targets("cuda*")
def test_sparse_attention_on_cuda(target, monkeypatch):
    monkeypatch.setattr(sardonyx.ort._providers, "_cuda_choice", lambda settings: {"target": target.name})
    np.testing.assert_allclose(
        sparse_steps(sardonyx.ort, target.name), sparse_steps(onnxruntime), rtol=1e-5, atol=1e-5
    )
