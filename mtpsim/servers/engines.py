"""Each engine's requests and replies, as in the sources of vLLM 0.36, SGLang 1.0.1 and llama-cpp-python 0.3.38."""

import re
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.importing.prometheus import LABEL, SAMPLE
from mtpsim.prompts.prompt import Prompt
from mtpsim.servers.client import WAITS, Client, UnfinishedError
from mtpsim.servers.replies import Counts, Reply
from mtpsim.settings import Settings

WRITTEN = "written"  # a counter of all tokens that the server has generated
Fields = dict[str, Any]


class Engine:
    name: str
    how_to_draft: str  # the flags that turn drafting and its figures on
    written_counter = ""

    def __init__(self, client: Client, model: str) -> None:
        self.client, self.model = client, model

    def describe(self) -> Fields:
        """Its `version`, `drafter` and `depth`, as far as it says."""
        return {}

    def says_it_drafts(self) -> bool:
        """An n-gram drafter may have nothing to offer for a whole answer."""
        return False

    def options(self, settings: Settings) -> Fields:
        """They turn off the server's own cuts and penalties, and its cache of prompts."""
        raise NotImplementedError

    def counts_in(self, fields: Fields) -> Counts | None:
        """From the last value that each field had in a reply."""
        raise NotImplementedError

    def complete(self, prompt: Prompt, settings: Settings) -> Reply:
        return self.client.post(
            "/v1/completions" if settings.raw else "/v1/chat/completions", self._body(prompt, settings), self._read
        )

    def counters(self) -> Counter[str | int] | None:
        """Summed over its labels, by name or by position."""
        totals = Counter[str | int]()
        for line in (
            (self.client.get("/metrics") or b"").decode(errors="replace").splitlines() if self.written_counter else ()
        ):
            if line.startswith(self.written_counter):
                totals[WRITTEN] += round(float(line.rpartition("}")[2].removeprefix(self.written_counter).split()[0]))
            elif not line.startswith("#") and (match := SAMPLE.search(line)):
                position = dict(LABEL.findall(match[2] or "")).get("position")
                totals[match[1] if position is None else int(position)] += round(float(match[3]))
        return totals if "drafts" in totals else None

    def _body(self, prompt: Prompt, settings: Settings) -> Fields:
        body = {"model": self.model, "max_tokens": settings.max_new_tokens, "seed": settings.seed}
        body |= {"temperature": settings.temperature, "top_p": settings.top_p, "min_p": 0.0, **self.options(settings)}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if settings.raw:
            return body | {"prompt": "\n\n".join(prompt.texts)}
        system = prompt.system or settings.system
        turns = [*prompt.history, prompt.text, *filter(None, [prompt.prefill])]
        messages = [{"role": "system", "content": system}] if system else []
        messages += [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
        given = {
            "tools": list(prompt.tools),
            "chat_template_kwargs": {**settings.template_kwargs, **prompt.template_kwargs},
        }
        begun = {"continue_final_message": True, "add_generation_prompt": False} if prompt.prefill else {}
        return body | {"messages": messages, **begun} | {key: value for key, value in given.items() if value}

    def _read(self, objects: Iterator[Fields], started: float) -> Reply:
        fields, pieces, first = Fields(), list[str](), None
        for chunk in objects:
            for choice in (chunk.get("choices") or ())[:1]:
                if piece := choice.get("text") or _text_of(choice.get("delta") or choice.get("message") or {}):
                    first = first or (None if "message" in choice else time.perf_counter() - started)
                    pieces.append(piece)
                fields |= {key: choice[key] for key in ("finish_reason", "meta_info") if choice.get(key)}
            fields |= {key: value for key, value in chunk.items() if value}
        return self._reply(
            "".join(pieces), fields.get("finish_reason"), (fields.get("usage") or {}), fields, started, first
        )

    def _reply(
        self, text: str, reason: Any, usage: Fields, fields: Fields, started: float, first: float | None
    ) -> Reply:
        if reason in (None, "abort", "error") or not isinstance(tokens := usage.get("completion_tokens"), int):
            raise UnfinishedError("the reply was cut off, or has no count of its tokens")
        seconds, stop = time.perf_counter() - started, "limit" if reason == "length" else "end"
        reply = Reply(text=text, stop=stop, new_tokens=tokens, seconds=seconds, first_token_seconds=first)
        if counts := self.counts_in(fields):
            reply.count(counts)
        return reply


def _text_of(message: Fields) -> str:
    calls = (
        (call.get("function") or {}).get(key)
        for call in message.get("tool_calls") or ()
        for key in ("name", "arguments")
    )
    thought = message.get("reasoning") or message.get("reasoning_content")
    return "".join(filter(None, [thought, message.get("content"), *calls]))


class Vllm(Engine):
    name, written_counter = "vllm", "vllm:generation_tokens_total"
    how_to_draft = (
        "start it with --speculative-config, and with --per-request-spec-decode-metrics summary or its statistics on"
    )

    def describe(self) -> Fields:
        return {"version": self.client.get_json("/version").get("version")}

    def options(self, settings: Settings) -> Fields:
        return {"top_k": settings.top_k or -1, "repetition_penalty": 1.0, "cache_salt": uuid.uuid4().hex}

    def counts_in(self, fields: Fields) -> Counts | None:
        if not (given := fields.get("metrics", {}).get("speculative_decoding")):
            return None
        names = ("num_spec_steps", "num_accepted_draft_tokens", "num_draft_tokens", "acceptance_histogram")
        return Counts(*map(given.get, names))


class LlamaCpp(Engine):
    name, written_counter = "llama.cpp", "llamacpp:tokens_predicted_total"
    how_to_draft = "start it with --spec-type and, for a draft model or head, -md; --metrics adds rates by position"

    def describe(self) -> Fields:
        return {"version": self.client.get_json("/props").get("build_info")}

    def says_it_drafts(self) -> bool:
        return bool(re.search(rb'"speculative":\s*true', self.client.get("/slots") or b""))

    def options(self, settings: Settings) -> Fields:
        return {"top_k": settings.top_k, "repeat_penalty": 1.0, "cache_prompt": False}

    def counts_in(self, fields: Fields) -> Counts | None:
        timings = fields.get("timings", {})
        return Counts(None, timings["draft_n_accepted"], timings["draft_n"]) if timings.get("draft_n") else None


class Sglang(Engine):
    name = "sglang"
    how_to_draft = "start it with --speculative-algorithm. An old release needs --raw, with templated prompts"
    _streams_counts: bool | None = None

    @cached_property
    def _about(self) -> Fields:
        return self.client.get_json("/server_info") or self.client.get_json("/get_server_info")

    def describe(self) -> Fields:
        about = self._about
        algorithm = about.get("speculative_algorithm")
        is_tree = (about.get("speculative_eagle_topk") or 1) > 1
        depth = about.get("speculative_num_steps") if algorithm else None
        tree = (about.get("speculative_num_draft_tokens") or 1) - 1 if algorithm and is_tree else 0
        return {
            "version": about.get("version"),
            "drafter": algorithm and str(algorithm).lower(),
            "depth": depth,
            "tree": tree,
        }

    def options(self, settings: Settings) -> Fields:
        return {"top_k": settings.top_k or -1, "repetition_penalty": 1.0, "cache_salt": uuid.uuid4().hex}

    def complete(self, prompt: Prompt, settings: Settings) -> Reply:
        body = self._body(prompt, settings)
        if settings.raw:
            sampling = {key: body[key] for key in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
            sampling["max_new_tokens"] = settings.max_new_tokens
            if "enable_deterministic_inference" in self._about:  # both came in 0.5.3; earlier ones refuse a seed
                sampling["sampling_seed"] = settings.seed
            native = {"text": body["prompt"], "sampling_params": sampling, "cache_salt": body["cache_salt"]}
            return self.client.post("/generate", native | {"stream": True}, self._read_native)
        if self._streams_counts is not False:
            reply = self.client.post("/v1/chat/completions", body | {"return_spec_tokens_details": True}, self._read)
            if self._streams_counts or reply.rounds is not None or not reply.tokens:
                self._streams_counts = self._streams_counts or (True if reply.tokens else None)
                return reply
        whole = body | {"stream": False, "stream_options": None, "return_meta_info": True}  # earlier releases
        reply = self.client.post("/v1/chat/completions", whole, self._read)
        if self._streams_counts is None:  # with counts in neither, it is not drafting, and a stream tells more
            self._streams_counts = reply.rounds is None
        return reply

    def _read_native(self, objects: Iterator[Fields], started: float) -> Reply:
        """Each object holds all the text so far."""
        last, first = Fields(), None
        for chunk in objects:
            last, first = chunk, first or time.perf_counter() - started
        about = last.get("meta_info") or {}
        return self._reply(
            last.get("text", ""), (about.get("finish_reason") or {}).get("type"), about, last, started, first
        )

    def counts_in(self, fields: Fields) -> Counts | None:
        given = fields.get("meta_info") or fields.get("sglext", {}).get("spec_tokens_details") or {}
        if not (steps := given.get("spec_verify_ct")):
            return None
        proposed = (
            given.get("spec_num_proposed_drafts")
            or given.get("spec_proposed_drafts")
            or given.get("spec_draft_token_num")
        )
        return Counts(
            steps, None, proposed, given.get("spec_correct_drafts_histogram") or given.get("spec_accept_histogram")
        )


ENGINES: dict[str, type[Engine]] = {
    "vllm": Vllm,
    "sglang": Sglang,
    "llamacpp": LlamaCpp,
}  # by the owner of their models


def connect(client: Client, model: str | None) -> Engine:
    listed = client.get_json("/v1/models", WAITS[:1]).get("data")
    cards = [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
    if not cards or (owner := str(cards[0].get("owned_by"))) not in ENGINES:
        raise MtpsimError(
            f"{client.address} is no server of vLLM, SGLang or llama.cpp, by its /v1/models; "
            "give the engine's own address"
        )
    names = [str(card.get("id")) for card in cards]
    if model is not None and model not in names:
        raise MtpsimError(f"{client.address} serves no model {model}; choose from {', '.join(names)}")
    return ENGINES[owner](client, model or names[0])
