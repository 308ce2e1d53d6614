"""The MTP layers that families of models keep in their own checkpoints."""

import re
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
OWN_TABLES = {"embed_tokens.weight": EMBEDDINGS, "shared_head.head.weight": OUTPUT}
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
    changes = {
        "layer_types": [INDEXED if INDEXED in (values.get("layer_types") or ()) else "full_attention"],
        "indexer_types": ["full"],
        "first_k_dense_replace": 0,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }
    return type(config).from_dict(deepcopy(values | {key: value for key, value in changes.items() if key in values}))


class NativeLoader(Loader):
    """transformers loads the layer itself, and keeps some parts of it in float32. `tensors` has the rest."""

    kind = "native"

    def __init__(self, target: Model) -> None:
        from transformers.models.auto.modeling_auto import MODEL_MAPPING

        super().__init__(f"the MTP layer of {target.name}", target)
        checkpoint = target.checkpoint
        if not (found := find_layout(checkpoint)):
            raise MtpsimError(f"{target.name} stores no MTP layer of a known layout; give another drafter than native")
        layout, prefix = found
        config = _one_layer(checkpoint.config)
        if (count := max(getattr(config, key, None) or 1 for key in COUNTS)) > 1:
            notice(f"{target.name} has {count} MTP layers. `native` takes every step with the first.")
        self._is_sparse = INDEXED in (getattr(config, "layer_types", None) or ())
        self.stated = Convention(
            state_first=layout.state_first,
            before_final_norm=layout.before_final_norm,
            norm_output=True,
            share_indices=bool(getattr(config, "index_share_for_mtp_iteration", False)) if self._is_sparse else None,
        )
        if layout.before_final_norm:
            self.doubtful = ["before_final_norm"]
        elif "glm4" in config.model_type:
            self.doubtful = ["norm_output"]

        width = config.hidden_size
        renamed = OWN_TABLES | {
            f"{layout.token_norm}.weight": "layer.token_norm.weight",
            f"{layout.state_norm}.weight": "layer.state_norm.weight",
            f"{layout.projection}.weight": "layer.projection.weight",
        }
        around = {}  # the layer
        inside = {}  # the key in the checkpoint of each of its tensors
        for key in (key.removeprefix(prefix) for key in checkpoint.dtypes if key.startswith(prefix)):
            if key in renamed:
                around[renamed[key]] = checkpoint.tensor(prefix + key)
            elif key == f"{layout.norm}.weight":
                inside["norm.weight"] = prefix + key
            elif key.startswith(layout.layer):
                inside[f"layers.0.{key.removeprefix(layout.layer)}"] = prefix + key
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
        self.take(around, shapes, spare=())

    def outline(self, convention: Convention) -> NativeHead:
        design = NativeDesign(
            **self.design_fields(self.last_stream_if(convention.before_final_norm)),
            state_first=bool(convention.state_first),
            norm_output=bool(convention.norm_output),
            is_sparse=self._is_sparse,
            share_indices=bool(convention.share_indices),
            rounds_at_once=self._rounds_at_once,
        )
        return NativeHead(design, self._layer)
