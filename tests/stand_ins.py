"""Servers on loopback whose replies follow the sources of vLLM 0.36, SGLang 1.0.1 and llama.cpp.

A prompt is a row of digits, and each is the number of drafts that one round accepts. Any other prompt is a probe.
"""

import json
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

PROBE_ROUNDS = [1, 0, 1, 0, 1, 0]
OWNERS = {"vllm-rust": "vllm-frontend-rs"}


@dataclass
class StandIn:
    engine: str  # `vllm-counters` gives no request's own counts, and `sglang-earlier` none in a stream
    drafts: bool = True
    depth: int = 3
    key: str | None = None
    models: dict = field(default_factory=lambda: {"org/big": "/weights/big"})
    version: str = "1.0.1"
    pages: dict = field(default_factory=dict)  # these replace its own. A number is a status.
    about: dict = field(default_factory=dict)  # more of SGLang's /server_info
    is_lookup: bool = False  # it drafts only tokens that the text has had
    remembers: bool = False  # it drafts an answer perfectly once it has given it
    is_router: bool = False
    shows_rounds: bool = True
    words: list | None = None  # of each answer
    ends_after: int = 1000  # tokens
    other_traffic: int = 0  # tokens, beside each request
    faults: dict = field(default_factory=dict)  # for a prompt, each attempt's status, "cut", or a function to call
    rewrite: object = None  # of a stream's text
    seen: list = field(default_factory=list)
    memory: set = field(default_factory=set)
    counters: Counter = field(default_factory=Counter)
    lock: object = field(default_factory=threading.Lock)
    url: str = ""

    @property
    def family(self):
        return self.engine.split("-")[0]

    @property
    def asked(self):
        """The requests that were no probes."""
        return [body for body in self.seen if prompt_of(body).isdigit()]

    def restart(self):
        self.memory.clear()
        self.counters.clear()

    def own_pages(self):
        owner = OWNERS.get(self.engine, self.family)
        cards = [{"id": name, "root": root, "owned_by": owner} for name, root in self.models.items()]
        pages = {"/v1/models": {"object": "list", "data": cards}}
        if self.family == "sglang":
            about = {"version": self.version}
            if "earlier" not in self.engine:
                about["enable_deterministic_inference"] = False
            if self.drafts:
                about |= {"speculative_algorithm": "EAGLE", "speculative_num_steps": self.depth}
                about |= {"speculative_eagle_topk": 1, "speculative_num_draft_tokens": self.depth + 1}
            return pages | {"/server_info": about | self.about}
        if self.family == "llamacpp":
            slot = {"speculative": self.drafts, **({"id_task": 1} if self.counters else {})}
            pages |= {"/props": {"build_info": self.version, "total_slots": 4}, "/slots": [slot]}
        return pages | {"/version": {"version": self.version}, "/metrics": self.metrics()}

    def metrics(self):
        is_llama = self.family == "llamacpp"
        totals = {"tokens_predicted" if is_llama else "generation_tokens": self.counters["written"]}
        if self.drafts or is_llama:
            for name in ("drafts", "draft_tokens", "accepted_tokens"):
                totals[f"spec_decode_num_{name}"] = self.counters[name]
        lines = [f"{self.family}:{name}_total {total:{'g' if is_llama else '.1f'}}" for name, total in totals.items()]
        for at in range(self.depth if self.drafts else 0):
            name = f'{self.family}:spec_decode_num_accepted_tokens_per_pos_total{{position="{at}"}}'
            lines.append(f"{name} {self.counters[at]}")
        return "\n".join(lines) + "\n"

    def rounds_for(self, prompt):
        rounds = [int(digit) for digit in prompt] if prompt.isdigit() else PROBE_ROUNDS
        tokens = len(rounds) + sum(rounds)
        if not self.drafts:
            return [0] * tokens
        if self.remembers and prompt in self.memory:
            return [min(self.depth, left - 1) for left in range(tokens, 0, -self.depth - 1)]
        self.memory.add(prompt)
        return rounds


