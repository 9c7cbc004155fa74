"""The zero-shot judge. It compares an image with the names of the classes, so it needs no labelled images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F

from evoseed_ray.models.adapters.hub import require
from evoseed_ray.models.backends.precision import ComputeSettings
from evoseed_ray.models.classifier import Classifier, ImageReader
from evoseed_ray.models.downloads import hub_folder
from evoseed_ray.models.loading import loading

from .features import OutputSelector

SIGLIP = "google/siglip-base-patch16-224"
PROMPTS = ("a photo of a {}.", "a blurry photo of a {}.", "a low resolution photo of a {}.")


def load_siglip_judge(device: torch.device, class_names: Sequence[str], **options: Any) -> Classifier:
    """Of a name with synonyms, such as "tabby, tabby cat", the prompts take the first."""
    words = [name.partition(",")[0].replace("_", " ").strip().lower() for name in class_names]
    with loading("siglip"), torch.no_grad():
        transformers, folder = require("transformers"), str(hub_folder(SIGLIP))
        network = transformers.AutoModel.from_pretrained(folder, dtype="float32").to(device)
        texts = [prompt.format(word) for word in words for prompt in PROMPTS]
        # The model was trained on texts that were padded to this length, and it reads the last token.
        tokens = transformers.AutoTokenizer.from_pretrained(folder)(
            texts, padding="max_length", max_length=64, truncation=True, return_tensors="pt"
        )
        features = torch.cat([network.text_model(part.to(device)).pooler_output for part in tokens.input_ids.split(64)])
        means = F.normalize(features).view(len(words), len(PROMPTS), -1).mean(1)
        matrix = F.normalize(means).T * network.logit_scale.exp()
    model = OutputSelector(network.vision_model, lambda net, x: [F.normalize(net(x).pooler_output) @ matrix])
    reader = ImageReader(model, class_names, 224, (0.5,) * 3, (0.5,) * 3, "bicubic", outputs="logits")
    return Classifier(reader, ComputeSettings.choose("float32", device), **options)
