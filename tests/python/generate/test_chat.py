"""The chat command."""

import builtins
import io
import os
import subprocess
import sys

import pytest
from samples.tiny_decoders import reciting

import sardonyx as sx
from sardonyx import _cli


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    """Runs it with bytes piped in, or in a terminal with a list of lines."""

    def command(given, *options):
        def typed(_):
            if not given:
                raise EOFError
            return given.pop(0)

        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(given if isinstance(given, bytes) else b""))
        )
        if isinstance(given, list):
            monkeypatch.setattr(builtins, "input", typed)
            for stream in (sys.stdin, sys.stdout):
                monkeypatch.setattr(stream, "isatty", lambda: True)
        monkeypatch.setattr(sys, "argv", ["sardonyx", "chat", str(tmp_path), "--threads=1", *options])
        with pytest.raises(SystemExit) as stop:
            _cli.main()
        return stop.value.code, *capsys.readouterr()

    return command


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("piped", ["Two\nlinés\n".encode(), "Two\r\nlinés\r\n".encode("utf-8-sig")])
def test_piped_input_is_answered_once(tiny, chat, piped):
    options = {
        "max_tokens": 9,
        "temperature": 2,
        "top_k": 20,
        "top_p": 0.9,
        "repetition_penalty": 1.3,
        "seed": 4,
    }
    want = tiny().generate([{"role": "system", "content": "Be brief"}, user("Two\nlinés")], **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert chat(piped, "--system=Be brief", *flags) == (0, want + "\n", "")
    assert chat(piped, "--system=Be brief", *flags, "--stop=é", f"--stop={want[4:]}")[1] == want[:4] + "\n"


def test_a_model_without_a_template_continues_the_text(tiny, chat):
    tiny(files={"tokenizer_config": {"chat_template": None}}, **reciting("abcd"))
    assert chat(b"ab\n") == (0, "cd\n", "")


@pytest.mark.parametrize(
    ("piped", "option", "message"),
    [(b"\n", "--seed=1", "is empty"), (b"\xff", "--seed=1", "UTF-8"), (b"a", "--top-p=2", "from 0 to 1")],
)
def test_bad_input(chat, piped, option, message):
    status, out, error = chat(piped, option)
    assert (status, out) == (2, "")
    assert message in error


def test_a_closed_input_is_an_empty_one(tmp_path):
    command = [sys.executable, "-m", "sardonyx", "chat", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=lambda: os.close(0))
    assert done.returncode == 2
    assert "is empty" in done.stderr


def test_an_output_that_nobody_reads(tiny, tmp_path, monkeypatch):
    tiny()
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-m", "sardonyx", "chat", str(tmp_path), "--threads=1", "--max-tokens=9"]
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as broken:
        assert not subprocess.run(command, input=b"Hello", stdout=broken, stderr=subprocess.PIPE).stderr
    done = subprocess.run(command, input=b"Hello", stderr=subprocess.PIPE, preexec_fn=lambda: os.close(1))
    assert done.returncode == 2
    assert b"output is closed" in done.stderr


def test_a_conversation(tiny, chat, monkeypatch):
    llm, stream, prompts = tiny(), sx.LanguageModel.stream, []

    def interrupted_once(self, prompt, **options):
        prompts.append(prompt)
        for piece in stream(self, prompt, **options):
            yield piece
            if len(prompts) == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(sx.LanguageModel, "stream", interrupted_once)
    status, out, error = chat(["One", "", "x" * 3000, "Two", "/new", "Three"], "--max-tokens=5")
    first = llm.generate([user("One")], max_tokens=1)
    assert prompts[2:] == [
        [user("One"), {"role": "assistant", "content": first}, user("Two")],
        [user("Three")],
    ]
    assert out.split() == [first, *llm.generate_batch(prompts[2:], max_tokens=5)]
    assert status == 0
    assert "context length is 2048" in error


def test_a_terminal_gets_no_control_characters(tiny, chat):
    tiny(**reciting("\n\x1b[2Ja"))
    assert chat(["Hello"])[1].strip() == "[2Ja"


def test_a_character_that_the_locale_lacks(tiny, chat, monkeypatch):
    tiny(**reciting("\né日a"))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", latin := io.TextIOWrapper(io.BytesIO(), "latin-1", write_through=True))
        assert chat(b"Hello")[0] == 0
    assert latin.buffer.getvalue() == "é?a\n".encode("latin-1")
