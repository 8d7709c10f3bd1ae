"""Unmodified packages that call onnxruntime give the same results with sardonyx.ort in its place."""

import textwrap

import numpy as np
import pytest
from samples import catalog, voices
from support.fresh_process import run_python
from support.real_models import assert_fast_paths, distance

pytestmark = pytest.mark.heavy


def results_of_both(code, tmp_path):
    """The `result` that the code leaves with the stand-in, and then with ONNX Runtime."""
    stand_in = "import sardonyx.ort\nsys.modules['onnxruntime'] = sardonyx.ort\n"
    loaded = "any('onnxruntime_pybind11_state' in line for line in open('/proc/self/maps'))"
    file = tmp_path / "result.npy"
    for start in (stand_in, ""):
        end = f"np.save({str(file)!r}, result)\nassert sys.platform != 'linux' or {loaded} == {not start}"
        run_python(f"import sys\n{start}{textwrap.dedent(code)}\n{end}")
        yield np.load(file, allow_pickle=True)[()]


def test_piper_tts(tmp_path):
    code = f"""
        from piper import PiperVoice, SynthesisConfig
        voice = PiperVoice.load({str(voices.piper_path())!r})
        no_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
        chunks = voice.synthesize("Hello there. This is a longer sentence.", no_noise)
        result = np.concatenate([chunk.audio_float_array for chunk in chunks])
    """
    got, want = results_of_both(code, tmp_path)
    assert len(want) > 22050
    assert np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want)


def test_fastembed(tmp_path):
    from huggingface_hub import hf_hub_download

    repository, folder = catalog.MINILM[0], str(catalog.model_path("minilm").parents[1])
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        hf_hub_download(repository, file)
    code = f"""
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
        TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, ModelSource(hf={repository!r}), 384)
        model = TextEmbedding("minilm", {str(tmp_path)!r}, specific_model_path={folder!r})
        result = list(model.embed(["Bread", "How do I bake a loaf?", "Rates rose again"], batch_size=2))
    """
    got, want = results_of_both(code, tmp_path)
    assert want.shape == (3, 384)
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_rapidocr(tmp_path):
    from PIL import Image, ImageDraw, ImageFont

    lines = ("Every model runs", "with the right answer", "Invoice 2048, total 17.50")
    page = Image.new("RGB", (736, 736), "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(page).text((40, 80 + 120 * number), line, "black", ImageFont.load_default(44))
    page.save(tmp_path / "page.png")
    code = f"""
        from importlib.resources import files
        import onnxruntime, rapidocr

        runs, run = [], onnxruntime.InferenceSession.run
        def recorded(session, names, feeds):
            outputs = run(session, names, feeds)
            explanation = session._sess.model.explain(feeds) if hasattr(session._sess, "model") else None
            runs.append((outputs[0].copy(), explanation))
            return outputs
        onnxruntime.InferenceSession.run = recorded

        # Given no paths, it would download any model that the package lacks.
        models = files("rapidocr") / "models"
        paths = {{
            task.title() + ".model_path": str(min(models.glob(f"*_{{task}}_*.onnx")))
            for task in ("det", "cls", "rec")
        }}
        read = rapidocr.RapidOCR(params=paths)({str(tmp_path / "page.png")!r})
        result = dict(lines=read.txts, boxes=read.boxes, runs=runs)
    """
    got, want = results_of_both(code, tmp_path)
    assert got["lines"] == want["lines"] == lines
    np.testing.assert_array_equal(got["boxes"], want["boxes"])
    for (ours, _), (theirs, _) in zip(got["runs"], want["runs"], strict=True):
        assert distance(ours, theirs) < 1e-4
    detector, classifier, recognizer = (explanation for _, explanation in got["runs"])
    assert_fast_paths(detector, "Conv (Winograd F(4)", "SeparableConv")
    assert_fast_paths(classifier, "SeparableConv")
    assert_fast_paths(recognizer, "SeparableConv", "Attention")


@pytest.mark.large
def test_kokoro_onnx(tmp_path):
    """The waveforms cannot agree (see test_speech_models.py), but their loudness over time does."""
    np.savez(tmp_path / "voices.npz", made_up=np.tile(voices.kokoro_style(), (510, 1, 1)))
    code = f"""
        from kokoro_onnx import Kokoro
        kokoro = Kokoro({str(voices.kokoro_path())!r}, {str(tmp_path / "voices.npz")!r})
        result, _ = kokoro.create("This is a test.", "made_up", trim=False)
    """
    got, want = results_of_both(code, tmp_path)
    assert got.shape == want.shape
    loudness = np.log(np.stack([got, want]).reshape(2, -1, 600).std(axis=2) + 1e-3)
    assert np.corrcoef(loudness)[0, 1] > 0.95


@pytest.mark.large
def test_an_exported_program_of_pytorch_runs_in_bfloat16():
    code = """
        import sys, sardonyx.ort
        sys.modules["onnxruntime"] = sardonyx.ort
        import torch
        torch.manual_seed(0)
        for dtype in (torch.float32, torch.bfloat16):
            layer, x = torch.nn.Linear(4, 3).to(dtype).eval(), torch.randn(2, 4).to(dtype)
            program = torch.onnx.export(layer, (x,), verbose=False)
            torch.testing.assert_close(program(x)[0], layer(x).detach())
            assert isinstance(program._inference_session, sardonyx.ort.InferenceSession)
    """
    run_python(code)
