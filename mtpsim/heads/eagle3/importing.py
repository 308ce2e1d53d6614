"""A published EAGLE-3 head as a head of our own, for `train --from`."""

from pathlib import Path

import torch

from mtpsim.cache import cache_folder
from mtpsim.drafters.published_head import PublishedHead
from mtpsim.errors import MtpsimError
from mtpsim.files import digest, owning
from mtpsim.heads.eagle3.model import Eagle3Design, Eagle3Head
from mtpsim.heads.published.eagle3 import Eagle3
from mtpsim.heads.store import save_head

KEPT = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "hidden_act", "rms_norm_eps", "max_position_embeddings"),
    *("attention_bias", "mlp_bias", "norm_before_fc", "fc_norm"),
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
)


def imported(published: PublishedHead) -> Path:
    """Its folder, in the cache."""
    source = published.speculator
    if not isinstance(source, Eagle3):
        raise MtpsimError(
            f"{source.name} is a {source.kind} head, and of published heads only EAGLE-3 can be continued"
        )
    target, reading = source.target, dict(source.reading)
    if obstacle := _obstacle(source):
        raise MtpsimError(f"{source.name} cannot be trained here, since {obstacle}; train a new eagle3 head")
    assert source.lm_head is not None
    tensors = {name: tensor.float().cpu() for name, tensor in source.state_dict().items()}
    tokens = torch.arange(source.lm_head.out_features) if source.tokens is None else source.tokens.cpu()
    known = tokens < target.tokenizer.size
    design = Eagle3Design(
        kind="eagle3",
        width=target.checkpoint.config.hidden_size,
        vocabulary_size=int(known.sum()),
        head_size=target.checkpoint.kv_shape[1],
        inputs=tuple(reading.pop("layers")),
        config={key: source.config[key] for key in KEPT if source.config.get(key) is not None} | reading,
        tensor_names=tuple(tensors),
        own_output=True,
    )
    head, output = Eagle3Head(design), (source.config.get("logit_scale") or 1) * tensors["lm_head.weight"][known]
    weights = {name: tensors[name] for name, _ in head.named_parameters()}
    head.load_state_dict(head.state_dict() | weights | {"vocabulary": tokens[known], "output": output})
    folder = cache_folder() / "heads" / digest([published.identity, target.identity["digest"]])
    with owning(folder):
        save_head(folder, head, {"target": target.identity, **published.identity})
    return folder


def _obstacle(source: Eagle3) -> str | None:
    target, config = source.target, source.target.checkpoint.config
    if len(source.layers) > 1 or source.layers[0].window:
        return "it has several layers, or a sliding window"
    if max(source.reading.get("layers", [config.num_hidden_layers])) == config.num_hidden_layers:
        return "it reads the last layer's output"
    if source.lm_head is None or source.lm_head.in_features != config.hidden_size:
        return "it has no output matrix, or another width than the target"
    some = range(0, target.tokenizer.size, 7)
    own, targets = source.embedded(some).float(), target.runner.embed(some)
    return None if torch.cosine_similarity(own.flatten(), targets.flatten(), 0) > 0.999 else "it has its own embeddings"
