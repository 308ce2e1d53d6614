"""The targets and drafters that vllm_rounds.py serves."""

from dataclasses import dataclass, field

from experiments.engines.vllm_rounds_models import (
    DRAFT_TOKENS,
    MASK,
    PIECES,
    RANK,
    ROPE,
    SIZES,
    TARGET_LAYERS,
    WIDTH,
    Config,
    Shapes,
    layer_shapes,
    norm_shapes,
)

DEPTH = 4


@dataclass(frozen=True)
class Change:
    """To the drafter, on mtpsim's side alone."""

    config: Config = field(default_factory=dict)
    head_options: Config = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    method: str  # vLLM's name for it
    target: Config
    config: Config  # the drafter's own, if it has one
    shapes: Shapes  # of a head's tensors, or of the MTP layer's in the target
    fault: Change
    seed: str = "target"  # of the target. With some, it mostly repeats one token.
    opening: str = "<>"  # of each prompt
    departure: str | None = None  # what vLLM does otherwise than mtpsim
    as_vllm: Change | None = None  # makes mtpsim do the same


def speculators(kind: str, layer: Config, **fields: object) -> Config:
    about = {
        "algorithm": kind,
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": DEPTH}],
        "default_proposal_method": "greedy",
        "verifier": {"name_or_path": "target", "architectures": []},
    }
    return {
        "speculators_model_type": kind,
        "speculators_config": about,
        "transformer_layer_config": layer,
        "draft_vocab_size": len(DRAFT_TOKENS),
        **fields,
    }


LLAMA = SIZES | {"model_type": "llama", "num_hidden_layers": TARGET_LAYERS}
QWEN3 = LLAMA | {"model_type": "qwen3"}
GLM = SIZES | {
    "model_type": "glm4_moe",
    "num_hidden_layers": 6,
    "num_nextn_predict_layers": 1,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.5},
    "attention_bias": True,
    "use_qk_norm": True,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
}
GLM_MTP = {
    "model.layers.6.": (),
    "model.layers.6.eh_proj.weight": (WIDTH, 2 * WIDTH),
    **norm_shapes("model.layers.6.enorm", "model.layers.6.hnorm", "model.layers.6.shared_head.norm"),
}
QWEN35 = SIZES | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN35_MTP = {
    "mtp.layers.0.": (),
    "mtp.fc.weight": (WIDTH, 2 * WIDTH),
    **norm_shapes("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"),
}

FUSION: Shapes = {"fc.weight": (WIDTH, 3 * WIDTH)}
REDUCED_OUTPUT: Shapes = {"lm_head.weight": (len(DRAFT_TOKENS), WIDTH)}
OWN_TABLES: Shapes = {"embed_tokens.weight": (len(PIECES), WIDTH), "lm_head.weight": (len(PIECES), WIDTH)}
EAGLE3 = LLAMA | {"num_hidden_layers": 1}


def eagle3_shapes(layer: str) -> Shapes:
    return layer_shapes(layer, 2 * WIDTH) | norm_shapes(f"{layer}.hidden_norm", "norm") | FUSION | REDUCED_OUTPUT


BLOCK = QWEN3 | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
SLIDING_BLOCK = BLOCK | {"layer_types": ["sliding_attention"] * 2, "use_sliding_window": True, "sliding_window": 12}
BLOCK_INPUTS = {"mask_token_id": MASK, "target_layer_ids": [1, 3, 5]}
SPECULATORS_BLOCK = {"mask_token_id": MASK, "aux_hidden_state_layer_ids": [2, 4, 6], "sliding_window_non_causal": False}
DFLASH = BLOCK | {
    "architectures": ["DFlashDraftModel"],
    "num_target_layers": TARGET_LAYERS,
    "block_size": DEPTH + 1,
    "dflash_config": BLOCK_INPUTS,
}
DFLASH_SHAPES = (
    layer_shapes("layers.0", head_norms=True)
    | layer_shapes("layers.1", head_norms=True)
    | norm_shapes("hidden_norm", "norm")
    | FUSION
)

MARKOV = {
    "block_size": DEPTH,
    "markov_rank": RANK,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}


def dspark_shapes(vocabulary: int) -> Shapes:
    return DFLASH_SHAPES | {
        "lm_head.weight": (vocabulary, WIDTH),
        "markov_head.markov_w1.weight": (len(PIECES), RANK),
        "markov_head.markov_w2.weight": (vocabulary, RANK),
        "confidence_head.proj.weight": (1, WIDTH + RANK),
        "confidence_head.proj.bias": (1,),
    }


