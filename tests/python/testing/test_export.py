"""check_export, and PyTorch's mixed-precision cases through it at every opset that the exporters write."""

import contextlib
import dataclasses
import functools
import types

import pytest

import sardonyx as sx
from sardonyx.torch import ExportError, check_export

pytestmark = pytest.mark.heavy

with contextlib.suppress(ImportError):
    import torch

NEWEST = 25  # The exporter converts up to this opset.
TOLERANCE = {"rtol": 1e-3, "atol": 1e-5}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def module_of(function, **parts):
    """A module whose forward is `function(module, *args)`."""
    module = type("Case", (torch.nn.Module,), {"forward": function})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def check_from(first, module, args, last=NEWEST, **options):
    opsets = range(first, last + 1)
    assert list(check_export(module, args, opsets=opsets, **TOLERANCE, **options)) == list(opsets)


def test_gelu_in_float16():
    # Below opset 20 the graph is five operators. Recognised as GELU, it rounds once, as eager PyTorch does.
    x = torch.randn(2, 4, 5, 6).half()
    check_from(9, torch.nn.GELU(), x)


def test_layer_norm_under_autocast():
    def forward(self, x):
        with torch.autocast("cpu", torch.float16):
            return self.norm(x)

    module = module_of(forward, norm=torch.nn.LayerNorm([10, 10]))
    torch.nn.init.normal_(module.norm.weight)
    torch.nn.init.normal_(module.norm.bias)
    # Eager PyTorch rounds once, and below opset 17 the graph rounds after each of nine operators, so both
    # are judged against float64. That graph also promotes its output to the weights' float32.
    x = torch.randn(20, 5, 10, 10).half()
    check_from(9, module, x, last=16, against="float64", check_dtype=False)
    check_from(17, module, x)


def test_log_softmax_with_unreduced_nll_loss_under_autocast():
    def forward(self, x, labels):
        with torch.autocast("cpu", torch.float16):
            return torch.nn.functional.nll_loss(torch.log_softmax(2 * x, dim=1), labels, reduction="none")

    # Autocast widens the loss to float32 out of the exporters' sight, so the graph's output stays float16.
    args = torch.randn(5, 16).half(), torch.tensor([0, -100, 3, 2, -100])
    check_from(12, module_of(forward), args, check_dtype=False)


def test_linear_with_float16_weights_and_float32_ends():
    module = module_of(lambda self, x: self.linear(x.half()).float(), linear=torch.nn.Linear(3, 5).half())
    check_from(9, module, torch.randn(3, 3))


def test_arithmetic_in_bfloat16():
    def forward(self, x):
        x, ones = x.bfloat16(), torch.ones(3, 4, dtype=torch.bfloat16)
        return ((x + ones) * (x - ones)).half()

    check_from(13, module_of(forward), torch.randn(3, 4).half())


@pytest.mark.parametrize("second", ["cpu", pytest.param("cuda", marks=pytest.mark.requires_cuda)])
def test_equal_parameters_on_two_devices(second):
    if second == "cuda" and not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    weight, bias = (torch.nn.Parameter(torch.ones(3, 3, device=device)) for device in ("cpu", second))
    module = module_of(lambda self, x, y: (self.weight @ x, y + self.bias), weight=weight, bias=bias)
    check_from(9, module, (torch.randn(3, 3), torch.randn(3, 3, device=second)))


@pytest.mark.parametrize("exporter", ["dynamo", "trace"])
def test_dynamic_shapes_and_nested_arguments(exporter):
    def forward(self, x, pair, unused, *, gain):
        return {"sum": (self.drop(x) + pair[0] * pair[1]).flatten() * gain, "same": [x.relu_()]}

    def args(rows):
        return torch.randn(rows, 4), (torch.randn(4), 2), torch.ones(1)

    module = module_of(forward, drop=torch.nn.Dropout())
    options = {"exporter": exporter, "dynamic_shapes": {"x": {0: "batch"}}, "other_args": [args(7)]}
    (model,) = check_export(module, args(3), {"gain": 0.5}, **options).values()
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert module.drop.training


