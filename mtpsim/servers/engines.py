"""What each engine is sent and says of itself, as in the sources of vLLM 0.36, SGLang 1.0.1 and llama.cpp."""

import json
import re
import uuid
from contextlib import closing, suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from mtpsim.errors import MtpsimError
from mtpsim.importing.prometheus import GENERATED
from mtpsim.importing.sglang import Drafting
from mtpsim.prompts.prompt import Prompt
from mtpsim.servers.client import Client, Fields, RefusedError
from mtpsim.servers.counters import Counters, counters_in, positions
from mtpsim.servers.identity import Identity, weights_name
from mtpsim.servers.stream import Answer, read_answer
from mtpsim.settings import Settings

T = TypeVar("T")


class ModelMeta(Struct):
    n_params: int | None = None
    size: int | None = None


class Card(Struct):
    """An entry of /v1/models."""

    id: str
    owned_by: str
    root: str | None = None
    meta: ModelMeta | None = None


class Engine:
    name: str
    how_to_draft: str  # the flags that turn drafting and its figures on
    how_to_forget = "restart it"
    counts_every_reply = True  # or only those for which something was drafted
    drafts_past_limit = True  # it drafts to the full depth even where the token limit leaves no room
    histogram_tells_depth = False  # it has a place for every length of round, even one that never came
    memory_probe_tokens = 32

    def __init__(self, client: Client, card: Card) -> None:
        self.client = client
        self.card = card
        self.counters_fault: str | None = None  # why its counters could not be read

    def identity(self, sample: Answer) -> Identity:
        """As far as its pages and one of its answers tell."""
        raise NotImplementedError

    def options(self, prompt: Prompt, settings: Settings) -> Fields:
        """They turn off whatever it may cut or penalise by default, and its cache of prompts."""
        return {"top_k": settings.top_k or -1, "repetition_penalty": 1.0, "cache_salt": uuid.uuid4().hex}

    def says_it_remembers(self, identity: Identity) -> bool:
        return False

    def has_served(self) -> bool | None:
        """Whether it has answered any request since it started, if it says."""
        counters = self.counters()
        return None if counters is None else counters[GENERATED] > 0

    def forget(self) -> bool:
        """Empty its drafter's memory, if it can."""
        return False

    def may_pad(self, identity: Identity, samples: list[Answer]) -> bool:
        """Whether it may count filler as drafts, where a lookup has found nothing."""
        return False

    def counters(self) -> Counters | None:
        try:
            counters = counters_in(self.client.page("/metrics", **self._query))
        except RefusedError as error:
            self.counters_fault = f"/metrics answers with status {error.status}"
            return None
        except MtpsimError:
            self.counters_fault = "/metrics gives no whole answer"
            return None
        self.counters_fault = None if counters else "/metrics has no usable counters"
        return counters

    def complete(self, prompt: Prompt, settings: Settings) -> Answer:
        """One attempt."""
        return self._complete(prompt, settings, {})

    def _complete(self, prompt: Prompt, settings: Settings, extra: Fields) -> Answer:
        path = "/v1/completions" if settings.raw else "/v1/chat/completions"
        return self._post(path, self._body(prompt, settings) | extra)

    @property
    def _query(self) -> dict[str, str]:
        return {}

    def _page(self, path: str, form: type[T]) -> T | None:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(self.client.json_page(path, **self._query), form, strict=False)
        return None

    def _post(self, path: str, body: Fields, is_cumulative: bool = False) -> Answer:
        try:
            with closing(self.client.objects(path, body)) as objects:
                return read_answer(objects, is_cumulative)
        except msgspec.ValidationError as error:
            raise MtpsimError(
                f"the reply is not in {self.name}'s form ({error}); give the engine's own address"
            ) from error

    def _body(self, prompt: Prompt, settings: Settings) -> Fields:
        return {
            "model": self.card.id,
            "max_tokens": settings.max_new_tokens,
            "seed": settings.seed,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "min_p": 0.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            **self.options(prompt, settings),
            **request_for(prompt, settings),
        }


def request_for(prompt: Prompt, settings: Settings) -> Fields:
    """The fields of a request that carry the prompt."""
    fields: Fields = {"stop": list(prompt.stop)} if prompt.stop else {}
    prompt = prompt.under(settings.system, settings.template_kwargs)
    if settings.raw:
        return fields | {"prompt": prompt.raw_text}
    fields["messages"] = prompt.messages
    if prompt.tools:
        fields["tools"] = list(prompt.tools)
    if prompt.template_kwargs:
        fields["chat_template_kwargs"] = dict(prompt.template_kwargs)
    if prompt.prefill:
        fields |= {"continue_final_message": True, "add_generation_prompt": False}
    return fields


class VllmVersion(Struct):
    version: str


