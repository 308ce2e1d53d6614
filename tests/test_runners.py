import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import END, START, make_model, naive_greedy, stock

from mtpsim import Model, MtpsimError, generate
from mtpsim.prompts.encoding import encode_text
from mtpsim.targets.base import Feed

TOKENS = np.random.default_rng(0).integers(0, 45, 450).tolist()
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.float16, "tie_word_embeddings": True},
        {"dtype": torch.float32, "num_key_value_heads": 6, "head_dim": 70},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
        {"layout": "qwen2", "use_sliding_window": True, "sliding_window": 70, "max_window_layers": 2},
        {"layout": "qwen3", "sliding_window": 70},
        {"layout": "mistral", "sliding_window": 70},
    ],
)
def test_tuned_runner_agrees_with_its_oracle(tmp_path, options):
    folder = make_model(tmp_path / "model", **options)
    seen = []
    for runner in (Model(folder, runner=name).runner for name in ("tuned", "transformers")):
        cache = runner.new_cache(len(TOKENS))
        passes = [runner.forward(part, cache, scored=5) for part in (TOKENS[:444], TOKENS[444:])]
        seen.append([*passes[0], *passes[1], *cache.read(1), runner.embed([7, 40]), runner.output_rows([7, 40])])
    for ours, theirs in zip(*seen, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-3)


@given(st.lists(st.integers(1, 17), min_size=1, max_size=8))
def test_tuned_logits_are_the_same_bits_however_the_rows_are_grouped(model, sizes):
    runner, total = model.runner, sum(sizes)
    whole = runner.forward(TOKENS[:total], runner.new_cache(total), scored=total).logits
    cache = runner.new_cache(total)
    parts = [runner.forward(TOKENS[cache.length : cache.length + size], cache, scored=size).logits for size in sizes]
    assert np.array_equal(np.concatenate(parts), whole)


@pytest.mark.parametrize("accepted", range(6))
def test_rollback_leaves_no_trace_of_rejected_drafts(either_runner, accepted):
    runner, cache = either_runner.runner, either_runner.runner.new_cache(64)
    runner.forward(TOKENS[:29], cache, scored=0)
    runner.forward(TOKENS[29:35], cache, scored=6)
    cache.truncate(30 + accepted)
    fresh = stock(either_runner)(torch.tensor([[*TOKENS[: 30 + accepted], 9]])).logits[0, -1:]
    np.testing.assert_allclose(runner.forward([9], cache, scored=1).logits, fresh, atol=1e-4)
    with pytest.raises(ValueError, match="cannot truncate"):
        cache.truncate(cache.length + 1)


@pytest.mark.parametrize("precision", ["exact", "int8 products"])
def test_a_batch_gives_each_sequence_the_bits_that_it_gets_alone(model, precision):
    runner = model.in_precision(precision).runner
    texts = [TOKENS[:9], TOKENS[100:170], TOKENS[200:202]]
    caches = [runner.new_cache(len(text)) for text in texts]
    runner.forward_batch([Feed(text[:-1], cache) for text, cache in zip(texts, caches, strict=True)])
    passes = runner.forward_batch([Feed(text[-1:], cache) for text, cache in zip(texts, caches, strict=True)])
    for text, batched in zip(texts, passes, strict=True):
        alone = runner.forward(text, runner.new_cache(len(text)), scored=1)
        assert np.array_equal(batched.logits, alone.logits)


