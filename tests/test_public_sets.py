import gzip
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mtpsim import MtpsimError, Prompt
from mtpsim.cache import cache_folder
from mtpsim.prompts.public_sets import PUBLIC_SETS
from mtpsim.prompts.sources import gather_prompts

FILES = {
    "spec-bench": "".join(
        json.dumps({"turns": [f"ask {n}", "again"], "category": "qa"}) + "\n" for n in range(5)
    ).encode(),
    "humaneval": gzip.compress(b'{"task_id": "0", "prompt": "def f():\\n"}\n'),
}


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        body = self.server.change(FILES[self.path.split("/")[1]])
        self.send_response(200 if body else 404)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def publisher(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.requests, server.change = 0, lambda body: body
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, body in FILES.items():
            address = f"http://127.0.0.1:{server.server_port}/{name}/{PUBLIC_SETS[name].address.rsplit('/', 1)[1]}"
            local = PUBLIC_SETS[name]._replace(address=address, sha256=hashlib.sha256(body).hexdigest())
            monkeypatch.setitem(PUBLIC_SETS, name, local)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_set_is_downloaded_once(publisher):
    assert gather_prompts("spec-bench", every=2, limit=2) == [
        Prompt(f"ask {n}", "qa", later=("again",)) for n in (0, 2)
    ]
    assert gather_prompts("HumanEval") == gather_prompts("humaneval") == [Prompt("def f():\n")]
    assert (len(gather_prompts("spec-bench")), publisher.requests) == (5, 2)


def test_a_run_credits_the_set(publisher, cli, model):
    status, out, _ = cli(
        "sweep", "--model", model.name, "--drafters", "lookup", "--prompts", "spec-bench", "--every", 2
    )
    assert status == 0
    assert "3 prompts of Spec-Bench (Xia et al., 2024)" in out


@pytest.mark.parametrize(("change", "cause"), [(lambda body: body[:-9], "checksum"), (lambda body: b"", "Not Found")])
def test_a_bad_download_is_never_kept(publisher, change, cause):
    publisher.change = change
    with pytest.raises(MtpsimError, match=cause):
        gather_prompts("spec-bench")
    assert not [path for path in cache_folder().glob("prompts/**/*") if path.is_file()]


def test_without_a_network_the_error_says_where_to_get_the_file_and_where_to_put_it(publisher):
    publisher.shutdown()
    publisher.server_close()
    path = cache_folder() / "prompts/spec-bench/question.jsonl"
    with pytest.raises(MtpsimError) as failure:
        gather_prompts("spec-bench")
    assert f"get {PUBLIC_SETS['spec-bench'].address} and save it as {path}" in str(failure.value)
    path.parent.mkdir(parents=True)
    path.write_bytes(FILES["spec-bench"])
    assert len(gather_prompts("spec-bench")) == 5


def test_a_download_leaves_a_users_edited_copy_alone(publisher):
    path = cache_folder() / "prompts/spec-bench/question.jsonl"
    path.parent.mkdir(parents=True)
    path.write_text("edited")
    assert len(gather_prompts("spec-bench")) == 5
    assert path.read_text() == "edited"
