"""`generate` and `compare`: check everything, decode, and keep the records."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mtpsim.decoding.drafter import Drafter
from mtpsim.decoding.loop import Decoder, Listener
from mtpsim.drafters.choice import Choice, build_drafters, default_drafters, identity, require_known
from mtpsim.errors import notice
from mtpsim.files import digest, owning, require_ours, require_writable
from mtpsim.machine import describe_machine
from mtpsim.progress import progress_bar
from mtpsim.prompts import Prompt, Prompts, gather_prompts, tokenize_prompts
from mtpsim.results.folder import ABOUT, RUNS, Run, RunFolder, new_folder
from mtpsim.results.metrics import summarise
from mtpsim.results.records import Output
from mtpsim.settings import COMPARE_TOKENS, DEFAULT_MODEL, GENERATE_TOKENS, PLAIN, Settings
from mtpsim.targets.model import Model, as_model


def generate(
    prompt: str,
    drafter: Choice = "mtp",
    *,
    model: str | Model = DEFAULT_MODEL,
    draft_model: str | Model | None = None,
    out: str | os.PathLike[str] | None = None,
    on_tokens: Listener | None = None,
    **settings: Any,
) -> Output:
    """Answer one prompt with one drafter. It writes a run folder only if `out` is given.

    `settings` are depth, max_new_tokens, temperature, top_p, top_k, greedy_drafts, seed and raw.
    `on_tokens` gets each round's tokens as they come; all but the last are accepted drafts.
    """
    checked = Settings(**{"max_new_tokens": GENERATE_TOKENS, **settings})
    prompts = gather_prompts([Prompt(prompt, origin="the prompt")])
    require_known([drafter])
    if out is not None:
        require_writable(Path(out).expanduser())
    target = as_model(model)
    drafters = build_drafters([drafter] if checked.depth else [], target, draft_model)
    job = _Job(target, list(drafters) or [None], prompts, checked, on_tokens)
    if out is not None:
        return job.run_in(Path(out).expanduser(), progress=False).outputs[0]
    job.warm_up()
    return job.decode(0)[0]


def compare(
    drafters: Sequence[Choice] | None = None,
    prompts: Prompts | None = None,
    *,
    model: str | Model = DEFAULT_MODEL,
    draft_model: str | Model | None = None,
    limit: int | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **settings: Any,
) -> Run:
    """Decode each prompt plainly and with each drafter, and write a run folder.

    `drafters` are names, heads' folders or your own objects. `prompts` is a file's path or a list.
    `settings` are as for `generate`. With the same `out`, the same call goes on after a kill.
    """
    checked = Settings(**{"max_new_tokens": COMPARE_TOKENS, **settings})
    chosen_prompts = gather_prompts(prompts, limit)
    if isinstance(drafters, str):
        drafters = [name.strip() for name in drafters.split(",")]
    require_known(drafters or [])
    require_writable(RUNS if out is None else Path(out).expanduser())
    target = as_model(model)
    built = default_drafters(target, draft_model) if drafters is None else build_drafters(drafters, target, draft_model)
    job = _Job(target, [None, *built], chosen_prompts, checked)
    return job.run_in(new_folder() if out is None else Path(out).expanduser(), progress)


class _Job:
    """Some prompts, and the methods that decode each. The method None is plain decoding."""

    def __init__(
        self,
        target: Model,
        methods: list[Drafter | None],
        prompts: list[Prompt],
        settings: Settings,
        listener: Listener | None = None,
    ) -> None:
        self._target, self._methods, self._prompts, self._settings = target, methods, prompts, settings
        self._listener: Listener = listener or (lambda _: None)
        self._names = [PLAIN if method is None else method.name for method in methods]
        self._tokens = tokenize_prompts(prompts, target, settings.raw)
        seen: Counter[str] = Counter()
        self._repeats = []
        for prompt in prompts:
            self._repeats.append(seen[prompt.text])
            seen[prompt.text] += 1
        if settings.temperature == 0 and (settings.top_p < 1 or settings.top_k):
            notice("--top-p and --top-k change nothing at temperature 0.")

    def warm_up(self) -> None:
        """Load weights and compile kernels before any clock runs."""
        prompt = self._tokens[0][:8]
        decoder = Decoder(self._target, prompt, replace(self._settings, max_new_tokens=4))
        for method in self._methods:
            decoder.decode(method)

    def decode(self, index: int) -> list[Output]:
        """Every method on one prompt. The order rotates from prompt to prompt, so that no method is always first."""
        prompt, count = self._prompts[index], len(self._methods)
        decoder = Decoder(self._target, self._tokens[index], self._settings)
        order = [(index + offset) % count for offset in range(count)]
        decoded = {turn: decoder.decode(self._methods[turn], self._listener, self._repeats[index]) for turn in order}
        if any(one.stop == "window" for one in decoded.values()):
            notice(f"The answer to {prompt.origin} stops early, at the end of the model's context window.")
        return [
            Output(
                **vars(decoded[turn]),
                drafter=name,
                prompt_index=index,
                category=prompt.category,
                prompt=prompt.text,
                text=self._target.tokenizer.decode(decoded[turn].token_ids),
            )
            for turn, name in enumerate(self._names)
        ]

    def run_in(self, path: Path, progress: bool) -> Run:
        folder, target = RunFolder(path), self._target
        request = {
            "model": target.checkpoint.identity(),
            "runner": "tuned" if target.is_tuned else "transformers",
            "device": str(target.device),
            "settings": asdict(self._settings),
            "drafters": [{"name": PLAIN} if method is None else identity(method) for method in self._methods],
            "prompts": {"count": len(self._prompts), "digest": digest([[p.text, p.category] for p in self._prompts])},
        }
        require_ours(path, ABOUT)
        with owning(path):
            folder.claim(request, describe_machine(target.device))
            if folder.finished:
                return folder.load()
            try:
                outputs = self._decode_all(folder, progress)
            except KeyboardInterrupt:
                notice(f"Finished prompts are saved. To go on, run the same command with --out {path}")
                raise
            from mtpsim.report.charts import draw_charts

            run = folder.write_records(outputs, summarise(outputs, self._names, self._settings))
            draw_charts(run)
            folder.finish(run)
        return run

    def _decode_all(self, folder: RunFolder, progress: bool) -> list[Output]:
        by_prompt = {index: saved for index in range(len(self._prompts)) if (saved := folder.saved_prompt(index))}
        self.warm_up()
        with progress_bar("Decoding", len(self._prompts), "prompts", progress, done=len(by_prompt)) as bar:
            for index in range(len(self._prompts)):
                if index not in by_prompt:
                    by_prompt[index] = self.decode(index)
                    folder.save_prompt(by_prompt[index])
                    bar.update()
        return [output for index in sorted(by_prompt) for output in by_prompt[index]]
