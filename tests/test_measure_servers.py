"""What `measure` finds out about a server, and holds it to."""

import json
from pathlib import Path

import pytest
from stand_ins import prompt_of, stand_in
from test_measure import PROMPTS, impatient  # noqa: F401

from mtpsim import MtpsimError, Prompt, load_run, measure
from mtpsim.prompts.prompt import Message, ToolCall
from mtpsim.servers.identity import weights_name

pytestmark = pytest.mark.usefixtures("no_charts")
FRESH = [f"{number:05b}" for number in (1, 2, 4, 8, 16)] + ["0000100000", "1000000001", "0000000001"]


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("vllm-counters", {}),
        ("vllm-counters", {"pages": {"/metrics": 404}}),
        ("llamacpp", {}),
        ("sglang-earlier", {}),
    ],
)
def test_a_server_that_drafts_is_no_baseline_however_it_shows(engine, options):
    with stand_in(engine, **options) as server, pytest.raises(MtpsimError, match="give a server without a drafter"):
        measure(server.url, PROMPTS, drafter="plain")


def test_the_baseline_is_asked_for_the_same_model_under_whatever_name():
    models = {"huge": "/a/huge", "small": "/a/small"}
    with stand_in("vllm", models=models) as server:
        for theirs, name in ((models, "small"), ({"huge": "/a/huge", "alias": "/a/small"}, "alias")):
            with stand_in("vllm", drafts=False, models=theirs) as plain:
                run = measure(server.url, PROMPTS, baseline=plain.url, model="small")
            assert {body["model"] for body in plain.seen} == {name}
    servers = load_run(run.folder).summary["servers"]
    assert [(each["model"], each["weights"], each["depth"]) for each in servers.values()] == [
        ("small", "small", 3),
        ("alias", "small", None),
    ]


@pytest.mark.parametrize(
    ("engine", "options", "cause"),
    [
        ("vllm", {"models": {"org/big": "/weights/big-awq"}}, "weights: big-awq, where the server has big"),
        ("vllm", {"models": {"org/other": None}}, "model: org/other"),
        ("vllm", {"version": "0.9"}, "version"),
        ("sglang", {}, "engine"),
    ],
)
def test_a_baseline_that_differs_in_more_than_drafting_is_refused_live_or_saved(engine, options, cause):
    with stand_in("vllm") as server, stand_in(engine, drafts=False, **options) as plain:
        measure(plain.url, PROMPTS, drafter="plain", out="plain")
        for baseline in (plain.url, "plain"):
            with pytest.raises(MtpsimError, match=f"differs in its {cause}"):
                measure(server.url, PROMPTS, baseline=baseline)


def test_sglangs_baseline_must_be_quantized_alike():
    with stand_in("sglang", about={"dtype": "auto"}) as server, stand_in("sglang", drafts=False) as plain:
        plain.about = {"dtype": "bfloat16", "quantization": None}
        assert measure(server.url, PROMPTS, baseline=plain.url).results[0]["same_as_plain"] == 3
        plain.about["quantization"] = "fp8"
        with pytest.raises(MtpsimError, match="quantization: fp8, where the server has none"):
            measure(server.url, PROMPTS, baseline=plain.url)


def test_weights_are_known_by_name_wherever_they_lie():
    paths = ["org/Big", "/mnt/Big/", r"C:\models\Big", "/hub/models--org--Big/snapshots/0a1b"]
    assert {weights_name(path) for path in paths} == {"Big"}


def test_a_run_of_release_0_2_is_still_a_baseline():
    saved = Path(__file__).parent / "stored/baseline-0.2"
    with stand_in("vllm") as server:
        run = measure(server.url, PROMPTS, concurrency="1,2", baseline=saved)
    speeds = [row["baseline_tokens_per_second"] for row in run.summary["load"]]
    assert speeds == [row["tokens_per_second"] for row in load_run(saved).summary["load"]]


@pytest.mark.parametrize("engine", ["vllm", "vllm-counters", "sglang", "llamacpp"])
@pytest.mark.parametrize("depth", [2, 4])
def test_a_depth_that_the_server_belies_is_refused(engine, depth):
    with stand_in(engine) as server, pytest.raises(MtpsimError, match="drafts to depth 3"):
        measure(server.url, PROMPTS, depth=depth)


def test_a_depth_is_held_against_the_counts_where_the_server_does_not_say():
    with stand_in("llamacpp", pages={"/metrics": 501}) as server:
        with pytest.raises(MtpsimError, match="depth 3 or more, and not 2"):
            measure(server.url, PROMPTS, depth=2)
        assert measure(server.url, PROMPTS, depth=3).results[0]["position_acceptance"] == [0.6, 0.4, 0.3]


