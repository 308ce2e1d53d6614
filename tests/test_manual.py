"""The manual's own commands, run on tiny models, and its links."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
from published import make_published
from stand_ins import stand_in
from test_importing import vllm
from tiny import make_head, make_model

import mtpsim
from experiments.acceptance.pages import BLOCK, commands_in

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "experiments/README.md"]
HOW_TO = sorted(path.name for path in ROOT.glob("docs/your-*.md"))
PROMPTS = ["3302", "0010"]  # a stand-in server reads a prompt as its rounds' accepted drafts
TOKENS = 8
# These come after a command's own flags, and so override them.
SHORT = ["--prompts", "mine.jsonl", "--max-new-tokens", TOKENS]
SHRUNK = {
    "generate": ["--max-new-tokens", TOKENS],
    "compare": SHORT,
    "sweep": SHORT,
    "check": [*SHORT, "--samples", 16],
    "train": ["--tokens", 2000, "--epochs", 1],
}
OPENS_A_MODEL = ("generate", "compare", "sweep", "score", "check", "train")


@pytest.fixture
def follow(cli, model, small_folder, monkeypatch):
    """Does what a page says, in order. Tiny models stand for the default ones, and for the reader's own."""
    shipped = Path("shipped").absolute()
    for kind in ("mtp", "eagle"):
        make_head(shipped / kind, kind, model)
    monkeypatch.setattr("mtpsim.drafters.choice.SHIPPED", shipped)
    monkeypatch.setattr("mtpsim.drafters.draft_model.DEFAULT_DRAFT_MODEL", small_folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    make_published(Path("my/head"), "eagle3")
    Path("mine.jsonl").write_text("".join(f'{{"prompt": "{prompt}"}}\n' for prompt in PROMPTS))
    defaults = {command: ["--model", model.name] for command in OPENS_A_MODEL}
    defaults["report"] = ["--formats", "png", "--figures", "acceptance_length"]

    def run(words, stand_for, more):
        program, command, *arguments = (stand_for.get(word, word) for word in words)
        if program == "mtpsim":
            status, _, errors = cli(
                command, *defaults.get(command, []), *arguments, *SHRUNK.get(command, []), *more.get(command, [])
            )
            assert not status, f"{' '.join(words)}: {errors}"
        elif command != "-c":
            monkeypatch.setattr(sys, "argv", [command, model.name])
            runpy.run_path(command, run_name="__main__")
        elif file := re.match(r"# (\w+\.py)\n", arguments[0]):
            Path(file[1]).write_text(arguments[0])
        else:
            exec(arguments[0], {})

    def follow_page(name, stand_for=(), **more):
        page = (ROOT / name).read_text(encoding="utf-8")
        commands = [words for block in BLOCK.finditer(page) for words in commands_in(block)]
        assert commands
        for words in commands:
            run(words, {"my/model": model.name, **dict(stand_for)}, more)
        for written in re.findall(r"`((?:runs|projected)/[\w/]+\.\w+)`", page):
            assert Path(written).exists()

    return follow_page


def test_every_how_to_page_has_a_test_here():
    assert HOW_TO == ["your-batch-size.md", "your-logs.md", "your-model.md", "your-server.md"]


def test_the_readme(follow, no_charts):
    follow("README.md")


def test_the_tutorial(follow, no_charts):
    follow("docs/tutorial.md")
    assert mtpsim.load_run("runs/log").summary["scoring"]["answers"] == len(PROMPTS)


def test_your_model(follow, no_charts):
    follow("docs/your-model.md", {"my/fine-tuned": make_model(Path("fine-tuned"), seed=2)})
    assert Path("served/model.safetensors").exists()


def test_your_logs(follow, no_charts, model):
    answers = [mtpsim.generate(prompt, "plain", model=model, max_new_tokens=TOKENS) for prompt in PROMPTS]
    for name in ("answers.jsonl", "yesterday.jsonl"):
        Path(name).write_text("\n".join(json.dumps({"prompt": one.prompt, "response": one.text}) for one in answers))
    follow("docs/your-logs.md")


def test_your_server(follow, no_charts):
    """No model wrote a stand-in's answers, so they fail the test of their text, and are kept."""
    Path("vllm.log").write_text(vllm(10, [6, 4, 3]))
    with stand_in("vllm") as server, stand_in("vllm", drafts=False) as baseline:
        addresses = {"http://localhost:8000": server.url, "http://localhost:8001": baseline.url}
        follow("docs/your-server.md", addresses, score=["--unfit", "keep"])
    assert mtpsim.load_run("runs/served").results[0]["acceptance_length"] == 1 + 9 / 8


def test_your_batch_size(follow):
    follow("docs/your-batch-size.md")


def test_your_own_idea(follow, no_charts):
    follow("docs/extending.md")


def anchors_in(page):
    """As GitHub makes them from headings."""
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    broken = []
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_in(target)):
            broken.append(link)
    assert not broken


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


def test_the_index_of_experiments_has_every_script():
    index = (ROOT / "experiments/README.md").read_text(encoding="utf-8")
    scripts = [path for path in ROOT.glob("experiments/*/*.py") if '"__main__"' in path.read_text(encoding="utf-8")]
    assert not [path.name for path in scripts if f"({path.parent.name}/{path.name})" not in index]


def test_every_page_that_the_source_names_exists():
    sources = [path for folder in ("mtpsim", "experiments") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8"))}
    assert not [name for name in named if not (ROOT / name).exists()]
