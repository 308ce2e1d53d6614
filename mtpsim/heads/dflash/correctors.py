"""What lets a block's drafts depend on each other: a small head that changes a row's logits, given the draft before.

Each is built from the tensors of a published head, and their shapes give its sizes.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mtpsim.heads.steppers import Embed
from mtpsim.heads.vocabulary import MatrixVocabulary
from mtpsim.targets.logits import Logits, as_logits
from mtpsim.targets.model import Model

MARKOV_IN = "markov_head.markov_w1.weight"
MARKOV_OUT = "markov_head.markov_w2.weight"
CONFIDENCE = "confidence_head.proj"
GATE = "markov_head.gate_proj"
RECURRENCE = "markov_head.joint_proj"
PREDECESSORS = "candidate_selector.predecessor_codebook"
SUCCESSORS = "candidate_selector.successor_codebook"
SELECTOR_PROJECTION = "candidate_selector.hidden_projection"
GRU_INPUT = "prefix_gru.weight_ih_l0"
GRU_STATE = "prefix_gru.weight_hh_l0"
DOMINO_IN = "embed_proj.0"
DOMINO_OUT = "embed_proj.2.weight"

Shapes = dict[str, Sequence[int]]


class Surroundings(NamedTuple):
    """What a corrector knows of its head."""

    target: Model
    embed: Embed
    width: int
    tokens: Tensor  # the target's token for each row of the head's output matrix
    vocabulary_size: int  # of the target, as the head pads it
    logit_scale: float = 1.0
    top_k: int = 0  # DFlash2's
    uncorrected: int = 0  # Domino leaves so many first drafts as they are


class Row(NamedTuple):
    """One row of the block, in several rounds."""

    depth: int  # the drafts before its own
    states: Tensor  # [rounds, width]
    previous: Sequence[int]  # each round's last draft, or its anchor
    carried: Tensor | None  # [rounds, ...]: what the corrector returned for the row before


class Corrector:
    """This one, DFlash's, changes nothing."""

    kind: ClassVar[str] = "dflash"
    sign: ClassVar[str]  # a tensor by which it is known

    def __init__(self, tensors: Mapping[str, Tensor], around: Surroundings) -> None:
        self._tensors = tensors
        self._around = around
        self._device = around.target.device
        self._small: dict[str, Tensor] = {}

    def shapes(self) -> Shapes:
        """Those that its tensors must have."""
        return self._confidence_shapes(self._around.width)

    def correct(self, logits: Logits, row: Row) -> tuple[Logits, Tensor | None]:
        """The logits to draft from, and what it carries to the next row."""
        return logits, None

    def confidences(self, row: Row) -> list[float] | None:
        """By its confidence head, if it has one: the chance that each draft is accepted, if those before it are."""
        if f"{CONFIDENCE}.weight" not in self._tensors:
            return None
        return self._linear(CONFIDENCE, self._confidence_inputs(row))[:, 0].sigmoid().tolist()

    def _confidence_inputs(self, row: Row) -> Tensor:
        return row.states

    def _confidence_shapes(self, inputs: int) -> Shapes:
        return _linear_shapes(CONFIDENCE, 1, inputs) if f"{CONFIDENCE}.weight" in self._tensors else {}

    def _weight(self, name: str) -> Tensor:
        if name not in self._small:
            self._small[name] = self._tensors[name].to(self._device, torch.float32)
        return self._small[name]

    def _linear(self, name: str, x: Tensor) -> Tensor:
        bias = self._weight(f"{name}.bias") if f"{name}.bias" in self._tensors else None
        return functional.linear(x, self._weight(f"{name}.weight"), bias)

    def _look_up(self, table: str, rows: Sequence[int] | Tensor) -> Tensor:
        """A table stays on the host, as it is stored."""
        return self._tensors[table][torch.as_tensor(rows).cpu()].to(self._device, torch.float32)

    def _scorer(self, name: str) -> MatrixVocabulary:
        """For a matrix with a row for each token that the head can draft."""
        around = self._around
        row_scales = self._tensors.get(f"{name}_scales")
        matrix = self._tensors[name]
        dtype = around.target.dtype if row_scales is None else torch.float32
        return MatrixVocabulary(around.target, around.tokens, matrix, dtype, around.logit_scale, row_scales=row_scales)


