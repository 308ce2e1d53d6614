"""From the flags of `train` to the design of an `mtp` or `eagle` head."""

from dataclasses import replace

from mtpsim.errors import MtpsimError
from mtpsim.heads.base import HeadConfig
from mtpsim.heads.mtp.block import OWN_CACHES, MtpDesign
from mtpsim.heads.options import Options

USUAL = {"mtp": {"cache": "chosen", "inputs": "last"}, "eagle": {"cache": "growing", "inputs": "chosen"}}


def new_options(kind: str, options: Options) -> Options:
    whole = Options(**{**USUAL[kind], "blocks": 1, "attention_top_k": 0, "reuse_indices": False, **options.given})
    if kind == "eagle" and whole.cache != "growing":
        raise MtpsimError(f"an eagle head has a growing cache; give --drafter mtp with --cache {whole.cache}")
    if whole.blocks != 1 and whole.cache in OWN_CACHES:
        raise MtpsimError("a block for each step needs the target's cache; give --cache chosen or --blocks 1")
    return _with_sound_indices(whole)


def continued_options(options: Options, parent: MtpDesign) -> Options:
    reuses = parent.reuse_indices and options.attention_top_k != 0
    kept = {"attention_top_k": parent.attention_top_k, "reuse_indices": reuses, **options.given}
    return _with_sound_indices(replace(options, **kept))


def _with_sound_indices(options: Options) -> Options:
    if options.reuse_indices and not options.attention_top_k:
        raise MtpsimError("--reuse-indices has no indices to reuse; give --attention-top-k too")
    return options


def design_for(head_config: HeadConfig) -> MtpDesign:
    """Every design has twice the target's query heads. Its FFN shrinks to pay for keys, values and further inputs."""
    offered, options, target = head_config
    checkpoint = target.checkpoint
    config = checkpoint.config.per_layer_config[0]
    own_cache = options.cache in OWN_CACHES
    reads = offered.reads
    if own_cache:
        reads = ()
    elif options.cache == "last":
        reads = tuple(checkpoint.last_kv_heads)
    inputs = offered.inputs if options.inputs == "chosen" else ()
    kv_heads = len(reads) or checkpoint.kv_shape[0]

    extra_columns = len(inputs) * offered.width  # of `width` weights each, where a unit of the FFN has three
    if own_cache:
        extra_columns += 2 * kv_heads * offered.head_size
    ffn_size = getattr(config, "intermediate_size", None)
    if not isinstance(ffn_size, int):
        ffn_size = 8 * offered.width // 3
    return MtpDesign(
        kind=offered.kind,
        width=offered.width,
        vocabulary_size=offered.vocabulary_size,
        head_size=offered.head_size,
        reads=reads,
        inputs=inputs,
        blocks=options.blocks or 1,
        ffn_size=max(ffn_size // 4, ffn_size - round(extra_columns / 24) * 8),
        kv_heads=kv_heads,
        group=2 * config.num_attention_heads // kv_heads,
        cache=str(options.cache) if own_cache else "target",
        attention_top_k=options.attention_top_k or 0,
        reuse_indices=bool(options.reuse_indices),
    )
