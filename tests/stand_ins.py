"""Servers on loopback whose replies follow the sources of vLLM 0.36, SGLang 1.0.1 and llama-cpp-python 0.3.38.

A prompt is a row of digits, and each is the number of drafts that one round accepts at depth 3.
"""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DEPTH = 3


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, body, status=200, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_GET(self):
        server, engine = self.server, self.server.engine.split("-")[0]
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self.send({"error": f"bad key {self.headers['Authorization']}"}, 401)
        drafting = {"speculative_algorithm": "EAGLE", "speculative_num_steps": DEPTH, "speculative_eagle_topk": 1}
        pages = {"/v1/models": {"object": "list", "data": [{"id": "org/big", "owned_by": engine}]}}
        if engine == "sglang":
            recent = {} if "earlier" in server.engine else {"enable_deterministic_inference": False}
            pages["/server_info"] = {"version": "1.0.1", **recent, **(drafting if server.drafts else {})}
        else:
            written = {
                "vllm": 'vllm:generation_tokens_total{engine="0"}',
                "llamacpp": "llamacpp:tokens_predicted_total",
            }
            lines = [f"{written.get(engine)} {server.counters['written']}.0"]
            names = ["drafts_total", "draft_tokens_total", "accepted_tokens_total"]
            names += [f'accepted_tokens_per_pos_total{{position="{at}"}}' for at in range(DEPTH)]
            lines += [
                f"{engine}:spec_decode_num_{name} {server.counters[at]}.0"
                for at, name in enumerate(names)
                if server.drafts
            ]
            pages["/metrics"] = "\n".join(lines) + "\n"
        return self.send(pages.get(self.path, {}), 200 if self.path in pages else 404)

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body.get("prompt") or body.get("text") or body["messages"][-1]["content"]
        server.seen.append(body)
        if (fault := (server.faults.get(prompt) or [None]).pop(0)) and fault != "cut":
            return self.send({"error": {"message": f"it broke for {self.headers['Authorization']}"}}, fault)
        rounds = [int(digit) for digit in prompt] if prompt.isdigit() else [1, 1]
        tokens, steps, accepted = 1 + len(rounds) + sum(rounds), len(rounds), sum(rounds)
        histogram, words = [rounds.count(count) for count in range(DEPTH + 1)], [f" w{at}" for at in range(tokens)]
        with server.lock:
            server.counters.update(
                dict(enumerate([steps, DEPTH * steps, accepted, *(sum(histogram[at + 1 :]) for at in range(DEPTH))]))
            )
            server.counters["written"] += tokens + server.other_traffic
        usage, last = {"completion_tokens": tokens}, {}
        meta = {
            "spec_verify_ct": steps,
            "spec_num_proposed_drafts": DEPTH * steps,
            "spec_correct_drafts_histogram": histogram,
        }
        meta = meta if server.drafts else {}
        if self.path == "/generate":
            chunks = [{"text": "".join(words), "meta_info": {**usage, **meta, "finish_reason": {"type": "stop"}}}]
        elif not body["stream"]:
            choice = {"message": {"content": "".join(words)}, "finish_reason": "stop", "meta_info": meta}
            return self.send({"choices": [choice], "usage": usage})
        else:
            counts = {"num_spec_steps": steps, "num_accepted_draft_tokens": accepted, "num_draft_tokens": DEPTH * steps}
            last = {
                "vllm": {"metrics": {"speculative_decoding": {**counts, "acceptance_histogram": histogram}}},
                "sglang": {"sglext": {"spec_tokens_details": meta}},
                "llamacpp": {
                    "timings": {"predicted_n": tokens, "draft_n": DEPTH * steps, "draft_n_accepted": accepted}
                },
            }.get(server.engine if server.drafts else "", {})
            chunks = [
                {"choices": [{"delta": {"content": word}} if "messages" in body else {"text": word}]} for word in words
            ]
            chunks += [{"choices": [{"delta": {}, "finish_reason": "stop"}]}, {"choices": [], "usage": usage, **last}]
        text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
        return self.send(text[:80] if fault else text, kind="text/event-stream")


@contextmanager
def stand_in(engine, drafts=True, key=None):
    """`vllm-counters` gives no request's own counts, and `sglang-earlier` none in a stream."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(engine=engine, drafts=drafts, key=key, seen=[], faults={}, other_traffic=0)
        vars(server).update(counters=Counter(), lock=threading.Lock(), url=f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
