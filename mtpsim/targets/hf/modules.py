"""Loading transformers' modules, and reaching into them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from mtpsim.errors import MtpsimError
from mtpsim.targets.blame import blaming
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.support import count_parameters

DeviceMap = str | dict[str, Any]  # as accelerate takes it


def _from_pretrained(module_class: Any, *source: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    bars_were_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        module, report = module_class.from_pretrained(*source, **options, output_loading_info=True)
    finally:
        if bars_were_on:
            logging.enable_progress_bar()
    return module.eval().requires_grad_(False), report


def load_module(checkpoint: Checkpoint, **options: Any) -> Any:
    """The model as transformers builds it, in float32 unless another dtype is given."""
    module_class, source = checkpoint.for_transformers()
    module, report = _from_pretrained(
        module_class, **{"dtype": torch.float32, **source, **options}, trust_remote_code=False
    )
    if report["missing_keys"]:  # transformers would fill them at random
        raise MtpsimError(
            f"{checkpoint.name} lacks the weight {min(report['missing_keys'])}; give a whole causal model"
        )
    checkpoint.require_all_used(report["unexpected_keys"])
    return module


def load_from_tensors(
    name: str, module_class: Any, config: Any, tensors: Mapping[str, Tensor], dtype: torch.dtype
) -> Any:
    """For a head. transformers converts the stored layout, as it does a model's experts."""
    with blaming(name, "weights"):
        module, report = _from_pretrained(
            module_class, None, config=config, state_dict=dict(tensors), dtype=dtype, ignore_mismatched_sizes=True
        )
    if report["missing_keys"]:
        raise MtpsimError(f"{name} lacks the tensor {min(report['missing_keys'])}; give a whole head")
    if report["mismatched_keys"]:
        key, stored, wanted = min(report["mismatched_keys"])
        raise MtpsimError(
            f"{key} of {name} is {list(stored)}, where its config makes it {list(wanted)}; correct config.json"
        )
    if report["unexpected_keys"]:
        raise MtpsimError(
            f"{name} stores {min(report['unexpected_keys'])}, so it is an unknown variant; give another head"
        )
    return module


def layers_of(decoder: Any, checkpoint: Checkpoint) -> list[torch.nn.Module]:
    """Whatever the model calls them: its largest list with a module for each layer. It is empty if there is none."""
    count = checkpoint.layer_count
    lists = [part for part in decoder.modules() if isinstance(part, torch.nn.ModuleList) and len(part) == count]
    largest = max(lists, key=count_parameters, default=None)
    return list(largest or ())


def cache_argument(module: Any) -> str:
    """transformers is renaming it."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


@contextmanager
def weight_of(module: Any) -> Iterator[Tensor]:
    """Also if a device map has left it on disk."""
    if not module.weight.is_meta:
        yield module.weight
        return
    from accelerate.utils import align_module_device

    with align_module_device(module):
        yield module.weight


def watch_indexer(
    name: str,
    indexer: Any,
    on_choice: Callable[[Tensor], Tensor | None],
    visible: Callable[[], Tensor] | None = None,
) -> None:
    """Make it break ties by position. `on_choice` is shown the positions that it chooses, and may return others.

    Its scores often tie at 0, and torch's top k breaks a tie by the length of the pass, so drafting would change
    the output. transformers has a stable choice, but no setting for it.
    Nor does an indexer take a mask. `visible` gives one, [rows, positions], of what each row may choose from.
    """
    home: Any = inspect.getmodule(indexer)
    select = getattr(home, "select_topk_indices", None)
    if select is None or "deterministic" not in inspect.signature(select).parameters:
        raise MtpsimError(f"{name} has an indexer whose ties cannot be made stable; give another model")

    def select_stably(scores: Tensor, budget: int) -> Any:
        if visible is not None:
            scores = scores.masked_fill(~visible(), -torch.inf)
        return select(scores, budget, deterministic=True)

    def before(*_: Any) -> None:
        home.select_topk_indices = select_stably

    def after(_indexer: Any, _inputs: Any, chosen: Tensor | None) -> Tensor | None:
        home.select_topk_indices = select
        return None if chosen is None else on_choice(chosen)

    indexer.register_forward_pre_hook(before)
    indexer.register_forward_hook(after, always_call=True)
