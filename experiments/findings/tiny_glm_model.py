"""Train a model of a few million parameters in GLM-5's architecture, on the source of Python's standard library."""

import inspect
import sysconfig
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor
from tqdm import trange
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

LENGTH = 192
BATCH = 8
TOP_K = 32
END = "<end>"
SPARSE_FROM = 0.7  # of the steps. Until then attention is full, and the indexer only learns to imitate it.
CONFIG: dict[str, Any] = {
    **{"vocab_size": 2048, "hidden_size": 192, "num_hidden_layers": 4, "max_position_embeddings": LENGTH},
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 48},
    **{"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32},
    **{"first_k_dense_replace": 1, "intermediate_size": 384, "routed_scaling_factor": 1.0},
    **{"n_routed_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    **{"index_topk": TOP_K, "index_n_heads": 4, "index_head_dim": 32},
    **{"indexer_types": ["full", "full", "full", "shared"], "bos_token_id": 0, "eos_token_id": 0},
}


def library_sources() -> tuple[list[str], list[str]]:
    """Files to train on, and one in eight to measure on."""
    texts = [path.read_text(errors="replace") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))]
    return [text for index, text in enumerate(texts) if index % 8], texts[::8]


def train_tokenizer(texts: list[str]) -> Any:
    inner = Tokenizer(models.BPE())
    level = pre_tokenizers.ByteLevel
    inner.pre_tokenizer = level(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    options: dict[str, Any] = {"special_tokens": [END], "initial_alphabet": level.alphabet(), "show_progress": False}
    inner.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=CONFIG["vocab_size"], **options))
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=END)


class Helpers:
    """What the next-token loss does not train: the indexers, and the biases that keep the experts' loads even."""

    def __init__(self, module: Any) -> None:
        self.losses: list[Tensor] = []
        self._inputs: dict[str, Any] = {}
        self.indexers = [layer.self_attn.indexer for layer in module.model.layers if layer.self_attn.indexer]
        for layer in module.model.layers:
            if indexer := layer.self_attn.indexer:
                indexer.register_forward_pre_hook(lambda _, __, named: self._inputs.update(named), with_kwargs=True)
                layer.self_attn.register_forward_hook(self._imitate)
            if hasattr(layer.mlp, "gate"):
                layer.mlp.gate.register_forward_hook(self._balance)

    def _imitate(self, attention: Any, _: Any, output: tuple[Tensor, ...]) -> None:
        """Cross-entropy from the indexer's scores to where attention looked."""
        inputs = {name: value.detach() if isinstance(value, Tensor) else value for name, value in self._inputs.items()}
        with mock.patch.object(glm, "select_indexer_tokens", lambda scores, *_, **__: scores):
            scores = inspect.unwrap(glm.GlmMoeDsaIndexer.forward)(attention.indexer, **inputs)
        wanted = output[1].detach().mean(1)
        self.losses.append(-(wanted * scores.masked_fill(wanted == 0, -1e4).log_softmax(-1)).sum(-1).mean())

    def _balance(self, router: Any, _: Any, output: tuple[Tensor, ...]) -> None:
        load = output[2].flatten().bincount(minlength=router.num_experts).float()
        router.e_score_correction_bias += 0.003 * (load.mean() - load).sign()


def train_model(folder: Path, steps: int) -> dict[str, Any]:
    texts, _ = library_sources()
    tokenizer = train_tokenizer(texts)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.tensor([token for text in texts for token in tokenizer.encode(text + END)])
    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("glm_moe_dsa", **CONFIG), attn_implementation="eager"
    )
    helpers = Helpers(module)
    losses = []
    optimiser = torch.optim.AdamW(module.parameters(), betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    for step in (bar := trange(steps, desc="Training the model", mininterval=5)):
        optimiser.param_groups[0]["lr"] = 0.003 * min((step + 1) / 40, 1, 2.5 * (1 - step / steps))
        for indexer in helpers.indexers:
            indexer.index_topk = TOP_K if step >= SPARSE_FROM * steps else LENGTH
        batch = tokens[torch.randint(len(tokens) - LENGTH, (BATCH, 1), generator=generator) + torch.arange(LENGTH)]
        helpers.losses.clear()
        loss = module(batch, labels=batch, use_cache=False).loss
        optimiser.zero_grad()
        (loss + 0.1 * sum(helpers.losses)).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimiser.step()
        losses.append(loss.item())
        bar.set_postfix(loss=losses[-1], indexer=helpers.losses[-1].item(), refresh=False)
    tokenizer.save_pretrained(folder)
    module.save_pretrained(folder)
    last = losses[-max(1, steps // 20) :]
    return {"parameters": module.num_parameters(), "tokens": steps * BATCH * LENGTH, "loss": sum(last) / len(last)}
