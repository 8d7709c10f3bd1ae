"""Operators on strings and encoded bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..builder import Builder
from ..dtypes import STRING, Array
from ..registry import recipe


def strings(values: Any) -> Array:
    return np.array(values, STRING)


@recipe("StringConcat")
def string_concat(b: Builder) -> None:
    x, y = b.spanning(3, 1, 7), b.spanning(5, 1)
    b.exact([x, y], x + y)


@recipe("StringSplit")
def string_split(b: Builder) -> None:
    x = strings([["a b  c", " naïve "], ["one,two,,four", "石"]])
    for delimiter, limit in [(None, None), (",", None), (",", 1)]:
        pieces = [text.split(delimiter, limit or -1) for text in x.flat]
        longest = max(map(len, pieces))
        padded = strings([each + [""] * (longest - len(each)) for each in pieces]).reshape(2, 2, -1)
        b.exact(
            [x], (padded, np.reshape(list(map(len, pieces)), (2, 2))), delimiter=delimiter, maxsplit=limit
        )


@recipe("StringNormalizer")
def string_normalizer(b: Builder) -> None:
    x = strings(["The", "Onyx", "the", "SARD"])
    b.exact([x], ["onyx", "sard"], stopwords=["the"], case_change_action="LOWER", locale="C")
    sensitive: dict[str, Any] = {"is_case_sensitive": 1, "locale": "C"}
    b.exact([x[None]], [["THE", "ONYX", "SARD"]], stopwords=["the"], case_change_action="UPPER", **sensitive)
    b.exact([x[2:3]], [""], stopwords=["the"], **sensitive)


@recipe("RegexFullMatch")
def regex_full_match(b: Builder) -> None:
    x = strings([["ab12", "ab12c", ""], ["石7", "x", "12"]])
    b.exact([x], [[True, False, False], [True, False, False]], pattern=r"\pL+\d+")


@recipe("TfIdfVectorizer")
def tf_idf_vectorizer(b: Builder) -> None:
    text = b.dtype == STRING
    words = strings(["a", "b", "石", "d"]) if text else np.array([3, 1, 7, np.iinfo(b.dtype).max])
    grams, places, weights = (
        [(0,), (3,), (0, 1), (3, 3), (2, 0)],
        [4, 0, 2, 1, 3],
        np.array([0.5, 2, 1.5, 4, 3]),
    )
    tokens = b.rng.integers(0, 4, (3, 24))
    pool = {"pool_strings" if text else "pool_int64s": words[[token for gram in grams for token in gram]]}
    for mode, shortest, skips in [("TF", 1, 0), ("TFIDF", 2, 2), ("IDF", 2, 0)]:
        want = np.zeros((3, 5))
        for gram, place, weight in zip(grams, places, weights, strict=True):
            if len(gram) == 2:
                pairs = [
                    (tokens[:, :-gap] == gram[0]) & (tokens[:, gap:] == gram[1])
                    for gap in range(1, skips + 2)
                ]
                count = sum(each.sum(1) for each in pairs)
            else:
                count = (tokens == gram[0]).sum(1) * (shortest == 1)
            want[:, place] = {"TF": count, "TFIDF": count * weight, "IDF": (count > 0) * weight}[mode]
        attributes: dict[str, Any] = {
            "min_gram_length": shortest,
            "max_gram_length": 2,
            "max_skip_count": skips,
        }
        attributes |= {
            "ngram_counts": [0, 2],
            "ngram_indexes": places,
            "weights": None if mode == "TF" else weights,
        }
        b.exact([words[tokens]], want, mode=mode, **attributes, **pool)


@recipe("ImageDecoder")
def image_decoder(b: Builder) -> None:
    pixels = b.spanning(5, 7, 3)
    encoded = np.frombuffer(b"P6\n7 5\n255\n" + pixels.tobytes(), np.uint8)
    b.exact([encoded], pixels)
    b.exact([encoded], pixels[..., ::-1], pixel_format="BGR")
