"""Chooses a scheduler that adds no noise, for a pipeline that runs its own loop."""

import copy
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from evoseed_ray.core.errors import EvoSeedError, one_line
from evoseed_ray.core.log import log
from evoseed_ray.models.adapters.hub import require


def denoiser_of(pipeline: Any) -> Any:
    return pipeline.components.get("unet") or pipeline.components.get("transformer")


def is_for_distilled_models(scheduler: Any) -> bool:
    return bool(re.search(r"LCM|TCD|SCM|CMStochastic", type(scheduler).__name__))


def is_distilled(pipeline: Any, name: str) -> bool:
    """Whether the network was trained to draw in very few steps. No file says so, so this reads the usual signs."""
    scheduler, network = pipeline.scheduler, denoiser_of(pipeline).config
    turbo_settings = (  # models with zero terminal SNR also count their steps from the end, but they predict v
        type(scheduler).__name__ in ("EulerDiscreteScheduler", "EulerAncestralDiscreteScheduler")
        and scheduler.config.timestep_spacing == "trailing"
        and scheduler.config.prediction_type != "v_prediction"
    )
    return bool(
        is_for_distilled_models(scheduler)
        or turbo_settings
        or network.get("time_cond_proj_dim")
        or re.search(r"(?<![a-z])(turbo|lightning|schnell)(?![a-z])", name)
    )


def _accepted(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key in inspect.signature(function).parameters}


def adds_noise(pipeline: Any, steps: int) -> bool:
    """Runs the pipeline's scheduler twice on one made-up input, without the network, and compares the results."""
    call = inspect.signature(pipeline.__call__).parameters
    eta = {"eta": call["eta"].default} if "eta" in call else {}  # the pipeline passes it on to each step

    def result() -> torch.Tensor:
        scheduler, x = copy.deepcopy(pipeline.scheduler), torch.linspace(-1, 1, 64).view(1, 4, 4, 4)
        shift = {"mu": 1.0} if scheduler.config.get("use_dynamic_shifting") else {}
        scheduler.set_timesteps(steps, **shift)
        for timestep in scheduler.timesteps:
            if hasattr(scheduler, "scale_model_input"):
                scheduler.scale_model_input(x, timestep)
            x = scheduler.step(x.tanh(), timestep, x, **_accepted(scheduler.step, **eta))[0]
        return x

    try:
        return not torch.allclose(result(), result(), rtol=0, atol=0, equal_nan=True)
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        name = type(pipeline.scheduler).__name__
        raise EvoSeedError(f"{name} is not supported with steps: {steps} ({one_line(error)})") from error


def _dpm_solver(scheduler: Any) -> Any:
    settings = {"algorithm_type": "dpmsolver++", "final_sigmas_type": "zero"}
    return require("diffusers").DPMSolverMultistepScheduler.from_config(scheduler.config, **settings)


def steady_scheduler(pipeline: Any, sampler: str | None, steps: int, distilled: bool) -> Any:
    """Returns the pipeline's own scheduler if it adds no noise, and otherwise a solver that suits its network."""
    own, kind = pipeline.scheduler, type(pipeline).__name__
    name = type(own).__name__
    if sampler not in (None, "dpm++"):
        raise EvoSeedError(f"a {kind} runs its own loop, so sampler: {sampler} is not supported for it")
    if sampler and is_for_distilled_models(own):
        raise EvoSeedError(f"{name} is not supported with sampler: dpm++, which its network was not trained for")
    if sampler and "beta_schedule" in own.config:
        return _dpm_solver(own)
    if sampler:
        log.warning(f"sampler: dpm++ only replaces a DDPM-type scheduler, so this {kind} keeps its {name}")
    if not adds_noise(pipeline, steps):
        return own
    if not distilled:
        if "beta_schedule" in own.config:
            return _dpm_solver(own)
        noiseless = {"stochastic_sampling": False, "algorithm_type": "dpmsolver++"}
        if settings := {key: value for key, value in noiseless.items() if key in own.config}:
            return type(own).from_config(own.config, **settings)
    remedy = "use a scheduler that adds none" if adds_noise(pipeline, 1) else "set steps: 1"
    raise EvoSeedError(
        f"a {kind} with {name} is not supported with steps: {steps}. It adds fresh noise between the steps, so the "
        f"seed would not decide the image, and its network was not trained for another solver; {remedy}"
    )
