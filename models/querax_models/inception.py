"""Inception-V3 and Inception-ResNet-V2 (Szegedy et al. 2016, 2017), under timm's tensor names."""

import functools
from typing import Any

from flax import nnx

from querax_models.branches import BranchedNetwork, Conv, Fork, Part, Residual
from querax_models.checkpoint import Checkpoint

_MAX = functools.partial(nnx.max_pool, window_shape=(3, 3), strides=(2, 2))
_MEAN = functools.partial(nnx.avg_pool, window_shape=(3, 3), padding="SAME")
_MEAN_WITHOUT_PADDING = functools.partial(_MEAN, count_include_pad=False)


def _stem(*names: str) -> list[Part]:
    return [
        Conv(names[0], 32, 3, stride=2),
        Conv(names[1], 32, 3, padded=False),
        Conv(names[2], 64, 3),
        _MAX,
        Conv(names[3], 80),
        Conv(names[4], 192, 3, padded=False),
        _MAX,
    ]


def _numbered(prefix: str, *shapes: tuple[Any, ...], first: int = 1) -> list[Part]:
    """Returns convolutions, each given by its outputs, size and stride."""
    return [Conv(f"{prefix}{index}", *shape) for index, shape in enumerate(shapes, first)]


def _pooled(outputs: int) -> list[Part]:
    return [Conv("branch_pool", outputs, pool=_MEAN)]


def _grid_35(name: str, pooled: int) -> Fork:
    wide = _numbered("branch5x5_", (48,), (64, 5))
    double = _numbered("branch3x3dbl_", (64,), (96, 3), (96, 3))
    return Fork(f"{name}.", [[Conv("branch1x1", 64)], wide, double, _pooled(pooled)])


def _grid_17(name: str, width: int) -> Fork:
    row, column = (1, 7), (7, 1)
    single = _numbered("branch7x7_", (width,), (width, row), (192, column))
    double = _numbered(
        "branch7x7dbl_", (width,), (width, column), (width, row), (width, column), (192, row)
    )
    return Fork(f"{name}.", [[Conv("branch1x1", 192)], single, double, _pooled(192)])


def _grid_8(name: str) -> Fork:
    def cross(prefix: str) -> Fork:
        return Fork(prefix, [[Conv("a", 384, (1, 3))], [Conv("b", 384, (3, 1))]])

    single: list[Part] = [Conv("branch3x3_1", 384), cross("branch3x3_2")]
    double = [*_numbered("branch3x3dbl_", (448,), (384, 3)), cross("branch3x3dbl_3")]
    return Fork(f"{name}.", [[Conv("branch1x1", 320)], single, double, _pooled(192)])


def inception_v3(checkpoint: Checkpoint, classes: int = 1000) -> BranchedNetwork:
    checkpoint.drop("AuxLogits.")
    to_17: list[list[Part]] = [
        [Conv("branch3x3", 384, 3, 2)],
        _numbered("branch3x3dbl_", (64,), (96, 3), (96, 3, 2)),
    ]
    to_8 = [
        _numbered("branch3x3_", (192,), (320, 3, 2)),
        _numbered("branch7x7x3_", (192,), (192, (1, 7)), (192, (7, 1)), (192, 3, 2)),
    ]
    parts = [
        *_stem(*(f"Conv2d_{n}" for n in ("1a_3x3", "2a_3x3", "2b_3x3", "3b_1x1", "4a_3x3"))),
        *map(_grid_35, ("Mixed_5b", "Mixed_5c", "Mixed_5d"), (32, 64, 64), strict=True),
        Fork("Mixed_6a.", [*to_17, [_MAX]]),
        *map(_grid_17, (f"Mixed_6{x}" for x in "bcde"), (128, 160, 160, 192), strict=True),
        Fork("Mixed_7a.", [*to_8, [_MAX]]),
        *map(_grid_8, ("Mixed_7b", "Mixed_7c")),
    ]
    return BranchedNetwork(checkpoint, parts, "fc", classes)


def _fork(name: str, *branches: list[tuple[Any, ...]], last: list[Part] | None = None) -> Fork:
    """Numbers the branches, and the convolutions of any that has several."""
    built = [
        _numbered(f"branch{index}.", *shapes, first=0)
        if len(shapes) > 1
        else [Conv(f"branch{index}", *shapes[0])]
        for index, shapes in enumerate(branches)
    ]
    return Fork(f"{name}.", [*built, last] if last else built)


def inception_resnet_v2(checkpoint: Checkpoint) -> BranchedNetwork:
    def block_35(name: str) -> Fork:
        return _fork(name, [(32,)], [(32,), (32, 3)], [(32,), (48, 3), (64, 3)])

    def block_17(name: str) -> Fork:
        return _fork(name, [(192,)], [(128,), (160, (1, 7)), (192, (7, 1))])

    def block_8(name: str) -> Fork:
        return _fork(name, [(192,)], [(192,), (224, (1, 3)), (256, (3, 1))])

    pooled: list[Part] = [Conv("branch3.1", 64, pool=_MEAN_WITHOUT_PADDING)]
    to_8: list[Any] = [
        [(256,), (384, 3, 2)],
        [(256,), (288, 3, 2)],
        [(256,), (288, 3), (320, 3, 2)],
    ]
    parts = [
        *_stem(*(f"conv2d_{name}" for name in ("1a", "2a", "2b", "3b", "4a"))),
        _fork("mixed_5b", [(96,)], [(48,), (64, 5)], [(64,), (96, 3), (96, 3)], last=pooled),
        *(Residual(block_35(f"repeat.{index}"), 0.17) for index in range(10)),
        _fork("mixed_6a", [(384, 3, 2)], [(256,), (256, 3), (384, 3, 2)], last=[_MAX]),
        *(Residual(block_17(f"repeat_1.{index}"), 0.1) for index in range(20)),
        _fork("mixed_7a", *to_8, last=[_MAX]),
        *(Residual(block_8(f"repeat_2.{index}"), 0.2) for index in range(9)),
        Residual(block_8("block8"), 1.0, rectified=False),
        Conv("conv2d_7b", 1536),
    ]
    return BranchedNetwork(checkpoint, parts, "classif", 1000)
