"""Tiny language models with random weights, as the builder of onnxruntime-genai writes them."""

import contextlib
import os
from pathlib import Path
from types import SimpleNamespace

import onnx

from samples.genai_relatives import RELATIVES, standing_in

VOCABULARY, WINDOW = 96, 8
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LFM = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
LONG_ROPE = {
    "original_max_position_embeddings": 16,
    "rope_parameters": {
        "rope_type": "longrope",
        "type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [2.0] * 8,
    },
}
GEMMA4 = {
    **SLIDING,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 16),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
VISION = {
    **dict.fromkeys(
        ["depth", "num_hidden_layers", "num_heads", "num_attention_heads", "num_key_value_heads"], 1
    ),
    **dict.fromkeys(["hidden_size", "intermediate_size", "head_dim"], 16),
    "out_hidden_size": 64,
}


def sections(**more):
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3], **more}
    }


# By transformers' class. Those that are not ForCausalLM have these settings in their text_config.
ARCHITECTURES = {
    "Ernie4_5ForCausalLM": {},
    "GemmaForCausalLM": {},
    "Gemma2ForCausalLM": SLIDING,
    "Gemma3ForCausalLM": SLIDING,
    "Gemma3ForConditionalGeneration": SLIDING,
    "Gemma4ForConditionalGeneration": {
        **GEMMA4,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "Gemma4UnifiedForConditionalGeneration": GEMMA4,
    "GptOssForCausalLM": SLIDING | EXPERTS,
    "GraniteForCausalLM": {},
    "GraniteMoeHybridForCausalLM": {
        **EXPERTS,
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 64,
        "mamba_n_heads": 4,
    },
    "HunYuanDenseV1ForCausalLM": {},
    "Lfm2ForCausalLM": LFM,
    "Lfm2MoeForCausalLM": {
        **LFM,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "num_dense_layers": 1,
        "moe_intermediate_size": 64,
    },
    "Lfm2VlForConditionalGeneration": LFM,
    "LlamaForCausalLM": {},
    "MistralForCausalLM": {"sliding_window": WINDOW},
    "Mistral3ForConditionalGeneration": {"model_type": "mistral", "sliding_window": None},
    "NemotronForCausalLM": {"head_dim": 32, "hidden_size": 128},
    "OlmoForCausalLM": {},
    "PhiForCausalLM": {"head_dim": 32, "hidden_size": 128},
    "Phi3ForCausalLM": {"original_max_position_embeddings": 128, "sliding_window": WINDOW},
    "Phi3ForCausalLM-longrope": LONG_ROPE,
    "Qwen2ForCausalLM": {},
    "Qwen2_5_VLForConditionalGeneration": sections(),
    "Qwen3ForCausalLM": {},
    "Qwen3VLForConditionalGeneration": sections(mrope_interleaved=True),
    "Qwen3_5ForConditionalGeneration": DELTA | sections(mrope_interleaved=True, partial_rotary_factor=0.25),
    "Qwen3_5MoeForConditionalGeneration": {
        **DELTA,
        **sections(mrope_interleaved=True, partial_rotary_factor=0.25),
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
    "SmolLM3ForCausalLM": {"no_rope_layers": [1, 1]},  # The builder fails on a layer without rotation.
    "WhisperForConditionalGeneration": {
        **dict.fromkeys(
            ["encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"], 2
        ),
        **dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 64),
        "decoder_start_token_id": 1,
    },
}

# These only lend their weights.
LENDERS = {
    "Qwen2ForCausalLM-wide": {"head_dim": 32, "hidden_size": 128},
    "Starcoder2ForCausalLM": {},
}


def add_mxfp4_experts(path):
    """The builder takes gpt-oss's quantized experts from the form in which they were released."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(path)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, depth, rows = tensors[name].shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, depth // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, rows, depth // 32), 122, dtype=torch.uint8)
    save_file(tensors, path, metadata={"format": "pt"})


def as_released(name, config):
    """The builder reads Gemma's settings as they were released, and transformers rearranges them."""
    settings = config.get_text_config().to_dict() | TEXT | ARCHITECTURES[name]
    if name.startswith("Gemma3"):
        settings |= {
            "rope_parameters": settings["rope_parameters"]["full_attention"],
            "rope_local_base_freq": 1e4,
        }
    return SimpleNamespace(**settings | {"architectures": [name], "_name_or_path": config._name_or_path})


def save_checkpoint(name, folder):
    import tokenizers
    import torch
    import transformers

    architecture, settings = (
        getattr(transformers, name.partition("-")[0]),
        TEXT | (ARCHITECTURES | LENDERS)[name],
    )
    if name.startswith("Whisper"):
        settings = {
            key: value for key, value in settings.items() if key in ARCHITECTURES[name] or "token" in key
        }
        settings["vocab_size"] = VOCABULARY
    elif "ForCausalLM" not in name:
        settings = {
            "text_config": settings,
            **({} if name.startswith("Gemma4") else {"vision_config": VISION}),
        }
    torch.manual_seed(0)
    architecture(architecture.config_class(**settings)).save_pretrained(folder)
    if name.startswith("GptOss"):
        add_mxfp4_experts(folder / "model.safetensors")
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)


def build(name, precision, scratch, *options):
    """The folder of the .onnx files. It is kept in SARDONYX_MODEL_CACHE, if that is set."""
    folder = (
        Path(os.environ.get("SARDONYX_MODEL_CACHE", scratch))
        / "genai"
        / "-".join([name, precision, *options])
    )
    if not (folder / "genai_config.json").exists():
        from onnxruntime_genai.models import builder

        checkpoint = scratch / "checkpoint"
        save_checkpoint(RELATIVES[name][0] if name in RELATIVES else name, checkpoint)
        arguments = (None, str(checkpoint), str(folder), precision, "cpu", str(scratch / "cache"))
        parsed = builder.parse_extra_options(*arguments, ["hf_token=false", *options])
        if name.startswith(("Gemma3", "Gemma4")):
            parsed["hf_details"]["hf_config"] = as_released(name, parsed["hf_details"]["hf_config"])
        config = parsed["hf_details"]["hf_config"]
        with standing_in(name, config, checkpoint) if name in RELATIVES else contextlib.nullcontext():
            builder.create_model(*arguments, **parsed)
        if name == "Gemma4ForConditionalGeneration":  # ONNX Runtime has GEGLU experts on CUDA only.
            proto = onnx.load(folder / "model.onnx", load_external_data=False)
            for attribute in (a for node in proto.graph.node for a in node.attribute if a.s == b"geglu"):
                attribute.s = b"swiglu"
            onnx.save(proto, folder / "model.onnx")
    return folder