@pytest.mark.parametrize("engine", ["vllm", "vllm-counters", "sglang", "llamacpp"])
@pytest.mark.parametrize("change", [{"depth": 4}, {"drafts": False}, {"version": "2"}], ids=str)
@pytest.mark.parametrize("fault", [None, 503, 400])
def test_a_server_that_comes_back_changed_is_never_pooled(engine, change, fault):
    with stand_in(engine) as server:
        before = {name: getattr(server, name) for name in change}
        server.faults = {"0010": [lambda: vars(server).update(change) or fault]}
        with pytest.raises(MtpsimError):
            measure(server.url, PROMPTS, out="run")
        with pytest.raises(MtpsimError, match=r"has changed|not drafting|other settings"):
            measure(server.url, PROMPTS, out="run")
        vars(server).update(before)
        (row,) = measure(server.url, PROMPTS, out="run").results
    assert (row["depth"], row["acceptance_length"], row["proposed"]) == (3, 2.3, 30)


def test_a_finished_run_does_not_pass_for_that_of_a_changed_server():
    with stand_in("vllm") as server:
        first = measure(server.url, PROMPTS, out="run")
        assert measure(server.url, PROMPTS, out="run").results == first.results
        server.depth = 5
        with pytest.raises(MtpsimError, match="depth: 3 then, 5 now"):
            measure(server.url, PROMPTS, out="run")


@pytest.mark.parametrize(
    ("about", "depth", "tree"),
    [
        ({"speculative_algorithm": "DFLASH", "speculative_num_steps": 1}, 3, 0),
        ({"speculative_algorithm": "NGRAM", "speculative_num_steps": 1, "speculative_eagle_topk": 4}, 3, 3),
        ({"speculative_eagle_topk": 4, "speculative_num_draft_tokens": 8}, 3, 7),
    ],
)
def test_sglangs_depth(about, depth, tree):
    with stand_in("sglang", about=about) as server:
        (row,) = measure(server.url, PROMPTS, depth=depth).results
    assert (row["depth"], row["tree"], row["position_acceptance"]) == (depth, tree, [0.6, 0.4, 0.3])


@pytest.mark.parametrize(
    ("engine", "pages"),
    [("vllm", {}), ("vllm", {"/metrics": 404}), ("llamacpp", {}), ("sglang", {"/flush_cache": 403})],
)
def test_a_drafter_that_remembers_gets_each_prompt_once_and_is_not_measured_again(engine, pages):
    with stand_in(engine, remembers=True, pages=pages) as server:
        run = measure(server.url, FRESH + FRESH[:2], concurrency="1,2")
        assert sorted(map(prompt_of, server.asked)) == sorted(FRESH)
        with pytest.raises(MtpsimError, match=r"remembers earlier requests.*restart it"):
            measure(server.url, FRESH[:3])
        assert len(server.asked) == len(FRESH)
        server.restart()
        assert measure(server.url, FRESH[:3]).results[0]["acceptance_length"] == 1.2
    assert [row["acceptance_length"] for row in run.summary["load"]] == pytest.approx([1.17, 1.17], abs=0.04)
    assert run.summary["servers"]["server"]["remembers"]


def test_sglang_is_made_to_forget_before_each_pass():
    with stand_in("sglang", remembers=True) as server:
        server.faults = {FRESH[0]: [None, 503]}
        for _ in range(2):
            load = measure(server.url, FRESH[:5], concurrency="1,4").summary["load"]
            assert [(row["requests"], row["acceptance_length"]) for row in load] == [(5, 1.2), (5, 1.2)]


def test_a_drafter_that_remembers_is_not_sent_a_prompt_that_it_has_begun():
    with stand_in("vllm", remembers=True) as server, stand_in("vllm", drafts=False) as plain:
        server.faults = {FRESH[0]: [429], FRESH[1]: ["cut"]}
        flags = {"baseline": plain.url, "out": "run"}
        with pytest.raises(MtpsimError, match="would remember the prompt"):
            measure(server.url, FRESH[:5], **flags)
        with pytest.raises(MtpsimError, match="remembers earlier requests"):
            measure(server.url, FRESH[:5], **flags)
        server.restart()
        assert measure(server.url, FRESH[:5], **flags).results[0]["acceptance_length"] == 1.2
        server.restart()
        with pytest.raises(MtpsimError, match="needs 9 different ones"):
            measure(server.url, FRESH, concurrency="1,8")


