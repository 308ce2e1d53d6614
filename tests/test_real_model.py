"""A few runs on the default models. The first downloads about 1 GB."""

import re
from pathlib import Path

import pytest
import torch
from tiny import rounds_of, stock

from mtpsim import Model, compare, sweep

pytestmark = pytest.mark.real
ROOT = Path(__file__).parent.parent


def test_every_drafter_helps_and_gives_transformers_own_tokens():
    model, prompt = Model(runner="tuned"), "Write a Python function that returns the largest number in a list."
    run = compare(prompts=[prompt], model=model, max_new_tokens=48)
    ids = torch.tensor([model.tokenizer.encode_prompt(prompt)])
    expected = stock(model).generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=48)
    assert [output.token_ids for output in run.outputs] == [expected[0, ids.shape[1] :].tolist()] * 5
    lengths = {row["drafter"]: row["acceptance_length"] for row in run.results}
    assert lengths["plain"] == 1 < lengths["lookup"]
    assert min(lengths["mtp"], lengths["eagle"], lengths["draft"]) > 1.5

    replayed = sweep(prompts=[prompt], model=model, depths=5, max_new_tokens=48)
    assert [rounds_of(output) for output in replayed.outputs] == [rounds_of(output) for output in run.outputs]


@pytest.mark.parametrize("page", ["docs/python.md", "docs/drafters.md"])
def test_the_examples_in_the_docs_run(page, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    exec(example, {})
    assert re.search(r"\d\.\d", capsys.readouterr().out)
