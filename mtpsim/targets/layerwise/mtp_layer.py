"""The checkpoint's own MTP layer, which is as large as any other."""

from collections.abc import Mapping
from functools import wraps
from typing import Any

from mtpsim.errors import MtpsimError
from mtpsim.targets.blame import blaming
from mtpsim.targets.layerwise.experts import experts_in
from mtpsim.targets.layerwise.products import FastProducts
from mtpsim.targets.layerwise.runner import LayerwiseRunner
from mtpsim.targets.layerwise.weights import Weights, empty_model


def load_leaving_experts(runner: LayerwiseRunner, decoder_class: Any, config: Any, stored_as: Mapping[str, str]) -> Any:
    """A decoder that takes embeddings. Each pass reads the experts that it needs, one at a time.

    `stored_as` gives the key in the checkpoint for each of its tensors.
    """
    tensors = runner.tensors
    whole = set(tensors.keys)
    with blaming(tensors.name, "MTP layer"):
        decoder = empty_model(decoder_class._from_config, config, runner.module.dtype, runner.device)
        weights = Weights(
            decoder, tensors, {name: key for name, key in stored_as.items() if key in whole}, runner.device
        )
        decoder.set_input_embeddings(None)
        names = set(decoder.state_dict())
        weights.require_stored(sorted(names))
        if weights.unused:
            raise MtpsimError(
                f"{tensors.name} stores {stored_as[weights.unused[0]]}, so its MTP layer is an unknown variant; "
                "give another drafter than native"
            )
        for experts in experts_in(weights, decoder):
            experts.hold(0)
            names -= set(experts.names)
        weights.load(names)
    forward = decoder.forward

    @wraps(forward)
    def forward_quickly(**inputs: Any) -> Any:
        with FastProducts():
            return forward(**inputs)

    decoder.forward = forward_quickly
    return decoder
