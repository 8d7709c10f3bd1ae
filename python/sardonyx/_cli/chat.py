"""`sardonyx chat`: talk to a language model."""

import contextlib
import io
import re
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from sardonyx._cli import options
from sardonyx._errors import InputError
from sardonyx._generate.language_model import LanguageModel, Prompt
from sardonyx._generate.sampling import Options, Sampling

# A terminal would obey these.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(
    model: Annotated[str, typer.Argument(help="A folder, or hf://organization/repository.")],
    file: Annotated[str | None, typer.Option(help="Which of several ONNX files to run.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in an answer.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample among this many tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample within this much probability.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, discourages repeats.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text. May be repeated.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    precision: options.Precision = None,
    matmul_precision: options.MatmulPrecision = None,
) -> None:
    """Chat with a language model, or answer piped input once. Sampling defaults to the model's own."""
    sampling = Options(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        stop=stop,
        seed=seed,
    )
    Sampling().updated(sampling)  # Refuses a wrong option before the download.
    if sys.stdout is None:
        raise InputError("the standard output is closed, so no answer can be shown.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the locale cannot.
    question = None if sys.stdin and sys.stdin.isatty() else _piped_text()
    llm = LanguageModel(
        model, file, target=target, threads=threads, precision=precision, matmul_precision=matmul_precision
    )
    if system is not None and llm.chat_template is None:
        raise InputError("--system needs a chat template, and this model has none.")
    opening = [] if system is None else [{"role": "system", "content": system}]
    if question is None:
        _converse(llm, opening, sampling)
    else:
        _show(llm.stream(_prompt(llm, opening, question), **sampling), [])


def _piped_text() -> str:
    try:
        piped = sys.stdin.buffer.read() if sys.stdin else b""  # None if it is closed.
        text = piped.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"the input must be in UTF-8: {error}") from None
    if not text.strip():
        raise InputError("the input is empty. Pipe a question in, or run this in a terminal.")
    return text


def _prompt(llm: LanguageModel, history: list[dict[str, str]], text: str) -> Prompt:
    return text if llm.chat_template is None else [*history, {"role": "user", "content": text}]


def _show(pieces: Iterable[str], shown: list[str]) -> None:
    try:
        for piece in pieces:
            shown.append(piece)
            print(_CONTROL_CHARACTERS.sub("", piece) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        print()


def _converse(llm: LanguageModel, opening: list[dict[str, str]], sampling: Options) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing)
    if llm.chat_template is None:
        print("This model has no chat template, so it continues each text that you type.", file=sys.stderr)
    print("Ctrl-C stops an answer, /new starts afresh, and Ctrl-D leaves.", file=sys.stderr)
    history = list(opening)
    while True:
        text, answer = "", list[str]()
        try:
            text = input("> ")
            if text.strip() == "/new":
                history = list(opening)
            elif text.strip():
                _show(llm.stream(_prompt(llm, history, text), **sampling), answer)
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            print()
        except InputError as error:
            print(f"InputError: {error} /new starts afresh.", file=sys.stderr)
        if answer:
            history += [{"role": "user", "content": text}, {"role": "assistant", "content": "".join(answer)}]
