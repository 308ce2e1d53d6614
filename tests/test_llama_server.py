"""`measure` against a real llama-server on loopback, which serves tiny random models."""

import shutil
import string

import gguf
import numpy as np
import pytest

from experiments.engines.llama_server import serving
from mtpsim import MtpsimError, import_log, measure

PROGRAM = shutil.which("llama-server")
PROMPTS, DEPTH, WIDTH = ["one", "two words", "and three more"], 3, 32
pytestmark = pytest.mark.skipif(not PROGRAM, reason="needs llama-server on the PATH")


def tiny_gguf(path, seed):
    """It writes only letters, since the other tokens' logits are 0, and so never stops by itself."""
    others = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens, random = [*others, *string.ascii_letters], np.random.default_rng(seed)
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * 52])
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")
    embeddings, output = random.standard_normal((2, len(tokens), WIDTH), np.float32)
    output[: len(others)] = 0
    writer.add_tensor("token_embd.weight", embeddings)
    writer.add_tensor("output.weight", output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", random.standard_normal((WIDTH, WIDTH), np.float32) / 6)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("twin", [True, False])
def test_a_twin_has_every_draft_accepted_and_a_stranger_next_to_none(tmp_path, monkeypatch, twin):
    monkeypatch.setattr("mtpsim.report.quick.draw_quick_charts", lambda _: None)
    target = ["-t", 1, "-m", tiny_gguf(tmp_path / "target.gguf", 0)]
    drafting = ["-md", tiny_gguf(tmp_path / "draft.gguf", 0 if twin else 1), "--spec-type", "draft-simple"]
    drafting += ["--spec-draft-n-max", DEPTH, "--spec-draft-p-min", 0]
    with (
        serving(PROGRAM, target + drafting, tmp_path / "drafting.log") as server,
        serving(PROGRAM, target, tmp_path / "plain.log") as plain,
    ):
        run = measure(server, PROMPTS, baseline=plain, depth=DEPTH, max_new_tokens=1 + 5 * (DEPTH + 1))
        with pytest.raises(MtpsimError, match="--spec-type"):
            measure(plain, PROMPTS)
    (row,), (load,) = run.results, run.summary["load"]
    assert load["same_as_plain"] == len(PROMPTS)
    if twin:
        assert (row["rounds"], row["accepted"], row["acceptance_length"]) == (15, 45, DEPTH + 1)
        assert (row["acceptance_rate"], row["position_acceptance"]) == (1, [1] * DEPTH)
        assert row["acceptance_length_new_text"] == DEPTH + 1
    else:
        assert 1 <= row["acceptance_length"] < 1.2


def test_an_ngram_drafter_that_remembers_is_measured_once_and_is_no_baseline(tmp_path):
    flags = ["-m", tiny_gguf(tmp_path / "target.gguf", 0), "-t", 1, "--spec-type", "ngram-mod"]
    with serving(PROGRAM, flags, tmp_path / "server.log") as server:
        run = measure(server, PROMPTS, max_new_tokens=4)
        assert (run.results[0]["acceptance_length"], run.summary["servers"]["server"]["remembers"]) == (1, True)
        with pytest.raises(MtpsimError, match="remembers earlier requests"):
            measure(server, PROMPTS, max_new_tokens=4)
        with pytest.raises(MtpsimError, match="is drafting, so it is no baseline"):
            measure(server, PROMPTS, drafter="plain")


def test_a_router_with_samplers_of_its_own_gives_the_plain_answers(tmp_path):
    (tmp_path / "models").mkdir()
    target = tiny_gguf(tmp_path / "models/target.gguf", 0)
    samplers = ["--presence-penalty", 2, "--dry-multiplier", 3, "--xtc-probability", 1, "--mirostat", 2]
    drafting = ["-md", target, "--spec-type", "draft-simple", "--spec-draft-n-max", DEPTH, "--spec-draft-p-min", 0]
    with (
        serving(PROGRAM, ["--models-dir", target.parent, "-t", 1, *samplers, *drafting], tmp_path / "log") as router,
        serving(PROGRAM, ["-m", target, "-t", 1], tmp_path / "plain.log") as plain,
    ):
        run = measure(router, PROMPTS, model="target", baseline=plain, concurrency="1,4", max_new_tokens=41)
    assert [(row["same_as_plain"], row["concurrency_reached"]) for row in run.summary["load"]] == [(3, 1), (3, 1)]
    assert run.summary["servers"]["server"]["weights"] == "target.gguf"
    (imported,) = import_log(tmp_path / "log").results
    assert (imported["model"], imported["acceptance_rate"]) == (str(target), 1)
