"""FLy here against vLLM's own kernel, on made-up logits. Run it where vLLM is installed; it needs no GPU.

TRITON_INTERPRET=1 python -m experiments.engines.vllm_fly
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch

from mtpsim.engine.lossy import DraftChain, LossyRule
from mtpsim.engine.lossy_rules import Fly
from mtpsim.engine.sampling import Draft, Sampler
from mtpsim.settings import Settings

ROUNDS = 60
TOKENS = 8


def load_kernel() -> Any:
    """Without a GPU, vLLM puts a stand-in for Triton. Triton's interpreter can run the real kernels."""
    modules = {"triton": "triton", "tl": "triton.language", "tldevice": "triton.language.extra.libdevice"}
    for name, module in modules.items():
        setattr(import_module("vllm.triton_utils"), name, import_module(module))
    return import_module("vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils").rejection_sample


def in_vllm(rejection_sample: Callable[..., Any], logits: np.ndarray, drafts: list[int], window: int) -> list[int]:
    rows = torch.arange(len(logits), dtype=torch.int32)
    emitted, counts = rejection_sample(
        target_logits=torch.tensor(logits),
        draft_logits_cache=None,
        draft_sampled=torch.tensor([0, *drafts], dtype=torch.int32),
        cu_num_logits=torch.tensor([0, len(logits)], dtype=torch.int32),
        pos=rows.long(),
        idx_mapping=torch.zeros(1, dtype=torch.int32),
        expanded_idx_mapping=torch.zeros_like(rows),
        expanded_local_pos=rows,
        temperature=torch.zeros(1),
        seed=torch.zeros(1, dtype=torch.int64),
        num_speculative_steps=len(drafts),
        fly_window_size=window,
    )
    return list(emitted[0, : counts[0]].tolist())


def main() -> None:
    kernel = load_kernel()
    rng = np.random.default_rng(0)
    for depth, window in ((2, 1), (8, 1), (8, 3)):
        rule = LossyRule(Fly(window), "fly", "fly", {})
        sampler = Sampler(Settings.of(depth, max_new_tokens=1), TOKENS, rng)
        same = 0
        forgiven = 0
        for _ in range(ROUNDS):
            logits = rng.normal(scale=4, size=(depth + 1, TOKENS)).astype(np.float32)
            drafts = [int(row.argmax() if rng.random() < 0.75 else rng.integers(TOKENS)) for row in logits[:-1]]
            emitted, places = rule.verify(DraftChain([0], 1, list(map(Draft, drafts)), None, logits, sampler, None))
            same += emitted == in_vllm(kernel, logits, drafts, window)
            forgiven += len(places)
        print(f"depth {depth}, window {window}: {same} of {ROUNDS} rounds are vLLM's, with {forgiven} drafts forgiven")


if __name__ == "__main__":
    main()
