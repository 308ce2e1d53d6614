"""Block drafters: DFlash, DFlash2, DSpark, Domino and DFlare, in each framework's form. The tensors say which."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from mtpsim.heads.dflash.correctors import (
    CONFIDENCE,
    GATE,
    RECURRENCE,
    CandidateSelector,
    Corrector,
    MarkovHead,
    PrefixGru,
    Surroundings,
    corrector_type,
)
from mtpsim.heads.dflash.drafting import LoadedBlockHead
from mtpsim.heads.dflash.model import FUSION_WEIGHTS, BlockDesign, DFlashHead
from mtpsim.heads.formats.base import EMBEDDINGS, OFFSETS, OUTPUT, SPARE, Convention, Keys
from mtpsim.heads.formats.llama import SLIDING, LlamaLoader
from mtpsim.heads.vocabulary import DraftVocabulary, FixedVocabulary, capped
from mtpsim.targets.model import Model

USUAL_BLOCK_SIZE = 16  # what z-lab's code and TorchSpec's trainer take if none is given
MASK_EMBEDDING = "mask_embedding"
FIRST_CONVOLUTION = "layers.0.attention_conv"
MARKOV_VARIANTS = {"gated": f"{GATE}.weight", "rnn": f"{RECURRENCE}.weight"}
DEEPSPEC = re.compile("(Qwen3|Gemma4)DSparkModel")
RENAMED = {
    r"^(encoder\.fc|context_proj)\.": "fc.",  # in transformers, and in TorchSpec
    r"^(encoder\.output_norm_enc|context_norm)\.": "hidden_norm.",
    r"^final_norm\.": "norm.",
    r"^logit_head\.": "",  # in SpecForge's early checkpoints
    r"_codebook\.weight$": "_codebook",  # as z-lab's class saves itself
    r"self_attn\.([kv]_proj_target)": r"\1",
}


def _our_name(name: str) -> str:
    for pattern, replacement in RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def _sliding_layers(config: Mapping[str, Any]) -> list[bool]:
    return [kind == SLIDING for kind in config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]]


def _windows(config: Mapping[str, Any]) -> tuple[int | None, ...]:
    sliding_layers = _sliding_layers(config)
    window = config.get("swa_window_size", config.get("sliding_window"))
    all_have_windows = bool(config.get("use_swa")) and not any(sliding_layers)
    return tuple(window if slides or all_have_windows else None for slides in sliding_layers)


def _convolution_sizes(tensors: Mapping[str, Tensor]) -> tuple[int, int]:
    """The taps of DFlash2's convolutions, and their groups of channels."""
    if f"{FIRST_CONVOLUTION}.base_kernel" not in tensors:
        return 0, 0
    _, taps, width = tensors[f"{FIRST_CONVOLUTION}.base_kernel"].shape
    groups = len(tensors[f"{FIRST_CONVOLUTION}.kernel_projection.weight"]) // (2 * taps)
    if not groups or width % groups:
        raise ValueError("the groups of its convolutions do not divide its width")
    return taps, groups


def _named_parts(config: Mapping[str, Any]) -> dict[str, str]:
    """What its config or its architecture adds to DFlash, with a tensor of each."""
    family = str([config.get(key) for key in ("architectures", "speculators_model_type", "projector_type")]).lower()
    parts = {}
    if config.get("markov_rank"):
        parts["a Markov head"] = MarkovHead.sign
        if (variant := config.get("markov_head_type")) in MARKOV_VARIANTS:
            parts[f"a Markov head of the type {variant}"] = MARKOV_VARIANTS[variant]
    if config.get("selector_rank", "dflash2" in family):
        parts["a candidate selector"] = CandidateSelector.sign
    if config.get("conv_kernel_size", "dflash2" in family):
        parts["convolutions"] = f"{FIRST_CONVOLUTION}.base_kernel"
    if "domino" in family:
        parts["Domino's GRU"] = PrefixGru.sign
    return parts


