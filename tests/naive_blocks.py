"""Tiny random block drafters in each published form, and a naive drafter for them: no cache, and a row at a time."""

import json
from pathlib import Path

import torch
from published import DFLASH, DRAFTED, EPS, HEADS, KV_HEADS, QWEN, SIZE, THETA, VOCABULARY, WIDTH, streams
from safetensors.torch import load_file, save_file
from tiny import stock
from torch.nn.functional import silu

BLOCK = 5
MASK = 2
RANK = 6
GROUPS = 9
TAPS = 3
TOP_K = 7
LAYERS = ("layers.0", "layers.1")


def linear(name, outputs, inputs):
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def markov(drafted=VOCABULARY):
    return {"markov_head.markov_w1.weight": (VOCABULARY, RANK), "markov_head.markov_w2.weight": (drafted, RANK)}


TABLES = {"embed_tokens.weight": (VOCABULARY, WIDTH), "lm_head.weight": (VOCABULARY, WIDTH)}
CONFIDENCE = linear("confidence_head.proj", 1, WIDTH + RANK)
CONVOLUTIONS = {
    f"{layer}.{sublayer}_conv.{part}": shape
    for layer in LAYERS
    for sublayer in ("attention", "mlp")
    for part, shape in {"base_kernel": (2, TAPS, WIDTH), "kernel_projection.weight": (2 * TAPS * GROUPS, WIDTH)}.items()
}
SELECTOR = {f"candidate_selector.{name}_codebook": (VOCABULARY, RANK) for name in ("predecessor", "successor")}
SELECTOR["candidate_selector.hidden_projection.weight"] = (RANK, WIDTH)
GRU = {"prefix_gru.weight_ih_l0": (24, WIDTH), "prefix_gru.weight_hh_l0": (24, 8)}
GRU |= {"embed_proj.0.weight": (RANK, WIDTH + 8), "embed_proj.2.weight": (VOCABULARY, RANK)}
DFLARE = {name: shape for name, shape in DFLASH.items() if name != "fc.weight"} | {"layer_fusion_weights": (2, 2)}
DFLARE |= {f"{layer}.self_attn.{x}_proj_target.weight": (KV_HEADS * SIZE, WIDTH) for layer in LAYERS for x in "kv"}

TAPPED = {"block_size": BLOCK, "mask_token_id": MASK, "target_layer_ids": [0, 1]}
DEEPSPEC = QWEN | TAPPED | {"architectures": ["Qwen3DSparkModel"], "num_target_layers": 3}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
SPECULATORS = {"transformer_layer_config": QWEN, "block_size": BLOCK, "mask_token_id": MASK}
SPECULATORS["aux_hidden_state_layer_ids"] = [1, 2]
SCALED = {"input_embedding_scale": 2.0, "output_multiplier": 0.5, "final_logit_softcapping": 1.5}
# Each one's config, its tensors' shapes, and what its format means by them
FORMS = {
    "dflash-deepspec": (DEEPSPEC | {"markov_rank": 0}, DFLASH | TABLES, {"first": 0}),
    "dflash-mixed": (QWEN | MIXED | {"dflash_config": TAPPED}, DFLASH, {"window": 6, "causal": True}),
    "dspark": (DEEPSPEC | {"markov_rank": RANK}, DFLASH | TABLES | markov() | CONFIDENCE, {"first": 0}),
    "dspark-gated": (
        QWEN | {"dflash_config": TAPPED | {"markov_head_type": "vanilla"}},
        DFLASH | markov() | linear("markov_head.gate_proj", RANK, WIDTH + RANK),
        {"first": 0},
    ),
    "dspark-rnn": (
        SPECULATORS | {"speculators_model_type": "dspark", "draft_vocab_size": DRAFTED, "sample_from_anchor": False},
        DFLASH
        | markov(DRAFTED)
        | linear("markov_head.joint_proj", 3 * RANK, 2 * RANK + WIDTH)
        | linear("confidence_head.proj", 1, WIDTH)
        | {"lm_head.weight": (DRAFTED, WIDTH)},
        {},
    ),
    "dflash2": (
        QWEN | MIXED | {"is_causal": False, "dflash_config": TAPPED | SCALED | {"selector_top_k": TOP_K}},
        DFLASH | CONVOLUTIONS | SELECTOR,
        {"window": 6, **SCALED},
    ),
    "domino": (
        QWEN | {"dflash_config": TAPPED | {"shift_label": True, "pure_draft_prefix_len": 1}},
        DFLASH | GRU,
        {"first": 0},
    ),
    "dflare": (QWEN | {"dflash_config": TAPPED}, DFLARE, {}),
}


