"""What head.json says: a head's lineage, and its design in any format.

Heads of earlier formats are brought up to the present one as they are read. Their files stay as they are.
"""

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # `report` reads designs, and loads no torch
    from torch import Tensor

OTHER_WEIGHTS_MARK = " (other weights)"  # in the name of a head whose target is not the one that it was trained for
SHARED = ("fuse", "vocabulary", "frequencies")  # the tensors of formats 1 and 2 that belong to no block


def lineage_of(record: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A head's record, and what it keeps of each head that it was continued from, the latest first."""
    return [record, *lineage_of(record.get("continued_from"))] if record else []


def current_design(record: dict[str, Any]) -> dict[str, Any]:
    design = dict(record["design"])
    if record["format"] == 1:  # it read whole layers, and its kind decided its cache
        layers = design.pop("layers")
        whole = [(layer, head) for layer in layers for head in range(design["kv_heads"] // len(layers))]
        design |= {"reads": whole, "cache": "growing" if design["kind"] == "eagle" else "target"}
    return design


def current_tensors(record: dict[str, Any], tensors: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
    """Before format 3, the first block's weights stood at the top, and all KV heads were rotated alike."""
    import torch

    if record["format"] >= 3:
        return tensors
    renamed = {}
    design = record["design"]
    for name, tensor in tensors.items():
        if later := re.fullmatch(r"later\.(\d+)\.(.+)", name):
            renamed[f"blocks.{int(later[1]) + 1}.{later[2]}"] = tensor
        else:
            renamed[name if name.startswith(SHARED) else f"blocks.0.{name}"] = tensor
    renamed["frequencies"] = tensors["frequencies"].repeat(design["kv_heads"], 1)
    renamed["key_order"] = torch.arange(design["head_size"]).repeat(design["kv_heads"], 1)
    return renamed
