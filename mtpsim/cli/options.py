"""The flags that several commands share, and how a request's fields become a command's flags."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from typer import Option

import mtpsim
from mtpsim.policy import DEFAULT_DEPTH, MAX_BATCH, MAX_DEPTH, MAX_TREE
from mtpsim.registry import LOSSY_RULES, VERIFIERS
from mtpsim.settings import COMPARE_PROMPTS, DEFAULT_DRAFT_MODEL, DEFAULT_DRAFTERS, DEVICE_MAPS, FIGURE_SIZES

# The groups of flags in --help, in order. A command's own groups come before these.
MODELS = "Models and drafters"
PROMPTS = "Prompts"
DRAFTING = "Drafting and verifying"
SAMPLING = "Sampling"
HARDWARE = "Device and precision"
OUTPUT = "Output"
GROUPS = (MODELS, PROMPTS, DRAFTING, SAMPLING, HARDWARE, OUTPUT)


def flag(group: str, text: str, *names: str, default: str | bool = True) -> Any:
    """`default` is what --help says of the default, where its value would not tell."""
    return Option(*names, help=text, show_default=default, rich_help_panel=group)


ModelName = Annotated[str, flag(MODELS, "The target: a name on huggingface.co, a folder, or a GGUF file.")]
Drafters = Annotated[
    str | None,
    flag(
        MODELS,
        "Names such as native, suffix or mtp+lookup; heads or draft models, by folder or hub name; or file.py:Class. "
        "On another model, the default leaves out those that do not suit it.",
        default=",".join(DEFAULT_DRAFTERS),
    ),
]
DraftModel = Annotated[
    str | None, flag(MODELS, "The model behind `draft` and `draft-int8`.", default=DEFAULT_DRAFT_MODEL)
]
DrafterOption = Annotated[
    list[str] | None,
    flag(
        MODELS,
        "KEY=VALUE for a head, for `suffix`, or for your own drafter's class. Repeat it for more.",
        "--head-option",
        "--drafter-option",
    ),
]

PromptSource = Annotated[
    str | None,
    flag(
        PROMPTS,
        "spec-bench, humaneval, a file (text, JSON, CSV, TSV or Parquet) or folder, or - for standard input.",
        default="the built-in set",
    ),
]
PromptField = Annotated[
    str | None, flag(PROMPTS, "The column or field that holds the prompt, or a path such as body.messages.")
]
Limit = Annotated[
    int | None,
    flag(PROMPTS, "Take the first N prompts.", default=f"all of a file; {COMPARE_PROMPTS} of the 60 built in"),
]
Every = Annotated[
    int, flag(PROMPTS, "Take one prompt in N, before any --limit. Of the built-in set it keeps every category.")
]
Turns = Annotated[str, flag(PROMPTS, "first, or all: later turns follow the model's own answers.")]
System = Annotated[str | None, flag(PROMPTS, "A system message for prompts that have none.")]
TemplateKwargs = Annotated[
    str | None, flag(PROMPTS, 'Options for the chat template, such as {"enable_thinking": false}.')
]
Raw = Annotated[bool, flag(PROMPTS, "Skip the chat template.", "--raw")]

Depth = Annotated[int, flag(DRAFTING, f"Drafts per round, from 0 (plain decoding) to {MAX_DEPTH}.")]
DepthOrAuto = Annotated[
    str | None,
    flag(
        DRAFTING,
        f"Drafts per round, from 0 (plain decoding) to {MAX_DEPTH}; or auto, for as many as pay on this machine.",
        default=str(DEFAULT_DEPTH),
    ),
]
Tree = Annotated[int | None, flag(DRAFTING, f"Draft a tree of up to {MAX_TREE} tokens.", default="0, a chain")]
Fastest = Annotated[bool, flag(DRAFTING, "Choose the depth and the tree for this machine.", "--fastest")]
Batch = Annotated[str, flag(DRAFTING, f"Requests that are decoded together, such as 1,4,16; up to {MAX_BATCH}.")]
GreedyDrafts = Annotated[bool, flag(DRAFTING, "When sampling, propose the drafter's top token.", "--greedy-drafts")]
Verify = Annotated[
    str,
    flag(
        DRAFTING,
        f"The rule that accepts drafts: {' or '.join(VERIFIERS)}. "
        f"Lossy, so that the text changes: {', '.join(LOSSY_RULES)}, or your own file.py:Class.",
    ),
]
VerifyOption = Annotated[
    list[str] | None,
    flag(
        DRAFTING,
        "KEY=VALUE for a lossy rule. Several values, as in delta=0,0.3,0.6, are each run. Repeat it for more.",
        "--verify-option",
    ),
]

MaxNewTokens = Annotated[int, flag(SAMPLING, "The longest answer.")]
Temperature = Annotated[float, flag(SAMPLING, "0 is greedy.")]
TopP = Annotated[float, flag(SAMPLING, "Sample from this much of the probability mass.")]
TopK = Annotated[int, flag(SAMPLING, "Sample from this many tokens; 0 is all.")]
Seed = Annotated[int, flag(SAMPLING, "Seeds all sampling.")]

Device = Annotated[str, flag(HARDWARE, "A torch device. auto is cuda if there is one.")]
Runner = Annotated[
    str, flag(HARDWARE, "tuned (mtpsim's CPU kernels) or transformers. auto is tuned where the model allows.")
]
Dtype = Annotated[
    str,
    flag(
        HARDWARE,
        "float32, bfloat16, float16, or on the tuned runner int8 or int4; a draft model follows it there. "
        "auto is float32 on a CPU, the checkpoint's own on a GPU, and as stored for a GGUF file in Q8_0 or Q4_0.",
    ),
]
DeviceMap = Annotated[
    str | None, flag(HARDWARE, f"Spread a large model over the GPUs and the host: {', '.join(DEVICE_MAPS)}.")
]

RunFolder = Annotated[
    Path | None,
    flag(OUTPUT, "The run folder. The same command goes on in it after a kill.", default="a new one under runs/"),
]
Extend = Annotated[
    bool,
    flag(
        OUTPUT,
        "Add drafters, depths, temperatures, batch sizes, lossy rules or prompts to the run in --out.",
        "--extend",
    ),
]
ChartSize = Annotated[str, flag(OUTPUT, f"Of the charts: {' or '.join(FIGURE_SIZES)}.")]
Json = Annotated[bool, flag(OUTPUT, "Print one JSON object. Progress and notices go to stderr.", "--json")]


# By the field of a request.
SHARED: dict[str, Any] = {
    "drafters": Drafters,
    "prompts": PromptSource,
    "limit": Limit,
    "every": Every,
    "prompt_field": PromptField,
    "turns": Turns,
    "model": ModelName,
    "draft_model": DraftModel,
    "drafter_options": DrafterOption,
    "depth": DepthOrAuto,
    "tree": Tree,
    "fastest": Fastest,
    "batch": Batch,
    "max_new_tokens": MaxNewTokens,
    "temperature": Temperature,
    "top_p": TopP,
    "top_k": TopK,
    "greedy_drafts": GreedyDrafts,
    "verify": Verify,
    "verify_options": VerifyOption,
    "seed": Seed,
    "raw": Raw,
    "system": System,
    "template_kwargs": TemplateKwargs,
    "out": RunFolder,
    "extend": Extend,
    "size": ChartSize,
}
# With --model, these make a Model. Each has its default.
OF_A_MODEL: dict[str, tuple[Any, str | None]] = {
    "device": (Device, "auto"),
    "runner": (Runner, "auto"),
    "dtype": (Dtype, "auto"),
    "device_map": (DeviceMap, None),
}
PYTHON_ONLY = ("progress", "on_tokens", "on_outcome")

Request = TypeVar("Request")


def flags_of(
    request_type: type[Request], **own: Any
) -> Callable[[Callable[[Request, bool], None]], Callable[..., None]]:
    """Give a command a flag for each field of its request, and --json. `own` describes flags that are not SHARED.

    The command is called with the request, and with whether to print JSON. A field with no default is required,
    unless it may be None.
    """
    described = SHARED | own
    fields = inspect.signature(request_type).parameters
    flags = {name: (described[name], _default(field)) for name, field in fields.items() if name not in PYTHON_ONLY}
    opens_a_model = "model" in fields and described["model"] is ModelName
    if opens_a_model:
        flags |= OF_A_MODEL
    flags["as_json"] = Json, False
    flags = dict(sorted(flags.items(), key=lambda item: _place_in_help(item[1][0])))

    def decorate(command: Callable[[Request, bool], None]) -> Callable[..., None]:
        def run(as_json: bool, **keywords: Any) -> None:
            if opens_a_model:
                keywords["model"] = mtpsim.Model(keywords["model"], **{name: keywords.pop(name) for name in OF_A_MODEL})
            if "progress" in fields:
                keywords["progress"] = True
            command(request_type(**keywords), as_json)

        run.__name__ = command.__name__
        run.__doc__ = command.__doc__
        run.__annotations__ = {name: annotation for name, (annotation, _) in flags.items()}
        parameters = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            for name, (annotation, default) in flags.items()
        ]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        return run

    return decorate


def _default(field: inspect.Parameter) -> Any:
    is_optional = field.default is field.empty and str(field.annotation).endswith("| None")
    return None if is_optional else field.default


def _place_in_help(annotation: Any) -> int:
    group = get_args(annotation)[1].rich_help_panel
    return GROUPS.index(group) if group in GROUPS else -1
