"""Block drafters, built and run by their authors' classes, for published_configs.py."""

from collections.abc import Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import Qwen3Config

from experiments.engines.published_configs_common import (
    DRAFTED,
    MASK,
    SIZES,
    START,
    STEPS,
    VOCABULARY,
    Case,
    randomise,
    save,
    theirs,
)
from experiments.engines.published_configs_eagle import deepspec_target, gemmas_rotary

LENGTH = START + 1  # of the verified text, and so the position of the anchor
ANCHOR = torch.tensor([LENGTH])


def block_logits(case: Case) -> Tensor | None:
    """It saves the head, and returns the logits of the round at START, whose drafts are the text's own tokens."""
    runners = {
        "SpecForge": specforge,
        "AngelSlim": angelslim,
        "TorchSpec": torchspec,
        "DeepSpec": deepspec,
        "speculators": speculators,
        "dflash": z_lab,
    }
    return runners[case.repository](case)


def entering(case: Case, layers: Sequence[int]) -> Tensor:
    """What enters these layers, side by side. Engines hand on the last layer's output from before the final norm."""
    last: list[Tensor] = []
    with case.target.model.norm.register_forward_pre_hook(lambda _, inputs: last.extend(inputs)):
        case.target(case.text, use_cache=False)
    streams = [*case.hidden[:-1], *last]
    return torch.cat([streams[layer] for layer in layers], -1)


def context_of(case: Case, target_layer_ids: Sequence[int]) -> Tensor:
    return entering(case, [layer + 1 for layer in target_layer_ids])[:, :LENGTH]


def block_of(case: Case, size: int, known: int = 1) -> Tensor:
    """[1, size]: so many tokens of the text from the anchor on, and then masks."""
    return torch.nn.functional.pad(case.text[:, LENGTH : LENGTH + known], (0, size - known), value=MASK)


def built(case: Case, path: str, stated: dict[str, Any]) -> Any:
    config = Qwen3Config.from_dict(deepcopy(stated))
    config._attn_implementation = "sdpa"
    head = theirs(path)(config)
    randomise(head)
    save(case.folder, stated, head.state_dict())
    return head


def backbone(case: Case, head: Any, scale: float = 1.0, **options: Any) -> Tensor:
    """[1, block size, width], from a class that descends from z-lab's."""
    states: Tensor = head(
        position_ids=torch.arange(LENGTH + head.block_size)[None],
        noise_embedding=scale * case.target.model.embed_tokens(block_of(case, head.block_size)),
        target_hidden=context_of(case, head.target_layer_ids),
        **options,
    )
    return states


def specforge(case: Case) -> Tensor:
    """With the masks and the labels of its trainer. A real window is never shorter than the block."""
    stated = case.config | ({"sliding_window": case.config["block_size"]} if case.config.get("sliding_window") else {})
    (architecture,) = stated["architectures"]
    kind = architecture.removesuffix("DraftModel").lower()
    head = built(case, f"specforge.modeling.draft.{kind}:{architecture}", stated)
    mask_of = theirs("specforge.algorithms.common.dflash_family_model:create_dflash_sdpa_mask")
    masks = {
        name: mask_of(ANCHOR[None], torch.tensor([[True]]), LENGTH, head.block_size, "cpu", window)
        for name, window in (("full_attention", None), ("sliding_attention", head.sliding_window))
    }
    states = backbone(case, head, attention_mask=masks)[:, None]
    tokens = block_of(case, head.block_size, STEPS + 1)[:, None]
    logits: Tensor = head.apply_logits_head(
        case.target.lm_head(states),
        prev_token_ids=tokens,
        prev_token_embeddings=case.target.model.embed_tokens(tokens),
        hidden_states=states,
    )
    first = 0 if kind == "dspark" or head.shift_label else 1
    return logits[0, 0, first : first + STEPS]


def angelslim(case: Case) -> Tensor:
    (architecture,) = case.config["architectures"]
    module = "qwen_dflare" if "DFlare" in architecture else "qwen_dflash"
    head = built(case, f"angelslim.compressor.speculative.train.models.draft.{module}:{architecture}", case.config)
    logits: Tensor = case.target.lm_head(backbone(case, head, is_causal=False))
    return logits[0, 1 : 1 + STEPS]


def z_lab(case: Case) -> Tensor:
    """Its selector chooses its own drafts, so each step is run with the text's token as the anchor."""
    (architecture,) = case.config["architectures"]
    head = built(case, f"dflash.model:{architecture}", case.config)
    scale = case.config["dflash_config"].get("input_embedding_scale", 1.0)
    states = backbone(case, head, scale)[0, 1 : 1 + STEPS, None]
    logits: Tensor = head.compute_logits(states, case.target.lm_head)
    if architecture == "DFlashDraftModel":
        return logits[:, 0]
    scores = list[Tensor]()
    with patch("dflash.model._sampling_probs", lambda given, _: scores.append(given) or given.softmax(-1)):  # type: ignore[func-returns-value]
        _, candidates, _ = head.candidate_selector.select(states, logits, block_of(case, STEPS, STEPS)[0], 1.0)
    return among_candidates(candidates[:, 0], scores[0][:, 0])


