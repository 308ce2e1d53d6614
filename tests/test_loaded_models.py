"""A transformers model that is already in memory: its numbers, its changes, and that it is left as it was."""

import gc
import tempfile
from copy import deepcopy

import pytest
import torch
from tiny import make_model, snapshot
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import mtpsim
from mtpsim import Model, MtpsimError
from mtpsim.cache import cache_folder
from mtpsim.prompts.encoding import encode_text

pytestmark = pytest.mark.usefixtures("no_charts")

PROMPT = "why is it so?"
RUNNERS = ["tuned", "transformers"]


def loaded(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def own_answer(module, model, count=8):
    """By the user's module itself, with no cache."""
    tokens = encode_text(model, PROMPT)
    for _ in range(count):
        tokens.append(int(module(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[-count:]


def swept_answer(model):
    """A sweep goes through the records, which a stale identity would bring back."""
    return mtpsim.sweep(["lookup"], [PROMPT], model=model, depths=1, max_new_tokens=8).outputs[0].token_ids


def answer(model):
    return mtpsim.generate(PROMPT, "lookup", model=model, max_new_tokens=8).token_ids


def disturb(weights, seed=0):
    """Through `.data`, which torch's count of a tensor's versions misses."""
    for weight in weights:
        weight.data += 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))


def everything_about(module, tokenizer):
    return {
        "weights": {key: (value.dtype, value.data_ptr(), value.tolist()) for key, value in module.state_dict().items()},
        "gradients": [(weight.requires_grad, weight.grad, dict(vars(weight))) for weight in module.parameters()],
        "parts": [(part.training, len(part._forward_hooks), len(part._forward_pre_hooks)) for part in module.modules()],
        "config": (module.config.to_dict(), module.config._attn_implementation, module.generation_config.to_dict()),
        "tokenizer": (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.padding_side),
        "global": (torch.get_rng_state().tolist(), torch.is_grad_enabled(), torch.get_num_threads()),
    }


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_same_model_follows_its_weights_and_keeps_nothing_of_the_old_ones(
    runner, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    module, tokenizer = loaded(model_folder)
    model = Model(module, tokenizer, runner=runner)
    before = swept_answer(model)
    assert before == own_answer(module, model)
    first_runner, identity = model.runner, model.identity
    answer(model)
    assert model.runner is first_runner
    del first_runner

    disturb(module.parameters())
    assert swept_answer(model) == own_answer(module, model) != before
    assert model.identity["digest"] != identity["digest"]
    assert not snapshot(cache_folder())
    gc.collect()
    assert len(list(tmp_path.glob("mtpsim-*"))) == 1

    tokenizer.chat_template = "<s>{{ messages[0].content }}"
    assert mtpsim.generate(PROMPT, "lookup", model=model, max_new_tokens=1).rendered_prompt == f"<s>{PROMPT}"


@pytest.mark.parametrize(("runner", "dtype"), [("tuned", torch.bfloat16), ("transformers", torch.float32)])
def test_a_module_in_training_is_left_as_it_was(runner, dtype, model_folder, heads):
    module, tokenizer = loaded(model_folder, dtype)
    module.train().activation_checkpointing_enable()
    module.config.use_cache = False
    module.set_attn_implementation("eager")
    module.model.norm.requires_grad_(False)
    module.model.layers[0].register_forward_hook(lambda *_: pytest.fail("the user's module was run"))
    tokenizer.backend_tokenizer.enable_truncation(3)
    before = everything_about(module, tokenizer)
    model = Model(module, tokenizer, runner=runner)
    run = mtpsim.compare([heads["mtp"]], [PROMPT], model=model, max_new_tokens=8)
    assert run.outputs[0].token_ids == answer(Model(model_folder))
    assert mtpsim.score(run, ["lookup"], model=model, timing=False, depths=1).outputs[0].text == run.outputs[0].text
    assert mtpsim.check([], [PROMPT], model=model, max_new_tokens=4, samples=1)["passed"]
    assert everything_about(module, tokenizer) == before


def test_heads_of_the_model_it_was_loaded_from_run_as_on_a_fine_tune(model_folder, heads):
    module, tokenizer = loaded(model_folder)
    model = Model(module, tokenizer)
    asked = {"prompt": PROMPT, "drafter": heads["mtp"], "model": model, "max_new_tokens": 8}
    assert model.runner_name == "tuned"
    assert "other weights" not in mtpsim.generate(**asked).drafter
    disturb(module.parameters())
    with pytest.raises(MtpsimError, match="has other weights"):
        mtpsim.generate(**asked)
    output = mtpsim.generate(**asked, drafter_options={"other_weights": True})
    assert output.drafter.endswith("(other weights)")
    assert output.token_ids == own_answer(module, model)


def test_a_loaded_draft_model_is_followed_too(model, model_folder):
    module, tokenizer = loaded(model_folder)
    asked = {"model": model, "draft_model": Model(module, tokenizer), "max_new_tokens": 13, "depth": 3}
    assert mtpsim.generate(PROMPT, "draft", **asked).acceptance_length == 4
    disturb(module.parameters())
    assert mtpsim.generate(PROMPT, "draft", **asked).acceptance_length < 3


@pytest.mark.parametrize("runner", RUNNERS)
def test_tied_weights_are_those_of_the_checkpoint_until_they_part(runner, tmp_path):
    folder = make_model(tmp_path / "tied", tie_word_embeddings=True)
    module, tokenizer = loaded(folder)
    model = Model(module, tokenizer, runner=runner)
    assert model.digests == Model(folder).digests
    before = answer(model)
    assert before == own_answer(module, model)
    module.lm_head.weight = torch.nn.Parameter(module.lm_head.weight.roll(4, 0))
    assert answer(model) == own_answer(module, model) != before


@pytest.mark.parametrize(
    ("layout", "config"), [("gpt2", {}), ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 2})]
)
def test_other_families_run_on_transformers(layout, config, tmp_path):
    module, tokenizer = loaded(make_model(tmp_path / layout, layout=layout, **config))
    model = Model(module.train(), tokenizer)
    assert answer(model) == own_answer(module.eval(), model)


def test_wrappers_are_seen_through(model_folder):
    module, tokenizer = loaded(model_folder)
    wanted = Model(module, tokenizer).identity
    module.model.layers[1] = torch.compile(module.model.layers[1], backend="eager")
    wrapped = torch.nn.DataParallel(torch.compile(module, backend="eager"))
    assert Model(wrapped, tokenizer).identity == wanted


@pytest.mark.parametrize("options", [{"use_dora": True}, {"target_modules": ["q_proj", "lm_head"]}])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_is_applied_as_peft_applies_it(options, tmp_path):
    peft = pytest.importorskip("peft")
    module, tokenizer = loaded(make_model(tmp_path / "tied", tie_word_embeddings=True))
    base = deepcopy(module)
    adapted = peft.get_peft_model(module, peft.LoraConfig(**{"target_modules": "all-linear"} | options))
    model = Model(adapted, tokenizer)
    for _ in range(3):
        disturb(weight for weight in adapted.parameters() if weight.requires_grad)
    before = everything_about(adapted, tokenizer)
    ours = answer(model)
    assert everything_about(adapted, tokenizer) == before
    assert ours == own_answer(adapted, model) != own_answer(base, model)
    with adapted.disable_adapter():
        assert answer(model) == own_answer(base, model)


def test_adapters_that_cannot_be_merged_are_refused(model_folder):
    peft = pytest.importorskip("peft")
    for config, cause in [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "outside its transformers model"),
        (peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]), "merge_and_unload"),
    ]:
        module, tokenizer = loaded(model_folder)
        with pytest.raises(MtpsimError, match=cause):
            answer(Model(peft.get_peft_model(module, config), tokenizer))


def test_what_cannot_be_run_is_refused_with_the_remedy(model_folder):
    module, tokenizer = loaded(model_folder)

    class Steered(type(module)):
        def forward(self, **inputs): ...

    for make, cause in [
        (lambda: module, r"needs its tokenizer; give mtpsim.Model\(model, tokenizer\)"),
        (lambda: (module, tokenizer), r"of type tuple; give .* mtpsim.Model\(model, tokenizer\)"),
        (lambda: Model(model_folder, tokenizer), "only with a loaded model"),
        (lambda: Model(AutoModel.from_pretrained(model_folder), tokenizer), "load it with AutoModelForCausalLM"),
        (lambda: Model(Steered(module.config), tokenizer), "a forward pass of its own"),
        (lambda: Model(deepcopy(module).to("meta"), tokenizer), "sharded or offloaded"),
    ]:
        with pytest.raises(MtpsimError, match=cause):
            answer(make())
