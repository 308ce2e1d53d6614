import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from rich.console import Console
from tiny import LETTERS, make_model, naive_greedy

import mtpsim
from mtpsim.cli.generate import Stream


def test_generate_prints_the_answer_and_its_figures(cli, model):
    arguments = ["generate", "ab ab", "--model", model.name, "--drafter", "lookup", "--max-new-tokens", 30, "--raw"]
    status, out, _ = cli(*arguments, "--json")
    result = json.loads(out)
    assert (status, result["token_ids"]) == (0, naive_greedy(model, "ab ab", 30, raw=True))
    assert result["text"] == model.tokenizer.decode(result["token_ids"])
    assert result["acceptance_length"] == 29 / result["rounds"]
    assert cli(*arguments)[1].startswith(f"{result['text']}\n\nlookup: acceptance length {29 / result['rounds']:.2f}")


def test_the_stream_colours_accepted_drafts_and_never_splits_a_character():
    console = Console(file=io.StringIO(), force_terminal=True, color_system="standard", no_color=False)
    stream = Stream(console, lambda tokens: bytes(tokens).decode(errors="replace"))
    for tokens in (b"a", b"[b]\xc3", b"\xa9", b"c\t"):
        stream(list(tokens))
    assert console.file.getvalue() == "a\x1b[32m[b]\x1b[0mé\x1b[32mc\x1b[0m\t"


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "a\\x1b[2J\\r\n\t"), (False, "a\x1b[2J\r\n\t")])
def test_an_answer_cannot_steer_the_terminal_and_a_file_gets_it_exactly(is_terminal, shown):
    console = Console(file=io.StringIO(), force_terminal=is_terminal)
    Stream(console, lambda _: "").show("a\x1b[2J\r\n\t")
    assert console.file.getvalue() == shown


def test_compare_prints_only_the_summary_on_stdout(cli, model, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"turns": ["a", "b"]}\n{"prompt": "c"}\n{"prompt": "d"}\n')
    status, out, err = cli(
        *["compare", "--model", model.name, "--drafters", "plain, lookup", "--prompts", "p.jsonl", "--limit", 2],
        *["--depth", 2, "--temperature", 0.5, "--top-p", 0.9, "--top-k", 7, "--greedy-drafts", "--seed", 3],
        *["--max-new-tokens", 8, "--raw", "--device", "cpu", "--out", "a/b", "--json"],
    )
    assert (status, json.loads(out)) == (0, json.loads((tmp_path / "a/b/summary.json").read_text()))
    assert [(row["drafter"], row["prompts"]) for row in json.loads(out)["results"]] == [("plain", 2), ("lookup", 2)]
    assert "Decoding" in err
    assert json.loads((tmp_path / "a/b/run.json").read_text())["request"]["settings"] == {
        **{"depth": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 7},
        **{"greedy_drafts": True, "seed": 3, "max_new_tokens": 8, "raw": True},
        **{"verify": "token", "system": None, "template_kwargs": {}},
    }


