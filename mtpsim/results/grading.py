"""Whether an answer is right, where the right one is a number, a letter, a formula or a short phrase."""

import re
from fractions import Fraction

from mtpsim.prompts.reasoning import is_left_in_reasoning, without_reasoning
from mtpsim.results.records import Output

DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+"
NUMBER = re.compile(rf"(?:(?<![\w)])-)?(?:[0-9]+ (?=[0-9]+/0*[1-9]))?(?:{DIGITS})(?:/0*[1-9][0-9]*)?")
NO_UNITS = "pi|sqrt|squared|cubed|factorial|hundred|thousand|[mb]illion|trillion|plus|minus|and|or"
QUANTITY = re.compile(rf"({NUMBER.pattern})(?: ?(?!(?:{NO_UNITS})\b)(?:[A-Za-z][A-Za-z/]+|[mgLCF])\b){{0,3}}")
POWER_OF_UNIT = re.compile(r"(?:(?<=[a-z]{2})|(?<=\bm)) ?\^\{?[23]\}?")
# A number with either of these beside it is only a part of a formula, a tuple or a list.
FORMULA_BEFORE = re.compile(
    r"(?:[\^{√]|sqrt\(?|\\(?:times|cdot|div|pm)|[0-9})] ?[-+*/\u00d7]|[0-9](?:,|,? (?:and|or)) )\s*\Z"
)
FORMULA_AFTER = re.compile(r" ?(?:[\^π√²]|\\(?:pi|sqrt|frac)|[+/] ?\\|(?:pi|[mb]illion)\b)|[ixyz]\b")
LETTER = re.compile(r"\(?([A-J])[).]?")
# "A" and "I" are words too, so in running text they need a bracket or a stop after them.
LETTER_IN_TEXT = re.compile(r"(?<![\w.])(?:[B-HJ](?![\w'-])|[AI](?=[).,:]|\s*$| (?:or|and) ))")
# GSM8K's mark is also that of a heading in Markdown, so it counts only before a single word.
MARK = re.compile(r"####(?= *\S+ *$)|\banswer(?: is\b:?|:)", re.IGNORECASE | re.MULTILINE)
STEPS = re.compile(r" *\n\s*1[.)] +\S|\s*1[.)] .*\n\s*2[.)] |\s*\(?A[.)] .*\n\s*\(?B[.)] ")
SENTENCE_END = re.compile(r"[.!](?:\s|\Z)")
REASON = re.compile(r",? (?:because|since|after|which|as|for)\b| \((?![A-J]\))")
VARIABLE = re.compile(r"\A(\\?[A-Za-z]+) ?= ?(?=[^=]*\Z)")
BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
IDLE = re.compile(r"\\(?:left|right)\b|\\[!()\[\]]|\^\{?\\circ\}?|°|\\?[$%€£]|\*\*")
LONGEST_KEY = 80
MOST_WORDS = 5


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


def key_in(right_answer: str) -> str | None:
    """The result that a right answer ends in. A sentence can be right in too many ways to be graded, as can JSON."""
    key = _tidy(_last_boxed(right_answer) or right_answer.rpartition("####")[2]).strip().removesuffix(".")
    is_short = 0 < len(key) <= LONGEST_KEY and len(_words(key)) <= MOST_WORDS
    return key if is_short and not key.startswith(('["', "['", '{"')) else None


def matches(text: str, right_answer: str, is_cut_off: bool = False) -> bool | None:
    """By the result that `text` states. Failing that, a text that was finished is taken at its end."""
    if (key := key_in(right_answer)) is None:
        return None
    if (boxed := _last_boxed(text)) is not None:
        return _is_same(_tidy(boxed).strip(), key)
    text = _tidy(text)
    line = _marked_line(text, is_cut_off)
    sentence = SENTENCE_END.split(line)[0]
    clause = REASON.split(sentence)[0]
    finished = "" if is_cut_off else text
    if letter := LETTER.fullmatch(key):
        return _letter_in(clause, text, finished) == letter[1]
    if (value := _quantity(key)) is not None:
        stated = _quantity(clause)
        return value == (_last_number(finished) if stated is None else stated)
    last_sentence = SENTENCE_END.split(finished.strip().removesuffix("."))[-1]
    ending = re.split(r"\b(?:is|are|was)\b|[:\n]", last_sentence)[-1]
    return any(_is_same(stated.strip(), key) for stated in ([line, sentence, clause] if line else [finished, ending]))


