"""The flags that several commands share, and how a request's fields become a command's flags."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

import mtpsim
from mtpsim.policy import DEFAULT_DEPTH, MAX_DEPTH, MAX_TREE
from mtpsim.registry import LOSSY_RULES, VERIFIERS
from mtpsim.settings import COMPARE_PROMPTS, DEFAULT_DRAFT_MODEL, DEFAULT_DRAFTERS, FIGURE_SIZES

MODELS = "Models"
DECODING = "Decoding"
OUTPUT = "Output"

ModelName = Annotated[
    str, Option("--model", help="The target: a name on huggingface.co, or a folder.", rich_help_panel=MODELS)
]
DraftModel = Annotated[
    str | None,
    Option(
        "--draft-model",
        help="The model behind `draft` and `draft-int8`.",
        show_default=DEFAULT_DRAFT_MODEL,
        rich_help_panel=MODELS,
    ),
]
Device = Annotated[
    str, Option("--device", help="A torch device. auto is cuda if there is one.", rich_help_panel=MODELS)
]
Runner = Annotated[str, Option("--runner", help="auto, tuned or transformers.", rich_help_panel=MODELS)]
Dtype = Annotated[
    str,
    Option(
        "--dtype",
        help="float32, bfloat16 or float16. auto is float32 on a CPU, and the checkpoint's own on a GPU.",
        rich_help_panel=MODELS,
    ),
]
DeviceMap = Annotated[
    str | None,
    Option("--device-map", help="auto spreads a large model over the GPUs and the host.", rich_help_panel=MODELS),
]
Depth = Annotated[
    int, Option("--depth", help=f"Drafts per round, from 0 (plain) to {MAX_DEPTH}.", rich_help_panel=DECODING)
]
DepthOrAuto = Annotated[
    str | None,
    Option(
        "--depth",
        help=f"Drafts in a row, from 0 (plain) to {MAX_DEPTH}; or auto, for as many as pay on this machine.",
        show_default=str(DEFAULT_DEPTH),
        rich_help_panel=DECODING,
    ),
]
Tree = Annotated[
    int | None,
    Option(
        "--tree", help=f"Draft a tree of up to {MAX_TREE} tokens.", show_default="0, a chain", rich_help_panel=DECODING
    ),
]
Batch = Annotated[
    str, Option("--batch", help="Requests that are decoded together, such as 1,4,16.", rich_help_panel=DECODING)
]
Fastest = Annotated[
    bool, Option("--fastest", help="Choose the depth and the tree for this machine.", rich_help_panel=DECODING)
]
MaxNewTokens = Annotated[int, Option("--max-new-tokens", help="The longest answer.", rich_help_panel=DECODING)]
Temperature = Annotated[float, Option("--temperature", help="0 is greedy.", rich_help_panel=DECODING)]
TopP = Annotated[float, Option("--top-p", help="Sample from this much of the mass.", rich_help_panel=DECODING)]
TopK = Annotated[int, Option("--top-k", help="Sample from this many tokens; 0 is all.", rich_help_panel=DECODING)]
GreedyDrafts = Annotated[
    bool, Option("--greedy-drafts", help="When sampling, propose the drafter's top token.", rich_help_panel=DECODING)
]
Seed = Annotated[int, Option("--seed", help="Seeds all sampling.", rich_help_panel=DECODING)]
Raw = Annotated[bool, Option("--raw", help="Skip the chat template.", rich_help_panel=DECODING)]
Verify = Annotated[
    str,
    Option(
        "--verify",
        help=f"The rule that accepts drafts: {' or '.join(VERIFIERS)}. "
        f"Lossy, so that the text changes: {', '.join(LOSSY_RULES)}, or your own file.py:Class.",
        rich_help_panel=DECODING,
    ),
]
VerifyOption = Annotated[
    list[str] | None,
    Option(
        "--verify-option",
        help="KEY=VALUE for a lossy rule. Several values, as in delta=0,0.3,0.6, are each run. Repeat it for more.",
        rich_help_panel=DECODING,
    ),
]
System = Annotated[str | None, Option("--system", help="A system message for prompts that have none.")]
TemplateKwargs = Annotated[
    str | None, Option("--template-kwargs", help='Options for the chat template, such as {"enable_thinking": false}.')
]
DrafterOption = Annotated[
    list[str] | None,
    Option(
        "--head-option",
        "--drafter-option",
        help="KEY=VALUE for a head, or for your own drafter's class. Repeat it for more.",
    ),
]
ChartSize = Annotated[
    str, Option("--size", help=f"Of the charts: {' or '.join(FIGURE_SIZES)}.", rich_help_panel=OUTPUT)
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.", rich_help_panel=OUTPUT)]
PromptSource = Annotated[
    str | None,
    Option(
        "--prompts",
        help="spec-bench, humaneval, a file (text, JSON, CSV, TSV or Parquet) or folder, or - for standard input.",
        show_default="the built-in set",
    ),
]
Drafters = Annotated[
    str | None,
    Option(
        "--drafters",
        help="Names such as native, suffix or mtp+lookup, heads or models by folder or hub name, or module:Class.",
        show_default=",".join(DEFAULT_DRAFTERS),
    ),
]
Limit = Annotated[
    int | None,
    Option(
        "--limit", help="Take the first N prompts.", show_default=f"all of a file; {COMPARE_PROMPTS} of the 60 built in"
    ),
]
Every = Annotated[int, Option("--every", help="Take one prompt in N, before any --limit.")]
RunFolder = Annotated[
    Path | None, Option("--out", help="The run folder.", show_default="a new one under runs/", rich_help_panel=OUTPUT)
]
Extend = Annotated[
    bool,
    Option(
        "--extend",
        help="Add drafters, depths, temperatures, batch sizes, lossy rules or prompts to the run in --out.",
        rich_help_panel=OUTPUT,
    ),
]
PromptField = Annotated[
    str | None,
    Option("--prompt-field", help="The column or field that holds the prompt, or a path such as body.messages."),
]
Turns = Annotated[str, Option("--turns", help="first, or all: later turns follow the model's own answers.")]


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