def among_candidates(candidates: Tensor, scores: Tensor) -> Tensor:
    return torch.full((STEPS, VOCABULARY), -torch.inf).scatter(1, candidates, scores)


def torchspec(case: Case) -> Tensor:
    """Its block size is a setting of its trainer, and in no file of the head."""
    size = 16
    config = theirs("torchspec.models.draft.dflash:DFlashConfig")(**deepcopy(case.config))
    head = theirs("torchspec.models.draft.dflash:DFlashDraftModel")(config)
    randomise(head)
    save(case.folder, case.config, head.state_dict())
    features = head.extract_context_feature([context_of(case, head.target_layer_ids)])
    positions = torch.arange(LENGTH + size)[None]
    states = head(block_of(case, size), features, positions[:, LENGTH:], positions[:, :LENGTH])
    logits: Tensor = case.target.lm_head(states)
    return logits[0, 1 : 1 + STEPS]


def deepspec(case: Case) -> Tensor:
    """Its DFlash is DSpark without the two small heads."""
    family = "gemma4" if "gemma" in case.name else "qwen3"
    build = theirs(f"deepspec.modeling.dspark.{family}.config:build_draft_config")
    config = build(target_config=deepspec_target(case), model_args=_Arguments(**case.config))
    config._attn_implementation = "sdpa"
    with gemmas_rotary(case, "deepspec.modeling.dspark.gemma4.modeling"):
        head = theirs(f"deepspec.modeling.dspark.{family}.modeling:{config.architectures[0]}")(config)
    randomise(head)
    save(case.folder, config.to_dict(), head.state_dict())
    states = head._forward_backbone(
        position_ids=torch.arange(LENGTH + head.block_size)[None],
        noise_embedding=head.embed_tokens(block_of(case, head.block_size)),
        target_hidden_states=context_of(case, head.target_layer_ids),
    )[:, None, :STEPS]
    logits: Tensor = head.compute_logits(states)
    if head.markov_head is not None:
        tokens = block_of(case, STEPS, STEPS)[:, None]
        logits = head.markov_head.apply_block_logits(logits, token_ids=tokens, hidden_states=states)
    return logits[0, 0]


class _Arguments(SimpleNamespace):
    def __contains__(self, name: str) -> bool:
        return hasattr(self, name)


def speculators(case: Case) -> Tensor:
    """Its training pass, with one anchor in place of sampled ones."""
    switches = {"block_size": STEPS + 2, **case.config}
    switches["draft_vocab_size"] = DRAFTED if switches.pop("reduced_vocabulary", False) else VOCABULARY
    algorithm = switches.pop("speculators_model_type")
    layer = Qwen3Config(**SIZES, num_hidden_layers=2, **switches.pop("layer", {}))
    layer._attn_implementation = "eager"
    if layer.sliding_window:  # it counts a window from the anchor, and engines from each row, so this one holds all
        layer.sliding_window = 2 * case.text.shape[1]
    about = {
        "algorithm": algorithm,
        "proposal_methods": [theirs("speculators.proposals.greedy:GreedyTokenProposalConfig")()],
        "default_proposal_method": "greedy",
        "verifier": {"name_or_path": str(case.target_folder), "architectures": []},
    }
    head_class = theirs("speculators:SpeculatorModel").registry[algorithm]
    config = head_class.config_class(
        transformer_layer_config=layer,
        speculators_config=about,
        aux_hidden_state_layer_ids=[1, 5, 9],
        mask_token_id=MASK,
        **switches,
    )
    head = head_class(config)
    randomise(head)
    head.embed_tokens.weight.copy_(case.target.model.embed_tokens.weight)  # it saves no copy of the target's tables
    if config.draft_vocab_size == VOCABULARY:
        head.lm_head.weight.copy_(case.target.lm_head.weight)
    head.save_pretrained(case.folder)

    ones = torch.ones_like(case.text)
    inputs = entering(case, config.aux_hidden_state_layer_ids), case.text, ones, case.hidden[-1], 0 * ones
    first = 0 if config.sample_from_anchor else 1
    rows = slice(first, first + STEPS)
    with patch("speculators.models.dflash.core.select_anchors", return_value=(ANCHOR, torch.tensor([True]))):
        states, logits, *_ = head._backbone_forward(*inputs, max_anchors=1)
        if algorithm == "dspark":
            with patch("speculators.models.dspark.core.compute_metrics", lambda biased, *_, **__: (biased, None)):
                _, logits, _ = head(*inputs, max_anchors=1)
    if algorithm == "dflash2":
        previous = block_of(case, STEPS, STEPS)[0]
        return among_candidates(*head.candidate_selector.select(logits[0, rows], states[0, rows], previous))
    drafted: Tensor = logits[0, rows]
    return drafted