@pytest.mark.filterwarnings("ignore:no signature found")
def test_scripting_keeps_the_branch_that_tracing_loses():
    class Branch(torch.nn.Module):
        def forward(self, x):
            return x * 2 if bool(x.sum() > 0) else x - 1

    options = {"opsets": [13, 17], "other_args": [(-torch.ones(3),)], "targets": "reference"}
    check_export(Branch(), torch.ones(3), exporter="script", **options)
    with pytest.raises(AssertionError) as failure, pytest.warns(torch.jit.TracerWarning):
        check_export(
            module_of(lambda self, x: x * 2 if x.sum() > 0 else x * 3),
            torch.ones(3),
            exporter="trace",
            **options,
        )
    for opset in (13, 17):
        assert f"opset {opset} on reference, other_args[0]: output 0: 3 of 3 elements" in str(failure.value)


@pytest.mark.parametrize("opset", [13, 18])
def test_initializers_kept_as_inputs(opset):
    model = check_export(
        torch.nn.Linear(3, 2), torch.randn(1, 3), opsets=opset, keep_initializers_as_inputs=True
    )[opset]
    assert len(model.graph.input) == 3


def test_float64_is_no_excuse_for_a_wrong_answer():
    module = module_of(lambda self, x: x * (1.01 if torch.onnx.is_in_onnx_export() else 1))
    with pytest.raises(AssertionError, match="opset 13 on reference"):
        check_export(module, torch.randn(50).half(), opsets=13, targets="reference", against="float64")


