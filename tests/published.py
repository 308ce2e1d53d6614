"""Tiny random heads in each published format, and a naive drafter for each: no cache, no masks, the whole text anew."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tiny import propose, stock
from torch.nn.functional import silu

from mtpsim import Context, Sampler
from mtpsim.settings import Settings

WIDTH, FFN, HEADS, KV_HEADS, SIZE, VOCABULARY, DRAFTED, THETA, EPS = 72, 40, 4, 2, 10, 45, 30, 300.0, 1e-5
LAYER = {
    **{"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": FFN, "num_hidden_layers": 1},
    **{"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": SIZE, "vocab_size": VOCABULARY},
    **{"rope_theta": THETA, "rms_norm_eps": EPS},
}


def layer_shapes(prefix, inputs=WIDTH, head_norms=False, bias=False):
    sizes = {"q": HEADS * SIZE, "k": KV_HEADS * SIZE, "v": KV_HEADS * SIZE}
    shapes = {f"self_attn.{x}_proj.weight": (size, inputs) for x, size in sizes.items()}
    shapes |= {f"self_attn.{x}_proj.bias": (size,) for x, size in sizes.items() if bias}
    shapes |= {f"self_attn.{x}_norm.weight": (SIZE,) for x in "qk" if head_norms}
    shapes |= {"self_attn.o_proj.weight": (WIDTH, HEADS * SIZE), "mlp.down_proj.weight": (WIDTH, FFN)}
    shapes |= {"mlp.gate_proj.weight": (FFN, WIDTH), "mlp.up_proj.weight": (FFN, WIDTH)}
    shapes |= {"input_layernorm.weight": (WIDTH,), "post_attention_layernorm.weight": (WIDTH,)}
    return {prefix + name: shape for name, shape in shapes.items()}


def eagle3_shapes(prefix, inputs=3, **options):
    shapes = layer_shapes(prefix, 2 * WIDTH, **options) | {f"{prefix}hidden_norm.weight": (WIDTH,)}
    return shapes | {"fc.weight": (WIDTH, inputs * WIDTH), "norm.weight": (WIDTH,), "lm_head.weight": (DRAFTED, WIDTH)}


def eagle_shapes(**options):
    shapes = layer_shapes("layers.0.", **options) | {"fc.weight": (WIDTH, 2 * WIDTH)}
    return {name: shape for name, shape in shapes.items() if "input_layernorm" not in name}


DFLASH = layer_shapes("layers.0.", head_norms=True) | layer_shapes("layers.1.", head_norms=True)
DFLASH |= {"fc.weight": (WIDTH, 2 * WIDTH), "hidden_norm.weight": (WIDTH,), "norm.weight": (WIDTH,)}
QWEN = LAYER | {"model_type": "qwen3", "num_hidden_layers": 2}
SPECULATORS = {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER, "draft_vocab_size": DRAFTED}
IDS = "eagle_aux_hidden_state_layer_ids"
# Each one's config, its tensors' shapes, and what its format means by them on a target of three layers.
FORMS = {
    "eagle3": (
        LAYER | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": DRAFTED},
        eagle3_shapes("midlayer."),
        {"layers": [2, 1, 0]},
    ),
    "eagle3-specforge": (
        LAYER
        | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": DRAFTED, "eagle_config": {IDS: [0, 1, 3]}},
        eagle3_shapes("midlayer.") | {"embed_tokens.weight": (VOCABULARY, WIDTH)},
        {"layers": [0, 1, 3]},
    ),
    "eagle3-speculators": (
        SPECULATORS | {IDS: [1, 2], "norm_before_residual": True, "fc_norm": True, "norm_output": True},
        eagle3_shapes("layers.0.", 2, head_norms=True) | {f"fc_norm.{index}.weight": (WIDTH,) for index in (0, 1)},
        {"layers": [1, 2], "norm_before_residual": True, "norm_output": True},
    ),
    "eagle3-deep": (
        SPECULATORS
        | {IDS: [0, 1, 2], "norm_before_residual": False, "norm_before_fc": True}
        | {"transformer_layer_config": LAYER | {"num_hidden_layers": 2, "sliding_window": 6}},
        eagle3_shapes("layers.0.") | layer_shapes("layers.1.") | {"input_norm.weight": (3 * WIDTH,)},
        {"layers": [0, 1, 2], "window": 6},
    ),
    "eagle": (LAYER, eagle_shapes() | {"fc.bias": (WIDTH,), "embed_tokens.weight": (VOCABULARY, WIDTH)}, {}),
    "eagle-qwen2": (LAYER | {"model_type": "qwen2", "bias": False}, eagle_shapes(bias=True), {}),
    "dflash": (
        QWEN
        | {"block_size": 5, "num_target_layers": 3, "dflash_config": {"mask_token_id": 2, "target_layer_ids": [0, 1]}},
        DFLASH,
        {"layers": [1, 2]},
    ),
    "dflash-speculators": (
        {"speculators_model_type": "dflash", "draft_vocab_size": DRAFTED, "block_size": 5, "mask_token_id": 2}
        | {"transformer_layer_config": QWEN | {"layer_types": ["sliding_attention"] * 2, "sliding_window": 6}}
        | {"aux_hidden_state_layer_ids": [0, 2]},
        DFLASH | {"lm_head.weight": (DRAFTED, WIDTH)},
        {"layers": [0, 2], "window": 6},
    ),
}


def make_published(folder, form, pickled=False):
    config, shapes, _ = FORMS[form]
    generator, folder = torch.Generator().manual_seed(0), Path(folder)
    tensors = {name: ("norm" in name) + 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    if "lm_head.weight" in tensors:
        tokens = torch.randperm(VOCABULARY, generator=generator)[:DRAFTED].sort().values
        tensors |= {"d2t": tokens - torch.arange(DRAFTED), "t2d": torch.isin(torch.arange(VOCABULARY), tokens)}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(tensors, folder / "pytorch_model.bin") if pickled else save_file(tensors, folder / "model.safetensors")
    return str(folder)


def with_tensors(folder, **changes):
    """None removes one."""
    tensors = {name: tensor.clone() for name, tensor in load_file(f"{folder}/model.safetensors").items()} | changes
    save_file(
        {name: part for name, part in tensors.items() if part is not None},
        f"{folder}/model.safetensors",
        {"format": "pt"},
    )
    return folder


def streams(model, tokens):
    """What enters each layer and then the final norm, and the final states."""
    module, last = stock(model), []
    module.get_decoder().norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    *entering, states = module(torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states
    return [stream[0] for stream in (*entering, *last)], states[0]


class Naive:
    def __init__(self, folder, form, model):
        self.w = {
            name.replace("midlayer.", "layers.0."): part
            for name, part in load_file(f"{folder}/model.safetensors").items()
        }
        self.form, self.meaning, self.model, target = form.split("-")[0], FORMS[form][2], model, stock(model)
        self.embedding = self.w.get("embed_tokens.weight", target.get_input_embeddings().weight)
        self.output = self.w.get("lm_head.weight", target.get_output_embeddings().weight)
        self.tokens = torch.arange(len(self.output)) + self.w.get("d2t", 0)

    def norm(self, name, x):
        weight = self.w.get(f"{name}.weight")
        return x if weight is None else weight * x / (x.square().mean(-1, keepdim=True) + EPS).sqrt()

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def layer(self, at, residual, inputs, is_causal=True):
        """The last len(residual) rows of `inputs` attend to all its rows."""

        def heads(x):
            split = self.linear(f"{at}.self_attn.{x}_proj", inputs).view(len(inputs), -1, SIZE)
            if x == "v":
                return split
            low, high = self.norm(f"{at}.self_attn.{x}_norm", split).chunk(2, -1)
            angles = torch.arange(len(inputs))[:, None, None] * THETA ** -(torch.arange(0, SIZE, 2) / SIZE)
            turned = torch.complex(low, high) * torch.polar(torch.ones(()), angles)
            return torch.cat([turned.real, turned.imag], -1)

        (q, k, v), rows = map(heads, "qkv"), []
        for row in range(len(inputs) - len(residual), len(inputs)):
            seen = slice(max(0, row + 1 - self.meaning.get("window", 999)), row + 1 if is_causal else None)
            group = [head // (HEADS // KV_HEADS) for head in range(HEADS)]
            rows.append(
                torch.cat(
                    [(k[seen, kv] @ q[row, h] / SIZE**0.5).softmax(0) @ v[seen, kv] for h, kv in enumerate(group)]
                )
            )
        x = residual + self.linear(f"{at}.self_attn.o_proj", torch.stack(rows))
        y = self.norm(f"{at}.post_attention_layernorm", x)
        return x + self.linear(
            f"{at}.mlp.down_proj", silu(self.linear(f"{at}.mlp.gate_proj", y)) * self.linear(f"{at}.mlp.up_proj", y)
        )

    def logits(self, text, depth):
        """Of each step of a greedy round after `text`."""
        hidden, states = streams(self.model, text[:-1])
        tapped = [
            self.norm(f"fc_norm.{index}", hidden[layer]) for index, layer in enumerate(self.meaning.get("layers", []))
        ]
        features = self.linear("fc", self.norm("input_norm", torch.cat(tapped, 1))) if tapped else states
        if self.form == "dflash":
            context, x = self.norm("hidden_norm", features), self.embedding[[text[-1], 2, 2, 2, 2]]
            for at in ("layers.0", "layers.1"):
                x = self.layer(
                    at, x, torch.cat([context, self.norm(f"{at}.input_layernorm", x)]), "window" in self.meaning
                )
            return (self.norm("norm", x) @ self.output.T)[1 : depth + 1]
        following, rows = list(text[1:]), []
        for _ in range(depth):
            guess, carried = getattr(self, self.form)(features, self.embedding[following])
            rows.append(self.output @ guess[-1])
            features, following = torch.cat([features, carried[-1:]]), [*following, int(self.tokens[rows[-1].argmax()])]
        return torch.stack(rows)

    def eagle(self, features, embeddings):
        x = self.linear("fc", torch.cat([embeddings, features], 1))
        return (self.layer("layers.0", x, x),) * 2

    def eagle3(self, features, embeddings):
        normed = self.norm("layers.0.hidden_norm", features)
        inputs = torch.cat([self.norm("layers.0.input_layernorm", embeddings), normed], 1)
        x = self.layer("layers.0", normed if self.meaning.get("norm_before_residual") else features, inputs)
        if "layers.1.input_layernorm.weight" in self.w:
            x = self.layer("layers.1", x, self.norm("layers.1.input_layernorm", x))
        return self.norm("norm", x), self.norm("norm", x) if self.meaning.get("norm_output") else x


class _Watching(Sampler):
    def draft(self, logits, tokens=None):
        self.rows.append(torch.full((VOCABULARY,), -torch.inf).index_put((torch.tensor(tokens),), torch.tensor(logits)))
        return super().draft(logits, tokens)


def drafted_logits(drafter, model, text, lengths, depth):
    """For a round after each of these lengths of one text: each step's logits, by the target's token."""
    sampler, state = _Watching(Settings(max_new_tokens=1), VOCABULARY, np.random.default_rng(0)), None
    for length in lengths:
        cache, sampler.rows = model.runner.new_cache(99), []
        context = Context(text[:length], model.runner.forward(text[: length - 1], cache, 0).states, cache, 99, model)
        state = state or drafter.new_state(context)
        propose(drafter, state, context, depth, sampler)
        yield torch.stack(sampler.rows)
