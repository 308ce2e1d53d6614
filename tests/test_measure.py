import socket
import subprocess
import sys
from pathlib import Path

import pytest
from stand_ins import stand_in

from mtpsim import MtpsimError, Prompt, load_run, measure, project, write_report
from mtpsim.projection.calibration import points_of
from mtpsim.prompts.prompt import Message
from mtpsim.report.captions import describe
from mtpsim.report.overlay import Overlay

PROMPTS = [Prompt("3302", "code"), Prompt("0010", "chat"), Prompt("13", "code")]  # 10 rounds, which accept 13 drafts


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("mtpsim.servers.client.WAITS", (0, 0))
    monkeypatch.setattr("mtpsim.servers.load.MOST_LAG_SECONDS", 30)  # no test depends on how busy the machine is


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("engine", ["vllm", "vllm-rust", "vllm-counters", "sglang", "sglang-earlier", "llamacpp"])
def test_every_engine_gives_the_same_figures_for_the_same_rounds(no_charts, engine, raw):
    with stand_in(engine) as server:
        run = load_run(measure(server.url + "/v1/", PROMPTS, concurrency="1,2", raw=raw).folder)
    (row,), load = run.results, run.summary["load"]
    assert [row[name] for name in ("depth", "rounds", "acceptance_length", "proposed", "accepted")] == [
        3,
        10,
        2.3,
        30,
        13,
    ]
    assert (row["position_acceptance"], row["round_length_histogram"]) == ([0.6, 0.4, 0.3], [4, 2, 1, 3])
    assert {each["category"]: each["acceptance_length"] for each in row["by_category"]} == {"code": 3, "chat": 1.25}
    assert row["acceptance_length_ci95"][0] < 2.3 < row["acceptance_length_ci95"][1]
    assert [(each["concurrency"], each["requests"], each["acceptance_length"]) for each in load] == [
        (1, 3, 2.3),
        (2, 6, 2.3),
    ]
    assert [each["acceptance_length"] for each in run.summary["shallower_depths"]] == [1.6, 2.0]
    lacking = (
        ["acceptance_length_new_text", "first_token_seconds"] if (engine, raw) == ("sglang-earlier", False) else []
    )
    assert run.summary["not_given"] == lacking


def test_a_rows_parts_and_the_sampling_flags_reach_the_server(no_charts):
    prompt = Prompt(
        "12",
        tools=[{"type": "function"}],
        template_kwargs={"a": 1},
        earlier=(Message("user", "hi"), Message("assistant", "ho")),
    )
    with stand_in("vllm") as server:
        run = measure(
            server.url,
            [prompt],
            system="be brief",
            template_kwargs='{"b": 2}',
            temperature=0.7,
            top_k=9,
            max_new_tokens=20,
        )
    caption = 'a system message, template options {"b": 2}, up to 20 new tokens, temperature 0.7, top-k 9, seed 0,'
    assert caption in describe(Overlay([run]).results)[0]
    sent = server.asked[-1]
    assert [message["role"] for message in sent["messages"]] == ["system", "user", "assistant", "user"]
    assert sent == sent | {
        "chat_template_kwargs": {"a": 1, "b": 2},
        "tools": [{"type": "function"}],
        "temperature": 0.7,
        "top_k": 9,
        "max_tokens": 20,
    }


@pytest.mark.parametrize(("engine", "raw"), [("vllm", False), ("llamacpp", True), ("sglang", False), ("sglang", True)])
def test_each_prompt_has_a_seed_of_its_own_wherever_it_stands(no_charts, engine, raw):
    def seeds(prompts, seed=0):
        with stand_in(engine) as server:
            measure(server.url, prompts, temperature=1, seed=seed, raw=raw)
        return [body.get("seed") or body["sampling_params"]["sampling_seed"] for body in server.asked]

    first, second, copy = seeds(["1", "2", "1"])
    assert len({first, second, copy, *seeds(["1"], seed=1)}) == 4
    assert seeds(["2", "1"]) == [second, first]


def test_raw_requests_miss_sglangs_cache_of_prompts_and_send_an_earlier_release_no_seed(no_charts):
    with stand_in("sglang-earlier") as server:
        measure(server.url, ["1", "1"], raw=True)
    assert len({body["cache_salt"] for body in server.seen}) == len(server.seen) > 2
    assert "sampling_seed" not in server.asked[-1]["sampling_params"]


def test_a_baseline_is_a_server_or_a_saved_run_of_one(cli, monkeypatch):
    monkeypatch.setattr("mtpsim.servers.timeline.Timeline.concurrency_reached", 2)  # instant replies overlap by chance
    Path("p.txt").write_text("3302\n0010\n13\n")
    flags = ["--prompts", "p.txt", "--concurrency", "1,2"]
    with stand_in("vllm") as server, stand_in("vllm", drafts=False) as plain:
        assert cli("measure", "--server", plain.url, "--drafter", "plain", "--out", "plain", *flags)[0] == 0
        for baseline, out in ((plain.url, "live"), ("plain", "saved")):
            status, text, _ = cli(
                "measure", "--server", server.url, "--baseline", baseline, "--drafter", "mtp", "--out", out, *flags
            )
            assert (status, "Every greedy output equals" in text, Path(out, "throughput.png").exists()) == (
                0,
                True,
                True,
            )
            for row in load_run(out).summary["load"]:
                assert row["speedup"] == pytest.approx(row["tokens_per_second"] / row["baseline_tokens_per_second"])
                assert (row["speedup_ci95"][0] <= row["speedup"] <= row["speedup_ci95"][1], row["same_as_plain"]) == (
                    True,
                    3,
                )
        assert "other settings" in cli("measure", "--server", server.url, "--baseline", "plain", *flags, "--seed", 1)[2]
        assert (
            "is drafting, so it is no baseline"
            in cli("measure", "--server", server.url, "--baseline", server.url, *flags)[2]
        )
    assert [point.depth for point in points_of(load_run("live"))] == [3, 0, 3, 0]  # what `--calibrate` fits
    assert project("live", batch=1, depths=2)["results"][0]["acceptance_length"] == pytest.approx(2)


