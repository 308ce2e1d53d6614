"""Copying is counted by token, and a round is classed by the text before it."""

import csv
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from made_up import make_run, output, with_rows
from matplotlib.figure import Figure
from msgspec import structs

from mtpsim import MtpsimError, compare, load_run, plot, sweep, write_report
from mtpsim.cli.summary import print_summary
from mtpsim.results.copying import copied_share_of_text, copying_in
from mtpsim.results.metrics import summarise
from mtpsim.settings import Settings

PASSAGE = "The lighthouse keeper climbed the stairs each evening, and trimmed the wick before the fog came in."
CODE = '''def total_weight(parcels, limit):
    """Add up the weights of the parcels that are under the limit."""
    light = [parcel for parcel in parcels if parcel.weight < limit]
    return sum(parcel.weight for parcel in light)
'''
CHINESE = "灯塔看守人每天傍晚爬上楼梯在雾来之前修剪灯芯"
LISTING = "".join(
    f"{number:6}\t{line}\n" for number, line in enumerate(["a = 1", "b = a + 2", "c = b * 3", "d = c - 4096"])
)


def words(text):
    return tuple(re.findall(r"\s*\S+", text))


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        (f"Repeat this: {PASSAGE}", PASSAGE.replace(", ", ",\n")),
        (CODE, CODE.replace("    ", "\t")),
        (CODE, "".join(f"        {line}\r\n" for line in CODE.splitlines())),
        (json.dumps({"role": "tool", "content": CODE}), CODE),
        (CODE, json.dumps(CODE)[1:-1]),
        (LISTING, "a = 1\nb = a + 2\nc = b * 3\nd = c - 4096"),
        (json.dumps(LISTING), "a = 1\nb = a + 2\nc = b * 3\nd = c - 4096"),
        ("Order:\n48213\n99017\n10244\n73650\n20918", "48213\n99017\n10244\n73650\n20918"),
        (f"请重复{CHINESE}", CHINESE[:12]),
    ],
    ids=["rewrapped", "tabs", "indented", "result", "call", "listing", "escaped listing", "numbers", "Chinese"],
)
def test_a_copy_is_found_however_it_is_laid_out_or_cut_into_tokens(prompt, answer):
    for pieces in (words(answer), tuple(answer), tuple(re.findall(".{1,3}", answer, re.DOTALL))):
        assert copying_in(prompt, pieces).copied.all()


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        (PASSAGE, "The lighthouse was old, and its keeper took the stairs slowly before the dawn."),
        (CODE, "if not parcels:\n            return 0\n            # weights are in grams"),
        (CHINESE, "灯塔看守人是一位非常尽责的老人他从不在傍晚休息"),
        ("", ""),
        ("", "\ud800"),
    ],
)
def test_a_short_coincidence_is_no_copy(prompt, answer):
    assert not np.any(copying_in(prompt, words(answer)))
    assert copied_share_of_text(prompt, answer) == 0


@pytest.mark.parametrize("unit", [("\n",), ("0",), (" ha",), ("7", "\n"), words(" I am very sorry.")])
def test_a_loop_is_copied_from_its_second_lap(unit):
    copying = copying_in("Go on.", unit * 40)
    assert not copying.copied[: len(unit)].all()
    assert copying.copied[len(unit) :].all()
    assert copying.under_way[len(unit) + 16 :].all()


def test_an_edit_is_new_and_the_code_around_it_is_copied():
    pieces = words(CODE.replace("< limit]", "<= ceiling]"))
    assert np.compress(~copying_in(CODE, pieces).copied, pieces).tolist() == [" <=", " ceiling]"]


def test_a_templates_header_does_not_make_an_answer_start_in_a_copy():
    header = "<|start_of_turn|>the assistant speaks\n"
    assert not np.any(copying_in(f"{header}Yes.{header}", ("Yes", ",", " gladly")))


def test_all_that_the_target_read_counts_as_the_prompt():
    made = output([3] * 3, pieces=words(PASSAGE), prompt="Say it again.")
    assert made.copied_share == 0
    assert replace(made, rendered_prompt=f"assistant: {PASSAGE} user: Say it again.").copied_share == 1


