import codecs
import json
import math
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import Killed, edited, kill_at, make_model

from mtpsim import Model, MtpsimError, Needs
from mtpsim.prompts.encoding import encode_text
from mtpsim.settings import Settings
from mtpsim.targets.base import read_hidden_states
from mtpsim.training.conversation import ANSWERED, GIVEN, READ, Text
from mtpsim.training.corpus import Corpus
from mtpsim.training.documents import BLOCK_CHARACTERS, Block, read_documents
from mtpsim.training.mix import OwnPrompt, weights_of
from mtpsim.training.pool import Pool
from mtpsim.training.scripts import Given, Scripts
from mtpsim.training.vocabulary import common_tokens, reserved_tokens

STORY = "Tides rise at the café twice a day.\n\nThe moon pulls the sea – and so does the sun. " * 3  # noqa: RUF001


@pytest.mark.parametrize("is_dropped", [False, True], ids=["as written", "worked out again"])
def test_the_corpus_holds_the_targets_own_states_and_cache(either_runner, is_dropped):
    scripts = Scripts(either_runner, prompts=[OwnPrompt(encode_text(either_runner, "what is 12, 34?"), "")])
    corpus, runner = Corpus(either_runner, scripts, widest=4), either_runner.runner
    conversations = list(corpus.first(1200))
    if is_dropped:
        for index in range(len(conversations)):
            corpus.drop_states(corpus.text(index, 1))
        conversations = list(corpus.first(1200))
    either_runner.hidden_layers.update(corpus.holds.hidden_layers)
    rounding = 0.12 if either_runner.is_tuned else 0.01  # int8 products, with fewer bits on AVX2; or float16 storage
    assert any("u:what is 12, 34?a:" in either_runner.tokenizer.decode(talk.tokens.tolist()) for talk in conversations)
    for whole in conversations:
        talk = whole.narrowed(Needs(corpus.holds.hidden_layers[::-1], corpus.holds.kv_heads[:0:-1]))
        cache = runner.new_cache(len(talk.tokens))
        states = runner.forward(talk.tokens.tolist(), cache, 0).states
        assert (talk.states - states).norm() < rounding * states.norm()
        for stored, part in ((talk.keys, 0), (talk.values, 1)):
            fresh = torch.stack([cache.read(layer)[part][head] for layer, head in talk.kv_heads], 1)
            assert (stored - fresh).norm() < rounding * fresh.norm()
        hidden = read_hidden_states(cache, talk.holds.hidden_layers)
        assert (talk.hidden - hidden).norm() < rounding * hidden.norm()
        assert talk.roles[0] == GIVEN


def test_a_killed_corpus_keeps_what_it_has_and_writes_nothing_twice(model, monkeypatch):
    kill_at(monkeypatch, Corpus, "_keep", call=6)
    with pytest.raises(Killed):
        list(Corpus(model, widest=4).first(5000))
    kept = {path: path.stat().st_mtime_ns for path in Path("cache").glob("corpora/*/text/[0-9]*")}
    tokens = sum(len(talk.tokens) for talk in Corpus(model, widest=4).first(5000))
    assert (len(kept), kept) == (5, {path: path.stat().st_mtime_ns for path in kept})
    again = Corpus(model)
    assert (sum(len(talk.tokens) for talk in again.first(5000)), again.tokens_written) == (tokens, 0)


@pytest.mark.parametrize("entry", ["text/0", "states-*/0-*"])
def test_a_damaged_entry_is_made_again(model, entry):
    (before,) = Corpus(model).first(1)
    (path,) = Corpus(model).folder.glob(entry)
    path.write_bytes((whole := path.read_bytes())[:50] + bytes(20) + whole[70:])
    (after,) = Corpus(model).first(1)
    assert after.tokens.tolist() == before.tokens.tolist()
    assert (after.states - before.states).norm() < 0.05 * before.states.norm()
    assert path.read_bytes()[50:70] == whole[50:70]


