"""What a thread may be doing when its process forks or ends. Each of WORK returns one round of that."""

import os
import signal
import sys
import threading
import time

import numpy as np
import onnx

import sardonyx as sx
from sardonyx._read import operators

X = np.ones((96, 96), np.float32)
LOOP = """g (int64 trips, {0}[2] x) => (y) {{
    y = Loop (trips, , x) <body = b (int64 i, bool go, {0}[2] a) => (bool go, {0}[2] n) {{ {1} }}> }}"""


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20, "mine": 1]> {graph}')


def chain(length):
    nodes = " ".join(f"v{i + 1} = MatMul (v{i}, x)" for i in range(length))
    return parse(f"g (float[n, n] x) => (v{length}) {{ v0 = Identity (x) {nodes} }}")


def returning(want, function):
    def work():
        assert np.array_equal(function(), want)

    return work


def running():
    model = sx.load(chain(1), threads=2)
    return returning(96 * X, lambda: model(X))


def planning():
    """One model, whose choices of outputs are too many for it to keep their plans."""
    model, eye = sx.load(chain(60), threads=2), np.eye(4, dtype=np.float32)
    names = [f"v{i}" for i in range(40, 60)]
    return returning([eye] * 20, lambda: [model.run({"x": eye}, [name])[name] for name in names])


def loading():
    proto = parse("g (int64 i) => (y) { y = Gather (table, i) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(600_000), "table"))
    data = proto.SerializeToString()
    return returning(7, lambda: sx.load(data, threads=2)(7))


def making_strings():
    model = sx.load(parse("g (int64[n] x) => (y) { y = Cast <to = 8> (x) }"))
    return returning([str(i) for i in range(5000)], lambda: model(np.arange(5000)))


def matching():
    """RE2 gives up the GIL itself, and locks the automaton that it builds as it goes."""
    model = sx.load(parse('g (string x) => (y) { y = RegexFullMatch <pattern = "[ab]*a[ab]{20}"> (x) }'))
    text = np.random.default_rng(0).integers(97, 99, 20_000, np.uint8).tobytes().decode() + "a" * 21
    return returning(True, lambda: model(text))


def looping():
    """The main thread's round is short, and any other's has no end."""
    model = sx.load(parse(LOOP.format("float", "n = Neg (a)")))
    return returning([-1, -2], lambda: model(3 if is_main() else 2**62, [1, 2]))


def in_a_python_operator():
    def negate(x):
        time.sleep(0.001)
        return -x

    proto = parse(LOOP.format("float", "n = mine.Negate (a)"))
    model = sx.load(proto, custom_ops=[sx.CustomOp("mine", "Negate", negate, ["float32"])])
    return returning([-1, -2], lambda: model(3 if is_main() else 2**62 + 1, [1, 2]))


def expanding():
    """Planning calls Python for a function body, and one thread stays there while others wait to plan."""
    operators._LOWERED = operators._LOWERED - {("", "Softsign")}
    body_of = sx._read.graph._function_body

    def slowly(*arguments):
        while not is_main():
            time.sleep(0.001)
        return body_of(*arguments)

    sx._read.graph._function_body = slowly
    model = sx.load(parse("g (float[1] x) => (y) { y = Softsign (x) }"))
    return returning([0.5], lambda: model([1]))


def converting():
    return returning(X.T, lambda: sx.Tensor(X.T).astype("float16").astype("float16").numpy())


def reading_a_feed():
    class Slow:
        def __dlpack_device__(self):
            return X.__dlpack_device__()

        def __dlpack__(self, **options):
            time.sleep(0.001)
            return X.__dlpack__(**options)

    model = sx.load(chain(1))
    return returning(96 * X, lambda: model(Slow()))


def releasing_a_feed():
    """The last reference to an array goes with a DLPack capsule, and its finalizer gives up the GIL."""

    class Slow(np.ndarray):
        def __del__(self):
            time.sleep(0.001)

    return returning(X, lambda: np.from_dlpack(sx.Tensor(X.view(Slow))))


def on_the_simulator():
    model = sx.load(parse("g (float[n, n] x) => (y) { y = Neg (x) }"), target="cuda-sim")
    model(X)
    return returning(-X, lambda: model(X))


WORK = [
    running,
    planning,
    loading,
    making_strings,
    matching,
    looping,
    in_a_python_operator,
    expanding,
    converting,
    reading_a_feed,
    releasing_a_feed,
    on_the_simulator,
]


def is_main():
    return threading.current_thread() is threading.main_thread()


def keep_doing(work):
    def forever():
        while True:
            work()

    for _ in range(2):
        threading.Thread(target=forever, daemon=True).start()
    time.sleep(0.02)


def status_of_child(function, leave=os._exit):
    """Calls it in a forked child, which is killed if it hangs."""
    sys.stdout.flush()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.alarm(30)
    try:
        function()
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    leave(0)