def test_compare_on_a_model_without_heads_runs_the_rest_and_says_how_to_train(cli, model, small_folder, caplog):
    status, out, _ = cli("compare", "--model", model.name, "--draft-model", small_folder, "--limit", 1)
    rows = [line.split()[0] for line in out.splitlines() if line.rstrip().endswith(" s")]
    assert (status, rows) == (0, ["plain", "draft", "draft-int8", "lookup"])
    assert "Every greedy output equals plain decoding's" in out
    assert f"mtpsim train --drafter eagle --model {model.name}" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "a", "--drafter", "hydra"], "unknown drafter 'hydra'"),
        (["generate", "a", "--drafter", "medusa"], "no medusa head is shipped"),
        (["compare", "--drafters", "lookup,"], "unknown drafter ''"),
        (["compare", "--drafters", "lookup,lookup"], "both called lookup"),
        (["compare", "--drafters", "."], "has no head.json"),
        (["compare", "--drafters", "mtp"], "trained for HuggingFaceTB/SmolLM2-360M-Instruct"),
        (["generate", " \n"], "the prompt is empty"),
        (["generate", "a" * 506, "--drafter", "lookup"], "too long: it has 512 tokens"),
        (["generate", "a" * 10**6, "--drafter", "lookup"], "too long: it has 1,000,000 characters"),
        (["generate", "a", "--depth", 17], "--depth is 17"),
        (["compare", "--depth", -1], "--depth is -1"),
        (["compare", "--depth", "deep"], "--depth is 'deep'"),
        (["compare", "--temperature", -1], "--temperature"),
        (["compare", "--temperature", "nan"], "--temperature"),
        (["compare", "--temperature", "inf"], "--temperature"),
        (["compare", "--top-p", 0], "--top-p"),
        (["compare", "--top-k", -2], "--top-k"),
        (["compare", "--seed", -2], "--seed"),
        (["compare", "--max-new-tokens", 0], "--max-new-tokens"),
        (["compare", "--limit", 0], "--limit"),
        (["compare", "--device", "abacus"], "--device abacus"),
        (["compare", "--device", "cuda:99"], "--device cuda:99"),
        (["compare", "--runner", "fast"], "--runner"),
        (["compare", "--prompts", "missing.jsonl"], "missing.jsonl"),
        (["compare", "--prompts", "file"], "has no prompts"),
        (["compare", "--out", "file/run"], "file is not a folder"),
        (["generate", "a", "--out", "file"], "file is not a folder"),
        (["compare", "--out", "x" * 300], "cannot write"),
        (["compare", "--drafters", "lookup+lookup"], "unknown drafter 'lookup+lookup'"),
        (["train", "--out", "h", "--from", "nowhere"], "has no head.json"),
        (["train", "--out", "h", "--from", "mtp"], "trained for HuggingFaceTB/SmolLM2-360M-Instruct"),
        (["train", "--out", "h", "--from", "mtp", "--drafter", "eagle"], "cannot become eagle"),
        (["compare", "--every", 0], "--every"),
        (["sweep", "--depths", "5-1"], "such as 1-5"),
        (["sweep", "--depths", "1,,2"], "such as 1-5"),
        (["sweep", "--depths", "1-999999999"], "from 0 to 16"),
        (["sweep", "--depths", "0"], "no depth that drafts"),
        (["sweep", "--temperatures", "0,warm"], "such as 0,0.7,1"),
        (["sweep", "--temperatures", "0,nan"], "--temperatures"),
        (["sweep", "--drafters", "hydra"], "unknown drafter"),
        (["sweep", "--out", "file"], "file is not a folder"),
        (["train", "--out", "h", "--prompts", "humaneval"], "is for measuring"),
        (["compare", "--colour"], "No such option"),
        (["train"], "--out"),
        (["train", "--out", "file"], "file is not a folder"),
        (["train", "--out", "."], "holds other files"),
        (["train", "--out", "h", "--drafter", "lookup"], "choose from mtp, eagle"),
        (["train", "--out", "h", "--tokens", 5], "--tokens"),
        (["train", "--out", "h", "--minutes", 0], "--minutes"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_bad_input_gets_one_line_before_any_work(cli, model, tmp_path, no_long_work, arguments, cause):
    (tmp_path / "file").touch()
    status, out, err = cli(*arguments, "--model", model.name)
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert {path.name for path in tmp_path.iterdir()} - {"cache"} == {"file"}


def test_a_draft_model_with_another_tokenizer_of_the_same_size_is_refused(cli, model, tmp_path, no_long_work):
    other = make_model(tmp_path / "other", letters=LETTERS.replace("cd", "dc"))
    status, _, err = cli("compare", "--model", model.name, "--drafters", "draft", "--draft-model", other)
    assert (status, err.count("\n")) == (1, 1)
    assert "token 5 is 'd' there and 'c' here" in err


@pytest.mark.parametrize("runner", ["tuned", "transformers"])
@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config.json", lambda data: b"{"),
        ("config.json", lambda data: data.replace(b'"intermediate_size": 100', b'"intermediate_size": 900')),
        ("config.json", lambda data: data.replace(b'"num_hidden_layers": 3', b'"num_hidden_layers": 4')),
        ("model.safetensors", lambda data: data[:5000]),
        ("tokenizer.json", lambda data: b"[]"),
    ],
)
def test_a_damaged_model_gets_one_line(cli, tmp_path, runner, file, change):
    path = Path(make_model(tmp_path / "damaged"), file)
    path.write_bytes(change(path.read_bytes()))
    status, _, err = cli("generate", "a", "--drafter", "plain", "--model", path.parent, "--runner", runner)
    assert status == 1
    assert err.splitlines()[-1].startswith("error: ")
    assert "damaged" in err.splitlines()[-1]


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


@pytest.mark.parametrize(("up", "cause"), [(True, "unknown model 'no/such'"), (False, "cannot be reached")])
def test_a_model_that_cannot_be_had_gets_one_line(tmp_path, up, cause):
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        if up:
            threading.Thread(target=hub.serve_forever, daemon=True).start()
        else:
            hub.server_close()
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-m", "mtpsim", "compare", "--model", "no/such"]
        done = subprocess.run(command, env=os.environ | local, capture_output=True, text=True)
        if up:
            hub.shutdown()
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert cause in done.stderr


def test_help_loads_nothing_heavy():
    program = "import sys, mtpsim.cli.main; sys.exit(bool({'torch', 'numpy', 'matplotlib'} & sys.modules.keys()))"
    assert subprocess.call([sys.executable, "-c", program]) == 0


def test_every_public_name_loads():
    assert [getattr(mtpsim, name).__name__ for name in mtpsim.__all__] == mtpsim.__all__
