"""DFlash, in the forms of z-lab and speculators. One pass drafts a whole block.

The block is the newest token and then masks, at their true positions. It attends to itself, and to keys and values that
each layer makes from the target's hidden states. A mask predicts the token at its own position.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mtpsim.engine.drafter import Context
from mtpsim.heads.published.autoregressive import HeadCache
from mtpsim.heads.published.base import Reading, Rows, other_layers
from mtpsim.heads.published.llama import KeysAndValues, Layer, Rotary, Sizes
from mtpsim.heads.published.vocabulary import SPARE, WithOwnTables
from mtpsim.policy import MAX_DEPTH
from mtpsim.targets.model import Model

RENAMED = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}  # in transformers


class DFlash(WithOwnTables):
    kind = "dflash"
    drafts_trees, rounds_at_once = False, 32

    def __init__(self, name: str, target: Model, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__(name, target)
        tensors = {RENAMED.get(key, key): tensor for key, tensor in tensors.items()}
        config, targets = {**config, **(config.get("dflash_config") or {})}, target.checkpoint.config
        window = config.get("swa_window_size", config.get("sliding_window"))
        kinds = config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]
        is_sliding = [kind == "sliding_attention" for kind in kinds]
        is_everywhere = bool(config.get("use_swa")) and not any(is_sliding)
        sizes = Sizes.of(config)._replace(windows=[window if each or is_everywhere else None for each in is_sliding])
        self.require_same("width", config.get("target_hidden_size") or sizes.width, targets.hidden_size)
        self.require_same("number of layers", config.get("num_target_layers"), targets.num_hidden_layers)

        # Within the block, sliding layers are causal and the others are not, unless the config says otherwise.
        causal = config.get("is_causal", config.get("causal"))
        sees_ahead = config.get("sliding_window_non_causal") or config.get("model_type") == "muse_glimmer_assistant"
        self._is_causal = [each and not sees_ahead if causal is None else causal for each in is_sliding]
        layers = config.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in config["target_layer_ids"]]
        self.reading = {"layers": list(layers), "sample_from_anchor": bool(config.get("sample_from_anchor"))}
        self._block = int(config["block_size"])
        self._mask = int(config["mask_token_id"])
        self._rotary = Rotary(config, sizes.head_size)
        if self._block < 2 or not 0 <= self._mask < targets.vocab_size:
            raise ValueError("its block_size is under 2, or its mask_token_id is not one of the target's")
        self.deepest = min(MAX_DEPTH, self._block - (not self.reading["sample_from_anchor"]))
        with torch.device("meta"):
            self.fc = nn.Linear(len(layers) * targets.hidden_size, sizes.width, bias=False)
            self.hidden_norm, self.norm = nn.RMSNorm(sizes.width, sizes.eps), nn.RMSNorm(sizes.width, sizes.eps)
            self.layers: Any = nn.ModuleList(Layer(sizes, index, tensors) for index in range(len(sizes.windows)))
            self.add_tables(config, tensors, sizes.width)
        self.take(tensors, SPARE)

    def other_readings(self) -> list[Reading]:
        return [*other_layers(self.reading, self.target), *super().other_readings()]

    def new_cache(self) -> HeadCache:
        return HeadCache(KeysAndValues(), torch.zeros(0, dtype=torch.long, device=self.target.device))

    def begin(self, cache: HeadCache, context: Context, starts: Tensor) -> Rows:
        end, block, device = int(starts[-1]) + 1, self._block, starts.device
        cache.truncate(min(cache.verified, end))
        text = torch.arange(end, device=device)
        if cache.verified < end:
            features = self.hidden_norm(self.fc(self.hidden_states(context, cache.verified, end)))
            for index, layer in enumerate(self.layers):
                cache.layers.add(
                    index, *layer.self_attn.keys_and_values(features, text[cache.verified :], self._rotary)
                )

        owners = starts.repeat_interleave(block)
        positions = owners + 1 + torch.arange(block, device=device).repeat(len(starts))
        cache.positions, cache.verified = torch.cat([text, positions]), end
        visible = torch.cat([text <= owners[:, None], owners == owners[:, None]], 1)
        blocks = ([context.tokens[start + 1], *[self._mask] * (block - 1)] for start in starts.tolist())
        stream = self.embedded([token for tokens in blocks for token in tokens])
        for layer, is_causal in zip(self.layers, self._is_causal, strict=True):
            seen = visible & (cache.positions <= positions[:, None]) if is_causal else visible
            stream = layer(stream, layer.input_layernorm(stream), cache.layers, cache.positions, seen, self._rotary)
        guesses = self.norm(stream).unflatten(0, (-1, block))
        guesses = guesses if self.reading["sample_from_anchor"] else guesses.roll(-1, 1)
        return Rows(guesses[:, 0], guesses, starts, visible[::block, :0])

    def extend(self, cache: HeadCache, parents: Rows, tokens: Sequence[int]) -> Rows:
        return parents._replace(guesses=parents.carried[:, 1], carried=parents.carried[:, 1:])
