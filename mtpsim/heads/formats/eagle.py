"""EAGLE-1 and EAGLE-2, as their authors publish them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mtpsim.heads.eagle.eagle1 import Eagle1Design, Eagle1Head
from mtpsim.heads.formats.base import Convention
from mtpsim.heads.formats.llama import LlamaLoader
from mtpsim.targets.model import Model


class EagleLoader(LlamaLoader):
    kind = "eagle"

    def __init__(self, name: str, target: Model, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__(name, target, config, tensors)
        self.require_same("width", config["hidden_size"], target.checkpoint.config.hidden_size)
        self.stated = Convention(state_first=False, before_final_norm=False)
        self.take_with_tables(config, tensors)

    def outline(self, convention: Convention) -> Eagle1Head:
        design = Eagle1Design(
            **self.design_fields(self.last_stream_if(convention.before_final_norm)),
            config=self.config_under(convention),
            tensor_names=self._tensor_names,
            state_first=bool(convention.state_first),
        )
        with torch.device("meta"):
            return Eagle1Head(design)
