"""What a folder's configuration files say of the model, under the names of transformers and of genai."""

from typing import Any

from sardonyx._errors import InputError, ModelError
from sardonyx._generate.folder import Folder, section_of
from sardonyx._generate.sampling import Sampling

_CONTEXT_NAMES = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len", "n_ctx")


class Config:
    """A size is None where no file gives it."""

    max_length: int | None = None  # Of a prompt and its reply together, unless `max_tokens` is set.

    def __init__(self, folder: Folder) -> None:
        model, genai = folder.settings("config.json"), folder.settings("genai_config.json")
        generation = folder.settings("generation_config.json")
        built = section_of(genai, "model")
        self._sizes = model | section_of(model, "text_config") | built | section_of(built, "decoder")

        self.context_length = self._size(*_CONTEXT_NAMES)
        heads, width = self._size("num_attention_heads", "n_head"), self._size("hidden_size", "n_embd")
        self.cache_heads = self._size("num_key_value_heads", "num_kv_heads") or heads
        self.head_size = self._size("head_size", "head_dim") or (width // heads if width and heads else None)
        # LongRoPE rotates all positions in another way once there are more than this many.
        rope = section_of(self._sizes, "rope_scaling") | section_of(self._sizes, "rope_parameters")
        self._sizes = rope | self._sizes
        is_long = rope.get("rope_type", rope.get("type")) in ("longrope", "su")
        self.short_rope_length = self._size("original_max_position_embeddings") if is_long else None
        self.end_tokens = _end_tokens(generation) | _end_tokens(built) or _end_tokens(self._sizes)

        search = section_of(genai, "search") | generation
        # Not config.json's, where old versions of transformers wrote their own default of 20.
        if search.get("max_length") and not search.get("max_new_tokens"):  # genai's 0 is no limit.
            length = _positive("max_length", search["max_length"])
            # One that repeats the context length would outlast a change of `LanguageModel.context_length`.
            self.max_length = None if self.context_length and length >= self.context_length else length
        search = search or model
        self.samples = bool(search.get("do_sample"))
        stated = {name: search[name] for name in Sampling.DISTRIBUTION if name in search}
        try:
            stop = search.get("stop_strings") or ()
            self.sampling = Sampling(max_tokens=search.get("max_new_tokens"), stop=stop, **stated)
        except InputError as error:
            raise ModelError(f"in the generation settings of '{folder.source}', {error}") from None

    def _size(self, *names: str) -> int | None:
        for name in filter(self._sizes.__contains__, names):
            return _positive(name, self._sizes[name])
        return None


def _positive(name: str, size: Any) -> int:
    if not isinstance(size, int) or size < 1:
        raise ModelError(f"the configuration's {name} must be a positive integer, got {size!r}.")
    return size


def _end_tokens(settings: dict[str, Any]) -> set[int]:
    stated = settings.get("eos_token_id", [])
    tokens = stated if isinstance(stated, list) else [stated]
    if not all(isinstance(token, int) for token in tokens):
        raise ModelError(f"the configuration's eos_token_id must hold integers, got {stated!r}.")
    return set(tokens)
