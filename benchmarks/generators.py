"""SmolLM2-135M at 4 bits on each engine, behind one interface, for decoding.py."""

import ctypes
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from samples import catalog, decoders

import sardonyx as sx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Takes a prompt and the most tokens in all, and gives the greedy tokens, past any end token.
# The call sets things up. The first `next` reads the prompt.
Generator = Callable[[list[int], int], Iterator[Any]]


def load_all(threads: int) -> dict[str, Generator]:
    return {
        "sardonyx": sardonyx(threads),
        "onnxruntime-genai": genai(threads),
        "llama.cpp": llama(threads, flash_attention=False),
        "llama.cpp, flash attention": llama(threads, flash_attention=True),
    }


def sardonyx(threads: int) -> Generator:
    """Gives pieces of text. One that took two tokens counts as one, which is to the peers' advantage."""
    llm = sx.LanguageModel(decoders.genai_folder("smollm2"), threads=threads)
    llm.end_tokens = set()
    return lambda prompt, capacity: llm.stream(prompt, max_tokens=capacity - len(prompt), temperature=0)


def genai(threads: int) -> Generator:
    import onnxruntime_genai as og

    config = og.Config(str(decoders.genai_folder("smollm2")))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = og.Model(config)

    def tokens(generator: Any, prompt: list[int]) -> Iterator[int]:
        generator.append_tokens(np.int32(prompt))
        while True:
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def start(prompt: list[int], capacity: int) -> Iterator[int]:
        settings = og.GeneratorParams(model)
        settings.set_search_options(max_length=capacity, min_length=capacity, do_sample=False)
        return tokens(og.Generator(model, settings), prompt)

    return start


def llama(threads: int, flash_attention: bool) -> Generator:
    """Through its C interface, with its defaults: a float16 cache, and weights repacked for the processor."""
    import llama_cpp as api
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    api.llama_backend_init()
    model = api.llama_model_load_from_file(bytes(_q4_0_file()), api.llama_model_default_params())
    vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def tokens(context: Any, fresh: list[int]) -> Iterator[int]:
        try:
            while True:
                ids = (api.llama_token * len(fresh))(*fresh)
                if status := api.llama_decode(context, api.llama_batch_get_one(ids, len(fresh))):
                    raise RuntimeError(f"llama_decode returned {status}")
                logits = np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (vocabulary,))
                fresh = [int(logits.argmax())]
                yield fresh[0]
        finally:
            api.llama_free(context)

    def start(prompt: list[int], capacity: int) -> Iterator[int]:
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_batch = capacity, max(settings.n_batch, len(prompt))
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        return tokens(api.llama_init_from_model(model, settings), prompt)

    return start


def _q4_0_file() -> Path:
    """Quantized by llama.cpp itself, which keeps the embeddings at 8 bits."""
    import llama_cpp as api

    path = catalog.CACHE / "smollm2-q4_0.gguf"
    if not path.exists():
        wide, partial = path.with_suffix(".float32"), path.with_suffix(".partial")
        _write_gguf(decoders.REPOSITORIES["smollm2"], wide)
        settings = api.llama_model_quantize_default_params()
        settings.ftype = api.LLAMA_FTYPE_MOSTLY_Q4_0
        status = api.llama_model_quantize(bytes(wide), bytes(partial), ctypes.byref(settings))
        wide.unlink()
        if status:
            raise RuntimeError(f"llama_model_quantize returned {status}")
        partial.replace(path)
    return path


def _write_gguf(repository: str, path: Path) -> None:
    """The weights alone: the prompts are tokens already."""
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(hf_hub_download(repository, "model.safetensors")).items():
        weight = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # It rotates neighbours, and not a head's two halves.
            weight = weight.reshape(-1, 2, size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
