"""A model's two ends, which need no layer, and each layer's weights for as long as its turn lasts."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from mtpsim.errors import MtpsimError
from mtpsim.targets.base import Cache, Feed, Pass, Runner
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.layerwise.experts import experts_in
from mtpsim.targets.layerwise.products import pack_matrices
from mtpsim.targets.layerwise.stack import Stack, replacing_forward
from mtpsim.targets.layerwise.tables import Table
from mtpsim.targets.layerwise.tensors import StoredTensors
from mtpsim.targets.layerwise.weights import Weights, empty_model
from mtpsim.targets.logits import Logits, as_logits
from mtpsim.targets.rotary import Rotation
from mtpsim.targets.support import auto_class, decoder_of


class _FinalStates(BaseModelOutputWithPast):
    """Stands for the output of any family's decoder."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class LayerwiseRunner(Runner):
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.tensors = StoredTensors(checkpoint)
        self._name = checkpoint.name
        self._dtype = dtype
        build = auto_class(checkpoint.name, checkpoint.whole_config).from_config
        self.module = module = empty_model(build, checkpoint.whole_config, dtype, device)
        self.weights = weights = Weights(module, self.tensors, {key: key for key in self.tensors.keys}, device)
        needed = [name for name in weights.empty if not checkpoint.is_known_extra(name)]
        weights.require_stored(needed)
        checkpoint.require_all_used(key for key in weights.unused if not _is_ignored(module, key))

        self.stack = Stack(checkpoint, decoder_of(module), device)
        self.experts = [experts_in(weights, layer) for layer in self.stack.layers]
        by_expert = {name for mixtures in self.experts for experts in mixtures for name in experts.names}
        self.layer_names = [
            [name for name in weights.within(layer) if name not in by_expert] for layer in self.stack.layers
        ]
        self._table_names: list[str] = []
        self._embeddings = self._table(module.get_input_embeddings())
        for path, part in decoder_of(module).named_modules():  # Gemma has a second table, for its layers
            if isinstance(part, nn.Embedding) and (part is module.get_input_embeddings() or "embed_tokens" in path):
                self._table(part).serve_embedding(part)
        self.output = self._table(module.get_output_embeddings())
        self.output.serve_output(module.get_output_embeddings())
        weights.load(set(needed).difference(by_expert, self._table_names, *self.layer_names))
        self.embedding_scale = float(getattr(module.get_input_embeddings(), "embed_scale", 1))

    def _table(self, part: nn.Module) -> Table:
        name = next(name for name in self.weights.within(part) if name.endswith(".weight"))
        self._table_names.append(name)
        return Table(self.tensors, self.weights.key_of(name), self._dtype, self.device)

    @contextmanager
    def holding(self, layer: int) -> Iterator[None]:
        """All its weights but the experts, which are read as they are called."""
        try:
            self.weights.load(self.layer_names[layer])
            pack_matrices(self.stack.layers[layer])
            yield
        finally:
            self.weights.unload(self.layer_names[layer])
            for experts in self.experts[layer]:
                experts.unload()

    @torch.no_grad()
    def score(self, states: Tensor) -> Logits:
        # Some models scale or cap their logits, so the states go through the model's own last steps.
        final = _FinalStates(last_hidden_state=states[None].to(self.device, self._dtype))
        with replacing_forward(decoder_of(self.module), lambda *_, **__: final):
            result = self.module(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.device), use_cache=False)
        return as_logits(result.logits[0].float())

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self._embeddings.rows(tokens).float()

    def output_rows(self, tokens: Sequence[int]) -> Tensor:
        return self.output.rows(tokens).float()

    def output_products(self, states: Tensor) -> Tensor:
        return self.output.products(states).float()

    def new_cache(self, capacity: int) -> Cache:
        raise self._cannot_decode()

    def forward_batch(self, feeds: Sequence[Feed]) -> list[Pass]:
        raise self._cannot_decode()

    def rotations(self) -> list[Rotation]:
        raise self._cannot_decode()

    def _cannot_decode(self) -> MtpsimError:
        return MtpsimError(
            f"{self._name} runs a layer at a time here, so it can score saved answers but cannot decode; "
            "run it where it fits in memory"
        )


def _is_ignored(module: Any, key: str) -> bool:
    """A family may store tensors that transformers passes over, as Gemma does for layers that share their KV."""
    return any(re.search(pattern, key) for pattern in module._keys_to_ignore_on_load_unexpected or ())
