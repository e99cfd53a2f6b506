"""The PyTorch originals of the built-in models, in channels-last layout, on images in [0, 1]."""

import numpy as np
import safetensors.torch
import timm
import torch
import transformers
from timm.models.resnet import BasicBlock
from torch import nn

import querax_models
from benchmarks import data
from benchmarks.tables import Row
from benchmarks.workload import Workload, rate
from querax_models.layers import IMAGENET

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def to_tensor(images: np.ndarray) -> torch.Tensor:
    return torch.tensor(images, device=DEVICE).permute(0, 3, 1, 2)


def _resnet20() -> nn.Module:
    network = nn.Sequential()
    network.conv1, network.bn1 = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
    network.relu = nn.ReLU(inplace=True)
    for stage, (inputs, width) in enumerate([(16, 16), (16, 32), (32, 64)], start=1):
        stride, extra = width // inputs, (width - inputs) // 2
        shortcut = nn.Sequential(nn.AvgPool2d(1, stride), nn.ZeroPad3d((0, 0, 0, 0, extra, extra)))
        first = BasicBlock(inputs, width, stride, shortcut if extra else None)
        blocks = nn.Sequential(first, BasicBlock(width, width), BasicBlock(width, width))
        network.add_module(f"layer{stage}", blocks)
    network.pool, network.linear = nn.Sequential(nn.AvgPool2d(8), nn.Flatten()), nn.Linear(64, 10)
    return network


def architecture(name: str) -> nn.Module:
    """Returns the original of a built-in model on `DEVICE`, with random weights."""
    network: nn.Module
    if name == "cifar10_resnet20":
        network = _resnet20()
    elif name == "vit_b16":
        settings = transformers.ViTConfig.from_dict({"num_labels": 1000})
        network = transformers.ViTForImageClassification(settings)
    else:
        network = timm.create_model(str(querax_models.card(name).hub_id).removeprefix("timm/"))
    return network.eval().requires_grad_(False).to(DEVICE).to(memory_format=torch.channels_last)


class Original(nn.Module):
    """Counts the rows that it is sent. Only ResNet-20 has real weights, which timing ignores."""

    def __init__(self, load: Workload) -> None:
        super().__init__()
        # The bare JAX model runs at full precision too.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        self.rows, self.network = 0, architecture(load.name)
        if load.name == "cifar10_resnet20":
            file = data.local_weights(load.options, load.name)
            self.network.load_state_dict(safetensors.torch.load_file(str(file)))
        self.mean, self.deviation = torch.tensor(IMAGENET, device=DEVICE)[..., None, None]
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        self.rows += len(images)
        normalised = (images - self.mean) / self.deviation
        output = self.network(normalised.contiguous(memory_format=torch.channels_last))
        return getattr(output, "logits", output)


def port(load: Workload) -> Row:
    """Times a built-in model against its original, three times in turn."""
    original, batch = Original(load), to_tensor(load.images)

    @torch.inference_mode()
    def pytorch(calls: int) -> int:
        # Each answer is read before the next call, as an attack's loop must.
        return sum(len(original(batch).cpu()) for _ in range(calls))

    seconds = load.options.seconds / 3
    rates = [(rate(load.bare, seconds), rate(pytorch, seconds)) for _ in range(3)]
    ours, theirs = np.median(rates, axis=0)
    return {"querax, per second": ours, "PyTorch, per second": theirs, "Ratio": ours / theirs}
