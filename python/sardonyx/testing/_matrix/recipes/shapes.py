"""Operators that rearrange a tensor, or make one from a shape."""

from __future__ import annotations

import numpy as np
from onnx import helper, numpy_helper

from ..builder import Builder
from ..dtypes import STRING, code, convert, is_float, is_number, limits, zeros
from ..formulas.indexing import pad, strided_slice
from ..registry import recipe


@recipe("Reshape")
def reshape(b: Builder) -> None:
    x = b.spanning(3, 4, 6)
    b.exact([x], x.reshape(3, 2, 12), shape=[0, 2, -1])
    if b.has("allowzero"):
        b.exact([x[:, :0]], x[:, :0].reshape(0, 5), shape=np.array([0, 5]), allowzero=1)


@recipe("Flatten")
def flatten(b: Builder) -> None:
    x = b.spanning(3, 4, 6)
    b.exact([x], x.reshape(3, 24))
    b.exact([x], x.reshape(12, 6), axis=b.axis(2, 3))


@recipe("Squeeze")
def squeeze(b: Builder) -> None:
    x = b.spanning(1, 9, 1, 8)
    b.exact([x], x[0, :, 0])
    b.exact([x], x[:, :, 0], axes=[b.axis(2, 4)])


@recipe("Unsqueeze")
def unsqueeze(b: Builder) -> None:
    x = b.spanning(9, 8)
    b.exact([x], x[None, :, None], axes=[0, b.axis(2, 4)])


@recipe("Transpose")
def transpose(b: Builder) -> None:
    x = b.spanning(3, 5, 7)
    b.exact([x], x.T)
    b.exact([x], x.transpose(1, 2, 0), perm=[1, 2, 0])


@recipe("Expand")
def expand(b: Builder) -> None:
    x = b.spanning(5, 1, 3)
    b.exact([x, np.array([2, 1, 4, 3])], np.broadcast_to(x, (2, 5, 4, 3)))


@recipe("Tile")
def tile(b: Builder) -> None:
    x = b.spanning(3, 5)
    if b.has("tiles"):
        b.exact([x], np.tile(x, (1, 3)), tiles=3, axis=1)
    else:
        b.exact([x, np.array([2, 3])], np.tile(x, (2, 3)))


@recipe("Concat")
def concat(b: Builder) -> None:
    parts = [b.spanning(3, length, 5) for length in (2, 1, 4)]
    b.exact(parts, np.concatenate(parts, 1), axis=b.axis(1, 3) if b.version >= 4 else None)
    b.exact([parts[0], parts[0][::-1]], np.concatenate([parts[0], parts[0][::-1]]), axis=0)


@recipe("Split")
def split(b: Builder) -> None:
    x = b.spanning(6, 11)
    parts = tuple(np.split(x, [2, 9], 1))
    b.exact([x], parts, axis=b.axis(1, 2), split=[2, 7, 2])
    b.exact([x], tuple(np.split(x, 3)), axis=0, **b.known(num_outputs=3))
    if b.version == 1:
        b.exact([x, [2, 7, 2]], parts, axis=1)
    if b.has("num_outputs"):
        b.exact([x], tuple(np.split(x, [4, 8], 1)), axis=1, num_outputs=3)


@recipe("Slice")
def slices(b: Builder) -> None:
    x = b.spanning(5, 6, 9)
    b.exact([x], x[1:, :-2], starts=[1, 0], ends=[1000, -2])
    bounds = {"starts": np.array([-7, 1]), "ends": np.array([8, 4]), "axes": np.array([b.axis(2, 3), 0])}
    b.exact([x], x[1:4, :, 2:8], **bounds)
    if b.has("steps"):
        low, high = limits(b.dtype_of("Tind"))
        stepped = {"starts": [high, 1], "ends": [low, high], "axes": [2, 1], "steps": [-2, 3]}
        b.exact([x], strided_slice(x, **stepped), **stepped)


