"""The `sardonyx` command. Exit status: 0 good, 1 a check failed, 2 bad input or usage."""

import io
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from sardonyx._cli.bench import bench
from sardonyx._cli.chat import chat
from sardonyx._cli.conformance import conformance
from sardonyx._cli.convert import convert
from sardonyx._cli.inspect import inspect
from sardonyx._cli.run import run
from sardonyx._cli.targets import targets
from sardonyx._cli.verify import verify
from sardonyx._errors import Error

_EXAMPLES: dict[Callable[..., None], list[str]] = {
    run: ["run", "run model.onnx --input x=x.npy --output out.npz", "run model.onnx --dim batch=4"],
    chat: ["chat hf://HuggingFaceTB/SmolLM2-135M-Instruct", "chat folder --temperature 0 < question.txt"],
    bench: ["bench model.onnx --against onnxruntime,openvino", "bench model.onnx --profile trace.json"],
    verify: [
        "verify model.onnx --against onnxruntime",
        "verify model.onnx --precision float16 --against float64",
        "verify int8.onnx --original model.onnx",
    ],
    convert: [
        "convert model.onnx half.onnx --to float16",
        "convert model.onnx small.onnx --to int8 --data samples.npz --tolerance 0.05 --html report.html",
    ],
    conformance: [
        "conformance -k resize",
        "conformance --random 1000 --target openvino --save-failures failures",
        "conformance --matrix --target cpu,onnxruntime --html report.html",
    ],
    inspect: ["inspect model.onnx --json"],
    targets: ["targets"],
}

app = typer.Typer(
    help="Run, time, check and convert ONNX models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command, _lines in _EXAMPLES.items():
    app.command(epilog="\n\n".join(["Examples:", *(f"sardonyx {line}" for line in _lines)]))(_command)


@app.callback(invoke_without_command=True)
def _start(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        typer.echo(f"sardonyx {metadata.version('sardonyx')}")
        raise typer.Exit


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal may lack the characters of a name or a plot.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="sardonyx")
    except (Error, OSError, MemoryError) as error:
        kind = next(cls for cls in type(error).__mro__ if cls.__module__ in ("sardonyx", "builtins"))
        print(f"{kind.__name__}: {error}", file=sys.stderr)
        sys.exit(2)
