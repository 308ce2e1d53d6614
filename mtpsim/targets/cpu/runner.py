"""The tuned runner: a Llama-style model on the CPU kernels."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from mtpsim.errors import MtpsimError
from mtpsim.kernels.decode.attention import EVERYTHING
from mtpsim.kernels.decode.block import Block
from mtpsim.kernels.decode.kv_cache import PanelCache, Visibility, places_in
from mtpsim.kernels.decode.linear import Matrix, lay_together
from mtpsim.kernels.decode.rotary import Rotary, cos_sin_in
from mtpsim.kernels.decode.rowwise import norm
from mtpsim.kernels.runtime.program import Program, Rows
from mtpsim.kernels.train.int8_gemm import INT8_PAYS
from mtpsim.kernels.train.int8_linear import Int8Matrix
from mtpsim.targets.base import EVERY_HEAD, Feed, Pass, Precision, Runner, ancestor_masks, check_truncation, quantise
from mtpsim.targets.checkpoint import FLOATS, Checkpoint
from mtpsim.targets.cpu.packed import Packer
from mtpsim.targets.rotary import Rotation, rotary_frequencies
from mtpsim.targets.support import TUNED_LAYOUTS

ROWS_AT_ONCE = 384  # bounds the memory of a long prompt's pass
BLOCK_BITS = {"int8": 8, "int4": 4}
WEIGHT_BITS = {"bfloat16": 16, **BLOCK_BITS}
LEAST_TABLE_BITS = 8  # of the embedding and output matrices


def config_obstacle(checkpoint: Checkpoint) -> str | None:
    """Why the tuned runner cannot run this model, as far as its config shows."""
    config = checkpoint.whole_config
    if config.model_type not in TUNED_LAYOUTS:
        return f"its layout is {config.model_type}, not one of {', '.join(TUNED_LAYOUTS)}"
    if config.hidden_act != "silu" or getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False):
        return "it has biases or another activation than SiLU"
    if len(set(checkpoint.kv_shapes)) > 1 or checkpoint.stated.get("per_layer_config"):
        return "its layers differ from each other"
    if rotary_frequencies(config, checkpoint.kv_shape[1]) is None:
        return "its rotary scaling is of an unsupported kind"
    return "its weights are quantised" if getattr(config, "quantization_config", None) else None


def weights_obstacle(checkpoint: Checkpoint) -> str | None:
    if "model.embed_tokens.weight" not in checkpoint.dtypes or set(checkpoint.dtypes.values()) - FLOATS:
        return "its weights have unusual names or types"
    return None


def _window(config: Any, layer: int) -> int:
    kinds = getattr(config, "layer_types", None)
    slides = config.model_type == "mistral" or (
        config.model_type != "llama" and kinds and kinds[layer] != "full_attention"
    )
    return (config.sliding_window if slides else None) or EVERYTHING


def _with_row_scales(*parts: torch.Tensor) -> Matrix:
    values, scales = quantise(torch.cat(parts).float())
    return Matrix.exact(values, scales=scales)


def _packing(packer: Packer, precision: Precision) -> tuple[Callable[..., Matrix], Callable[..., Matrix]]:
    """What packs the layers' matrices, and what packs the embedding and output matrices."""
    if bits := WEIGHT_BITS.get(precision):
        return partial(packer.rounded, bits), partial(packer.rounded, max(bits, LEAST_TABLE_BITS))
    if precision == "int8 weights":
        return _with_row_scales, packer.exact
    return Int8Matrix if precision == "int8 products" and INT8_PAYS else packer.exact, packer.exact


class TunedCache:
    def __init__(self, panels: PanelCache, kv_heads: int, hidden: dict[int, np.ndarray]) -> None:
        self.panels = panels
        self.kv_heads = kv_heads
        self.hidden = hidden
        self.length = 0

    def copy(self) -> "TunedCache":
        hidden = {layer: stream.copy() for layer, stream in self.hidden.items()}
        twin = TunedCache(self.panels.copy(), self.kv_heads, hidden)
        twin.length = self.length
        return twin

    def truncate(self, length: int) -> None:
        check_truncation(self, length)
        self.length = length

    def keep_path(self, first: int, rows: Sequence[int]) -> None:
        for place, row in enumerate(rows):
            if row != place:
                self.panels.move(first + row, first + place)
                for stream in self.hidden.values():
                    stream[first + place] = stream[first + row]
        self.truncate(first + len(rows))

    def read(self, layer: int, heads: slice = EVERY_HEAD) -> tuple[torch.Tensor, torch.Tensor]:
        slots = range(len(self.panels.data))[layer * self.kv_heads :][: self.kv_heads][heads]
        keys, values = self.panels.read(slice(slots.start, slots.stop, slots.step), self.length)
        return torch.from_numpy(keys), torch.from_numpy(values)

    def chosen(self, layer: int) -> None:
        return None

    def hidden_states(self, layer: int) -> torch.Tensor:
        return torch.from_numpy(self.hidden[layer][: self.length])


