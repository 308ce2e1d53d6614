"""Tiny random models and heads, and the naive decoding that everything is checked against."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from mtpsim import Draft
from mtpsim.drafters.choice import choose_drafters
from mtpsim.engine.drafter import DraftRequest
from mtpsim.heads.base import Design
from mtpsim.heads.medusa.model import MedusaHead
from mtpsim.heads.mtp.block import MtpDesign
from mtpsim.heads.mtp.model import MtpHead
from mtpsim.heads.store import save_head
from mtpsim.policy import DraftPolicy
from mtpsim.prompts.encoding import encode_text

START, END, UNKNOWN = 0, 1, 2
LETTERS = "abcdefghijklmnopqrstuvwxyz .,?:\n0123456789"
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# No size is a multiple of a kernel's block, so padding is always in play.
LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}


def make_model(
    folder, seed=0, letters=LETTERS, dtype=torch.bfloat16, layout="llama", template=TEMPLATE, ends=False, **config
):
    """A random model with a token for each letter. Unless `ends`, greedy decoding never picks its end token."""
    pieces = {piece: token for token, piece in enumerate(["<s>", "</s>", "<unk>", *letters])}
    inner = Tokenizer(models.WordLevel(pieces, unk_token="<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    shape = {"n_embd": 48, "n_layer": 2, "n_head": 4, "initializer_range": 0.15} if layout == "gpt2" else LLAMA
    tokens = {"vocab_size": len(pieces), "bos_token_id": START, "eos_token_id": END, "pad_token_id": None}
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        module = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(layout, **deepcopy({**shape, **tokens, **config}))
        )
        for name, weight in module.named_parameters():
            if "norm" in name or name.endswith("_proj.bias"):
                weight += 0.2 * torch.randn_like(weight)
        if not ends:
            module.get_output_embeddings().weight[END] = 0
    module.to(dtype).save_pretrained(folder)
    return str(folder)


# Every design that `train` can make, as changes to an mtp head.
DESIGNS = {
    "mtp": {},
    "eagle": {"kind": "eagle", "cache": "growing", "inputs": (0, 2)},
    "growing": {"cache": "growing"},
    "frozen": {"cache": "frozen"},
    "blocks": {"blocks": 3, "inputs": (1,)},
    "anew": {"attention_top_k": 5},
    "once": {"attention_top_k": 5, "reuse_indices": True},
    "growing-anew": {"cache": "growing", "attention_top_k": 9},
    "frozen-once": {"cache": "frozen", "attention_top_k": 9, "reuse_indices": True},
    "medusa": {},
}


def make_head(folder, name, model, vocabulary=30):
    """A random head for a model of the LLAMA shape."""
    design, own = {"kind": "mtp", "cache": "target", **DESIGNS[name]}, model.checkpoint.kv_shape[0]
    reads = tuple(dict.fromkeys([(2, own - 1), (0, 0), (2, 0)])) if design["cache"] == "target" else ()
    shape = {"width": 72, "ffn_size": 50, "head_size": 12, "kv_heads": len(reads) or own, "group": 6 // own}
    vocabulary = min(vocabulary, model.tokenizer.size)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        if name == "medusa":
            head = MedusaHead(Design(kind=name, width=72, head_size=12, vocabulary_size=vocabulary, blocks=5))
        else:
            head = MtpHead(MtpDesign(**design, **shape, reads=reads, vocabulary_size=vocabulary))
        for weight in head.parameters():
            weight += 0.15 * torch.randn_like(weight)
        head.key_order[:], head.frequencies[:] = model.rotations[0]
        head.vocabulary.copy_(torch.randperm(model.tokenizer.size)[:vocabulary])
    folder.mkdir(parents=True, exist_ok=True)
    save_head(folder, head, {"target": model.identity})
    return folder


def build_drafters(choices, model, draft_model=None):
    return choose_drafters(choices, model, draft_model)[1]


def stock(model):
    return AutoModelForCausalLM.from_pretrained(model.checkpoint.whole_folder, dtype=torch.float32).requires_grad_(
        False
    )


def naive_greedy(model, prompt, count, raw=False):
    """transformers alone, with no cache: the whole text again for each token."""
    module, tokens, new = stock(model), encode_text(model, prompt, raw=raw), []
    while len(new) < count and END not in new:
        logits = module(torch.tensor([tokens + new]), use_cache=False).logits
        new.append(int(logits[0, -1, : model.tokenizer.size].argmax()))
    return new


class Scripted:
    """Knows the answer. In each round it gets the next number of `right` drafts right, and the rest wrong."""

    name = "scripted"

    def __init__(self, answer, right=(99,)):
        self.answer, self.right = answer, right

    def start(self, context):
        self.prompt_length, self.round = len(context.tokens) - 1, 0

    def propose(self, context, depth, sampler):
        right = self.right[self.round % len(self.right)]
        self.round += 1
        coming = [*self.answer[len(context.tokens) - self.prompt_length :], *[5] * depth][:depth]
        return [Draft(token if i < right else 3 + (token == 3)) for i, token in enumerate(coming)]


def random_logits(seed, *shape):
    return np.random.default_rng(seed).normal(0, 2, shape).astype(np.float32)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Killed(BaseException):
    pass


def kill_at(monkeypatch, owner, name, call):
    real, calls = getattr(owner, name), []

    def dying(*arguments):
        calls.append(1)
        if len(calls) == call:
            raise Killed
        return real(*arguments)

    monkeypatch.setattr(owner, name, dying)


def rounds_of(output):
    """All that a replay can know of each round."""
    return [(tuple(one.tokens), one.proposed, one.rejected) for one in output.rounds]


def edited(folder, file, **changes):
    path = Path(folder, file)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


def with_weights(folder, change):
    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    return str(folder)


def propose(drafter, state, context, depth, sampler, tree=0):
    """One round's drafts for a batch of one."""
    (proposal,) = drafter.propose([DraftRequest(state, context, depth, sampler)], DraftPolicy(depth, tree))
    return proposal
