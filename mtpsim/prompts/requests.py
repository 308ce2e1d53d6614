"""Which request a conversation stands for, and what the fields beside it add to that."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.prompts.fields import Fields, first_of, flat_text, is_python_list, normal, parsed
from mtpsim.prompts.messages import instructions_in
from mtpsim.prompts.prompt import ASSISTANT, INSTRUCTING, SYSTEM, TOOL, USER, Message, Prompt
from mtpsim.settings import template_options

SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "preamble")
TOOLS = ("tools", "functions", "function")
OPTIONS = ("chat_template_kwargs", "template_kwargs")
STOPS = ("stop", "stop_sequences", "stopsequences")
# Objects in which clients and engines put a request's options.
HOLDERS = (
    *("extra_body", "sampling_params", "generation_config", "config", "inference_config", "tool_config"),
    *("parameters", "model_parameters", "options"),
)
# One run has one set of these, so that its methods can be compared.
SAMPLING = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "num_predict", "num_ctx"),
    *("min_tokens", "ignore_eos", "stop_token_ids", "temperature", "top_p", "top_k", "min_p", "typical_p", "tfs_z"),
    *("mirostat", "seed", "n", "candidate_count", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("repeat_penalty", "logit_bias", "bad_words", "tool_choice", "function_calling_config", "thinking"),
    *("thinking_config", "response_format", "response_mime_type", "response_schema", "response_json_schema"),
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("previous_response_id", "cached_content", "do_sample", "num_beams", "use_beam_search"),
)
# Ollama's. Data sets use these words too, so they count only in a row that names a model.
OLLAMA_FIELDS = ("format", "raw", "suffix", "template")
FLAGS = ("enable_thinking", "think", "reasoning_effort", "reasoning", "continue_final_message")
REQUEST_FIELDS = (*SYSTEMS, *TOOLS, *OPTIONS, *STOPS, *FLAGS, "instructions", "prefill", "category")
# Each name by its spellings. Gemini and Bedrock write them in camel case, which in lower case has only lost its "_".
# A table's header may have words.
SPELLINGS = {
    name.replace("_", gap): name for name in (*REQUEST_FIELDS, *HOLDERS, *SAMPLING) for gap in ("_", "", " ", "-")
}
SCHEMAS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema", "parametersJsonSchema")


def request_in(messages: Sequence[Message], is_begun: bool, names_a_model: bool) -> Prompt | None:
    """The request that the messages end in, or None if the user says nothing.

    The assistant's last answer is the target's to write, unless it `is_begun`.
    """
    if not any(message.role == USER and message.content.strip() for message in messages):
        return None
    if is_begun and messages[-1].role == ASSISTANT:
        return replace(as_it_stands(messages[:-1]), prefill=messages[-1].content or None)
    if _is_script(messages, names_a_model):
        first, *later = (message.content for message in messages if message.role == USER and message.content.strip())
        system = "\n\n".join(message.content for message in messages if message.role in INSTRUCTING)
        return Prompt(first, system=system or None, later=tuple(later))
    last = max(at for at, message in enumerate(messages) if message.role != ASSISTANT)
    return as_it_stands(messages[: last + 1])


def _is_script(messages: Sequence[Message], names_a_model: bool) -> bool:
    """Whether they are a user's turns to play one by one: a finished chat without tools, or the turns alone."""
    roles = [message.role for message in messages]
    if roles.count(USER) < 2 or TOOL in roles or any(message.tool_calls for message in messages):
        return False
    return roles[-1] == ASSISTANT or (ASSISTANT not in roles and not names_a_model)


def as_it_stands(messages: Sequence[Message]) -> Prompt:
    """One request, with all these messages."""
    system = None
    if messages[0] == Message(SYSTEM, messages[0].content):
        system = messages[0].content or None
        messages = messages[1:]
    at = max(at for at, message in enumerate(messages) if message.role == USER)
    asked = messages[at]
    earlier = tuple(messages[:at])
    return Prompt(asked.content, system=system, parts=asked.parts, earlier=earlier, steps=tuple(messages[at + 1 :]))


def with_held_options(fields: Fields) -> Fields:
    fields = _known_options(fields) | fields
    for holder in [parsed(fields[name]) for name in HOLDERS if name in fields]:
        if isinstance(holder, dict):
            fields = _known_options(holder) | fields
    return fields


