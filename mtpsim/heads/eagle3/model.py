"""An EAGLE-3 head in training. It drafts as its exported files do, through heads/published/eagle3.py."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from mtpsim.errors import MtpsimError
from mtpsim.heads.base import Design, Head, Offer
from mtpsim.heads.options import Options
from mtpsim.heads.published.drafting import SpeculatorStepper
from mtpsim.heads.published.eagle3 import LAYER_IDS, Eagle3, Eagle3Layers, usual_layers
from mtpsim.heads.steppers import OneByOne, Stepper
from mtpsim.heads.unrolling import Sequences, Unrolling
from mtpsim.heads.vocabulary import DraftVocabulary, FixedVocabulary
from mtpsim.targets.model import Model

if TYPE_CHECKING:
    from mtpsim.heads.store import StoredHead
    from mtpsim.training.conversation import Conversation

VOCABULARY = 32_000  # as in the published heads


class Eagle3Design(Design, frozen=True, kw_only=True):
    config: dict[str, Any]  # as a published head's config.json has it
    tensor_names: tuple[str, ...] = ()  # of a published head that it continues, which tell of biases and further norms
    own_output: bool = False  # otherwise its output matrix is some rows of the target's


class Eagle3Head(Head, Eagle3Layers):
    design: Eagle3Design
    design_type, keeps_vocabulary = Eagle3Design, True
    input_sizes: Tensor  # It trains on hidden states divided by these, since layers differ in size many times over.

    def __init__(self, design: Eagle3Design) -> None:
        super().__init__(design)
        self.add_layers(design.config, design.tensor_names, len(design.inputs), design.width)
        self.register_buffer("input_sizes", torch.ones(len(design.inputs)))
        self.register_buffer("output", torch.zeros(design.vocabulary_size, design.width) if design.own_output else None)

    @classmethod
    def settle_options(cls, kind: str, options: Options, parent: Any = None) -> Options:
        """Its guesses are in the space of the target's states, unless it has an output matrix of its own."""
        if parent is None or not parent.own_output:
            return options
        if options.loss == "regression":
            raise MtpsimError("a published EAGLE-3 head predicts tokens and not states; give --loss kl or acceptance")
        return replace(options, loss=options.loss or "kl")

    @classmethod
    def design_for(cls, offer: Offer) -> Eagle3Design:
        """One layer of the target's sizes."""
        target, offered = offer.target, offer.design
        whole, (kv_heads, head_size) = target.checkpoint.config, target.checkpoint.kv_shape
        layer, rope = whole.per_layer_config[0], getattr(whole, "rope_parameters", None) or {}
        if not target.output_layer.is_linear or offered.width != whole.hidden_size:
            raise MtpsimError(
                f"EAGLE-3 has no place for the bias, cap or projection in the output of {target.name}; train eagle"
            )
        ffn = getattr(layer, "intermediate_size", None)
        config = {
            "hidden_size": offered.width,
            "intermediate_size": ffn if isinstance(ffn, int) else 4 * offered.width,
            "num_hidden_layers": 1,
            "num_attention_heads": layer.num_attention_heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_size,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": float(rope.get("rope_theta", 10_000)),
            "max_position_embeddings": target.checkpoint.window,
        }
        return Eagle3Design(
            kind=offered.kind,
            width=offered.width,
            vocabulary_size=min(VOCABULARY, target.tokenizer.size),
            head_size=head_size,
            inputs=tuple(min(layer, whole.num_hidden_layers - 1) for layer in usual_layers(whole.num_hidden_layers)),
            config=config,
        )

    def initialise(self, target: Model, conversations: Sequence["Conversation"]) -> None:
        from mtpsim.heads.eagle3.least_squares import fit_for_copying

        for part in self.modules():
            if isinstance(part, nn.Linear):
                nn.init.normal_(part.weight, std=0.5 * part.in_features**-0.5)
        sizes = torch.cat([talk.hidden_sizes for talk in conversations if talk.hidden_sizes is not None])
        self.input_sizes.copy_(sizes.median(0).values)
        self.norm.weight.copy_(torch.cat([talk.states for talk in conversations[:64]]).float().square().mean(0).sqrt())
        fit_for_copying(self.to(target.device), target, conversations)

    def scaled_inputs(self, text: Sequences) -> Tensor:
        assert text.hidden is not None
        assert text.hidden_sizes is not None
        return (text.hidden * (text.hidden_sizes / self.input_sizes)[..., None]).flatten(1)

    @property
    def own_output(self) -> Tensor | None:
        return self._buffers["output"]

    def unroll(self, text: Sequences, starts: Tensor) -> Unrolling:
        return _Unrolling(self, text, starts)

    @classmethod
    def draft_vocabulary(
        cls, tensors: Mapping[str, Tensor], target: Model, usual: type[DraftVocabulary]
    ) -> DraftVocabulary:
        matrix = _output_matrix(tensors, target).to(target.device)
        return FixedVocabulary(
            target, tensors["vocabulary"].to(target.device), lambda guesses: guesses.float() @ matrix.T
        )

    @classmethod
    def stepper(cls, stored: "StoredHead", target: Model) -> Stepper:
        speculator = Eagle3(str(stored.folder), target, *published_form(stored, target))
        speculator.load()
        return OneByOne(lambda context: SpeculatorStepper(speculator, context))


def _output_matrix(tensors: Mapping[str, Tensor], target: Model) -> Tensor:
    return tensors["output"] if "output" in tensors else target.output_layer.rows(tensors["vocabulary"].tolist()).cpu()


def published_form(stored: "StoredHead", target: Model) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its config and tensors, under speculators' names."""
    head, design, size = stored.module(), stored.design, target.checkpoint.config.vocab_size
    tensors = {name: weight.data for name, weight in head.named_parameters()}
    tensors["fc.weight"] = tensors["fc.weight"] / stored.tensors["input_sizes"].repeat_interleave(design.width)
    tokens, order = head.vocabulary.sort()
    tensors["lm_head.weight"] = _output_matrix(stored.tensors, target)[order]
    tensors["d2t"], tensors["t2d"] = tokens - torch.arange(len(tokens)), torch.isin(torch.arange(size), tokens)
    return {
        **design.config,
        "vocab_size": size,
        "draft_vocab_size": len(tokens),
        LAYER_IDS: list(design.inputs),
    }, tensors


class _Unrolling(Unrolling):
    _head: Eagle3Head

    def step(self) -> Tensor:
        stream = super().step()
        guesses: Tensor = self._head.norm(stream)
        self._states = guesses if self._head.design.config.get("norm_output") else stream
        return guesses

    def _guess(self, positions: Tensor) -> Tensor:
        head, text, starts = self._head, self._text, self.starts
        layer, norm_first = head.layers[0], bool(head.design.config.get("norm_before_residual"))
        if self.depth == 1:
            features = head.fused(head.scaled_inputs(text))
            # The roll pairs each sequence's last state with a stranger's token, but no round starts there.
            residual, inputs = layer.inputs(features, text.embeddings.roll(-1, 0), norm_first)
            self._keys, self._values = layer.self_attn.keys_and_values(inputs, self._positions, head.rotary)
            residual, inputs = residual[starts], inputs[starts]
        else:
            residual, inputs = layer.inputs(self._states, text.embeddings[starts + self.depth], norm_first)
            self._drafted.append(layer.self_attn.keys_and_values(inputs, positions - 1, head.rotary))
        stream: Tensor = layer.finish(
            residual, self._attend(layer.self_attn.queries(inputs, positions - 1, head.rotary))
        )
        return stream