def test_whatever_changes_the_text_gets_a_corpus_of_its_own(tmp_path):
    model = Model(folder := make_model(tmp_path / "model"))
    changes = [{}, {"seed": 1}, {"settings": Settings(max_new_tokens=1, system="be brief")}]
    changes += [{"blocks": [Block(text, None)]} for text in ("one text", "another")]
    names = [Scripts(model, **change).name for change in changes]
    edited(folder, "config.json", rope_parameters={"rope_type": "default", "rope_theta": 9000.0})
    names.append(Scripts(Model(folder)).name)
    Path(folder, "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}\n{% endfor %}so:")
    assert len({*names, Scripts(Model(folder)).name}) == 7


@pytest.mark.parametrize(("mix", "share"), [(None, 20 / 104), ("math=84", 0.5), (" Math = 0", 0)])
@pytest.mark.parametrize("indices", [range(100), range(-100, 0)], ids=["training", "held out"])
def test_even_a_hundred_conversations_follow_the_mix(model, mix, share, indices):
    scripts = Scripts(model, mix=weights_of(mix))
    assert [scripts.script(index).kind for index in indices].count("math") == pytest.approx(100 * share, abs=2)


@pytest.mark.parametrize("copies", [1, 3])
def test_no_prompt_or_passage_is_both_held_out_and_trained_on_whatever_the_seed(model, copies):
    blocks = [Block(f"this is block {number}. " * 20, None) for number in range(40)] * copies
    prompts = [OwnPrompt([5] * n, text) for n in range(1, 41) for text in (f"p {n}", f"P {n}", f" p  {n}")[:copies]]

    def sources(seed, indices):
        scripts = Scripts(model, seed, weights_of("document=999999", True), prompts, blocks)
        parts = [part for index in indices for part in scripts.script(index).parts if isinstance(part, Given)]
        passages = {model.tokenizer.decode(part.tokens).split()[3] for part in parts if part.role == READ}
        return passages | {len(part.tokens) for part in parts if set(part.tokens) == {5}}

    trained, held_out = sources(0, range(600)), sources(1, range(-60, 0))
    assert (len(trained | held_out), len(held_out), trained & held_out) == (80, 8, set())


def kinds_and_prompts(model, mix, count):
    """Of a corpus with 60 prompts on code and 20 on math."""
    prompts = [OwnPrompt([5] * n, str(n), "Code" if n <= 60 else "math, hard") for n in range(1, 81)]
    scripts = Scripts(model, 0, weights_of(mix, False, [prompt.category for prompt in prompts]), prompts)
    row = [scripts.script(index) for index in range(count)]
    answers = Counter(len(script.parts[0].tokens) for script in row if "prompts" in script.kind)
    return Counter(script.kind for script in row), answers


def test_prompts_open_half_of_the_conversations_and_are_answered_once(model):
    assert kinds_and_prompts(model, None, 100)[0]["own prompts"] == pytest.approx(50, abs=1)
    kinds, answers = kinds_and_prompts(model, None, 1000)
    assert (len(answers), set(answers.values())) == (70, {1})
    assert kinds["math"] == pytest.approx(930 * 20 / 104, abs=4)


@pytest.mark.parametrize(
    ("mix", "weights"),
    [
        ("prompts=312", {"own prompts": 312}),
        ("prompts:code=100,prompts:math hard=200", {"prompts:code": 100, "prompts:math hard": 200}),
        ("Prompts:Code=10", {"prompts:code": 10, "prompts:math hard": 104 / 4}),
        ("prompts=0,prompts:code=50", {"prompts:code": 50, "prompts:math hard": 0}),
    ],
)
def test_prompts_with_a_weight_keep_it_and_are_answered_in_turn(model, mix, weights):
    kinds, answers = kinds_and_prompts(model, mix, 1000)
    for kind, weight in weights.items():
        assert kinds[kind] == pytest.approx(1000 * weight / (104 + sum(weights.values())), abs=3)
    on_code = [count for length, count in answers.items() if length <= 60]
    assert max(on_code) - min(on_code) <= 1


