"""`measure` under faults and odd replies: what is timed, what is recorded, and what is said."""

import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from stand_ins import StandIn, stand_in
from test_measure import PROMPTS, impatient  # noqa: F401

from mtpsim import MtpsimError, load_run, measure
from mtpsim.servers.identity import Identity, require_same_target
from mtpsim.servers.load import Level
from mtpsim.servers.replies import Reply, replies_in
from mtpsim.servers.stream import read_answer
from mtpsim.servers.summary import Measured, load_row
from mtpsim.servers.timeline import Span, Timeline

pytestmark = pytest.mark.usefixtures("no_charts")


def span(start, seconds=1.0, queued=0.0, waited=0.0):
    sent = start + waited
    return Span(start, sent, sent + queued, sent + queued + seconds, 100, was_resent=waited > 0)


def test_a_wait_for_a_retry_is_not_timed():
    """Four connections write 400 tokens a second, until one waits for 20 seconds."""
    steady = [span(wave) for wave in range(3) for _ in range(4)]
    for spans in (steady, [*steady[:-1], span(2, waited=20)]):
        timeline = Timeline(spans)
        assert timeline.undisturbed_tokens / timeline.undisturbed_seconds == pytest.approx(400)
    assert [timeline.is_disturbed(each) for each in spans] == [False] * 8 + [True] * 4


def test_a_request_in_the_servers_queue_does_not_count_as_running():
    """Of 12 at once it runs 4, and a request's first token overtakes the end of the one before it."""
    spans = [span(0, seconds=1.01, queued=wave) for wave in range(3) for _ in range(4)]
    assert Timeline(spans).concurrency_reached == 4


def test_a_limit_that_the_server_states_is_shown(caplog):
    with stand_in("sglang-earlier", about={"max_running_requests": 2}) as server:
        (row,) = measure(server.url, PROMPTS, concurrency=4).summary["load"]
    assert (row["concurrency"], row["concurrency_reached"]) == (4, 2)
    assert "no more than 2 at once" in caplog.text


def test_a_disturbed_pass_is_made_again_and_the_run_records_why():
    with stand_in("vllm") as server, stand_in("vllm", drafts=False) as plain:
        plain.faults = {"13": [429, None, 503]}
        run = load_run(measure(server.url, PROMPTS, concurrency="1,2", baseline=plain.url).folder)
    resent = [
        (each["to"], each["concurrency"], each["prompt_index"], each["passes"], each["cause"][:10])
        for each in run.summary["resent"]
    ]
    assert resent == [("baseline", 1, 2, 1, "status 429"), ("baseline", 2, 2, 2, "status 503")]
    assert len(plain.asked) == (3 + 1) + (6 + 1) + 6
    assert '"disturbed":true' not in (run.folder / "baseline_outputs.jsonl").read_text()
    assert run.results[0]["request_speedup"] == run.results[0]["speedup"] > 0


def test_a_server_that_keeps_failing_gives_acceptance_and_no_speed():
    with stand_in("vllm") as server:
        prompts = ["1", "2", "3", "10", "20", "30"]
        server.faults = {prompt: [503, None] * 3 for prompt in prompts}
        (row,) = measure(server.url, prompts, concurrency=2).summary["load"]
    assert (row["acceptance_length"], row["untimed"]) == (21 / 9, "requests kept failing")
    assert (row["tokens_per_second"], row["request_tokens_per_second"]) == (None, None)


def test_a_speed_beside_other_traffic_is_left_empty():
    with stand_in("vllm", other_traffic=5) as server:
        (row,) = measure(server.url, PROMPTS).summary["load"]
    assert (row["acceptance_length"], row["tokens_per_second"]) == (2.3, None)
    assert "other requests" in row["untimed"]


def test_other_traffic_before_a_stop_still_counts_when_the_run_goes_on():
    with stand_in("vllm", other_traffic=5, faults={"13": [400]}) as server:
        with pytest.raises(MtpsimError, match="goes on"):
            measure(server.url, PROMPTS, out="run")
        server.other_traffic = 0
        (row,) = measure(server.url, PROMPTS, out="run").summary["load"]
    assert (row["tokens_per_second"], row["untimed"]) == (None, "other requests reached it meanwhile")


