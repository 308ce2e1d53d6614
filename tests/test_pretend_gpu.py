"""The pretend GPU refuses what CUDA refuses, and no more. With --cuda, the same cases check it against a real one."""

from contextlib import nullcontext, suppress
from copy import deepcopy

import numpy as np
import pytest
import torch
from pretend_gpu import RefusedByCuda, pretend_gpu

from mtpsim import Model

without_a_real_gpu = pytest.mark.skipif("config.getoption('--cuda')", reason="--cuda pretends nothing")


class Doubled(torch.autograd.Function):
    """Its derivative forgets the device."""

    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.full(gradient.shape, 2.0)


# Each takes the same 2 x 2 matrix on the device and on the host.
REFUSED = {
    "a sum": lambda there, here: there + here,
    "a sum with a view": lambda there, here: here + there.T[0],
    "a sum with a number on the device": lambda there, here: here + there.sum(),
    "a sum into a number on the host": lambda there, here: here.sum().add_(there.sum()),
    "a list of both": lambda there, here: torch.cat([there, here]),
    "a stack of numbers": lambda there, here: torch.stack([there.sum(), here.sum()]),
    "a keyword": lambda there, here: there.masked_fill(mask=here > 0, value=0),
    "a module left behind": lambda there, here: torch.nn.Linear(2, 2)(there),
    "numpy()": lambda there, here: there.exp().numpy(),
    "an array": lambda there, here: np.asarray(there),
    "an index on the device": lambda there, here: here[:, there[0].long()],
    "an assignment by index": lambda there, here: there.__setitem__([1, 0], here),
    "a generator": lambda there, here: torch.rand(2, device="cuda", generator=torch.Generator()),
    "a draw": lambda there, here: there.multinomial(1, generator=torch.Generator()),
    "a product of integers": lambda there, here: there.long() @ there.long(),
    "a derivative": lambda there, here: Doubled.apply(there.requires_grad_()).sum().backward(),
}
ENDS_ON_THE_DEVICE = {
    "a sum with a number": lambda there, here: there + here.sum(),
    "an index on the host": lambda there, here: there[here[0].long()],
    "a copy into it": lambda there, here: there.copy_(here),
    "a deep copy": lambda there, here: deepcopy(there),
    "another dtype": lambda there, here: there.to(torch.float16),
    "to a tensor": lambda there, here: here.to(there),
    "as_tensor": lambda there, here: torch.as_tensor(here, device=there.device),
    "one of several results": lambda there, here: there.topk(1).indices,
    "a module": lambda there, here: torch.nn.Linear(2, 2).to("cuda")(there),
    "a gradient": lambda there, here: there.requires_grad_().square().sum().backward() or there.grad,
}
ENDS_ON_THE_HOST = {
    "cpu()": lambda there, here: there.cpu(),
    "to a tensor": lambda there, here: there.to(here),
    "a copy out of it": lambda there, here: here.copy_(there),
    "a number as an index": lambda there, here: here[there.argmin()],
    "a list of numbers": lambda there, here: torch.tensor([there.sum()]),
    "zeros_like": lambda there, here: torch.zeros_like(there, device="cpu"),
}


def matrices():
    here = torch.eye(2)
    return here.cuda(), here


@pytest.mark.parametrize("call", REFUSED)
def test_it_refuses(gpu, call):
    with pytest.raises((RuntimeError, TypeError)):
        REFUSED[call](*matrices())
    if gpu:
        assert gpu.refusals.pop()


@pytest.mark.parametrize(("calls", "wanted"), [(ENDS_ON_THE_DEVICE, "cuda"), (ENDS_ON_THE_HOST, "cpu")])
def test_a_result_is_where_cuda_leaves_it_and_nothing_else_moves(gpu, calls, wanted):
    for name, call in calls.items():
        there, here = matrices()
        result = call(there, here)
        assert [tensor.device.type for tensor in (result, there, here)] == [wanted, "cuda", "cpu"], name


@without_a_real_gpu
def test_a_refusal_that_is_caught_still_fails_the_test():
    with pytest.raises(pytest.fail.Exception, match="numpy cannot read"), pretend_gpu(), suppress(RefusedByCuda):
        torch.ones(2, device="cuda").numpy()


@without_a_real_gpu
@pytest.mark.parametrize("fails", [False, True])
def test_the_pretence_ends_with_its_test(model_folder, fails):
    before = dict(vars(torch.cuda)), Model(model_folder).device
    with pytest.raises(ZeroDivisionError) if fails else nullcontext(), pretend_gpu():
        weight = Model(model_folder).runner.module.lm_head.weight
        assert weight.is_cuda
        if fails:
            raise ZeroDivisionError
    assert not weight.is_cuda
    assert (dict(vars(torch.cuda)), Model(model_folder).device) == before
