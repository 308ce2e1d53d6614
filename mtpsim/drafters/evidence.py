"""The evidence in a text that one of its own tokens comes next. The hybrid's gate makes gains of that."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mtpsim.drafters.compiled import compiled, largest, total_weight

CANDIDATES = 16
LONGEST = 24
RECENT = 32
# What a token counts for, against the one after it.
FADING = 0.8
SLOW_FADING = 0.9

# Of a token, over the places where it stands. A place's match is the run before it that the text also ends with.
OWN = (
    "longest match",
    "places",
    "places with a match of 1",
    "places with a match of 2",
    "places with a match of 4",
    "best match with gaps",
    "best match in any order",
    "distance to its best match",
    "distance to its last place",
    "newness after its best match",
)
SHARED = (
    "longest match of any token",
    "all matches of 1",
    "all matches of 2",
    "best match with gaps of any token",
    "recent pairs seen before",
    "recent triples seen before",
    "length of the text",
    "the head's greatest chance",
)
FEATURES = (*OWN, *SHARED, "the head's log chance", "the head's chance", "rarity", "the lookup's choice")
MATCH, PLACES, ONES, TWOS, FOURS, GAPPED, UNORDERED, BEST_AT, LAST_AT, NEWNESS = range(len(OWN))


def evidence(text: str, logits: np.ndarray, vocabulary: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where in `vocabulary` the text's most promising tokens are, and a row of FEATURES for each."""
    found: tuple[np.ndarray, np.ndarray] = _evidence(_tokens(text), logits.astype(np.float32, copy=False), vocabulary)
    return found


def gated(text: str, logits: np.ndarray, vocabulary: np.ndarray, gate: Sequence[np.ndarray]) -> np.ndarray:
    """`logits`, plus what the gate makes of the evidence. It has one hidden layer."""
    processed = logits.astype(np.float32)
    _add_gains(_tokens(text), processed, vocabulary, *gate)
    return processed


