"""The forms that vLLM's releases and tools write, and the steps without a draft that engines leave out."""

import gzip
import json

import pytest
from test_importing import rows, scrape, sglang_line, vllm

from mtpsim import MtpsimError

pytestmark = pytest.mark.usefixtures("no_charts")


def printed(values):
    return "".join(f"{name + ':':<41}{value}\n" for name, value in values.items())


def forms(generated):
    """Of 4 requests, in which 200 steps had two drafts each, and 120 and 80 of them got past each."""
    saved = {
        "completed": 4,
        "total_output_tokens": generated,
        "generated_texts": ["a long answer " * 10**4],
        "spec_decode_num_drafts": 200,
        "spec_decode_draft_tokens": 400,
        "spec_decode_accepted_tokens": 200,
        "spec_decode_per_position_acceptance_rates": [0.6, 0.4],
    }
    bench = {"Successful requests": 4, "Total generated tokens": generated, "Drafts": 200, "Draft tokens": 400}
    example = {"total_num_output_tokens": generated, "num_drafts": 200, "num_draft_tokens": 400}
    labels = 'engine="0",model_name="org/big"'
    dump = scrape(200, [120, 80]) + f"vllm:generation_tokens_total{{{labels}}} {generated}.0\n"
    dump += 'vllm:generation_tokens_total{engine="0",model_name="no drafter"} 9000.0\n'
    finished = "".join(
        f'vllm:request_success_total{{{labels},finished_reason="{reason}"}} 2.0\n' for reason in ("stop", "length")
    )
    return {
        "bench": printed(bench | {"Accepted tokens": 200, "  Position 0": 60.0, "  Position 1": 40.0}),
        "saved": json.dumps(saved),
        "indented": json.dumps(saved, indent=2),
        "example": printed(
            example | {"num_accepted_tokens": 200, "acceptance at token 0": 0.6, "acceptance at token 1": 0.4}
        ),
        "dump": dump + f"vllm:time_to_first_token_seconds_count{{{labels}}} 4.0\n",
        "ray dump": (dump + finished).replace("vllm:", "ray_vllm_"),
        "llama log": f"eval time = 900.00 ms / {generated - 3} tokens\n"
        "draft acceptance = 0.50000 (  200 accepted /   400 generated), mean len =  2.00\n"
        "acc per pos = (0.600, 0.400)\n",
    }


@pytest.mark.parametrize("form", forms(0))
@pytest.mark.parametrize(("generated", "rounds"), [(404, 200), (1004, 800)])
def test_a_step_without_a_draft_is_a_round(form, generated, rounds):
    (row,) = rows(forms(generated)[form])
    if form == "example" and rounds == 800:  # it does not count its requests
        rounds += 4
    assert (row["depth"], row["rounds"], row["acceptance_rate"]) == (2, rounds, 0.5)
    assert row["acceptance_length"] == pytest.approx(1 + 200 / rounds)
    assert row["position_acceptance"] == pytest.approx([120 / rounds, 80 / rounds])
    assert ("without a draft" in row["method"]) == (generated == 1004)


def test_appended_results_are_pooled_however_the_file_was_saved():
    text = "\r\n".join([forms(404)["saved"], json.dumps({"completed": 1, "total_output_tokens": 50})] * 2)
    for data in (text.encode("utf-8-sig"), text.encode("utf-16"), gzip.compress(text.encode())):
        assert rows(data)[0]["rounds"] == 400


def test_release_0_8_gives_only_the_rate():
    line = "INFO SpecDecoding metrics: Draft acceptance rate: {}%, Accepted: {} tokens, Drafted: {} tokens\n"
    (row,) = rows(line.format("nan", 0, 0) + line.format(10.0, 10, 100) + line.format(30.0, 90, 300))
    assert (row["acceptance_rate"], row["acceptance_length"], row["depth"]) == (0.25, None, None)


def test_what_ray_adds_to_a_line_is_passed_over():
    line = vllm(50, [40, 10]).partition(", Avg")[0].replace("Mean", "Draft acceptance rate: 50.0%, Mean")
    remark = "\x1b[32m [repeated 12x across cluster] (Ray deduplicates logs by default.)\x1b[0m\n"
    assert rows(line + remark)[0]["position_acceptance"] == pytest.approx([0.8, 0.2])


def test_a_total_that_llama_cpp_rounded_down_still_fits():
    totals = {"drafts": "1.23456e+06", "draft_tokens": "1.23456e+06", "accepted_tokens": "1.23456e+06"}
    text = "".join(f"llamacpp:spec_decode_num_{name}_total {value}\n" for name, value in totals.items())
    (row,) = rows(text + 'llamacpp:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 1234563\n')
    assert (row["position_acceptance"], row["round_length_histogram"]) == ([1], [0, 1234563])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (forms(404)["saved"][:-20], "line 1 starts a result that is cut off"),
        (forms(404)["saved"].replace(": 400", ': "many"'), "spec_decode_draft_tokens"),
        (scrape(9, [5]).replace("9.000000e+00", "NaN"), "line 3 has a counter that is no count"),
        (scrape(9, [5]) + 'vllm:spec_decode_num_drafts_total{engine="', "line 7 is cut off"),
        ("vllm:generation_tokens_total 5.0\n", "no speculative-decoding figures"),
    ],
    ids=range(5),
)
def test_a_broken_file_is_named_with_its_cause(text, cause):
    with pytest.raises(MtpsimError, match=cause):
        rows(text)


def vllm_speed(clock, speed):
    return f"INFO 01-01 {clock} Engine 000: Avg prompt throughput: 9.0 tokens/s, Avg generation throughput: {speed}\n"


