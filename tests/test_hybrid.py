import numpy as np
import pytest
from scipy.special import softmax
from tiny import naive_greedy, random_logits

from mtpsim import compare
from mtpsim.drafters.choice import build_drafters
from mtpsim.drafters.hybrid import LOOKUP_WEIGHTS
from mtpsim.drafters.lookup import as_string


@pytest.mark.parametrize("size", range(8))
def test_the_lookups_token_is_mixed_in_by_the_length_of_its_match(model, heads, size):
    (drafter,) = build_drafters([f"{heads['mtp']}+lookup"], model, None)
    match, vocabulary, logits = list(range(10, 10 + size)), np.arange(30)[::-1], random_logits(size, 30)
    weight = (0, *LOOKUP_WEIGHTS, LOOKUP_WEIGHTS[-1])[size]
    mixed = drafter.weigh(logits, vocabulary, as_string([3, *match, 7, 4, *match]))
    np.testing.assert_allclose(softmax(mixed), (1 - weight) * softmax(logits) + weight * (vocabulary == 7), atol=1e-6)


def test_it_is_lossless_and_is_labelled_a_hybrid(cli, model, heads):
    run = compare([heads["mtp"], f"{heads['mtp']}+lookup"], ["the cat"], model=model, max_new_tokens=200, out="run")
    _, head, hybrid = run.results
    assert run.outputs[2].token_ids == naive_greedy(model, "the cat", 200)
    assert (head["hybrid"], hybrid["hybrid"], hybrid["drafter"]) == (False, True, "mtp:mtp+lookup")
    assert [one.drafts for one in run.outputs[2].rounds] != [one.drafts for one in run.outputs[1].rounds]
    assert cli("report", "run", "--formats", "svg")[0] == 0
    for name in ("acceptance_length.svg", "table_results.md", "table_differences.tex"):
        text = (run.folder / "report" / name).read_text(encoding="utf-8")
        assert text.count("hybrid") == text.count("+lookup") > 0
