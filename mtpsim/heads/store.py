"""A head's folder: head.safetensors, with int8 matrices, and head.json, which says how it was made."""

import hashlib
import shlex
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from mtpsim.errors import MtpsimError, first_line, notice
from mtpsim.files import read_versioned, write_bytes, write_json
from mtpsim.heads.architectures import SOURCE, Architecture, stored_architecture
from mtpsim.heads.base import Head
from mtpsim.heads.dflash.dspark import DSparkHead, loaded_dspark
from mtpsim.heads.loaded import LoadedHead, dequantised
from mtpsim.heads.records import current_design, current_tensors
from mtpsim.targets.base import quantise
from mtpsim.targets.model import Model
from mtpsim.targets.tokenizer import Tokenizer

FORMAT = 3
OTHER_WEIGHTS = "other_weights"  # an option
RECORD = "head.json"
WEIGHTS = "head.safetensors"
SHIPPED = Path(__file__).parent.parent / "data" / "heads"


def _packed(head: Head) -> dict[str, Tensor]:
    """Its tensors as they are stored: each matrix in int8, beside a scale for each row."""
    tensors = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in head.state_dict().items()
    }
    for name, weight in head.named_parameters():
        if weight.ndim == 2:
            tensors[name], tensors[f"{name}_scales"] = quantise(tensors[name])
    return tensors


def _unpacked(head_class: type[Head], design: Any, tensors: dict[str, Tensor]) -> Head:
    with torch.random.fork_rng([]):
        head = head_class(design)
    weights = dequantised(tensors)
    head.load_state_dict({name: weights[name] for name in head.state_dict()})
    return head.requires_grad_(False).eval()


def _loaded(outline: Head, tensors: dict[str, Tensor], target: Model) -> LoadedHead:
    if isinstance(outline, DSparkHead):
        return loaded_dspark(outline.design, tensors, target)
    return LoadedHead(
        outline,
        tensors,
        target,
        embed=partial(outline.embed_for, target),
        make_module=partial(_unpacked, type(outline), outline.design, tensors),
        make_vocabulary=partial(outline.draft_vocabulary, tensors, target),
    )


def as_stored(head: Head, target: Model) -> LoadedHead:
    """A copy with the rounding that saving brings."""
    return _loaded(head, _packed(head), target)


def save_head(folder: Path, head: Head, about: dict[str, Any], architecture: Architecture | None = None) -> None:
    """`about` holds the target, data and recipe. The record is written last, so it marks a whole head."""
    weights = save(_packed(head))
    write_bytes(folder / WEIGHTS, weights)
    if architecture and architecture.source is not None:
        write_bytes(folder / SOURCE, architecture.source)
        about = {"architecture": architecture.record, **about}
    design = msgspec.to_builtins(head.design)
    checksum = hashlib.sha256(weights).hexdigest()
    write_json(folder / RECORD, {"format": FORMAT, "design": design, **about, "sha256": checksum})


def is_trained_for(record: dict[str, Any], target: Model) -> bool:
    return target.checkpoint.is_the_model_of(record["target"])


