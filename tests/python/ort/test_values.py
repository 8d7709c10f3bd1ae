"""OrtValue and IOBinding."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from support.ort_models import SUM, model

import sardonyx as sx
import sardonyx.ort

GROW = model("g (float[1, n] past, float[1, 1] x) => (float[1, m] all) { all = Concat <axis = 1> (past, x) }")


def wrap(ort, *numbers):
    return ort.OrtValue.ortvalue_from_numpy(np.float32(numbers))


def bound(session, **inputs):
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    return binding


def test_bound_memory_is_read_and_written_where_it_is(ort):
    session = ort.InferenceSession(SUM)
    a, b, total = np.float32([1, 2]), np.float32([3, 4]), np.zeros(2, np.float32)
    value = ort.OrtValue.ortvalue_from_numpy(a)
    binding = bound(session, a=value)
    binding.bind_input("b", "cpu", 0, onnx.TensorProto.FLOAT, [2], b.ctypes.data)
    binding.bind_output("both")
    binding.bind_output("total", "cpu", 0, np.float32, [2], total.ctypes.data)
    value.update_inplace(np.float32([5, 6]))
    b[0] = 7
    session.run_with_iobinding(binding)
    assert (a.tolist(), total.tolist(), value.data_ptr()) == ([5, 6], [12, 10], a.ctypes.data)
    np.testing.assert_equal(binding.copy_outputs_to_cpu(), [[5, 6, 7, 4], [12, 10]])
    both = binding.get_outputs()[0]
    assert (both.shape(), both.data_type(), both.element_type()) == ([4], "tensor(float)", 1)
    assert (both.device_name(), both.is_tensor(), both.tensor_size_in_bytes()) == ("cpu", True, 16)
    assert session.run(["total"], {"a": both, "b": both})[0].tolist() == [10, 12, 14, 8]

    place = ort.OrtValue.ortvalue_from_shape_and_type([2], np.float32)
    binding.clear_binding_outputs()
    binding.bind_cpu_input("b", np.float32([1, 1]))
    binding.bind_ortvalue_output("total", place)
    session.run_with_iobinding(binding)
    assert place.numpy().tolist() == [6, 7]


def test_a_result_keeps_its_memory(ort):
    session = ort.InferenceSession(SUM)
    (total,) = session.run_with_ort_values(["total"], {"a": wrap(ort, 1, 2), "b": wrap(ort, 3, 4)})
    view, address = total.numpy(), total.data_ptr()
    total.update_inplace(np.float32([8, 9]))
    assert view.tolist() == [8, 9]
    binding = bound(session, a=total, b=wrap(ort, 1, 1))
    binding.bind_ortvalue_output("total", total)
    session.run_with_iobinding(binding)
    assert (view.tolist(), total.data_ptr(), binding.get_outputs()[0].data_ptr()) == (
        [9, 10],
        address,
        address,
    )
    total.update_inplace(wrap(ort, 0, 5))
    assert view.tolist() == [0, 5]


def test_a_binding_that_runs_again_writes_over_its_results_unless_they_are_bound_anew(ort):
    session, a = ort.InferenceSession(SUM), wrap(ort, 1)
    binding = bound(session, a=a, b=wrap(ort, 2))
    binding.bind_output("total")
    session.run_with_iobinding(binding)
    view = binding.get_outputs()[0].numpy()
    for number, want in ((5, 7), (6, 7)):
        a.update_inplace(np.float32([number]))
        session.run_with_iobinding(binding)
        assert (view, binding.copy_outputs_to_cpu()) == (want, [number + 2])
        binding.bind_output("total")


def test_memory_that_is_no_longer_bound_is_left_alone(ort):
    session, mine = ort.InferenceSession(SUM), wrap(ort, 0)
    binding = bound(session, a=wrap(ort, 1), b=wrap(ort, 2))
    binding.bind_ortvalue_output("total", mine)
    binding.bind_output("total")
    binding.get_outputs()
    session.run_with_iobinding(binding)
    assert (mine.numpy(), binding.copy_outputs_to_cpu()) == (0, [3])


def test_a_scalar_fills_one_element_and_an_update_may_have_another_shape(ort):
    session = ort.InferenceSession(model("g (float[n] x) => (float y) { y = ReduceSum <keepdims = 0> (x) }"))
    x, loss = wrap(ort, 0, 0), np.zeros(1, np.float32)
    x.update_inplace(np.float32([[3, 4]]))
    binding = bound(session, x=x)
    binding.bind_output("y", "cpu", 0, np.float32, [1], loss.ctypes.data)
    session.run_with_iobinding(binding)
    assert (x.shape(), loss.tolist()) == ([2], [7])


def test_sequences_and_maps_as_bound_outputs(ort):
    session = ort.InferenceSession(
        model("""g (float[1, 2] x) => (list, scores) { list = SequenceConstruct (x, x)
            scores = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b"]> (x) }""")
    )
    binding = bound(session, x=wrap(ort, [1, 2]))
    binding.bind_output("list")
    binding.bind_output("scores")
    session.run_with_iobinding(binding)
    arrays, scores = binding.copy_outputs_to_cpu()
    assert ([array.tolist() for array in arrays], scores) == ([[[1, 2]]] * 2, [{"a": 1, "b": 2}])
    assert binding.get_outputs()[1].data_type() == "seq(map(string,tensor(float)))"


