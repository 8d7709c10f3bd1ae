"""An `onnx.backend` module that wraps ONNX Runtime and misbehaves at nodes whose names ask for it."""

import os
import signal
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sardonyx.testing import get_target

_state = {"poisoned": False}


def _misbehave(name):
    if name == "crash":
        print("about to crash", flush=True)
        os.kill(os.getpid(), signal.SIGSEGV)
    if name == "chatter":
        print("compiling a kernel\n" * 5000 + "the real cause")
        os.abort()
    if name == "exit":
        os._exit(3)
    if name == "hang":
        time.sleep(3600)
    if name == "poison":
        _state["poisoned"] = True
    if name.startswith("refuse") or _state["poisoned"]:
        raise NotImplementedError(f"cannot run node {name}")


def _is_faulty(node, graph):
    """A "wrong" node always is. A "fusing" one is after a "fusable" node whose value is no output."""
    if node.name.startswith("fusing"):
        shown = {output.name for output in graph.output}
        hidden = {name for other in graph.node if other.name == "fusable" for name in other.output} - shown
        return not hidden.isdisjoint(node.input)
    return node.name.startswith("wrong")


class _Prepared:
    def __init__(self, model):
        self.names = [value.name for value in model.graph.input]
        self.dropped = sum(node.name == "short" for node in model.graph.node)
        self.quirks = {node.name for node in model.graph.node}
        self.loaded = get_target("onnxruntime").load(model, threads=1)

    def run(self, inputs):
        outputs = list(self.loaded.run(dict(zip(self.names, inputs, strict=False))).values())
        if "listed" in self.quirks:
            return [value.tolist() for value in outputs]
        return outputs[0] if "bare" in self.quirks else outputs[self.dropped :]


def prepare(original, device="CPU"):
    model = onnx.ModelProto()
    model.CopyFrom(original)
    for node in list(model.graph.node):
        _misbehave(node.name)
        if _is_faulty(node, original.graph):
            result = node.output[0]
            node.output[0] = f"{result}/right"
            model.graph.node.append(helper.make_node("Mul", [node.output[0], f"{result}/gain"], [result]))
            gain = np.int32(2) if node.op_type == "MatMulInteger" else np.float32(1.02)
            model.graph.initializer.append(numpy_helper.from_array(gain, f"{result}/gain"))
    return _Prepared(model)
