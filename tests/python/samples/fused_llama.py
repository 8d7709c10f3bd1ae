"""A Llama-style model in ONNX Runtime's own operators, as most recent files on the hub are: with
GroupQueryAttention, and with each residual sum inside the normalization that follows it."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

_POSITIONS = 2048


def write(repository: str, path: Path) -> None:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    config, body = model.config, model.model
    nodes, weights, numbers = [], [], itertools.count()

    def constant(array: Any) -> str:
        array = array.detach().numpy() if isinstance(array, torch.Tensor) else array
        weights.append(numpy_helper.from_array(array, f"weight.{next(numbers)}"))
        return str(weights[-1].name)

    def add(op_type: str, *inputs: str, outputs: list[str] | None = None, **attributes: Any) -> str:
        name = f"{op_type}.{next(numbers)}"
        nodes.append(helper.make_node(op_type, inputs, outputs or [name], name, **attributes))
        return str(nodes[-1].output[0])

    def project(x: str, layer: Any, outputs: list[str] | None = None) -> str:
        return add("MatMul", x, constant(layer.weight.T), outputs=outputs)

    def add_and_normalize(x: str, skip: str, layer: Any) -> tuple[str, str]:
        normalized, total = f"normalized.{next(numbers)}", f"sum.{next(numbers)}"
        add(
            "SkipSimplifiedLayerNormalization",
            x,
            skip,
            constant(layer.weight),
            outputs=[normalized, "", "", total],
            domain="com.microsoft",
            epsilon=config.rms_norm_eps,
        )
        return normalized, total

    angles = np.outer(np.arange(_POSITIONS), body.rotary_emb.inv_freq.numpy())
    tables = [constant(np.float32(wave(angles))) for wave in (np.cos, np.sin)]
    one = constant(np.int64([1]))
    seen = add(
        "Cast", add("Sub", add("ReduceSum", "attention_mask", one, keepdims=0), one), to=TensorProto.INT32
    )
    total = add("Gather", add("Shape", "attention_mask"), constant(np.array(1)))
    total = add("Cast", total, to=TensorProto.INT32)

    residual = add("Gather", constant(body.embed_tokens.weight), "input_ids")
    first_scale = constant(body.layers[0].input_layernorm.weight)
    x = add("SimplifiedLayerNormalization", residual, first_scale, epsilon=config.rms_norm_eps)
    parts = [f"{index}.{part}" for index in range(len(body.layers)) for part in ("key", "value")]
    next_norms = [layer.input_layernorm for layer in body.layers[1:]] + [body.norm]
    for index, (layer, next_norm) in enumerate(zip(body.layers, next_norms, strict=True)):
        attention, mlp, own = layer.self_attn, layer.mlp, parts[2 * index : 2 * index + 2]
        attended = add(
            "GroupQueryAttention",
            *(project(x, side) for side in (attention.q_proj, attention.k_proj, attention.v_proj)),
            *(f"past_key_values.{part}" for part in own),
            seen,
            total,
            *tables,
            outputs=[f"attended.{index}", *(f"present.{part}" for part in own)],
            domain="com.microsoft",
            num_heads=config.num_attention_heads,
            kv_num_heads=config.num_key_value_heads,
            do_rotary=1,
        )
        x, residual = add_and_normalize(
            residual, project(attended, attention.o_proj), layer.post_attention_layernorm
        )
        gate = project(x, mlp.gate_proj)
        gated = add("Mul", add("Mul", gate, add("Sigmoid", gate)), project(x, mlp.up_proj))
        x, residual = add_and_normalize(residual, project(gated, mlp.down_proj), next_norm)
    project(x, model.lm_head, ["logits"])

    def caches(prefix: str, tokens: str) -> list[Any]:
        shape = ["batch", config.num_key_value_heads, tokens, config.head_dim]
        return [helper.make_tensor_value_info(f"{prefix}.{part}", TensorProto.FLOAT, shape) for part in parts]

    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", tokens])
        for name, tokens in (("input_ids", "length"), ("attention_mask", "total"), ("position_ids", "length"))
    ]
    logits = helper.make_tensor_value_info(
        "logits", TensorProto.FLOAT, ["batch", "length", config.vocab_size]
    )
    graph = helper.make_graph(
        nodes,
        "llama",
        inputs + caches("past_key_values", "past"),
        [logits, *caches("present", "total")],
        weights,
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    path.write_bytes(helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString())