def _marked_line(text: str, is_cut_off: bool) -> str:
    """That after the last "####" or "answer is". It is empty if steps follow, or if the cut came in its sentence."""
    if not (marks := list(MARK.finditer(text))):
        return ""
    rest = text[marks[-1].end() :]
    line, newline, _ = rest.lstrip().partition("\n")
    is_unfinished = is_cut_off and not newline and not re.search(r"[.!]\s", line) and not REASON.search(line)
    return "" if is_unfinished or STEPS.match(rest) else line.strip()


def _is_same(stated: str, key: str) -> bool:
    """All of the stated result counts, less what comes before its equals sign."""
    if letter := LETTER.fullmatch(key):
        return _letters(stated) == [letter[1]]
    if len({found[1] for found in map(VARIABLE.match, (stated, key)) if found}) > 1:
        return False
    key = VARIABLE.sub("", key)
    is_several = re.search(r"=.*(?:[,;]|\b(?:or|and)\b).*=", stated)
    if "=" not in key and not is_several:
        stated = stated.rpartition("=")[2].strip()
    if (value := _quantity(key)) is not None:
        return _quantity(stated) == value
    return _plain(stated) == _plain(key)


def _letter_in(clause: str, text: str, finished: str) -> str | None:
    stated = _letters(clause)
    if stated and LETTER.match(clause):
        return stated[0] if len(stated) == 1 else None
    found = stated if len(stated) == 1 else _opening_letter(text) or LETTER_IN_TEXT.findall(finished)
    return found[-1] if found else None


def _letters(stated: str) -> list[str]:
    return _opening_letter(stated) or LETTER_IN_TEXT.findall(stated)


def _opening_letter(text: str) -> list[str]:
    """As in "B. Paris, because ...", but not that of a list of all the choices."""
    return [] if STEPS.match(text) else re.findall(r"\A[\s*(]*([A-J])[).:](?!,| (?:or|and) )", text)


def _quantity(stated: str) -> Fraction | None:
    """Its value, if it is one number with no more than a variable before it and a unit after it."""
    found = QUANTITY.fullmatch(POWER_OF_UNIT.sub("", VARIABLE.sub("", stated)).strip(" .*"))
    return _value(found[1]) if found else None


def _last_number(text: str) -> Fraction | None:
    text = POWER_OF_UNIT.sub("", text)
    if not (numbers := list(NUMBER.finditer(text))):
        return None
    last = numbers[-1]
    is_part = FORMULA_BEFORE.search(text[: last.start()]) or FORMULA_AFTER.match(text, last.end())
    return None if is_part else _value(last[0])


def _value(number: str) -> Fraction | None:
    whole, _, part = number.removeprefix("-").replace(",", "").rpartition(" ")
    top, _, bottom = part.partition("/")
    try:
        size = int(whole or 0) + Fraction(top) / int(bottom or 1)
    except ValueError:  # more digits than Python converts
        return None
    return -size if number.startswith("-") else size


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


def _tidy(latex: str) -> str:
    """One spelling for what LaTeX and Markdown can write in several ways."""
    latex = latex.replace("{,}", ",").replace("\u2212", "-")
    latex = re.sub(r"\\(?:text|textbf|mbox|mathrm|mathbf)\{([^{}]*)\}", r" \1", IDLE.sub("", latex))
    latex = re.sub(r"\\[dt]?frac *(?:\{([^{}]*)\}|(\w)) *(?:\{([^{}]*)\}|(\w))", r"\\frac{\1\2}{\3\4}", latex)
    latex = re.sub(r"\\[dt]frac", r"\\frac", latex)
    latex = re.sub(r"(\\sqrt|\^) *([0-9])(?![0-9])", r"\1{\2}", latex)
    latex = re.sub(r"(?<=[0-9])(?=\\frac\{[0-9]+\}\{[0-9]+\})", " ", latex)  # a mixed number
    latex = re.sub(r"\\frac\{(-?[0-9]+)\}\{([0-9]+)\}", r"\1/\2", latex)
    return re.sub(r"(?:(?<!\\)\\[,; ]|[ \t~])+", " ", latex)


def _words(stated: str) -> list[str]:
    return re.findall(r"[^\W\d_]{2,}", re.sub(r"\\[a-zA-Z]+", " ", stated))


def _plain(stated: str) -> str:
    """Without spacing. A phrase also loses its case, its article and the marks around it."""
    if _words(stated):
        stated = re.sub(r"\A(?:the|an?) ", "", stated.casefold().strip(" .!*\"'"))
        stated = {"yes": "true", "no": "false"}.get(stated, stated)
    return "".join(stated.split()).removesuffix(".")
