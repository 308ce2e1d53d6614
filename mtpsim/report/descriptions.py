"""A line on what each drafter is and how much training it had, from the run's record of it."""

from collections.abc import Iterator
from typing import Any

from mtpsim.heads.records import current_design, lineage_of
from mtpsim.report.drafter_notes import drafter_record
from mtpsim.report.overlay import Overlay
from mtpsim.report.series import Result
from mtpsim.report.words import counted, one_line
from mtpsim.results.schema import DecodedAbout
from mtpsim.settings import HYBRID, PLAIN

FIXED_DESIGNS = {
    "eagle3": "An EAGLE-3 head: one transformer layer on three of the target's hidden states.",
    "dspark": "A DSpark head: one pass drafts a block of tokens, and a Markov head ties each to the one before.",
    "medusa": "Medusa heads: each guesses one later token from the target's last state, and sees no draft.",
}
TRANSFORMERS = {"mtp": "A multi-token-prediction head", "eagle": "An EAGLE-style head"}
CACHES = {
    "target": "that reads the target's KV cache",
    "frozen": "with a KV cache of its own, which stays frozen for the round",
    "growing": "with a KV cache of its own",
}


def drafter_lines(overlay: Overlay) -> list[tuple[str, str]]:
    lines = (
        (result.series._replace(mode="", label="", rule="").name, one_line(_described(result)))
        for result in overlay.results
        if result.row.drafter != PLAIN
    )
    return list(dict.fromkeys(lines))


def _described(result: Result) -> str:
    setup = result.run.setup
    if not isinstance(setup, DecodedAbout):
        return f"A drafter inside {setup.request.source}, whose training is not on record."
    name = result.row.drafter
    drafter = drafter_record(result.run, name)
    mixed = " Its guesses are mixed with matches in the text so far." if name.endswith(HYBRID) else ""
    if drafter.head:
        return describe_head(drafter.head) + mixed
    if drafter.published:
        return f"A published head ({drafter.published['format']}), as its makers trained it.{mixed}"
    if drafter.model:
        rounded = " Its weights are rounded to int8, and its vocabulary is trimmed." if drafter.weights else ""
        return (
            f"A separate, smaller language model, {drafter.model.name}, with all of its own training.{rounded}{mixed}"
        )
    if drafter.memory:
        return "It drafts what most often followed the same words, here or in earlier answers, and has no training."
    if name == "lookup":
        return "It copies what followed the same words earlier in the text, and has no training."
    return "A drafter of the author's own, whose training is not on record."


def describe_head(head: dict[str, Any]) -> str:
    """From its head.json, in any format."""
    return " ".join([*_design(head), *_training(head)])


def _design(head: dict[str, Any]) -> Iterator[str]:
    if head.get("architecture"):
        yield f"A head of the author's own architecture, {head['architecture']['class']}."
        return
    design = current_design(head)
    if (kind := design.get("kind", "unknown")) not in TRANSFORMERS:
        yield FIXED_DESIGNS.get(kind, f"A head of the design {kind}.")
        return
    use = "one transformer block, used at every step"
    if (blocks := design.get("blocks", 1)) > 1:
        use = f"a transformer block for each of the first {blocks} steps"
    yield f"{TRANSFORMERS[kind]}: {use}, {CACHES[design['cache']]}."
    if inputs := design.get("inputs"):
        yield f"Beside the target's final state, it takes the hidden states of {counted(len(inputs), 'earlier layer')}."
    if positions := design.get("attention_top_k"):
        when = "once a round" if design.get("reuse_indices") else "at each step"
        yield f"It attends to only {counted(positions, 'position')}, chosen {when}."


def _training(head: dict[str, Any]) -> Iterator[str]:
    lineage = lineage_of(head)
    stages = [record for record in lineage if record.get("training")]
    if not stages:
        yield "Its training is not on record."
        return
    tokens = sum(stage["data"]["tokens"] for stage in stages)
    minutes = sum(stage["training"]["seconds"] for stage in stages) / 60
    yield (
        f"It has {head['parameters'] / 1e6:.3g} million parameters, "
        f"and was trained for {minutes:,.0f} minutes on {tokens / 1e6:.3g} million tokens."
    )
    if any("published" in record for record in lineage):
        yield "It set out from a published head, whose training is not counted."
