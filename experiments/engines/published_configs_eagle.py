"""EAGLE-3 and P-EAGLE heads, built and run by their authors' classes, for published_configs.py."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoConfig, DeepseekV3Config, DynamicCache, LlamaConfig

from experiments.engines.published_configs_common import (
    DRAFTED,
    MASK,
    SIZES,
    START,
    STEPS,
    Case,
    randomise,
    save,
    theirs,
)

LENGTH = START + 1
CAUSAL = torch.full((1, 1, LENGTH, LENGTH), -torch.inf).triu(1)
POSITIONS = torch.arange(LENGTH)[None]
# P-EAGLE's rows: the verified text, and then the later steps of the round at START
ANCHORS = torch.tensor([*range(LENGTH), *[START] * (STEPS - 1)])
DEPTHS = torch.tensor([*[0] * LENGTH, *range(1, STEPS)])


def eagle_logits(case: Case) -> Tensor | None:
    """It saves the head, and returns the logits of the round at START, whose drafts are the text's own tokens."""
    if "PEagleDraftModel" in case.config.get("architectures", ()):
        return specforge_peagle(case)
    runners = {
        "SpecForge": specforge,
        "AngelSlim": angelslim,
        "TorchSpec": torchspec,
        "DeepSpec": deepspec,
        "speculators": speculators,
    }
    return runners[case.repository](case)


