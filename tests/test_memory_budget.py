"""How much a batch may hold. The GPU here is a stub."""

from types import SimpleNamespace

import pytest
import torch

from mtpsim.engine.answer import Request
from mtpsim.engine.scheduler import memory_budget
from mtpsim.replay.store import TraceStore
from mtpsim.settings import Settings


def pretend_gpu(monkeypatch, free, reserved=0, allocated=0):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 80 * 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: reserved)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: allocated)
    device = torch.device("cuda")
    return SimpleNamespace(device=device, runner=SimpleNamespace(device=device))


def test_a_gpus_budget_is_a_share_of_what_is_free_or_reusable(model, monkeypatch):
    gpu = pretend_gpu(monkeypatch, free=50 * 10**9, reserved=26 * 10**9, allocated=16 * 10**9)
    assert memory_budget(gpu, on_cpu=5) == 20 * 10**9
    assert memory_budget(model, on_cpu=5) == 5


@pytest.mark.parametrize(("free", "sizes"), [(60 * 10**9, [6]), (8, [1] * 6)])
def test_the_records_chunks_follow_the_gpus_memory(model, monkeypatch, free, sizes):
    gpu = pretend_gpu(monkeypatch, free)
    monkeypatch.setattr("mtpsim.replay.store.memory_budget", lambda _, **limits: memory_budget(gpu, **limits))
    monkeypatch.setattr("mtpsim.replay.store.CHUNK_BYTES", 4000)
    requests = [[Request([0, token], 0, Settings(max_new_tokens=3))] for token in range(3, 9)]
    assert [len(chunk) for chunk in TraceStore(model, []).chunks(requests)] == sizes