def make_block_head(folder, form):
    config, shapes, _ = FORMS[form]
    generator = torch.Generator().manual_seed(0)
    tensors = {name: ("norm" in name) + 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    for name in tensors.keys() & {*markov(), *SELECTOR, *GRU}:
        tensors[name] *= 4  # so that a draft matters to the next
    if config.get("draft_vocab_size"):
        tokens = torch.randperm(VOCABULARY, generator=generator)[:DRAFTED].sort().values
        tensors["d2t"] = tokens - torch.arange(DRAFTED)
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(tensors, f"{folder}/model.safetensors")
    return folder


class NaiveBlocks:
    def __init__(self, folder, form, model):
        target = stock(model)
        self.w = load_file(f"{folder}/model.safetensors")
        self.meaning = FORMS[form][2]
        self.model = model
        self.embedding = self.w.get("embed_tokens.weight", target.get_input_embeddings().weight)
        self.output = self.w.get("lm_head.weight", target.get_output_embeddings().weight)
        self.tokens = torch.arange(len(self.output)) + self.w.get("d2t", 0)

    def norm(self, name, x):
        return self.w[f"{name}.weight"] * x / (x.square().mean(-1, keepdim=True) + EPS).sqrt()

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def convolved(self, name, side, rows, deciding):
        if f"{name}.base_kernel" not in self.w:
            return rows
        added = self.linear(f"{name}.kernel_projection", deciding).view(BLOCK, 2, TAPS, GROUPS)
        group = torch.arange(WIDTH) // (WIDTH // GROUPS)
        out = torch.zeros_like(rows)
        for row in range(BLOCK):
            for tap in range(min(TAPS, row + 1)):
                out[row] += (self.w[f"{name}.base_kernel"][side, tap] + added[row, side, tap, group]) * rows[row - tap]
        return out

    def attention(self, at, context, rows, window):
        def heads(x):
            of_context = f"{at}.{x}_proj_target" if f"{at}.{x}_proj_target.weight" in self.w else f"{at}.{x}_proj"
            both = torch.cat([self.linear(of_context, context), self.linear(f"{at}.{x}_proj", rows)])
            split = both.view(len(both), -1, SIZE)
            if x == "v":
                return split
            angles = torch.arange(len(both))[:, None, None] * THETA ** -(torch.arange(0, SIZE, 2) / SIZE)
            turned = torch.complex(*self.norm(f"{at}.{x}_norm", split).chunk(2, -1)) * torch.exp(1j * angles)
            return torch.cat([turned.real, turned.imag], -1)

        q, k, v = map(heads, "qkv")
        attended = torch.empty(BLOCK, HEADS, SIZE)
        for row, position in enumerate(range(len(context), len(k))):
            end = position + 1 if window and self.meaning.get("causal") else None
            seen = slice(max(0, position + 1 - window) if window else 0, end)
            for head in range(HEADS):
                kv = head // (HEADS // KV_HEADS)
                attended[row, head] = (k[seen, kv] @ q[position, head] / SIZE**0.5).softmax(0) @ v[seen, kv]
        return self.linear(f"{at}.o_proj", attended.flatten(1))

    def block(self, text):
        """The states of the rows that draft."""
        tapped = streams(self.model, text[:-1])[0][1:3]
        x = self.meaning.get("input_embedding_scale", 1) * self.embedding[[text[-1], *[MASK] * (BLOCK - 1)]]
        for index, at in enumerate(LAYERS):
            if "fc.weight" in self.w:
                features = self.linear("fc", torch.cat(tapped, 1))
            else:
                shares = self.w["layer_fusion_weights"][index].softmax(0)
                features = shares[0] * tapped[0] + shares[1] * tapped[1]
            y = self.norm(f"{at}.input_layernorm", x)
            inputs = self.convolved(f"{at}.attention_conv", 0, y, y)
            window = None if index else self.meaning.get("window")
            attended = self.attention(f"{at}.self_attn", self.norm("hidden_norm", features), inputs, window)
            x = x + self.convolved(f"{at}.attention_conv", 1, attended, y)
            y = self.norm(f"{at}.post_attention_layernorm", x)
            inputs = self.convolved(f"{at}.mlp_conv", 0, y, y)
            gated = silu(self.linear(f"{at}.mlp.gate_proj", inputs)) * self.linear(f"{at}.mlp.up_proj", inputs)
            x = x + self.convolved(f"{at}.mlp_conv", 1, self.linear(f"{at}.mlp.down_proj", gated), y)
        return self.norm("norm", x)[self.meaning.get("first", 1) :]

    def logits(self, block, path):
        """Of the draft after `path`, which is the anchor and the drafts so far."""
        w = self.w
        state = block[len(path) - 1]
        logits = self.meaning.get("output_multiplier", 1) * self.output @ state
        if cap := self.meaning.get("final_logit_softcapping"):
            logits = cap * torch.tanh(logits / cap)
        if "markov_head.markov_w1.weight" in w:
            return logits + w["markov_head.markov_w2.weight"] @ self.markov_latent(block, path)
        if "candidate_selector.successor_codebook" in w:
            query = w["candidate_selector.predecessor_codebook"][path[-1]]
            query = query * self.linear("candidate_selector.hidden_projection", state)
            scores = logits + w["candidate_selector.successor_codebook"] @ query
            return scores.masked_fill(logits < logits.sort().values[-TOP_K], -torch.inf)
        if "prefix_gru.weight_ih_l0" in w and len(path) > 1:
            gru = torch.nn.GRU(WIDTH, 8, bias=False).requires_grad_(False)
            gru.load_state_dict({name: w[f"prefix_gru.{name}"] for name in gru.state_dict()})
            both = torch.cat([state, gru(self.embedding[path])[0][-1]])
            return logits + self.linear("embed_proj.2", silu(self.linear("embed_proj.0", both)))
        return logits

    def markov_latent(self, block, path):
        embeddings = self.w["markov_head.markov_w1.weight"][path]
        if "markov_head.gate_proj.weight" in self.w:
            both = torch.cat([block[len(path) - 1], embeddings[-1]])
            return embeddings[-1] * self.linear("markov_head.gate_proj", both).sigmoid()
        if "markov_head.joint_proj.weight" not in self.w:
            return embeddings[-1]
        memory = torch.zeros(RANK)
        for embedding, state in zip(embeddings, block, strict=False):
            gate, candidate, out = self.linear("markov_head.joint_proj", torch.cat([memory, embedding, state])).chunk(3)
            memory = gate.sigmoid() * memory + (1 - gate.sigmoid()) * candidate.tanh()
        return out.tanh()

    def confidence(self, block, path):
        both = torch.cat([block[len(path) - 1], self.w["markov_head.markov_w1.weight"][path[-1]]])
        inputs = self.w["confidence_head.proj.weight"].shape[1]
        return float(self.linear("confidence_head.proj", both[:inputs]).sigmoid())

    def greedy_round(self, text):
        """Each step's logits, the block, and the anchor with the drafts."""
        block = self.block(text)
        path = [text[-1]]
        rows = []
        for _ in block:
            rows.append(self.logits(block, path))
            path.append(int(self.tokens[rows[-1].argmax()]))
        return torch.stack(rows), block, path