class MarkovHead(Corrector):
    """DSpark's: a low-rank bias that the draft before gives. The row's state may gate it, or drive a recurrence."""

    kind = "dspark"
    sign = MARKOV_IN

    def shapes(self) -> Shapes:
        width = self._around.width
        rank = self._tensors[MARKOV_IN].shape[-1]
        shapes: Shapes = {MARKOV_IN: (self._around.vocabulary_size, rank), MARKOV_OUT: (len(self._around.tokens), rank)}
        if f"{GATE}.weight" in self._tensors:
            shapes |= _linear_shapes(GATE, rank, width + rank)
        elif f"{RECURRENCE}.weight" in self._tensors:
            shapes |= _linear_shapes(RECURRENCE, 3 * rank, 2 * rank + width)
        return shapes | self._confidence_shapes(width + rank if self._confidence_sees_token else width)

    def correct(self, logits: Logits, row: Row) -> tuple[Logits, Tensor | None]:
        latent = self._look_up(MARKOV_IN, row.previous)
        carried = None
        if f"{GATE}.weight" in self._tensors:
            latent = latent * self._linear(GATE, torch.cat([row.states, latent], 1)).sigmoid()
        elif f"{RECURRENCE}.weight" in self._tensors:
            before = torch.zeros_like(latent) if row.carried is None else row.carried
            gate, candidate, output = self._linear(RECURRENCE, torch.cat([before, latent, row.states], 1)).chunk(3, 1)
            carried = torch.lerp(candidate.tanh(), before, gate.sigmoid())
            latent = output.tanh()
        return logits + self._bias.logits(latent), carried

    @cached_property
    def _bias(self) -> MatrixVocabulary:
        return self._scorer(MARKOV_OUT)

    @property
    def _confidence_sees_token(self) -> bool:
        weight = self._tensors.get(f"{CONFIDENCE}.weight")
        return weight is not None and weight.shape[-1] > self._around.width

    def _confidence_inputs(self, row: Row) -> Tensor:
        if not self._confidence_sees_token:
            return row.states
        return torch.cat([row.states, self._look_up(MARKOV_IN, row.previous)], 1)


class CandidateSelector(Corrector):
    """DFlash2's: only a row's likeliest tokens stay, and each is scored again against the draft before."""

    kind = "dflash2"
    sign = PREDECESSORS

    def shapes(self) -> Shapes:
        rank = self._tensors[PREDECESSORS].shape[-1]
        codebook = self._around.vocabulary_size, rank
        projection = {f"{SELECTOR_PROJECTION}.weight": (rank, self._around.width)}
        return {PREDECESSORS: codebook, SUCCESSORS: codebook, **projection, **super().shapes()}

    def correct(self, logits: Logits, row: Row) -> tuple[Logits, Tensor | None]:
        every = torch.as_tensor(logits, device=self._device)
        likeliest, places = every.topk(min(self._around.top_k, every.shape[1]))
        query = self._look_up(PREDECESSORS, row.previous) * self._linear(SELECTOR_PROJECTION, row.states)
        candidates = self._look_up(SUCCESSORS, self._known_tokens[places.cpu()])  # [rounds, top k, rank]
        scores = likeliest + (candidates * query[:, None]).sum(2)
        return as_logits(torch.full_like(every, -torch.inf).scatter_(1, places, scores)), None

    @cached_property
    def _known_tokens(self) -> Tensor:
        tokens = self._around.tokens
        return tokens[tokens < self._around.target.tokenizer.size]


class PrefixGru(Corrector):
    """Domino's: a GRU reads the anchor and the drafts so far, and a bias is made from its state and the row's."""

    kind = "domino"
    sign = GRU_INPUT

    def shapes(self) -> Shapes:
        width = self._around.width
        size = len(self._tensors[GRU_INPUT]) // 3
        rank = len(self._tensors.get(f"{DOMINO_IN}.weight", ()))
        gru = {GRU_INPUT: (3 * size, width), GRU_STATE: (3 * size, size)}
        bias = {f"{DOMINO_IN}.weight": (rank, width + size), DOMINO_OUT: (len(self._around.tokens), rank)}
        return {**gru, **bias, **super().shapes()}

    def correct(self, logits: Logits, row: Row) -> tuple[Logits, Tensor | None]:
        embeddings = self._around.embed(row.previous).float()
        of_state = self._weight(GRU_STATE)
        before = embeddings.new_zeros(len(embeddings), of_state.shape[1]) if row.carried is None else row.carried
        carried = torch.gru_cell(embeddings, before, self._weight(GRU_INPUT), of_state)
        if row.depth < self._around.uncorrected:
            return logits, carried
        latent = functional.silu(self._linear(DOMINO_IN, torch.cat([row.states, carried], 1)))
        return logits + self._bias.logits(latent), carried

    @cached_property
    def _bias(self) -> MatrixVocabulary:
        return self._scorer(DOMINO_OUT)


def corrector_type(tensors: Mapping[str, Tensor]) -> type[Corrector]:
    return next((each for each in (MarkovHead, CandidateSelector, PrefixGru) if each.sign in tensors), Corrector)


def _linear_shapes(name: str, outputs: int, inputs: int) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}
