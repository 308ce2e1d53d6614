"""The MTP layers that families of models keep in their own checkpoints."""

import re
from collections.abc import Collection
from copy import deepcopy
from typing import Any, NamedTuple

import torch

from mtpsim.errors import MtpsimError, notice
from mtpsim.heads.formats.base import EMBEDDINGS, OUTPUT, Convention, Loader
from mtpsim.heads.native import NativeDesign, NativeHead, NativeLayer
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.hf.modules import load_from_tensors
from mtpsim.targets.layerwise.model import LayerwiseModel
from mtpsim.targets.layerwise.mtp_layer import load_leaving_experts
from mtpsim.targets.layerwise.stack import CHUNK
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

    @property
    def parts(self) -> list[str]:
        return [f"{part}.weight" for part in (self.token_norm, self.state_norm, self.projection, self.norm)]


AFTER_THE_LAST = r"model\.(?:language_model\.)?layers\.{layers}\."
LAYOUTS = (
    Layout(AFTER_THE_LAST, "", "enorm", "hnorm", "eh_proj", "shared_head.norm"),
    Layout(AFTER_THE_LAST, "", "enorm", "hnorm", "eh_proj", "final_layernorm"),  # Hy3
    Layout(r"model\.mtp\.layers\.0\.", "", "enorm", "hnorm", "eh_proj", "final_layernorm"),  # MiMo-V2
    # ERNIE-4.5, which shares the target's final norm
    Layout(r"model\.(?=mtp_)", "mtp_block.0.", "mtp_emb_norm.0", "mtp_hidden_norm.0", "mtp_linear_proj.0", "norm"),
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
OWN_TABLES = {"embed_tokens.weight": EMBEDDINGS, "shared_head.head.weight": OUTPUT}
COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
RENAMED = {"pre_mlp_layernorm.weight": "post_attention_layernorm.weight"}  # within MiMo-V2's layer
FURTHER_LAYER = re.compile(r"mtp\w*(\.layers)?\.[1-9]")
SLIDING = "sliding_attention"
# The families whose layer is built as their engines build it, by the start of `model_type`
KNOWN = (
    "deepseek_v3",
    "kimi_k2",
    "glm4_moe",
    "glm_moe_dsa",
    "qwen2",
    "qwen3_next",
    "qwen3_5",
    "hy_v3",
    "exaone",
    "ernie4_5_moe",
    "mimo_v2_flash",
)
# What engines do not agree on
DOUBTFUL = {"qwen2": ["before_final_norm"], "mimo_v2_flash": ["before_final_norm"], "glm4": ["norm_output"]}


def find_layout(checkpoint: Checkpoint) -> tuple[Layout, str] | None:
    """The one that has the most of its parts there, with the prefix of its tensors."""
    parts_found = {}
    for layout in LAYOUTS:
        pattern = re.compile(layout.prefix.format(layers=checkpoint.config.num_hidden_layers))
        if found := next(filter(None, map(pattern.match, checkpoint.dtypes)), None):
            parts_found[layout, found[0]] = sum(found[0] + part in checkpoint.dtypes for part in layout.parts)
    return max(parts_found, key=parts_found.__getitem__) if max(parts_found.values(), default=0) > 1 else None


def _window(config: Any) -> int | None:
    """That of the MTP layer. In most families it attends to everything."""
    if config.model_type == "mimo_v2_flash":
        return int(config.sliding_window)
    kinds = getattr(config, "mtp_layer_types", None) or getattr(config, "layer_types", None) or [None]
    if not config.model_type.startswith("exaone") or kinds[0] != SLIDING:
        return None
    return int((getattr(config, "mtp_sliding_windows", None) or [config.sliding_window])[0])


def _one_layer(checkpoint: Checkpoint, stored: Collection[str]) -> Any:
    """The target's config, cut down to its MTP layer, with no vocabulary. Its `stored` tensors tell of any experts."""
    config = checkpoint.config
    is_dense = not any(".experts." in name for name in stored)
    attention = SLIDING if _window(config) else "full_attention"
    values = config.to_dict()
    layers = config.num_hidden_layers
    values = {
        key: value[-1:] if isinstance(value, list) and len(value) == layers and key.endswith("_types") else value
        for key, value in values.items()
    }
    values |= {
        "num_hidden_layers": 1,
        "vocab_size": 1,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    }
    changes: dict[str, Any] = {
        "layer_types": [INDEXED if INDEXED in (values.get("layer_types") or ()) else attention],
        "indexer_types": ["full"],
        "mlp_layer_types": ["dense" if is_dense else "sparse"],
        "first_k_dense_replace": int(is_dense),
        "decoder_sparse_step": 1,
        "mlp_only_layers": [0] if is_dense else [],
        "moe_layer_start_index": int(is_dense),
        "moe_layer_interval": 1,
    }
    if config.model_type == "exaone_moe" and attention != SLIDING:  # unlike its other full layers, this one is rotated
        changes["sliding_window"] = None
    if checkpoint.quantisation:  # a multimodal model states it outside its text config
        values["quantization_config"] = checkpoint.quantisation
    return type(config).from_dict(deepcopy(values | {key: value for key, value in changes.items() if key in values}))


class NativeLoader(Loader):
    """transformers loads the layer itself, and keeps some parts of it in float32. `tensors` has the rest."""

    kind = "native"

    def __init__(self, target: Model) -> None:
        from transformers.models.auto.modeling_auto import MODEL_MAPPING

        super().__init__(f"the MTP layer of {target.name}", target)
        checkpoint = target.checkpoint
        family = checkpoint.config.model_type
        if not (found := find_layout(checkpoint)):
            cause = f"has an MTP layer, but that of {family} is not supported"
            cause = cause if checkpoint.has_mtp_layer else "stores no MTP layer"
            raise MtpsimError(f"{target.name} {cause}; give another drafter than native")
        layout, prefix = found
        around, inside = self._stored_keys(layout, prefix)
        config = _one_layer(checkpoint, inside)
        if not family.startswith(KNOWN):
            notice(
                f"The MTP layer of {family} is not a known one. `native` builds it as a layer of the target that "
                "attends to everything, which an engine may not do."
            )
        if (count := max(getattr(config, key, None) or 1 for key in COUNTS)) > 1:
            notice(f"{target.name} has {count} MTP layers. `native` takes every step with the first.")
        self._is_sparse = INDEXED in (getattr(config, "layer_types", None) or ())
        self.stated = Convention(
            state_first=layout.state_first,
            before_final_norm=layout.before_final_norm,
            norm_output=True,
            share_indices=bool(getattr(config, "index_share_for_mtp_iteration", False)) if self._is_sparse else None,
        )
        self.doubtful = [field for start, fields in DOUBTFUL.items() if family.startswith(start) for field in fields]

        width = config.hidden_size
        decoder_class = MODEL_MAPPING[type(config)]
        self._rounds_at_once = None
        if isinstance(target, LayerwiseModel):
            decoder = load_leaving_experts(target.runner, decoder_class, config, inside)
            self._rounds_at_once = CHUNK
        else:
            tensors = {name: checkpoint.tensor(key) for name, key in inside.items()}
            tensors["embed_tokens.weight"] = torch.zeros(1, width)
            decoder = load_from_tensors(self.name, decoder_class, config, tensors, target.dtype)
        self._layer = NativeLayer(decoder, self._is_sparse, target.name)
        shapes = {
            "layer.token_norm.weight": [width],
            "layer.state_norm.weight": [width],
            "layer.projection.weight": [width, 2 * width],
        }
        shapes |= {name: [checkpoint.config.vocab_size, width] for name in OWN_TABLES.values() if name in around}
        self.take({name: checkpoint.tensor(key) for name, key in around.items()}, shapes, spare=())

    def _stored_keys(self, layout: Layout, prefix: str) -> tuple[dict[str, str], dict[str, str]]:
        """The checkpoint's key for each tensor around the decoder layer, and for each inside it."""
        token_norm, state_norm, projection, norm = layout.parts
        renamed = OWN_TABLES | {
            token_norm: "layer.token_norm.weight",
            state_norm: "layer.state_norm.weight",
            projection: "layer.projection.weight",
        }
        around = {}
        inside = {}
        for key in (key for key in self.target.checkpoint.dtypes if key.startswith(prefix)):
            name = key.removeprefix(prefix)
            if name in renamed:
                around[renamed[name]] = key
            elif name == norm:
                inside["norm.weight"] = key
            elif name.startswith(layout.layer):
                name = name.removeprefix(layout.layer)
                inside[f"layers.0.{RENAMED.get(name, name)}"] = key
            elif "mtp" in key and not FURTHER_LAYER.search(key):
                around[key] = key  # `take` refuses it
        return around, inside

    def outline(self, convention: Convention) -> NativeHead:
        design = NativeDesign(
            **self.design_fields(self.last_stream_if(convention.before_final_norm)),
            state_first=bool(convention.state_first),
            norm_output=bool(convention.norm_output),
            is_sparse=self._is_sparse,
            share_indices=bool(convention.share_indices),
            window=_window(self.target.checkpoint.config),
            rounds_at_once=self._rounds_at_once,
        )
        return NativeHead(design, self._layer)
