"""The RL experiment from end to end, on a tiny model with a reward that it can learn."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from tiny import make_model

from experiments.rl import run
from experiments.rl.analyse import SAMPLED, shares_of_time
from experiments.rl.grpo import last_whole_checkpoint
from experiments.rl.subject import level_temperature
from experiments.rl.tasks import Task

TOY = {"head_tokens": 2000, "steps": 6, "learning_rate": 3e-3, "new_tokens": 12, "followed_prompts": 2, "prompts": 12}


@patch("gc.collect", lambda: 0)
@patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
@patch("experiments.rl.subject.MOST_TRIES", 2)
@patch("experiments.rl.grpo.failed_checks", lambda task: [])
@patch.object(Task, "reward", lambda self, answer, has_ended: float(sum(map(answer.count, "aeiou")) > 2))
def test_one_command_answers_the_questions_and_does_nothing_twice():
    model = make_model(Path("model"), dtype=torch.float32, ends=True, max_position_embeddings=4096)
    options = TOY | {"model": model, "seeds": "0", "results": Path("results")}
    run.main(Path("work"), **options)
    written = Path("results/seed-0.json").read_bytes()
    seed = json.loads(written)
    assert seed["reward"]["after"] > seed["reward"]["before"] + 0.4
    assert seed["online_tokens"] > 0
    assert Path("results/training.png").is_file()
    for prompts in (seed["tasks"], seed["other"]):
        for way in SAMPLED:
            lost = prompts["all_text"][way]["frozen_change"]["value"]
            for split in ("trained_at_entropy_before", "base_at_entropy_after"):
                assert sum(part["value"] for part in prompts["causes"][split][way].values()) == pytest.approx(lost)

    with patch("experiments.rl.subject.measure", None), patch("experiments.rl.grpo.GRPOTrainer", None):
        run.main(Path("work"), **options)
    assert Path("results/seed-0.json").read_bytes() == written
    with pytest.raises(SystemExit, match="begun with other settings"):
        run.main(Path("work"), **options | {"learning_rate": 1e-3})

    shutil.rmtree("work/seed-0/policy/checkpoint-6/mtpsim")
    assert last_whole_checkpoint(Path("work/seed-0")) is None


@pytest.mark.parametrize("wanted", [0.45, 1.0, 1.9])
@pytest.mark.parametrize("power", [1.5, 5])
def test_the_search_finds_the_temperature_of_an_entropy(wanted, power):
    def entropy_at(temperature):
        return 8 * temperature**power / (3 + temperature**power)

    assert entropy_at(level_temperature(entropy_at, entropy_at(wanted))) == pytest.approx(entropy_at(wanted), rel=0.03)


def test_the_callbacks_share_is_of_the_time_of_the_training_alone():
    steps = {"1": {"all": 13, "measuring": 3}, "51": {"all": 32, "training online": 1.5, "saving": 0.5}}
    shares = shares_of_time(steps)
    assert shares["step_seconds"] == 20
    assert [shares[kind]["value"] for kind in ("callback", "measuring", "online")] == [5 / 40, 3 / 40, 2 / 40]
