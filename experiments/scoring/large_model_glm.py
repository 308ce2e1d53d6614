"""GLM-5.3 at its true width, in random FP8 weights: one dense layer, one expert layer and the MTP layer.

    python -m experiments.scoring.large_model_glm write FOLDER
    python -m experiments.scoring.large_model_glm score FOLDER > experiments/scoring/results/large_model_glm.json

The first writes 25 GB. The second scores 10,000 tokens within 12 GB, and extrapolates the time to all 78 layers.
Random weights wrote no text, so the tokens are random too. The test of the text runs, and its refusal is overruled.
The extrapolation is 3 dense layers, 75 expert layers, and 8 times all the rest, since a random head's rounds end at
their first step and a trained one's may take all eight. Both measured layers have an indexer, which only 21 of the 78
do. Longer texts cost more for each token, since transformers computes all of sparse attention and then masks it.
Keep the machine idle.
"""

import json
import math
import os
import resource
import sys
from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest import mock

import torch
import typer
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import mtpsim
from mtpsim.files import require_ours, require_space
from mtpsim.machine import describe_machine
from mtpsim.targets.layerwise.passes import Passes

SIZES = json.loads((files("mtpsim") / "data/architectures/glm-5.3.json").read_text())
# The rest of GLM-5.3's config, from its copy in knapcio/GLM-5.3-4x-DGX-Spark-TP4, boot_preflight_glm53_config.json.
SETTINGS = {
    "dtype": "bfloat16",
    "eos_token_id": [154820, 154827, 154829],
    "pad_token_id": 154820,
    "index_share_for_mtp_iteration": True,
    "max_position_embeddings": 1048576,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "num_key_value_heads": 64,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_theta": 8000000, "rope_type": "default"},
    "routed_scaling_factor": 2.5,
}
# As SGLang's tests describe GLM-5.2's FP8 checkpoint. Norms, and these matrices, are not quantised.
BLOCK = 128
QUANTISATION = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
UNQUANTISED = ("embed_tokens.weight", "lm_head.weight", "mlp.gate.weight", "weights_proj.weight", "eh_proj.weight")

LAYERS = 2
SHARD_BYTES = 2**30
POOL = 2**27
CODE_SIZE = 100  # the standard deviation of FP8 codes, which end at 448
PROMPT_TOKENS = 200
ANSWER_TOKENS = 800
DEEPEST = 8

app = typer.Typer()


def cut_to(layers: int) -> dict[str, Any]:
    """Each has an indexer, which in the whole model only about one in four does."""
    kinds = {"mlp_layer_types": ["dense"] + ["sparse"] * (layers - 1), "indexer_types": ["full"] * layers}
    return {**SIZES, **SETTINGS, **kinds, "num_hidden_layers": layers, "first_k_dense_replace": 1}


def stored_shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    """The MTP layer is stored as one more layer, and each expert's matrices by themselves."""
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(AutoConfig.for_model(**cut_to(LAYERS + 1)))
    width = SIZES["hidden_size"]
    inner = SIZES["moe_intermediate_size"]
    for name, tensor in module.state_dict().items():
        if ".experts." not in name:
            yield name, tuple(tensor.shape)
        elif name.endswith("down_proj"):
            for expert in range(len(tensor)):
                path = name.replace("down_proj", str(expert))
                yield f"{path}.gate_proj.weight", (inner, width)
                yield f"{path}.up_proj.weight", (inner, width)
                yield f"{path}.down_proj.weight", (width, inner)
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        yield f"model.layers.{LAYERS}.{norm}.weight", (width,)
    yield f"model.layers.{LAYERS}.eh_proj.weight", (width, 2 * width)


