"""Tiny targets and drafters in their published forms, with random weights and yet with rounds of every length.

An output matrix has only two rows that are not zero, and they are opposite. So a model always picks one of those two
tokens, by a sign that depends on all its weights and inputs, and about half of any drafter's drafts are accepted.
"""

import re
import zlib
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from mtpsim.files import write_json

Config = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

PIECES = ["</s>", "<unk>", "<mask>", "<", ">", "_", *ascii_lowercase]
MASK = PIECES.index("<mask>")
BLANK = PIECES.index("_")  # its embedding is zero
PICKED = [PIECES.index("e"), PIECES.index("t")]
DRAFT_TOKENS = list(range(PICKED[0] % 3, len(PIECES), 3))  # a reduced vocabulary, which has both

WIDTH = 64
FFN = 96
HEADS = 4
KV_HEADS = 2
HEAD_SIZE = 32
RANK = 8
TARGET_LAYERS = 8  # the fewest for which EAGLE-3's usual layers differ and are in order
# With these three, where attention looks changes at each position and matters more than the newest token does.
# Otherwise a model soon repeats one token.
SHARPNESS = 4
EMBEDDING_SCALE = 0.3
ROPE = {"rope_type": "default", "rope_theta": 20.0}
SIZES: Config = {
    "vocab_size": len(PIECES),
    "hidden_size": WIDTH,
    "intermediate_size": FFN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1024,
    "rope_parameters": ROPE,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}


def random_tensor(seed: str, name: str, shape: tuple[int, ...]) -> Tensor:
    """It depends on its own name alone, and numpy's legacy generator never changes. So saved rounds stay valid."""
    generator = np.random.RandomState(zlib.crc32(f"{seed} {name}".encode()))
    noise = torch.tensor(generator.standard_normal(shape), dtype=torch.float32)
    gain = SHARPNESS if re.search(r"q_(proj|norm)\.weight", name) else 1
    if len(shape) == 1:
        return gain * (float("norm" in name) + 0.5 * noise)
    if re.search("embed_tokens|markov_w1|predecessor_codebook", name):
        noise[BLANK] = 0
        return EMBEDDING_SCALE * noise
    noise *= gain / shape[-1] ** 0.5
    if re.search("lm_head|markov_w2|successor_codebook", name):
        first, second = PICKED if shape[0] == len(PIECES) else map(DRAFT_TOKENS.index, PICKED)
        output = torch.zeros(shape)
        output[first] = noise[first]
        output[second] = -noise[first]
        return output
    if name.endswith("base_kernel"):
        noise[:, 0] += 1
    return noise


def save_weights(folder: Path, seed: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
    tensors = {name: random_tensor(seed, name, shape) for name, shape in shapes.items()}
    if shapes.get("lm_head.weight") == (len(DRAFT_TOKENS), WIDTH):
        tokens = torch.tensor(DRAFT_TOKENS)
        tensors["d2t"] = tokens - torch.arange(len(tokens))
        tensors["t2d"] = torch.isin(torch.arange(len(PIECES)), tokens)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def save_head(folder: Path, config: Config, shapes: Shapes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    save_weights(folder, "head", shapes)


def save_model(folder: Path, seed: str, config: Config, mtp_layer: Shapes) -> None:
    """With a tokenizer that has a token for each character."""
    inner = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(PIECES)}, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.FixedLength(1)
    inner.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", unk_token="<unk>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**deepcopy(config))).save_pretrained(folder)
    shapes = {name: tuple(tensor.shape) for name, tensor in load_file(folder / "model.safetensors").items()}
    last = re.compile(rf".*\.layers\.{config['num_hidden_layers'] - 1}\.")
    for name, shape in mtp_layer.items():
        if name.endswith("."):  # a prefix, for a layer like the model's last
            shapes |= {last.sub(name, key): size for key, size in shapes.items() if last.match(key)}
        else:
            shapes[name] = shape
    save_weights(folder, seed, shapes)


def layer_shapes(prefix: str, inputs: int = WIDTH, head_norms: bool = False) -> Shapes:
    shapes: Shapes = {
        "input_layernorm": (WIDTH,),
        "self_attn.q_proj": (HEADS * HEAD_SIZE, inputs),
        "self_attn.k_proj": (KV_HEADS * HEAD_SIZE, inputs),
        "self_attn.v_proj": (KV_HEADS * HEAD_SIZE, inputs),
        "self_attn.o_proj": (WIDTH, HEADS * HEAD_SIZE),
        "post_attention_layernorm": (WIDTH,),
        "mlp.gate_proj": (FFN, WIDTH),
        "mlp.up_proj": (FFN, WIDTH),
        "mlp.down_proj": (WIDTH, FFN),
    }
    if head_norms:
        shapes |= {"self_attn.q_norm": (HEAD_SIZE,), "self_attn.k_norm": (HEAD_SIZE,)}
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def norm_shapes(*names: str) -> Shapes:
    return {f"{name}.weight": (WIDTH,) for name in names}