def test_a_speed_that_the_client_holds_down_is_left_empty(monkeypatch):
    """One request waits until this process has overslept, by its own clock, a dozen times."""
    ticks = threading.Semaphore(0)
    overslept = []

    def sleep(seconds):
        time.sleep(seconds)
        overslept.append(60)
        ticks.release()

    def wait():
        for _ in range(12):
            ticks.acquire()

    clock = SimpleNamespace(sleep=sleep, perf_counter=lambda: time.perf_counter() + sum(overslept))
    monkeypatch.setattr("mtpsim.servers.load.time", clock)
    with stand_in("vllm", faults={"13": [wait]}) as server:
        (row,) = measure(server.url, PROMPTS, concurrency=2).summary["load"]
    assert (row["tokens_per_second"], row["untimed"]) == (None, "it streamed faster than this machine could read")


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_cut_stream_is_not_blamed_on_other_requests(caplog, concurrency):
    with stand_in("vllm-counters") as server:
        server.faults = {"0010": ["cut"]}
        run = measure(server.url, PROMPTS, concurrency=concurrency)
    assert run.results[0]["acceptance_length"] == 2.3
    assert [each["cause"] for each in run.summary["resent"]] == ["the reply was cut off"]
    assert "ther requests" not in caplog.text
    assert len({body["cache_salt"] for body in server.seen}) == len(server.seen)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "data:\n\n: ping\n\n" + text.replace("\n", "\r\n"),
        lambda text: text.replace('"num_spec_steps": 4', '"num_spec_steps": 4.0').replace('s": 13}', 's": 13.0}'),
        lambda text: text.replace(" w1", "\\ud83d"),
    ],
    ids=["empty events", "floats", "surrogate"],
)
def test_an_odd_but_readable_reply_is_read(rewrite):
    with stand_in("vllm", rewrite=rewrite) as server:
        run = measure(server.url, PROMPTS)
    assert (run.results[0]["acceptance_length"], run.summary["resent"]) == (2.3, [])


def test_llama_cpps_last_round_is_counted_though_the_end_cut_it_short():
    """Its second round accepts three drafts, of which the first ends the answer."""
    totals = [(1, 0, 0), (2, 3, 1), (3, 3, 1), (4, 6, 4)]
    chunks = [
        {"choices": [{"text": "a"}], "timings": {"predicted_n": tokens, "draft_n": drafts, "draft_n_accepted": right}}
        for tokens, drafts, right in totals
    ]
    answer = read_answer([*chunks, {"choices": [{"finish_reason": "stop"}], "usage": {"completion_tokens": 4}}])
    assert (answer.counts.rounds(3), [step.tokens for step in answer.steps]) == (2, [1, 2, 1])


@pytest.mark.parametrize("metrics", [403, 500, "vllm:generation_tokens_total NaN\n"])
def test_unusable_counters_matter_only_where_they_are_needed(metrics):
    with stand_in("vllm", pages={"/metrics": metrics}) as server:
        assert measure(server.url, PROMPTS).results[0]["acceptance_length"] == 2.3
        server.engine = "vllm-counters"
        with pytest.raises(MtpsimError, match="and /metrics ") as refusal:
            measure(server.url, PROMPTS)
    assert "key" not in str(refusal.value)


def test_a_count_that_is_no_count_gets_one_line(cli):
    with stand_in("vllm", rewrite=lambda text: text.replace('"num_spec_steps": 6', '"num_spec_steps": NaN')) as server:
        status, _, err = cli("measure", "--server", server.url)
    assert (status, "num_spec_steps" in err, err.count("\n")) == (1, True, 1)


@pytest.mark.parametrize("path", ["runs/plian", "plain", "./localhost", Path("localhost:1")])
def test_a_path_is_never_taken_for_a_host(monkeypatch, path):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("a host was looked up"))
    with pytest.raises(MtpsimError, match="does not exist"):
        measure("http://127.0.0.1:1", PROMPTS, baseline=path)
    with pytest.raises(MtpsimError, match="must be like"):
        measure("runs/served", PROMPTS)


def test_a_failure_names_the_folder_to_go_on_in():
    with stand_in("vllm", faults={"13": [400]}) as server:
        with pytest.raises(MtpsimError, match=r"with --out runs.* goes on") as failure:
            measure(server.url, PROMPTS)
        (folder,) = Path("runs").iterdir()
        assert str(folder) in str(failure.value)
        assert measure(server.url, PROMPTS, out=folder).results[0]["acceptance_length"] == 2.3
    assert len(server.asked) == 4
    assert not (folder / "unfinished").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such limit")
