"""`measure` against a real vLLM on loopback. It runs only if $MTPSIM_VLLM has the command that starts one:

    MTPSIM_VLLM='vllm serve {model} --host 127.0.0.1 --port {port} --gpu-memory-utilization 0.2' \
        pytest -n0 tests/test_vllm_server.py
"""

import json
import os
import shlex
from pathlib import Path

import pytest

from experiments.engines.llama_server import running
from mtpsim import MtpsimError, Prompt, measure
from mtpsim.prompts.prompt import Message, ToolCall
from mtpsim.servers.client import Client
from mtpsim.servers.engines import connect
from mtpsim.settings import DEFAULT_DRAFT_MODEL, Settings

COMMAND = os.environ.get("MTPSIM_VLLM", "")
PER_REQUEST = ("--per-request-spec-decode-metrics", "summary")
PROMPTS = ["Why is the sky blue?", "Name a good first programming language.", "How do bees make honey?"]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}]
TEMPLATE = (  # the model's own has no place for tools
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
pytestmark = [
    pytest.mark.skipif(not COMMAND, reason="needs $MTPSIM_VLLM, the command that starts vLLM"),
    pytest.mark.usefixtures("no_charts"),
]


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")


def serving(*flags, **drafter):
    words = [word.replace("{model}", DEFAULT_DRAFT_MODEL) for word in shlex.split(COMMAND)]
    Path("template.jinja").write_text(TEMPLATE)
    words += ["--chat-template", Path("template.jinja").absolute(), *flags]
    if drafter:
        words += ["--speculative-config", json.dumps({"num_speculative_tokens": 3, **drafter})]
    return running(words, Path(f"{drafter.get('method', 'plain')}.log").absolute())


def test_the_suffix_drafter_is_never_measured_on_an_answer_that_it_knows():
    with serving(*PER_REQUEST, method="suffix") as server:
        run = measure(server, PROMPTS, concurrency="1,2", max_new_tokens=12)
        with pytest.raises(MtpsimError, match="remembers earlier requests"):
            measure(server, PROMPTS, max_new_tokens=12)
    assert [row["requests"] for row in run.summary["load"]] == [1, 2]
    assert max(row["acceptance_length"] for row in run.summary["load"]) < 2  # from memory it would be 3.67


def test_the_ngram_drafter_by_its_counters_on_an_agents_trace():
    steps = (
        Message("assistant", "", tool_calls=(ToolCall("1", "weather", "{}"),)),
        Message("tool", "It is four degrees in Oslo, with light rain.", tool_call_id="1"),
    )
    prompts = [
        Prompt("What is the weather in Oslo?", steps=steps, tools=TOOLS),
        Prompt("Count from 1 to 9, with commas.", stop=(",",)),
        *PROMPTS[:1],
    ]
    penalty = ("--override-generation-config", '{"presence_penalty": 2}')
    with serving(*penalty, method="ngram", prompt_lookup_min=1, prompt_lookup_max=3) as server, serving() as plain:
        run = measure(server, prompts, baseline=plain, max_new_tokens=16)
        with pytest.raises(MtpsimError, match="is drafting, so it is no baseline"):
            measure(plain, prompts, baseline=server)
        with pytest.raises(MtpsimError, match="drafts to depth 3"):
            measure(server, prompts, depth=2)
        engine = connect(Client(plain, "MTPSIM_API_KEY", 300), None)
        with_tools, without = (
            engine.complete(Prompt("Hi", tools=tools), Settings(max_new_tokens=1)) for tools in (TOOLS, ())
        )
    (row,) = run.results
    assert (row["depth"], row["same_as_plain"], row["acceptance_rate"]) == (3, 3, None)
    assert row["acceptance_length"] > 1
    assert "," not in list(run.read_requests())[1]["text"]
    assert len(with_tools.prompt_token_ids) > len(without.prompt_token_ids) + 10


def test_a_model_that_drafts_for_itself_has_every_draft_accepted():
    """Its third round has room for only one draft, and vLLM counts three."""
    with serving(*PER_REQUEST, method="draft_model", model=DEFAULT_DRAFT_MODEL) as server:
        run = measure(server, PROMPTS[:2], max_new_tokens=11)
    (row,) = run.results
    assert (row["rounds"], row["proposed"], row["acceptance_rate"]) == (6, 14, 1)
    assert (row["acceptance_length_new_text"], run.summary["servers"]["server"]["remembers"]) == (10 / 3, False)
