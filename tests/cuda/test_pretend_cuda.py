"""The pretend GPU refuses what a real one refuses, and so finds faults that are planted in the package."""

import copy
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from pretend_cuda import pretend_cuda
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from evoseed_ray import EvoSeedError, run

TOYS = Path(__file__).with_name("device_toys.py")


@pytest.fixture
def x():
    with pretend_cuda():
        yield torch.ones(2, 3, device="cuda")


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, x.cpu()]),
        lambda x: torch.where(x > 0, x, torch.zeros(3)),
        lambda x: torch.ones(2)[x[:, 0].long()],
        lambda x: x[0].detach().numpy(),
        lambda x: np.asarray(x.view(-1)),
        lambda x: nn.Linear(3, 1)(x),
        lambda x: nn.Linear(3, 1).cuda()(x.cpu()),
        lambda x: nn.Linear(3, 1).cuda().half()(x),
        lambda x: copy.deepcopy(nn.Linear(3, 1).to("cuda"))(torch.ones(3)),
        lambda x: torch.randn(3, device=x.device, generator=torch.Generator()),
    ],
)
def test_what_cuda_refuses_is_refused(x, fault):
    with pytest.raises((RuntimeError, TypeError), match=r"same device|to numpy|same dtype|for generator"):
        fault(x)


def test_what_cuda_allows_is_allowed(x):
    host = torch.ones(3)
    results = [x * torch.tensor(2.0), x[torch.tensor([0])], host.to(x), x.new_zeros(1), torch.empty_like(x).copy_(host)]
    assert [(result.device.type, result.is_cuda) for result in results] == [("cuda", True)] * 5
    assert host[x.long()[0, 0]].is_cpu
    assert host.is_cpu
    assert x.cpu().numpy().tolist() == x.tolist()
    assert x.is_cuda


def test_autocast_for_cuda_acts_on_the_gpus_tensors_only(x):
    layer = nn.Linear(3, 3)
    with torch.autocast("cuda", torch.float16):
        assert layer(x.cpu()).dtype == torch.float32
        assert (layer.cuda()(x).dtype, (x @ x.T).dtype, (x + x).dtype) == (torch.float16, torch.float16, torch.float32)
        assert not layer(1e6 * x).isfinite().any()


def job(**changes):
    models = {"generators": "mini-vp", "classifiers": "mini-standard", "strategies": "randseed"}
    size = {"attacks": 1, "population": 3, "generations": 1, "check_accuracy": False}
    return models | size | {"runtime": {"workers": 0, "device": "cuda", "batch": 16}} | changes


class Forgetting(TorchFunctionMode):
    """Plants a fault: a method of Tensor does not move the tensor when one module of the package calls it."""

    def __init__(self, method, module):
        super().__init__()
        self.method, self.module = method, f"evoseed_ray.{module}"

    def __torch_function__(self, func, types, args=(), kwargs=None):
        moves = func is self.method and all(isinstance(arg, torch.device) for arg in args[1:])
        if moves and inspect.currentframe().f_back.f_globals["__name__"] == self.module:
            return args[0]
        return func(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "module", "message"),
    [
        (Tensor.to, "models.generator", "same device"),  # the seeds stay on the CPU
        (Tensor.to, "models.backends.constants", "same device"),  # a constant of the sampler stays there
    ],
)
def test_a_fault_that_is_planted_in_the_package_passes_on_a_cpu_and_is_caught(method, module, message, tmp_path):
    with Forgetting(method, module):
        assert run(job(), tmp_path / "cpu", settings=["runtime.device=cpu", "precision=float32"]).total("stored") == 1
    with pretend_cuda(), Forgetting(method, module), pytest.raises(EvoSeedError, match=message):
        run(job(), tmp_path / "cuda")


def test_a_fault_in_the_users_model_is_caught(tmp_path):
    with pretend_cuda(), pytest.raises(EvoSeedError, match="same device"):
        run(job(generators=f"{TOYS}:painter", classifiers=f"{TOYS}:faulty_constant"), tmp_path)
