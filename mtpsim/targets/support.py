"""What is refused from a model's small files alone, before its weights are downloaded or loaded."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from mtpsim.errors import MtpsimError, first_line

TUNED_LAYOUTS = ("llama", "mistral", "qwen2", "qwen3")
INDEXED = "indexed_attention"
LINEAR = "linear_attention"
ROLLS_BACK = {"full_attention", "sliding_attention", "chunked_attention", INDEXED, LINEAR}
UNQUANTISED = "give the unquantised model"


def require_readable(name: str, folder: Path) -> None:
    """Files beside the config that change the model, and that loading it would pass over."""
    if (folder / "adapter_config.json").is_file():
        raise MtpsimError(
            f"{name} holds an adapter, and none is applied; merge it into its base model with peft's "
            "merge_and_unload, save that to a new folder, and give the folder"
        )
    if (folder / "hf_quant_config.json").is_file():
        raise MtpsimError(f"{name} is quantised, by scales that transformers does not apply; {UNQUANTISED}")
    if not (folder / "config.json").is_file():
        if files := sorted(folder.glob("*.gguf")):
            raise MtpsimError(f"{name} is a folder; give the path of one .gguf file in it, such as {files[0]}")
        raise MtpsimError(f"{name} has no config.json; give a model in transformers' format")


def gguf_refusal(name: str) -> MtpsimError:
    return MtpsimError(f"{name} is not itself a GGUF file; give the path of one .gguf file on this machine")


def auto_class(name: str, config: Any) -> Any:
    """The class that loads it. The text model of a multimodal one may only load inside its wrapper."""
    from transformers.models.auto import modeling_auto as auto

    if config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return auto.AutoModelForCausalLM
    if config.model_type in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return auto.AutoModelForImageTextToText
    raise MtpsimError(f"{name} is a {config.model_type} model, which does not write text; give a causal language model")


def rollback_refusal(name: str) -> MtpsimError:
    return MtpsimError(
        f"{name} has no plain KV cache to roll back after a rejected draft; "
        "give a decoder-only transformer with full, sliding-window, latent or sparse attention in at least one layer"
    )


def require_supported(name: str, config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise MtpsimError(f"{name} is an encoder-decoder model; give a decoder-only one")
    text = config.get_text_config()
    if config.model_type not in TUNED_LAYOUTS:  # these are known to be causal, and the lookup is slow to import
        auto_class(name, config)
    if _sees_later_tokens(text):
        raise MtpsimError(f"{name} attends to later tokens too, as an encoder does; give a causal language model")
    kinds = layer_types(text)
    if kinds - ROLLS_BACK or kinds == {LINEAR} or not hasattr(text, "num_attention_heads"):
        raise rollback_refusal(name)
    if quantisation := getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None):
        _require_dequantiser(name, dict(quantisation))


def _sees_later_tokens(config: Any) -> bool:
    """One pass along a saved answer would show such a model the very tokens that it is to predict."""
    if getattr(config, "use_bidirectional_attention", None) in (True, "all") or not getattr(config, "is_causal", True):
        return True
    if getattr(config, "is_decoder", True):
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES  # some decoders have that key too, and ignore it


def _require_dequantiser(name: str, quantisation: dict[str, Any]) -> None:
    """transformers loads a method that it does not know as if it were not quantised."""
    from transformers.quantizers.auto import AutoHfQuantizer

    try:
        AutoHfQuantizer.from_config(quantisation, pre_quantized=True).validate_environment(device_map=None)
    except Exception as error:
        method = quantisation.get("quant_method", "an unnamed method")
        cause = first_line(error).partition(" - ")[0]
        raise MtpsimError(
            f"{name} is quantised with {method}, which cannot load here: {cause}; {UNQUANTISED}"
        ) from error


class Size(NamedTuple):
    parameters: int
    layers: int  # those that run, each with its hidden states. LongCat's config counts each twice.


def size_of(name: str, config: Any) -> Size:
    if config.model_type in TUNED_LAYOUTS:  # building even an empty model would add a second to every launch
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * head_size
        tables = config.vocab_size if config.tie_word_embeddings else 2 * config.vocab_size
        layers = config.num_hidden_layers
        return Size(config.hidden_size * (layers * (attention + 3 * config.intermediate_size) + tables), layers)
    from copy import deepcopy

    with torch.device("meta"):
        empty = auto_class(name, config).from_config(deepcopy(config))
    if getattr(empty, "_is_stateful", False) and LINEAR not in layer_types(config.get_text_config()):
        raise rollback_refusal(name)
    lists = [part for part in decoder_of(empty).modules() if isinstance(part, torch.nn.ModuleList)]
    layers = len(max(lists, key=count_parameters)) if lists else config.get_text_config().num_hidden_layers
    return Size(count_parameters(empty), layers)


def count_parameters(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def decoder_of(module: Any) -> Any:
    """What returns the final states. For Llama 4, `get_decoder` gives that with the output layer around it."""
    decoder = module.get_decoder()
    return getattr(decoder, "model", decoder)


def has_bfloat16(device: torch.device) -> bool:
    """Older CUDA cards only emulate it."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def total_memory(device: torch.device | None) -> int:
    """In bytes, within a container's limit. None stands for the host and every GPU together."""
    if device is not None and device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    gpus = range(torch.cuda.device_count() if device is None else 0)
    return int(min(limits)) + sum(total_memory(torch.device("cuda", index)) for index in gpus)


def require_memory(what: str, needed: int, device: torch.device | None) -> None:
    if needed > (total := total_memory(device)):
        raise MtpsimError(
            f"{what} needs {needed / 1e9:,.1f} GB of memory for weights, and there is {total / 1e9:,.1f} GB; "
            "choose a smaller model or --dtype, give --device-map auto for several GPUs, "
            "or use `mtpsim project` for a large one"
        )


def layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())
