"""The three parts of a diffusion model: a denoiser, a schedule of noise levels, and a sampler.

Everything is written in the form of Karras et al. 2022 (EDM). A noisy state is x = image + σ·noise, where the image
lies in [−1, 1]. The denoiser D(x, σ) estimates the image, and the sampler lowers σ to zero along the schedule.
"""