def outputs_of(case: Case, layers: Sequence[int] | None = None) -> Tensor:
    """Side by side. The three trainers that share the default count a layer's output, and so does DeepSpec."""
    count = case.target.config.num_hidden_layers
    layers = layers or case.config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids")
    return torch.cat([case.hidden[layer + 1][:, :LENGTH] for layer in layers or (1, count // 2 - 1, count - 4)], -1)


def tokens_by_step(case: Case) -> Iterator[Tensor]:
    return (case.text[:, step + 1 :][:, :LENGTH] for step in range(STEPS))


def built(case: Case, path: str, config: Any) -> Any:
    head = theirs(path)(config)
    randomise(head)
    save(case.folder, case.config, head.state_dict())
    return head


def specforge(case: Case) -> Tensor:
    config: Any = LlamaConfig.from_dict(deepcopy(case.config))
    head = built(case, "specforge.modeling.draft.llama3_eagle:LlamaForCausalLMEagle3", config)
    positions = POSITIONS.expand(3, 1, -1) if "mrope_section" in config.rope_parameters else POSITIONS
    states = head.project_hidden_states(outputs_of(case))
    cache: list[list[Tensor]] = [[], []]
    logits = []
    for tokens in tokens_by_step(case):
        states = head.backbone(head.embed_input_ids(tokens), states, cache, CAUSAL, positions)
        logits.append(head.compute_logits(states)[0, START])
    return torch.stack(logits)


def specforge_peagle(case: Case) -> Tensor:
    """Its training pass, with the rows of one round in place of sampled ones."""
    config = LlamaConfig.from_dict(deepcopy(case.config))
    head = built(case, "specforge.modeling.draft.peagle:PEagleDraftModel", config)
    trainer = theirs("specforge.algorithms.peagle.model:OnlinePEagleModel")(head, MASK)
    hidden = torch.nn.functional.pad(outputs_of(case), (0, 0, 0, STEPS))
    tokens = case.text[:, 1:][:, : LENGTH + STEPS]
    with (
        patch("specforge.algorithms.peagle.model.generate_cod_sample_indices", return_value=(ANCHORS, DEPTHS)),
        patch("specforge.algorithms.peagle.model.compute_peagle_metrics", lambda logits, **_: (logits, None)),
    ):
        logits: Tensor = trainer(tokens, None, None, torch.ones_like(tokens), hidden)[0]
    return logits[0, START:]


def angelslim(case: Case) -> Tensor:
    config = LlamaConfig(**deepcopy(case.config))
    module = "angelslim.compressor.speculative.train.models.draft.llama_eagle3"
    head = built(case, f"{module}:{case.config['architectures'][0]}", config)
    states = head.combine_hidden_states(outputs_of(case))
    cache: list[list[Tensor]] = [[], []]
    logits = []
    for tokens in tokens_by_step(case):
        states, cache = head.encode_layers(head.embed_input_ids(tokens), states, cache, CAUSAL, POSITIONS, True)
        logits.append(head.compute_logits(states)[0, START])
    return torch.stack(logits)


def torchspec(case: Case) -> Tensor:
    (architecture,) = case.config["architectures"]
    is_latent = "Deepseek" in architecture
    config: Any = (DeepseekV3Config if is_latent else LlamaConfig).from_dict(deepcopy(case.config))
    config.rope_theta = case.config["rope_theta"]  # it is written for transformers 4, which had these two apart
    config.rope_scaling = case.config.get("rope_scaling")
    module = "deepseek_eagle" if is_latent else "llama3_eagle"
    head = built(case, f"torchspec.models.draft.{module}:{architecture}", config)
    states = head.project_hidden_states(outputs_of(case))
    cache: list[Tensor | None] = [None, None]
    logits = []
    for tokens in tokens_by_step(case):
        states, *cache = head.backbone(head.embed_input_ids(tokens), states, CAUSAL, POSITIONS, *cache)
        logits.append(head.compute_logits(states)[0, START])
    return torch.stack(logits)


def deepspec(case: Case) -> Tensor:
    """As it drafts, with a cache."""
    family = "gemma4" if "gemma" in case.name else "qwen3"
    build = theirs(f"deepspec.modeling.eagle3.{family}.config:build_draft_config")
    config = build(target_config=deepspec_target(case), model_args=SimpleNamespace(**case.config))
    config._attn_implementation = "sdpa"
    with gemmas_rotary(case, "deepspec.modeling.eagle3.gemma4.modeling"):
        head = theirs(f"deepspec.modeling.eagle3.{family}.modeling:{config.architectures[0]}")(config)
    randomise(head)
    save(case.folder, config.to_dict(), head.state_dict())
    cache = DynamicCache()
    states = outputs_of(case, config.target_layer_ids)
    states = head.extend_draft_cache(states, case.text[:, 1 : LENGTH + 1], POSITIONS, cache)
    logits = [head.compute_logits(states)]
    for position in range(LENGTH, START + STEPS):
        states = head.extend_draft_cache(states, case.text[:, [position + 1]], torch.tensor([[position]]), cache)
        logits.append(head.compute_logits(states))
    return torch.cat(logits, 1)[0]


def gemmas_rotary(case: Case, module: str) -> AbstractContextManager[Any]:
    """DeepSpec makes transformers' rotary embedding with an argument that is gone. The target's is the same one."""
    return patch(f"{module}.Gemma4TextRotaryEmbedding", lambda *_, **__: case.target.model.rotary_emb)


def deepspec_target(case: Case) -> Any:
    """The target's config. Gemma's is laid out as the transformers that DeepSpec pins had it."""
    config = deepcopy(case.target.config)
    if config.model_type != "gemma4_text":
        return config
    full = config.per_layer_config[config.layer_types.index("full_attention")]
    sizes = {"global_head_dim": full.head_dim, "num_global_key_value_heads": full.num_key_value_heads}
    text = type(config).from_dict(config.to_dict() | {"per_layer_config": None})
    for key, size in sizes.items():
        setattr(text, key, size)
    text.per_layer_config = None
    return SimpleNamespace(model_type="gemma4", text_config=text)


def speculators(case: Case) -> Tensor | None:
    switches = dict(case.config)
    algorithm = switches.pop("speculators_model_type")
    if algorithm not in ("eagle3", "peagle"):
        save(case.folder, case.config, {})
        return None
    layer = AutoConfig.for_model(**switches.pop("layer"), **SIZES)
    layer._attn_implementation = "eager"
    about = {
        "algorithm": algorithm,
        "proposal_methods": [theirs("speculators.proposals.greedy:GreedyTokenProposalConfig")()],
        "default_proposal_method": "greedy",
        "verifier": {"name_or_path": str(case.target_folder), "architectures": []},
    }
    head_class = theirs("speculators:SpeculatorModel").registry[algorithm]
    config = head_class.config_class(
        transformer_layer_config=layer, draft_vocab_size=DRAFTED, speculators_config=about, **switches
    )
    head = head_class(config)
    randomise(head)
    head.save_pretrained(case.folder)

    layers = theirs("speculators.models.utils:resolve_target_layer_ids")(
        config.eagle_aux_hidden_state_layer_ids, str(case.target_folder)
    )
    hidden = torch.cat([case.hidden[layer][:, :-1] for layer in layers], -1)
    tokens = case.text[:, 1:]
    steps = list[Tensor]()
    with head.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0])):
        if algorithm == "eagle3":
            head(hidden, tokens, torch.zeros_like(tokens), ttt_steps=STEPS)
            return torch.stack(steps)[:, START]
        with (
            patch("speculators.models.peagle.core.generate_cod_sample_indices", return_value=(ANCHORS, DEPTHS)),
            patch("speculators.models.peagle.core.compute_metrics", return_value=(None, None)),
        ):
            head(hidden, tokens, torch.zeros_like(tokens), verifier_last_hidden_states=case.hidden[-1][:, :-1])
    return steps[0][START:]
