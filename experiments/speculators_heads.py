"""Have speculators make random EAGLE-3 and DFlash heads, and keep its own logits for speculators_check.py.

It runs in an environment of its own, since speculators needs an older transformers than mtpsim does.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig, AutoModelForCausalLM

LENGTH = 40
START = 30
STEPS = 4
DRAFTED = 512
LAYERS = [3, 14, 25]
SIZES = {"intermediate_size": 256, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32}
HEADS: dict[str, tuple[str, dict[str, Any]]] = {
    "eagle3": ("llama", {"norm_before_residual": False}),
    "eagle3-norm-first": ("llama", {"norm_before_residual": True, "norm_before_fc": True}),
    "eagle3-qwen3": ("qwen3", {"fc_norm": True, "norm_output": True}),
    "dflash": ("qwen3", {"block_size": STEPS + 1, "mask_token_id": 7}),
}


def make(name: str, model: str, target: Any) -> Any:
    (layout, switches) = HEADS[name]
    algorithm = name.split("-")[0]
    shape = {"hidden_size": target.config.hidden_size, "vocab_size": target.config.vocab_size, **SIZES}
    layer = AutoConfig.for_model(layout, **shape, num_hidden_layers=2 if algorithm == "dflash" else 1)
    layer._attn_implementation = "eager"
    about = SpeculatorsConfig(
        algorithm=algorithm,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=STEPS)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=model, architectures=[]),
    )
    shared = {"transformer_layer_config": layer, "draft_vocab_size": DRAFTED, "speculators_config": about, **switches}
    if algorithm == "dflash":
        head = DFlashDraftModel(DFlashSpeculatorConfig(**shared, aux_hidden_state_layer_ids=LAYERS))
    else:
        head = Eagle3DraftModel(Eagle3SpeculatorConfig(**shared, eagle_aux_hidden_state_layer_ids=LAYERS))
    for key, weight in head.named_parameters():
        weight.copy_(("norm" in key) + 0.05 * torch.randn_like(weight))
    head.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
    tokens = torch.randperm(target.config.vocab_size)[:DRAFTED].sort().values
    head.load_vocab_mappings(torch.isin(torch.arange(target.config.vocab_size), tokens), tokens - torch.arange(DRAFTED))
    return head.eval()


@torch.no_grad()
def main(folder: Path, model: str) -> None:
    """The logits are those of a round at START that is fed the text's own tokens."""
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    text = torch.randint(99, 999, (1, LENGTH))
    streams = target(text, output_hidden_states=True).hidden_states
    hidden = torch.cat([streams[layer] for layer in LAYERS], -1)
    results = {"text": text[0]}
    for name in HEADS:
        head = make(name, model, target)
        steps = list[torch.Tensor]()
        head.save_pretrained(folder / name)
        if name == "dflash":
            anchors = (torch.arange(LENGTH) == START + 1)[None]
            inputs = hidden, text, anchors, streams[-1], torch.zeros_like(text)
            results[name] = head._backbone_forward(*inputs, max_anchors=1)[1][0, 1:].clone()
            continue
        with head.lm_head.register_forward_hook(lambda _, __, logits, steps=steps: steps.append(logits[0, START])):
            head(hidden[:, :-1], text[:, 1:], torch.zeros_like(text[:, 1:]), ttt_steps=STEPS)
        results[name] = torch.stack(steps)
    save_file(results, folder / "logits.safetensors", {"start": str(START)})


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