def test_a_padded_draft_gives_no_rate():
    for engine, options in (("vllm", {"is_lookup": True}), ("sglang", {"about": {"speculative_algorithm": "NGRAM"}})):
        with stand_in(engine, **options) as server:
            run = measure(server.url, PROMPTS)
        (row,) = run.results
        assert (row["acceptance_length"], row["acceptance_rate"], row["proposed"]) == (2.3, None, None)
        assert run.summary["not_given"] == ["acceptance_rate"]


@pytest.mark.parametrize("engine", ["vllm", "vllm-counters", "sglang"])
def test_drafts_past_the_token_limit_are_not_counted(engine):
    """Of 8 tokens, 1, 5 and 6 are written as the rounds start. So there is room for 3, 2 and 1 drafts."""
    with stand_in(engine) as server:
        (row,) = measure(server.url, ["303"], max_new_tokens=8).results
        assert (row["proposed"], row["accepted"], row["round_length_histogram"]) == (6, 4, [1, 1, 0, 1])
        server.shows_rounds = False
        (row,) = measure(server.url, ["303"], max_new_tokens=8).results
        assert (row["acceptance_length"], row["acceptance_rate"]) == (7 / 3, None)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_drafts_past_the_answers_end_are_not_counted(engine):
    """The second round accepts three drafts, and its second ends the answer."""
    with stand_in(engine, ends_after=5) as server:
        (row,) = measure(server.url, ["13"]).results
    assert (row["rounds"], row["proposed"], row["accepted"], row["round_length_histogram"]) == (2, 4, 2, [0, 2, 0, 0])


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
def test_copying_is_told_from_prediction(engine):
    """The answer copies five words of the request in two rounds, and goes on for two rounds with new text."""
    copied = [" quarterly", " projections", " exceeded", " everyone's", " wildest", " hopes", " again"]
    prompt = Prompt("0013" + "00", system="".join(copied))
    with stand_in(engine, words=["Indeed", ",", " the", *copied[:6], " (", "?"]) as server:
        (row,) = measure(server.url, [prompt]).results
        server.shows_rounds = False
        (blind,) = measure(server.url, [prompt]).results
    assert (row["rounds"], row["rounds_new_text"], row["acceptance_length_new_text"]) == (6, 4, 5 / 4)
    assert row["copied_share"] == blind["copied_share"] == pytest.approx(8 / 13)
    assert blind["acceptance_length_new_text"] is None


@pytest.mark.parametrize("engine", ["vllm", "vllm-rust", "sglang", "llamacpp"])
def test_an_agents_trace_is_sent_whole_and_nothing_is_left_to_the_servers_defaults(engine):
    steps = (
        Message("assistant", "", tool_calls=(ToolCall("1", "add", "{}"),)),
        Message("tool", "12", tool_call_id="1"),
    )
    prompt = Prompt("add them", steps=steps, tools=[{"type": "function"}], stop=("END",))
    with stand_in(engine) as server:
        measure(server.url, [prompt])
    (sent,) = server.asked
    assert (sent["messages"], sent["stop"], sent["tools"]) == (prompt.messages, ["END"], [{"type": "function"}])
    assert sent.get("tool_choice") == ("none" if "vllm" in engine else None)  # SGLang would drop the tools
    neutral = {"presence_penalty": 0, "frequency_penalty": 0, "min_p": 0}
    if engine == "llamacpp":
        neutral |= {"dry_multiplier": 0, "xtc_probability": 0, "typical_p": 1, "mirostat": 0, "repeat_penalty": 1}
    assert sent.items() >= neutral.items()


def test_llama_cpp_as_a_router_with_counters_past_six_digits():
    with stand_in("llamacpp", is_router=True, shows_rounds=False) as server:
        server.counters.update(written=12_345_678, drafts=4_567_891, draft_tokens=12_345_678)
        server.counters.update({0: 3_456_789})
        (row,) = measure(server.url, PROMPTS * 3).results
    assert (row["depth"], row["position_acceptance"]) == (3, [0.6, 0.4, 0.3])


@pytest.mark.parametrize("is_incremental", [False, True])
def test_sglangs_own_stream_gives_the_whole_text(is_incremental):
    with stand_in("sglang", about={"incremental_streaming_output": is_incremental}) as server:
        measure(server.url, [Prompt("12", stop=("x",))], raw=True, out="run")
    assert json.loads(Path("run/outputs.jsonl").read_text())["text"] == " w0 w1 w2 w3 w4 w5"
    assert server.asked[0]["sampling_params"]["stop"] == ["x"]