@given(st.lists(st.integers(2, 90), min_size=1, max_size=200), st.integers(1, 5), st.integers(100, 3000))
def test_the_pool_gives_each_its_epochs_and_holds_no_more_than_its_size(lengths, epochs, size):
    pool, seen = Pool(size=size, epochs=epochs, seed=0, next_index=0), Counter()
    while pool.due or pool.next_index < len(lengths):
        if pool.has_room and pool.next_index < len(lengths):
            length = lengths[pool.next_index]
            pool.add(Text(pool.next_index, "chat", [3] * length, bytes([GIVEN] + [ANSWERED] * (length - 1))))
        else:
            text, is_last = pool.take()
            seen[text.index] += 1
            assert is_last == (seen[text.index] == epochs)
        assert sum(len(due.text.tokens) for due in pool.due) <= size + 90
    assert seen == dict.fromkeys(range(len(lengths)), epochs)


@pytest.mark.parametrize("batch", [1, 8, 30])
def test_repeats_are_spread_over_the_whole_pool_however_many_a_batch_takes(batch):
    pool, stays = Pool(size=50_000, epochs=4, seed=0, next_index=0), []
    while pool.tokens < 200_000:
        while pool.has_room:
            pool.add(Text(pool.next_index, "chat", [3] * 50, bytes([ANSWERED] * 50)))
        taken = [pool.take() for _ in range(batch) if pool.due]
        stays += [pool.tokens - 50 * text.index for text, is_last in taken if is_last and pool.tokens > 100_000]
    assert sum(stays) / len(stays) == pytest.approx(50_000 * 7 / 8, rel=0.02)  # the middle of the last of four parts


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", codecs.BOM_UTF8 + STORY.replace("\n", "\r\n").encode()),
        ("a.md", STORY.encode("utf-16")),
        ("no suffix", STORY.encode("cp1252")),
        ("a,b.jsonl", json.dumps({"id": 1, "text": STORY}).encode()),
    ],
)
def test_a_document_reads_the_same_however_it_was_saved(name, data):
    Path(name).write_bytes(data)
    assert read_documents(name) == [Block(STORY.strip(), None)]


def test_a_folder_gives_its_text_and_code_and_says_what_it_leaves_out(caplog):
    for name in ("notes/a.txt", "notes/deep/b.py", "notes/c.png", "notes/.git/d.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(STORY, encoding="utf-8")
    assert [block.language for block in read_documents([Path("notes")])] == [None, "python"]
    assert "1 file in notes not named as text or code (first: notes/c.png)" in caplog.text


@pytest.mark.parametrize("unit", ["A word.\n\n", "word ", "字"])
def test_a_long_document_is_cut_into_blocks_and_nothing_is_lost(unit):
    Path("a.txt").write_text(text := unit * (30_000 // len(unit)), encoding="utf-8")
    blocks = [block.text for block in read_documents("a.txt")]
    assert len(blocks) == math.ceil(len(text) / BLOCK_CHARACTERS)
    assert "".join("".join(blocks).split()) == "".join(text.split())


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"%PDF-1.7 " + STORY.encode(), "not plain text"), (b"a\0\1" * 99, "not plain"), (b"", "no document")],
)
def test_what_is_no_document_is_refused(data, cause):
    Path("a").write_bytes(data)
    with pytest.raises(MtpsimError, match=cause):
        read_documents("a")


def test_the_vocabulary_has_some_of_every_script_however_rare(tmp_path):
    tokenizer = Model(make_model(tmp_path / "model", letters="abcdefghijklmnopqrstuvwxyzжзи中文λμ")).tokenizer
    counts = torch.zeros(tokenizer.size, dtype=torch.long).index_fill(0, torch.tensor(tokenizer.encode("zyx")), 9)
    chosen = common_tokens(counts, 24, reserved_tokens(tokenizer, 24)).tolist()
    assert (len(set(chosen)), tokenizer.decode(chosen[:3]), tokenizer.decode(chosen[-3:])) == (24, "xyz", "ж中λ")


@pytest.mark.parametrize(("tokens", "kept"), [(1000, True), (10**7, False)])
def test_a_long_text_renews_a_continued_heads_vocabulary_and_a_short_one_adds_to_it(tokens, kept):
    counts = torch.zeros(400, dtype=torch.long)
    counts[200] = 0.9 * tokens
    counts[201:] = 0.1 * tokens / 199  # each is rare, as most of a vocabulary is
    chosen = common_tokens(counts, 200, [], earlier=torch.arange(200)).tolist()
    assert 200 in chosen
    assert (100 in chosen) == kept
