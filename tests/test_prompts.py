from collections import Counter

import pytest

from mtpsim import MtpsimError, Prompt
from mtpsim.prompts import gather_prompts

CLEAN = '{"turns": ["Café\u2028?", "Later"], "category": "chat"}\n{"prompt": "def f():\\n    "}\n'
EXPECTED = [Prompt("Café\u2028?", "chat"), Prompt("def f():\n    ")]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n \n\n").encode(),
        CLEAN.strip().encode(),
        CLEAN.replace("turns", "Turns").replace("prompt", "PROMPT").encode(),
        CLEAN.replace('{"prompt"', '{"turns": null, "category": null, "prompt"').encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "p.jsonl").write_bytes(data)
    assert gather_prompts("p.jsonl") == EXPECTED
    assert gather_prompts("p.jsonl", limit=1) == EXPECTED[:1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"plain words", "line 3 is not JSON"),
        (b"[" * 100_000, "line 3 is not JSON"),
        (b'["a"]', "line 3 is not a JSON object"),
        (b'{"question": "a"}', 'line 3 has no text under "turns" or "prompt"'),
        (b'{"prompt": 7}', "line 3 has no text"),
        (b'{"turns": []}', "line 3 is empty"),
        (b'{"prompt": " "}', "line 3 is empty"),
        (b'{"prompt": "\\ud800"}', "line 3 is not valid Unicode"),
        (b'{"prompt": "caf\xe9"}', "line 3 is neither UTF-8 nor UTF-16"),
    ],
    ids=range(9),
)
def test_a_bad_row_is_named_by_its_line(tmp_path, line, message):
    (tmp_path / "p.jsonl").write_bytes(CLEAN.encode() + line)
    with pytest.raises(MtpsimError, match=message):
        gather_prompts("p.jsonl")


def test_the_built_in_prompts_cover_six_categories_evenly():
    whole, quick = gather_prompts(None, limit=1000), gather_prompts(None)
    assert len({prompt.text for prompt in whole}) == 60
    assert list(Counter(prompt.category for prompt in whole).values()) == [10] * 6
    assert list(Counter(prompt.category for prompt in quick).values()) == [2] * 6