def test_a_failure_to_export_is_not_a_wrong_answer():
    with pytest.raises(ExportError, match="could not be exported with trace at opset 9") as failure:
        check_export(module_of(lambda self, x: x.cumsum(0)), torch.ones(3), opsets=9)
    assert not isinstance(failure.value, AssertionError)
    with pytest.raises(ExportError, match="wrote opset 18 instead"):
        check_export(torch.nn.GELU(), torch.ones(3), opsets=99)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exporter": "jit"}, "exporter must be one of"),
        ({"opsets": []}, "nothing would be checked"),
        ({"targets": "backend:absent"}, "is not available"),
        ({"dynamic_shapes": {"y": {0: "n"}}}, r"the arguments are \['input'\]"),
        ({"dynamic_shapes": ({1: "n"},), "exporter": "trace"}, "the axis 1 of a tensor with 1"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(sx.Error, match=message):
        check_export(torch.nn.ReLU(), torch.ones(3), **options)


EXPORTERS = pytest.mark.parametrize("exporter", ["dynamo", "trace"])


@EXPORTERS
def test_repeated_outputs_and_sizes(exporter):
    def forward(x):
        y = x * 2
        return y, x.shape[0], y, 7, x, x.argmax(0)

    options = {"exporter": exporter, "dynamic_shapes": {"x": {0: "n"}}, "other_args": [torch.randn(5, 3)]}
    (model,) = check_export(forward, torch.randn(2, 3), **options).values()
    assert len(model.graph.output) == 5


def test_complex_inputs_and_outputs():
    check_export(
        lambda x, z: (torch.fft.rfft(x), z * z), (torch.randn(2, 8), torch.randn(3, dtype=torch.cfloat))
    )


@EXPORTERS
def test_a_module_that_changes_its_buffers_is_left_as_it_was(exporter):
    def forward(self, x):
        self.total.add_(x)
        self.last = self.last + 1
        self.calls += 1
        return x * self.total * self.calls + self.last

    module = module_of(forward, calls=0)
    for name in ("total", "last"):
        module.register_buffer(name, torch.ones(3))
    check_export(module, torch.randn(3), exporter=exporter, other_args=[torch.randn(3)])
    assert (module.total.tolist(), module.last.tolist(), module.calls) == ([1] * 3, [1] * 3, 0)


@pytest.mark.parametrize(("exporter", "where", "line"), [("dynamo", "at", 2), ("trace", "defined at", 0)])
def test_the_submodule_and_line_of_a_wrong_export(exporter, where, line):
    def forward(self, x):
        y = torch.tanh(x)
        y = y * (1.5 if torch.onnx.is_in_onnx_export() else 2)
        return self.after(y + 1)

    block = module_of(forward, after=torch.nn.Linear(3, 3))
    network = torch.nn.Sequential(
        torch.nn.Linear(3, 3), torch.nn.ReLU(inplace=True), block, torch.nn.Sigmoid()
    )
    with pytest.raises(AssertionError) as failure:
        check_export(network, torch.randn(4, 3), exporter=exporter, targets="cpu")
    place = f"{__file__}:{forward.__code__.co_firstlineno + line}"
    assert f"The first to differ is submodule '2' (Case), {where} {place}" in str(failure.value)


@pytest.mark.parametrize("exporter", ["dynamo", "trace"])
def test_a_wrong_submodule_whose_result_is_discarded_is_not_blamed(exporter):
    def wrong(self, x):
        return torch.tanh(x) * (1.5 if torch.onnx.is_in_onnx_export() else 2)

    def forward(self, x):
        self.unused(x + 1)
        return self.used(x).sin()

    module = module_of(forward, unused=module_of(wrong), used=module_of(wrong))
    with pytest.raises(AssertionError, match="The first to differ is submodule 'used'"):
        check_export(module, torch.randn(4, 3), exporter=exporter, targets="cpu")


@pytest.mark.parametrize("exporter", ["dynamo", "trace"])
def test_a_submodule_that_draws_random_numbers_is_named_as_such(exporter):
    network = torch.nn.Sequential(torch.nn.Tanh(), module_of(lambda self, x: x + torch.rand_like(x)))
    with pytest.raises(AssertionError, match="other numbers in each call, first in submodule '1'"):
        check_export(network, torch.randn(4, 3), exporter=exporter, targets="cpu")


@EXPORTERS
def test_a_function_that_uses_a_module(exporter):
    layer = torch.nn.Linear(3, 3)
    check_export(lambda x: layer(x).relu(), torch.randn(2, 3), exporter=exporter)
    with pytest.raises(AssertionError, match="the code of <lambda> itself"):
        check_export(lambda x: layer(x + int(torch.onnx.is_in_onnx_export())), torch.randn(2, 3), opsets=17)


def test_an_exported_program_brings_its_arguments_and_dynamic_shapes():
    def forward(self, x):
        y = x.cos()
        return self.layer(y.sin())

    module = torch.nn.Sequential(torch.nn.Linear(3, 3), module_of(forward, layer=torch.nn.Linear(3, 2)))
    shapes = ({0: torch.export.Dim("n")},)
    program = torch.export.export(module, (torch.randn(4, 3),), dynamic_shapes=shapes)
    check_export(program, other_args=[torch.randn(7, 3)])
    with pytest.raises(AssertionError) as failure:
        check_export(program, opsets=17, targets="backend:support.planted.wrong_sin")
    assert f"submodule '1' (Case), at {__file__}:{forward.__code__.co_firstlineno + 2}" in str(failure.value)


@EXPORTERS
def test_a_negative_dynamic_axis(exporter):
    options = {"exporter": exporter, "dynamic_shapes": ({-1: "n"},), "other_args": [torch.randn(2, 7)]}
    (model,) = check_export(torch.nn.ReLU(), torch.randn(2, 4), **options).values()
    assert [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim] == [2, 0]


def test_nothing_passes_unchecked():
    def forward(x):
        box = dataclasses.make_dataclass("Box", ["scaled"])
        return x + 1, box(x * (2 if torch.onnx.is_in_onnx_export() else 3))

    x = torch.ones(3)
    with pytest.raises(AssertionError, match="output 1: 3 of 3 elements"):
        check_export(forward, x, opsets=17)
    with pytest.warns(UserWarning, match="the SimpleNamespace that <lambda> returns is not exported"):
        check_export(lambda x: (x + 1, types.SimpleNamespace(y=x)), x, opsets=17)
    with pytest.raises(sx.InputError, match="output 1 of <lambda> is all NaN"):
        check_export(lambda x: (x, (-x).log()), x, opsets=17)
    with pytest.raises(sx.InputError, match="lazy weights"):
        check_export(torch.nn.LazyBatchNorm1d(), torch.ones(2, 3), opsets=17)


def test_other_args_may_hold_a_dict_in_another_order():
    a, b = torch.randn(2, 3)
    check_export(lambda d: d["a"] - d["b"], ({"a": a, "b": b},), other_args=[({"b": a, "a": b},)], opsets=17)


@EXPORTERS
def test_a_module_that_fills_a_cache_is_left_as_it_was(exporter):
    def forward(self, x):
        self.cache["keys"].append(x)
        self.total = x if self.total is None else self.total + x
        return torch.cat(self.cache["keys"]) * self.total

    module = module_of(forward, cache={"keys": []}, total=None)
    if exporter == "dynamo":  # The tracer refuses a buffer that appears.
        del module.total
        module.register_buffer("total", None)
    check_export(module, torch.randn(3), exporter=exporter, other_args=[torch.randn(3)])
    assert (module.cache, module.total) == ({"keys": []}, None)


def test_modules_in_a_partial_or_a_list_are_exported_in_eval_mode():
    layers = [torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Dropout())]
    for function in (lambda x: layers[0](x), functools.partial(lambda layer, x: layer(x), layers[0])):
        check_export(function, torch.randn(8, 3), opsets=17)


