"""Loads classifiers that were saved with `torch.export.save`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from evoseed_ray.core.references import Reference
from evoseed_ray.models.classifier import ImageReader
from evoseed_ray.models.downloads import refuse_web_page


class Exported(nn.Module):
    """Wraps an exported graph, so that it can be called like any other module."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.graph = program.module()

    def train(self, mode: bool = True) -> Exported:
        return self  # the export fixed the mode, and the graph raises if it is asked to change it

    def forward(self, images: Tensor) -> Any:
        return self.graph(images)


def load(ref: Reference, device: torch.device) -> ImageReader:
    path = ref.existing_path()
    refuse_web_page(path)
    program = move_to_device_pass(torch.export.load(path), device)
    name = program.graph_signature.user_inputs[0]
    # An export takes only the batch size of its example, unless that size was marked as dynamic.
    size = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape[0]
    return ImageReader(Exported(program), batch=size if isinstance(size, int) else None)
