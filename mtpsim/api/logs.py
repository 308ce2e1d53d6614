"""The log that `suffix` starts from. It is read as `score` reads answers, but any text will do."""

from collections.abc import Sequence

from mtpsim.drafters.memory import PromptKeys
from mtpsim.drafters.suffix import remembering
from mtpsim.engine.drafter import BaseDrafter
from mtpsim.prompts.logs import LogReader
from mtpsim.scoring.answers import AnswerEncoder
from mtpsim.scoring.sources import describe_answers, read_answers
from mtpsim.settings import Settings
from mtpsim.targets.model import Model


def read_log(drafters: Sequence[BaseDrafter], target: Model, settings: Settings) -> None:
    drafter = remembering(drafters)
    if drafter is None or drafter.log_source is None:
        return
    reader = LogReader(prompt_field=None, answer_field=None)
    given = read_answers(drafter.log_source, limit=None, every=1, reader=reader)
    answers = AnswerEncoder(target, settings, most_tokens=None).encode(given, reader.passed_over)
    keys = PromptKeys(target)
    drafter.start_from((answer.as_past(keys) for answer in answers), describe_answers(drafter.log_source))
    reader.passed_over.tell()
