"""One tiny decoder with a token for each byte, in folders as each exporter writes them, and in NumPy."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|end|>", "<|start|>"]
END, START = range(2)
VOCABULARY, CONTEXT, LAYERS, HEADS, HEAD_SIZE = 258, 2048, 2, 2, 16
WIDTH = HEADS * HEAD_SIZE
TEMPLATE = """{% for message in messages %}
<|start|>{{ message.role }}
{{ message.content }}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% endif %}"""
# merged: the later steps have no causal mask, as when they were traced with one token. pair: in two files.
KINDS = ("optimum", "no-positions", "float16", "int32", "merged", "merged-causal", "pair", "genai")
_PARTS = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


def tokenizer() -> Tokenizer:
    words = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    made = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(SPECIAL_TOKENS)
    return made


def weights() -> dict[str, np.ndarray]:
    """`follows` adds a row to the logits for the last token. It starts by allowing only visible ASCII."""
    generator = np.random.default_rng(0)
    shapes = {"words": (VOCABULARY, WIDTH), "places": (CONTEXT, WIDTH), "head": (WIDTH, VOCABULARY)}
    shapes |= {f"w{side}{layer}": (WIDTH, WIDTH) for layer in range(LAYERS) for side in "qkv"}
    made = {name: generator.standard_normal(shape, np.float32) * 0.4 for name, shape in shapes.items()}
    made["follows"] = np.full((VOCABULARY, VOCABULARY), -1e4, np.float32)
    made["follows"][:, 2:96] = 0
    return made


def greedy(tokens: list[int], count: int, long_after: int | None = None) -> list[int]:
    """In float64, with no cache. Past `long_after` tokens all positions are doubled, as under LongRoPE."""
    w, tokens = {name: np.float64(value) for name, value in weights().items()}, list(tokens)
    for _ in range(count):
        stretch = 2 if len(tokens) > (long_after or CONTEXT) else 1
        x = w["words"][tokens] + w["places"][np.arange(len(tokens)) * stretch]
        for layer in range(LAYERS):
            q, k, v = ((x @ w[f"w{s}{layer}"]).reshape(-1, HEADS, HEAD_SIZE).swapaxes(0, 1) for s in "qkv")
            scores = np.exp(q @ k.swapaxes(1, 2) / HEAD_SIZE**0.5) * np.tri(len(tokens))
            x = x + (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(-1, WIDTH)
        tokens.append(int((x[-1] @ w["head"] + w["follows"][tokens[-1]]).argmax()))
    return tokens[len(tokens) - count :]


def _attention(kind: str, i: int, has_past: bool, is_causal: bool, suffix: str) -> str:
    """From x{i} to y{i}."""
    text, source = "", f"x{i}"
    if kind == "quantized":
        text = f"c{i}, s{i}, z{i} = DynamicQuantizeLinear (x{i})  r{i} = DequantizeLinear (c{i}, s{i}, z{i})"
        source = f"r{i}"
    text += "".join(f" {side}{i} = MatMul ({source}, w{side}{i})" for side in "qkv")
    pasts = [f'"past_key_values.{i}.{part}"' for part in ("key", "value")]
    presents = [f'"present.{i}.{part}{suffix}"' for part in ("key", "value")]
    if kind == "genai":
        return f"""{text} y{i}, {", ".join(presents)} = com.microsoft.GroupQueryAttention
            <num_heads = {HEADS}, kv_num_heads = {HEADS}>
            (q{i}, k{i}, v{i}, {", ".join(pasts)}, ends32, total32)"""
    for side in "qkv":
        text += f""" {side}s{i} = Reshape ({side}{i}, split)
            {side}h{i} = Transpose <perm = [0, 2, 1, 3]> ({side}s{i})"""
    for side, past, present in zip("kv", pasts, presents, strict=True):
        text += f""" {side}n{i} = Cast <to = {10 if kind == "float16" else 1}> ({side}h{i})
            {present} = Concat <axis = 2> ({f"{past}, " * has_past}{side}n{i})
            {side}a{i} = Cast <to = 1> ({present})"""
    return f"""{text} kt{i} = Transpose <perm = [0, 1, 3, 2]> (ka{i})  dot{i} = MatMul (qh{i}, kt{i})
        scaled{i} = Mul (dot{i}, scale)  score{i} = Add (scaled{i}, {"bias" if is_causal else "none"})
        p{i} = Softmax (score{i})  m{i} = MatMul (p{i}, va{i})
        t{i} = Transpose <perm = [0, 2, 1, 3]> (m{i})  y{i} = Reshape (t{i}, merge)"""


def _body(kind: str, has_past: bool, is_causal: bool, long_after: int | None = None, suffix: str = "") -> str:
    text = """fresh = Shape <start = 1> (input_ids)  total = Shape <start = 1> (attention_mask)
        past = Sub (total, fresh)  from = Squeeze (past)  to = Squeeze (total)
        new = Range (from, to, one)  all = Range (zero, to, one)  column = Unsqueeze (new, last)
        allowed = LessOrEqual (all, column)  bias = Where (allowed, none, lowest)"""
    positions = "position_ids" if kind in ("optimum", "float16", "int32", "quantized") else "new"
    if long_after:
        text += f""" limit = Constant <value_int = {long_after}> ()  long = Greater (to, limit)
            twice = Add ({positions}, {positions})  stretched = Where (long, twice, {positions})"""
        positions = "stretched"
    if kind == "genai":
        text += """ seen = ReduceSum <keepdims = 0> (attention_mask, last)  ends = Sub (seen, one)
            ends32 = Cast <to = 6> (ends)  total32 = Cast <to = 6> (to)"""
    text += f" word = Gather (words, input_ids)  place = Gather (places, {positions})  x0 = Add (word, place)"
    for i in range(LAYERS):
        text += f" {_attention(kind, i, has_past, is_causal, suffix)}  x{i + 1} = Add (x{i}, y{i})"
    return f"""{text} own = MatMul (x{LAYERS}, head)  next = Gather (follows, input_ids)
        "logits{suffix}" = Add (own, next)"""


def model(
    kind: str = "optimum", has_past: bool = True, long_after: int | None = None, **changed: np.ndarray
) -> onnx.ModelProto:
    outputs = ["logits", *(f"present.{part}" for part in _PARTS)]

    def listed(suffix: str = "") -> str:
        return ", ".join(f'"{output}{suffix}"' for output in outputs)

    if kind.startswith("merged"):
        later = _body(kind, has_past=True, is_causal=kind == "merged-causal", suffix=".later")
        first = _body(kind, has_past=False, is_causal=True, suffix=".first")
        body = f"""{listed()} = If (use_cache_branch) <
            then_branch = later () => ({listed(".later")}) {{ {later} }},
            else_branch = first () => ({listed(".first")}) {{ {first} }}>"""
    else:
        body = _body(kind, has_past, not (kind == "pair" and has_past), long_after)
    made = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]> tiny () => () {{ {body} }}'
    )
    constants: dict[str, Any] = {
        "zero": 0,
        "one": 1,
        "last": [-1],
        "split": [0, 0, HEADS, -1],
        "merge": [0, 0, -1],
    }
    constants |= {"none": np.float32(0), "lowest": np.float32(-1e9), "scale": np.float32(HEAD_SIZE**-0.5)}
    for name, value in (constants | weights() | changed).items():
        made.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))

    integer = TensorProto.INT32 if kind == "int32" else TensorProto.INT64
    declared = [
        ("input_ids", integer, ["batch", "sequence"]),
        ("attention_mask", integer, ["batch", "total"]),
    ]
    if "position_ids" in body:
        declared.append(("position_ids", integer, ["batch", "sequence"]))
    if "use_cache_branch" in body:
        declared.append(("use_cache_branch", TensorProto.BOOL, [1]))
    dtype = TensorProto.FLOAT16 if kind == "float16" else TensorProto.FLOAT
    shape = ["batch_size", HEADS, "past_sequence_length", "kv_cache_dim" if kind == "genai" else HEAD_SIZE]
    declared += [(f"past_key_values.{part}", dtype, shape) for part in _PARTS if has_past]
    made.graph.input.extend(helper.make_tensor_value_info(*each) for each in declared)
    made.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    return made


def write(folder: Path, kind: str = "optimum", **options: Any) -> Path:
    """`options` are those of `model`."""
    name = {"merged": "onnx/decoder_model_merged", "pair": "decoder_with_past_model"}.get(kind, "model")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model(kind, **options), folder / f"{name}.onnx")
    if kind == "pair":
        onnx.save(model(kind, has_past=False, **options), folder / "decoder_model.onnx")
    tokenizer().save(str(folder / "tokenizer.json"))
    files: dict[str, Any] = {"tokenizer_config": {"eos_token": "<|end|>", "chat_template": TEMPLATE}}
    if kind == "genai":
        (folder / "chat_template.jinja").write_text(files["tokenizer_config"].pop("chat_template"))
        decoder = {"filename": "model.onnx", "head_size": HEAD_SIZE, "num_key_value_heads": HEADS}
        files["genai_config"] = {
            "model": {"context_length": CONTEXT, "eos_token_id": END, "decoder": decoder},
            "search": {"do_sample": False, "temperature": None, "top_k": 50},
        }
    else:
        files["config"] = {"max_position_embeddings": CONTEXT, "eos_token_id": END}
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return folder


def reciting(text: str) -> dict[str, np.ndarray]:
    """Weights with which each byte of `text` is followed by the next, and the last by the end token."""
    tokens = [*tokenizer().encode(text).ids, END]
    assert len(set(tokens)) == len(tokens)
    follows = np.zeros((VOCABULARY, VOCABULARY), np.float32)
    follows[tokens[:-1], tokens[1:]] = 1e4
    return {"follows": follows}
