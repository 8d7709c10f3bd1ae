"""Times the CUDA target beside PyTorch, with inputs and results on the device. `gpu.py` runs it.

    python benchmarks/gpu_timings.py resnet --batch 32 --compiled

It prints a line of JSON for each row, as soon as it has it. Weights are random, and nothing is downloaded.
"""

import argparse
import copy
import io
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from samples import fused_llama

import sardonyx as sx

Row = dict[str, Any]
Contestants = dict[str, Callable[[], Any]]

ROUNDS = 7
SECONDS_PER_ROUND = 0.05
# Llama 3.2 1B, with a vocabulary that makes it 1.1 billion parameters.
LLAMA = fused_llama.Sizes(layers=16, width=2048, hidden=8192, heads=32, groups=8, head=64, vocabulary=32000)
SMALL_LLAMA = replace(LLAMA, layers=1, width=64, hidden=64, heads=2, groups=1, head=32, vocabulary=64)


class Bench:
    """On the simulator, PyTorch runs on the CPU, and each timing is one call that means nothing."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.is_real = options.target != "cuda-sim"
        self.device = options.target if self.is_real else "cpu"

    def race(self, contestants: Contestants) -> dict[str, float]:
        """Median microseconds per call, in interleaved rounds. Each call waits for its result, as ours do."""

        def once(call: Callable[[], Any], repeats: int) -> float:
            start = time.perf_counter()
            for _ in range(repeats):
                call()
                if self.is_real:
                    torch.cuda.synchronize()
            return (time.perf_counter() - start) / repeats

        if not self.is_real:
            return {name: round(1e6 * once(call, 1), 1) for name, call in contestants.items()}
        for call in contestants.values():
            once(call, 3)
        repeats = {name: max(1, int(SECONDS_PER_ROUND / once(call, 1))) for name, call in contestants.items()}
        rounds = [
            {name: once(call, repeats[name]) for name, call in contestants.items()} for _ in range(ROUNDS)
        ]
        return {
            name: round(1e6 * statistics.median(times[name] for times in rounds), 1) for name in contestants
        }

    def compare(self, name: str, module: torch.nn.Module, x: torch.Tensor) -> Row:
        exported = io.BytesIO()
        torch.onnx.export(module.eval(), (x,), exported, input_names=["x"], opset_version=20, dynamo=False)
        start = time.perf_counter()
        model = sx.load(exported.getvalue(), target=self.options.target)
        feeds = {"x": sx.Tensor(x).to(self.options.target)}
        (ours,) = model.run(feeds, as_tensors=True).values()
        first_result = time.perf_counter() - start
        if os.environ.get("SARDONYX_SIM_DRY"):  # Its kernels are compiled, and it has no result to compare.
            return {"name": name, "compiled": True}

        exact = copy.deepcopy(module).double()(x.double() if x.is_floating_point() else x).double()
        results = {"sardonyx": torch.from_dlpack(ours.to(self.device)), "eager": module(x)}
        contestants: Contestants = {
            "sardonyx": lambda: model.run(feeds, as_tensors=True),
            "eager": lambda: module(x),
        }
        if self.options.compiled:
            how = {"mode": "reduce-overhead"} if self.is_real else {"backend": "eager"}
            graphed = torch.compile(module, dynamic=False, **how)
            contestants["compiled"] = lambda: graphed(x)
        return {
            "name": name,
            "bytes": x.nbytes + results["eager"].nbytes,
            "first_result_s": round(first_result, 2),
            "error_to_float64": {who: (y.double() - exact).abs().max().item() for who, y in results.items()},
            "microseconds": self.race(contestants),
            "profile": str(model.profile(feeds)),
        }

    def bytes_per_microsecond(self) -> float:
        """Of a plain copy, counting what it reads and what it writes."""
        x = torch.zeros(2**12 if self.options.small else 2**28, device=self.device)
        return 2 * x.nbytes / self.race({"copy": x.clone})["copy"]

    def bandwidth(self) -> Iterator[Row]:
        class Function(torch.nn.Module):
            def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
                super().__init__()
                self.forward = function

        def casting(dtype: torch.dtype) -> Function:
            return Function(lambda x: x.to(dtype))

        peak = self.bytes_per_microsecond()
        for dtype, other in ((torch.float16, torch.float32), (torch.float32, torch.float16)):
            x = torch.randn(4 if self.options.small else 2**15, 4096, dtype=dtype, device=self.device)
            modules = {
                "chain": Function(lambda x: torch.relu(x * 1.5 + 0.5) * x),
                "cast": casting(other),
                "softmax": torch.nn.Softmax(-1),
                "layer norm": torch.nn.LayerNorm(4096).to(x),
            }
            for name, module in modules.items():
                row = self.compare(f"{name} {dtype}", module, x)
                if times := row.get("microseconds"):
                    row["share_of_copy_bandwidth"] = round(row["bytes"] / times["sardonyx"] / peak, 2)
                yield row
        mask = x > 1
        tensor = sx.Tensor(mask).to(self.options.target)
        contestants: Contestants = {
            "sardonyx": lambda: sx.argwhere(tensor, target=self.options.target),
            "eager": mask.nonzero,
        }
        equal = torch.equal(torch.from_dlpack(contestants["sardonyx"]().to(self.device)), mask.nonzero())
        yield {"name": "argwhere", "equal": equal, "microseconds": self.race(contestants)}

    def resnet(self) -> Iterator[Row]:
        from torchvision.models import resnet

        small, batch = self.options.small, self.options.batch
        module = (
            resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1], 10, width_per_group=8)
            if small
            else resnet.resnet50()
        )
        module = module.to(self.device, torch.float16).to(memory_format=torch.channels_last)
        x = torch.randn(min(batch, 2) if small else batch, 3, *[16 if small else 224] * 2).to(
            module.fc.weight
        )
        yield self.compare(f"ResNet-50 batch {batch}", module, x)

    def bert(self) -> Iterator[Row]:
        import transformers

        small, batch = self.options.small, self.options.batch
        tiny = {"num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 96, "vocab_size": 1000}

        class Encoder(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.bert = transformers.BertModel(transformers.BertConfig(**(tiny if small else {})))

            def forward(self, tokens: torch.Tensor) -> Any:
                return self.bert(tokens).last_hidden_state

        tokens = torch.randint(1000, (batch, 8 if small else 128), device=self.device)
        yield self.compare(f"BERT-base batch {batch}", Encoder().to(self.device, torch.float16), tokens)

    def decoder(self) -> Iterator[Row]:
        """A step at a context of 512 and on, with the logits brought to the host as a sampler needs them."""
        sizes, context = (SMALL_LLAMA, 20) if self.options.small else (LLAMA, 512)
        source = fused_llama.with_random_weights(sizes, np.float16, four_bits=self.options.bits == 4)
        # All but the embeddings are read for each token.
        streamed = (
            sum(len(tensor.raw_data) for tensor in source.graph.initializer)
            - 2 * sizes.vocabulary * sizes.width
        )
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(source, path := Path(folder, "llama.onnx"), save_as_external_data=True)
            model, oracle = sx.load(path, target=self.options.target), sx.load(path)
        prompt = fused_llama.feeds_for(sizes, np.arange(context)[None], None, np.float16)
        past = model.run(prompt, as_tensors=True)

        def next_feeds() -> dict[str, Any]:
            return fused_llama.feeds_for(sizes, np.ones((1, 1), np.int64), past, np.float16)

        def step() -> Any:
            nonlocal past
            past = model.run(next_feeds(), as_tensors=True)
            return past["logits"].to("cpu").numpy()

        want = oracle.run(next_feeds())["logits"].astype(np.float64)
        error = float(np.linalg.norm(step() - want) / np.linalg.norm(want))
        times = self.race({"step": step}) | self.race({"prompt": lambda: model.run(prompt, as_tensors=True)})
        yield {
            "name": f"decoder, {self.options.bits} bits",
            "relative_error_to_cpu": error,
            "microseconds": times,
            "share_of_copy_bandwidth": round(streamed / times["step"] / self.bytes_per_microsecond(), 2),
            "profile": str(model.profile(next_feeds())),
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=["bandwidth", "resnet", "bert", "decoder"])
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--bits", type=int, choices=[4, 16], default=4, help="of the decoder's weights")
    parser.add_argument("--compiled", action="store_true", help="also torch.compile, which takes a minute")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script itself")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    with torch.no_grad():
        for row in getattr(Bench(options), options.kind)():
            print(json.dumps(row | {"torch": torch.__version__}), flush=True)


if __name__ == "__main__":
    main()
