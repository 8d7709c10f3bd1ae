"""Each kind of export, its cache and its batches, against the same network in NumPy."""

import functools
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from samples import tiny_decoders
from samples.tiny_decoders import CONTEXT, KINDS, VOCABULARY, WIDTH

import sardonyx as sx
from sardonyx._generate import decoder

TOKENIZER = tiny_decoders.tokenizer()
PROMPTS = [
    "Once upon a time",
    "A",
    "Once more",
    "B",
    "Twice now",
    "A prompt that is far longer than the rest.",
]
LONG = "".join(map(chr, np.random.default_rng(0).integers(33, 127, 600)))


@functools.cache
def expected(prompt, count=12, long_after=None):
    return TOKENIZER.decode(tiny_decoders.greedy(TOKENIZER.encode(prompt).ids, count, long_after))


def lengths(runs):
    return [len(ids[0]) for ids, _ in runs]


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_text_alone_and_in_a_batch(tiny, kind):
    llm, want = tiny(kind), [expected(prompt) for prompt in PROMPTS]
    assert len(set(want)) == len(want)
    assert [llm.generate(prompt, max_tokens=12) for prompt in PROMPTS] == want
    assert llm.generate_batch(PROMPTS, max_tokens=12) == want
    for prompt in ("On", "Once upon a time", "Other words"):  # Each shares a little with the one before.
        assert llm.generate(prompt, max_tokens=12) == expected(prompt)
    assert llm.generate(LONG, max_tokens=3) == expected(LONG, 3)
    assert llm.generate(LONG[:-20] + "and then", max_tokens=3) == expected(LONG[:-20] + "and then", 3)


def test_a_batch_shares_steps_and_its_rows_leave_when_they_stop(tiny, runs):
    llm, prompts = tiny("genai"), [f"Prompt {n * n}" for n in range(20)]
    options = {
        "max_tokens": 12,
        "temperature": 1.5,
        "seed": 3,
        "stop": list("abcdefgh"),
        "repetition_penalty": 2,
    }
    alone = [llm.generate(prompt, **options) for prompt in prompts]
    assert len({len(text) for text in alone}) > 2
    steps = sum(has_logits for _, has_logits in runs)
    runs.clear()
    assert llm.generate_batch(prompts, **options) == alone
    assert sum(has_logits for _, has_logits in runs) < steps / 3
    assert max(len(ids) for ids, _ in runs) <= 16
    assert llm.generate_batch([]) == []


def test_rows_and_conversations_do_not_share_a_range_of_rounding(tiny, runs):
    llm = tiny("quantized")
    llm.generate_batch(["Once upon a time", "Once upon a mile"], max_tokens=2)
    assert [np.shape(ids) for ids, _ in runs] == [(1, 15), (1, 1), (1, 1)] * 2


def test_a_range_of_rounding_is_found_in_a_loop(tiny, tmp_path):
    assert not tiny()._decoder.mixes_tokens
    model = onnx.load(path := next(tmp_path.rglob("*.onnx")))
    unread = onnx.parser.parse_graph("""g () => () { once = Constant <value = int64 {1}> ()
        steps = Loop (once, "") <body = b (int64 i, bool c) => (bool d, uint8 q) { d = Identity (c)
            f = Cast <to = 1> (i) q, step, zero = DynamicQuantizeLinear (f) }> }""")
    model.graph.node.extend(unread.node)
    onnx.save(model, path)
    assert sx.LanguageModel(tmp_path, threads=1)._decoder.mixes_tokens


@pytest.mark.parametrize("kind", ["optimum", "genai", "merged-causal"])
def test_a_long_prompt_is_read_in_chunks_with_logits_for_its_last_token(tiny, runs, kind):
    tiny(kind).generate(LONG * 2, max_tokens=1)
    assert lengths(runs)[-4:] == [512, 512, 175, 1]
    assert [has_logits for _, has_logits in runs[-4:]] == [False, False, False, True]


@pytest.mark.parametrize("kind", ["optimum", "genai", "merged", "pair"])
def test_the_logits_of_a_prompt_take_no_memory(tmp_path, kind):
    """They would take 40 MB."""
    wide = {"head": np.ones((WIDTH, 20_000), np.float32), "follows": np.zeros((VOCABULARY, 1), np.float32)}
    llm = sx.LanguageModel(tiny_decoders.write(tmp_path, kind, **wide), threads=1, memory_limit=10**7)
    assert llm.generate(LONG[:500], max_tokens=1) == ""


@pytest.mark.parametrize(
    ("name", "declared", "empty", "axes"),
    [
        ("past_key_values.0.key", ("s0", "s1", "s2", "s3"), (1, 3, 0, 8), (0, 2)),
        ("past_key_values.0.key", ("batch_size x num_heads", 8, "past_sequence_length"), (3, 8, 0), (0, 2)),
        ("past_key_values.0.key_value", ("batch_size", "past_sequence_length", 16), (1, 0, 16), (0, 1)),
        ("past_0", (2, "batch_size", 3, "past_seq_len", 8), (2, 1, 3, 0, 8), (1, 3)),
        ("past.0.conv", ("batch_size", 24, 2), (1, 24, 2), (0, None)),
    ],
)
def test_other_layouts_of_a_cache(name, declared, empty, axes):
    config = SimpleNamespace(cache_heads=3, head_size=8)
    part = decoder._part(sx.ValueInfo(name, sx.float16, declared), config)
    assert (part.empty.shape, part.empty.dtype, part.batch_axis, part.token_axis) == (
        empty,
        np.float16,
        *axes,
    )