class StoredHead:
    def __init__(self, folder: Path, trust_code: bool = False) -> None:
        if not (folder / RECORD).is_file():
            raise MtpsimError(
                f"{folder} has no {RECORD} or config.json; give a folder where `mtpsim train` has finished, "
                "a published head, or a whole model"
            )
        self.folder = folder
        self.record = read_versioned(folder / RECORD, FORMAT)
        try:
            self.target = {key: self.record["target"][key] for key in ("name", "fingerprint")}
            self.architecture = stored_architecture(folder, self.record, trust_code)
            head_class = self.architecture.head_class
            self.design: Any = msgspec.convert(current_design(self.record), head_class.design_type)
            weights = (folder / WEIGHTS).read_bytes()
            if hashlib.sha256(weights).hexdigest() != self.record["sha256"]:
                raise ValueError(f"{WEIGHTS} is not the file that {RECORD} describes")
            tensors = current_tensors(self.record, load(weights))
            self.tensors = {
                name: value.float() if value.is_floating_point() else value for name, value in tensors.items()
            }
            with torch.device("meta"):
                self._outline = head_class(self.design)
            self._require_shapes()
        except (OSError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
            raise MtpsimError(f"the head in {folder} is damaged: {cause}; copy or train it again") from error

    def _require_shapes(self) -> None:
        for name, wanted in self._outline.state_dict().items():
            tensor = self.tensors[name]
            has_wrong_scales = tensor.dtype == torch.int8 and self.tensors[f"{name}_scales"].shape != wanted.shape[:1]
            if tensor.shape != wanted.shape or has_wrong_scales:
                raise ValueError(f"its weights do not have the shapes that {RECORD} gives")

    def require_fit(self, target: Model, other_weights: bool = False) -> None:
        """With `other_weights`, any model of the same shapes and tokenizer will do, such as a fine-tune."""
        is_own_target = is_trained_for(self.record, target)
        if not is_own_target:
            is_alike = self._has_shapes_of(target)
            if not (other_weights and is_alike):
                raise self._refusal_of(target, is_alike)
            self._require_tokenizer_of(target)
        self._require_reads_inside(target)
        if is_own_target:
            self._notice_changed_config(target)

    def _refusal_of(self, target: Model, is_alike: bool) -> MtpsimError:
        kind = self.design.kind
        architecture = self.architecture
        drafter = f"{architecture.file}:{architecture.head_class.__name__}" if architecture.file else kind
        return MtpsimError(
            f"this {kind} head was trained for {self.target['name']}, "
            f"and {target.name} has other {'weights' if is_alike else 'shapes'}; "
            f"make one with `mtpsim train --drafter {shlex.quote(drafter)} --model {shlex.quote(target.name)} "
            f"--out heads/{kind}` and give that folder as the drafter "
            "(the default budget gives a far weaker head than the shipped ones; docs/training.md says what more buys)"
            + (f", or try this one with --head-option {OTHER_WEIGHTS}=true" if is_alike else "")
        )

    def _require_reads_inside(self, target: Model) -> None:
        """An edited record could otherwise send the kernels, which check no bounds, outside the target's cache."""
        design = self.design
        checkpoint = target.checkpoint
        kv_heads = {(layer, head) for layer, (heads, _) in enumerate(checkpoint.kv_shapes) for head in range(heads)}
        layers = set(range(checkpoint.layer_count))
        is_inside = set(design.reads) <= kv_heads and set(design.inputs) <= layers
        if not is_inside or design.head_size != checkpoint.kv_shape[1]:
            raise MtpsimError(f"the record in {self.folder} does not suit {target.name}; copy or train the head again")

    def _notice_changed_config(self, target: Model) -> None:
        changed = target.checkpoint.changes_since(self.record["target"].get("config") or target.checkpoint.stated)
        if changed:
            notice(f"The head in {self.folder} was trained when the model's config had another {', '.join(changed)}.")

    def _has_shapes_of(self, target: Model) -> bool:
        config = target.checkpoint.config
        before = self.record["target"].get("config", {})
        before = before.get("text_config") or before
        sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        if any(before[key] != getattr(config, key, before[key]) for key in sizes if key in before):
            return False
        embedded = getattr(config, "word_embed_proj_dim", config.hidden_size)
        fits = (self.design.width, self.design.head_size) == (embedded, target.checkpoint.kv_shape[1])
        return fits and int(self.tensors["vocabulary"].max()) < target.tokenizer.size

    def _require_tokenizer_of(self, target: Model) -> None:
        if self.record["target"].get("tokenizer") == target.tokenizer.digest:
            return
        try:
            own = Tokenizer(Model(self.target["name"]).open_checkpoint())
        except MtpsimError as error:
            raise MtpsimError(
                f"the tokenizer of {target.name} must be compared with that of the head's own model: {error}"
            ) from error
        if difference := target.tokenizer.difference_from(own):
            raise MtpsimError(
                f"the head in {self.folder} is for another tokenizer than {target.name}: {difference}; train a new head"
            )

    def module(self) -> Head:
        """The head in float32."""
        return _unpacked(self.architecture.head_class, self.design, self.tensors)

    def load(self, target: Model) -> LoadedHead:
        return _loaded(self._outline, self.tensors, target)