def _tokens(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4")


@compiled
def _add_gains(tokens: Any, logits: Any, vocabulary: Any, inputs: Any, biases: Any, output: Any, offset: Any) -> None:
    (places, rows) = _evidence(tokens, logits, vocabulary)
    hidden = np.empty(len(biases), np.float32)
    for index in range(len(places)):
        for unit in range(len(hidden)):
            hidden[unit] = biases[unit]
        for feature in range(len(inputs)):
            value = rows[index, feature]
            for unit in range(len(hidden)):
                hidden[unit] += value * inputs[feature, unit]
        gain = offset[()]
        for unit in range(len(hidden)):
            gain += max(hidden[unit], np.float32(0)) * output[unit]
        logits[places[index]] += gain


@compiled
def _numbered(tokens: Any, vocabulary: Any) -> Any:
    """The text with its tokens numbered from 0 as they first appear, and each one's place in the vocabulary or -1."""
    numbers = np.zeros(tokens.max() + 1, np.int32)
    text = np.empty(len(tokens), np.int64)
    count = 0
    for at in range(len(tokens)):
        if not numbers[tokens[at]]:
            count += 1
            numbers[tokens[at]] = count
        text[at] = numbers[tokens[at]] - 1
    places = np.full(count, -1, np.int64)
    for place in range(len(vocabulary)):
        if vocabulary[place] < len(numbers) and numbers[vocabulary[place]]:
            places[numbers[vocabulary[place]] - 1] = place
    return text, places


@compiled
def _tally(text: Any, distinct: int) -> Any:
    """OWN for each token, in plain counts and distances."""
    end = len(text)
    tallies = np.zeros((distinct, len(OWN)), np.float32)
    recency = np.zeros(distinct, np.float32)
    for at in range(end):
        tallies[text[at], PLACES] += 1
    for back in range(min(RECENT // 2, end) - 1, -1, -1):
        recency[text[end - 1 - back]] = SLOW_FADING**back / np.sqrt(tallies[text[end - 1 - back], PLACES])
    gapped = np.zeros(end, np.float32)
    worth = np.float32(1)
    for back in range(1, min(RECENT // 2, end)):
        earlier = text[: end - back]
        later = gapped[back:]
        wanted = text[end - back]
        for at in range(end - back):
            later[at] += worth * (earlier[at] == wanted)
        worth *= np.float32(FADING)
    unordered = 0.0
    for at in range(end):
        row = tallies[text[at]]
        match = 0
        while match < min(at, LONGEST) and text[at - 1 - match] == text[end - 1 - match]:
            match += 1
        row[MATCH] = max(row[MATCH], match)
        row[LAST_AT] = end - at
        row[ONES] += match >= 1
        row[TWOS] += match >= 2
        row[FOURS] += match >= 4
        if gapped[at] >= row[GAPPED]:
            row[GAPPED] = gapped[at]
            row[BEST_AT] = end - at
        if end - at > RECENT // 2:  # the latest tokens would match themselves
            row[UNORDERED] = max(row[UNORDERED], unordered)
        unordered = FADING * unordered + recency[text[at]]
    for token in range(distinct):
        if tallies[token, BEST_AT] > 1:
            tallies[token, NEWNESS] = 1 / tallies[text[end - int(tallies[token, BEST_AT]) + 1], PLACES]
    return tallies


@compiled
def _repeats(text: Any, distinct: int) -> Any:
    """How many of the RECENT last tokens end a pair that came before, and a triple, the later counting for more."""
    end = len(text)
    marks = np.zeros(distinct, np.int64)
    for back in range(min(RECENT + 2, end)):
        marks[text[end - 1 - back]] |= 1 << back
    pairs = triples = ending = 0
    for at in range(1, end - 1):
        later = (1 << min(end - 1 - at, RECENT)) - 1
        triples |= marks[text[at]] & ending >> 1 & later
        ending = marks[text[at]] & marks[text[at - 1]] >> 1
        pairs |= ending & later
    two = three = 0.0
    for back in range(RECENT - 1, -1, -1):
        two = SLOW_FADING * two + (pairs >> back & 1)
        three = SLOW_FADING * three + (triples >> back & 1)
    return two, three


@compiled
def _evidence(tokens: Any, logits: Any, vocabulary: Any) -> Any:
    top = largest(logits)
    total = total_weight(logits, top, np.float32(1))
    log_total = top + np.log(total)
    text, places = _numbered(tokens, vocabulary)
    tallies = _tally(text, len(places))
    (pairs, triples) = _repeats(text, len(places))
    promise = np.empty(len(places), np.float32)
    choice = 0
    longest = 0.0
    ones = 0.0
    twos = 0.0
    gapped = 0.0
    for token, row in enumerate(tallies):
        bonus = 2 * min(row[MATCH], 3) + 2 * row[GAPPED] + row[UNORDERED]
        promise[token] = max(logits[places[token]] - log_total, -16) + bonus if places[token] >= 0 else -np.inf
        if row[MATCH] > longest or (row[MATCH] == longest and row[BEST_AT] < tallies[choice, BEST_AT]):
            choice = token
            longest = row[MATCH]
        ones = ones + row[ONES]
        twos = twos + row[TWOS]
        gapped = max(gapped, row[GAPPED])
    rows = np.empty((min(CANDIDATES, (places >= 0).sum()), len(FEATURES)), np.float32)
    kept = []
    shared = [np.log1p(count) for count in (longest, ones, twos, gapped, pairs, triples, float(len(text)))]
    for row in rows:
        token = int(promise.argmax())
        promise[token] = -np.inf
        log_prob = max(logits[places[token]] - log_total, -16)
        kept.append(places[token])
        for index in range(len(OWN)):
            row[index] = np.log1p(tallies[token, index])
        for index, value in enumerate(shared):
            row[len(OWN) + index] = value
        row[-5] = 1 / total
        row[-4] = log_prob
        row[-3] = np.exp(log_prob)
        row[-2] = np.log1p(places[token])
        row[-1] = longest > 0 and token == choice
    return np.array(kept, np.int64), rows
