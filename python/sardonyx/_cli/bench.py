"""`sardonyx bench`: time a model, beside other engines."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from sardonyx._cli import options
from sardonyx._dtypes import DType
from sardonyx._errors import InputError
from sardonyx._model import load
from sardonyx._read import hub


def bench(
    model: options.ModelArgument,
    against: Annotated[str, typer.Option(help="Other engines, with commas: onnxruntime,openvino.")] = "",
    profile: Annotated[Path | None, options.file("Save one run's trace, for Perfetto.")] = None,
    seconds: Annotated[
        float,
        typer.Option(min=0, max=3600, callback=options.refuse_nan, help="Time to spend on each engine."),
    ] = 2.0,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
    precision: options.Precision = None,
    matmul_precision: options.MatmulPrecision = None,
    as_json: options.AsJson = False,
) -> None:
    """Time a model. Engines take turns, each in its own process, and their outputs are compared."""
    from sardonyx import _bench
    from sardonyx.testing._targets import parse_targets

    try:
        peers = parse_targets(against) if against.strip() else []
    except ValueError as error:
        raise InputError(str(error)) from None
    options.check_outputs([profile], options.files_read([model], inputs))
    path, commit = model, None
    if model.startswith("hf://"):  # The engines get a path, so its external data must come from that commit.
        remote = hub.parse(model, None)
        path = str(remote.download())
        commit = remote.commit_of(Path(path))
    loaded = load(
        model,
        target=target,
        threads=threads,
        precision=precision,
        matmul_precision=matmul_precision,
        revision=commit,
    )
    feeds = options.read_feeds(loaded.inputs, inputs, dims)
    loaded.run(feeds)  # Bad feeds are reported from here, as they are.
    kernels = loaded.profile(feeds) if profile else None
    if profile and kernels:
        kernels.save(profile)
    threads = threads or loaded.threads
    weights = {tensor.data_type for tensor in loaded._skeleton.graph.initializer}
    narrowest = next(
        (half.value for half in (DType.bfloat16, DType.float16) if half.onnx in weights), "float32"
    )
    drawn = _bench.drawn_outputs(loaded, feeds) if peers else []
    del loaded

    engines = [
        _bench.Engine(target.lower(), precision, matmul_precision=matmul_precision),
        *(_bench.Engine(peer.name) for peer in peers),
    ]
    results = _bench.compare(path, feeds, engines, threads, seconds, narrowest, drawn)
    if as_json:
        rows = [*map(dataclasses.asdict, results)]
        typer.echo(
            json.dumps({"model": model, "threads": threads, "engines": rows, "random": drawn}, indent=1)
        )
    else:
        typer.echo(f"{model}, {threads} thread(s)\n{_bench.table(results)}")
        if drawn:
            typer.echo(f"These outputs depend on random operators, and were not compared: {drawn}")
        if kernels:
            typer.echo(
                "\n" + "\n".join(str(kernels).splitlines()[:30]) + f"\n\nThe whole trace is in {profile}."
            )
    # A lower precision is expected to differ; the error is shown all the same.
    if precision is None and matmul_precision is None and not all(result.agrees for result in results):
        raise typer.Exit(1)
