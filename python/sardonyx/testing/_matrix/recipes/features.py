"""The operators of ai.onnx.ml that prepare features and label results."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..builder import AnyOf, Builder, Typed
from ..dtypes import STRING, Array, DType, convert, is_float, name_of, wide, zeros
from ..registry import recipe
from .text import strings

ml_recipe = functools.partial(recipe, domain="ai.onnx.ml")

# How attribute names spell the types that have lists of their own.
_SPELLINGS = {"string": "string", "int64": "int64", "float32": "float"}


def _distinct(dtype: DType | None) -> Array:
    """Five keys or values. The int64 ones are neighbours that a double cannot tell apart."""
    if dtype is None or dtype == STRING:
        return strings(["sard", "onyx", "石", "two words", "agate"])
    steps = np.array([3, -2, 0, 7, 4])
    return convert(steps / 2 if is_float(dtype) else steps + (2**60 if dtype == np.int64 else 0), dtype)


@ml_recipe("ArrayFeatureExtractor")
def array_feature_extractor(b: Builder) -> None:
    x, indices = b.spanning(9, 8), np.array([7, 0, 3, 3])
    b.exact([x, indices], x[:, indices])


@ml_recipe("Binarizer")
def binarizer(b: Builder) -> None:
    x = b.data(9, 8)
    b.exact([x], x > 0)
    b.exact([x], x > -1.5, threshold=-1.5)


@ml_recipe("Scaler")
def scaler(b: Builder) -> None:
    x, offset, scale = b.data(9, 8), b.rng.integers(-8, 8, 8) / 4, b.rng.integers(1, 8, 8) / 4
    b.node([x], (x - offset) * scale, offset=offset, scale=scale)
    b.node([x], (x - 0.5) * 3, offset=[0.5], scale=[3])


@ml_recipe("Normalizer")
def normalizer(b: Builder) -> None:
    x = b.data(9, 8)
    x[:, 0] = 5  # the largest by value and by magnitude, for the spec can be read either way
    b.node([x], wide(x) / 5)
    b.node([x], x / np.linalg.norm(wide(x), 2, 1, keepdims=True), norm="L2")
    b.node([np.abs(x)], np.abs(x) / np.linalg.norm(wide(x), 1, 1, keepdims=True), norm="L1")


@ml_recipe("Imputer")
def imputer(b: Builder) -> None:
    x, fills = b.data(9, 8), np.arange(10, 18)
    missing = b.rng.random(x.shape) < 0.3
    spelling, marks = ("float", [np.nan, 9.5]) if is_float(b.dtype) else ("int64", [-9, 9])
    for mark, values in zip(marks, (fills, fills[:1]), strict=True):
        attributes: dict[str, Any] = {
            f"replaced_value_{spelling}": mark,
            f"imputed_value_{spelling}s": values,
        }
        b.exact([np.where(missing, mark, x)], np.where(missing, values, x), **attributes)


@ml_recipe("FeatureVectorizer")
def feature_vectorizer(b: Builder) -> None:
    parts = [b.data(9, width) for width in (3, 1, 4)]
    b.exact(parts, np.concatenate(parts, 1), inputdimensions=[3, 1, 4])


@ml_recipe("OneHotEncoder")
def one_hot_encoder(b: Builder) -> None:
    categories = np.array([3, -2, 0, 7, 4]) if is_float(b.dtype) else _distinct(b.dtype)
    chosen = b.rng.integers(0, 5, (9, 2))
    known: dict[str, Any] = {"cats_strings" if b.dtype == STRING else "cats_int64s": categories[:4]}
    b.exact([categories[chosen]], chosen[..., None] == np.arange(4), **known)
    b.exact([categories[chosen % 4]], chosen[..., None] % 4 == np.arange(4), zeros=0, **known)


@ml_recipe("CategoryMapper", valid=lambda types: types["T1"] != types["T2"])
def category_mapper(b: Builder) -> None:
    keys, values, chosen = _distinct(b.dtype), _distinct(b.dtype_of("T2")), b.rng.integers(0, 5, (9, 8))
    attributes = {f"cats_{name_of(each.dtype)}s": each[:4] for each in (keys, values)}
    b.exact([keys[chosen]], values[chosen], **attributes, **{f"default_{name_of(values.dtype)}": values[4]})


def _label_encoder_1(b: Builder, chosen: Array) -> None:
    names = _distinct(STRING)
    if b.dtype == STRING:
        b.exact(
            [names[chosen]], np.where(chosen < 4, chosen, -7), classes_strings=names[:4], default_int64=-7
        )
    else:
        b.exact([chosen], names[chosen], classes_strings=names[:4], default_string=names[4])


@ml_recipe("LabelEncoder", valid=lambda types: types["T1"] != types["T2"])
def label_encoder(b: Builder) -> None:
    chosen = b.rng.integers(0, 5, (9, 8))
    if b.version == 1:
        _label_encoder_1(b, chosen)
        return
    keys, values = _distinct(b.dtype), _distinct(b.dtype_of("T2"))[::-1]
    key, value = _SPELLINGS.get(name_of(keys.dtype)), _SPELLINGS.get(name_of(values.dtype))
    if key and value:
        lists = {f"keys_{key}s": keys[:4], f"values_{value}s": values[:4], f"default_{value}": values[4]}
        b.exact([keys[chosen]], values[chosen], **lists)
    if b.has("keys_tensor"):
        tensors: dict[str, Any] = {
            "keys_tensor": keys[:4],
            "values_tensor": values[:4],
            "default_tensor": values[4:],
        }
        b.exact([keys[chosen]], values[chosen], **tensors)


@ml_recipe("DictVectorizer", valid=lambda types: types["T1"].dtype == types["T2"].dtype)
def dict_vectorizer(b: Builder) -> None:
    keys, values = _distinct(b.types["T1"].key), b.spanning(3)
    x = Typed(dict(zip(keys[[3, 0, 1]].tolist(), values.tolist(), strict=True)), b.types["T1"])
    want = zeros((1, 5), b.dtype)
    want[0, [3, 0, 1]] = values
    b.exact([x], want, **{f"{name_of(keys.dtype)}_vocabulary": keys})


@ml_recipe("CastMap")
def cast_map(b: Builder) -> None:
    numbers, result = {4: -3, 0: 7, 2: 12}, b.dtype_of("T2")
    x = Typed({key: (str if b.dtype == STRING else float)(n) for key, n in numbers.items()}, b.types["T1"])
    cast_to = "TO_" + _SPELLINGS[name_of(result)].upper()
    if result == STRING:
        spelled = AnyOf(
            strings([["7", "12", "-3"]]), lambda y: list(map(float, y.flat)) == [7, 12, -3], "7, 12, -3"
        )
        b.exact([x], spelled, cast_to=cast_to)
    else:
        b.exact([x], [[7, 12, -3]], cast_to=cast_to)
        b.exact([x], [[7, 0, 12, 0, -3, 0]], cast_to=cast_to, map_form="SPARSE", max_map=6)


@ml_recipe("ZipMap")
def zip_map(b: Builder) -> None:
    type = b.types["T"]
    labels, x = _distinct(type.inner.key if type.inner else None), b.data(3, 5)
    want = [dict(zip(labels.tolist(), row, strict=True)) for row in x.tolist()]
    b.exact([x], Typed(want, type), **{f"classlabels_{name_of(labels.dtype)}s": labels})