def test_too_few_open_files_are_raised_or_named():
    code = (
        "import resource; from mtpsim.servers.load import require_connections\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (64, 200)); require_connections(100)\n"
        "print(resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 100); require_connections(200)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, "raise `ulimit -n`" in done.stderr) == ("True\n", True)


def stall():
    time.sleep(0.7)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_stall_that_does_not_come_again_is_not_timed(concurrency):
    with stand_in("vllm") as server, stand_in("vllm", drafts=False, faults={"13": [stall]}) as plain:
        run = measure(server.url, PROMPTS, concurrency=concurrency, baseline=plain.url)
    (resent,) = run.summary["resent"]
    assert (resent["to"], resent["prompt_index"], resent["cause"][:14]) == ("baseline", 2, "it stalled for")
    assert max(reply.seconds for reply in replies_in(run.folder / "baseline_outputs.jsonl")) < 0.7


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_prompt_that_is_always_slow_is_timed(concurrency):
    with stand_in("vllm", faults={"13": [stall] * 4}) as server:
        run = measure(server.url, PROMPTS, concurrency=concurrency)
    assert run.summary["resent"] == []
    assert run.summary["load"][0]["seconds"] > 0.7


def test_a_stalled_prompt_is_not_sent_again_to_a_drafter_that_remembers():
    with stand_in("vllm", remembers=True, faults={"13": [stall]}) as server:
        assert measure(server.url, PROMPTS).results[0]["acceptance_length"] == 2.3
    assert len(server.asked) == len(PROMPTS)


def test_counters_that_trail_the_replies_are_not_taken_for_other_requests(monkeypatch):
    """Each page shows what was true two pages before."""
    pages = []
    metrics = StandIn.metrics

    def late(server):
        pages.append(metrics(server))
        return pages[-3:][0]

    monkeypatch.setattr(StandIn, "metrics", late)
    with stand_in("vllm-counters") as server:
        run = measure(server.url, PROMPTS)
    assert (run.results[0]["acceptance_length"], run.summary["resent"]) == (2.3, [])
    assert run.summary["load"][0]["untimed"] is None


OTHER_WORDS = [f" x{at}" for at in range(100)]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llamacpp"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_other_weights_under_the_same_name_are_no_baseline(engine, is_saved):
    with stand_in(engine) as server, stand_in(engine, drafts=False, words=OTHER_WORDS) as plain:
        baseline = measure(plain.url, PROMPTS, drafter="plain").folder if is_saved else plain.url
        with pytest.raises(MtpsimError, match="differs in its weights, by its next token after 12 of 12 texts"):
            measure(server.url, PROMPTS, baseline=baseline)
    assert not server.asked


def test_other_weights_in_mid_run_are_refused():
    with stand_in("vllm") as server:
        server.faults = {"13": [lambda: setattr(server, "words", OTHER_WORDS)]}
        with pytest.raises(MtpsimError, match=r"has changed since the run began \(weights"):
            measure(server.url, PROMPTS)


def test_a_few_near_ties_do_not_make_another_model():
    ours = Identity(engine="vllm", model="big", next_tokens=list("abcdefghijkl"))
    require_same_target(ours, Identity(engine="vllm", model="big", next_tokens=list("XXXXefghijkl")), "it")
    with pytest.raises(MtpsimError, match="5 of 12"):
        require_same_target(ours, Identity(engine="vllm", model="big", next_tokens=list("XXXXXfghijkl")), "it")


def test_a_reply_keeps_the_request_that_it_answers():
    with stand_in("vllm") as server:
        run = measure(server.url, [{"prompt": "13", "stop": "end"}], system="Be brief.")
    (reply,) = replies_in(run.folder / "outputs.jsonl")
    assert reply.request == {name: server.asked[0][name] for name in ("messages", "stop")}
    assert [message["role"] for message in reply.request["messages"]] == ["system", "user"]


def measured(pace, tokens=17, wait=0.2, concurrency=1, reached=None):
    """Each request waits for its first token, and then gets `pace` tokens a second."""
    seconds = wait + (tokens - 1) / pace
    times = {"seconds": seconds, "first_token_seconds": wait}
    replies = [Reply(prompt=prompt, text="", stop="end", new_tokens=tokens, **times) for prompt in "abc"]
    level = Level(
        concurrency=concurrency,
        concurrency_reached=reached or concurrency,
        seconds=3 * seconds,
        tokens_per_second=concurrency * tokens / seconds,
    )
    return Measured(level, replies)


@pytest.mark.parametrize("tokens", [3, 17, 200])
def test_a_speedup_is_for_as_many_tokens_however_long_the_baselines_answers(tokens):
    row = load_row(measured(160), measured(80, tokens), is_greedy=False)
    assert row.speedup == pytest.approx((0.2 + 0.2) / (0.2 + 0.1))
    assert row.speedup_ci95 == pytest.approx([row.speedup] * 2)


@pytest.mark.parametrize(
    ("ours", "baseline", "cause"),
    [
        ({"reached": 48}, {}, "the server decoded 48 requests at once and the baseline 64"),
        ({}, {"reached": 4}, "the server decoded 64 requests at once and the baseline 4"),
        ({"reached": 4}, {"reached": 4}, None),
        ({"reached": 62}, {}, None),
        ({}, {"tokens": 3}, "the baseline's answers differ too much in length"),
        ({}, {"tokens": 1}, "the baseline's answers differ too much in length"),
        ({}, {"tokens": 18}, None),
    ],
)
def test_servers_under_unlike_loads_give_no_speedup(ours, baseline, cause):
    row = load_row(measured(160, concurrency=64, **ours), measured(80, concurrency=64, **baseline), is_greedy=False)
    assert (row.uncompared, row.speedup is None) == (cause, cause is not None)
    assert row.tokens_per_second > 0 < row.baseline_tokens_per_second
