"""An answer without its reasoning, as a server returns it. The markup is that which vLLM's parsers know."""

import re
from collections.abc import Collection

# What opens and closes the reasoning, where the content follows it.
SPANS = (
    ("<think>", "</think>"),  # Qwen, DeepSeek, GLM, Kimi K2, Nemotron, OLMo, Hunyuan, ERNIE and others
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<|channel>", "<channel|>"),  # Gemma 4
    ("<thought>", "</thought>"),  # EXAONE Deep, whose own template removes it
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),  # MiniMax-M3
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Command
    ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),  # Kimi K3
    ("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
    ("<|content_thinking|>", "<|end_message|>"),  # Inkling
    *((f"<ifm|{name}>", f"</ifm|{name}>") for name in ("think", "think_fast", "think_faster")),  # K2
    ("Here is my thought process:", "Here is my response:"),  # Granite 3
    ("Here's my thought process:", "Here's my response:"),
)
# What some of those families then put around the content.
WRAPPERS = (
    ("<answer>", "</answer>"),
    ("<response>", "</response>"),
    ("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
)
# gpt-oss and Muse write several messages, each with a header that says whom it is for.
MESSAGE_START = "<|start|>"
MESSAGE_BODY = "<|message|>"
REASONING_HEADER = re.compile(r"<\|channel\|>\s*analysis|to=self")


def without_reasoning(answer: str, prompt: str, special_texts: Collection[str]) -> str:
    """`answer` still has its special tokens. The template may have opened the reasoning, at the end of `prompt`.

    An answer that is cut off in its reasoning has no content.
    """
    if MESSAGE_BODY in answer or answer.lstrip().startswith("<|channel|>"):
        messages = (message.partition(MESSAGE_BODY) for message in answer.split(MESSAGE_START))
        return "".join(body for header, _, body in messages if not REASONING_HEADER.search(header))
    ending = prompt.rstrip().removesuffix("thought")  # Gemma 4 names the channel
    for opener, closer in SPANS:
        is_open = ending.endswith(opener) or answer.lstrip().startswith(opener)
        # An answer may merely speak of the markup, but not with a special token.
        has_token = opener in special_texts and opener in answer
        if is_open or has_token or _closes_on_its_own_line(answer, opener, closer):
            return _unwrapped(answer.partition(closer)[2].lstrip())
    return answer


def opened_in(prompt: str) -> tuple[str, str] | None:
    """The markup of the reasoning that a template has opened at the end of a prompt, if it has."""
    return next((span for span in SPANS if prompt.rstrip().endswith(span[0])), None)


def is_left_in_reasoning(answer: str, prompt: str) -> bool:
    span = opened_in(prompt)
    return span is not None and span[1] not in answer


def _closes_on_its_own_line(answer: str, opener: str, closer: str) -> bool:
    """Some models leave the opener out."""
    return opener not in answer and f"\n{closer}\n" in answer


def _unwrapped(content: str) -> str:
    for opener, closer in WRAPPERS:
        if content.startswith(opener):
            return content.removeprefix(opener).partition(closer)[0].strip("\n")
    return content