class Vllm(Engine):
    name = "vllm"
    how_to_draft = (
        "start it with --speculative-config, and with --per-request-spec-decode-metrics summary or its statistics on"
    )
    how_to_forget = "restart it, or start it with suffix_decoding_max_cached_requests at 0"
    histogram_tells_depth = True

    def identity(self, sample: Answer) -> Identity:
        about = self._page("/version", VllmVersion)
        counters = self.counters()
        histogram = sample.counts and sample.counts.histogram
        depth = len(histogram) - 1 if histogram else len(positions(counters or Counters()))
        has_counts = sample.counts is not None or "drafts" in (counters or ())
        parts = re.fullmatch(r"vllm-.*?((?:-(?:[tpd]p\d+|ep))*)-[0-9a-f]{8}", sample.fingerprint or "")
        return Identity(
            engine=self.name,
            version=about.version if about else None,
            model=self.card.id,
            weights=weights_name(self.card.root),
            parallelism=(parts[1].lstrip("-") or "none") if parts else None,
            fingerprint=sample.fingerprint,
            drafting=True if has_counts else False if counters else None,
            depth=depth or None,
        )

    def options(self, prompt: Prompt, settings: Settings) -> Fields:
        """Without a tool parser it refuses "auto". With "none" the tools still reach the template."""
        choice = {"tool_choice": "none"} if prompt.tools and not settings.raw else {}
        return super().options(prompt, settings) | {"return_token_ids": True} | choice

    def may_pad(self, identity: Identity, samples: list[Answer]) -> bool:
        """It does not name its drafter. But a lookup never drafts a token that is new to the text."""
        if identity.remembers:
            return True
        for answer in samples:
            if answer.prompt_token_ids and answer.counts and answer.shows(answer.counts.rounds(answer.tokens - 1)):
                known = set(answer.prompt_token_ids)
                for step in answer.steps:
                    if not known.issuperset(step.token_ids[:-1]):
                        return False
                    known.update(step.token_ids)
        return True


class LlamaProps(Struct):
    build_info: str | None = None
    model_path: str | None = None
    total_slots: int | None = None


class LlamaSlot(Struct):
    speculative: bool = False
    id_task: int | None = None
    params: Fields = {}  # of its latest request


class LlamaCpp(Engine):
    name = "llama.cpp"
    how_to_draft = "start it with --spec-type and, for a draft model or head, -md"
    counts_every_reply = False
    drafts_past_limit = False
    memory_probe_tokens = 128  # ngram-mod makes no draft of under 48 tokens

    @property
    def _query(self) -> dict[str, str]:
        """A router needs it, and a single server ignores it."""
        return {"model": self.card.id}

    def _slots(self) -> list[LlamaSlot] | None:
        return self._page("/slots", list[LlamaSlot])

    def identity(self, sample: Answer) -> Identity:
        props = self._page("/props", LlamaProps) or LlamaProps()
        slots = self._slots() or []
        kinds = {kind for slot in slots for kind in str(slot.params.get("speculative.types", "none")).split(",")}
        meta = self.card.meta or ModelMeta()
        return Identity(
            engine=self.name,
            version=props.build_info,
            model=self.card.id,
            weights=weights_name(props.model_path),
            parameters=meta.n_params,
            precision=f"{8 * meta.size / meta.n_params:.2f} bits a weight" if meta.size and meta.n_params else None,
            drafting=sample.counts is not None or any(slot.speculative for slot in slots),
            drafter=",".join(sorted(kinds - {"none"})) or None,
            depth=len(positions(self.counters() or Counters())) or None,
            most_running=props.total_slots,
        )

    def says_it_remembers(self, identity: Identity) -> bool:
        return not {"ngram-mod", "ngram-cache"}.isdisjoint((identity.drafter or "").split(","))

    def has_served(self) -> bool | None:
        slots = self._slots()
        return any(slot.id_task is not None for slot in slots) if slots else super().has_served()

    def options(self, prompt: Prompt, settings: Settings) -> Fields:
        return {
            "samplers": ["temperature", "top_k", "top_p"],  # in our order. It would take the temperature last.
            "top_k": settings.top_k,
            "repeat_penalty": 1.0,
            "dry_multiplier": 0.0,
            "xtc_probability": 0.0,
            "typical_p": 1.0,
            "top_n_sigma": -1.0,
            "dynatemp_range": 0.0,
            "adaptive_target": -1.0,
            "mirostat": 0,
            "logit_bias": [],
            "ignore_eos": False,
            "cache_prompt": False,
            "timings_per_token": True,
        }


class SglangState(Struct):
    effective_max_running_requests_per_dp: int | None = None


class SglangInfo(Drafting):
    version: str | None = None
    model_path: str | None = None
    dtype: str | None = None
    quantization: str | None = None
    tp_size: int | None = None
    pp_size: int | None = 1
    dp_size: int | None = 1
    max_running_requests: int | None = None
    internal_states: tuple[SglangState, ...] = ()
    incremental_streaming_output: bool | None = None
    enable_deterministic_inference: bool | None = None


