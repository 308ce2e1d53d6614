"""The MTP layer inside a target's own checkpoint: two normed inputs, a projection, a layer of its kind and a norm."""

import re
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mtpsim.engine.drafter import BEFORE_FINAL_NORM, Context, Needs
from mtpsim.errors import MtpsimError, notice
from mtpsim.heads.published.autoregressive import Autoregressive, HeadCache
from mtpsim.heads.published.base import Reading
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.hf.masks import additive_mask
from mtpsim.targets.hf.modules import cache_argument, load_from_tensors, watch_indexer
from mtpsim.targets.model import Model
from mtpsim.targets.support import INDEXED


class Layout(NamedTuple):
    """Where a family keeps each part. In `prefix`, {layers} is the number of the target's own layers."""

    prefix: str
    layer: str
    token_norm: str
    state_norm: str
    projection: str
    norm: str
    state_first: bool = False
    before_final_norm: bool = False


LAYOUTS = (
    Layout(r"model\.(?:language_model\.)?layers\.{layers}\.", "", "enorm", "hnorm", "eh_proj", "shared_head.norm"),
    Layout(r"(?:model\.)?mtp\.", "layers.0.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
    Layout(
        r"model\.mtp_layers\.0\.",
        "",
        "token_layernorm",
        "hidden_layernorm",
        "input_proj",
        "final_layernorm",
        state_first=True,
        before_final_norm=True,
    ),
)
OWN_TABLES = {"embed_tokens.weight": "embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


def find_layout(checkpoint: Checkpoint) -> tuple[Layout, str] | None:
    """With the prefix of its tensors."""
    for layout in LAYOUTS:
        pattern = re.compile(layout.prefix.format(layers=checkpoint.config.num_hidden_layers))
        if found := next(filter(None, map(pattern.match, checkpoint.dtypes)), None):
            return layout, found[0]
    return None


def _one_layer(config: Any) -> Any:
    """The target's config, cut down to one layer like its last that attends to everything, with no vocabulary."""
    values, layers = config.to_dict(), config.num_hidden_layers
    values = {
        key: value[-1:] if isinstance(value, list) and len(value) == layers and key.endswith("_types") else value
        for key, value in values.items()
    }
    values |= {
        "num_hidden_layers": 1,
        "vocab_size": 1,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    changes = {
        "layer_types": [INDEXED if INDEXED in (values.get("layer_types") or ()) else "full_attention"],
        "indexer_types": ["full"],
        "first_k_dense_replace": 0,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }
    return type(config).from_dict(deepcopy(values | {key: value for key, value in changes.items() if key in values}))


class Native(Autoregressive):
    kind = "native"

    def __init__(self, target: Model) -> None:
        from transformers.models.auto.modeling_auto import MODEL_MAPPING

        super().__init__(f"the MTP layer of {target.name}", target)
        checkpoint = target.checkpoint
        if not (found := find_layout(checkpoint)):
            raise MtpsimError(f"{target.name} stores no MTP layer of a known layout; give another drafter than native")
        (layout, prefix), config = found, _one_layer(checkpoint.config)
        if (count := max(getattr(config, key, None) or 1 for key in COUNTS)) > 1:
            notice(f"{target.name} has {count} MTP layers. `native` takes every step with the first.")
        self._is_sparse = INDEXED in (getattr(config, "layer_types", None) or ())
        self.drafts_trees = self.runs_many_rounds = not self._is_sparse  # an indexer takes no mask of ours
        self.reading = {
            "state_first": layout.state_first,
            "before_final_norm": layout.before_final_norm,
            "norm_output": True,
        }
        if self._is_sparse:
            self.reading["share_indices"] = bool(getattr(config, "index_share_for_mtp_iteration", False))
        if layout.before_final_norm:
            self.doubtful = ["before_final_norm"]
        elif "glm4" in config.model_type:
            self.doubtful = ["norm_output"]

        stored = {
            key.removeprefix(prefix): checkpoint.tensor(key) for key in checkpoint.dtypes if key.startswith(prefix)
        }
        parts = {
            f"{getattr(layout, part)}.weight": f"{part}.weight" for part in ("token_norm", "state_norm", "projection")
        }
        own = {name: stored.pop(key) for key, name in (parts | OWN_TABLES).items() if key in stored}
        inner = {"norm.weight": stored.pop(key)} if (key := f"{layout.norm}.weight") in stored else {}
        inner |= {
            f"layers.0.{key.removeprefix(layout.layer)}": tensor
            for key, tensor in stored.items()
            if key.startswith(layout.layer)
        }
        inner["embed_tokens.weight"] = torch.zeros(1, width := config.hidden_size)
        decoder = load_from_tensors(self.name, MODEL_MAPPING[type(config)], config, inner, target.dtype)
        with torch.device("meta"):
            self.token_norm, self.state_norm = (type(decoder.norm)(width, eps=config.rms_norm_eps) for _ in range(2))
            self.projection, size = nn.Linear(2 * width, width, bias=False), checkpoint.config.vocab_size
            self.embed_tokens = nn.Embedding(size, width) if "embed_tokens.weight" in own else None
            self.lm_head = nn.Linear(width, size, bias=False) if "lm_head.weight" in own else None
        self.take(own)
        self.decoder, self._cache_argument, self._latest = decoder, cache_argument(decoder), dict[str, Tensor]()
        decoder.norm.register_forward_pre_hook(lambda _, inputs: self._latest.update(stream=inputs[0][0]))
        if self._is_sparse:
            watch_indexer(target.name, decoder.layers[0].self_attn.indexer, self._choose)

    def needs(self, reading: Reading) -> Needs:
        return Needs([BEFORE_FINAL_NORM] if reading["before_final_norm"] else [])

    def load(self) -> None:
        """transformers has given the layer its dtypes, and keeps some parts of it in float32."""
        for part in (self.token_norm, self.state_norm, self.projection, self.embed_tokens, self.lm_head):
            if part is not None:
                part.to(self.target.dtype)
        self.to(self.target.device).eval().requires_grad_(False)

    def logits(self, guesses: Tensor) -> Tensor:
        return super().logits(guesses) if self.lm_head is None else self.lm_head.forward(guesses).float()

    def new_cache(self) -> HeadCache:
        from transformers import DynamicCache

        return self._empty_cache(DynamicCache(config=self.decoder.config if self._is_sparse else None))

    def features(self, context: Context, first: int, end: int) -> Tensor:
        self._latest.pop("indices", None)
        states = context.hidden_states(BEFORE_FINAL_NORM if self.reading["before_final_norm"] else -1)
        return states[first:end].to(self.target.dtype)

    def run(self, cache: HeadCache, features: Tensor, embeddings: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        pair = [self.token_norm(embeddings), self.state_norm(features)]
        inputs = self.projection(torch.cat(pair[::-1] if self.reading["state_first"] else pair, 1))
        guesses = self.decoder(
            inputs_embeds=inputs[None],
            attention_mask=None if self._is_sparse else additive_mask(visible, inputs.dtype),
            position_ids=cache.positions[None, -len(inputs) :],
            use_cache=True,
            **{self._cache_argument: cache.layers},
        ).last_hidden_state[0]
        return guesses, guesses if self.reading["norm_output"] else self._latest["stream"]

    def _choose(self, chosen: Tensor) -> Tensor:
        """With shared indices, a round's later steps attend to the positions that its first step chose."""
        if self.reading["share_indices"] and "indices" in self._latest:
            return self._latest["indices"]
        self._latest["indices"] = chosen[:, -1:]
        return chosen
