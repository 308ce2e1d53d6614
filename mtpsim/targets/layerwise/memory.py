"""The memory that a model takes a layer at a time, beside what the process already holds. Each figure errs high."""

import ctypes
import math
import platform

from mtpsim.errors import MtpsimError
from mtpsim.targets.checkpoint import Checkpoint
from mtpsim.targets.layerwise.runner import LayerwiseRunner
from mtpsim.targets.layerwise.stack import CHUNK, Parts
from mtpsim.targets.support import decoder_of

FLOAT = 4
SPARE = 250e6  # what the allocator holds on to, code that is loaded later, and the rounds of a run
SCORED_AT_ONCE = 256
COPIES_OF_LOGITS = 5
COPIES_OF_A_STATE = 3  # as tensors, packed, and as it is read
DRAFTS_KEPT = 4  # on average, by a round of the MTP layer
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
DRIFT = 50e6  # by which two launches may differ in what they hold


def keep_some_freed_memory() -> None:
    """glibc would hand each pass's activations back to the system, and fault them in again. SPARE covers what stays."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**27)


def state_bytes(checkpoint: Checkpoint, parts: Parts) -> int:
    """Of one token between two layers."""
    config = checkpoint.config
    heads, size = checkpoint.kv_shape
    shared = 4 * heads * size if getattr(config, "num_kv_shared_layers", None) else 0  # two layers' keys and values
    chosen = 2 * (getattr(config, "index_topk", None) or 0)
    return FLOAT * (checkpoint.values_kept(len(parts.kv_heads), len(parts.hidden_layers)) + shared + chosen)


def waiting_bytes(runner: LayerwiseRunner, parts: Parts) -> int:
    """Of one token within a layer. At the experts it has two states, two noted outputs, an input and a sum."""
    checkpoint = runner.stack.checkpoint
    state = state_bytes(checkpoint, parts)
    return 2 * state + 4 * FLOAT * int(checkpoint.config.hidden_size) if any(runner.experts) else state


def _pass_bytes(runner: LayerwiseRunner, rows: int, positions: int) -> int:
    """Of some rows' pass through a layer, in which they attend to so many positions."""
    checkpoint = runner.stack.checkpoint
    config = checkpoint.config
    heads = config.num_attention_heads
    widest = max(max(runner.weights.empty[name].shape, default=1) for names in runner.layer_names for name in names)
    for_each_row = 4 * widest + 8 * config.hidden_size
    for_each_row += 4 * config.num_hidden_layers * (getattr(config, "hidden_size_per_layer_input", None) or 0)
    key_size = config.qk_nope_head_dim + config.qk_rope_head_dim if checkpoint.is_latent else checkpoint.kv_shape[1]
    value_size = config.v_head_dim if checkpoint.is_latent else key_size
    for_each_position = 3 * heads * (key_size + value_size)
    # torch's fused attention holds only a mask. Any other, and an indexer, holds the scores of each head.
    is_fused = decoder_of(runner.module).config._attn_implementation == "sdpa" and key_size == value_size
    for_each_pair = 3 * max(1 if is_fused else heads, getattr(config, "index_n_heads", None) or 0)
    return int(FLOAT * (rows * for_each_row + positions * for_each_position + rows * positions * for_each_pair))


def needed_bytes(runner: LayerwiseRunner, longest: int, parts: Parts) -> int:
    """To run texts of up to `longest` tokens, and then to replay them with a head as wide as a layer."""
    weights = runner.weights
    layer = max(weights.bytes_of(names) for names in runner.layer_names)
    reading = max(weights.empty[name].nbytes for names in runner.layer_names for name in names)
    expert = max((experts.bytes_each for mixtures in runner.experts for experts in mixtures), default=0)
    text = longest * COPIES_OF_A_STATE * waiting_bytes(runner, parts)
    one_chunk = _pass_bytes(runner, min(CHUNK, longest), longest)
    running = layer + max(reading, 2 * expert + one_chunk)

    checkpoint = runner.stack.checkpoint
    logits = COPIES_OF_LOGITS * SCORED_AT_ONCE * FLOAT * checkpoint.config.vocab_size
    drafting = one_chunk
    if checkpoint.has_mtp_layer:  # it takes a chunk of rounds with a chunk of the prompt, and attends to drafts too
        rounds = min(CHUNK, longest)
        drafting = 2 * expert + _pass_bytes(runner, min(2 * CHUNK, longest), longest + DRAFTS_KEPT * rounds)
    replaying = runner.output.bytes_to_come + logits + drafting
    return int(SPARE + text + max(running, replaying))


def require_room(name: str, needed: int, most_bytes: int, is_cap: bool) -> None:
    """`is_cap` tells the user's limit from the machine's."""
    if needed <= most_bytes:
        return
    least = math.ceil((needed + DRIFT) / 1e8) / 10
    remedy = f"give --max-memory {least:g}GB or more" if is_cap else "use a larger machine"
    raise MtpsimError(
        f"{name} needs {least:g} GB a layer at a time, with these drafters and the longest of these texts, and "
        f"{'--max-memory is' if is_cap else 'there is'} {most_bytes / 1e9:.3g} GB; {remedy}"
    )
