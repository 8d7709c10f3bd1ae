"""Real text and photographs from installed packages, as feeds. Each kind has two sets that share nothing."""

import importlib.resources
from pathlib import Path
from typing import Any

import numpy as np

from samples import catalog, decoders

Feeds = list[dict[str, Any]]

# scikit-image's, which its documentation credits one by one, and scikit-learn's china and flower.
_PHOTOGRAPHS = {
    "seen": "astronaut brick camera cell china coffee hubble_deep_field ihc page",
    "unseen": "chelsea coins flower grass moon motorcycle_left retina rocket",
}


def paragraphs(part: str) -> list[str]:
    """Prose from Python's reference manual, shuffled. `part` is "seen" or "unseen"."""
    from pydoc_data.topics import topics

    # Many topics quote others.
    found = sorted({" ".join(block.split()) for text in topics.values() for block in text.split("\n\n")})
    prose = [text for text in found if len(text) > 100 and sum(map(str.isalpha, text)) > 0.75 * len(text)]
    np.random.default_rng(0).shuffle(prose)
    return prose[["seen", "unseen"].index(part) :: 2]


def _tokenizer(repository: str) -> Any:
    import huggingface_hub
    import tokenizers

    return tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(repository, "tokenizer.json"))


def sentences(part: str, count: int, batch: int = 8, length: int = 64) -> Feeds:
    """For MiniLM, padded to the longest of each batch."""
    tokenizer, texts = _tokenizer(catalog.MINILM[0]), paragraphs(part)
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding()
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return [
        {name: np.int64([getattr(each, field) for each in encoded]) for name, field in fields.items()}
        for encoded in (tokenizer.encode_batch(texts[at * batch : (at + 1) * batch]) for at in range(count))
    ]


def prompts(part: str, count: int, length: int = 256) -> Feeds:
    """For SmolLM2, with an empty cache."""
    ids = _tokenizer(decoders.REPOSITORIES["smollm2"]).encode("\n\n".join(paragraphs(part))).ids
    layers, heads, size = decoders._cache_shape("smollm2")
    rest = dict.fromkeys(
        decoders._cache_names("past_key_values", layers), np.zeros((1, heads, 0, size), np.float32)
    )
    rest |= {"attention_mask": np.ones((1, length), np.int64), "position_ids": np.arange(length)[None]}
    return [{"input_ids": np.int64([ids[at * length : (at + 1) * length]]), **rest} for at in range(count)]


def pictures(part: str, crops: int) -> Feeds:
    """Square crops of each photograph, normalized as for ImageNet."""
    from PIL import Image

    folders = [
        Path(str(importlib.resources.files(name))) for name in ("skimage.data", "sklearn.datasets.images")
    ]
    generator, feeds = np.random.default_rng(0), []
    for name in _PHOTOGRAPHS[part].split() * crops:
        image = Image.open(next(file for folder in folders for file in folder.glob(f"{name}.*g"))).convert(
            "RGB"
        )
        side = min(image.size) * generator.uniform(0.6, 1)
        left, top = (generator.uniform(0, extent - side) for extent in image.size)
        pixels = np.asarray(image.resize((224, 224), box=(left, top, left + side, top + side))) / 255
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        feeds.append({"image": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)})
    return feeds
