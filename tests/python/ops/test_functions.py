"""Inlining a function leaves every name with the meaning that it had where it was written."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.text_models import f32, i64

import sardonyx as sx

pytestmark = pytest.mark.targets("cpu", "cuda", "cuda-sim")

IMPORTS = 'opset_import: ["": 18, "l": 1]'
CONSTANTS = "n = Constant <value_int = 3> () yes = Constant <value = bool {1}> ()"


def model_of(body, *functions):
    """Each function's body may use the CONSTANTS."""
    defined = "".join(
        f'<domain: "l", {IMPORTS}> {head} {{ {CONSTANTS} {nodes} }}' for head, nodes in functions
    )
    return onnx.parser.parse_model(
        f"<ir_version: 10, {IMPORTS}> g (float[1] x) => (float[1] y) {{ {body} }} {defined}"
    )


def loop(start, carried, step):
    """Three trips, in which `step` makes r."""
    inputs = f"int64 i, bool c, float[1] {carried}"
    return f"Loop (n, , {start}) <body = t ({inputs}) => (bool k, float[1] r) {{ k = Identity (c) {step} }}>"


def branch(nodes, initializers="", result="r"):
    taken = f"t () => (float[1] {result}) {initializers} {{ {nodes} }}"
    return f"If (yes) <then_branch = {taken}, else_branch = {taken}>"


def case(name, want, body, *functions):
    return pytest.param(body, functions, want, id=name)


TWICE, F = "y = l.F (x, x)", "F (a, b) => (q)"
ADD_X = "t (int64 i, bool c, float[1] {0}) => (bool k, float[1] r) {{ k = Identity (c) r = Add ({0}, x) }}"

# fmt: off
CASES = [
    case("function_body_input_named_as_formal", 4, TWICE, (F, "q = " + loop("a", "a", "r = Add (a, b)"))),
    case("function_body_input_named_as_omitted_formal", 8, "y = l.F (x)",
         ("F (a, s) => (q)", "q = " + loop("a", "s", "r = Add (s, s)"))),
    case("input_named_as_argument", 4, TWICE, (F, "q = " + loop("a", "x", "r = Add (x, b)"))),
    case("initializer_named_as_formal", 11, TWICE,
         (F, "q = " + branch("r = Add (a, b)", "<float[1] a = {10}>"))),
    case("initializer_named_as_omitted_formal", 11, "y = l.F (x)",
         (F, "q = " + branch("r = Add (a, b)", "<float[1] b = {10}>"))),
    case("node_output_named_as_formal", -1, TWICE, (F, "q = " + branch("a = Neg (b) r = Mul (a, b)"))),
    case("subgraph_output_named_as_formal", -1, TWICE, (F, "q = " + branch("a = Neg (b)", result="a"))),
    case("value_info_hides_nothing", 2, TWICE, (F, "q = " + branch("r = Add (a, b)", "<float[1] a>"))),
    case("hidden_in_nested_subgraphs", 4, TWICE,
         (F, "q = " + loop("a", "a", "r = " + branch("s = Add (a, b)", result="s")))),
    case("visible_again_after_the_subgraph", 5, TWICE,
         (F, f"p = {loop('a', 'a', 'r = Add (a, b)')} q = Add (p, a)")),
    case("hidden_name_passed_to_another_function", 4, TWICE,
         (F, "q = " + loop("a", "a", "r = l.G (b, a)")), ("G (a, b) => (q)", "q = Add (a, b)")),
    case("graph_from_the_caller_sees_the_caller", 2, f"m = Neg (x) y = l.F <step = {ADD_X.format('a')}> (m)",
         ("F <step> (x) => (q)", "q = Loop (n, , x) <body: graph = @step>")),
    case("graph_from_a_calling_function_hides_its_formal", 4, "y = l.G (x, x)",
         ("G (a, x) => (q)", f"q = l.F <step = {ADD_X.format('a')}> (a)"),
         ("F <step> (x) => (q)", "q = Loop (n, , x) <body: graph = @step>")),
    case("graph_from_the_caller_inside_a_subgraph", 28, f"y = l.F <step = {ADD_X.format('v')}> (x) ",
         ("F <step> (a) => (q)",
          "q = " + loop("a", "a", "r = " + loop("a", "x", "r = Loop (n, , x) <body: graph = @step>")))),
    case("name_of_the_model_like_a_generated_one", -2, '"F#1/p" = Neg (x) y = l.F ("F#1/p", x)',
         (F, "p = Mul (a, b) q = Add (p, a)")),
    case("input_of_the_callers_graph_like_a_generated_name", 4,
         "yes = Constant <value = bool {1}> () n = Constant <value_int = 3> ()"
         "y = " + loop("x", '"F#1/p"', 'r = l.F ("F#1/p", x)'), (F, "p = Identity (b) q = Add (a, p)")),
]
# fmt: on


@pytest.mark.parametrize(("body", "functions", "want"), CASES)
def test_scopes(target, body, functions, want):
    assert target.run(model_of(body, *functions), {"x": f32([1])})["y"].tolist() == [want]


def test_a_sparse_initializer_hides_a_formal(target):
    model = model_of(TWICE, (F, "q = " + branch("r = Add (a, b)")))
    values, indices = numpy_helper.from_array(f32([10]), "a"), numpy_helper.from_array(i64([0]))
    for attribute in model.functions[0].node[-1].attribute:
        attribute.g.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1]))
    np.testing.assert_array_equal(target.run(model, {"x": f32([1])})["y"], [11])


@pytest.mark.parametrize(
    ("nodes", "says"),
    [
        ("q = Add (a, x)", "nothing in the function defines 'x'"),
        (f"p = {branch('r = Neg (a)')} q = Add (p, r)", "nothing in the function defines 'r'"),
        ("b = Neg (a) q = Neg (b)", "input 'b' is defined twice"),
    ],
)
def test_a_function_sees_only_its_own_names(target, nodes, says):
    with pytest.raises(sx.ModelError, match=says):
        target.load(model_of("y = l.F (x)", (F, nodes)))