def test_a_run_without_speeds_is_shown_and_reported(cli):
    with stand_in("vllm") as server, stand_in("vllm", drafts=False, other_traffic=5) as plain:
        server.faults = {"12": [None, lambda: setattr(server, "other_traffic", 5)]}
        Path("p.txt").write_text("12\n30\n")
        flags = ["--baseline", plain.url, "--prompts", "p.txt", "--concurrency", "1,2", "--out", "run"]
        assert cli("measure", "--server", server.url, *flags)[0] == 0
    assert [row["tokens_per_second"] is None for row in load_run("run").summary["load"]] == [False, True]
    assert (write_report("run", formats="svg") / "figures/throughput.svg").exists()


def test_runs_on_the_same_prompts_are_paired_in_a_report(no_charts):
    with stand_in("vllm") as first, stand_in("llamacpp") as second:
        runs = [
            measure(server.url, PROMPTS, drafter=name, concurrency="1,2")
            for server, name in ((first, "mtp"), (second, "eagle"))
        ]
    folder = write_report(runs, "report", formats="svg")
    assert (
        "by 0.00 in acceptance length (paired 95% interval 0.00 to 0.00): within noise"
        in (folder / "report.html").read_text()
    )
    assert {"throughput.svg", "categories.svg", "table_concurrency.md"} <= {path.name for path in folder.glob("*/*")}


def test_passing_faults_are_retried_and_a_lasting_one_stops_a_run_that_can_go_on(no_charts):
    with stand_in("vllm") as server:
        server.faults = {"3302": [429, "cut"], "0010": [500] * 3}
        with pytest.raises(MtpsimError, match=r"at prompt 2: .* in 3 attempts \(status 500"):
            measure(server.url, PROMPTS, out="run")
        with Path("run/unfinished/1-outputs.jsonl").open("a") as file:
            file.write('{"format": 1, "te')
        server.seen.clear()
        assert measure(server.url, PROMPTS, out="run").results[0]["acceptance_length"] == 2.3
    assert [body["messages"][0]["content"] for body in server.asked] == ["0010", "13"]


def test_other_traffic_is_never_counted_as_ours(no_charts, caplog):
    with stand_in("vllm-counters") as server:
        server.other_traffic = 5
        with pytest.raises(MtpsimError, match="other requests keep reaching"):
            measure(server.url, PROMPTS)
        assert measure(server.url, PROMPTS, concurrency=2).results[0]["acceptance_length"] is None
    assert "is left empty" in caplog.text


@pytest.mark.parametrize(
    ("engine", "flag"),
    [("vllm", "--speculative-config"), ("sglang", "--speculative-algorithm"), ("llamacpp", "--spec-type")],
)
def test_a_server_that_is_not_drafting_is_told_at_once(cli, engine, flag):
    with stand_in(engine, drafts=False) as server:
        status, _, err = cli("measure", "--server", server.url)
    assert (status, flag in err, len(server.seen) <= 2) == (1, True, True)


def test_a_key_is_sent_and_never_stored_or_printed(cli, no_charts, monkeypatch):
    Path("p.txt").write_text("12\n")
    with stand_in("vllm", key="s3cret/a+b") as server:
        assert "put its key in $MTPSIM_API_KEY" in cli("measure", "--server", server.url)[2]
        monkeypatch.setenv("MTPSIM_API_KEY", "s3cret/a+b")
        server.faults = {"12": [400, 503]}
        results = [cli("measure", "--server", server.url, "--prompts", "p.txt", "--out", "run") for _ in range(2)]
    assert [status for status, *_ in results] == [1, 0]
    assert "s3cret" not in str(results) + "".join(path.read_text() for path in Path("run").iterdir())


def test_bad_input_gets_one_line(cli):
    with socket.socket() as closed, stand_in("ollama") as other, stand_in("sglang") as server:
        closed.bind(("127.0.0.1", 0))
        for flags, cause in [
            (["--server", f"127.0.0.1:{closed.getsockname()[1]}"], "gave no whole answer"),
            (["--server", other.url], "is no server of vLLM"),
            (["--server", server.url.replace("//", "//me:pw@")], "must be like"),
            (["--server", server.url, "--concurrency", "0"], "from 1 to 1024"),
            (["--server", server.url, "--depth", 5], "drafts to depth 3"),
            (["--server", server.url, "--model", "small"], "choose from org/big"),
        ]:
            status, _, err = cli("measure", *flags)
            assert (status, cause in err, err.count("\n"), Path("runs").exists()) == (1, True, 1, False), err


def test_it_loads_no_torch():
    code = "import sys, mtpsim; mtpsim.measure; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"
