"""Architectures whose code is not in transformers. The builder writes each from the weights of a relative."""

import contextlib
from unittest import mock

SMALL = {
    "hidden_act": "gegelu",
    "gegelu_limit": 0.5,
    "mup_embedding_multiplier": 10.0,
    "mup_width_multiplier": 8.0,
    "mup_use_scaling": True,
    "mup_attn_multiplier": 1.0,
    "dense_attention_every_n_layers": 2,
    "blocksparse_block_size": 16,
    "blocksparse_triton_kernel_block_size": 16,
    "blocksparse_num_local_blocks": 1,
    "blocksparse_vert_stride": 2,
    "dummy_token_indices": [],
    "original_max_position_embeddings": 128,
}


def with_packed_projections(model):
    import torch

    for layer in model.model.layers:
        layer.self_attn.query_key_value = torch.nn.Linear(64, 128)
        layer.mlp.up_proj, layer.mlp.down_proj = torch.nn.Linear(64, 128), torch.nn.Linear(64, 64)
    return model


def with_vision_adapters(model):
    import peft

    targets = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]
    config = peft.LoraConfig(r=32, target_modules=targets, init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model, "vision")


# The relative, further settings for the builder, and what gives it the modules that the builder expects.
# PhiMoE is absent: the builder takes it only with LongRoPE, and then refuses that.
RELATIVES = {
    "ChatGLMModel": ("Qwen2ForCausalLM-wide", {}, None),
    "InternLM2ForCausalLM": ("LlamaForCausalLM", {}, None),
    "Lfm2AudioForConditionalGeneration": ("Lfm2ForCausalLM", {}, None),
    "Phi3SmallForCausalLM": ("Starcoder2ForCausalLM", SMALL, with_packed_projections),
    "Phi3VForCausalLM": ("Phi3ForCausalLM-longrope", {}, None),
    "Phi4MMForCausalLM": ("Phi3ForCausalLM-longrope", {}, with_vision_adapters),
    "VideoChatFlashQwenForCausalLM": ("Qwen2ForCausalLM", {}, None),
}


@contextlib.contextmanager
def standing_in(name, config, checkpoint):
    """While it lasts, the builder takes the relative's checkpoint for one of this architecture."""
    import transformers
    from safetensors.torch import load_file, save_file

    _, settings, rearrange = RELATIVES[name]
    config.update(settings | {"architectures": [name]})
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    if name.startswith("Lfm2Audio"):
        path = checkpoint / "model.safetensors"
        save_file({key.replace("model.", "lfm.", 1): value for key, value in load_file(path).items()}, path)
    weights = rearrange(model) if rearrange else model
    with mock.patch.object(transformers.AutoModelForCausalLM, "from_pretrained", return_value=weights):
        yield
