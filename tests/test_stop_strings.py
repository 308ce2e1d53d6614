"""A prompt's own stop strings, live and replayed."""

import pytest
from tiny import naive_greedy, rounds_of

from mtpsim import MtpsimError, Prompt, check, sweep

TEXT = "the cat sat on the cat"


@pytest.fixture
def options(model, monkeypatch):
    monkeypatch.setattr("mtpsim.report.quick.draw_quick_charts", lambda _: None)
    return {"model": model, "draft_model": model, "max_new_tokens": 16}


@pytest.fixture
def pieces(model):
    return model.tokenizer.spell(naive_greedy(model, TEXT, 16))


@pytest.mark.parametrize(("first", "end"), [(0, 1), (2, 4), (5, 9)])
def test_the_answer_ends_at_the_stop_string_with_the_same_rounds_live_and_replayed(options, pieces, first, end):
    stop = "".join(pieces[first:end])
    length = next(count for count in range(17) if stop in "".join(pieces[:count]))
    prompts = [Prompt(TEXT, stop=("never said", stop)), Prompt(TEXT)]
    live, replayed = (
        sweep(["draft", "lookup"], prompts, depths="2,5", tree="0,6", live=live, **options) for live in (True, False)
    )
    assert list(map(rounds_of, live.outputs)) == list(map(rounds_of, replayed.outputs))
    for run in (live, replayed):
        ends = {(output.prompt_index, len(output.token_ids), output.stop) for output in run.outputs}
        assert ends == {(0, length, "end"), (1, 16, "limit")}
        assert run.outputs[0].text == run.outputs[-1].text.partition(stop)[0]


def test_sampled_answers_end_there_too(options):
    for live in (True, False):
        run = sweep(["draft"], [Prompt(TEXT, stop=tuple("aeiou123"))], depths=4, temperatures=1.0, live=live, **options)
        for output in run.outputs:
            assert [piece in set("aeiou123") for piece in output.pieces] == [False] * (len(output.pieces) - 1) + [True]


def test_other_stop_strings_make_another_run_and_another_prompt(options, pieces):
    sweep(["lookup"], [Prompt(TEXT)], depths=2, out="run", **options)
    stopping = [Prompt(TEXT, stop=(pieces[0],))]
    with pytest.raises(MtpsimError, match=r"prompts\.digest changed"):
        sweep(["lookup"], stopping, depths=2, out="run", **options)
    run = sweep(["lookup"], stopping, depths=2, out="run", extend=True, **options)
    assert [len(output.token_ids) for output in run.outputs] == [16, 16, 1, 1]


def test_check_decodes_as_far_as_the_stop_string(options, pieces):
    answer = check(["lookup"], [Prompt(TEXT, stop=(pieces[0],))], samples=16, **options)
    assert answer["passed"]
    assert answer["checks"][1]["detail"] == "1 tokens"
