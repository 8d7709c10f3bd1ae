"""A Llama-style model in ONNX Runtime's own operators, as most recent files on the hub are: with
GroupQueryAttention, and with each residual sum inside the normalization that follows it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_POSITIONS = 2048
_BLOCK = 32


@dataclass
class Sizes:
    layers: int
    width: int
    hidden: int
    heads: int
    groups: int
    head: int
    vocabulary: int
    epsilon: float = 1e-5


def write(repository: str, path: Path) -> None:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    config, weights = model.config, model.state_dict()
    sizes = Sizes(
        config.num_hidden_layers,
        config.hidden_size,
        config.intermediate_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        config.head_dim,
        config.vocab_size,
        config.rms_norm_eps,
    )
    frequencies = model.model.rotary_emb.inv_freq.numpy()
    built = _build(sizes, lambda name, *_: weights[f"{name}.weight"].numpy(), frequencies, np.float32)
    path.write_bytes(built.SerializeToString())


def with_random_weights(sizes: Sizes, dtype: Any, four_bits: bool) -> onnx.ModelProto:
    random = np.random.default_rng(0)

    def weight(_: str, *shape: int) -> Any:
        if len(shape) == 1:
            return random.uniform(0.5, 1.5, shape)
        levels = (np.arange(-127.5, 128) / 74 / np.sqrt(shape[1])).astype(dtype)
        return levels[random.integers(0, 256, shape, np.uint8)]

    def codes(columns: int, depth: int) -> list[Any]:
        blocks = (columns, depth // _BLOCK)
        scales = random.uniform(0.1, 0.3, blocks) / np.sqrt(depth)
        return [random.integers(0, 256, (*blocks, _BLOCK // 2), np.uint8), scales.astype(dtype)]

    frequencies = 1e4 ** -(np.arange(0, sizes.head, 2) / sizes.head)
    return _build(sizes, weight, frequencies, dtype, codes if four_bits else None)


def feeds_for(sizes: Sizes, tokens: Any, past: dict[str, Any] | None, dtype: Any) -> dict[str, Any]:
    """`past` is the results of the step before."""
    names = [f"{index}.{part}" for index in range(sizes.layers) for part in ("key", "value")]
    empty = np.zeros((len(tokens), sizes.groups, 0, sizes.head), dtype)
    caches = {f"past_key_values.{name}": past[f"present.{name}"] if past else empty for name in names}
    seen = caches["past_key_values.0.key"].shape[2]
    total = seen + tokens.shape[1]
    return caches | {
        "input_ids": tokens,
        "attention_mask": np.ones((len(tokens), total), np.int64),
        "position_ids": np.tile(np.arange(seen, total), (len(tokens), 1)),
    }


def _build(
    sizes: Sizes,
    weight: Callable[..., Any],
    frequencies: Any,
    dtype: Any,
    codes: Callable[[int, int], Any] | None = None,
) -> onnx.ModelProto:
    """`weight` takes transformers' name and a shape. `codes` gives MatMulNBits's codes and scales instead."""
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(onnx.GraphProto(name="llama"), ir_version=8, opset_imports=opsets)
    nodes, weights, numbers = model.graph.node, model.graph.initializer, itertools.count()

    def constant(array: Any) -> str:
        array = array.astype(dtype, copy=False) if array.dtype.kind == "f" else array
        weights.append(numpy_helper.from_array(array, f"weight.{next(numbers)}"))
        return str(weights[-1].name)

    def add(op_type: str, *inputs: str, outputs: list[str] | None = None, **attributes: Any) -> str:
        name = f"{op_type}.{next(numbers)}"
        nodes.append(helper.make_node(op_type, inputs, outputs or [name], name, **attributes))
        return str(nodes[-1].output[0])

    def project(x: str, layer: str, columns: int, depth: int, outputs: list[str] | None = None) -> str:
        if not codes:
            return add("MatMul", x, constant(weight(layer, columns, depth).T), outputs=outputs)
        form = {"K": depth, "N": columns, "bits": 4, "block_size": _BLOCK, "domain": "com.microsoft"}
        return add("MatMulNBits", x, *map(constant, codes(columns, depth)), outputs=outputs, **form)

    def add_and_normalize(x: str, skip: str, layer: str) -> tuple[str, str]:
        normalized, total = f"normalized.{next(numbers)}", f"sum.{next(numbers)}"
        add(
            "SkipSimplifiedLayerNormalization",
            x,
            skip,
            constant(weight(layer, width)),
            outputs=[normalized, "", "", total],
            domain="com.microsoft",
            epsilon=sizes.epsilon,
        )
        return normalized, total

    width, hidden = sizes.width, sizes.hidden
    angles = np.outer(np.arange(_POSITIONS), frequencies)
    tables = [constant(wave(angles)) for wave in (np.cos, np.sin)]
    one = constant(np.int64([1]))
    seen = add(
        "Cast", add("Sub", add("ReduceSum", "attention_mask", one, keepdims=0), one), to=TensorProto.INT32
    )
    total = add("Gather", add("Shape", "attention_mask"), constant(np.array(1)))
    total = add("Cast", total, to=TensorProto.INT32)

    layers = [f"model.layers.{index}" for index in range(sizes.layers)]
    norms = [f"{layer}.input_layernorm" for layer in layers] + ["model.norm"]
    parts = [f"{index}.{part}" for index in range(sizes.layers) for part in ("key", "value")]
    residual = add("Gather", constant(weight("model.embed_tokens", sizes.vocabulary, width)), "input_ids")
    x = add(
        "SimplifiedLayerNormalization", residual, constant(weight(norms[0], width)), epsilon=sizes.epsilon
    )
    for index, layer in enumerate(layers):
        own = parts[2 * index : 2 * index + 2]
        sides = {"q": sizes.heads, "k": sizes.groups, "v": sizes.groups}
        attended = add(
            "GroupQueryAttention",
            *(
                project(x, f"{layer}.self_attn.{side}_proj", heads * sizes.head, width)
                for side, heads in sides.items()
            ),
            *(f"past_key_values.{part}" for part in own),
            seen,
            total,
            *tables,
            outputs=[f"attended.{index}", *(f"present.{part}" for part in own)],
            domain="com.microsoft",
            num_heads=sizes.heads,
            kv_num_heads=sizes.groups,
            do_rotary=1,
        )
        attended = project(attended, f"{layer}.self_attn.o_proj", width, sizes.heads * sizes.head)
        x, residual = add_and_normalize(residual, attended, f"{layer}.post_attention_layernorm")
        gate = project(x, f"{layer}.mlp.gate_proj", hidden, width)
        gated = add(
            "Mul", add("Mul", gate, add("Sigmoid", gate)), project(x, f"{layer}.mlp.up_proj", hidden, width)
        )
        x, residual = add_and_normalize(
            residual, project(gated, f"{layer}.mlp.down_proj", width, hidden), norms[index + 1]
        )
    project(x, "lm_head", sizes.vocabulary, width, ["logits"])

    floats = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def caches(prefix: str, tokens: str) -> list[Any]:
        shape = ["batch", sizes.groups, tokens, sizes.head]
        return [helper.make_tensor_value_info(f"{prefix}.{part}", floats, shape) for part in parts]

    for name, tokens in (("input_ids", "length"), ("attention_mask", "total"), ("position_ids", "length")):
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", tokens]))
    model.graph.input.extend(caches("past_key_values", "past"))
    logits = helper.make_tensor_value_info("logits", floats, ["batch", "length", sizes.vocabulary])
    model.graph.output.extend([logits, *caches("present", "total")])
    return model