@pytest.mark.parametrize("kind", ["optimum", "genai", "merged-causal", "merged", "pair"])
def test_a_next_turn_reads_only_what_is_new(tiny, runs, kind):
    llm, messages = tiny(kind), [{"role": "user", "content": LONG[:300]}]
    answer = llm.generate(messages, max_tokens=8)
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Why?"}]
    assert llm._decoder.continues_in_chunks == (kind not in ("merged", "pair"))
    runs.clear()
    second = llm.generate(messages, max_tokens=4)
    # The answer's last token, the end of its turn, the new turn, the start of the next, and three steps.
    assert sum(lengths(runs)) == 1 + 2 + 12 + 11 + 3
    text = "".join(f"<|start|>{m['role']}\n{m['content']}<|end|>\n" for m in messages)
    assert second == expected(text + "<|start|>assistant\n", 4)
    runs.clear()
    assert llm.generate(messages, max_tokens=4) == second
    assert lengths(runs) == [1] * 4


def test_steps_make_no_new_plans(tiny):
    llm = tiny("genai")
    llm.generate("Once upon a time", max_tokens=4)
    lowerings = llm.model.lowerings
    llm.generate("Another one", max_tokens=200)
    assert llm.model.lowerings == lowerings


def test_the_cache_is_made_again_where_longrope_changes_all_positions(tiny):
    config = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 16}
    llm = tiny(files={"config": config}, long_after=16)
    prompts = [LONG[:length] for length in (600, 30, 10, 17, 16, 11)]
    want = [expected(prompt, 9, 16) for prompt in prompts]
    assert [llm.generate(prompt, max_tokens=9) for prompt in prompts] == want
    assert llm.generate_batch(prompts, max_tokens=9) == want


def test_the_context_length(tiny):
    llm = tiny(files={"config": {"max_position_embeddings": 20}})
    assert llm.generate("Once upon a time") == llm.generate("Once upon a time", max_tokens=4)
    assert llm.generate("Once upon a time", max_tokens=0) == ""
    with pytest.raises(
        sx.InputError, match=r"the prompt has 20 tokens, and the model's context length is 20"
    ):
        llm.stream("x" * 20)
    with pytest.raises(sx.InputError, match="over twice the model's context length of 20"):
        llm.stream("x" * 10**7)
    with pytest.raises(sx.InputError, match="context length of 20 tokens, short of max_tokens=5") as raised:
        llm.generate_batch(["Once upon a time", "A"], max_tokens=5)
    assert raised.value.texts == [expected("Once upon a time", 4), expected("A", 5)]


def test_the_models_own_limit_may_lie_past_its_context(tiny):
    llm = tiny(files={"config": {"max_position_embeddings": 20}, "generation_config": {"max_new_tokens": 50}})
    assert llm.generate("Once upon a time") == expected("Once upon a time", 4)


def test_the_last_position_can_be_used(tiny):
    assert len(tiny().generate([5] * (CONTEXT - 2))) == 2


@pytest.mark.parametrize("interrupted_run", range(4))
def test_it_works_after_ctrl_c(tiny, monkeypatch, interrupted_run):
    llm, run, left = tiny(), sx.Model.run, iter(range(interrupted_run, -1, -1))

    def run_and_interrupt(*arguments, **options):
        outputs = run(*arguments, **options)  # It has written behind the cache.
        if next(left, None) == 0:
            raise KeyboardInterrupt
        return outputs

    monkeypatch.setattr(sx.Model, "run", run_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(LONG, max_tokens=3)
    assert llm.generate(LONG, max_tokens=3) == expected(LONG, 3)


def test_streams_and_threads_do_not_disturb_one_another(tiny):
    llm, want = tiny(), [expected(prompt) for prompt in PROMPTS]
    in_turns = zip(*(llm.stream(prompt, max_tokens=12) for prompt in PROMPTS), strict=True)
    assert ["".join(pieces) for pieces in zip(*in_turns, strict=True)] == want
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(functools.partial(llm.generate, max_tokens=12), PROMPTS * 3)) == want * 3


def test_a_pickle(tiny):
    llm, messages = tiny(), [{"role": "user", "content": "Say <|end|>"}]
    want = llm.generate(messages, max_tokens=8)
    assert pickle.loads(pickle.dumps(llm)).generate(messages, max_tokens=8) == want


@pytest.mark.parametrize("kind", ["optimum", "genai"])
def test_the_cuda_simulator(tmp_path, kind):
    llm = sx.LanguageModel(tiny_decoders.write(tmp_path, kind), target="cuda-sim")
    assert llm.model.target.startswith("cuda-sim")
    prompts = ["Once upon", "Once more", "Once again"]
    assert llm.generate_batch(prompts, max_tokens=3) == [expected(prompt, 3) for prompt in prompts]
