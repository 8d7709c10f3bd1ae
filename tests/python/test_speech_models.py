"""Piper and Kokoro agree with ONNX Runtime."""

import numpy as np
import onnx
import pytest
from samples import voices
from support.real_models import distance, load, load_peer

pytestmark = pytest.mark.heavy


def decibels_apart(got, want):
    """The mean difference of two waveforms' spectrograms."""
    frames = np.lib.stride_tricks.sliding_window_view(np.concatenate([got, want]), 1024, axis=1)[:, ::256]
    levels = 20 * np.log10(abs(np.fft.rfft(frames * np.hanning(1024))) + 1e-2)
    return abs(levels[0] - levels[1]).mean()


def test_piper():
    """Either engine's rounding alone comes to over half of 1e-4, so each is set against a run in float64."""
    path = voices.piper_path()
    model, wide, peer = load(path), load(path, precision="float64"), load_peer(path)
    for phonemes in voices.PHONEMES:
        feeds = voices.piper_feeds(phonemes)
        exact = wide(**feeds)
        assert distance(exact, peer.run(feeds)["output"]) < 1e-4
        assert distance(model(**feeds), exact) < 1e-4


def test_kokoro():
    """Its waveform is not determined in float32. It takes the sine of phases in the thousands, and then the
    phase of spectra whose small bins are rounding error. So the graph is cut at those two places, each stage
    must agree on the peer's inputs, and the whole must be near to the peer's with an exact STFT."""
    generator = "/decoder/decoder/generator/"
    cuts = ["m_source/l_sin_gen/Transpose_3", "Reshape_3", "STFT"]
    phase, source, spectra = cuts = [f"{generator}{name}_output_0" for name in cuts]
    whole = onnx.load(voices.kokoro_path())
    del whole.graph.value_info[:]
    whole.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(cut, onnx.TensorProto.FLOAT, None) for cut in cuts
    )
    part = onnx.utils.Extractor(whole).extract_model
    inputs = [value.name for value in whole.graph.input]
    peer = load_peer(part(inputs, ["waveform", *cuts]))
    peer_from_spectra = load_peer(part([*inputs, spectra], ["waveform"]))
    model = load(whole)
    (stft,) = (node for node in whole.graph.node if node.op_type == "STFT")
    (window,) = (onnx.numpy_helper.to_array(t) for t in whole.graph.initializer if t.name == stft.input[2])
    stages = {
        source: load(part([*inputs, phase], [source])),
        spectra: load(part([source], [spectra])),
        "waveform": load(part([*inputs, spectra], ["waveform"])),
    }
    for phonemes in voices.PHONEMES[:2]:
        feeds = voices.kokoro_feeds(phonemes)
        want = feeds | peer.run(feeds)
        got = model.run(feeds, [phase, "waveform"])
        assert distance(got[phase], want[phase]) < 1e-4
        for name, stage in stages.items():
            assert distance(stage(*(want[value.name] for value in stage.inputs)), want[name]) < 1e-4, name

        frames = np.lib.stride_tricks.sliding_window_view(np.float64(want[source]), len(window), 1)[:, ::5]
        exact = np.fft.rfft(frames * window)
        exact = np.float32(np.stack([exact.real, exact.imag], -1))
        assert distance(exact, want[spectra]) < 1e-5
        other = peer_from_spectra.run(feeds | {spectra: exact})["waveform"]
        assert distance(other, want["waveform"]) > 0.1
        assert decibels_apart(got["waveform"], want["waveform"]) < 1.2 * decibels_apart(
            other, want["waveform"]
        )
        assert decibels_apart(got["waveform"], other) < 2


def test_kokoro_with_its_atan2_repaired_is_as_loud_as_on_the_peer():
    """The exported atan2 gives -pi for the real bins where PyTorch gives +pi. The manual has this repair."""
    whole = onnx.load(voices.kokoro_path())
    feeds = voices.kokoro_feeds(voices.PHONEMES[1])
    want = load_peer(whole).run(feeds)["waveform"]
    (sign,) = (node for node in whole.graph.node if node.name == "/decoder/decoder/generator/Greater")
    sign.op_type = "GreaterOrEqual"
    got = load(whole)(**feeds)
    assert got.std() == pytest.approx(want.std(), rel=0.2)
