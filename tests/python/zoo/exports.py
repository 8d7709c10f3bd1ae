"""Exports a model once, and stores it with PyTorch's answers and ONNX Runtime's distance from them."""

import ast
import functools
import gc
import hashlib
import importlib
import importlib.metadata
import json
import multiprocessing
import resource
import shutil
import warnings
from pathlib import Path

import filelock
import huggingface_hub
import numpy as np
import onnx
import torch
from support.real_models import load_peer

from .answers import PEER_TOLERANCE, error, is_alive
from .specimen import TRACED, Size, seed_weights

PACKAGES = ["torch", "timm", "transformers", "onnx", "onnxscript", "onnxruntime"]
EXPORTERS = ["torchscript", "torchscript-fixed", "dynamo"]
MAX_SECONDS = 120
MAX_BYTES = 16 << 30
# The second is for models that take one length or resolution only.
OTHER_SIZES = [Size(1, True), Size(1, False)]


@functools.cache
def _warm_up():
    """Spends once the seconds that every child would spend on imports and on the exporter's tables."""
    for name in ("transformers.models.llama.modeling_llama", "onnxruntime"):
        importlib.import_module(name)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(2),), dynamo=True, verbose=False)


def library(name):
    return importlib.import_module(f".{name}_models", __package__)


@functools.cache
def recipe():
    """Changes with the packages, and with the code that makes the exports."""
    sources = sorted(file for file in Path(__file__).parent.glob("*.py") if not file.name.startswith("test_"))
    parts = [
        *map(importlib.metadata.version, PACKAGES),
        *(ast.dump(ast.parse(f.read_text())) for f in sources),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def exported(cache, name):
    """The folder of "library/model", and its record: a title and runs, or the reason for having none."""
    folder = cache / recipe() / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    record = folder / "record.json"
    with filelock.FileLock(f"{folder}.lock"):
        if not record.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            _warm_up()
            source, model = name.split("/")
            # An exporter may crash or never end, so it has a process of its own.
            child = multiprocessing.get_context("fork").Process(
                target=_export_and_record, args=(library(source).build, model, record)
            )
            child.start()
            child.join()
            if child.exitcode:
                reason = f"crashed or ran out of time while it was exported (status {child.exitcode})"
                record.write_text(json.dumps({"reason": reason}))
    return folder, json.loads(record.read_text())


def _export_and_record(build, model, record):
    gc.disable()  # Collections would copy the parent's whole heap.
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some default configurations name a repository.
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    stage = "gives no answer in PyTorch"
    try:
        specimen = build(model)
        seed_weights(specimen)
        examples = _examples(specimen)
        stage = "does not export"
        result = {"title": specimen.title, "runs": _export(specimen.module, examples, record.parent)}
    except Exception as failure:
        result = {"reason": f"{stage}: {_summary(failure)}"}
    record.write_text(json.dumps(result))


def _summary(failure):
    while failure.__cause__:
        failure = failure.__cause__
    return f"{type(failure).__name__}: {' '.join(str(failure).split())[:200]}"


def _examples(specimen):
    """Inputs and PyTorch's answers: at the traced size, and at each other that the model takes."""

    def example(size):
        inputs = specimen.draw(size)
        outputs = specimen.module(*(x.clone() for x in inputs.values()))
        return inputs, {f"output{i}": y.numpy().copy() for i, y in enumerate(outputs)}

    examples, (_, other) = [example(TRACED)], example(TRACED)
    if not any(is_alive(answer, other[name]) for name, answer in examples[0][1].items()):
        raise ValueError("no output is finite and depends on the input")
    for size in OTHER_SIZES:
        try:
            examples.append(example(size))
        except Exception:
            if size == OTHER_SIZES[-1] and len(examples) == 1:
                raise
    return examples


def _write(module, example, others, path, dynamo):
    inputs, answers = example
    axes = {
        name: [
            i
            for i, extent in enumerate(x.shape)
            if any(other[name].shape[i] != extent for other, _ in others)
        ]
        for name, x in inputs.items()
    }
    if dynamo:
        shapes = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes.values())
        options = {"dynamic_shapes": (shapes,), "external_data": False}
    else:
        options = {"dynamic_axes": axes, "opset_version": 17}
    arguments = tuple(x.clone() for x in inputs.values())
    names = {"input_names": list(inputs), "output_names": list(answers)}
    torch.onnx.export(module, arguments, path, dynamo=dynamo, verbose=False, **names, **options)


class _Export:
    """One file, which ONNX Runtime judges."""

    def __init__(self, module, example, others, path, dynamo):
        _write(module, example, others, path, dynamo)
        self.path = path
        self.inputs = [value.name for value in onnx.load(path).graph.input]
        self.peer = functools.cache(functools.partial(load_peer, path))

    def judge(self, example, index):
        inputs, answers = example
        feeds = {name: inputs[name].numpy() for name in self.inputs}
        run = {"model": self.path.name, "data": f"{self.path.stem}-{index}.npz", "feeds": self.inputs}
        np.savez(self.path.parent / run["data"], **feeds, **answers)
        try:
            got = self.peer().run(feeds)
        except Exception as failure:
            return run | {"peer_failure": _summary(failure)}
        run["peer_error"] = max(error(got[name], answer) for name, answer in answers.items())
        if run["peer_error"] > PEER_TOLERANCE:
            run["peer_failure"] = f"its error is {run['peer_error']:.1e}"
        return run


def _export_with(exporter, module, examples, folder):
    first, *others = examples
    is_dynamic, dynamo = exporter != "torchscript-fixed", exporter == "dynamo"
    export = _Export(module, first, others if is_dynamic else [], folder / f"{exporter}.onnx", dynamo)
    runs = [export.judge(first, 0)]
    if "peer_failure" in runs[0]:
        return runs
    for index, example in enumerate(others if is_dynamic else [], 1):
        if "peer_failure" not in (run := export.judge(example, index)):
            return [*runs, run]
    # The export holds for its own size only.
    again = _Export(module, others[0], [], folder / f"{exporter}-again.onnx", dynamo)
    return [*runs, again.judge(others[0], 0)]


def _export(module, examples, folder):
    """By the quickest exporter whose model ONNX Runtime gets right. The runs of those before it are kept."""
    runs, failure = [], None
    for exporter in EXPORTERS:
        # TorchScript has some operators for fixed sizes only.
        if exporter == "torchscript-fixed" and "size not accessible" not in str(failure):
            continue
        try:
            runs += _export_with(exporter, module, examples, folder)
        except Exception as raised:
            failure = raised
        if runs and "peer_failure" not in runs[-1]:
            break
    if not runs:
        raise failure
    return runs