def test_the_corpus_is_written_from_nearly_the_targets_distribution(model):
    exact, rounded = (
        torch.tensor(runner.forward(TOKENS, runner.new_cache(len(TOKENS)), len(TOKENS)).logits).log_softmax(1)
        for runner in (model.runner, model.in_precision("int8 products").runner)
    )
    divergence = (exact.exp() * (exact - rounded)).sum(1).mean()
    agreement = (exact.argmax(1) == rounded.argmax(1)).float().mean()
    # The corpus runner multiplies in int8, so single logits are off by tenths, and a bound on the worst says little.
    # Here the mean KL divergence is 0.002 nats with VNNI, and 0.0033 with AVX2's coarser rounding. The bound is
    # below the 0.008 that one bit less of precision would give, since that makes it four times as large.
    assert divergence < 0.006
    # A random model's best logits lie close together, so 94% of its top tokens stay with VNNI, and 92% with AVX2.
    assert agreement > 0.88


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"layout": "gpt2"}, "gpt2"),
        ({"attention_bias": True}, "biases"),
    ],
)
def test_other_layouts_fall_back_with_a_notice_and_stay_lossless(tmp_path, caplog, options, reason):
    model = Model(make_model(tmp_path / "model", **options))
    assert generate("abab abab", "lookup", model=model, max_new_tokens=30).token_ids == naive_greedy(
        model, "abab abab", 30
    )
    assert reason in caplog.text
    with pytest.raises(MtpsimError, match=reason):
        generate("a", "plain", model=Model(model.name, runner="tuned"))


def test_a_sliding_window_rolls_back(tmp_path, small_folder):
    model = Model(make_model(tmp_path / "model", layout="mistral", sliding_window=8), runner="transformers")
    output = generate("abab abab", "draft", model=model, draft_model=small_folder, max_new_tokens=20)
    assert output.token_ids == naive_greedy(model, "abab abab", 20)


def test_a_state_that_cannot_roll_back_is_refused(tmp_path):
    with pytest.raises(MtpsimError, match="roll back"):
        generate("a", "lookup", model=make_model(tmp_path / "model", layout="mamba"))


@pytest.mark.parametrize(
    ("environment", "prelude", "reason"),
    [({"NUMBA_CPU_NAME": "generic"}, "", "AVX2"), ({}, "sys.modules['numba'] = None", "numba does not load")],
)
def test_other_process_without_kernels_falls_back_to_torch(model, heads, environment, prelude, reason):
    if environment and os.uname().machine != "x86_64":
        pytest.skip("every Arm CPU has NEON")
    program = f"import sys\n{prelude}\nfrom mtpsim.cli.main import main\nmain()"
    arguments = ["generate", "abc", "--model", model.name, "--drafter", heads["mtp"], "--max-new-tokens", "9", "--json"]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert reason in done.stderr
    assert json.loads(done.stdout)["token_ids"] == naive_greedy(model, "abc", 9)


def test_the_start_token_comes_once_with_or_without_a_template(model, tmp_path):
    assert encode_text(model, "ab") == [START, 23, 33, 3, 4, END, 3, 33]
    assert encode_text(model, "ab", raw=True) == [START, 3, 4]
    assert encode_text(Model(make_model(tmp_path / "base", template=None)), "ab") == [START, 3, 4]


def test_the_digest_follows_the_weights_and_not_the_files(model, tmp_path):
    resaved = make_model(tmp_path / "resaved", seed=5)
    assert Model(resaved).checkpoint.digests.whole != model.checkpoint.digests.whole
    Path(resaved, "model.safetensors").unlink()
    stock(model).save_pretrained(resaved, max_shard_size="100KB")
    assert Model(resaved).checkpoint.digests.whole == model.checkpoint.digests.whole
    assert generate("a", "plain", model=resaved, max_new_tokens=9).token_ids == naive_greedy(model, "a", 9)


@pytest.mark.parametrize("workers", [1, 3, 7, 64])
def test_any_number_of_workers_gives_the_same_bits(model, monkeypatch, workers):
    """With more workers than threads, some start only after the pass is over."""
    runner, texts = model.runner, [TOKENS[index : index + 1 + 29 * index % 47] for index in range(7)]
    alone = [runner.forward(text, runner.new_cache(50), 1).logits for text in texts]
    monkeypatch.setattr("torch.get_num_threads", lambda: workers)
    passes = runner.forward_batch([Feed(text, runner.new_cache(50)) for text in texts])
    assert np.array_equal([one.logits for one in passes], alone)
