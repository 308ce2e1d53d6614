"""What a report says of a head that was scored on a server's own answers."""

import json
from collections.abc import Iterable

from mtpsim.report.words import counted, drafter_name, listed, one_line, sentences, span
from mtpsim.results.run import Run
from mtpsim.results.schema import Row, ServedDiagnosis, ServedReading

AS_CONFIGURED = "as its config says"
TEMPLATE = {"template": "model"}
KINDS = {"layers": "layer ids", "rope_theta": "rotary base", "rope_scaling": "rotary scaling"}
WEAK_EVIDENCE = {
    "requests": "That goes by each request's counts, not by its rounds, so another cause could look the same.",
    "totals": "That goes by the server's totals alone, so any cause of as great a loss would look the same; "
    "`measure` at concurrency 1 keeps more.",
}


def diagnoses_of(runs: Iterable[Run]) -> list[ServedDiagnosis]:
    return [diagnosis for run in runs if run.scoring for diagnosis in run.scoring.served]


def reading_name(reading: ServedReading) -> str:
    if reading.change == TEMPLATE:
        return "with the model's own chat template"
    if not reading.change:
        return f"{AS_CONFIGURED}, with sampled drafts" if reading.samples_drafts else AS_CONFIGURED
    flags = (f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in reading.change.items())
    return f"with {' '.join(flags)}"


def describe_diagnosis(diagnosis: ServedDiagnosis) -> str:
    configured = diagnosis.readings[0]
    interval = f" (the difference is {span(configured.difference_ci95)} at 95%)" if configured.difference_ci95 else ""
    figures = (
        f"On the server's {counted(diagnosis.answers, 'answer')}, {drafter_name(diagnosis.drafter)} has an acceptance "
        f"length of {configured.acceptance_length:.2f} {reading_name(configured)}, and the server had "
        f"{diagnosis.acceptance_length:.2f}{interval}."
    )
    return one_line(sentences(figures, _cause(diagnosis), _remedy(diagnosis), _template(diagnosis)))


def _cause(diagnosis: ServedDiagnosis) -> str:
    fitting = [reading_name(reading) for reading in diagnosis.readings if reading.fits]
    match diagnosis.verdict:
        case "agrees":
            return "They agree, and no other reading that was tried does clearly better."
        case "too little data":
            rounds = counted(diagnosis.rounds, "round")
            more = "at concurrency 1" if diagnosis.evidence == "totals" else "on more prompts"
            return (
                f"These {rounds} are too few to tell whether they agree. If --limit, --every or --max-new-tokens left "
                f"out a part of the run, score all of it; otherwise `measure` again {more}."
            )
        case "faulty config":
            return "The server reads the head as its config says, as far as these answers show."
        case "misread":
            said = f"The server's figures are those of the head {fitting[0]}, so it does not follow this config."
            return sentences(said, WEAK_EVIDENCE.get(diagnosis.evidence, ""))
        case "several fit":
            more = "more prompts" if diagnosis.evidence == "rounds" else "a run that has each round"
            return (
                f"The server does not follow this config. Its figures fit the head equally {listed(fitting)}; "
                f"{more} may tell those apart."
            )
    kinds = dict.fromkeys(KINDS.get(key, key) for change in diagnosis.tried for key in change)
    return (
        f"They differ, and no other reading reproduces the server (tried: {', '.join(kinds) or 'none'}). "
        "It may have other or quantised weights, more faults than the search reaches, or a rule that cuts drafts short."
    )


def _remedy(diagnosis: ServedDiagnosis) -> str:
    better = [reading for reading in diagnosis.readings if reading.is_better]
    is_misread = diagnosis.verdict == "misread"
    if not better:
        return "No reading does clearly better than the server's, so no change is advised." if is_misread else ""
    gains = [f"{reading_name(reading)} ({reading.acceptance_length:.2f})" for reading in better]
    said = f"The head does better {listed(gains)}."
    if len(better) > 1:
        return f"{said} These answers cannot tell which of those is right."
    if diagnosis.verdict not in ("misread", "faulty config"):
        return said
    if "template" in better[0].change:
        keys = f" In the config.json that it loads, also set {_keys(diagnosis.mend)}." if diagnosis.mend else ""
        return f"{said} Start the server with that template, or train the head on the server's.{keys}"
    if not diagnosis.mend:
        return f"{said} No key of its config states that, so the engine's code has to change."
    if not is_misread:
        return f"{said} In its config.json, set {_keys(diagnosis.mend)}."
    otherwise = "this engine ignores that"
    if diagnosis.mend_if_stated:
        otherwise = f"this engine numbers the layers otherwise, so set {_keys(diagnosis.mend_if_stated)}"
    return (
        f"{said} In the config.json that the server loads, set {_keys(diagnosis.mend)}. "
        f"If it says so already, {otherwise}."
    )


def _template(diagnosis: ServedDiagnosis) -> str:
    if not diagnosis.other_templates:
        return ""
    said = f"The server's chat template is not the model's on {counted(diagnosis.other_templates, 'prompt')}."
    if TEMPLATE in diagnosis.tried:
        return said
    return (
        f"{said} The head may do better with the model's, which was not tried: that takes the tokens of the server's "
        "prompts, and a model that does not run a layer at a time."
    )


def _keys(keys: Row) -> str:
    return listed(f"{key} to {json.dumps(value)}" for key, value in keys.items())
