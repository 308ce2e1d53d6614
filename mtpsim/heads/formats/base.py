"""The interface of a published format: a loader, which checks a head's files and makes a Head of them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import msgspec
import torch
from torch import Tensor

from mtpsim.errors import MtpsimError
from mtpsim.heads.base import Head
from mtpsim.heads.loaded import LoadedHead
from mtpsim.heads.vocabulary import DraftVocabulary, FixedVocabulary, MatrixVocabulary
from mtpsim.targets.model import Model

EMBEDDINGS = "embed_tokens.weight"
OUTPUT = "lm_head.weight"
OFFSETS = "d2t"  # row i of the output matrix is the target's token i + d2t[i]
# t2d only repeats d2t, speculators may save the target's last layers, and rotary tables are worked out anew.
SPARE = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight", "rotary_emb.inv_freq")

Keys = dict[str, Any]  # of a config.json, with a dot between nested ones


class Convention(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A checkpoint convention: what a head's tensors mean, where frameworks differ. Each field is a --head-option.

    A format leaves those that it does not have at None. A change to a convention sets only those that it changes.
    """

    layers: tuple[int, ...] | None = None  # id i is what enters layer i
    state_first: bool | None = None
    before_final_norm: bool | None = None
    norm_before_residual: bool | None = None
    norm_output: bool | None = None
    share_indices: bool | None = None
    sample_from_anchor: bool | None = None
    block_size: Annotated[int, msgspec.Meta(ge=2, le=64)] | None = None  # the rows of a block drafter's pass
    rope_theta: Annotated[float, msgspec.Meta(gt=1, lt=1e30)] | None = None
    rope_scaling: Literal["none", "target"] | None = None
    window: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None  # 0 for none

    @property
    def fields(self) -> dict[str, Any]:
        """Those that are set, as JSON has them."""
        return msgspec.json.decode(msgspec.json.encode(self), type=dict[str, Any])

    def changed(self, change: "Convention") -> "Convention":
        return msgspec.convert(self.fields | change.fields, Convention)

    def change_from(self, other: "Convention") -> "Convention":
        differing = {key: value for key, value in self.fields.items() if other.fields.get(key) != value}
        return msgspec.convert(differing, Convention)

    def differences(self, other: "Convention") -> set[str]:
        return {field for field in self.__struct_fields__ if getattr(self, field) != getattr(other, field)}

    def taking(self, fields: Collection[str], other: "Convention") -> "Convention":
        """With those fields as the other has them, even at None."""
        return msgspec.structs.replace(self, **{field: getattr(other, field) for field in fields})

    def as_flags(self, between: str = " ") -> str:
        return between.join(f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in self.fields.items())

    def flags_against(self, other: "Convention") -> str:
        """What tells it from the other. A rotary setting or window that it leaves at None is the config's."""
        left = " and ".join(sorted(other.fields.keys() - self.fields.keys()))
        return " and ".join(filter(None, [self.change_from(other).as_flags(), left and f"its config's {left}"]))


