"""The fuzzer's corpus: python tests/checks/corpus.py seed|check FOLDER."""

import sys
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

import sardonyx as sx
from sardonyx import _core

# The walk copies messages under 1 KB unread, so each seed holds a tensor just above that.
VALUES = np.arange(257, dtype=np.float32)


def tensors():
    yield numpy_helper.from_array(VALUES, "w")
    yield helper.make_tensor("w", TensorProto.FLOAT, VALUES.shape, VALUES.tolist())
    yield helper.make_tensor("w", TensorProto.COMPLEX64, [129], VALUES[:129].astype(np.complex64).tolist())
    yield helper.make_tensor("w", TensorProto.STRING, [1], [b"a" * 1030])


def graph_of(nodes, initializers=()):
    return helper.make_graph(nodes, "g", [], [helper.make_empty_tensor_value_info("w")], initializers)


def seeds():
    """A model with each kind of tensor in each place where the walk looks for one."""
    for tensor in tensors():
        constant = helper.make_node("Constant", [], ["w"], value=tensor)
        yield helper.make_model(graph_of([], [tensor]))
        yield helper.make_model(graph_of([constant]))
        imports = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
        function = helper.make_function("local", "F", [], ["w"], [constant], imports)
        call = helper.make_node("F", [], ["w"], domain="local")
        yield helper.make_model(graph_of([call]), functions=[function], opset_imports=imports)
        nested = graph_of([], [tensor])
        for depth in range(1, 32):
            nested = graph_of([helper.make_node("Loop", ["", ""], ["w"], body=nested)])
            if depth in (1, 31):
                yield helper.make_model(nested)


def restore(message, data):
    """Puts back, in place, the bytes that a skeleton refers to."""
    if isinstance(message, TensorProto):
        added = message.external_data[-3:]
        if [entry.key for entry in added] == ["location", "offset", "length"] and added[0].value == "#":
            offset, length = int(added[1].value), int(added[2].value)
            message.raw_data += data[offset : offset + length]
            del message.external_data[-3:]
            message.ClearField("data_location")
        # The walk treats the two alike.
        message.raw_data += np.array(message.float_data, np.float32).tobytes()
        message.ClearField("float_data")
        if message.data_location == TensorProto.DEFAULT:
            message.ClearField("data_location")
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                restore(child, data)
    return message


def check(data):
    """`load` raises only errors of ours, and the skeleton loses nothing that protobuf's own parser finds."""
    try:
        sx.load(data, threads=1).run()
    except sx.Error as error:
        assert type(error) is not sx.Error, error
    try:
        skeleton = onnx.ModelProto.FromString(_core.model_skeleton(data))
        whole = onnx.ModelProto.FromString(data)
    except (sx.Error, DecodeError):
        return False
    assert restore(skeleton, data).SerializeToString() == restore(whole, data).SerializeToString()
    return True


def main():
    action, folder = sys.argv[1], Path(sys.argv[2])
    if action == "seed":
        for i, model in enumerate(seeds()):
            (folder / f"seed{i}").write_bytes(model.SerializeToString())
        return
    files, compared = sorted(folder.iterdir()), 0
    for file in files:
        try:
            compared += check(file.read_bytes())
        except Exception as error:
            error.add_note(f"in {file}")
            raise
    print(f"{len(files)} files went through load; {compared} parse, and agree with protobuf")


if __name__ == "__main__":
    main()
