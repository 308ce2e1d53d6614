"""Other tokens that an answer may have been written in, since a log's text does not show them.

A model may write "\\n\\n1" as two tokens where its tokenizer makes three, and a drafter that guessed the model's own
two would seem to have missed. A server or a logger may also strip the white space that opens an answer, or add some.
Only a pass of the target can tell whether another spelling is the better one.
"""

from torch import Tensor

from mtpsim.prompts.encoding import encode_inside
from mtpsim.scoring.answers import SavedAnswer
from mtpsim.scoring.margins import Margins, gap_limit, logits_along
from mtpsim.targets.model import Model
from mtpsim.targets.tokenizer import BROKEN

RESPELT_TOKENS = 4  # from a doubtful one on. By then two spellings agree again.
STRIPPED = (" ", "\n", "\n\n")
TOKENS_A_MISSPELLING = 500  # each costs at most a round, so rarer ones move the acceptance length by under 1%


def other_spelling(target: Model, tokens: list[int], best: int) -> list[int] | None:
    """One of the same text that starts with `best`, if there is one."""
    tokenizer = target.tokenizer
    stretch = "".join(tokenizer.spell(tokens))
    (piece,) = tokenizer.spell([best])
    if not piece or BROKEN in stretch + piece or best in target.generation.end_tokens:
        return None
    return [best, *encode_inside(tokenizer, stretch[len(piece) :])] if stretch.startswith(piece) else None


def other_openings(target: Model, text: list[int], prompt_length: int, states: Tensor) -> list[list[int]]:
    """The answer's first RESPELT_TOKENS after other white space, where the target prefers that. The best is first."""
    tokenizer = target.tokenizer
    tokens = text[prompt_length : prompt_length + RESPELT_TOKENS]
    stretch = "".join(tokenizer.spell(tokens))
    if stretch.isspace() or BROKEN in stretch:
        return []
    (logits,) = logits_along(target, text, prompt_length, states, range(prompt_length, prompt_length + 1))
    best = int(logits.argmax())
    if spaces := len(stretch) - len(stretch.lstrip()):  # so it was not stripped
        texts = [stretch[added:] for added in range(1, spaces + 1)]
    else:
        (piece,) = tokenizer.spell([best])
        texts = [space + stretch for space in (*STRIPPED, piece.removesuffix(piece.lstrip())) if space]
    encoded = {each: encode_inside(tokenizer, each) for each in (stretch, *texts)}
    usual = [own for each, own in encoded.items() if "".join(tokenizer.spell(own)) == each]
    openings = {tuple(each) for own in usual for each in (own, other_spelling(target, own, best)) if each}
    room = target.checkpoint.window - len(text) + len(tokens)
    likelier = [list(each) for each in sorted(openings) if logits[each[0]] > logits[tokens[0]] and len(each) <= room]
    return sorted(likelier, key=lambda each: (-logits[each[0]], len(each)))


def respelt_at_once(target: Model, answer: SavedAnswer, margins: Margins, states: Tensor) -> list[int]:
    """For a target whose passes are dear: the text of `margins`, respelt only where it cannot be the target's own."""
    first = len(answer.encoded.tokens)
    text = answer.encoded.tokens + margins.tokens[:-1].tolist()
    is_unlikely = (margins.gaps[:-1] > gap_limit(answer.settings.temperature)).tolist()
    if is_unlikely[0] and (openings := other_openings(target, text, first, states)):
        return text[:first] + openings[0] + text[first + RESPELT_TOKENS :]
    respelt = text
    end = len(text)
    places = 0
    for at in (first + row for row in reversed(range(len(is_unlikely))) if is_unlikely[row]):
        tokens = text[at : min(at + RESPELT_TOKENS, end)]
        if other := other_spelling(target, tokens, int(margins.best[at - first])):
            respelt = respelt[:at] + other + respelt[at + len(tokens) :]
            end = at
            places += 1
    is_worth_a_pass = places * TOKENS_A_MISSPELLING > len(is_unlikely) and len(respelt) <= target.checkpoint.window
    return respelt if is_worth_a_pass else text
