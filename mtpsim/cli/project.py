"""`mtpsim project`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument

import mtpsim
from mtpsim.api.requests import ProjectRequest
from mtpsim.cli.options import OUTPUT, flag, flags_of
from mtpsim.settings import COST_KINDS, PRESETS

SERVER = "Model and GPUs"
LOAD = "Load"
ACCEPTANCE = "Acceptance"


@flags_of(
    ProjectRequest,
    run=Annotated[Path | None, Argument(help="A run folder to take acceptance from.")],
    model=Annotated[
        str | None,
        flag(SERVER, f"{', '.join(PRESETS)}; a name on huggingface.co; or a config.json.", default=PRESETS[0]),
    ],
    gpu=Annotated[str, flag(SERVER, "a100, h100, h200, b200, gb300, l40s, rtx4090, or a file of figures.")],
    gpus=Annotated[int | None, flag(SERVER, "In tensor parallel.", default="the fewest that do")],
    weights=Annotated[str | None, flag(SERVER, "bf16, fp8, fp4 or int4.", default="fp8 with experts, else bf16")],
    gpu_price=Annotated[float | None, flag(SERVER, "Of one GPU for an hour, to give the cost of tokens.")],
    calibrate=Annotated[Path | None, flag(SERVER, "Fit the overheads to this run of `mtpsim measure`.")],
    kv_cache=Annotated[str, flag(SERVER, "bf16 or fp8.")],
    cost_as=Annotated[
        str | None,
        flag(SERVER, f"The drafter's design: {', '.join(COST_KINDS)}.", default="by its name, or the model's own"),
    ],
    draft_model=Annotated[
        str | None, flag(SERVER, "The separate draft model, named as --model is.", default="the run's")
    ],
    batch=Annotated[str, flag(LOAD, "Sequences at once, separated by commas.")],
    context=Annotated[str, flag(LOAD, "Tokens in each, such as 2048 or 8k,128k.")],
    depths=Annotated[str, flag(LOAD, "Such as 1-8 or 1,3,8.", "--depths", "--depth")],
    tree=Annotated[int | None, flag(LOAD, "Tokens verified a round, if acceptance was measured on a tree.")],
    rollouts=Annotated[int | None, flag(LOAD, "Also time a draining batch of this many generations.")],
    rollout_length=Annotated[int, flag(LOAD, "Their median length.")],
    drafter=Annotated[
        str | None,
        flag(ACCEPTANCE, "Which of the run's drafters; several between commas.", default="mtp, or its first"),
    ],
    temperature=Annotated[float | None, flag(ACCEPTANCE, "Which of the run's temperatures.", default="its lowest")],
    acceptance_length=Annotated[float | None, flag(ACCEPTANCE, "The acceptance length at one depth.")],
    at_depth=Annotated[int | None, flag(ACCEPTANCE, "That depth.", default="the only one in --depths, or 5")],
    position_acceptance=Annotated[str | None, flag(ACCEPTANCE, "Shares of all rounds, such as 0.8,0.6,0.4.")],
    curve=Annotated[
        str | None,
        flag(
            ACCEPTANCE,
            "glm-5.2, glm-5.3, deepseek-v4-pro or qwen3.5-397b.",
            default="glm-5.2, if nothing else is given",
        ),
    ],
    out=Annotated[Path | None, flag(OUTPUT, "Also write charts and tables here.")],
)
def project(request: ProjectRequest, as_json: bool) -> None:
    """Project acceptance to a large model on real GPUs: throughput, best depth and memory."""
    plain = mtpsim.project(**vars(request))
    if as_json:
        print(json.dumps(plain))
        return
    import msgspec

    from mtpsim.projection.answer import Answer
    from mtpsim.projection.text import conclusions, cost_notes, describe_schedules, describe_setup, tables_of
    from mtpsim.report.markup import print_table

    answer = msgspec.convert(plain, Answer)
    print(describe_setup(answer))
    throughput, *others = tables_of(answer)
    print()
    print_table(throughput)
    print("", *conclusions(answer), *describe_schedules(answer), sep="\n")
    for table in others:
        print(f"\n{table.title}\n")
        print_table(table)
    print("", *answer.notes, *cost_notes(answer), sep="\n")
    print(f"Charts and tables: {request.out}" if request.out else "--out DIR draws charts.")