@recipe("Pad")
def pads(b: Builder) -> None:
    x, widths = b.spanning(2, 5, 6), [0, 2, 1, 1, 0, 3]
    name = "paddings" if b.version == 1 else "pads"
    if b.has("value"):
        b.exact([x], pad(x, widths, convert(1.5, b.dtype)), **{name: widths, "value": 1.5})
    else:
        value, cropping = b.spanning(), [1, -1, 2, 0, 2, -3]
        b.exact([x, np.array(cropping), value], pad(x, cropping, value))
    if not is_number(b.dtype) or limits(b.dtype)[0] <= 0:  # float8_e8m0fnu has no zero to pad with
        b.exact([x], pad(x, widths), **{name: widths})
    for mode in ["reflect", "edge"] + ["wrap"] * (b.version >= 19):
        b.exact([x], pad(x, widths, mode=mode), **{name: widths, "mode": mode})
    if b.has("axes"):
        b.exact(
            [x, [3, 1, 0, 2]],
            pad(x, [3, 1, 0, 2], axes=[-1, 0], mode="edge"),
            axes=np.array([-1, 0]),
            mode="edge",
        )


@recipe("CenterCropPad")
def center_crop_pad(b: Builder) -> None:
    x = b.spanning(4, 7, 3)
    b.exact([x, [7, 4, 3]], pad(x, [1, -1, 0, 2, -2, 0]))
    b.exact([x, np.array([6, 2])], pad(x, [-1, 0, 1, -1, 0, 2]), axes=[-1, 0])


@recipe("DepthToSpace", "SpaceToDepth")
def depth_and_space(b: Builder) -> None:
    blocks = b.spanning(2, 3, 2, 2, 3, 2)  # batch, channel, row, row in block, column, column in block
    space = blocks.reshape(2, 3, 4, 6)
    orders = {None: (0, 3, 5, 1, 2, 4)} | ({"CRD": (0, 1, 3, 5, 2, 4)} if b.has("mode") else {})
    for mode, order in orders.items():
        depth = blocks.transpose(order).reshape(2, 12, 2, 3)
        x, y = (depth, space) if b.op_type == "DepthToSpace" else (space, depth)
        b.exact([x], y, blocksize=2, mode=mode)


@recipe("Trilu")
def trilu(b: Builder) -> None:
    x, zero = b.spanning(2, 5, 7), zeros((), b.dtype)
    diagonal = np.arange(7) - np.arange(5)[:, None]
    b.exact([x], np.where(diagonal >= 0, x, zero))
    b.exact([x, np.array(-1)], np.where(diagonal <= -1, x, zero), upper=0)


@recipe("Shape")
def shape(b: Builder) -> None:
    b.exact([b.spanning(3, 4, 6)], [3, 4, 6])
    if b.has("start"):
        b.exact([b.spanning(2, 3, 4, 5)], [3, 4], start=1, end=-1)


@recipe("Size")
def size(b: Builder) -> None:
    b.exact([b.spanning(3, 4, 6)], 72)


@recipe("Constant")
def constant(b: Builder) -> None:
    x = b.spanning(3, 5, 7)
    b.exact([], x, value=x)
    if b.has("sparse_value") and (b.dtype != STRING and not (is_float(b.dtype) and limits(b.dtype)[0] > 0)):
        values, places, dense = b.spanning(3), np.array([1, 4, 11]), zeros((3, 4), b.dtype)
        dense.reshape(-1)[places] = values
        parts = numpy_helper.from_array(values, "values"), numpy_helper.from_array(places)
        b.exact([], dense, sparse_value=helper.make_sparse_tensor(*parts, [3, 4]))
    name = {"float32": "value_float", "int64": "value_int", "object": "value_string"}.get(b.dtype.name)
    if name and b.has(name):
        b.exact([], x[0, 0, 0], **{name: x[0, 0, 0]})
        b.exact([], x[0, 0], **{name + "s": x[0, 0]})


@recipe("ConstantOfShape")
def constant_of_shape(b: Builder) -> None:
    value = b.spanning(1, of="T2")
    b.exact([np.array([3, 5, 7])], np.broadcast_to(value, (3, 5, 7)), value=value)
    if value.dtype == np.float32:
        b.exact([[2, 3]], np.zeros((2, 3)))


@recipe("EyeLike")
def eye_like(b: Builder) -> None:
    result = b.dtype_of("T2")
    b.exact([b.spanning(8, 9)], np.eye(8, 9), dtype=None if result == b.dtype else code(result))
    b.exact([b.spanning(5, 4)], np.eye(5, 4, -2), dtype=code(result), k=-2)


@recipe("Range")
def ranges(b: Builder) -> None:
    start, step = (-3.5, 0.25) if is_float(b.dtype) else (limits(b.dtype)[1] - 1000, 3)
    values = [start + index * step for index in range(71)]
    b.exact([np.array(each) for each in (start, values[-1], step)], values[:-1], **b.known(stash_type=1))
    b.exact([10, -3, -4], [10, 6, 2, -2])