def _stored_parts(tensors: Mapping[str, Tensor], width: int) -> dict[str, int | str]:
    """What its tensors say of those parts, under the keys of a config."""
    stored: dict[str, int | str] = {"enable_confidence_head": f"{CONFIDENCE}.weight" in tensors}
    if MarkovHead.sign in tensors:
        stored["markov_rank"] = tensors[MarkovHead.sign].shape[-1]
        variants = (variant for variant, tensor in MARKOV_VARIANTS.items() if tensor in tensors)
        stored["markov_head_type"] = next(variants, "vanilla")
    if CandidateSelector.sign in tensors:
        stored["selector_rank"] = tensors[CandidateSelector.sign].shape[-1]
    taps, groups = _convolution_sizes(tensors)
    if taps:
        stored |= {"conv_kernel_size": taps, "conv_group_size": width // groups}
    return stored


def _samples_from_anchor(config: Mapping[str, Any], kind: str) -> bool:
    """DSpark's trainers shift the labels without saying so, and DeepSpec trains its DFlash heads as DSpark's class."""
    stated = config.get("sample_from_anchor", config.get("shift_label"))
    if stated is not None:
        return bool(stated)
    return kind == MarkovHead.kind or "DSpark" in str(config.get("architectures"))


class DFlashLoader(LlamaLoader):
    def __init__(self, name: str, target: Model, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        tensors = {_our_name(key): tensor for key, tensor in tensors.items()}
        config = {**config, **(config.get("dflash_config") or {})}
        corrector = corrector_type(tensors)
        self.kind = "dflare" if FUSION_WEIGHTS in tensors else corrector.kind
        super().__init__(name, target, config, tensors)

        targets = target.checkpoint.config
        self.require_same("width", config.get("target_hidden_size") or config["hidden_size"], targets.hidden_size)
        # In TorchSpec, num_target_layers counts the layers that the head reads.
        layer_count = config.get("target_num_hidden_layers", config.get("num_target_layers"))
        self.require_same("number of layers", layer_count, target.checkpoint.layer_count)
        layers = config.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in config["target_layer_ids"]]
        self.stated = Convention(layers=tuple(layers), sample_from_anchor=_samples_from_anchor(config, self.kind))
        if self.kind == MarkovHead.kind and "sample_from_anchor" not in config and self._is_speculators:
            self.doubtful = ["sample_from_anchor"]  # speculators then takes true, and vLLM false
        self._block_size = int(config.get("block_size", USUAL_BLOCK_SIZE))
        self._mask_token = int(config["mask_token_id"])
        if self._block_size < 2 or not 0 <= self._mask_token < targets.vocab_size:
            raise ValueError("its block_size is under 2, or its mask_token_id is not one of the target's")
        if "block_size" not in config:
            remark = f"The config of {name} has no block_size. It is taken to be {USUAL_BLOCK_SIZE}"
            self.overrule("block_size", USUAL_BLOCK_SIZE, f"{remark}, unless --head-option block_size gives it.")
        for part, tensor in _named_parts(config).items():
            self.require_part(part, tensor, tensors)
        if not config.get("kv_lora_rank"):  # every trainer's block layer has them, whatever its model_type
            self.require_query_norms()
        self.follow_tensors(config, _stored_parts(tensors, config["hidden_size"]))
        self._conv_taps, self._conv_groups = _convolution_sizes(tensors)

        self.corrector = corrector(tensors, self._surroundings(tensors, corrector))
        beside_backbone = self.corrector.shapes()
        if MASK_EMBEDDING in tensors:
            beside_backbone[MASK_EMBEDDING] = (config["hidden_size"],)
        self.take_with_tables(config, tensors, (*SPARE, *beside_backbone))
        self.take(tensors, beside_backbone, spare=list(tensors))
        self._own_mask = self.tensors.get(MASK_EMBEDDING)
        self.tensors = {key: tensor for key, tensor in self.tensors.items() if key not in beside_backbone}
        if DEEPSPEC.search(str(config.get("architectures"))) and not self._is_speculators:
            self.expect_tables(EMBEDDINGS, OUTPUT)

    def _surroundings(self, tensors: Mapping[str, Tensor], corrector: type[Corrector]) -> Surroundings:
        config = self._config
        size = config.get("vocab_size", self.target.checkpoint.config.vocab_size)
        tokens = torch.arange(len(tensors[OUTPUT]) if OUTPUT in tensors else size)
        if OFFSETS in tensors and tensors[OFFSETS].shape == tokens.shape:  # any other shape is refused with the tables
            tokens = tokens + tensors[OFFSETS]
        top_k = int(config["selector_top_k"]) if corrector is CandidateSelector else 1
        if top_k < 1:
            raise ValueError("its selector_top_k is under 1")
        return Surroundings(
            target=self.target,
            embed=self.embed,
            width=config["hidden_size"],
            tokens=tokens,
            vocabulary_size=size,
            logit_scale=config.get("logit_scale") or 1.0,
            top_k=top_k,
            uncorrected=int(config.get("pure_draft_prefix_len", 0)),
        )

    @property
    def options(self) -> list[str]:
        return [*super().options, "block_size"]

    def outline(self, convention: Convention) -> DFlashHead:
        config = self.config_under(convention)
        sliding_layers = _sliding_layers(config)
        # Within the block, sliding layers are causal and the others are not, unless the config says otherwise.
        causal = config.get("is_causal", config.get("causal"))
        usually_sees_ahead = config.get("model_type") == "muse_glimmer_assistant"
        usually_sees_ahead |= config.get("speculators_model_type") == "dflash2"
        sees_ahead = config.get("sliding_window_non_causal", usually_sees_ahead)
        design = BlockDesign(
            **self.design_fields(convention.layers or ()),
            config=config,
            tensor_names=self._tensor_names,
            block_size=convention.block_size or self._block_size,
            mask_token=self._mask_token,
            first_draft=0 if convention.sample_from_anchor else 1,
            windows=_windows(config),
            causal_layers=tuple(slides and not sees_ahead if causal is None else causal for slides in sliding_layers),
            conv_taps=self._conv_taps,
            conv_groups=self._conv_groups,
        )
        with torch.device("meta"):
            return DFlashHead(design)

    def config_keys(self, convention: Convention) -> Keys:
        layers = list(convention.layers or ())
        prefix = "dflash_config." if "dflash_config" in self._config else ""
        keys: Keys = {f"{prefix}target_layer_ids": [layer - 1 for layer in layers]}
        if self._config.get("aux_hidden_state_layer_ids"):
            keys = {"aux_hidden_state_layer_ids": layers}
        keys[f"{prefix}sample_from_anchor"] = convention.sample_from_anchor
        if convention.block_size:
            keys[f"{prefix}block_size"] = convention.block_size
        for key, value in super().config_keys(convention).items():
            name = key.rpartition(".")[2]
            keys[prefix + name if name in ("use_swa", "swa_window_size") else key] = value
        return keys

    @property
    def _stated_window(self) -> int:
        return max(window or 0 for window in _windows(self._config))

    def _window_keys(self, window: int) -> Keys:
        """The layers' types stay, since they also say which layers are causal."""
        if any(_sliding_layers(self._config)) and "swa_window_size" not in self._config:
            return {"sliding_window": window or None}
        return {"use_swa": bool(window), "swa_window_size": window or None}

    def load(self, convention: Convention) -> LoadedBlockHead:
        outline = self.outline(convention)
        outline.input_dtype = self.target.dtype
        mask = self.embed([self._mask_token])[0] if self._own_mask is None else self._own_mask
        outline.mask_embedding = mask.to(self.target.device, self.target.dtype)
        module = partial(self.with_weights, outline)
        return LoadedBlockHead(
            outline, self.tensors, self.target, self.embed, module, lambda _: self.vocabulary, self.corrector
        )

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """z-lab's code scales the target's embeddings by the head's own config."""
        if EMBEDDINGS in self.tensors or "input_embedding_scale" not in self._config:
            return super().embed(tokens)
        return float(self._config["input_embedding_scale"]) * self.target.runner.embed(tokens)

    @cached_property
    def vocabulary(self) -> DraftVocabulary:
        """Likewise the products with the target's output matrix."""
        config = self._config
        if OUTPUT in self.tensors or not config.keys() & {"output_multiplier", "final_logit_softcapping"}:
            return super().vocabulary
        scale = float(config.get("output_multiplier", 1))
        cap = config.get("final_logit_softcapping")
        products = self.target.runner.output_products
        return FixedVocabulary(self.target, lambda draft_states: capped(scale * products(draft_states.float()), cap))
