"""The ports' PyTorch originals, in channels-last layout, on images in [0, 1]."""

from pathlib import Path

import safetensors.torch
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional

import querax_models
import suites
from querax_models.layers import IMAGENET

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# querax runs its models at full precision too.
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.extra = (width - inputs) // 2
        self.conv1 = nn.Conv2d(inputs, width, 3, width // inputs, 1, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu_()))
        if self.extra:
            features = functional.pad(features[..., ::2, ::2], (0, 0, 0, 0, self.extra, self.extra))
        return residual.add_(features).relu_()


class _ResNet20(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(_Block(inputs, width), _Block(width, width), _Block(width, width))
            for inputs, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(images)).relu_())))
        return self.linear(features.mean((2, 3)))


class Original(nn.Module):
    """Counts the rows that it is sent. Only ResNet-20 has real weights, which timing ignores."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.rows = 0
        if name == "cifar10_resnet20":
            self.network = _ResNet20()
            file = Path(suites.SHARED.value, "weights", f"{name}.safetensors")
            self.network.load_state_dict(safetensors.torch.load_file(file))
        elif name == "vit_b16":
            settings = transformers.ViTConfig(num_labels=1000)
            self.network = transformers.ViTForImageClassification(settings)
        else:
            self.network = timm.create_model(querax_models.card(name).hub_id.removeprefix("timm/"))
        for field, values in IMAGENET._asdict().items():
            self.register_buffer(field, torch.tensor(values)[:, None, None])
        self.eval().requires_grad_(False).to(DEVICE, memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        self.rows += len(images)
        normalised = (images - self.mean) / self.deviation
        output = self.network(normalised.contiguous(memory_format=torch.channels_last))
        return getattr(output, "logits", output)
