import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import make_run
from tiny import snapshot

from mtpsim import MtpsimError, import_log, load_run, project, write_report
from mtpsim.importing.figures import Line
from mtpsim.importing.vllm import read_log

SGLANG = "[2026-01-01 10:00:00] Decode batch. #running-req: 3, accept len: {}, accept rate: {}, cuda graph: True\n"
LLAMA_CPP = "slot print_timing: draft acceptance = 0.50000 ({:5} accepted / {:5} generated), mean len = {:5.2f}\n"


def vllm(rounds, passed, proposed=None):
    accepted, proposed = sum(passed), proposed or rounds * len(passed)
    return (
        f"\x1b[1;36m(APIServer pid=7)\x1b[0m INFO 01-01 [metrics.py:96] SpecDecoding metrics: Mean acceptance length: "
        f"{1 + accepted / rounds:.2f}, Accepted throughput: 6.00 tokens/s, Drafted throughput: 9.00 tokens/s, "
        f"Accepted: {accepted} tokens, Drafted: {proposed} tokens, Per-position acceptance rate: "
        f"{', '.join(f'{one / rounds:.3f}' for one in passed)}, Avg Draft acceptance rate: {accepted / proposed:.1%}\n"
    )


def scrape(rounds, passed, engine=0, model="org/big"):
    name, labels = "vllm:spec_decode_num", f'engine="{engine}",model_name="{model}"'
    totals = {"drafts": rounds, "draft_tokens": rounds * len(passed), "accepted_tokens": sum(passed)}
    lines = [f"# TYPE {name}_drafts_total counter", f"{name}_drafts_created{{{labels}}} 1.7e+09"]
    lines += [f"{name}_{key}_total{{{labels}}} {value:e}" for key, value in totals.items()]
    lines += [
        f'{name}_accepted_tokens_per_pos_total{{{labels},position="{at}"}} {n}.0 17000' for at, n in enumerate(passed)
    ]
    return "\n".join(lines) + "\n"


def rows(text, **options):
    Path("log").write_bytes(text if isinstance(text, bytes) else text.encode())
    return import_log("log", **options).results


@pytest.mark.parametrize(
    "text",
    [
        "starting\n" + vllm(100, [100, 100, 100]) + "GET /health\n" + vllm(300, [200, 100, 0]),
        scrape(100, [100, 100, 100]) + scrape(300, [200, 100, 0], engine=1),
        scrape(9, [9, 9, 9]) + scrape(100, [100, 100, 100]) + scrape(5, [0, 0, 0]) + scrape(300, [200, 100, 0]),
        scrape(100, [100, 100, 100]) + scrape(300, [200, 100, 0]),
    ],
    ids=["log", "two-engines", "reset", "reset-that-only-one-counter-shows"],
)
def test_vllms_figures_are_pooled_by_their_counts(no_charts, text):
    (row,) = rows(text)
    assert [row[name] for name in ("depth", "rounds", "tokens", "proposed", "accepted")] == [3, 400, 1000, 1200, 600]
    assert (row["acceptance_length"], row["acceptance_rate"]) == (2.5, 0.5)
    assert row["position_acceptance"] == pytest.approx([0.75, 0.5, 0.25], abs=1e-3)
    assert row["conditional_acceptance"] == pytest.approx([0.75, 2 / 3, 0.5], abs=1e-3)
    assert row["round_length_histogram"] == (None if "SpecDecoding" in text else [100] * 4)
    assert {row[name] for name in ("temperature", "speedup", "acceptance_length_ci95", "prompts")} == {None}


@given(
    st.lists(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 4)), min_size=1, max_size=60), min_size=1, max_size=5)
)
def test_a_vllm_log_with_short_drafts_still_gives_the_true_length(intervals):
    intervals = [[(drafts, min(drafts, right)) for drafts, right in [(4, 1), *own]] for own in intervals]
    lines = [
        Line(1, vllm(len(own), [sum(right > at for _, right in own) for at in range(4)], sum(n for n, _ in own)))
        for own in intervals
    ]
    accepted = [right for own in intervals for _, right in own]
    assert read_log(lines, None)[0].acceptance_length == pytest.approx(1 + sum(accepted) / len(accepted), abs=0.01)