def random_tensors() -> Iterator[dict[str, Tensor]]:
    """Drawing 22 billion values would take minutes, so a matrix is made of stretches of one pool, at random places.

    Layers add little to a token's embedding. So tokens stay unlike, and spread over the experts as trained ones do.
    """
    torch.manual_seed(0)
    normal = torch.randn(POOL)
    codes = (CODE_SIZE * normal).clamp(-448, 448).to(torch.float8_e4m3fn)

    def drawn(pool: Tensor, shape: tuple[int, ...]) -> Tensor:
        values = pool.new_empty(shape)
        for part in values.view(-1).split(POOL // 8):
            first = int(torch.randint(POOL - len(part), ()))
            part.copy_(pool[first : first + len(part)])
        return values

    normal = normal.bfloat16()
    for name, shape in stored_shapes():
        size = 1 if "embed_tokens" in name else 0.5 / math.sqrt(shape[-1])
        if len(shape) == 1:
            yield {name: torch.zeros(shape) if name.endswith("bias") else torch.ones(shape, dtype=torch.bfloat16)}
        elif name.endswith(UNQUANTISED):
            yield {name: drawn(normal, shape).mul_(size)}
        else:
            scales = size / CODE_SIZE * (0.75 + 0.5 * torch.rand([math.ceil(side / BLOCK) for side in shape]))
            yield {name: drawn(codes, shape), f"{name}_scale_inv": scales}


def shards() -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for tensors in random_tensors():
        if sum(tensor.nbytes for tensor in shard.values()) >= SHARD_BYTES:
            yield shard
            shard = {}
        shard |= tensors
    yield shard


@app.command()
def write(folder: Path) -> None:
    require_ours(folder)
    require_space(folder, 26 * 10**9, "choose another folder")
    words = Tokenizer(models.WordLevel({str(token): token for token in range(SIZES["vocab_size"])}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(cut_to(LAYERS) | {"quantization_config": QUANTISATION}, indent=2))
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards()):
        name = f"model-{number:05}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        homes |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def drop_from_page_cache(folder: Path) -> None:
    """The whole model could never lie there, so the time must include reading from the disk. It needs Linux."""
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@app.command()
def score(folder: Path, texts: int = 10, max_memory: str = "12GB") -> None:
    tokens = torch.randint(150_000, (texts, PROMPT_TOKENS + ANSWER_TOKENS), generator=torch.Generator().manual_seed(0))
    rows = [{"prompt_token_ids": text[:PROMPT_TOKENS], "token_ids": text[PROMPT_TOKENS:]} for text in tokens.tolist()]
    layer_seconds = []
    run_layer = Passes.run_layer

    def timed_layer(passes: Passes, layer: int, advance: Callable[[int], object]) -> None:
        started = perf_counter()
        run_layer(passes, layer, advance)
        layer_seconds.append(perf_counter() - started)

    drop_from_page_cache(folder)
    with TemporaryDirectory(dir=folder.parent) as scratch, mock.patch.object(Passes, "run_layer", timed_layer):
        os.environ["MTPSIM_CACHE"] = scratch
        answers = Path(scratch, "answers.jsonl")
        answers.write_text("".join(json.dumps(row) + "\n" for row in rows))
        started = perf_counter()
        mtpsim.score(
            answers,
            model=str(folder),
            drafters=["native"],
            depths=range(1, DEEPEST + 1),
            max_memory=max_memory,
            unfit="keep",
            out=Path(scratch, "run"),
            progress=True,
        )
        seconds = perf_counter() - started

    dense, experts = layer_seconds
    rest = seconds - dense - experts
    dense_layers = SIZES["first_k_dense_replace"]
    all_layers = dense_layers * dense + (SIZES["num_hidden_layers"] - dense_layers) * experts
    result = {
        "format": 1,
        "machine": describe_machine(torch.device("cpu")),
        "tokens": tokens.numel(),
        "max_memory": max_memory,
        "checkpoint_gb": sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e9,
        "peak_resident_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        "seconds": {"dense_layer": dense, "expert_layer": experts, "text_test_and_replay": rest},
        # A random head's rounds end at their first step. A trained one's may take every step.
        "extrapolated_hours": (all_layers + DEEPEST * rest) / 3600,
    }
    json.dump(result, sys.stdout, indent=2)


if __name__ == "__main__":
    app()
