"""mtpsim's rounds against those that a real vLLM gave, as experiments/vllm_rounds.py recorded them."""

import json
from importlib import import_module
from pathlib import Path

import pytest

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
RECORDED = json.loads((EXPERIMENTS / "results/vllm_rounds.json").read_bytes())["cases"]
PROMPTS = 3


@pytest.mark.parametrize("name", RECORDED)
def test_each_drafter_gives_the_rounds_that_vllm_gave(name, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXPERIMENTS)
    script = import_module("vllm_rounds")
    case = script.CASES[name]
    script.save_target(case, tmp_path / "target")
    ours = script.simulate(case, tmp_path, script.prompts_of(case)[:PROMPTS], case.as_vllm or script.Change())
    theirs = [script.Answer(*line.split()) for line in RECORDED[name]["vllm_answers"][:PROMPTS]]
    assert [answer.rounds() for answer in ours] == [answer.rounds() for answer in theirs]
