"""Small models, as bytes, for the tests of sardonyx.ort."""

import onnx


def model(graph, header=""):
    imports = '"": 21, "ai.onnx.ml": 1, "com.microsoft": 1'
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]{header}> {graph}"
    ).SerializeToString()


SUM = model("""g (float[n] a, float[n] b) => (float[n] total, float[m] both)
    { total = Add (a, b) both = Concat <axis = 0> (a, b) }""")
ENDLESS = model("""g (int64 trips, float[2] x) => (float[2] y) { go = Constant <value = bool {1}> ()
    y = Loop (trips, go, x) <body = b (int64 i, bool on, float[2] a) => (bool still, float[2] n)
    { still = Identity (on) n = Neg (a) }> }""")
