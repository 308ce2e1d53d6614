"""Load every head config of five trainers, shrunk and with random weights, and compare with the authors' classes.

Each argument is a checkout, in a folder named as its project is. speculators keeps no config files, so a head of each
of its algorithms stands for them; its folder is from `pip install --no-deps --target speculators speculators loguru`.
The folder dflash is z-lab's package, installed likewise, which has the authors' classes of DFlash and DFlash2.

python -m experiments.engines.published_configs SpecForge speculators DeepSpec AngelSlim TorchSpec dflash \\
    > experiments/engines/results/published_configs.json
"""

import ast
import json
import logging
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
import typer
from tokenizers import Tokenizer, models
from torch import Tensor

import mtpsim
from experiments.engines.published_configs_common import (
    DRAFTED,
    MASK,
    SIZES,
    START,
    STEPS,
    VOCABULARY,
    WIDTH,
    Case,
    make_importable,
    theirs,
)
from experiments.engines.published_configs_eagle import eagle_logits
from mtpsim.heads.formats.base import Convention, Loader
from mtpsim.heads.formats.detection import loader_of
from mtpsim.heads.formats.files import HeadFiles
from mtpsim.heads.steppers import Branches

Config = dict[str, Any]

ROUNDING = 1e-4  # of the largest logit. A wrong convention makes a hundredth of it or more.
BLOCKS = re.compile("dflash|dspark|domino|dflare", re.IGNORECASE)
LAYERS = 12  # of a target, where a config does not tell
SHRUNK = SIZES | {
    **{"target_hidden_size": WIDTH, "mask_token_id": MASK, "sliding_window": 8, "mrope_section": [2, 3, 3]},
    **{"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12},
}
GEMMA = {
    **{"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
    **{"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
}
IDS = "eagle_aux_hidden_state_layer_ids"
SLIDING = {"sliding_window": 8, "use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}
LLAMA = {"model_type": "llama", "num_hidden_layers": 1}
QWEN = {"model_type": "qwen3", "num_hidden_layers": 2}
SWITCHES: dict[str, list[Config]] = {  # of speculators' algorithms, where the defaults are not all that is tried
    "eagle3": [
        {"layer": LLAMA},
        {"layer": LLAMA, "norm_before_residual": True, "norm_before_fc": True, IDS: [1, 5, 9]},
        {"layer": QWEN, "fc_norm": True, "norm_output": True, IDS: [2, 4, 6, 8]},
        {"layer": QWEN | SLIDING},
    ],
    "peagle": [{"layer": QWEN, "mask_token_id": MASK, "norm_before_residual": True}],
    "dflash": [{}, {"layer": SLIDING, "reduced_vocabulary": True, "sample_from_anchor": True}],
    "dflash2": [{}, {"layer": SLIDING, "conv_kernel_size": 3}],
    "dspark": [
        {},
        {"markov_head_type": "gated", "reduced_vocabulary": True, "sample_from_anchor": False},
        {"markov_head_type": "rnn", "confidence_head_with_markov": False},
    ],
}
Z_LAB = SIZES | QWEN | SLIDING | {"layer_types": ["sliding_attention", "full_attention"], "num_target_layers": LAYERS}
Z_LAB_BLOCK = {"block_size": 8, "mask_token_id": MASK, "target_layer_ids": [1, 5, 9]}
DFLASH2 = {
    **{"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 16},
    **{"input_embedding_scale": 2.0, "output_multiplier": 0.5, "final_logit_softcapping": 3.0},
}


def configs_in(checkout: Path) -> Iterator[tuple[str, Config]]:
    """With the path of each. A YAML file points at one of these, or has a plain EAGLE-3 sized by its target."""
    for path in sorted(checkout.rglob("*.json")):
        if "config" in str(path.parent.relative_to(checkout)) and '"architectures"' in path.read_text():
            yield str(path.relative_to(checkout)), json.loads(path.read_text())
    for path in sorted(checkout.glob("config/*/*.py")):  # DeepSpec's, each with a `model = dict(...)`
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "model":
                assert isinstance(node.value, ast.Call)
                config = {str(item.arg): ast.literal_eval(item.value) for item in node.value.keywords}
                yield str(path.relative_to(checkout)), config
    for path in sorted(checkout.glob("speculators/models/*/config.py")):
        algorithm = path.parent.name
        for number, switches in enumerate(SWITCHES.get(algorithm, [{}]), start=1):
            yield f"{path.relative_to(checkout)} ({number})", {"speculators_model_type": algorithm, **switches}
    if checkout.name == "dflash":  # z-lab's package, which keeps no config files either
        yield "DFlashDraftModel", Z_LAB | {"architectures": ["DFlashDraftModel"], "dflash_config": Z_LAB_BLOCK}
        second = {"architectures": ["DFlash2DraftModel"], "is_causal": False, "dflash_config": Z_LAB_BLOCK | DFLASH2}
        yield "DFlash2DraftModel", Z_LAB | second


def shrunk(config: Config) -> Config:
    """Only sizes and token ids change. What is absent or null stays so."""
    small = {}
    for key, value in config.items():
        if isinstance(value, dict):
            value = shrunk(value)
        elif key == "draft_vocab_size":
            value = VOCABULARY if value == config["vocab_size"] else DRAFTED
        elif value is not None:
            value = SHRUNK.get(key, value)
        small[key] = value
    if "kv_lora_rank" in config:
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small


def target_layers(config: Config) -> int:
    if stated := config.get("target_num_hidden_layers") or config.get("num_target_layers"):
        return int(stated)
    ids = config.get("target_layer_ids") or config.get("eagle_config", {}).get(IDS)
    return max(ids) + 3 if ids else LAYERS


@cache
def tiny_target(folder: Path, is_gemma: bool, layers: int) -> tuple[Any, mtpsim.Model]:
    folder /= f"target-{is_gemma}-{layers}"
    inner = Tokenizer(models.WordLevel({f"<{token}>": token for token in range(VOCABULARY)}, unk_token="<3>"))
    special = {"bos_token": "<0>", "eos_token": "<1>", "mask_token": f"<{MASK}>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)
    family, own = ("gemma4_text", GEMMA) if is_gemma else ("qwen3", {})
    config = transformers.AutoConfig.for_model(family, **SIZES, **own, num_hidden_layers=layers, initializer_range=0.1)
    torch.manual_seed(layers)
    module = transformers.AutoModelForCausalLM.from_config(config).eval()
    module.save_pretrained(folder)
    return module, mtpsim.Model(str(folder), device="cpu", runner="transformers")


def our_logits(loader: Loader, convention: Convention, text: list[int]) -> Tensor:
    """As it drafts in live decoding, on the CPU kernels where they can run it."""
    target = loader.target
    head = loader.load(convention)
    target.hidden_layers.update(head.outline.design.inputs)
    cache = target.runner.new_cache(len(text))
    states = target.runner.forward(text[: START + 1], cache, 0).states
    context = mtpsim.Context(text[: START + 2], states, cache, len(text), target)
    memory = head.stepper.new_memory(context)
    logits = [torch.tensor(head.vocabulary.logits(head.stepper.begin([memory], [context])))]
    for step in range(1, STEPS):
        draft_states = head.stepper.extend([Branches(memory, [text[START + 1 + step]], [2**step - 1])])
        logits.append(torch.tensor(head.vocabulary.logits(draft_states)))
    return torch.cat(logits)


def compared(case: Case, target: mtpsim.Model) -> Config:
    """Under the reading that a trial starts from, or else under another of the rotary bases that every trial includes.

    The trial itself is not run, since random weights leave it nothing to go by.
    """
    is_block = BLOCKS.search(case.name)
    wanted = (
        theirs("experiments.engines.published_configs_blocks:block_logits")(case) if is_block else eagle_logits(case)
    )
    try:
        loader = loader_of(HeadFiles(str(case.folder)), target)
    except mtpsim.MtpsimError as error:
        return {"status": "refused", "cause": str(error).replace(str(case.folder), "it")}
    if wanted is None:
        return {"status": "loads", "format": loader.kind}

    def errors_under(convention: Convention) -> list[float]:
        """At each step, as a share of the largest logit."""
        ours = our_logits(loader, convention, case.text[0].tolist())
        errors = (ours - wanted).abs().masked_fill(ours == wanted, 0)  # both may be minus infinity
        return [float(f"{error:.1e}") for error in errors.amax(1) / wanted.nan_to_num(neginf=0).abs().max()]

    def agrees(convention: Convention) -> bool:
        return all(error <= ROUNDING for error in errors_under(convention))

    reading = loader.stated.changed(loader.trained)
    status = "agrees"
    if not agrees(reading):
        others = [reading.changed(change) for change in loader.other_conventions(reading, 0) if change.rope_theta]
        fitting = list(filter(agrees, others))
        status = "agrees after a trial" if fitting else "differs"
        reading = fitting[0] if fitting else reading
    result: Config = {"status": status, "format": loader.kind, "errors": errors_under(reading)}
    if against_config := reading.change_from(loader.stated).fields:
        result |= {"against_config": against_config, "errors_as_configured": errors_under(loader.stated)}
    return result


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def main(checkouts: list[Path], only: str = "") -> None:
    """--only is a regular expression for the paths of the configs."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("mtpsim").setLevel(logging.ERROR)
    results: dict[str, Config] = {}
    with TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        for checkout in checkouts:
            make_importable(checkout)
            for name, config in configs_in(checkout):
                if not re.search(only, path := f"{checkout.name}/{name}"):
                    continue
                is_gemma = "gemma-4" in config.get("target_model_name_or_path", "")
                module, target = tiny_target(Path(scratch), is_gemma, target_layers(config))
                torch.manual_seed(0)
                text = torch.randint(4, VOCABULARY, (1, 24))
                hidden = module(text, output_hidden_states=True, use_cache=False).hidden_states
                folder = Path(scratch, f"head-{len(results)}")
                case = Case(checkout.name, name, shrunk(config), module, Path(target.name), text, hidden, folder)
                results[path] = compared(case, target)
                print(path, results[path])
    counts = Counter(result["status"] for result in results.values())
    print(
        json.dumps(
            {"format": 1, "transformers": transformers.__version__, "counts": counts, "configs": results}, indent=1
        )
    )


if __name__ == "__main__":
    typer.run(main)
