"""Whether loading and planning grow linearly: a chain of 100,000 nodes against one of 10,000.

python benchmarks/chain.py [ROUNDS]
"""

import gc
import itertools
import statistics
import sys
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import sardonyx as sx

SHORT, LONG = 10_000, 100_000
# Nodes that fuse, nodes that cannot, and nodes with a weight each.
CHAINS = [("Relu", "Neg"), ("Softmax", "Transpose"), ("MatMul", "Add")]


def chain(op_types, length):
    nodes, weights = [], []
    for i, op_type in zip(range(length), itertools.cycle(op_types)):
        inputs = [f"v{i}"]
        if op_type in ("MatMul", "Add"):
            weight = np.eye(4) if op_type == "MatMul" else np.full(4, i / length)
            weights.append(numpy_helper.from_array(weight.astype(np.float32), f"w{i}"))
            inputs.append(f"w{i}")
        nodes.append(helper.make_node(op_type, inputs, [f"v{i + 1}"]))
    first = helper.make_tensor_value_info("v0", TensorProto.FLOAT, ["n", 4])
    last = helper.make_empty_tensor_value_info(f"v{length}")
    return helper.make_model(helper.make_graph(nodes, "chain", [first], [last], weights)).SerializeToString()


def seconds(source):
    """To load, and then to give the first result."""
    gc.collect()
    start = time.perf_counter()
    model = sx.load(source, threads=1)
    loaded = time.perf_counter()
    model(np.ones((3, 4), np.float32))
    return loaded - start, time.perf_counter() - loaded


def main():
    rounds = int(sys.argv[1]) if sys.argv[1:] else 3
    print(f"{'chain':20}{SHORT:>16,}{LONG:>16,}   ratio   (seconds to load + to run; medians)")
    for op_types in CHAINS:
        sources = chain(op_types, SHORT), chain(op_types, LONG)
        seconds(chain(op_types, 2))
        times = [[seconds(source) for source in sources] for _ in range(rounds)]
        short, long = ("{:.2f} + {:.2f}".format(*parts) for parts in np.median(times, axis=0))
        ratio = statistics.median(sum(long) / sum(short) for short, long in times)
        print(f"{', '.join(op_types):20}{short:>16}{long:>16}{ratio:8.1f}", flush=True)


if __name__ == "__main__":
    main()
