"""How far `score` agrees with decoding, what it refuses, and how its memory grows.

    python -m experiments.scoring.score_accuracy FOLDER > experiments/scoring/results/score_accuracy.json

With --server LLAMA_SERVER and --source LLAMA_CPP_SOURCE, it also scores the answers of a llama-server. The source is
needed for its convert_hf_to_gguf.py. After a kill, the same command goes on.
"""

import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import typer

import mtpsim
from experiments.engines.llama_server import converted, serving
from experiments.resumable import once
from mtpsim import Model, Output, Prompt, Run
from mtpsim.machine import describe_machine
from mtpsim.prompts.public_sets import fetch_public_set
from mtpsim.prompts.sources import gather_prompts
from mtpsim.results.intervals import by_prompt, paired_interval
from mtpsim.results.schema import known
from mtpsim.settings import DEFAULT_DRAFT_MODEL

TOKENS = 96
DEPTH = 5
TEMPERATURE = 0.7
SERVED_PROMPTS = 24
SERVED_TOKENS = 64
SEEDS = 3  # of replay's coins
FEW_ROWS = 20
# A process starts with its parent's peak, so a small one stands between.
PEAK_OF_COMMAND = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
Figures = dict[str, Any]


def as_log(outputs: Iterable[Output]) -> list[Figures]:
    """As OpenAI's chat API has them: text alone, with no token ids and no temperature."""
    return [
        {
            "request": {"messages": [{"role": "user", "content": output.prompt}], "max_tokens": TOKENS},
            "response": {
                "choices": [
                    {
                        "message": {"role": "assistant", "content": output.text},
                        "finish_reason": "stop" if output.stop == "end" else "length",
                    }
                ]
            },
        }
        for output in outputs
    ]


def length_of(run: Run) -> float:
    return known(run.rows[-1].acceptance_length)


def at_depth(run: Run) -> list[Output]:
    return [output for output in run.outputs if output.depth == DEPTH]