def _visibility(feed: Feed) -> list[Visibility]:
    """What each row of a tree sees. A chain needs none: each row reads as far as itself."""
    if not feed.parents:
        return []
    masks = ancestor_masks(feed.parents)
    root = feed.cache.length + len(feed.tokens) - len(masks)
    return [(root, mask) for mask in masks[-len(feed.tokens) :]]


class TunedRunner(Runner):
    """A row's result does not depend on the other rows, in any precision.

    In the exact one, weights stay as stored and sums are float32. The others keep the cache in float16. bfloat16, int8
    and int4 round the weights and the inputs of every product; the last two leave a GGUF file's blocks as they are,
    unless those have more bits. "int8 weights" serve a draft model, and "int8 products" (on x86) the large batches in
    which a corpus is written.
    """

    device = torch.device("cpu")
    embedding_scale = 1.0

    def __init__(self, checkpoint: Checkpoint, hidden_layers: Collection[int], precision: Precision) -> None:
        config = checkpoint.config
        self._hidden_layers = hidden_layers
        self.cache_value_bytes = 4 if precision == "exact" else 2
        (self._kv_heads, self._head_size) = checkpoint.kv_shape
        self._eps = config.rms_norm_eps
        frequencies = rotary_frequencies(config, self._head_size)
        heads = config.num_attention_heads
        assert frequencies is not None
        self._rotary = Rotary(frequencies.numpy())
        self._rotation = Rotation(torch.arange(self._head_size), frequencies)
        unused = set(checkpoint.dtypes)
        packer = Packer(checkpoint, precision)
        pack, pack_table = _packing(packer, precision)
        layer_bits = BLOCK_BITS.get(precision, 0)
        table_bits = LEAST_TABLE_BITS if layer_bits else 0
        width = config.hidden_size
        ffn = config.intermediate_size
        queries = heads * self._head_size
        keys = self._kv_heads * self._head_size

        def stacked(shape: tuple[int, ...], *names: str, part: str = "weight", bits: int = layer_bits) -> list[Any]:
            """Tensors, or a GGUF file's blocks of up to `bits`, with `shape` between them. Kernels check no bounds."""
            keys = [f"{name}.{part}" for name in names]
            if missing := set(keys) - checkpoint.dtypes.keys():
                raise MtpsimError(f"{checkpoint.name} lacks the weight {min(missing)}; give a whole causal model")
            unused.difference_update(keys)
            parts: list[Any] = [checkpoint.blocks(key, bits) or checkpoint.tensor(key) for key in keys]
            if {(sum(map(len, parts)), *tensor.shape[1:]) for tensor in parts} != {shape}:
                raise ValueError(f"{names[0]} does not have the shape that config.json gives it")
            return parts

        def gains(name: str) -> np.ndarray:
            return np.array(stacked((width,), name)[0].float().numpy())

        def extras(index: int, at: str) -> dict[str, Any]:
            """What Qwen2, Qwen3 and Mistral add to Llama's block."""
            found: dict[str, Any] = {"window": _window(config, index)}
            if config.model_type == "qwen2":
                biases = stacked((queries + 2 * keys,), *(f"{at}.self_attn.{x}_proj" for x in "qkv"), part="bias")
                found["attention_bias"] = torch.cat(biases).float().numpy()
            if config.model_type == "qwen3":
                names = [f"{at}.self_attn.q_norm"] * heads + [f"{at}.self_attn.k_norm"] * self._kv_heads
                norms = torch.cat(stacked((queries + keys,), *names))
                found["head_norms"] = norms.float().view(-1, self._head_size).numpy()
            return found

        layers = [f"model.layers.{index}" for index in range(config.num_hidden_layers)]
        norms = [gains(f"{layer}.input_layernorm") for layer in layers] + [gains("model.norm")]
        self._first_norm = norms[0]
        self.blocks = [
            Block(
                attention_in=pack(*stacked((queries + 2 * keys, width), *(f"{at}.self_attn.{x}_proj" for x in "qkv"))),
                attention_out=pack(*stacked((width, queries), f"{at}.self_attn.o_proj")),
                ffn_norm=gains(f"{at}.post_attention_layernorm"),
                ffn_in=pack(*stacked((2 * ffn, width), f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj")),
                ffn_out=pack(*stacked((width, ffn), f"{at}.mlp.down_proj")),
                next_norm=norms[index + 1],
                slots=np.arange(index * self._kv_heads, (index + 1) * self._kv_heads),
                head_size=self._head_size,
                eps=self._eps,
                **extras(index, at),
            )
            for index, at in enumerate(layers)
        ]
        table = (config.vocab_size, width)
        self.embedding = pack_table(*stacked(table, "model.embed_tokens", bits=table_bits))
        # As in transformers, a stored output matrix wins over a config that ties it.
        tied = config.tie_word_embeddings and "lm_head.weight" not in checkpoint.dtypes
        self._output = self.embedding if tied else pack_table(*stacked(table, "lm_head", bits=table_bits))
        self._scorer = self._output
        if precision == "int8 products":
            self._scorer = pack(*stacked(table, "model.embed_tokens" if tied else "lm_head"))
        checkpoint.require_all_used(unused)
        packer.keep()
        if precision == "int8 weights":
            lay_together(self.matrices[:-1])
        self._programs: dict[tuple[int, ...], tuple[Program, dict[int, Rows], Rows]] = {}

    def new_cache(self, capacity: int) -> TunedCache:
        slots = len(self.blocks) * self._kv_heads
        panels = PanelCache(slots, self._head_size, capacity, half=self.cache_value_bytes == 2)
        hidden = {layer: np.empty((panels.capacity, self.embedding.k), np.float32) for layer in self._hidden_layers}
        return TunedCache(panels, self._kv_heads, hidden)

    def rotations(self) -> list[Rotation]:
        return [self._rotation] * len(self.blocks)

    def embed(self, tokens: Sequence[int]) -> torch.Tensor:
        return torch.from_numpy(self.embedding.rows(tokens))

    def output_products(self, states: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self.score(states.contiguous()))

    def output_rows(self, tokens: Sequence[int]) -> torch.Tensor:
        return torch.from_numpy(self._output.rows(tokens))

    def forward_batch(self, feeds: Sequence[Feed]) -> list[Pass]:
        if any(len(feed.tokens) > ROWS_AT_ONCE for feed in feeds):
            states = [self._states_in_parts(feed) for feed in feeds]
        else:
            states = self._states(feeds)
        scored = [rows[len(rows) - feed.scored :] for feed, rows in zip(feeds, states, strict=True)]
        logits = self._logits(np.concatenate(scored))
        passes = []
        for feed, rows in zip(feeds, states, strict=True):
            passes.append(Pass(torch.from_numpy(rows), logits[: feed.scored]))
            logits = logits[feed.scored :]
        return passes

    def score(self, states: torch.Tensor) -> np.ndarray:
        return self._logits(states.numpy())

    @property
    def matrices(self) -> list[Matrix]:
        """All that a step multiplies by, in order."""
        blocks = [(block.attention_in, block.attention_out, block.ffn_in, block.ffn_out) for block in self.blocks]
        return [*(matrix for four in blocks for matrix in four), self._scorer]

    def _logits(self, states: np.ndarray) -> np.ndarray:
        return self._scorer(states)

    def _program(self, hidden_layers: tuple[int, ...]) -> tuple[Program, dict[int, Rows], Rows]:
        """All the layers, the hidden states that enter the first and `hidden_layers`, and the final states."""
        if hidden_layers not in self._programs:
            program = Program()
            width = self.embedding.k
            hidden = {layer: program.rows(f"stream {layer}", width) for layer in (0, *hidden_layers)}
            stream = hidden[0]
            usual = program.rows("stream", width)
            normed = norm(program, stream, self._first_norm, self._eps, program.rows("normed", width))
            for layer, block in enumerate(self.blocks):
                total = hidden.get(layer + 1, usual)
                normed = block.finish(program, stream, block.project(program, normed), total)
                stream = total
            self._programs[hidden_layers] = program, hidden, normed
        return self._programs[hidden_layers]

    def _states_in_parts(self, feed: Feed) -> np.ndarray:
        starts = range(0, len(feed.tokens), ROWS_AT_ONCE)
        parts = [feed._replace(tokens=feed.tokens[first : first + ROWS_AT_ONCE]) for first in starts]
        return np.concatenate([self._states([part])[0] for part in parts])

    def _states(self, feeds: Sequence[Feed]) -> list[np.ndarray]:
        """The final states of each sequence's rows."""
        tokens: list[int] = []
        positions: list[int] = []
        places = []
        for feed in feeds:
            assert isinstance(feed.cache, TunedCache)
            first = feed.cache.length
            visibility = _visibility(feed)
            places.append(feed.cache.panels.places(first, len(feed.tokens), visibility))
            tokens += feed.tokens
            if visibility:
                positions += [root + ancestors.bit_count() - 1 for root, ancestors in visibility]
            else:
                positions += range(first, first + len(feed.tokens))

        program, hidden, final = self._program(tuple(sorted(self._hidden_layers)))
        inputs = {
            hidden[0]: self.embedding.rows(tokens),
            places_in(program): np.concatenate(places),
            cos_sin_in(program, self._head_size): self._rotary.at(positions),
        }
        workspace = program.run(inputs)

        states = []
        rows = slice(0, 0)
        for feed in feeds:
            assert isinstance(feed.cache, TunedCache)
            rows = slice(rows.stop, rows.stop + len(feed.tokens))
            first = feed.cache.length
            feed.cache.length += len(feed.tokens)
            for layer, stream in feed.cache.hidden.items():
                stream[first : feed.cache.length] = workspace[hidden[layer]][rows]
            states.append(workspace[final][rows].copy())
        return states