def test_sglang_and_llama_cpp_leave_empty_what_they_do_not_give(no_charts):
    (sglang,) = rows(SGLANG.format("2.00", "0.40") + SGLANG.format("3.00", "0.60"))
    assert [sglang[name] for name in ("acceptance_length", "acceptance_rate", "rounds", "depth")] == [
        2.5,
        0.375,
        None,
        None,
    ]
    (llama,) = rows(
        LLAMA_CPP.format(300, 300, 4) + LLAMA_CPP.format(300, 600, 2.5) + LLAMA_CPP.format(0, 300, 1), depth=3
    )
    assert [llama[name] for name in ("acceptance_length", "acceptance_rate", "rounds", "depth")] == [2.5, 0.5, 400, 3]
    (old,) = rows("draft acceptance rate = 0.50000 (  600 accepted /  1200 generated)\n")
    assert (old["acceptance_length"], old["acceptance_rate"], llama["position_acceptance"]) == (None, 0.5, None)


def test_other_depths_and_models_are_never_pooled(no_charts):
    assert [row["depth"] for row in rows(vllm(9, [5, 3]) + vllm(9, [5]))] == [1, 2]
    two = scrape(10, [5]) + scrape(10, [9], model="small")
    assert [(row["drafter"], row["acceptance_length"]) for row in rows(two)] == [
        ("vllm:org/big", 1.5),
        ("vllm:small", 1.9),
    ]
    assert [(row["drafter"], row["acceptance_length"]) for row in rows(two, model="small")] == [("vllm", 1.9)]


@pytest.mark.parametrize("text", [vllm(400, [300, 200, 100]), scrape(400, [300, 200, 100])], ids=["log", "dump"])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(" ", "\xa0").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: gzip.compress(b"caf\xe9 " + b"x" * 10**5 + b"\n" + text.encode()),
    ],
)
def test_how_a_file_was_saved_changes_nothing(no_charts, text, saved):
    assert rows(saved(text)) == rows(text)


