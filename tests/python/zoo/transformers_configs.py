"""Shrinks a transformers configuration by the names of its fields. A head keeps its size."""

import re

from transformers import PreTrainedConfig

VOCABULARY = 256
FEED_FORWARD = 128
EXPERTS = 4
WINDOW = 16  # Shorter than the inputs, so that it matters.
POSITIONS = 4096

HIDDEN = r"hidden_size|d_model|n_embd|embed_dim|hidden_dim|emb_dim|dim|width"
HEADS = r"((num_)?(\w*(en|de)coder|text)_)?(num_|n_)?(attention_|attn_)?heads?"
LAYERS = (
    r"(?!.*(shared|kv|mtp|nextn|every|feat|conv|mlp|pos|dense|feature))(\w+_)?(layers|n_layer|depth|blocks)"
)
WIDTHS = (
    r"(?!.*(head|image|patch|vocab|window|chunk|kernel|position|rank|mel|d_kv))"
    r".*(size|dim|width|d_model|embd|channels)"
)


def tree(config):
    """The configuration and those inside it, the language model's first."""
    inner = [value for value in vars(config).values() if isinstance(value, PreTrainedConfig)]
    inner.sort(key=lambda value: not hasattr(value, "vocab_size"))
    return [config, *(each for value in inner for each in tree(value))]


def numbers(config, pattern):
    fields = vars(config).items()
    return {name: value for name, value in fields if type(value) is int and re.fullmatch(pattern, name)}


def shrink(config, narrow):
    for part in tree(config):
        _complete(part)
    if narrow:
        _narrow(tree(config))
    for part in tree(config):
        _drop_layers(part)
        _shrink_vocabulary(part)
        _limit(part, r".*(intermediate|ffn|d_ff|_inner|mlp_dim|feed_?forward|ff_dim).*", FEED_FORWARD)
        _limit(part, r".*(experts?_per_tok|top_?k_experts|moe_top_?k|moe_k|selected_experts).*", 2)
        _limit(part, r"(?!.*shared).*(experts|expert_num)", EXPERTS)
        _limit(part, r"n_group|topk_group", 1)
        _limit(part, r".*lora_rank|num_filters|n_filters", 32)
        _limit(
            part, r"sliding_window(_size)?|attention_chunk_size|local_attention|(mamba_)?chunk_size", WINDOW
        )
        _limit(part, r"max_position_embeddings|n_positions|max_seq_len", POSITIONS)
        _limit(part, r"max_source_positions|num_queries", 50)
        _limit(part, r"num_frames", 4)
        _shrink_images(part)
        vars(part)["use_cache"] = False
    return config


def _complete(config):
    """Some defaults leave out what their model needs."""
    fields = vars(config)
    if len(numbers(config, "hidden_size|num_attention_heads")) == 2:
        heads = fields["num_attention_heads"]
        usual = {"num_key_value_heads": heads, "head_dim": fields["hidden_size"] // heads}
        usual |= {"num_experts_per_tok": 2, "n_routed_experts": EXPERTS, "n_shared_experts": 1}
        fields.update({name: value for name, value in usual.items() if fields.get(name, 0) is None})


def _limit(config, pattern, most):
    vars(config).update({name: min(value, most) for name, value in numbers(config, pattern).items()})


def _narrow(parts):
    """Leaves two heads, or four where they share keys. Widths that were equal stay so, across the parts."""
    widths = {}
    for part in parts:
        hidden, heads = numbers(part, HIDDEN), numbers(part, HEADS)
        if not hidden:
            continue
        width = hidden.get("hidden_size") or max(hidden.values())
        if not heads:
            if not any(isinstance(value, list | tuple) and width in value for value in vars(part).values()):
                widths.setdefault(width, min(width, 128))
            continue
        count = max(heads.values())
        shared = numbers(part, r".*(key_value|kv)_heads?|kv_n_heads")
        kept = min(count, 4 if any(1 < value < count for value in shared.values()) else 2)
        new = widths.setdefault(width, kept * (width // count if width % count == 0 else 64))
        for name, value in numbers(
            part, r"(?!.*(d|per|dim)_head$).*heads?|(mamba_)?n_groups|mamba_d_ssm"
        ).items():
            scaled = kept if value == count else value * new // width
            vars(part)[name] = max(scaled, min(value, 2 if kept == 4 and name in shared else 1))
    for part in parts:
        vars(part).update({name: widths.get(value, value) for name, value in numbers(part, WIDTHS).items()})
        _limit(part, r"decoder_hidden_size|fusion_hidden_size", 256)
        for name in ("hidden_sizes", "encoder_in_channels", "neck_hidden_sizes"):
            stages = vars(part).get(name)
            if isinstance(stages, list | tuple) and max(stages, default=0) >= 2048:
                vars(part)[name] = [width // 8 for width in stages]


def _drop_layers(config):
    """Keeps two layers, or one of each kind."""
    fields = vars(config)
    for name, count in numbers(config, LAYERS).items():
        if count <= 2:
            continue
        lists = [
            key for key, value in fields.items() if isinstance(value, list | tuple) and len(value) == count
        ]
        lists = [key for key in lists if count > 4 or "layer" in key]
        kinds = [
            [fields[key][layer] for key in lists if len(set(map(str, fields[key]))) < 5]
            for layer in range(count)
        ]
        kept = sorted({kinds.index(kind) for kind in kinds})[:4]
        kept = kept if len(kept) > 1 else [0, 1]
        fields[name] = len(kept)
        for key in lists:
            fields[key] = [fields[key][layer] for layer in kept]
        if fields.get("stage_names") and fields.get("_out_indices") and len(fields["stage_names"]) >= count:
            fields[name] = count  # A backbone's layers are read by number.
    for name, value in fields.items():
        if re.fullmatch(r"depths|\w+_depths|depth|block_sizes|num_block_repeats", name) and isinstance(
            value, list | tuple
        ):
            # Windows shift in every second block.
            fields[name] = [min(depth, 2 if "window_size" in fields else 1) for depth in value]
    _limit(config, r"first_k_dense_replace|num_dense_layers|moe_layer_start_index", 1)
    _limit(config, r"num_kv_shared_layers|attn_layer_offset", 0)


def _shrink_vocabulary(config):
    """Special tokens keep clear of those that are drawn, which are in the lower half."""
    for name, value in numbers(config, r".*(token_id|token_index|_token|pad_index)").items():
        if value >= VOCABULARY // 2:
            vars(config)[name] = VOCABULARY // 2 + value % (VOCABULARY // 2)
    _limit(config, r".*vocab_size.*", VOCABULARY)


def _shrink_images(config):
    _limit(config, "image_size", 256)
    sizes = numbers(config, r"image_size|patch_size")
    if len(sizes) == 2 and sizes["patch_size"] >= 8:
        vars(config)["image_size"] = min(sizes["image_size"], 8 * sizes["patch_size"])