class Loader(ABC):
    """Its __init__ checks the files against the target's config, and loads none of the target's weights."""

    kind: str
    stated: Convention  # by its files
    trained = Convention()  # the change to that which its trainer is known to make
    doubtful: Sequence[str] = ()  # the fields that its files leave open

    def __init__(self, name: str, target: Model) -> None:
        self.name = name
        self.target = target
        self.tensors: dict[str, Tensor] = {}  # as they are stored, under the names that its Head gives them
        self.overruled: dict[str, int | str] = {}  # what is used in place of its config's word, or for want of one
        self.remarks: list[str] = []  # on those, for the user, once the head is known to load
        self.embedding_scale = 1.0  # of a table of its own
        self.logit_scale = 1.0
        self.logit_cap: float | None = None

    @abstractmethod
    def outline(self, convention: Convention) -> Head:
        """The head under that convention. Its weights may be on the meta device."""

    @property
    def options(self) -> list[str]:
        """The fields of a convention that it takes."""
        return list(self.stated.fields)

    def config_keys(self, convention: Convention) -> Keys:
        """What a config.json of this form says to state that convention, as far as it can."""
        return {}

    def other_conventions(self, convention: Convention, longest: int) -> list[Convention]:
        """The changes to it that other frameworks or common mistakes would make, for texts of `longest` tokens."""
        changes = [Convention(**{key: not value}) for key, value in convention.fields.items() if type(value) is bool]  # type: ignore[arg-type]
        if convention.layers is None:
            return changes
        # Frameworks differ by one in how they number layers.
        shifted = (tuple(layer + shift for layer in convention.layers) for shift in (1, -1))
        last = self.target.checkpoint.layer_count
        return [*(Convention(layers=ids) for ids in shifted if min(ids) >= 0 and max(ids) <= last), *changes]

    def load(self, convention: Convention) -> LoadedHead:
        """It computes in the target's dtype. The heads of all conventions share their weights."""
        outline = self.outline(convention)
        outline.input_dtype = self.target.dtype
        module = partial(self.with_weights, outline)
        return LoadedHead(outline, self.tensors, self.target, self.embed, module, lambda _: self.vocabulary)

    def with_weights(self, outline: Head) -> Head:
        outline.load_state_dict(self._weights, strict=False, assign=True)
        return outline.eval().requires_grad_(False)

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        return {
            name: tensor.to(self.target.device, self.target.dtype)
            for name, tensor in self.tensors.items()
            if name not in (EMBEDDINGS, OUTPUT, OFFSETS)
        }

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """By its own table if it has one, and otherwise as the target's first layer gets them."""
        if EMBEDDINGS in self.tensors:
            return self.embedding_scale * self.tensors[EMBEDDINGS][list(tokens)].to(self.target.device, torch.float32)
        return self.target.runner.embedding_scale * self.target.runner.embed(tokens)

    @property
    def tokens(self) -> Tensor:
        """The target's token for each row of its own output matrix."""
        return torch.arange(len(self.tensors[OUTPUT])) + self.tensors.get(OFFSETS, 0)

    @cached_property
    def vocabulary(self) -> DraftVocabulary:
        target = self.target
        if OUTPUT in self.tensors:
            matrix = self.tensors[OUTPUT]
            return MatrixVocabulary(target, self.tokens, matrix, target.dtype, self.logit_scale, self.logit_cap)
        return FixedVocabulary(target, lambda draft_states: target.output_layer.logits(draft_states.float()))

    # For the __init__ of a subclass

    def require_same(self, what: str, stated: Any, targets: Any) -> None:
        if stated is not None and stated != targets:
            raise MtpsimError(
                f"{self.name} is for a target whose {what} is {stated}, and that of {self.target.name} is {targets}; "
                "give the --model that it was trained for"
            )

    def overrule(self, key: str, used: int | str, remark: str) -> None:
        self.overruled[key] = used
        self.remarks.append(remark)

    def follow_tensors(self, config: Mapping[str, Any], stored: Mapping[str, int | str]) -> None:
        """`stored` is what its tensors say, under the keys of a config."""
        for key, value in stored.items():
            if config.get(key) not in (None, value):
                claim = f"The config of {self.name} says that {key} is {config[key]}."
                self.overrule(key, value, f"{claim} Its tensors make it {value}, which is used.")

    def require_part(self, part: str, tensor: str, tensors: Collection[str]) -> None:
        if tensor not in tensors:
            raise MtpsimError(
                f"{self.name} lacks the tensor {tensor}, although by its config it has {part}; give the whole head"
            )

    def expect_tables(self, *tables: str) -> None:
        """Those that its authors' class saves. Engines take the target's in the place of one that is left out."""
        for table in tables:
            if table not in self.tensors:
                remark = f"{self.name} lacks {table}, which its architecture has. The target's is used."
                self.overrule(table.removesuffix(".weight"), "target", remark)

    def take(self, tensors: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]], spare: Sequence[str]) -> None:
        """Keep the tensors that `shapes` names. There may be no others, but for the `spare` ones."""
        if missing := sorted(shapes.keys() - tensors.keys()):
            raise MtpsimError(f"{self.name} lacks the tensor {missing[0]}; give a whole {self.kind} head")
        if stray := sorted(name for name in tensors.keys() - shapes.keys() if not name.endswith(tuple(spare))):
            raise MtpsimError(
                f"{self.name} stores {stray[0]}, so it is an unknown variant of {self.kind}; give another head"
            )
        for name, shape in shapes.items():
            tensor = tensors[name]
            if list(tensor.shape) != list(shape):
                raise MtpsimError(
                    f"{name} of {self.name} is {list(tensor.shape)}, where its config and its other tensors make it "
                    f"{list(shape)}; give a whole head, with the config that it was saved with"
                )
            if name != OFFSETS and (not tensor.is_floating_point() or tensor.itemsize < 2):
                raise MtpsimError(f"{self.name} is quantised ({name} is {tensor.dtype}); give the unquantised head")
            self.tensors[name] = tensor.detach()

    def take_with_tables(
        self, config: Mapping[str, Any], tensors: Mapping[str, Tensor], spare: Sequence[str] = SPARE
    ) -> None:
        """The weights of its outline, and any embeddings and output matrix of its own."""
        shapes: dict[str, Sequence[int]] = {
            name: weight.shape for name, weight in self.outline(self.stated).named_parameters()
        }
        targets = self.target.checkpoint.config
        width = config["hidden_size"]
        size = config.get("vocab_size", targets.vocab_size)
        if not self.target.tokenizer.size <= size <= 1.05 * targets.vocab_size:  # a vocabulary may be padded
            self.require_same("vocabulary size", size, targets.vocab_size)
        drafted = len(tensors[OUTPUT]) if OUTPUT in tensors else config.get("draft_vocab_size") or size
        if EMBEDDINGS in tensors:
            shapes[EMBEDDINGS] = size, width
        if OUTPUT in tensors or drafted != size:
            shapes[OUTPUT] = drafted, width
        if OFFSETS in tensors or drafted != size:
            shapes[OFFSETS] = (drafted,)
        if EMBEDDINGS not in shapes or OUTPUT not in shapes:
            self.require_same("width", width, targets.hidden_size)
        self.take(tensors, shapes, spare)
        self.logit_scale = config.get("logit_scale") or 1.0
        self.logit_cap = config.get("final_logit_softcapping")

        if OFFSETS in shapes:
            tokens = torch.arange(drafted) + tensors[OFFSETS]
            if tokens.min() < 0 or tokens.max() >= size or len(tokens.unique()) < drafted:
                raise MtpsimError(
                    f"d2t of {self.name} does not map to distinct tokens of the target; it should hold offsets"
                )

    def design_fields(self, inputs: Sequence[int] = ()) -> dict[str, Any]:
        """Those that every Design has."""
        checkpoint = self.target.checkpoint
        return {
            "kind": self.kind,
            "width": checkpoint.config.hidden_size,
            "vocabulary_size": 0,
            "head_size": checkpoint.kv_shape[1],
            "inputs": tuple(inputs),
        }

    def last_stream_if(self, before_final_norm: bool | None) -> tuple[int, ...]:
        """The `inputs` of a design that takes the target's last states, from before its final norm or after it."""
        return (self.target.checkpoint.layer_count,) if before_final_norm else ()
