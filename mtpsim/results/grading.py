"""Whether an answer is right, where the right one is a number, a letter or a formula."""

import re
from fractions import Fraction

from mtpsim.prompts.reasoning import is_left_in_reasoning, without_reasoning
from mtpsim.results.records import Output

DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+"
NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{DIGITS})(?:/0*[1-9][0-9]*)?")
LETTER = re.compile(r"\(?([A-J])[).]?")
# "A" and "I" are words too, so in running text they need a bracket or a stop after them.
LETTER_IN_TEXT = re.compile(r"(?<![\w.])(?:[B-HJ](?![\w'-])|[AI](?=[).:*]|\s*$))")
# GSM8K's mark is also that of a heading in Markdown, so it counts only before a single word.
STATED = re.compile(r"####(?= *\S+ *$)|\banswer(?: is\b\**:?|\**:)", re.IGNORECASE | re.MULTILINE)
BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
IDLE_LATEX = re.compile(r"\\(?:left|right)|\\[,;! ]|\^\{?\\circ\}?|\\?[$%]|\s")
LONGEST_FORMULA = 80


def is_right(output: Output) -> bool | None:
    """None if the prompt has no right answer that can be compared. Reasoning is no part of an answer."""
    if output.right_answer is None:
        return None
    prompt = output.rendered_prompt or output.prompt
    marked = "".join(output.pieces)  # with the special tokens, which may mark the reasoning
    content = "" if is_left_in_reasoning(marked, prompt) else without_reasoning(marked, prompt, ())
    if content == marked:
        content = output.text
    elif output.stop == "end":
        content = content.removesuffix(output.pieces[-1])
    return matches(content, output.right_answer, is_cut_off=output.stop != "end")


def matches(text: str, right_answer: str, is_cut_off: bool = False) -> bool | None:
    """By the answer that `text` states as final. Failing that, a text that was finished is taken at its last number."""
    boxed = _last_boxed(right_answer)
    right = _plain(boxed or right_answer.rpartition("####")[2])
    stated = _stated(text)
    unmarked = "" if is_cut_off else text
    if letter := LETTER.fullmatch(right):
        found = LETTER_IN_TEXT.findall(stated or "")[:1] or _opening_letter(text) or LETTER_IN_TEXT.findall(unmarked)
        return found[-1:] == [letter[1]]
    if NUMBER.fullmatch(right):
        found = NUMBER.findall(_unwrapped(stated or ""))[:1] or NUMBER.findall(_unwrapped(unmarked))
        return bool(found) and _value(found[-1]) == _value(right)
    if boxed or _is_formula(right):
        return stated is not None and _plain(stated) == right
    return None


def _stated(text: str) -> str | None:
    """What its last box holds, or the line after its last "####" or "answer is"."""
    if (boxed := _last_boxed(text)) is not None:
        return boxed
    marks = list(STATED.finditer(text))
    return text[marks[-1].end() :].strip().partition("\n")[0] if marks else None


def _opening_letter(text: str) -> list[str]:
    """As in "B. Paris, because ..."."""
    return re.findall(r"\A[\s*(]*([A-J])[).:]", text)


def _last_boxed(text: str) -> str | None:
    if not (boxes := list(BOX.finditer(text))):
        return None
    inside = text[boxes[-1].end() :]
    depth = 1
    for at, character in enumerate(inside):
        depth += (character == "{") - (character == "}")
        if not depth:
            return inside[:at]
    return None


def _unwrapped(latex: str) -> str:
    latex = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}", r"\1", latex)
    latex = re.sub(r"\\[dt]?frac\{([0-9]+)\}\{([0-9]+)\}", r"\1/\2", latex)
    return re.sub(r"\\[dt]frac", r"\\frac", latex).replace("{,}", ",").replace(",\\!", ",").replace("\u2212", "-")


def _plain(latex: str) -> str:
    return IDLE_LATEX.sub("", _unwrapped(latex)).removesuffix(".")


def _value(number: str) -> Fraction | None:
    top, _, bottom = number.replace(",", "").replace("$", "").partition("/")
    try:
        return Fraction(top) / int(bottom or 1)
    except ValueError:  # more digits than Python converts
        return None


def _is_formula(plain: str) -> bool:
    """A phrase can be right in too many ways to be graded."""
    has_words = re.search(r"[^\W\d_]{2}", re.sub(r"\\[a-zA-Z]+", " ", plain))
    return len(plain) <= LONGEST_FORMULA and not has_words and bool(re.search(r"[0-9\\]", plain))
