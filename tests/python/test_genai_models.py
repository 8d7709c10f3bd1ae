"""What the builder of onnxruntime-genai writes gives ONNX Runtime's logits, over a prompt and 20 steps."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from samples import genai

import sardonyx as sx
import sardonyx.ort

pytestmark = [pytest.mark.heavy, pytest.mark.large]

PROMPT, STEPS = 11, 20
# Whether past and present are one buffer, where the file allows only one way.
BINDINGS = {"WhisperForConditionalGeneration": [False], "Phi3SmallForCausalLM": [True]}


def first_state(value, layers, head_size, is_bound):
    """A sliding window cache has a fixed size, and a bound one has room for every token."""
    slides = any(
        a.name == "sliding_window_cache"
        for node in layers
        if value.name in node.input
        for a in node.attribute
    )
    slots = genai.WINDOW + 3 if slides else PROMPT + STEPS if is_bound else 0
    shape = [
        1,
        *(dim if isinstance(dim, int) else head_size if "dim" in dim else slots for dim in value.shape[1:]),
    ]
    return np.zeros(shape, np.int8 if "int8" in value.type else np.float32)


def step_feeds(session, start, end):
    tokens = np.random.default_rng(start).integers(3, genai.VOCABULARY, (1, end - start))
    feeds = {}
    for value in session.get_inputs():
        if value.name == "input_ids":
            feeds[value.name] = tokens.astype(np.int32 if "int32" in value.type else np.int64)
        elif value.name == "inputs_embeds":
            feeds[value.name] = np.sin(tokens[..., None] * np.arange(value.shape[2]), dtype=np.float32)
        elif value.name == "attention_mask":
            feeds[value.name] = np.ones((1, end), np.int64)
        elif value.name == "position_ids":
            feeds[value.name] = np.tile(np.arange(start, end), (3, 1, 1) if len(value.shape) == 3 else (1, 1))
    return feeds


def logits_of(module, folder, is_bound):
    path = next(path for name in ("model", "decoder") if (path := folder / f"{name}.onnx").exists())
    session, wrap = module.InferenceSession(path), module.OrtValue.ortvalue_from_numpy
    pasts = [value for value in session.get_inputs() if value.name.startswith("past")]
    presents = [value.name for value in session.get_outputs() if value.name.startswith("present")]
    state = {}
    if (folder / "encoder.onnx").exists():
        encoder = module.InferenceSession(folder / "encoder.onnx")
        audio = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)
        for value, result in zip(
            encoder.get_outputs(), encoder.run(None, {"audio_features": audio}), strict=True
        ):
            if "cross" in value.name:
                state[value.name.replace("present", "past")] = wrap(result)
    pasts = [value for value in pasts if value.name not in state]
    layers = onnx.load(path, load_external_data=False).graph.node
    head_size = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["head_size"]
    # ONNX Runtime's results do not keep alive the arrays that they are bound to.
    arrays = {value.name: first_state(value, layers, head_size, is_bound) for value in pasts}
    state |= {value.name: wrap(arrays[value.name]) for value in pasts}

    logits = []
    for start, end in [(0, PROMPT), *((at, at + 1) for at in range(PROMPT, PROMPT + STEPS))]:
        binding = session.io_binding()
        for name, feed in step_feeds(session, start, end).items():
            binding.bind_cpu_input(name, feed)
        for name, feed in state.items():
            binding.bind_ortvalue_input(name, feed)
        binding.bind_output("logits")
        for past, present in zip(pasts, presents, strict=True):
            is_shared = is_bound and past.name.endswith((".key", ".value"))
            binding.bind_ortvalue_output(present, state[past.name]) if is_shared else binding.bind_output(
                present
            )
        session.run_with_iobinding(binding)
        first, *others = binding.get_outputs()
        logits.append(first.numpy().copy())
        state |= {past.name: value for past, value in zip(pasts, others, strict=True)}
    return np.concatenate(logits, axis=1)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
@pytest.mark.parametrize("name", [*genai.ARCHITECTURES, *genai.RELATIVES])
def test_logits(name, precision, tmp_path):
    # At its default level the builder lets activations be rounded to 8 bits, where a last bit can tip a code.
    folder = genai.build(name, precision, tmp_path, *(["accuracy_level=1"] if precision == "int4" else []))
    for is_bound in BINDINGS.get(name, (False, True)):
        got, want = (logits_of(module, folder, is_bound) for module in (sardonyx.ort, onnxruntime))
        assert want.std() > 0.01
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * abs(want).max())


@pytest.mark.parametrize("name", ["Gemma2ForCausalLM", "GptOssForCausalLM", "Phi3ForCausalLM-longrope"])
def test_a_cache_that_slides_or_is_rotated_anew_gives_what_reading_all_again_does(name, tmp_path):
    folder = genai.build(name, "fp32", tmp_path)
    llm, session = sx.LanguageModel(folder), onnxruntime.InferenceSession(folder / "model.onnx")
    llm.end_tokens = set()
    layers = onnx.load(folder / "model.onnx", load_external_data=False).graph.node
    pasts = [value for value in session.get_inputs() if value.name.startswith("past")]

    def greedy(tokens, count):
        for _ in range(count):
            feeds = {value.name: first_state(value, layers, 16, False) for value in pasts}
            feeds |= step_feeds(session, 0, len(tokens)) | {"input_ids": np.array([tokens])}
            tokens = [*tokens, int(session.run(["logits"], feeds)[0][0, -1].argmax())]
        return tokens

    text = np.random.default_rng(0).integers(3, 60, 30).tolist()
    replies = [llm._reply(text[:length], llm._sampling({"max_tokens": 9})) for length in (30, 12, 3, 14)]
    for together in (replies[:1], replies[1:2], replies[2:]):
        list(llm._pieces(together, None))
    assert [reply.tokens for reply in replies] == [greedy(text[:length], 9) for length in (30, 12, 3, 14)]
