"""A draft model, as stored and in int8, against transformers run anew on every path."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import build_drafters, make_model, rounds_of, stock

from mtpsim import Model, MtpsimError, compare, project, sweep
from mtpsim.engine.drafter import Context
from mtpsim.heads.steppers import Branches

PROMPTS = ["the cat sat on the mat", "z", "abc abc abc, 0123456789?"]


def rounded(matrix):
    scales = matrix.abs().amax(1, keepdim=True) / 127
    return (matrix / scales.clamp(min=1e-30)).round() * scales


def oracle(small, is_int8):
    module = stock(small)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if is_int8 and (name.endswith("_proj.weight") or name == "lm_head.weight"):
                weight.copy_(rounded(weight))
    return lambda text: module(torch.tensor([text])).logits[0, -1].detach().numpy()


@pytest.mark.parametrize(("name", "runner"), [("draft", "tuned"), ("draft", "transformers"), ("draft-int8", "auto")])
def test_every_row_of_a_tree_is_the_models_own_and_so_it_is_after_any_path_is_kept(model, tmp_path, name, runner):
    small = Model(make_model(tmp_path / "small", seed=2, num_hidden_layers=2), runner=runner)
    (drafter,), wanted = build_drafters([name], model, small), oracle(small, name == "draft-int8")
    text, vocabulary = [0, 30, 5, 41, 7], drafter.head.vocabulary.copy()
    stepper = drafter.head.stepper
    memory = stepper.new_memory(Context(text, None, None, 40))
    levels = [{0b1: [9], 0b10: [8]}, {0b110: [8, 4], 0b1001: [9, 4], 0b10010: [8, 6]}, {0b110010: [8, 6, 3]}]
    for accepted in ([8, 6, 3, 11], [], [12], [9, 13], [8, 4, 14], [9, 4, 3], []):
        vocabulary.add(text)
        guesses, paths = [stepper.begin([memory], [Context(text, None, None, 40)])], [[]]
        for level in levels:
            guesses.append(stepper.extend([Branches(memory, [path[-1] for path in level.values()], list(level))]))
            paths += level.values()
        logits = vocabulary.logits(np.concatenate(guesses))
        np.testing.assert_allclose(
            logits,
            [wanted(text + path)[vocabulary.tokens] for path in paths],
            atol=2e-2 if name == "draft-int8" else 2e-4,
        )  # its cache is float16
        text = text + accepted


def test_int8_drafts_a_third_of_the_tokens_and_those_of_the_text_that_it_has(model, tmp_path):
    small = make_model(tmp_path / "small", letters="abcdefghijklmnopqrstuvwxyz .,?:\n012345")
    (drafter,) = build_drafters(["draft-int8"], model, small)
    vocabulary = drafter.head.vocabulary.copy()
    assert vocabulary.sizes_along([3, 30, 44, 20, 30]) == [14, 14, 15, 15, 16, 16]
    assert vocabulary.tokens.tolist() == [*range(14), 30, 20]


@pytest.mark.parametrize("options", [{"depths": "1,4"}, {"depths": 3, "tree": 6}])
def test_each_form_is_lossless_and_replays_as_it_decodes(model, options):
    """The target drafts for itself, so that long paths are accepted."""
    names = ["draft", "draft-int8", "draft+lookup", "draft-int8+lookup"]
    replayed, live = (
        sweep(names, PROMPTS, model=model, draft_model=model, max_new_tokens=24, live=live, **options)
        for live in (False, True)
    )
    assert list(map(rounds_of, replayed.outputs)) == list(map(rounds_of, live.outputs))
    rows = [row for row in live.results if row["depth"]]
    assert {(row["drafter"], row["hybrid"]) for row in rows} == {(name, "+" in name) for name in names}
    assert {(row["same_as_plain"], row["tree"]) for row in rows} == {(3, options.get("tree", 0))}
    assert min(row["acceptance_length"] for row in rows) > 1.3


def test_a_draft_model_has_the_kernels_whichever_runner_the_target_has(model_folder, small_folder):
    drafters = build_drafters(["draft", "draft-int8"], Model(model_folder, runner="transformers"), small_folder)
    assert [drafter.head.model.runner_name for drafter in drafters] == ["tuned", "tuned"]


def test_without_the_kernels_int8_is_refused_by_name_and_left_out_by_default(model, tmp_path, caplog):
    small = make_model(tmp_path / "gpt2", layout="gpt2")
    with pytest.raises(MtpsimError, match=r"draft-int8 needs the tuned runner.*its layout is gpt2.*use draft"):
        build_drafters(["draft-int8"], model, small)
    run = compare(None, ["abc"], model=model, draft_model=small, max_new_tokens=4)
    assert [row["drafter"] for row in run.results] == ["plain", "draft", "lookup"]
    assert "Leaving out draft-int8" in caplog.text


def test_models_among_the_drafters_are_paired_and_named(model, small_folder, tmp_path, cli):
    others = [make_model(tmp_path / parent / "twin", seed=seed) for seed, parent in enumerate("ab")]
    run = sweep([*others, Model(small_folder), f"{small_folder}+lookup"], PROMPTS, model=model, depths=3)
    small = f"draft:{Path(small_folder).name}"
    assert [row.drafter for row in run.rows] == [
        "plain",
        *(f"draft:{name}" for name in others),
        small,
        f"{small}+lookup",
    ]
    assert run.rows[1].acceptance_rate == 1  # it has the target's weights
    assert len(run.summary["differences"]) == 6

    flags = ["--model", model.name, "--depths", 3, "--limit", 2, "--max-new-tokens", 8]
    status, out, _ = cli("sweep", "--drafters", "draft", "--draft-model", others[1], *flags)
    assert (status, "draft drafts with twin" in out) == (0, True)
    with pytest.raises(MtpsimError, match="tokenizer"):
        sweep([make_model(tmp_path / "other", letters="zyx")], PROMPTS, model=model)


def test_a_model_keeps_one_name_and_its_own_cost(model, tmp_path):
    first, second = (make_model(tmp_path / parent / "twin", seed=seed) for seed, parent in enumerate("ab"))
    asked = {"model": model, "max_new_tokens": 8, "depths": 2}
    sweep([first], PROMPTS, out="run", **asked)
    with pytest.raises(MtpsimError, match="its draft:twin would be run again"):
        sweep([first, second], PROMPTS, out="run", extend=True, **asked)
    run = sweep([first, f"{second}+lookup"], PROMPTS, **asked)
    names = [row.drafter for row in run.rows[1:]]
    assert names == [f"draft:{first}", f"draft:{second}+lookup"]

    served = {"drafter": ",".join(names), "model": "qwen3-235b", "batch": 1, "depths": 2}
    with pytest.raises(MtpsimError, match="give one for each"):
        project(run, draft_model="qwen3-0.6b", **served)
    answer = json.dumps(project(run, draft_model="qwen3-0.6b,qwen3-8b", **served))
    assert answer.index("a pass of qwen3-0.6b") < answer.index("a pass of qwen3-8b")


@pytest.mark.parametrize(("layout", "config"), [("bert", {}), ("llama", {"is_causal": False})])
def test_a_model_that_sees_later_tokens_is_refused(model, tmp_path, layout, config):
    with pytest.raises(MtpsimError, match="attends to later tokens"):
        sweep([make_model(tmp_path / "encoder", layout=layout, **config)], PROMPTS, model=model)