@pytest.mark.parametrize(("speed", "rounds"), [(20.4, 300), (100.0, 2700)])
def test_vllms_log_tells_the_steps_without_a_draft_by_its_throughput(speed, rounds):
    """Three intervals of ten seconds, around midnight and an idle time, each with 100 drafts and 100 accepted."""
    clocks = ("23:59:55", "00:00:05", "00:07:15")
    (row,) = rows("".join(vllm_speed(clock, speed) + vllm(100, [60, 40]) for clock in clocks))
    assert (row["rounds"], row["acceptance_length"]) == (rounds, pytest.approx(1 + 300 / rounds))


def vllm_start(model, method):
    drafter = method and f"SpeculativeConfig(method='{method}', model=None, num_spec_tokens=2)"
    return f"Initializing a V1 LLM engine with config: model='{model}', speculative_config={drafter}, tokenizer='t'\n"


def test_a_log_of_several_starts_pools_only_those_that_are_alike():
    text = vllm_start("big", None) + vllm_speed("09:00:00", 500.0) + vllm_speed("09:00:10", 500.0)
    text += vllm_start("big", "mtp") + vllm_speed("10:00:00", 25.0) + vllm(100, [90, 60])
    text += vllm_start("big", "ngram") + vllm(100, [20, 10])
    text += vllm_start("small", "mtp") + vllm(100, [50, 50])
    text += vllm_start("big", "mtp") + vllm(100, [40, 10])
    found = {row["drafter"]: (row["acceptance_length"], row["tokens_per_second"]) for row in rows(text)}
    assert found == {"vllm:big:mtp": (2.0, 25.0), "vllm:big:ngram": (1.3, None), "vllm:small:mtp": (2.0, None)}
    assert [row["drafter"] for row in rows(text, model="big")] == ["vllm:mtp", "vllm:ngram"]


def llama_start(model, method, head=None, depth=None):
    lines = ["I srv          main: loading model", f"I srv    load_model: loading model '{model}'"]
    lines += [f"I srv    load_model: loading draft model '{head}'"] if head else []
    lines += [f"I common_speculative_init: adding speculative implementation '{method}'"]
    lines += [f"I spec common_specu: - n_max={depth}, n_min=0, p_min=0.00"] if depth else []
    return [f"0.00.059.472 {line}\n" for line in lines]


def llama_request(accepted):
    return [f"draft acceptance rate = {accepted / 100:.5f} ({accepted:5} accepted /   100 generated)\n"]


def test_llama_cpps_starts_are_kept_apart_by_model_drafter_and_depth():
    lines = llama_start("big", "draft-simple", "one") + llama_request(80)
    lines += llama_start("big", "draft-simple", "two") + llama_request(50)
    lines += llama_start("big", "ngram-simple") + llama_request(10)
    lines += llama_start("small", "draft-mtp", depth=2) + llama_request(70)
    lines += llama_start("small", "draft-mtp", depth=4) + llama_request(40)
    lines += llama_start("big", "draft-simple", "one") + llama_request(60)
    assert [(row["drafter"], row["depth"], row["acceptance_rate"]) for row in rows("".join(lines))] == [
        ("llama.cpp:big:draft-simple one", None, 0.7),
        ("llama.cpp:big:draft-simple two", None, 0.5),
        ("llama.cpp:big:ngram-simple", None, 0.1),
        ("llama.cpp:small:draft-mtp", 2, 0.7),
        ("llama.cpp:small:draft-mtp", 4, 0.4),
    ]


def test_the_servers_of_a_llama_cpp_router_are_kept_apart_though_their_lines_mix():
    parts = [(41001, llama_start("big", "draft-mtp")), (9002, llama_start("small", "draft-mtp"))]
    parts += [(41001, llama_request(80)), (9002, llama_request(30))]
    text = "".join(f"[{port:5}] {line}" for port, lines in parts for line in lines)
    found = {row["drafter"]: row["acceptance_rate"] for row in rows(text)}
    assert found == {"llama.cpp:big": 0.8, "llama.cpp:small": 0.3}


def test_sglangs_log_tells_its_depths_by_its_starts():
    start = (
        "server_args=ServerArgs(model_path='big', speculative_algorithm='EAGLE', speculative_draft_model_path=None, "
        "speculative_num_steps={}, speculative_eagle_topk=1, speculative_num_draft_tokens={}, tp_size=1)\n"
    )
    text = start.format(2, 3) + sglang_line(1, 2, 0.5) + start.format(5, 6) + sglang_line(1, 3, 0.4)
    found = [(row["drafter"], row["depth"], row["acceptance_length"], row["acceptance_rate"]) for row in rows(text)]
    assert found == [("sglang", 2, 2, 0.5), ("sglang", 5, 3, 0.4)]


def test_sglangs_throughput_leaves_out_idle_time_and_adds_up_its_ranks():
    text = "".join(sglang_line(1, 2, 0.5, speed) for speed in (0.3, 100, 100, 2, 100))
    assert rows(text)[0]["tokens_per_second"] == pytest.approx(100)
    ranks = "".join(text.replace("] Decode", f" DP{rank} TP{rank}] Decode") for rank in range(2))
    assert rows(ranks)[0]["tokens_per_second"] == pytest.approx(200)


def test_appended_results_of_two_models_are_kept_apart():
    saved = [json.loads(forms(tokens)["saved"]) | {"model_id": name} for name, tokens in (("a", 404), ("b", 1004))]
    text = "\n".join(map(json.dumps, saved))
    assert [(row["drafter"], row["acceptance_length"]) for row in rows(text)] == [("vllm:a", 2), ("vllm:b", 1.25)]
    assert [row["acceptance_length"] for row in rows(text, model="b")] == [1.25]


def test_a_benchmark_whose_counts_hold_other_requests_is_refused():
    with pytest.raises(MtpsimError, match="hold other requests"):
        rows(forms(104)["bench"])