class Sglang(Engine):
    name = "sglang"
    how_to_draft = "start it with --speculative-algorithm. An old release needs --raw, with templated prompts"
    how_to_forget = "restart it, or let /flush_cache through"

    def __init__(self, client: Client, card: Card) -> None:
        super().__init__(client, card)
        self._about = self._info()
        self._streams_counts: bool | None = None

    def _info(self) -> SglangInfo:
        return self._page("/server_info", SglangInfo) or self._page("/get_server_info", SglangInfo) or SglangInfo()

    def identity(self, sample: Answer) -> Identity:
        about = self._info()
        running = sum(state.effective_max_running_requests_per_dp or 0 for state in about.internal_states)
        return Identity(
            engine=self.name,
            version=about.version,
            model=self.card.id,
            weights=weights_name(about.model_path),
            precision=None if about.dtype == "auto" else about.dtype,
            quantization=about.quantization or ("none" if about.dtype else None),
            parallelism=f"tp{about.tp_size}-pp{about.pp_size}-dp{about.dp_size}" if about.tp_size else None,
            drafting=sample.counts is not None or bool(about.speculative_algorithm),
            drafter=about.speculative_algorithm and about.speculative_algorithm.lower(),
            draft_weights=weights_name(about.speculative_draft_model_path),
            depth=about.depth,
            tree=about.tree,
            most_running=running or about.max_running_requests,
        )

    def says_it_remembers(self, identity: Identity) -> bool:
        return identity.drafter == "ngram"

    def may_pad(self, identity: Identity, samples: list[Answer]) -> bool:
        return identity.drafter == "ngram"

    def counters(self) -> Counters | None:
        """It has none for drafts, and its count of tokens includes a request of its own."""
        return None

    def forget(self) -> bool:
        with suppress(RefusedError):
            self.client.page("/flush_cache", "POST")
            return True
        return False

    def complete(self, prompt: Prompt, settings: Settings) -> Answer:
        if settings.raw:
            return self._complete_natively(self._body(prompt, settings))
        if self._streams_counts is not False:
            answer = self._complete(prompt, settings, {"return_spec_tokens_details": True})
            if self._streams_counts or answer.counts or answer.tokens < 2:
                self._streams_counts = self._streams_counts or bool(answer.counts) or None
                return answer
        # Earlier releases give counts only without a stream. If they are in neither, it is not drafting.
        answer = self._complete(prompt, settings, {"stream": False, "stream_options": None, "return_meta_info": True})
        if self._streams_counts is None:
            self._streams_counts = answer.counts is None
        return answer

    def _complete_natively(self, body: Fields) -> Answer:
        shared = ("temperature", "top_p", "top_k", "min_p", "stop")
        sampling = {key: value for key, value in body.items() if key in shared or key.endswith("_penalty")}
        sampling["max_new_tokens"] = body["max_tokens"]
        if self._about.enable_deterministic_inference is not None:  # both came in 0.5.3; earlier ones refuse a seed
            sampling["sampling_seed"] = body["seed"]
        native = {"text": body["prompt"], "sampling_params": sampling, "cache_salt": body["cache_salt"], "stream": True}
        return self._post("/generate", native, is_cumulative=not self._about.incremental_streaming_output)


ENGINES: dict[str, type[Engine]] = {  # by the owner of their models
    "vllm": Vllm,
    "vllm-frontend-rs": Vllm,
    "sglang": Sglang,
    "llamacpp": LlamaCpp,
}


def connect(client: Client, model: str | None, twin: Card | None = None) -> Engine:
    """To the model of that name, or else the first. A baseline's is the one that is most like its `twin`."""
    cards = _cards(client)
    if not cards or cards[0].owned_by not in ENGINES:
        raise MtpsimError(
            f"{client.address} is no server of vLLM, SGLang or llama.cpp, by its /v1/models; "
            "give the engine's own address"
        )
    if twin:
        card = max(cards, key=lambda card: (card.id == twin.id, bool(card.root) and card.root == twin.root))
    elif model is None:
        card = cards[0]
    else:
        named = {card.id: card for card in cards}
        if model not in named:
            raise MtpsimError(f"{client.address} serves no model {model}; choose from {', '.join(named)}")
        card = named[model]
    return ENGINES[cards[0].owned_by](client, card)


def _cards(client: Client) -> list[Card]:
    try:
        listed: Any = json.loads(client.page("/v1/models"))
        return msgspec.convert(listed["data"], list[Card], strict=False)
    except RefusedError as error:
        if error.status in (401, 403):
            raise
        return []
    except (ValueError, RecursionError, KeyError, TypeError):
        return []