def prompt_of(body):
    return body.get("prompt") or body.get("text") or body["messages"][-1]["content"]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, body, status=200, kind="application/json"):
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_GET(self):
        server = self.server.stand_in
        url = urlsplit(self.path)
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self.send({"error": f"bad key {self.headers['Authorization']}"}, 401)
        if server.is_router and url.path != "/v1/models" and "model" not in parse_qs(url.query):
            return self.send({"error": "model name is missing from the request"}, 400)
        page = (server.own_pages() | server.pages).get(url.path, 404)
        return self.send({}, page) if isinstance(page, int) else self.send(page)

    def do_POST(self):
        server = self.server.stand_in
        if self.path == "/flush_cache":
            if self.path not in server.pages:
                server.memory.clear()
            return self.send("", server.pages.get(self.path, 200))
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.seen.append(body)
        if server.family == "vllm" and body.get("tools") and body.get("tool_choice") != "none":
            return self.send({"error": '"auto" tool choice requires --enable-auto-tool-choice'}, 400)
        fault = (server.faults.get(prompt_of(body)) or [None]).pop(0)
        if callable(fault):
            fault = fault()
        if isinstance(fault, int):
            echo = json.dumps({"error": {"message": f"it broke for {self.headers['Authorization']}"}})
            return self.send(echo.replace("/", "\\/").replace("+", "\\u002B"), fault)
        with server.lock:
            chunks = self.answer(server, body)
        if not body["stream"]:
            return self.send(chunks[0])
        text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
        text = server.rewrite(text) if server.rewrite else text
        return self.send(text[:80] if fault else text, kind="text/event-stream")

    def answer(self, server, body):
        rounds = server.rounds_for(prompt_of(body))
        limit = body.get("max_tokens") or body["sampling_params"]["max_new_tokens"]
        tokens = min(limit, server.ends_after if prompt_of(body).isdigit() else limit, 1 + len(rounds) + sum(rounds))
        reason = "length" if tokens == limit else "stop"
        words = (server.words or [f" w{at}" for at in range(tokens)])[:tokens]
        steps = [words[:1]]
        for accepted in rounds:
            written = sum(map(len, steps))
            steps.append(words[written : written + accepted + 1])

        proposed = server.depth * len(rounds) * server.drafts
        histogram = [rounds.count(count) for count in range(server.depth + 1)]
        server.counters.update({at: sum(histogram[at + 1 :]) for at in range(server.depth)})
        server.counters.update(drafts=len(rounds) * server.drafts, draft_tokens=proposed, accepted_tokens=sum(rounds))
        server.counters["written"] += tokens + server.other_traffic
        meta = {"spec_verify_ct": len(rounds), "spec_num_proposed_drafts": proposed}
        meta = meta | {"spec_correct_drafts_histogram": histogram} if server.drafts else {}
        usage = {"completion_tokens": tokens}

        if self.path == "/generate":
            chunks = []
            for count in range(1, len(steps) + 1):
                so_far = [word for step in steps[:count] for word in step]
                shown = steps[count - 1] if server.about.get("incremental_streaming_output") else so_far
                chunks.append({"text": "".join(shown), "meta_info": {"completion_tokens": len(so_far)}})
            chunks[-1]["meta_info"] |= meta | {"finish_reason": {"type": reason}}
            return chunks
        if not body["stream"]:
            choice = {"message": {"content": "".join(words)}, "finish_reason": reason, "meta_info": meta}
            return [{"choices": [choice], "usage": usage}]

        last = {"choices": [], "usage": usage}
        if server.family == "llamacpp":
            last["timings"] = {"predicted_n": tokens, "draft_n": proposed, "draft_n_accepted": sum(rounds)}
        elif server.engine == "sglang":
            last["sglext"] = {"spec_tokens_details": meta}
        elif server.engine in ("vllm", "vllm-rust") and server.drafts:
            counts = {"num_spec_steps": len(rounds), "num_accepted_draft_tokens": sum(rounds)}
            counts |= {"num_draft_tokens": proposed, "acceptance_histogram": histogram}
            last["metrics"] = {"speculative_decoding": counts}
        return [*self.text_chunks(server, body, steps, rounds), {"choices": [{"finish_reason": reason}]}, last]

    def text_chunks(self, server, body, steps, rounds):
        """llama.cpp has one for each token, and the others one for each round."""
        written = 0
        for number, step in enumerate(steps):
            for words in [[word] for word in step] if server.family == "llamacpp" else [step]:
                written += len(words)
                choice = {"delta": {"content": "".join(words)}} if "messages" in body else {"text": "".join(words)}
                chunk = {"choices": [choice]}
                if body.get("return_token_ids"):
                    chunk["prompt_token_ids"] = [0]
                    choice["token_ids"] = [0 if server.is_lookup else written + at for at in range(len(words))]
                if server.shows_rounds and body.get("timings_per_token"):
                    drafted = {"draft_n": server.depth * number * server.drafts}
                    chunk["timings"] = {"predicted_n": written, "draft_n_accepted": sum(rounds[:number]), **drafted}
                elif server.shows_rounds and body["stream_options"].get("continuous_usage_stats"):
                    chunk["usage"] = {"completion_tokens": written}
                yield chunk


@contextmanager
def stand_in(engine, **options):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.stand_in = StandIn(engine, url=f"http://127.0.0.1:{server.server_port}", **options)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.stand_in
        server.shutdown()
