"""EAGLE-3 (Li et al., 2025): Llama layers on several of the target's hidden states, over a fixed vocabulary."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mtpsim.errors import MtpsimError
from mtpsim.heads.base import HeadConfig, Sample, Step, StepOutput
from mtpsim.heads.eagle.start import fit_for_copying
from mtpsim.heads.layers import Linear, RMSNorm
from mtpsim.heads.llama import FirstEagle3Layer, Layer, LlamaDesign, LlamaHead
from mtpsim.heads.options import Options
from mtpsim.heads.steppers import Embed, Stepper
from mtpsim.heads.vocabulary import DraftVocabulary, MatrixVocabulary
from mtpsim.targets.model import Model

VOCABULARY = 32_000  # as in the published heads


def usual_layers(layers: int) -> list[int]:
    return [min(2, layers), layers // 2, max(0, layers - 3)]


class Eagle3Design(LlamaDesign, frozen=True, kw_only=True):
    """Without `inputs`, it takes the target's final states."""

    own_output: bool = False  # otherwise its output matrix is some rows of the target's
    mask_token: int | None = None  # of P-EAGLE, whose later steps take it and `mask_hidden` in place of the drafts


class Eagle3Head(LlamaHead):
    design: Eagle3Design
    design_type = Eagle3Design
    keeps_vocabulary = True
    input_sizes: Tensor  # It trains on hidden states divided by these, since layers differ in size many times over.
    mask_embedding: Tensor

    def __init__(self, design: Eagle3Design) -> None:
        super().__init__(design)
        config = design.config
        sizes = self.sizes
        joined = len(design.inputs) * design.width
        self.input_norm = nn.RMSNorm(joined, sizes.eps) if config.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(
            nn.RMSNorm(design.width, sizes.eps) for _ in design.inputs if config.get("fc_norm")
        )
        self.fc = Linear(joined, sizes.width, bias=False) if design.inputs else nn.Identity()
        self.layers = nn.ModuleList([FirstEagle3Layer(sizes, design.tensor_names)])
        self.layers.extend(Layer(sizes, index, design.tensor_names) for index in range(1, len(sizes.windows)))
        self.norm = RMSNorm(sizes.width, sizes.eps)
        if design.mask_token is not None:
            self.mask_hidden = nn.Parameter(torch.zeros(1, 1, joined))
        self.register_buffer("input_sizes", torch.ones(len(design.inputs)))
        self.register_buffer("output", torch.zeros(design.vocabulary_size, design.width) if design.own_output else None)

    def step(self, step: Step) -> StepOutput:
        config = self.design.config
        features = step.states
        embeddings = step.embeddings
        if self.design.inputs and step.index == 0:
            features = self._fused(self._scaled(step.hidden, step.hidden_sizes).to(features.dtype))
        elif self.design.mask_token is not None:
            features = self._fused(self.mask_hidden[0]).expand_as(features)
            embeddings = self.mask_embedding.expand_as(embeddings)
        residual, inputs = self.layers[0].inputs(features, embeddings, config.get("norm_before_residual"))
        stream = self.through_layers(step, residual, inputs)
        draft_states = self.norm(stream)
        return StepOutput(draft_states, draft_states if config.get("norm_output") else stream)

    def _scaled(self, hidden: Tensor | None, hidden_sizes: Tensor | None) -> Tensor:
        """[rows, layers x width]: the target's hidden states over `input_sizes`, side by side."""
        assert hidden is not None
        assert hidden_sizes is not None
        return (hidden * (hidden_sizes / self.input_sizes)[..., None]).flatten(1)

    def _fused(self, hidden: Tensor) -> Tensor:
        """The features of step 0, [rows, width]."""
        hidden = self.input_norm(hidden)
        if self.fc_norm:
            parts = zip(self.fc_norm, hidden.chunk(len(self.fc_norm), 1), strict=True)
            hidden = torch.cat([norm(part) for norm, part in parts], 1)
        features: Tensor = self.fc(hidden)
        return features

    @classmethod
    def settle_options(cls, kind: str, options: Options, parent: Any = None) -> Options:
        """Its draft states are in the space of the target's states, unless it has an output matrix of its own."""
        if parent is None or not parent.own_output:
            return options
        if options.loss == "regression":
            raise MtpsimError("a published EAGLE-3 head predicts tokens and not states; give --loss kl or acceptance")
        return replace(options, loss=options.loss or "kl")

    @classmethod
    def design_for(cls, head_config: HeadConfig) -> Eagle3Design:
        """One layer of the target's sizes."""
        offered, _, target = head_config
        whole = target.checkpoint.config
        layers = target.checkpoint.layer_count
        (kv_heads, head_size) = target.checkpoint.kv_shape
        layer = whole.per_layer_config[0]
        rope = getattr(whole, "rope_parameters", None) or {}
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
            inputs=tuple(min(layer, layers - 1) for layer in usual_layers(layers)),
            config=config,
        )

    def initialise(self, target: Model, sample: Sample) -> None:
        for part in self.modules():
            if isinstance(part, nn.Linear):
                nn.init.normal_(part.weight, std=0.5 * part.in_features**-0.5)
        assert sample.layer_sizes is not None
        self.input_sizes.copy_(sample.layer_sizes)
        self.norm.weight.copy_(sample.state_sizes)
        self.to(target.device)
        fit_for_copying(self, self._scaled(sample.text.hidden, sample.text.hidden_sizes), sample)

    @property
    def suits_kernels(self) -> bool:
        return super().suits_kernels and self.design.mask_token is None

    @property
    def own_output(self) -> Tensor | None:
        return self._buffers["output"]

    def draft_vocabulary(
        self, tensors: Mapping[str, Tensor], target: Model, usual: type[DraftVocabulary]
    ) -> DraftVocabulary:
        return MatrixVocabulary(target, *output_matrix(tensors, target), torch.float32)

    def cpu_stepper(self, tensors: Mapping[str, Tensor], target: Model, embed: Embed) -> Stepper | None:
        from mtpsim.heads.eagle.cpu import eagle3_stepper  # numba is slow to import

        return eagle3_stepper(self, tensors, embed) if self.suits_kernels else None


def output_matrix(tensors: Mapping[str, Tensor], target: Model) -> tuple[Tensor, Tensor]:
    """A stored head's tokens and their rows. They ascend as in a published head, so an export draws the same drafts."""
    tokens, order = tensors["vocabulary"].sort()
    if "output" in tensors:
        return tokens, tensors["output"][order]
    return tokens, target.output_layer.rows(tokens.tolist()).cpu()
