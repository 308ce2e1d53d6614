"""A few runs on real models. They download about 2 GB."""

import os
import re
from pathlib import Path

import pytest
import torch
from tiny import naive_greedy, rounds_of, stock

from mtpsim import Model, check, compare, sweep
from mtpsim.prompts.encoding import encode_text

pytestmark = pytest.mark.real
LARGE = pytest.mark.skipif(not os.environ.get("MTPSIM_TEST_LARGE"), reason="3.4 GB; set MTPSIM_TEST_LARGE=1")
ROOT = Path(__file__).parent.parent


def test_every_drafter_helps_and_gives_transformers_own_tokens():
    model, prompt = Model(runner="tuned"), "Write a Python function that returns the largest number in a list."
    run = compare(prompts=[prompt], model=model, max_new_tokens=48)
    ids = torch.tensor([encode_text(model, prompt)])
    expected = stock(model).generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=48)
    assert [output.token_ids for output in run.outputs] == [expected[0, ids.shape[1] :].tolist()] * 6
    lengths = {row["drafter"]: row["acceptance_length"] for row in run.results}
    assert lengths["plain"] == 1 < lengths["lookup"]
    assert min(lengths["mtp"], lengths["eagle"], lengths["draft"], lengths["draft-int8"]) > 1.5
    copying = compare(
        ["mtp", "mtp+lookup"],
        ["Repeat exactly: Quill Marrow paints seven amber kettles."],
        model=model,
        max_new_tokens=16,
    )
    assert copying.results[2]["acceptance_length"] > copying.results[1]["acceptance_length"]

    replayed = sweep(prompts=[prompt], model=model, depths=5, max_new_tokens=48)
    assert [rounds_of(output) for output in replayed.outputs] == [rounds_of(output) for output in run.outputs]


def test_the_example_in_the_docs_runs(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(example, {})
    assert re.search(r"\d\.\d", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "draft", "runner"),
    [
        ("openai-community/gpt2", "distilbert/distilgpt2", "transformers"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None, "tuned"),
        pytest.param(
            "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", "tuned", marks=LARGE
        ),
    ],
)
def test_other_models_give_transformers_own_tokens_and_pass_the_checks(name, draft, runner):
    model = Model(name, device="cpu")
    prompt = "The three largest planets are"
    drafters = ["lookup", *["draft"] * bool(draft)]
    run = compare(drafters, [prompt], model=model, draft_model=draft, max_new_tokens=10)
    assert [output.token_ids for output in run.outputs] == [naive_greedy(model, prompt, 10)] * (1 + len(drafters))
    assert run.about["request"]["runner"] == runner
    assert check(drafters, [prompt], model=model, draft_model=draft, max_new_tokens=8, samples=16, depth=2)["passed"]