def test_a_log_that_is_still_being_written_loses_only_its_last_line(no_charts, caplog):
    assert rows(vllm(10, [5, 5]) + vllm(10, [9, 0])[:-45])[0]["rounds"] == 10
    assert "line 2" in caplog.text


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("hello\n", [], "no speculative-decoding figures"),
        (scrape(0, [0]), [], "no drafted token"),
        (vllm(9, [5]) + SGLANG.format(2, 0.5), [], "mixes a vLLM log (line 1) and a SGLang log (line 2)"),
        ("\n" + vllm(9, [5])[:120] + "\n", [], "line 2 is cut off"),
        (vllm(9, [3, 5]), [], "do not fit together"),
        (scrape(9, [5, 3]).replace("8.0", "1.0"), [], "do not fit together"),
        (scrape(9, [5, 3]).replace('position="0"', 'position="2"'), [], "lacks some of its counters"),
        (vllm(9, [5]), ["--depth", 4], "shows depth 1"),
        (SGLANG.format(3.5, 0.5), ["--depth", 2], "a length of 3.50"),
        (SGLANG.format(3.5, 0.5), ["--temperature", -1], "--temperature"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_gets_one_line_and_no_folder(cli, text, flags, cause):
    Path("log").write_text(text)
    status, out, err = cli("import", "log", "--out", "run", *flags)
    assert (status, out, err.count("\n"), Path("run").exists()) == (1, "", 1, False)
    assert cause in err


def test_imports_sit_on_the_same_charts_and_feed_a_projection(cli):
    texts = {
        "a": scrape(400, [300, 200, 100]),
        "b": SGLANG.format(2.2, 0.4),
        "c": "draft acceptance = 1 (1 accepted / 1 generated)",
    }
    for name, text in texts.items():
        Path(f"{name}.log").write_text(text)
        assert cli("import", f"{name}.log", "--out", name)[0] == 0
        assert (write_report(name, formats="svg") / "tables/table_results.md").exists()
    before, ours = snapshot(Path("a")), make_run("ours")
    assert "another --out" in cli("import", "b.log", "--out", "a")[2]
    assert snapshot(Path("a")) == before
    assert load_run("a").results[0].keys() >= ours.results[0].keys()

    folder = write_report([ours, *texts], formats="svg")
    assert all(name in (folder / "figures/acceptance_length.svg").read_text() for name in ("mtp", "vllm", "sglang"))
    assert "imported from the vLLM Prometheus dump," in (folder / "captions/position_acceptance.txt").read_text()
    rates = json.loads((folder / "vllm_synthetic_acceptance.json").read_text())["results"]
    assert (rates[-1]["num_speculative_tokens"], rates[-1]["synthetic_acceptance_rates"]) == (3, [0.75, 0.5, 0.25])
    assert rates[2]["synthetic_acceptance_rates"] == pytest.approx(ours.results[3]["position_acceptance"], abs=1e-4)

    assert [row["acceptance_length"] for row in project("a", batch=1, depths="1-3")["results"]] == [1.75, 2.25, 2.5]
    assert project("b", batch=1, depths=4, at_depth=4)["results"][0]["acceptance_length"] == 2.2
    with pytest.raises(MtpsimError, match="--at-depth"):
        project("b")


def sglang_line(running, length, rate, speed=100, date="2026-09-01"):
    return (
        f"[{date} 10:00:00 TP0] Decode batch, #running-req: {running}, #token: 90, accept len: {length:.2f}, "
        f"accept rate: {rate:.2f}, cuda graph: True, gen throughput (token/s): {speed:.2f}, #queue-req: 0\n"
    )


def test_sglangs_lines_count_by_their_requests(no_charts):
    (row,) = rows(sglang_line(30, 2, 0.25, speed=600) + sglang_line(10, 4, 0.75, speed=200))
    assert (row["acceptance_length"], row["acceptance_rate"]) == (2.5, 0.375)
    assert row["tokens_per_second"] == pytest.approx(100 / (60 / 600 + 40 / 200))


@pytest.mark.parametrize(
    "printed", [lambda n: (n - 1) / 4, lambda n: n / 5, lambda n: n / 4], ids=["new", "old", "first"]
)
@pytest.mark.parametrize(("lengths", "depth"), [([2.2, 4.6], None), ([3.0], 4)])
def test_each_of_sglangs_rates_becomes_ours(no_charts, printed, lengths, depth):
    Path("log").write_text("".join(sglang_line(1, length, printed(length)) for length in lengths))
    (row,) = import_log("log", depth=depth).results
    assert row["acceptance_rate"] == pytest.approx((sum(lengths) / len(lengths) - 1) / 4)


def test_a_rate_that_fits_two_releases_goes_by_the_date(no_charts, caplog):
    assert rows(sglang_line(1, 3, 0.5, date="2025-12-01"))[0]["acceptance_rate"] == 0.4
    assert "--depth settles it" not in caplog.text
    assert rows(sglang_line(1, 3, 0.5))[0]["acceptance_rate"] == 0.5
    assert "--depth settles it" in caplog.text


COUNTS = "Accepted: 200 tokens, Drafted: 400 tokens, {}Per-position acceptance rate: 0.600, 0.400"
OLDER = "INFO SpecDecoding metrics: Draft acceptance rate: 50.0%, Mean acceptance length: {:.2f}, " + COUNTS.format("")
SPEEDS = "".join(
    f"Engine 00{engine}: Avg prompt throughput: 9.0 tokens/s, Avg generation throughput: {speed} tokens/s\n"
    for engine, speed in ((0, 0.0), (0, 20.0), (0, 40.0), (1, 20.0))
)
V0 = (
    "Speculative metrics: Draft acceptance rate: 0.700, System efficiency: 0.667, Number of speculative tokens: 2, "
    "Number of accepted tokens: {}, Number of draft tokens: {}, Number of emitted tokens: {}.\n"
)
SAME_ROUNDS = {  # 200 rounds at depth 2; with whether it has the positions, and the 50 tokens a second
    "no bonus": (OLDER.format(1) + "\n" + SPEEDS, True, True),
    "docker": (json.dumps({"log": OLDER.format(2) + "\n", "stream": "stdout"}), True, False),
    "verified": (
        f"SpecDecoding metrics: Mean acceptance length: 2.00, {COUNTS.format('Verified: 400 tokens, ')}, "
        "Avg Draft acceptance rate: 50.0%",
        True,
        False,
    ),
    "v0 log": (V0.format(70, 100, 90) + V0.format(210, 300, 290) + V0.format(70, 100, 110) + SPEEDS, False, True),
    "v0 dump": (
        "".join(
            f"vllm:spec_decode_num_{name}_tokens_total {n}.0\n"
            for name, n in (("accepted", 280), ("draft", 400), ("emitted", 400))
        ),
        False,
        False,
    ),
    "bench": (
        "Output token throughput (tok/s):  50.00  \nAcceptance length:  2.00\nDrafts:  200  \nDraft tokens:  400\n"
        "Accepted tokens:  200\nVerified tokens:  400\nPer-position acceptance (%):\n  Position 0: "
        " 60.00\n  Position 1:  40.00\n",
        True,
        True,
    ),
    "llama dump": (
        "".join(
            f"llamacpp:spec_decode_num_{name}_total {n}\n"
            for name, n in (("drafts", 200), ("draft_tokens", 400), ("accepted_tokens", 200))
        )
        + "".join(
            f'llamacpp:spec_decode_num_accepted_tokens_per_pos_total{{position="{at}"}} {n}\n'
            for at, n in enumerate((120, 80))
        ),
        True,
        False,
    ),
    "llama log": (
        "prompt eval time =  10.00 ms /  90 tokens\n       eval time =  8000.00 ms /  400 tokens\n"
        "task 1 | draft acceptance = 0.50000 (  200 accepted /   400 generated), mean len =  2.00\n"
        "task 1 |      acc per pos = (0.600, 0.400)\n",
        True,
        True,
    ),
    "llama example": (
        "decoded  400 tokens in    8.000 seconds, speed:   50.000 t/s\nn_draft   = 2\nn_predict = "
        "400\nn_drafted = 400\nn_accept  = 200\n",
        False,
        True,
    ),
}


@pytest.mark.parametrize("source", SAME_ROUNDS)
def test_every_source_gives_the_same_figures_for_the_same_rounds(no_charts, source):
    text, has_positions, has_speed = SAME_ROUNDS[source]
    Path("log").write_text(text)
    (row,) = import_log("log", depth=2 if source == "v0 dump" else None).results
    assert [row[name] for name in ("depth", "rounds", "acceptance_length", "acceptance_rate")] == [2, 200, 2, 0.5]
    assert row["position_acceptance"] == (pytest.approx([0.6, 0.4]) if has_positions else None)
    assert row["tokens_per_second"] == (50 if has_speed else None)


@pytest.mark.parametrize("gauge", ["sglang:spec_accept_length", "trtllm_spec_decode_acceptance_length"])
def test_a_gauge_gives_a_length(no_charts, gauge):
    (row,) = rows("".join(f'# TYPE {gauge} gauge\n{gauge}{{model_name="m"}} {value}\n' for value in (0.0, 2.0, 3.0)))
    assert (row["acceptance_length"], row["rounds"]) == (2.5, None)