def test_a_module_is_left_as_it_was_with_its_views():
    class Aliased(torch.nn.Module):
        """Writes to a buffer through a view of it, and to its weights."""

        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.from_numpy(memory))
            self.row, self.table = self.total[0], torch.nn.Embedding(4, 3, max_norm=0.1)

        def forward(self, ids):
            self.row.add_(1)
            return self.table(ids) + self.total.sum(0)

    memory, ids = torch.zeros(2, 3).numpy(), torch.tensor([0, 1])
    module = Aliased()
    weights = module.table.weight.detach().clone()
    with contextlib.suppress(AssertionError, sx.Error):  # whatever an exporter makes of it
        check_export(module, (ids,))
    assert not memory.any() and torch.equal(module.table.weight, weights)
    module(ids)
    assert memory.tolist() == module.total.tolist() == [[1, 1, 1], [0, 0, 0]]


def test_a_mask_gives_no_slack_against_float64():
    def branches(x):
        y = x * 2 if x.sum() > 0 else x * -100  # A trace keeps the first.
        return y.masked_fill(torch.arange(3) < 1, torch.finfo(y.dtype).min)

    x, options = torch.rand(4, 3).half() + 1, {"opsets": 17, "exporter": "trace", "against": "float64"}
    check_export(branches, (x,), **options)
    with pytest.raises(AssertionError, match="8 of 12 elements"):
        check_export(branches, (x,), other_args=[(-x,)], **options)


def test_a_module_that_was_built_in_inference_mode():
    with torch.inference_mode():
        module = torch.nn.Linear(3, 2)
    check_export(module, (torch.randn(4, 3),), opsets=21)


def test_weights_that_a_call_constrains_or_that_cannot_be_compared():
    class MaxNorm(torch.nn.Linear):
        def forward(self, x):
            self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.1)
            return super().forward(x)

    module = MaxNorm(3, 2)
    module.unused = torch.nn.Parameter(torch.empty(2, device="meta"))
    weights = module.weight.detach().clone()
    with contextlib.suppress(ExportError):  # The tracer may refuse the second, but not with a raw error.
        check_export(module, (torch.randn(4, 3),), opsets=17, exporter="trace")
    del module.unused
    check_export(module, (torch.randn(4, 3),), opsets=17, exporter="trace")
    assert torch.equal(module.weight, weights)