def test_the_steps_of_a_growing_cache_share_no_memory(ort):
    session, caches = ort.InferenceSession(GROW), [wrap(ort, [0] * 8)]
    for token in (1, 2, 3):
        caches += session.run_with_ort_values(None, {"past": caches[-1], "x": wrap(ort, [token])})
    caches[1].numpy()[:] = -1
    caches[3].update_inplace(np.full((1, 11), 9, np.float32))
    caches += session.run_with_ort_values(None, {"past": caches[1], "x": wrap(ort, [4])})
    assert [cache.numpy()[0, 7:].tolist() for cache in caches] == [
        [0],
        [-1, -1],
        [0, 1, 2],
        [9] * 4,
        [-1, -1, 4],
    ]


def test_a_value_that_passes_through_is_copied(ort):
    session = ort.InferenceSession(model("g (float[n] x) => (float[n] y) { y = Identity (x) }"))
    (first,) = session.run_with_ort_values(None, {"x": wrap(ort, 1)})
    (second,) = session.run_with_ort_values(None, {"x": first})
    first.update_inplace(np.float32([2]))
    (third,) = session.run_with_ort_values(None, {"x": first})
    first.update_inplace(np.float32([3]))
    assert [value.numpy() for value in (first, second, third)] == [3, 1, 2]


def test_numpy_and_dlpack_both_ways(ort):
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    value = ort.OrtValue.from_dlpack(array)
    assert (value.data_ptr(), value.__dlpack_device__()) == (array.ctypes.data, (1, 0))
    for view in (np.asarray(value), np.from_dlpack(value)):
        assert view.dtype == np.int32 and np.shares_memory(view, array)
    assert ort.OrtValue.from_dlpack(value._ortvalue.to_dlpack()).data_ptr() == array.ctypes.data
    assert np.array(value, np.float64).tolist() == array.tolist()
    assert ort.OrtValue.ortvalue_from_numpy(array.T).numpy().tolist() == array.T.tolist()
    with pytest.raises((ValueError, RuntimeError), match="contiguous"):
        ort.OrtValue.from_dlpack(array.T)


@pytest.mark.parametrize(
    ("name", "bits", "want", "size"),
    [
        ("bfloat16", np.array([1, -2.5], ml_dtypes.bfloat16).view(np.uint16), [1, -2.5], 4),
        ("float8e4m3fn", np.uint8([0x38, 0xC0]), [1, -2], 2),
        ("int4", np.uint8([0xE1, 0]), [1, -2], 1),
    ],
)
def test_bits_as_a_type_that_numpy_lacks(ort, name, bits, want, size):
    value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
        bits, onnx.TensorProto.DataType.Value(name.upper())
    )
    assert (value.shape(), value.tensor_size_in_bytes()) == ([2], size)
    session = ort.InferenceSession(model(f"g ({name}[2] x) => (float[2] y) {{ y = Cast <to = 1> (x) }}"))
    assert session.run(None, {"x": value})[0].tolist() == want


def test_a_sequence_as_a_value(ort):
    session = ort.InferenceSession(
        model("g (float[1] x) => (seq(float[1]) y) { y = SequenceConstruct (x, x) }")
    )
    (y,) = session.run_with_ort_values(None, {"x": wrap(ort, 1)})
    assert (y.is_tensor(), y.is_tensor_sequence(), y.has_value()) == (False, True, True)
    assert y.data_type() == "seq(tensor(float))"


def test_copy_tensors():
    """ONNX Runtime's needs a GPU."""
    place = wrap(sardonyx.ort, 0, 0)
    sardonyx.ort.copy_tensors([wrap(sardonyx.ort, 1, 2)], [place])
    assert place.numpy().tolist() == [1, 2]


def test_memory_that_does_not_fit_an_output_is_left_alone():
    session, total = sardonyx.ort.InferenceSession(SUM), np.zeros(1, np.float32)
    binding = bound(session, a=wrap(sardonyx.ort, 1, 2), b=wrap(sardonyx.ort, 1, 2))
    binding.bind_output("total", "cpu", 0, np.float32, [1], total.ctypes.data)
    with pytest.raises(sx.InputError, match=r"'total' does not fit.*shape \[1\], got .* shape \[2\]"):
        session.run_with_iobinding(binding)
    assert total == 0
    with pytest.raises(sx.InputError, match="address"):
        binding.bind_input("a", "cpu", 0, np.float32, [1], 0)


@pytest.mark.targets("cuda*")
def test_memory_on_a_device_is_bound_by_its_address(target, monkeypatch):
    ort = sardonyx.ort
    monkeypatch.setattr(ort._providers, "_cuda_choice", lambda settings: {"target": target.name})
    session = ort.InferenceSession(SUM, providers=["CUDAExecutionProvider"])
    a, total = (ort.OrtValue.ortvalue_from_numpy(np.float32([1, 2]), target.name) for _ in range(2))
    address, binding = total.data_ptr(), session.io_binding()
    for name in "ab":
        binding.bind_input(name, target.name, 0, np.float32, [2], a.data_ptr())
    binding.bind_output("total", target.name, 0, np.float32, [2], address)
    a.update_inplace(np.float32([3, 4]))
    session.run_with_iobinding(binding)
    assert (total.numpy().tolist(), total.data_ptr()) == ([6, 8], address)


def test_a_mask_is_not_dropped():
    with pytest.raises(sx.InputError, match="masked values"):
        sardonyx.ort.OrtValue.ortvalue_from_numpy(np.ma.array([1.0, 2.0], mask=[0, 1]))