def test_what_follows_has_no_say_in_whether_a_copy_is_under_way():
    rng = np.random.default_rng(0)
    prompt = f"{CODE}{json.dumps(LISTING)}{CHINESE}"
    text = "".join(prompt[start : start + 45] for start in rng.integers(len(prompt), size=8))
    pieces = tuple(re.findall(".{1,2}", text, re.DOTALL))
    whole = copying_in(prompt, pieces).under_way
    assert 0.2 < whole.mean() < 0.8
    for at in range(len(pieces)):
        assert copying_in(prompt, (*pieces[:at], "?")).under_way[at] == whole[at]


def patchwork(rng):
    """A prompt, and an answer that takes turns at new words and at stretches of the prompt."""
    fresh = iter(f" {''.join(letters)}" for letters in rng.choice(list("abcdefghijklmnop"), (3000, 5)))
    prompt = [next(fresh) for _ in range(1500)]
    answer = []
    for start in range(0, 1500, 30):
        answer += [next(fresh) for _ in range(rng.integers(2, 10))] + prompt[start : start + rng.integers(6, 20)]
    return "".join(prompt), answer


def test_a_drafter_with_a_constant_chance_has_the_same_length_on_new_and_on_copied_text():
    rng = np.random.default_rng(0)
    outputs = []
    for index in range(100):
        prompt, pieces = patchwork(rng)
        accepted = np.minimum(rng.geometric(0.3, 200) - 1, 5).tolist()
        outputs.append(output(accepted, depth=5, index=index, pieces=pieces, prompt=prompt))
    (row,) = summarise(outputs, Settings(max_new_tokens=9)).results
    copying_rounds = row.rounds - row.rounds_new_text
    in_copies = (row.tokens - row.acceptance_length_new_text * row.rounds_new_text) / copying_rounds
    assert min(copying_rounds, row.rounds_new_text) > 8000
    expected = pytest.approx(sum(0.7**at for at in range(6)), abs=0.06)  # three standard errors of 8,000 rounds
    assert row.acceptance_length_new_text == expected
    assert in_copies == expected

    # The bound is tight enough to catch a rule that looks at what a round emitted.
    by_outcome = [
        len(latest.tokens)
        for made in outputs
        for start, latest in zip(made.round_starts, made.rounds, strict=True)
        if not made.copying.copied[start : start + len(latest.tokens)].any()
    ]
    assert np.mean(by_outcome) != expected


def test_a_row_counts_copied_tokens_and_the_rounds_that_start_in_new_text():
    pieces = ("Well", ",", " so", ":", *words(" " + PASSAGE))
    # Rounds start at tokens 1, 2, 4, 8 and 12. Tokens 4 to 7, "The lighthouse keeper climbed", show the copy.
    made = output([0, 1, 3, 3, 3], pieces=pieces, prompt=PASSAGE, category="edit")
    (row,) = summarise([made], Settings(max_new_tokens=9)).results
    for figures in (row, *row.by_category):
        assert figures.copied_share == 12 / 15
        assert (figures.rounds_new_text, figures.acceptance_length_new_text) == (3, 7 / 3)


def test_a_copy_is_found_in_a_prompt_of_a_million_characters():
    prompt = "".join(np.random.default_rng(0).choice(list("abcdefgh \n"), 10**6))
    assert copying_in(prompt, (*words(prompt[900_000:900_200]), " xyz")).copied.tolist()[-2:] == [True, False]


def test_live_and_replayed_runs_agree(model):
    options = {"prompts": ["abab", "the cat", "1, 2"], "model": model, "max_new_tokens": 100}
    rows = [compare(["lookup"], depth=3, **options).results[1], sweep(["lookup"], depths=3, **options).results[1]]
    for field in ("copied_share", "acceptance_length_new_text", "acceptance_length_new_text_ci95"):
        assert rows[0][field] == rows[1][field] is not None


