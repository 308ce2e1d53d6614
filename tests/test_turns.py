"""An earlier answer stands in a later turn as a server would have returned it."""

import json

import pytest
from tiny import END, LETTERS, TEMPLATE, make_model
from transformers import AutoTokenizer

from mtpsim import Model, Prompt, compare
from mtpsim.prompts.reasoning import without_reasoning


@pytest.mark.parametrize(
    ("opened", "answer", "content"),
    [
        ("", "<think>\nhm\n</think>\n\nso", "so"),
        ("<think>\n", "hm</think>so", "so"),
        ("", "hm\n</think>\n\nso", "so"),
        ("<think>\n", "hm, and", ""),
        ("<think>\n\n</think>\n\n", "so", "so"),
        ("", "[THINK]hm[/THINK]so", "so"),
        ("<thought>\n", "hm</thought>so", "so"),
        ("<thought>\n", "hm, and", ""),
        ("", "<seed:think>hm</seed:think>so", "so"),
        ("", "<|channel>thought\nhm<channel|>so", "so"),
        ("<|channel>thought\n", "hm<channel|>so", "so"),
        ("", "<think>\nhm\n</think>\n<answer>\nso\n</answer>", "so"),
        ("", "<|START_THINKING|>hm<|END_THINKING|><|START_RESPONSE|>so<|END_RESPONSE|>", "so"),
        ("", "Here is my thought process: hm Here is my response: so", "so"),
        ("", "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>so", "so"),
        ("", "<|channel|>analysis<|message|>hm, and", ""),
        ("", " to=self<|message|>hm<|eom|><|start|>assistant to=user<|message|>so", "so"),
        ("", "Write <think> and then </think>.", "Write <think> and then </think>."),
    ],
)
def test_each_familys_reasoning_is_left_out(opened, answer, content):
    assert without_reasoning(answer, f"u:why a:{opened}", special_texts=()) == content


def always_answering(folder, answer):
    """A model that always writes these pieces. The marks among them are special tokens."""
    marks = sorted({piece for piece in answer if len(piece) > 1 and not piece.isalpha()})
    words = sorted({piece for piece in answer if len(piece) > 1 and piece.isalpha()})
    make_model(folder, letters=[*LETTERS, *marks, *words], template=TEMPLATE)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(marks, special_tokens=True)
    tokenizer.save_pretrained(folder)
    tokens = [*tokenizer.convert_tokens_to_ids(answer), END]
    bias = [[tokens[: at + 1], 100.0 * 2**at] for at in range(len(tokens))]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END, "sequence_bias": bias}))
    return Model(str(folder))


HARMONY = "<|channel|> analysis <|message|> h <|end|> <|start|> assistant <|channel|> final <|message|> s o"


@pytest.mark.parametrize(
    ("answer", "options", "reply", "said"),
    [
        (HARMONY, {}, "so", None),
        ("[THINK] h [/THINK] s o", {}, "so", None),
        ("[THINK] h [/THINK] s o . n", {"stop": ["o."]}, "s", None),
        ("s o . n", {"stop": ["."], "prefill": "a."}, "a.so", None),
        ("[THINK] h m", {}, "", "end inside their reasoning are empty in later turns: 1"),
        ("<|muse|> h <|said|> s", {}, "hs", "special tokens such as <|muse|>"),
    ],
)
def test_a_later_turn_holds_only_what_a_server_would_return(tmp_path, answer, options, reply, said, caplog):
    model = always_answering(tmp_path / "model", answer.split())
    run = compare([], [Prompt("one", later=("two",), **options)], model=model, turns="all", max_new_tokens=16)
    assert run.outputs[1].rendered_prompt == f"<s>u:one</s>a:{reply}</s>u:two</s>a:"
    assert said in caplog.text if said else "Earlier answers" not in caplog.text