TAPS = 2
GROUP = 16
DFLASH2 = {"conv_kernel_size": TAPS, "conv_group_size": GROUP, "selector_rank": RANK, "selector_top_k": 16}
CONVOLUTIONS = [f"layers.{layer}.{part}_conv" for layer in (0, 1) for part in ("attention", "mlp")]
DFLASH2_SHAPES = DFLASH_SHAPES | {
    **{f"{name}.base_kernel": (2, TAPS, WIDTH) for name in CONVOLUTIONS},
    **{f"{name}.kernel_projection.weight": (2 * TAPS * WIDTH // GROUP, WIDTH) for name in CONVOLUTIONS},
    "candidate_selector.predecessor_codebook": (len(PIECES), RANK),
    "candidate_selector.successor_codebook": (len(PIECES), RANK),
    "candidate_selector.hidden_projection.weight": (RANK, WIDTH),
}

SHIFTED_LAYERS = Change(head_options={"layers": [1, 3, 5]})
WRONG_THETA = Change(head_options={"rope_theta": 10000})
UNNORMED_OUTPUT = Change(head_options={"norm_output": False})

CASES = {
    "eagle3": Case(
        "eagle3",
        LLAMA,
        EAGLE3 | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": len(DRAFT_TOKENS)},
        eagle3_shapes("midlayer"),
        WRONG_THETA,
    ),
    "eagle3-speculators": Case(
        "eagle3",
        QWEN3,
        speculators(
            "eagle3",
            EAGLE3,
            eagle_aux_hidden_state_layer_ids=[2, 4, 6],
            norm_before_residual=True,
            fc_norm=True,
            norm_output=True,
        ),
        eagle3_shapes("layers.0") | norm_shapes("fc_norm.0", "fc_norm.1", "fc_norm.2"),
        SHIFTED_LAYERS,
    ),
    "glm4.5": Case(
        "mtp",
        GLM,
        {},
        GLM_MTP,
        UNNORMED_OUTPUT,
        seed="d",
        departure="It zeroes the embedding in the MTP layer's first row, which is that of the prompt's second token.",
    ),
    "glm4.5-blank-second-token": Case("mtp", GLM, {}, GLM_MTP, UNNORMED_OUTPUT, seed="d", opening="<_"),
    "qwen3.5": Case("mtp", QWEN35, {}, QWEN35_MTP, UNNORMED_OUTPUT, seed="d"),
    "draft-model": Case(
        "draft_model",
        LLAMA,
        LLAMA | {"num_hidden_layers": 2},
        {},
        Change(config={"rope_parameters": ROPE | {"rope_theta": 10000.0}}),
    ),
    "dflash": Case("dflash", QWEN3, DFLASH, DFLASH_SHAPES, SHIFTED_LAYERS),
    "dflash-longer-block": Case(
        "dflash",
        QWEN3,
        DFLASH | {"block_size": 8},
        DFLASH_SHAPES,
        SHIFTED_LAYERS,
        departure="It cuts the block to the depth, so its rows see fewer masks.",
        as_vllm=Change(head_options={"block_size": DEPTH + 1}),
    ),
    "dflash-speculators-sliding": Case(
        "dflash",
        QWEN3,
        speculators("dflash", SLIDING_BLOCK, **SPECULATORS_BLOCK, block_size=DEPTH + 1),
        DFLASH_SHAPES | REDUCED_OUTPUT,
        Change(head_options={"window": 13}),
    ),
    "dflash-speculators-full": Case(
        "dflash",
        QWEN3,
        speculators("dflash", BLOCK, **SPECULATORS_BLOCK, block_size=DEPTH + 1),
        DFLASH_SHAPES | REDUCED_OUTPUT,
        SHIFTED_LAYERS,
        departure="It takes sliding_window_non_causal=false to make full layers causal too. speculators never does.",
        as_vllm=Change(config={"is_causal": True}),
    ),
    "dspark": Case(
        "dspark",
        QWEN3,
        BLOCK | BLOCK_INPUTS | MARKOV | {"architectures": ["Qwen3DSparkModel"], "num_target_layers": TARGET_LAYERS},
        dspark_shapes(len(PIECES)) | OWN_TABLES,
        SHIFTED_LAYERS,
    ),
    "dspark-speculators": Case(
        "dspark",
        QWEN3,
        speculators("dspark", BLOCK, **SPECULATORS_BLOCK, **MARKOV, sample_from_anchor=True),
        dspark_shapes(len(DRAFT_TOKENS)),
        WRONG_THETA,
    ),
    "dflash2": Case(
        "dflash",
        QWEN3,
        DFLASH | {"architectures": ["DFlash2DraftModel"], "dflash_config": BLOCK_INPUTS | DFLASH2},
        DFLASH2_SHAPES,
        SHIFTED_LAYERS,
    ),
}
