"""The attributes of operators that have no schema in onnx. Their lowerings check their own inputs.

Each attribute has its default, or its type if it has none; `[int]` is a list of integers.
"""

from typing import Any

_WINDOW = {"auto_pad": "NOTSET", "kernel_shape": [int], "pads": [int], "strides": [int]}
_PRODUCT = {"alpha": 1.0, "transA": 0, "transB": 0}
_SCORING = {"num_heads": int, "scale": float, "mask_filter_value": -10000.0, "unidirectional": 0}

_MICROSOFT: dict[str, dict[str, Any]] = {
    "Attention": {
        **_SCORING,
        "do_rotary": 0,
        "past_present_share_buffer": 0,
        "qkv_hidden_sizes": [int],
        "rotary_embedding_dim": 0,
    },
    "BiasGelu": {},
    "DequantizeLinear": {"axis": 1},
    "DynamicQuantizeLSTM": {
        "activation_alpha": [float],
        "activation_beta": [float],
        "activations": [str],
        "clip": float,
        "direction": "forward",
        "hidden_size": int,
        "input_forget": 0,
    },
    "DynamicQuantizeMatMul": {},
    "EmbedLayerNormalization": {"epsilon": 1e-12, "mask_index_type": int},
    "FastGelu": {},
    "FusedConv": {**_WINDOW, "activation": str, "activation_params": [float], "dilations": [int], "group": 1},
    "FusedGemm": {
        **_PRODUCT,
        "activation": str,
        "activation_alpha": float,
        "activation_beta": float,
        "beta": 1.0,
    },
    "FusedMatMul": {**_PRODUCT, "transBatchA": 0, "transBatchB": 0},
    "GatherBlockQuantized": {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    "Gelu": {},
    "GroupQueryAttention": {
        "causal": 1,
        "do_rotary": 0,
        "k_norm_epsilon": float,
        "k_quant_type": "NONE",
        "kv_cache_bit_width": int,
        "kv_num_heads": int,
        "local_window_size": -1,
        "num_heads": int,
        "q_norm_epsilon": float,
        "qk_norm_epsilon": 1e-6,
        "qk_output": 0,
        "rotary_interleaved": 0,
        "scale": float,
        "sliding_window_cache": 0,
        "smooth_softmax": -1,
        "softcap": 0.0,
        "v_quant_type": "NONE",
    },
    "MatMulIntegerToFloat": {},
    "MatMulNBits": {
        "K": int,
        "N": int,
        "accuracy_level": 0,
        "bits": 4,
        "block_size": int,
        "weight_prepacked": 0,
    },
    "MultiHeadAttention": _SCORING,
    "QGemm": _PRODUCT,
    "QLinearAdd": {},
    "QLinearAveragePool": {**_WINDOW, "ceil_mode": 0, "channels_last": 0, "count_include_pad": 0},
    "QLinearConcat": {"axis": int},
    "QLinearGlobalAveragePool": {"channels_last": 0},
    "QLinearLeakyRelu": {"alpha": 0.01},
    "QLinearMul": {},
    "QLinearSigmoid": {},
    "QLinearSoftmax": {"axis": -1, "opset": int},
    "QuantizeLinear": {"axis": 1},
    "QuickGelu": {"alpha": 1.702},
    "RotaryEmbedding": {
        "interleaved": 0,
        "is_packed_batching": 0,
        "num_heads": 0,
        "rotary_embedding_dim": 0,
        "scale": 1.0,
    },
    "SkipLayerNormalization": {"epsilon": 1e-12},
    "SkipSimplifiedLayerNormalization": {"epsilon": 1e-12},
    "Tokenizer": {"mark": 0, "mincharnum": 1, "pad_value": "", "separators": [str], "tokenexp": str},
}

VENDOR_OPERATORS: dict[tuple[str, str], dict[str, Any]] = {
    **{("com.microsoft", op_type): attributes for op_type, attributes in _MICROSOFT.items()},
    ("", "SimplifiedLayerNormalization"): {"axis": -1, "epsilon": 1e-5, "stash_type": 1},
    ("sardonyx", "ArgWhere"): {"dtype": int},
}
