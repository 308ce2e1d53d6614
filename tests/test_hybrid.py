import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from tiny import build_drafters, naive_greedy, random_logits

from mtpsim import compare
from mtpsim.drafters.evidence import CANDIDATES, FEATURES, evidence
from mtpsim.drafters.hybrid import gate_text
from mtpsim.heads.vocabulary import as_string


def naive_counts(text):
    """For each token of the text, the features that are counts, straight from their definitions."""
    end = len(text)

    def match(at):
        return max(size for size in range(min(at, 24) + 1) if text[at - size : at] == text[end - size :])

    def gapped(at):
        return sum(0.8 ** (back - 1) for back in range(1, min(at, 15) + 1) if text[at - back] == text[-back])

    def recency(token):
        backs = [back for back in range(min(16, end)) if text[-1 - back] == token]
        return 0.9 ** backs[0] / text.count(token) ** 0.5 if backs else 0

    def unordered(at):
        return sum(0.8 ** (at - 1 - before) * recency(text[before]) for before in range(at))

    def repeats(size):
        runs = [text[at : at + size] for at in range(end - size + 1)]
        return sum(0.9**back for back, run in enumerate(runs[::-1][:32]) if run in runs[: -1 - back])

    matches, counts = [match(at) for at in range(end)], {}
    for token in set(text):
        places = [at for at in range(end) if text[at] == token]
        best = max(places, key=lambda at: (gapped(at), at))
        counts[token] = {
            "longest match": max(matches[at] for at in places),
            "places": len(places),
            **{f"places with a match of {size}": sum(matches[at] >= size for at in places) for size in (1, 2, 4)},
            "best match with gaps": gapped(best),
            "best match in any order": max((unordered(at) for at in places if end - at > 16), default=0),
            "distance to its best match": end - best,
            "distance to its last place": end - places[-1],
            "newness after its best match": 1 / text.count(text[best + 1]) if best + 1 < end else 0,
            "longest match of any token": max(matches),
            **{f"all matches of {size}": sum(length >= size for length in matches) for size in (1, 2)},
            "best match with gaps of any token": max(map(gapped, range(end))),
            "recent pairs seen before": repeats(2),
            "recent triples seen before": repeats(3),
            "length of the text": end,
        }
    return counts


@given(st.lists(st.lists(st.integers(0, 29), min_size=1, max_size=30), min_size=1, max_size=3), st.data())
def test_the_evidence_is_what_its_names_say(phrases, data):
    chosen = data.draw(st.lists(st.sampled_from(phrases), min_size=1, max_size=5))
    text = [token for one in chosen for token in one]
    vocabulary, logits = np.arange(40)[::-1].copy(), random_logits(0, 40)
    (places, rows), counts = evidence(as_string(text), logits, vocabulary), naive_counts(text)
    assert len(set(places)) == len(rows) == min(CANDIDATES, len(counts))
    for place, row in zip(places, rows, strict=True):
        log_probs = log_softmax(logits)
        wanted = {name: np.log1p(count) for name, count in counts[vocabulary[place]].items()} | {
            "the head's greatest chance": np.exp(log_probs.max()),
            "the head's log chance": max(log_probs[place], -16),
            "the head's chance": np.exp(log_probs[place]),
            "rarity": np.log1p(place),
        }
        found = dict(zip(FEATURES, row, strict=True))
        if found.pop("the lookup's choice"):
            assert 0 < found["longest match"] == pytest.approx(found["longest match of any token"])
        assert found == pytest.approx(wanted, abs=1e-4)


def test_the_gate_is_the_network_that_its_file_describes(model, heads):
    (drafter,), gate = build_drafters([f"{heads['mtp']}+lookup"], model, None), json.loads(gate_text("head"))
    text, logits, vocabulary = "the cat sat on the mat, and the cat sat on the ", random_logits(0, 128), np.arange(128)
    (places, rows), wanted, later = evidence(text, logits, vocabulary), logits.copy(), gate["later"]
    hidden = rows @ np.array([gate["inputs"][name] for name in FEATURES]) + later["biases"]
    wanted[places] += np.maximum(hidden, 0) @ later["output"] + later["offset"]
    np.testing.assert_allclose(drafter.process_logits(logits, vocabulary, text), wanted, atol=1e-4)


def test_the_evidence_is_the_same_without_numba():
    code = (
        "import numpy as np; from mtpsim.drafters.evidence import evidence, gated; "
        "from mtpsim.drafters.hybrid import _layers; from mtpsim.drafters.compiled import likeliest; "
        "text = 'the cat sat on the mat, and the cat sat on the ' * 2; "
        "given = text, np.sin(np.arange(128.0)), np.arange(128); "
        "children = likeliest(gated(*given, _layers('head')), given[2], 1.0, 5); "
        "print(np.append(evidence(*given)[1], children).tolist())"
    )
    compiled, plain = (
        json.loads(subprocess.check_output([sys.executable, "-c", first + code]))
        for first in ("", "import sys; sys.modules['numba'] = None; ")
    )
    np.testing.assert_allclose(compiled, plain, atol=1e-4)


def test_a_long_match_overrules_the_head_and_a_short_one_does_not(model, heads):
    (drafter,), vocabulary = build_drafters([f"{heads['mtp']}+lookup"], model, None), np.arange(3000)
    logits, filler = np.zeros(3000, np.float32), list(range(1000, 1100))
    logits[[50, 700]] = 9, 7  # the head leans to 50, and the text goes on with 700
    assert list(json.loads(gate_text("head"))["inputs"]) == list(FEATURES)
    for match, draft in (([], 50), ([3], 50), (list(range(200, 212)), 700)):
        text = [*filler[:50], *match, 700, *filler[50:], *match]
        weighed = drafter.process_logits(logits, vocabulary, as_string(text))
        assert weighed.argmax() == draft
        assert set(np.flatnonzero(weighed != logits)) <= set(text)


def test_it_is_lossless_and_is_labelled_a_hybrid(cli, model, heads):
    run = compare([heads["mtp"], f"{heads['mtp']}+lookup"], ["the cat"], model=model, max_new_tokens=200, out="run")
    _, head, hybrid = run.results
    assert run.outputs[2].token_ids == naive_greedy(model, "the cat", 200)
    assert (head["hybrid"], hybrid["hybrid"], hybrid["drafter"]) == (False, True, "mtp:mtp+lookup")
    assert [one.drafts for one in run.outputs[2].rounds] != [one.drafts for one in run.outputs[1].rounds]
    assert cli("report", "run", "--formats", "svg")[0] == 0
    for name in ("figures/acceptance_length.svg", "tables/table_results.md", "tables/table_differences.tex"):
        text = (run.folder / "report" / name).read_text(encoding="utf-8")
        assert text.count("hybrid") == text.count("+lookup") > 0
