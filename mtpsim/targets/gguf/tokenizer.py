"""A GGUF file's tokenizer and end tokens. transformers builds it, and llama.cpp's llama-vocab.cpp has the last word."""

from pathlib import Path
from typing import Any

from tokenizers import normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import convert_gguf_tokenizer, get_gguf_tokenizer

from mtpsim.errors import MtpsimError
from mtpsim.targets.gguf.config import ORIGINAL

# By `tokenizer.ggml.pre`. The first kind starts a text with a token, and looks a whole word up before it merges.
WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")
SPLITTERS = (*WHOLE_WORDS, "qwen2", "deepseek-r1-qwen", "gpt-2", "smollm")
SPACE = "\u2581"  # as sentencepiece writes it
END_KEYS = ("eos", "eot", "eom")
# Those of llama.cpp's end tokens that these families have. It knows them by their text.
END_TEXTS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "</s>", "<EOT>"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
}


def end_tokens_of(metadata: dict[str, Any]) -> list[int]:
    stated = {metadata[key] for end in END_KEYS if (key := f"tokenizer.ggml.{end}_token_id") in metadata}
    pieces = metadata.get("tokenizer.ggml.tokens", ())
    return sorted(stated | {token for token, piece in enumerate(pieces) if piece in END_TEXTS})


def tokenizer_of(name: str, path: Path) -> Any:
    family, stated, options = get_gguf_tokenizer(str(path))
    kind = stated.get("tokenizer_type")
    splitter = stated.get("pre_tokenizer_type")
    if kind != "llama" and (kind != "gpt2" or splitter not in SPLITTERS):
        raise MtpsimError(
            f"{name} has a tokenizer that is not read from GGUF ({kind}, split as {splitter}); {ORIGINAL}"
        )
    backend, _ = convert_gguf_tokenizer(family, stated)
    if kind == "llama":  # llama.cpp puts a space before every stretch of text, also one that begins with a space
        prefix = [normalizers.Prepend(SPACE)] if stated.get("add_prefix_space", True) else []
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
        backend.pre_tokenizer = None
    elif splitter == "smollm":
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    elif splitter in WHOLE_WORDS:
        backend.model.ignore_merges = True
        options.setdefault("add_bos_token", True)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)
