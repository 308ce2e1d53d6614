"""The forms that vLLM's releases and tools write, and the steps without a draft that engines leave out."""

import gzip
import json

import pytest
from test_importing import no_charts, rows, scrape, vllm  # noqa: F401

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
