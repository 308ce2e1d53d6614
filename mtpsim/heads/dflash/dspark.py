"""DSpark as `train` makes it. Once stored it drafts in the published form, which is also what `export` writes.

Three things differ from that form while it trains, and `published_tensors` undoes each:

- The Markov head's two tables are linear maps of the target's embeddings and output rows. Free tables would outweigh
  the backbone, and most of their rows would never be trained on a small corpus.
- The target's hidden states are divided by their usual sizes.
- The embeddings are brought to unit size, so that the stream is as large as the optimiser's steps need.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import exp
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from mtpsim.errors import MtpsimError
from mtpsim.heads.base import HeadConfig, Sample, Step, StepOutput
from mtpsim.heads.dflash.correctors import MARKOV_IN, MARKOV_OUT, MarkovHead, Surroundings
from mtpsim.heads.dflash.drafting import LoadedBlockHead
from mtpsim.heads.dflash.model import BlockDesign, DFlashHead
from mtpsim.heads.dflash.start import fit_first_layer
from mtpsim.heads.eagle.eagle3 import Eagle3Head
from mtpsim.heads.layers import Linear
from mtpsim.heads.llama import Sizes
from mtpsim.heads.loaded import dequantised
from mtpsim.heads.options import Options
from mtpsim.heads.vocabulary import MatrixVocabulary
from mtpsim.targets.base import quantise
from mtpsim.targets.model import Model

BLOCK_SIZE = 7  # as in the paper
LAYERS = 2  # the paper has five, and finds that two beat five of DFlash
LARGEST_RANK = 256  # the paper's
TOKENS_AT_ONCE = 4096  # bounds the memory of the target's rows, from which the tables are made
OUTPUT = "lm_head.weight"
BACKBONE = ("hidden_norm.", "layers.", "norm.")  # with `fc`


class DSparkDesign(BlockDesign, frozen=True, kw_only=True):
    markov_rank: int


class DSparkHead(DFlashHead):
    design: DSparkDesign
    design_type = DSparkDesign
    keeps_vocabulary = True
    has_independent_steps = True
    loss_decay = exp(-1 / 4)  # as in DeepSpec's configs
    round_share = 1 / 3  # a round costs a whole block, and each token is still drafted more than twice
    input_sizes: Tensor  # [layers]
    embedding_size: Tensor

    def __init__(self, design: DSparkDesign) -> None:
        super().__init__(design)
        self.markov_in = Linear(design.width, design.markov_rank, bias=False)
        self.markov_out = Linear(design.markov_rank, design.width, bias=False)
        self.confidence = nn.Linear(design.width + design.markov_rank, 1)
        self.register_buffer("input_sizes", torch.ones(len(design.inputs)))
        self.register_buffer("embedding_size", torch.ones(()))

    def step(self, step: Step) -> StepOutput:  # type: ignore[override]
        """Step 0 runs the block, and each step hands out one row of it, with the Markov bias as a change of state."""
        previous = step.embeddings[step.rounds]
        rows = step.states  # [rounds, rows still to come, width]
        if step.index == 0:
            hidden = self.scaled(step.hidden, step.hidden_sizes)
            rows = self.blocks(step, hidden, previous / self.embedding_size, self.mask_embedding / self.embedding_size)
        latent = self.markov_in(unit_sized(previous))
        confidence = self.confidence(torch.cat([rows[:, 0], latent], 1))[:, 0]
        return StepOutput(rows[:, 0] + self.markov_out(latent), rows[:, 1:], confidence)

    def scaled(self, hidden: Tensor | None, hidden_sizes: Tensor | None) -> Tensor:
        """[rows, layers x width]: the target's hidden states over `input_sizes`, side by side."""
        assert hidden is not None
        assert hidden_sizes is not None
        return (hidden * (hidden_sizes / self.input_sizes)[..., None]).flatten(1)

    @classmethod
    def settle_options(cls, kind: str, options: Options, parent: Any = None) -> Options:
        if options.steps:
            raise MtpsimError("a dspark head has no use for --steps, since it trains its whole block; leave it out")
        if options.loss == "regression":
            raise MtpsimError("a dspark head predicts tokens and not states; give --loss kl, l1 or acceptance")
        return replace(options, loss=options.loss or "l1")

    @classmethod
    def design_for(cls, head_config: HeadConfig) -> DSparkDesign:
        """It reads the layers that copy and the last one. Its FFNs shrink until it has about the weights of `mtp`."""
        offered, _, target = head_config
        width = offered.width
        if not target.output_layer.is_linear or width != target.checkpoint.config.hidden_size:
            raise MtpsimError(
                f"DSpark has no place for the bias, cap or projection in the output of {target.name}; train mtp"
            )
        one_layer = Eagle3Head.design_for(head_config)  # of the target's sizes
        sizes = Sizes.of(one_layer.config)
        inputs = sorted({*offered.inputs, target.checkpoint.layer_count - 1})
        rank = min(LARGEST_RANK, max(1, width // 4))
        kv_heads = sizes.heads

        # In columns of `width` weights, of which a unit of an FFN has three
        of_mtp = 2 * width + 4 * sizes.heads * sizes.head_size + 3 * sizes.ffn
        beside_ffns = len(inputs) * width + 2 * rank + LAYERS * 2 * (sizes.heads + kv_heads) * sizes.head_size
        ffn = max(sizes.ffn // 8, round((of_mtp - beside_ffns) / (3 * LAYERS * 8)) * 8)
        own_sizes = {"num_hidden_layers": LAYERS, "num_key_value_heads": kv_heads, "intermediate_size": ffn}
        return DSparkDesign(
            kind=offered.kind,
            width=width,
            vocabulary_size=one_layer.vocabulary_size,
            head_size=sizes.head_size,
            inputs=tuple(inputs),
            config=one_layer.config | own_sizes,
            tensor_names=tuple(f"layers.{index}.self_attn.q_norm.weight" for index in range(LAYERS)),
            block_size=BLOCK_SIZE,
            mask_token=target.tokenizer.end_token or 0,  # no round starts from it
            first_draft=0,
            windows=(None,) * LAYERS,
            causal_layers=(False,) * LAYERS,
            markov_rank=rank,
        )

    def attach(self, target: Model) -> None:
        self.mask_embedding = self.embed_for(target, [self.design.mask_token])[0]

    def initialise(self, target: Model, sample: Sample) -> None:
        for part in self.modules():
            if isinstance(part, nn.Linear):
                nn.init.normal_(part.weight, std=0.5 * part.in_features**-0.5)
        for layer in self.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        self.confidence.weight.zero_()
        assert sample.layer_sizes is not None
        self.input_sizes.copy_(sample.layer_sizes)
        self.embedding_size.copy_(sample.text.embeddings.square().mean().sqrt())
        self.norm.weight.copy_(sample.state_sizes)
        self.to(target.device)
        hidden = self.scaled(sample.text.hidden, sample.text.hidden_sizes)
        fit_first_layer(self, hidden, unit_sized(sample.text.embeddings), sample)


def unit_sized(embeddings: Tensor) -> Tensor:
    return rms_norm(embeddings, embeddings.shape[-1:], eps=1e-12)


def published_tensors(stored: Mapping[str, Tensor], target: Model) -> tuple[Tensor, dict[str, Tensor]]:
    """The tokens that a stored head drafts, and its tensors under their published names. int8 ones keep scales."""
    floats = dequantised(stored)
    tensors = {name: tensor for name, tensor in stored.items() if name.startswith(BACKBONE)}
    for name in tensors:
        if name.endswith(("o_proj.weight_scales", "down_proj.weight_scales")):
            tensors[name] = tensors[name] * stored["embedding_size"]
    width = len(floats["fc.weight"])
    tensors["fc.weight"] = floats["fc.weight"] / stored["input_sizes"].repeat_interleave(width)
    tensors |= {f"confidence_head.proj.{part}": floats[f"confidence.{part}"] for part in ("weight", "bias")}

    every = torch.arange(target.checkpoint.config.vocab_size)
    embedded = (DSparkHead.embed_for(target, part.tolist()).cpu() for part in every.split(TOKENS_AT_ONCE))
    tensors[MARKOV_IN] = torch.cat([unit_sized(rows) @ floats["markov_in.weight"].T for rows in embedded])
    tokens = stored["vocabulary"].sort().values
    parts = []
    for part in tokens.split(TOKENS_AT_ONCE):
        rows = target.output_layer.rows(part.tolist()).cpu()
        parts.append((*quantise(rows), *quantise(rows @ floats["markov_out.weight"])))
    names = OUTPUT, f"{OUTPUT}_scales", MARKOV_OUT, f"{MARKOV_OUT}_scales"
    return tokens, tensors | {name: torch.cat(column) for name, *column in zip(names, *parts, strict=True)}


def loaded_dspark(design: DSparkDesign, stored: Mapping[str, Tensor], target: Model) -> LoadedBlockHead:
    tokens, tensors = published_tensors(stored, target)
    embed = partial(DSparkHead.embed_for, target)
    with torch.device("meta"):
        outline = DFlashHead(design)
    outline.mask_embedding = embed([design.mask_token])[0]

    def with_weights() -> DFlashHead:
        backbone = {name: tensor for name, tensor in tensors.items() if name.startswith(("fc.", *BACKBONE))}
        outline.load_state_dict(dequantised(backbone), strict=False, assign=True)
        return outline.eval().requires_grad_(False)

    scales = tensors[f"{OUTPUT}_scales"]
    vocabulary = MatrixVocabulary(target, tokens, tensors[OUTPUT], torch.float32, row_scales=scales)
    corrector = MarkovHead(tensors, Surroundings(target, embed, design.width, tokens, len(tensors[MARKOV_IN])))
    return LoadedBlockHead(outline, tensors, target, embed, with_weights, lambda _: vocabulary, corrector)
