"""What a worker in this process tells the user: warnings, log records, and why it cannot use a GPU."""

import logging
import warnings

import pytest
import torch
from conftest import toy_job

from evoseed_ray import EvoSeedError, run
from evoseed_ray.config.runtime import Runtime
from evoseed_ray.core.log import log
from evoseed_ray.execution.backends import open_pool
from evoseed_ray.execution.messages import Task
from evoseed_ray.execution.notices import MAX_TEXTS_PER_LINE
from evoseed_ray.execution.pool import TaskFailed
from evoseed_ray.models.backends import gpu_check


def noisy(_):
    warnings.warn("100% mine", stacklevel=1)
    warnings.warn("my old function", DeprecationWarning, stacklevel=1)
    warnings.warn_explicit("a library's old function", DeprecationWarning, torch.__file__, 1)
    warnings.warn_explicit("a library's advice", UserWarning, torch.__file__, 1)
    log.info("a record")
    for number in range(50):
        warnings.warn(f"the loss is {number}", stacklevel=1)


@pytest.mark.filterwarnings("always")
def test_warnings_and_records_are_logged_once_each(caplog):
    before = warnings.showwarning
    with open_pool(Runtime(workers=0), []) as pool:
        list(pool.results(Task(str(n), "group", noisy) for n in range(3)))
    texts = ["100% mine", "my old function", "a library's advice", "a record"]
    texts += [f"the loss is {number}" for number in range(MAX_TEXTS_PER_LINE)]
    assert [message.partition(" (")[0] for message in caplog.messages[1:]] == texts
    assert (caplog.records[1].levelno, "(test_worker_messages.py, line" in caplog.messages[1]) == (
        logging.WARNING,
        True,
    )
    assert warnings.showwarning is before


def test_a_failed_task_keeps_its_traceback():
    with open_pool(Runtime(workers=0), []) as pool, pytest.raises(TaskFailed, match="KeyError") as failure:
        pool.ask(Task("task", "group", lambda _: {}["sigma"]))
    assert '{}["sigma"]' in failure.value.outcome.traceback


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_gpu_that_pytorch_cannot_use_stops_the_job_with_both_versions(device, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "nvidia_driver", lambda: gpu_check.NvidiaDriver("12.2", gpus=1))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(EvoSeedError, match=r"supports CUDA 12\.2.*built for CUDA 13\.0.*runtime\.device=cpu"):
        run(toy_job(runtime={"workers": 0, "device": device}), tmp_path / "run")
    assert run(toy_job(attacks=1, runtime={"workers": 0, "device": "cpu"}), tmp_path / "run").cells


def test_a_gpu_whose_architecture_the_wheel_lacks_is_named(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    answers = {"is_initialized": True, "get_device_capability": (7, 0), "get_arch_list": ["sm_75", "sm_80"]}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(EvoSeedError, match=r"the GPU is sm_70, and PyTorch has sm_75, sm_80 .*no kernel image"):
        gpu_check.require_usable_gpu()


@pytest.mark.parametrize("preset", ["paper", "paper-fast"])
def test_the_papers_presets_say_how_to_run_without_a_gpu(preset, evoseed):
    code, _, errors = evoseed("plan", preset, "--set", "runtime.workers=0")
    assert (code, "add --set runtime.device=cpu" in errors) == (1, True)
