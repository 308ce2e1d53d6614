"""--extend: add methods or prompts to a finished run. Nothing of that run is touched until the new one is whole."""

import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from mtpsim.drafters.suffix import remembering
from mtpsim.errors import MtpsimError, notice
from mtpsim.files import DIGEST, digest, owning, write_json
from mtpsim.machine import describe_machine
from mtpsim.prompts.prompt import copies_before
from mtpsim.results.folder import PROGRESS, RunFolder, difference, folder_for, obstacle_to_extending
from mtpsim.results.metrics import plain_for, summarise
from mtpsim.results.records import Output
from mtpsim.results.run import ABOUT, EXTENDED, Run, load_run, settle
from mtpsim.running.plan import Plan
from mtpsim.running.replayed import COSTS, priced, saved_timings
from mtpsim.running.writing import Folder, answer_prompts, in_words
from mtpsim.settings import PLAIN

SCRATCH_PARTS = {"methods", "prompts", "before", "whole"}

Asked = tuple[str | None, tuple[str, ...]]  # the text that the target read, and the prompt's stop strings
Key = tuple[Asked, int]  # with how many copies of it come before


def require_extendable(out: Folder | None) -> Run:
    if out is None:
        raise MtpsimError("--extend adds to a finished run; give its folder as --out")
    run = load_run(out)
    if run.scoring:
        raise MtpsimError(f"{out} was scored from saved answers; run `mtpsim score` again, which reuses its records")
    if not run.has_outputs:
        raise MtpsimError(f"{out} has no rounds of mtpsim's own to add to; choose another --out, without --extend")
    return run


def extend_run(
    plan: Plan, asked: dict[str, Any], source: str | None, out: Folder | None, *, replayed: bool, progress: bool
) -> Run:
    path = folder_for(out)
    with owning(path):
        old = require_extendable(out)
        request = json.loads(json.dumps({"mode": "replay" if replayed else "live", **asked, **plan.request()}))
        if (machine := describe_machine(plan.target.device)) != old.about["machine"]:
            what = difference(old.about["machine"], machine, "")
            raise MtpsimError(f"{path} was measured on another set-up ({what}); choose another --out, without --extend")
        if obstacle := obstacle_to_extending(old.about["request"], request):
            raise MtpsimError(f"{path} cannot be extended: {obstacle}; choose another --out, without --extend")
        extension = _Extension(old, plan, path / PROGRESS / digest([old.about, request]))
        if not extension.changes_anything:
            notice(f"{path} already holds all of this. These are its saved results.")
            return old
        for folder, part, indices in extension.parts:
            answer_prompts(part, indices, folder, path, replayed, progress)
        extension.write(extension.about(request, source), replayed).rename(path / EXTENDED)
        settle(path)
        _remove_scratch(path / PROGRESS)
    return load_run(path)


def _remove_scratch(progress: Path) -> None:
    """That of this extension, and of any that was given up."""
    with suppress(OSError):  # the folder stays if it holds anything else
        for scratch in progress.iterdir():
            if re.fullmatch(DIGEST, scratch.name) and {part.name for part in scratch.iterdir()} <= SCRATCH_PARTS:
                shutil.rmtree(scratch)
        progress.rmdir()


