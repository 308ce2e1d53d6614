"""A tiny model with a byte-level tokenizer, and that model as llama.cpp's converter lays it out."""

from pathlib import Path

import gguf
import torch
from tiny import TEMPLATE, make_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL = ["<s>", "</s>", "<|im_end|>"]
MERGES = [("Ġ", "Ġ"), ("Ġ", "i"), ("s", "o")]
PIECES = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}


def make_source(folder, **config):
    """Its rows are whole blocks of 32, and its tokenizer splits digits as SmolLM2's does."""
    make_model(folder, **SHAPE, vocab_size=len(PIECES), **config)
    inner = Tokenizer(models.BPE({piece: token for token, piece in enumerate(PIECES)}, MERGES))
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    inner.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


def kind_of(key, weight, kind, others):
    """llama-quantize gives some matrices a wider type. Here those that `others` names are in Q5_1."""
    return "F32" if weight.ndim == 1 else "Q5_1" if any(name in key for name in others) else kind


def rounded(weight, kind):
    kind = gguf.GGMLQuantizationType[kind]
    return torch.tensor(gguf.dequantize(gguf.quantize(weight.detach().numpy(), kind), kind))


def as_rounded(source, kind, others=()):
    """The source in transformers, with the matrices that a file of this type holds."""
    module = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    for key, weight in module.named_parameters():
        weight.copy_(rounded(weight, kind_of(key, weight, kind, others)))
    return module


def convert(
    source, path, kind="F32", others=(), change=lambda writer: None, family=None, splitter="smollm", **splitting
):
    config = AutoConfig.from_pretrained(source)
    writer = gguf.GGUFWriter(Path(path), family or config.model_type, **splitting)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(PIECES)
    writer.add_token_types([gguf.TokenType.CONTROL if piece in SPECIAL else gguf.TokenType.NORMAL for piece in PIECES])
    writer.add_token_merges([" ".join(pair) for pair in MERGES])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_chat_template(TEMPLATE)
    change(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for key, weight in AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).named_parameters():
        if config.model_type == "llama" and ("q_proj" in key or "k_proj" in key):
            weight = weight.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).reshape(weight.shape)
        own_kind = gguf.GGMLQuantizationType[kind_of(key, weight, kind, others)]
        data = gguf.quantize(weight.detach().numpy(), own_kind)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight", ".bias")), data, raw_dtype=own_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