@pytest.fixture
def editing():
    """Each answer opens with a few words of its own, and goes on to copy the prompt."""
    pieces = words(f"Sure, here is what I have made of it for you today: {CODE} {PASSAGE}")
    return make_run("editing", prompts=12, pieces=pieces, rendered_prompt=f"{CODE} {PASSAGE}")


def lengths_of(run, field):
    return [row[field] for row in run.results if row["drafter"] == "mtp"]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({}, "acceptance_length"),
        ({"length": "new-text"}, "acceptance_length_new_text"),
        ({"published": True}, "acceptance_length_new_text"),
        ({"published": True, "length": "all-text"}, "acceptance_length"),
    ],
)
def test_a_figure_draws_either_length_and_new_text_beside_published_ones(editing, options, field):
    axes = plot(editing, "acceptance_length", ax=Figure().subplots(), **options)
    assert lengths_of(editing, "acceptance_length") != lengths_of(editing, "acceptance_length_new_text")
    assert axes.lines[0].get_ydata().tolist() == lengths_of(editing, field)
    assert ("new text" in axes.get_ylabel()) == field.endswith("new_text")


def test_every_caption_gives_the_copied_share_and_none_calls_it_a_fault(editing, capsys):
    folder = write_report(editing, length="new-text", theory=True, formats="svg")
    captions = [*folder.glob("captions/*.txt"), *folder.glob("tables/table_*.md")]
    assert len(captions) > 15
    for path in captions:
        assert re.search(r"\d+% of the tokens are copied", path.read_text(encoding="utf-8")), path.name
    for name in ("acceptance_length", "headline", "categories", "drafting_cost", "context_length"):
        assert "on new text" in (folder / f"figures/{name}.svg").read_text(encoding="utf-8")
    print_summary(editing, as_json=False)
    printed = capsys.readouterr().out
    assert (
        f"On new text, the length at depth 3, greedy is {editing.results[3]['acceptance_length_new_text']:.2f}"
        in printed
    )
    assert "easy" not in printed


def test_a_run_that_copies_little_says_nothing_of_it():
    run = make_run("run", pieces=[f" w{number}" for number in range(99)])
    assert "copied" not in (write_report(run, figures="speedup", formats="svg") / "captions/speedup.txt").read_text()


def test_the_files_and_frames_have_the_figures(editing):
    row = editing.results[1]
    with (editing.folder / "summary.csv").open(encoding="utf-8") as file:
        line = list(csv.DictReader(file))[1]
    assert float(line["copied_share"]) == row["copied_share"]
    assert float(line["acceptance_length_new_text_ci95_low"]) == row["acceptance_length_new_text_ci95"][0]
    rounds = editing.to_pandas("rounds").query("drafter == 'mtp' and depth == 1 and new_text")
    assert rounds.length.mean() == pytest.approx(row["acceptance_length_new_text"])
    for table in ("summary", "categories", "outputs"):
        assert editing.to_pandas(table).copied_share.between(0.1, 1).all()


def test_a_category_whose_rounds_are_not_known_is_not_drawn(editing):
    """A server's stream may show the rounds of some answers only."""
    rows = []
    for row in editing.rows:
        first, second = row.by_category
        first = structs.replace(first, rounds_new_text=None, acceptance_length_new_text=None)
        rows.append(structs.replace(row, by_category=[first, second]))
    editing = with_rows(editing, rows)
    axes = plot(editing, "categories", ax=Figure().subplots(), length="new-text", drafters="mtp", legend=False)
    drawn = [length for line in axes.lines for length in line.get_xdata()]
    assert drawn == [editing.results[3]["by_category"][1]["acceptance_length_new_text"]]


def test_a_run_without_its_text_is_named_as_drawn_over_all_text(editing, request):
    imported = load_run(request.path.parent / "stored/import-1")
    assert imported.results[0]["copied_share"] is imported.results[0]["acceptance_length_new_text"] is None
    axes = plot([editing, imported], "acceptance_length", ax=Figure().subplots(), published=True)
    assert ["all text" in label for label in axes.get_legend_handles_labels()[1]].count(True) == 1
    with pytest.raises(MtpsimError, match="needs each round's text"):
        write_report(imported, "out", length="new-text")
