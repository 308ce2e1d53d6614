"""Generated writing tasks whose answers a program can verify. The topics and wordings are model-written.

Each asks for some dozens of tokens of free text in a set form, so that the policy's entropy is neither nil nor the
whole story. The held-out tasks have topics that no training task has.
"""

import random
import re
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

from mtpsim.settings import names_in

TOPICS = names_in(
    "the sea, trains, gardening, winter, bread, libraries, bicycles, volcanoes, chess, rivers, coffee, bees, camping, "
    "the moon, painting, deserts, football, bridges, rain, museums, horses, computers, forests, jazz, markets, sleep, "
    "islands, photography, farming, castles, whales, running, tea, airports, mountains, cats, recycling, theatre, "
    "maps, electricity, swimming, autumn, dinosaurs, cooking, schools, owls, sailing, pottery, hospitals, the sun, "
    "dancing, caves, newspapers, apples, robots, fishing, villages, snow, guitars, lighthouses, dogs, medicine, "
    "clocks, butterflies"
)
HELD_OUT_EVERY = 4  # of the topics
WORDS = ("people", "world", "important", "beautiful", "time", "life", "new", "different")
SIZES = (2, 3)  # the base model hardly ever gets more right within the limit on tokens
LEAST_WORDS = 6  # of a sentence or an item
LEAST_IN_A_PARAGRAPH = 20
FACTS = (
    "Many of us enjoy learning about {}.",
    "Books about {} fill whole shelves in town.",
    "Children often ask their teachers questions on {}.",
    "Nobody has ever grown tired of discussing {}.",
    "There is always more to find out concerning {}.",
)


class Task(NamedTuple):
    kind: str
    topic: str
    size: int  # how many sentences or items
    word: str

    @property
    def prompt(self) -> str:
        return KINDS[self.kind].wording.format(**self._asdict())

    @property
    def solution(self) -> str:
        return KINDS[self.kind].solve(self)

    def reward(self, answer: str, has_ended: bool) -> float:
        """`has_ended` is false for an answer that the limit on tokens cut off."""
        is_on_topic = self.topic.split()[-1].removesuffix("s")[:4] in answer.lower()
        return float(has_ended and is_on_topic and KINDS[self.kind].verify(self, answer))


class Kind(NamedTuple):
    wording: str
    solve: Callable[[Task], str]
    verify: Callable[[Task, str], bool]


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z']+", text.lower())


def _are_whole(sentences: list[str]) -> bool:
    """Each is long enough and closed, and none repeats another."""
    is_each_whole = all(len(set(_words(one))) >= LEAST_WORDS and one.endswith((".", "!", "?")) for one in sentences)
    return is_each_whole and len({tuple(_words(one)) for one in sentences}) == len(sentences)


def _sentences_in(answer: str) -> list[str]:
    return re.split(r"(?<=[.!?])\s+", answer.strip())


def _facts(task: Task, count: int) -> list[str]:
    return [fact.format(task.topic) for fact in FACTS[:count]]


def _is_list(task: Task, answer: str) -> bool:
    items = re.findall(r"(?m)^(\d+)\. +(.+?) *$", answer)
    numbers = [int(number) for number, _ in items]
    return numbers == list(range(1, task.size + 1)) and _are_whole([item for _, item in items])


def _has_sentences(task: Task, answer: str) -> bool:
    sentences = _sentences_in(answer)
    return len(sentences) == task.size and _are_whole(sentences)


def _is_paragraph(task: Task, answer: str) -> bool:
    words = _words(answer)
    return task.word in words and len(words) >= LEAST_IN_A_PARAGRAPH and _are_whole(_sentences_in(answer))


KINDS = {
    "list": Kind(
        "Give a numbered list of exactly {size} short facts about {topic}.",
        lambda task: "\n".join(f"{number}. {fact}" for number, fact in enumerate(_facts(task, task.size), start=1)),
        _is_list,
    ),
    "sentences": Kind(
        "Write {size} short sentences about {topic}.",
        lambda task: " ".join(_facts(task, task.size)),
        _has_sentences,
    ),
    "word": Kind(
        'Say something brief about {topic}, using the word "{word}".',
        lambda task: " ".join([*_facts(task, 4), f"The word {task.word} comes to mind."]),
        _is_paragraph,
    ),
}


def make_tasks(held_out: bool, seed: int = 0) -> list[Task]:
    """Shuffled, with the kinds in turn."""
    topics = [topic for index, topic in enumerate(TOPICS) if (index % HELD_OUT_EVERY == 0) == held_out]
    rng = random.Random(seed)
    pairs = list(product(topics, SIZES))
    by_kind = [
        [
            Task(kind, topic, size, WORDS[(len(topic) + size) % len(WORDS)])
            for topic, size in rng.sample(pairs, len(pairs))
        ]
        for kind in KINDS
    ]
    return [task for turn in zip(*by_kind, strict=True) for task in turn]


def failed_checks(task: Task) -> list[str]:
    """A verifier must reward the known solution, and neither an empty answer nor an unfinished one."""
    solution = task.solution
    cuts = [solution[:end] for end in range(1, len(solution))]
    checks = {
        "solution": task.reward(solution, has_ended=True) == 1,
        "empty": task.reward("", has_ended=True) == 0,
        "unfinished": not task.reward(solution, has_ended=False) and not any(task.reward(cut, True) for cut in cuts),
    }
    return [name for name, has_passed in checks.items() if not has_passed]
