"""mtpsim's rounds against those that a real vLLM gave, as experiments/engines/vllm_rounds.py recorded them."""

import json
from pathlib import Path

import pytest

from experiments.engines import vllm_rounds as script

RECORDED = json.loads((Path(script.__file__).parent / "results/vllm_rounds.json").read_bytes())["cases"]
PROMPTS = 3


@pytest.mark.parametrize("name", RECORDED)
def test_each_drafter_gives_the_rounds_that_vllm_gave(name, tmp_path):
    case = script.CASES[name]
    script.save_target(case, tmp_path / "target")
    ours = script.simulate(case, tmp_path, script.prompts_of(case)[:PROMPTS], case.as_vllm or script.Change())
    theirs = [script.Answer(*line.split()) for line in RECORDED[name]["vllm_answers"][:PROMPTS]]
    assert [answer.rounds() for answer in ours] == [answer.rounds() for answer in theirs]