class _Extension:
    """Every method must end with an answer to every prompt, or the figures could not be paired."""

    def __init__(self, old: Run, plan: Plan, scratch: Path) -> None:
        self._old = old
        self._plan = plan
        self._scratch = scratch
        firsts = (next(outputs) for _, outputs in groupby(old.read_outputs(), _index))
        labelled = [((one.rendered_prompt, one.stop_strings), one.category, one.right_answer) for one in firsts]
        self._had = _keys([prompt for prompt, _, _ in labelled])
        self._asked = _keys(list(zip(plan.rendered, (prompt.stop for prompt in plan.prompts), strict=True)))
        old_categories = {key: labelled[index][1] for key, index in self._had.items()}
        self._categories = old_categories | {key: plan.prompts[index].category for key, index in self._asked.items()}
        had = [row.combination for row in old.rows]
        asked = [method.combination for method in plan.methods]
        self._prompts = _union(list(self._had), list(self._asked))
        self._methods = _union(had, asked)
        new_prompts = [index for key, index in self._asked.items() if key not in self._had]
        new_methods = [method for method in asked if method not in had]
        if new_prompts and (lacking := [method for method in had if method not in asked]):
            raise MtpsimError(
                f"new prompts must be run with all that {old.folder} holds; also ask for {in_words(lacking[0])}, "
                "or give the run's own prompts"
            )
        if new_methods and (left_out := len(self._had.keys() - self._asked.keys())):
            raise MtpsimError(
                f"{in_words(new_methods[0])} must be run on all the prompts of {old.folder}, and {left_out} of its "
                f"{len(self._had)} are not given; give the same --prompts, --limit and --every, or more"
            )
        if (drafter := remembering(plan.drafters)) and list(self._asked) != list(self._had):
            raise MtpsimError(
                f"the figures of {drafter.name} depend on all the prompts and their order, which are not those of "
                f"{old.folder}; give the same prompts, or choose another --out, without --extend"
            )
        # Plain decoding is timed again beside the new methods, since the machine's speed drifts.
        timed = {*new_methods, *map(plain_for, new_methods)}
        added = [method for method in plan.methods if method.combination in timed]
        self._right_answers = {key: plan.prompts[index].right_answer for key, index in self._asked.items()}
        old_answers = {key: labelled[index][2] for key, index in self._had.items()}
        is_graded = any(method.lossy_rule for method in had)
        regraded = sum(is_graded and self._right_answers.get(key, then) != then for key, then in old_answers.items())
        if regraded:
            notice(f"The saved answers are graded anew where the right answer has changed: {regraded:,}.")
        self.changes_anything = bool(new_methods or regraded) or self._categories != old_categories
        self.parts: list[tuple[RunFolder, Plan, list[int]]] = []
        if new_methods:
            self.parts.append((RunFolder(scratch / "methods"), plan.of(added), [self._asked[key] for key in self._had]))
        if new_prompts:
            self.parts.append((RunFolder(scratch / "prompts"), plan, new_prompts))

    def about(self, asked: dict[str, Any], source: str | None) -> dict[str, Any]:
        """If the command names everything, the request is that of a run made in one go."""
        before = self._old.about["request"]
        earlier_source = self._old.about["prompt_source"]
        is_whole = len(self._methods) == len(self._plan.methods)
        request = dict(asked) if is_whole else _with_methods_of(before, asked)
        if len(self._prompts) > len(self._asked):
            both = {name: digest([before["prompts"][name], asked["prompts"][name]]) for name in ("digest", "tokens")}
            request["prompts"] = {"count": len(self._prompts), **both}
            source = " and ".join(dict.fromkeys(filter(None, [earlier_source, source]))) or None
        return self._old.about | {"prompt_source": source, "request": request}

    def write(self, about: dict[str, Any], replayed: bool) -> Path:
        """The whole new run, in a folder of its own."""
        from mtpsim.report.quick import draw_quick_charts

        before = RunFolder(self._scratch / "before")
        whole = RunFolder(self._scratch / "whole")
        for _, outputs in groupby(self._old.read_outputs(), _index):
            before.save_prompt(list(outputs))
        timings = {folder: saved_timings(folder.path / COSTS) for folder, _, _ in self.parts if replayed}
        for index, key in enumerate(self._prompts):
            kept = before.saved(self._had[key]) if key in self._had else []
            fresh = [
                priced(timings[folder], output) if replayed else output
                for folder, _, _ in self.parts
                if key in self._asked and folder.has_prompt(self._asked[key])
                for output in folder.saved(self._asked[key])
            ]
            answers = {output.combination: output for output in (*_on_the_clock_of(kept, fresh), *kept)}
            same = {"prompt_index": index, "category": self._categories[key]}
            if key in self._right_answers:
                same["right_answer"] = self._right_answers[key]
            whole.save_prompt([replace(answers[method], **same) for method in self._methods])  # type: ignore[arg-type]
        costs = (path for path in self._old.folder.iterdir() if re.fullmatch(r"costs(-\d+)?\.json", path.name))
        earlier = sorted(costs, key=lambda path: (len(path.name), path.name))
        for number, folder in enumerate(timings, len(earlier) + 1):
            shutil.copyfile(folder.path / COSTS, whole.path / f"costs-{number}.json")
        write_json(whole.path / ABOUT, about)
        every = list(chain(*map(saved_timings, earlier), *timings.values()))
        run = whole.with_summary(summarise(whole.gather(range(len(self._prompts))), self._plan.settings, every))
        draw_quick_charts(run)
        whole.finish(run)
        return whole.path


def _index(output: Output) -> int:
    return output.prompt_index


def _keys(prompts: Sequence[Asked]) -> dict[Key, int]:
    return {key: index for index, key in enumerate(zip(prompts, copies_before(prompts), strict=True))}


def _union(old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    return list(new) if {*old} <= {*new} else list(dict.fromkeys([*old, *new]))


def _with_methods_of(before: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    old = before["settings"]
    new = asked["settings"]
    if "chosen" in new:
        settings = new | {"chosen": old["chosen"] | new["chosen"]}
    else:
        settings = {name: value for name, value in new.items() if name not in ("depth", "temperature")}
        for one, several in (("depth", "depths"), ("temperature", "temperatures"), ("tree", "tree")):
            values = set()
            for flags in (old, new):
                given = flags.get(several, flags.get(one, 0))
                values.update(given if isinstance(given, list) else [given])
            settings[several] = sorted(values, key=lambda value: (isinstance(value, str), value))
    if "batches" in old or "batches" in new:
        settings["batches"] = sorted({*old.get("batches", [1]), *new.get("batches", [1])})
    drafters = {drafter["name"]: drafter for drafter in (*before["drafters"], *asked["drafters"])}
    request = asked | {"settings": settings, "drafters": list(drafters.values())}
    return request | {
        name: before[name] | asked.get(name, {})
        for name in ("cost_models", "policies", "lossy_rules")
        if name in before
    }


def _on_the_clock_of(kept: list[Output], fresh: list[Output]) -> list[Output]:
    """Times scaled so that plain decoding takes what it took before. Each speedup then stays as it was measured."""
    plain_then = {output.combination: output for output in kept if output.drafter == PLAIN}
    plain_now = {output.combination: output for output in fresh if output.drafter == PLAIN}

    def scaled(output: Output) -> Output:
        then = plain_then.get(plain_for(output.combination))
        now = plain_now.get(plain_for(output.combination))
        if then is None or now is None:
            return output
        factor = then.seconds / now.seconds if now.seconds else 1.0
        rounds = [
            replace(round_, draft_seconds=factor * round_.draft_seconds, verify_seconds=factor * round_.verify_seconds)
            for round_ in output.rounds
        ]
        first_token = output.first_token_seconds
        if first_token and then.first_token_seconds and now.first_token_seconds:
            first_token = max(0.0, then.first_token_seconds + factor * (first_token - now.first_token_seconds))
        return replace(output, rounds=rounds, first_token_seconds=first_token)

    return list(map(scaled, fresh))
