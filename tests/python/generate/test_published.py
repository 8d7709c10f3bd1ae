"""Pretrained models, against transformers."""

import re
from pathlib import Path

import pytest
from samples import decoders, tiny_decoders

import sardonyx as sx

PROMPTS = ["The capital of France is", "Once upon a time, 日本", "def fibonacci(n):", "A"]
CHAT = [{"role": "user", "content": "Say hello in Japanese, with an emoji."}]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("distilgpt2", "float32"),
        pytest.param("smollm2", "float32", marks=pytest.mark.large),
        pytest.param("smollm2", "fused", marks=pytest.mark.large),
    ],
)
def test_greedy_text(tmp_path, name, variant):
    import transformers

    llm = sx.LanguageModel(decoders.published_folder(name, variant, tmp_path), threads=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(decoders.REPOSITORIES[name])
    peer = transformers.AutoModelForCausalLM.from_pretrained(decoders.REPOSITORIES[name], dtype="float32")

    def theirs(prompt, **options):
        if isinstance(prompt, str):
            feeds = tokenizer(prompt, return_tensors="pt")
        else:
            feeds = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        tokens = peer.generate(**feeds, max_new_tokens=16, do_sample=False, **options)
        return tokenizer.decode(tokens[0, feeds["input_ids"].shape[1] :], skip_special_tokens=True)

    prompts = list(PROMPTS)
    if llm.chat_template:
        prompts += [
            CHAT,
            [*CHAT, {"role": "assistant", "content": theirs(CHAT)}, {"role": "user", "content": "Why?"}],
        ]
    want = [theirs(prompt) for prompt in prompts]
    assert [llm.generate(prompt, max_tokens=16, temperature=0) for prompt in prompts] == want
    assert llm.generate_batch(prompts, max_tokens=16, temperature=0) == want
    assert llm.generate("A", max_tokens=16, repetition_penalty=1.3) == theirs("A", repetition_penalty=1.3)


def test_the_guide(tmp_path, monkeypatch, capsys):
    """With a tiny model in place of the hub's."""
    page = (Path(__file__).parents[3] / "docs/text-generation.md").read_text()
    monkeypatch.chdir(tiny_decoders.write(tmp_path, "genai", **tiny_decoders.reciting("\nHi!")))
    code, scope = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {}
    exec(re.sub(r"hf://[\w/.-]+", ".", code), scope)
    assert "Hi!" in capsys.readouterr().out
    assert scope["answer"] == "Hi!"
