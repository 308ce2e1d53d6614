"""The heads that claims.py trains, as arguments of `mtpsim.train`."""

from typing import Any

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 400_000
EPOCHS = 2
GLM_DEPTH = 7
TOP_KS = (16, 64, 256)
FRACTIONS = (16, 8, 4, 2)

Variants = dict[str, dict[str, Any]]

_GLM = {"attention_top_k": 64, "loss": "kl"}
_SHARED = {**_GLM, "cache": "frozen", "reuse_indices": True}
VARIANTS: Variants = {
    "mtp": {},
    "eagle-3": {"drafter": "eagle", "inputs": "chosen"},
    "kl": {"loss": "kl"},
    "eagle-1": {"drafter": "eagle", "inputs": "last"},  # also `--drafter mtp --cache growing`
    "acceptance": {"loss": "acceptance"},
    "eagle-3-kl": {"drafter": "eagle", "inputs": "chosen", "loss": "kl"},
    "glm-baseline": {**_GLM, "cache": "growing"},
    "glm-shared": _SHARED,
    "glm-end-to-end": {**_SHARED, "loss": "acceptance"},
    "own-frozen": {"cache": "frozen"},
    "last-layer": {"cache": "last"},
    "three-blocks": {"blocks": 3},
    "seed-1": {"seed": 1},
    "seed-2": {"seed": 2},
    "one-step": {"steps": 1},
    **{f"tokens-{TOKENS // fraction}": {"tokens": TOKENS // fraction} for fraction in reversed(FRACTIONS)},
}
# As in DeepSeek's own recipe, sparse attention goes on from a dense head: here `mtp`, for one more short pass.
_MORE = {"tokens": TOKENS // 4, "epochs": 1}
CONTINUED: Variants = {
    **{f"anew-{k}": {**_MORE, "attention_top_k": k} for k in TOP_KS},
    **{f"once-{k}": {**_MORE, "attention_top_k": k, "reuse_indices": True} for k in TOP_KS},
    "full": _MORE,
}
SAMPLED = ["glm-baseline", "glm-shared", "glm-end-to-end", "mtp", "kl", "acceptance"]