def _known_options(fields: Fields) -> Fields:
    given = {normal(key): value for key, value in fields.items() if value is not None}
    return {SPELLINGS[name]: value for name, value in given.items() if name in SPELLINGS}


def is_set(flag: Any) -> bool:
    return normal(flag) in ("true", "1")


def with_options(where: str, prompt: Prompt, fields: Fields) -> Prompt:
    system = prompt.system if prompt.has_instructions else instructions_in(first_of(fields, SYSTEMS))
    return replace(
        prompt,
        category=str(fields["category"]).strip() if "category" in fields else None,
        system=system or None,
        tools=_tools(where, fields),
        template_kwargs=_template_options(where, fields),
        prefill=prompt.prefill or flat_text(fields.get("prefill")) or None,
        stop=_stop_strings(fields) or (),
    )


def unapplied(fields: Fields, prompt: Prompt) -> list[str]:
    """The row's fields that would change a server's answer, and do not change the target's."""
    names = [name for name in SAMPLING if fields.get(name, []) not in ([], {}, "auto")]
    if "model" in fields:
        names += [name for name in OLLAMA_FIELDS if fields.get(name)]
    if _stop_strings(fields) is None:
        names.append("stop")
    if not any(instructions_in(first_of(fields, SYSTEMS)) in text for text in prompt.texts):
        names.append("system")  # a system message in the conversation took its place
    return names


def _stop_strings(fields: Fields) -> tuple[str, ...] | None:
    """None if the field holds something other than text."""
    given = first_of(fields, STOPS) or []
    if is_python_list(given):
        return None
    strings: list[Any] = parsed(given) if isinstance(parsed(given), list) else [given]
    return tuple(filter(None, strings)) if all(isinstance(string, str) for string in strings) else None


def _template_options(where: str, fields: Fields) -> dict[str, Any]:
    given = first_of(fields, OPTIONS)
    options = template_options(given, f"chat_template_kwargs in {where}") if given else {}
    if "enable_thinking" in fields:
        options.setdefault("enable_thinking", is_set(fields["enable_thinking"]))
    think = normal(fields.get("think"))  # Ollama's is a switch or an effort; a data set's is the reasoning itself
    if think in ("true", "false"):
        options.setdefault("enable_thinking", is_set(think))
    reasoning = parsed(fields.get("reasoning"))  # the Responses API has the effort in this
    effort = reasoning.get("effort") if isinstance(reasoning, dict) else fields.get("reasoning_effort")
    if think in ("low", "medium", "high"):
        effort = effort or think
    if effort:
        options.setdefault("reasoning_effort", str(effort))
        options.setdefault("enable_thinking", effort != "none")  # as vLLM sets it
    return options


def _tools(where: str, fields: Fields) -> tuple[Fields, ...]:
    if "tools" not in fields and "functions" not in fields:
        # BFCL's name for them. Other data sets keep source code under it.
        listed = parsed(fields.get("function"))
        is_tools = isinstance(listed, list) and all(isinstance(tool, dict) for tool in listed)
        return tuple(map(_as_function, listed)) if is_tools else ()
    listed = parsed(first_of(fields, TOOLS)) or []
    if not isinstance(listed, list) or not all(isinstance(parsed(tool), dict) for tool in listed):
        raise MtpsimError(f"{where} has tools that are not a list of JSON objects; mend or remove them")
    return tuple(_as_function(tool) for group in map(parsed, listed) for tool in _declared(group))


def _declared(tool: Fields) -> list[Fields]:
    """Gemini's API groups them, and Bedrock's wraps each one and its schema."""
    if isinstance(spec := tool.get("toolSpec"), dict):
        schema = spec.get("inputSchema")
        return [spec | {"inputSchema": schema.get("json")} if isinstance(schema, dict) else spec]
    group = first_of(tool, ("functionDeclarations", "function_declarations"))
    return group if isinstance(group, list) and all(isinstance(inner, dict) for inner in group) else [tool]


def _as_function(tool: Fields) -> Fields:
    """A tool as OpenAI's chat API takes it. The other dialects leave out the wrapper."""
    if tool.get("function") or "name" not in tool:
        return tool
    renamed = {"parameters" if key in SCHEMAS else key: value for key, value in tool.items() if value is not None}
    function = {key: value for key, value in renamed.items() if key not in ("type", "cache_control")}
    return {"type": "function", "function": function}
