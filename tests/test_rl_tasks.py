"""The tasks of the RL experiment, and their verifiers."""

import pytest

from experiments.rl import tasks
from experiments.rl.tasks import KINDS, Task, failed_checks, make_tasks


@pytest.mark.parametrize("held_out", [False, True])
def test_every_verifier_rewards_the_solution_and_no_empty_or_unfinished_answer(held_out):
    made = make_tasks(held_out)
    assert {task.kind for task in made[:3]} == set(KINDS)
    assert len({task.prompt for task in made}) == len(made)
    assert [task for task in made if failed_checks(task)] == []


@pytest.mark.parametrize(
    ("verify", "failed"), [(lambda *_: False, ["solution"]), (lambda _, answer: answer.endswith("."), ["unfinished"])]
)
def test_the_checks_catch_a_bad_verifier(monkeypatch, verify, failed):
    monkeypatch.setitem(tasks.KINDS, "list", KINDS["list"]._replace(verify=verify))
    assert failed_checks(Task("list", "bees", 3, "time")) == failed


def test_no_held_out_topic_is_trained_on():
    assert not {task.topic for task in make_tasks(True)} & {task.topic for task in make_tasks(False, seed=1)}


@pytest.mark.parametrize("kind", KINDS)
def test_cheap_tricks_earn_nothing(kind):
    task = Task(kind, "bees", 4, "time")
    first, second, *_ = (fact.format("bees") for fact in tasks.FACTS)
    assert task.reward(task.solution.replace(second, first), has_ended=True) == 0
    assert task.reward(task._replace(topic="trains").solution, has_ended=True) == 0
