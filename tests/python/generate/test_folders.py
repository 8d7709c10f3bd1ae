"""Which file of a folder is run, and what is said of a folder that cannot be."""

import subprocess
import sys

import onnx
import pytest
from samples import tiny_decoders
from samples.tiny_decoders import reciting

import sardonyx as sx


def publish(folder, *names, kind="optimum"):
    """Each file answers ">" with its number."""
    tiny_decoders.write(folder, kind).joinpath("model.onnx").unlink()
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        model = tiny_decoders.model(kind, **reciting(f">{number}"))
        onnx.save(model, folder / name, save_as_external_data=True, location=f"{number}.data")
    return folder


@pytest.mark.parametrize(
    ("names", "inner", "file", "number"),
    [
        (["onnx/model_fp16.onnx", "onnx/model.onnx"], "", None, "1"),
        (["onnx/model.onnx", "onnx/model_q4.onnx"], "", "model_q4.onnx", "1"),
        (["onnx/model.onnx", "onnx/model_q4.onnx"], "", "onnx/model_q4.onnx", "1"),
        (["onnx/model.onnx", "onnx/model_q4.onnx"], "onnx/model_q4.onnx", None, "1"),
        (["onnx/model.onnx", "onnx/model_q4.onnx"], "onnx", None, "0"),
        (["decoder_model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx"], "", None, "1"),
        (["._phi.onnx", "phi.onnx"], "", None, "1"),
        (["cpu/int4/phi.onnx"], "", None, "0"),
    ],
)
def test_the_file_that_is_chosen(tmp_path, names, inner, file, number):
    assert sx.LanguageModel(publish(tmp_path, *names) / inner, file=file).generate(">") == number


def test_the_builders_configuration_names_the_file_and_lies_beside_it(tmp_path):
    publish(tmp_path / "cpu/int4", "model.onnx", "phi.onnx", kind="genai")
    config = tmp_path / "cpu/int4/genai_config.json"
    config.write_text(config.read_text().replace("model.onnx", "phi.onnx"))
    assert sx.LanguageModel(config.parent).generate(">") == "1"
    assert sx.LanguageModel(tmp_path, file="cpu/int4/model.onnx").generate(">") == "0"


def test_files_with_a_bom_and_crlf(tmp_path):
    messages = [{"role": "user", "content": "Hello"}]
    want = sx.LanguageModel(tiny_decoders.write(tmp_path, "genai")).generate(messages, max_tokens=9)
    for path in (*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert sx.LanguageModel(tmp_path).generate(messages, max_tokens=9) == want


def test_the_hubs_cache_serves_without_a_network(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "models--a--b/refs").mkdir(parents=True)
    for branch, commit, names in (("main", "1" * 40, ["x", "model"]), ("old", "2" * 40, ["model"])):
        publish(tmp_path / "models--a--b/snapshots" / commit, *(f"onnx/{name}.onnx" for name in names))
        (tmp_path / "models--a--b/refs" / branch).write_text(commit)
    assert sx.LanguageModel("hf://a/b").generate(">") == "1"
    assert sx.LanguageModel("hf://a/b/onnx/x.onnx").generate(">") == "0"
    assert sx.LanguageModel("hf://a/b", revision="old").generate(">") == "0"
    with pytest.raises(FileNotFoundError, match="hf://a/c is not in the cache"):
        sx.LanguageModel("hf://a/c")


@pytest.mark.parametrize(
    ("name", "contents", "error", "message"),
    [
        ("model.onnx", None, sx.ModelError, "no .onnx file. Export one with: optimum-cli export onnx"),
        ("tokenizer.json", None, sx.ModelError, "no tokenizer.json"),
        ("tokenizer.json", b"{}", sx.ModelError, "cannot read the tokenizer.json"),
        ("genai_config.json", None, sx.UnsupportedError, "sizes of past_key_values.0.key.*kv_cache_dim"),
        ("config.json", b"{", sx.ModelError, "config.json' is not valid JSON"),
        ("config.json", b"[]", sx.ModelError, "must hold a JSON object"),
        ("config.json", "{}".encode("utf-16"), sx.ModelError, "must be in UTF-8"),
        ("config.json", b'{"hidden_size": "big"}', sx.ModelError, "hidden_size must be a positive integer"),
        ("generation_config.json", b'{"top_p": 7}', sx.ModelError, "top_p must be from 0 to 1"),
        ("generation_config.json", b'{"max_length": "a"}', sx.ModelError, "max_length must be a positive"),
        ("generation_config.json", b'{"eos_token_id": "a"}', sx.ModelError, "must hold integers"),
    ],
)
def test_a_damaged_folder(tmp_path, name, contents, error, message):
    path = tiny_decoders.write(tmp_path, "genai") / name
    path.unlink() if contents is None else path.write_bytes(contents)
    with pytest.raises(error, match=message):
        sx.LanguageModel(tmp_path)


def test_a_choice_that_cannot_be_made(tmp_path):
    publish(tmp_path, "a.onnx", "b.onnx")
    with pytest.raises(sx.InputError, match=r"several models. Choose with file=.* a.onnx, b.onnx"):
        sx.LanguageModel(tmp_path)
    with pytest.raises(sx.InputError, match=r"no model 'c.onnx'"):
        sx.LanguageModel(tmp_path, file="c.onnx")
    (tmp_path / "genai_config.json").write_text('{"model": "a.onnx"}')
    with pytest.raises(sx.ModelError, match="'model' must be an object"):
        sx.LanguageModel(tmp_path)
    with pytest.raises(FileNotFoundError, match="starts with hf://"):
        sx.LanguageModel("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_a_model_of_another_kind(tmp_path):
    path = tiny_decoders.write(tmp_path, has_past=False) / "model.onnx"
    with pytest.raises(sx.UnsupportedError, match=r"no key/value cache.*text-generation-with-past"):
        sx.LanguageModel(tmp_path)
    model = tiny_decoders.model()
    model.graph.input.append(onnx.helper.make_tensor_value_info("encoder_hidden_states", 1, [1, 2, 3]))
    onnx.save(model, path)
    with pytest.raises(sx.UnsupportedError, match="encoder_hidden_states"):
        sx.LanguageModel(tmp_path)


def test_it_needs_its_extra_and_neither_transformers_nor_pytorch(tmp_path, monkeypatch):
    code = """import sys, sardonyx as sx
sx.LanguageModel(sys.argv[1]).generate([{"role": "user", "content": "Hello"}], max_tokens=2)
assert not {"torch", "transformers"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code, tiny_decoders.write(tmp_path)], check=True)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(sx.UnsupportedError, match=r"needs tokenizers.*sardonyx\[generate\]"):
        sx.LanguageModel(tmp_path)
