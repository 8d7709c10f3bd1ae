import gc

import numpy as np
import pytest
from support.dtypes import TORCH_DTYPES, assert_identical, random_array

import sardonyx as sx
from sardonyx.torch import TorchTensor

pytestmark = pytest.mark.heavy


@pytest.fixture
def torch():
    import torch

    return torch


def torch_view(torch, x, dtype):
    """Made from bytes, so that nothing of ours is involved."""
    return torch.from_numpy(x.view(np.uint8)).view(getattr(torch, dtype))


def test_there_are_nineteen_dtypes():
    assert len(set(TORCH_DTYPES)) == 19


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_torch_tensor(torch, dtype):
    x = random_array(dtype)
    carrier = np.uint16 if dtype == "bfloat16" else np.uint8 if dtype.startswith("float8") else dtype.numpy
    for view in lambda x: x, lambda x: x.T[1:, ::2], lambda x: x[1, 2, ...], lambda x: x[:0]:
        want = view(x).view(carrier)
        tensor = TorchTensor(view(torch_view(torch, x, dtype)))
        assert (tensor.dtype, tensor.shape) == (dtype, want.shape)
        for got in tensor.numpy(), tensor.__array__(), np.array(tensor):
            assert_identical(got, want)
        assert tensor.tobytes() == tensor.numpy().tobytes() == want.tobytes()
        assert np.shares_memory(tensor.numpy(), x) or want.size == 0
        assert not np.shares_memory(np.array(tensor), x)
        assert sx.Tensor(tensor).dtype is dtype


@pytest.mark.parametrize("dtype", [*TORCH_DTYPES, sx.float8_e8m0fnu])
def test_tensors_are_shared_in_both_directions(torch, dtype):
    x = random_array(dtype)
    theirs = torch_view(torch, x, dtype).T
    ours = sx.Tensor(theirs)
    assert sx.DType(theirs.dtype) is ours.dtype
    assert_identical(ours, x.T)
    back = torch.from_dlpack(ours)
    assert (back.dtype, back.data_ptr(), back.stride()) == (theirs.dtype, theirs.data_ptr(), theirs.stride())


@pytest.mark.parametrize("wrap", [sx.Tensor, TorchTensor])
def test_lazy_views_and_parameters_give_their_values(torch, wrap):
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert wrap(z.conj()).numpy().tolist() == [1 - 2j, 3 + 4j]
    assert wrap(z.conj().imag).numpy().tolist() == [-2, 4]
    assert wrap(torch.nn.Parameter(torch.ones(2)) * 2).numpy().tolist() == [2, 2]


@pytest.mark.parametrize("wrap", [sx.Tensor, TorchTensor])
def test_a_tensor_without_plain_data_is_refused(torch, wrap):
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        fake = torch.ones(2)
    for tensor, message in [
        (torch.ones(2, device="meta"), "no data"),
        (fake, "no data"),
        (torch.ones(2).to_sparse(), "sparse"),
        (torch.zeros(2, dtype=torch.int32).view(torch.complex32), "complex32|element types"),
    ]:
        with pytest.raises(sx.InputError, match=message):
            wrap(tensor).tobytes()


def test_torch_tensor_honours_dtype_and_copy(torch):
    assert_identical(np.asarray(TorchTensor(torch.tensor([1.5])), np.float64), np.array([1.5]))
    with pytest.raises(ValueError, match="copy"):
        np.array(TorchTensor(torch.tensor([1j]).conj()), copy=False)
    with pytest.raises(sx.InputError, match=r"expected a torch\.Tensor, got ndarray"):
        TorchTensor(np.ones(2))


def test_memory_outlives_the_side_that_made_it(torch):
    ours = sx.Tensor(torch.arange(1 << 20))
    theirs = torch.from_dlpack(ours.astype("int32"))
    gc.collect()
    assert ours.numpy().sum() == theirs.sum() == (1 << 39) - (1 << 19)


def test_a_reversed_tensor_reaches_pytorch(torch):
    assert torch.from_dlpack(sx.Tensor(np.arange(3)[::-1])).tolist() == [2, 1, 0]


def test_pairs_of_float4_come_apart_along_the_last_axis(torch):
    pairs = torch.tensor([[0x21, 0xF7], [0x04, 0x9A]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert sx.Tensor(pairs).astype("float32").numpy().tolist() == [[0.5, 1, 6, -6], [2, 0, -1, -0.5]]
    assert sx.Tensor(pairs.T).astype("float32").numpy().tolist() == [[0.5, 1, 2, 0], [6, -6, -1, -0.5]]
    wrapped = TorchTensor(pairs)
    assert (wrapped.dtype, wrapped.shape, wrapped.tobytes()) == (
        sx.float4_e2m1fn,
        (2, 4),
        b"\x21\xf7\x04\x9a",
    )


@pytest.mark.parametrize("options", [{"requires_grad": True}, {"dtype": "bfloat16"}])
def test_a_list_of_tensors_that_numpy_refuses(torch, options):
    options = {name: getattr(torch, str(value), value) for name, value in options.items()}
    with pytest.raises(sx.InputError, match="stack them"):
        sx.Tensor([torch.ones(2, **options)] * 2)