class Experiment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = Model()
        # The built-in prompts that have no passage, so that the time goes to answers.
        self.prompts: list[Prompt] = [prompt for prompt in gather_prompts(None, 60) if len(prompt.text) < 330]

    def score(self, answers: Any, name: str, drafter: str = "mtp", **options: Any) -> Run:
        usual: Figures = {"depths": DEPTH, "timing": False, "out": self.folder / name}
        return mtpsim.score(answers, drafter, model=self.model, **usual | options)

    def swept(self) -> Run:
        options: Figures = {"depths": "1-8", "max_new_tokens": TOKENS, "out": self.folder / "swept"}
        return mtpsim.sweep("mtp", self.prompts, model=self.model, **options)

    def live(self) -> Run:
        options: Figures = {"depth": DEPTH, "max_new_tokens": TOKENS, "batch": 8, "out": self.folder / "live"}
        return mtpsim.compare("mtp", self.prompts, model=self.model, temperature=TEMPERATURE, **options)

    def greedy(self) -> Figures:
        swept = self.swept()
        from_text = self.score(as_log(at_depth(swept)), "text", depths="1-8")
        from_ids = self.score(swept, "ids", depths="1-8")

        def same_rounds(run: Run) -> int:
            rounds = ([[one.tokens for one in output.rounds] for output in each.outputs] for each in (swept, run))
            return sum(ours == theirs for ours, theirs in zip(*rounds, strict=True))

        usual = [self.model.tokenizer.encode(output.text) for output in at_depth(swept)]
        written = [output.token_ids[: -1 if output.stop == "end" else None] for output in at_depth(swept)]
        pairs = zip(swept.rows, from_text.rows, strict=True)
        return {
            "answers": len(self.prompts),
            "answers_in_unusual_tokens": sum(ours != theirs for ours, theirs in zip(usual, written, strict=True)),
            "outputs": len(swept.outputs),
            "same_rounds_from_token_ids": same_rounds(from_ids),
            "same_rounds_from_text": same_rounds(from_text),
            "acceptance_length": [
                {"depth": theirs.depth, "sweep": theirs.acceptance_length, "from_text": ours.acceptance_length}
                for theirs, ours in pairs
                if theirs.depth
            ],
        }

    def sampled(self) -> Figures:
        """Live decoding with the drafter wrote the very text that is scored."""
        live = self.live()
        log = as_log(at_depth(live))
        runs = [self.score(log, f"sampled-{seed}", temperature=TEMPERATURE, seed=seed) for seed in range(SEEDS)]
        sums = [
            by_prompt((output.prompt, len(output.token_ids) - 1, len(output.rounds)) for output in outputs)
            for outputs in ([output for run in runs for output in at_depth(run)], at_depth(live))
        ]
        return {
            "answers": len(log),
            "live": length_of(live),
            "scored": fmean(map(length_of, runs)),
            "scored_by_seed": list(map(length_of, runs)),
            "difference_ci95": paired_interval(*sums),
            "text": runs[0].summary["scoring"]["text"],
        }

    def refusals(self, spec_bench: Path | None) -> Figures:
        lines = (spec_bench.read_bytes() if spec_bench else fetch_public_set("spec-bench")).splitlines()
        gsm8k = [row for row in map(json.loads, lines) if row["category"] == "math_reasoning"][:FEW_ROWS]
        by_people = [{"question": row["turns"][0], "answer": row["reference"][0]} for row in gsm8k]
        greedy = as_log(at_depth(self.swept()))
        sampled = as_log(at_depth(self.live()))
        cases: dict[str, tuple[list[Figures], Figures]] = {
            "people's answers to GSM8K": (by_people, {}),
            "the same, as sampled at 1": (by_people, {"temperature": 1}),
            "sampled at 0.7, as greedy": (sampled, {}),
            "greedy, as sampled at 0.7": (greedy, {"temperature": TEMPERATURE}),
            "greedy, under another system message": (greedy, {"system": "You are a terse assistant for a bank."}),
            "36 greedy and 4 sampled, as greedy": (greedy[:36] + sampled[36:], {}),
        }
        said = {}
        for number, (name, (rows, options)) in enumerate(cases.items()):
            try:
                self.score(rows, f"refused-{number}", **options)
                said[name] = "passed"
            except mtpsim.MtpsimError as error:
                said[name] = str(error).replace(str(self.folder), "FOLDER")
        return said

    def served(self, program: Path, source: Path) -> Figures:
        target = converted(source, self.model.checkpoint.whole_folder, self.folder / "target.gguf", precision="q8_0")
        files = Model(DEFAULT_DRAFT_MODEL).checkpoint.whole_folder
        draft = converted(source, files, self.folder / "draft.gguf", precision="f16")
        flags = ["-m", target, "-md", draft, "-c", 1024, "-t", 1, "--metrics"]
        flags += ["--spec-type", "draft-simple", "--spec-draft-n-max", DEPTH, "--spec-draft-p-min", 0]
        out = self.folder / "served"
        if not (out / "summary.json").exists():
            with serving(program, flags, self.folder / "server.log") as address:
                mtpsim.measure(
                    address, self.prompts[:SERVED_PROMPTS], depth=DEPTH, max_new_tokens=SERVED_TOKENS, out=out
                )
        served = mtpsim.load_run(out)
        scored = self.score(served, "scored-served", "draft")
        return {
            "llama_server": served.about["request"]["version"],
            "answers": SERVED_PROMPTS,
            "server": length_of(served),
            "scored": length_of(scored),
            "text": scored.summary["scoring"]["text"],
        }

    def memory(self) -> Figures:
        """Each answer is cut at ten lengths, so that every row needs its own record."""
        outputs = at_depth(self.swept())[:FEW_ROWS]
        peaks = {}
        for cuts in (1, 10):
            rows = [
                {"prompt": output.prompt, "token_ids": output.token_ids[: max(1, len(output.token_ids) - cuts - cut)]}
                for output in outputs
                for cut in range(cuts)
            ]
            log = self.folder / f"rows-{len(rows)}.jsonl"
            log.write_text("".join(json.dumps(row) + "\n" for row in rows))
            flags = ["--drafters", "mtp", "--depths", "1-8", "--no-timing", "--out", str(log.with_suffix(""))]
            command = [sys.executable, "-m", "mtpsim", "score", str(log), *flags]
            peak = subprocess.check_output([sys.executable, "-c", PEAK_OF_COMMAND, *command])
            peaks[str(len(rows))] = int(peak) // 1024
        return {"peak_mib_by_rows": peaks}


def main(folder: Path, server: Path | None = None, source: Path | None = None, spec_bench: Path | None = None) -> None:
    """--spec-bench is a copy of its question.jsonl, or of a part, which has people's answers to GSM8K."""
    folder.mkdir(parents=True, exist_ok=True)
    experiment = Experiment(folder)
    results = {
        "format": 1,
        "model": experiment.model.name,
        "machine": describe_machine(experiment.model.device),
        "greedy": once(folder / "greedy.json", experiment.greedy),
        "sampled": once(folder / "sampled.json", experiment.sampled),
        "refusals": once(folder / "refusals.json", lambda: experiment.refusals(spec_bench)),
        "memory": once(folder / "memory.json", experiment.memory),
    }
    if server and source:
        results["served"] = once(folder / "served.json", lambda: experiment.served(server, source))
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    typer.run(main)
