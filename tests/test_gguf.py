"""A GGUF file as the model, against the model that it was converted from."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_gguf import as_rounded, convert, make_source

from mtpsim import Model, MtpsimError
from mtpsim.prompts.encoding import encode_text
from mtpsim.targets.cpu import packed
from mtpsim.targets.digests import digests_of
from mtpsim.targets.gguf import checkpoint

TOKENS = list(range(3, 250, 6))
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_source(tmp_path_factory.mktemp("source"), tie_word_embeddings=True)


def logits_of(model):
    return model.runner.forward(TOKENS, model.runner.new_cache(len(TOKENS)), len(TOKENS)).logits


def error_of(model, module):
    """Of its logits, as a share of their size."""
    ours = logits_of(model)
    theirs = module(torch.tensor([TOKENS])).logits[0].numpy()
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        ("BF16", {}, "BF16 in float32"),
        ("F16", {}, "F16 in float32"),
        ("Q5_0", {}, "Q5_0 in float32"),
        ("Q4_0", {"dtype": "float32"}, "Q4_0 in float32"),
        ("Q8_0", {"runner": "transformers"}, "Q8_0 in float32"),
    ],
)
def test_a_file_is_dequantised_exactly_and_says_so(source, kind, options, name, caplog):
    model = Model(convert(source, "model.gguf", kind), **options)
    assert error_of(model, as_rounded(source, kind)) < 1e-5
    assert model.identity["dtype"] == name
    assert ("--dtype int8 is faster" in caplog.text) == (kind == "Q5_0")


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_blocks_run_as_they_are_stored(source, kind):
    model = Model(convert(source, "model.gguf", kind))
    module = as_rounded(source, kind)
    assert model.identity["dtype"] == kind
    assert model.identity == Model("model.gguf", dtype="int8").identity
    assert torch.equal(model.runner.embed(TOKENS), module.get_input_embeddings().weight[TOKENS])
    assert 1e-4 < error_of(model, module) < 0.05  # each product's input is rounded to 8 bits, as in llama.cpp
    assert model.weight_bytes == model.checkpoint.parameters * {"Q8_0": 34, "Q4_0": 18}[kind] // 32


def test_a_matrix_of_another_type_takes_8_bits_and_its_neighbours_stay_as_stored(source):
    others = ["embed_tokens", "1.self_attn.v"]
    model = Model(convert(source, "model.gguf", "Q4_0", others))
    module = as_rounded(source, "Q4_0", others)
    assert model.identity["dtype"] == "Q4_0"
    assert [matrix.arithmetic.bits for matrix in model.runner.matrices] == [4, 4, 4, 4, 8, 4, 4, 4, 8]
    assert np.array_equal(
        model.runner.blocks[1].attention_in.rows(range(64)), module.model.layers[1].self_attn.q_proj.weight
    )
    table = module.get_input_embeddings().weight[TOKENS]
    assert (model.runner.embed(TOKENS) - table).abs().max() < table.abs().max() / 127  # a step of 8 bits
    assert error_of(model, module) < 0.05


def test_int4_rounds_a_file_as_it_does_a_folder(source):
    whole = Model(convert(source, "whole.gguf"), dtype="int4")
    assert np.array_equal(logits_of(whole), logits_of(Model(source, dtype="int4")))
    narrowed = Model(convert(source, "blocks.gguf", "Q8_0"), dtype="int4")
    assert narrowed.dtype_name == "Q8_0 in int4"
    assert [matrix.arithmetic.bits for matrix in narrowed.runner.matrices] == [4] * 8 + [8]


@pytest.mark.parametrize(
    ("kind", "dtype", "draft_kind", "expected"),
    [
        ("Q4_0", "auto", None, "int4"),
        ("Q8_0", "auto", None, "int8"),
        ("Q5_0", "auto", None, "float32"),
        ("Q4_0", "float32", None, "float32"),
        ("Q5_0", "int8", "Q5_0", "Q5_0 in int8"),
        ("Q8_0", "auto", "F16", "F16 in int8"),
        ("F16", "bfloat16", "Q4_0", "Q4_0"),
    ],
)
def test_a_draft_model_is_rounded_as_the_target_is(source, kind, dtype, draft_kind, expected):
    target = Model(convert(source, "target.gguf", kind), dtype=dtype)
    draft = convert(source, "draft.gguf", draft_kind) if draft_kind else source
    assert target.beside(draft).dtype_name == expected


def test_the_unrounded_twin_that_check_runs_gives_no_notice_of_its_speed(source, caplog):
    logits_of(Model(convert(source, "model.gguf", "Q4_0")).in_precision("exact"))
    assert not caplog.text


def test_a_file_replaced_by_the_same_values_in_another_type_is_packed_anew(source, tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "LEAST_WEIGHTS", 0)
    shutil.copytree(source, tmp_path / "rounded")
    as_rounded(source, "Q4_0").save_pretrained(tmp_path / "rounded")
    expected = logits_of(Model(convert(source, "fresh.gguf", "Q4_0")))
    before = Model(convert(tmp_path / "rounded", "model.gguf"), dtype="int8")
    logits_of(before)
    after = Model(convert(source, "model.gguf", "Q4_0"))
    assert after.digests == before.digests
    assert np.array_equal(logits_of(after), expected)


def test_a_file_is_known_by_its_contents_and_a_wrong_path_is_told_the_right_one(source, tmp_path):
    assert Model(convert(source, "sha256-0123abcd", "Q4_0")).dtype_name == "Q4_0"
    with pytest.raises(MtpsimError, match="for a model in safetensors, give its folder"):
        Model(Path(source, "model.safetensors")).checkpoint  # noqa: B018
    path = convert(source, tmp_path / "model.gguf")
    with pytest.raises(MtpsimError, match=re.escape(f"such as {path}")):
        Model(tmp_path).checkpoint  # noqa: B018


def test_a_download_that_left_zeros_is_refused(source):
    path = Path(convert(source, "model.gguf", "Q4_0"))
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(MtpsimError, match="as an unfinished download has"):
        Model(path).checkpoint  # noqa: B018


@pytest.mark.parametrize("layout", ["qwen2", "qwen3"])
def test_qwen_keeps_its_biases_and_norms_and_is_not_permuted(layout, tmp_path):
    source = make_source(tmp_path / "source", layout=layout)
    assert error_of(Model(convert(source, "model.gguf")), as_rounded(source, "F32")) < 1e-5


def llama3_divisors(writer, low=1.0):
    wavelengths = 2 * np.pi * 5e5 ** (np.arange(8) / 8)
    smooth = np.clip((8192 / wavelengths - low) / (4 - low), 0, 1)
    writer.add_tensor("rope_freqs.weight", (1 / ((1 - smooth) / 32 + smooth)).astype(np.float32))


def scaling(kind):
    def change(writer):
        writer.add_string("llama.rope.scaling.type", kind)
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_orig_ctx_len(128)

    return change


@pytest.mark.parametrize(
    ("rope", "change"),
    [
        ({"rope_type": "linear", "factor": 4.0}, scaling("linear")),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}, scaling("yarn")),
        ({"rope_type": "llama3", "factor": 32.0, **LLAMA3}, llama3_divisors),
    ],
)
def test_rotary_scaling_is_applied(rope, change, tmp_path):
    source = make_source(tmp_path / "source", rope_parameters={"rope_theta": 5e5, **rope})
    assert error_of(Model(convert(source, "model.gguf", change=change)), as_rounded(source, "F32")) < 1e-5
    if rope["rope_type"] == "llama3":
        with pytest.raises(MtpsimError, match="rotates its keys in a way"):
            Model(convert(source, "other.gguf", change=lambda writer: llama3_divisors(writer, low=2.0))).checkpoint  # noqa: B018


def test_it_has_the_files_tokenizer_template_and_end_tokens(source):
    model = Model(convert(source, "model.gguf"))
    text = "it is  12 or so, déjà"
    assert encode_text(model, text) == encode_text(Model(source), text)
    assert model.tokenizer.decode(encode_text(model, text, raw=True)) == text
    assert model.generation.end_tokens == {1, 2}
    assert encode_text(model, "so", raw=True)[0] != 0
    assert encode_text(Model(convert(source, "llama3.gguf", splitter="llama-bpe")), "so", raw=True)[0] == 0


def test_a_split_file_is_read_whole_from_any_part(source):
    convert(source, "split.gguf", "Q8_0", split_max_tensors=8)
    parts = sorted(Path().glob("split-*"))
    assert len(parts) == 3
    assert Model(parts[1]).identity["digest"] == Model(convert(source, "whole.gguf", "Q8_0")).identity["digest"]
    parts[0].rename("renamed.gguf")
    for name, cause in [(parts[1], "there is no file split-00001"), ("renamed.gguf", "is one of 3 parts")]:
        with pytest.raises(MtpsimError, match=cause):
            Model(name).checkpoint  # noqa: B018


@pytest.mark.parametrize("kept", [0, 10, 400, 3000, 5000, -100])
def test_a_file_that_is_cut_short_is_refused(source, kept):
    path = Path(convert(source, "model.gguf", "Q4_0"))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(MtpsimError, match="copy or download it again"):
        Model(path).checkpoint  # noqa: B018


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"family": "gemma3"}, "the architecture gemma3"),
        ({"change": lambda writer: writer.add_expert_count(8)}, "llama with experts"),
        ({"change": lambda writer: writer.add_rope_dimension_count(8)}, "rotates its keys"),
        ({"change": scaling("longrope")}, "rotary scaling"),
        ({"change": lambda writer: writer.add_tensor("blk.0.attn_q.bias", np.ones(64, np.float32))}, "attn_q.bias"),
        ({"splitter": "falcon"}, "split as falcon"),
    ],
)
def test_what_would_be_read_wrongly_is_refused(source, options, cause, cli):
    status, _, error = cli("generate", "a", "--drafter", "plain", "--model", convert(source, "model.gguf", **options))
    assert status
    assert cause in error
    assert error.count("\n") == 1


def test_a_known_model_is_recognised_in_any_type_and_no_other_is(source, tmp_path, monkeypatch):
    original = Model(source)
    norms = [key for key in original.checkpoint.dtypes if "norm" in key]
    known = {digests_of(norms, original.checkpoint.tensor).whole: original.digests.whole}
    monkeypatch.setattr(checkpoint, "ORIGINALS", known)
    own = Model(convert(source, "own.gguf", "Q4_0"))
    other = Model(convert(make_source(tmp_path / "other", seed=1, tie_word_embeddings=True), "other.gguf", "Q4_0"))
    assert own.identity["original_weights"] == original.identity["weights"] != own.identity["weights"]
    assert own.checkpoint.is_the_model_of(original.identity)
    assert not own.checkpoint.changes_since(original.identity["config"])
    assert not other.checkpoint.is_the_model_of(original.identity)
