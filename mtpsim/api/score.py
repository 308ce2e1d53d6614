"""`score`: from saved answers to a run."""

from dataclasses import replace
from tempfile import TemporaryFile

from mtpsim.api.decoding import as_asked, swept_flags
from mtpsim.api.logs import read_log
from mtpsim.api.requests import ScoreRequest, takes
from mtpsim.drafters.choice import Choices
from mtpsim.drafters.draft_model import StoredModel
from mtpsim.drafters.head import HeadDrafter
from mtpsim.engine.drafter import BaseDrafter
from mtpsim.errors import MtpsimError, notice
from mtpsim.prompts.encoding import fit_to_template
from mtpsim.prompts.logs import LogReader
from mtpsim.replay.trace import replayable_verifier
from mtpsim.results.folder import earlier_request, require_room
from mtpsim.results.run import Run
from mtpsim.running.fastest import Tuner
from mtpsim.running.plan import Plan, methods_for, require_windows
from mtpsim.scoring.answers import AnswerEncoder, SavedAnswers
from mtpsim.scoring.sources import describe_answers, read_answers, served_run
from mtpsim.scoring.writing import ScoredRun, mean_context
from mtpsim.settings import UNFIT, batch_list, byte_count, one_of, policy_list
from mtpsim.targets.layerwise.model import LayerwiseModel, fits_in_memory
from mtpsim.targets.model import Model, as_model


@takes(ScoreRequest)
def score(request: ScoreRequest) -> Run:
    """Replay every drafter and depth along answers that the model has already written, and write a run folder.

    `answers` is a file, a folder, a run, a list of those, or a list of rows. It raises MtpsimError for text that the
    model did not write with these settings.
    """
    settings = request.settings
    policies = policy_list(request.depths, request.tree)
    batches = batch_list(request.batch)
    unfit = one_of("--unfit", request.unfit, UNFIT)
    max_bytes = None if request.max_memory is None else byte_count("--max-memory", request.max_memory)
    replayable_verifier(settings.verify)
    require_room(request.out)
    choices = Choices(request.drafters, request.drafter_options)
    reader = LogReader(request.prompt_field, request.answer_field)
    given = read_answers(request.answers, request.limit, request.every, reader)

    model = _fitting(as_model(request.model), max_bytes)
    settings = fit_to_template(settings, model)
    with TemporaryFile() as file:
        encoder = AnswerEncoder(model, settings, request.max_new_tokens)
        answers = SavedAnswers(encoder.encode(given, reader.passed_over), file)
        longest = max(answers.text_lengths)
        model = _fitting(model, max_bytes, longest)
        can_decode = not isinstance(model, LayerwiseModel)
        if not can_decode and (batches != [1] or any(policy.adaptive for policy in policies)):
            raise MtpsimError(
                f"--batch and --depths auto go by timings, and {model.name} runs a layer at a time; leave them out"
            )
        drafters = choices.drafters_for(model, request.draft_model)
        require_windows(drafters, answers[answers.text_lengths.index(longest)].prompt, longest + 1)
        reader.passed_over.tell()
        if not can_decode:
            _load_draft_models(drafters)
        read_log(drafters, model, settings)

        settings = replace(settings, max_new_tokens=max(answers.answer_lengths))
        temperatures = sorted(answers.temperatures)
        methods = methods_for(drafters, settings, policies, temperatures, batches)
        methods = Tuner(model, earlier_request(request.out), mean_context(answers)).fit(methods)

        asked = as_asked(swept_flags(settings, policies, temperatures), methods)
        is_timed = request.timing and can_decode
        served = served_run(request.answers)
        run = ScoredRun(Plan(model, [], methods), answers, served, unfit, is_timed, request.progress)
        return run.write(asked, describe_answers(request.answers), reader.passed_over, request.out)


def _load_draft_models(drafters: list[BaseDrafter]) -> None:
    """So that they count against the memory that a pass by layers may take."""
    for drafter in drafters:
        if isinstance(drafter, HeadDrafter) and isinstance(drafter.head, StoredModel):
            drafter.head.model.runner  # noqa: B018


def _fitting(model: Model, max_bytes: int | None, longest: int = 0) -> Model:
    """The model itself, or one that runs a layer at a time."""
    is_loaded = "runner" in vars(model)
    if isinstance(model, LayerwiseModel) or (is_loaded and max_bytes is None):
        return model
    if fits_in_memory(model, max_bytes, longest):
        return model
    by_layers = LayerwiseModel(model, max_bytes)
    room = "this machine's memory" if max_bytes is None else "--max-memory"
    text = f" with a text of {longest:,} tokens" if longest else ""
    notice(f"{model.name} does not fit in {room}{text}, so it runs a layer at a time, and no speed is estimated.")
    return by_layers
