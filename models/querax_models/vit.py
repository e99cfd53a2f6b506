"""ViT-B/16 (Dosovitskiy et al. 2021), under the tensor names of Google's hub checkpoint."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from querax_models.checkpoint import Checkpoint
from querax_models.layers import SYMMETRIC, Features, Logits, linear, normalize, parameter

_SIDE, _PATCH, _WIDTH, _HEADS, _DEPTH = 224, 16, 768, 12, 12
_ACROSS = _SIDE // _PATCH
_TOKENS = 1 + _ACROSS**2
_EPSILON = 1e-12

Tokens = Float[Array, "tokens width"]  # Those of all images, one after another.


def _layer_norm(checkpoint: Checkpoint, name: str) -> nnx.LayerNorm:
    layer = nnx.LayerNorm(_WIDTH, epsilon=_EPSILON, use_fast_variance=False, rngs=nnx.Rngs(0))
    layer.scale = parameter(checkpoint.take(f"{name}.weight", _WIDTH))
    layer.bias = parameter(checkpoint.take(f"{name}.bias", _WIDTH))
    return layer


class Block(nnx.Module):
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self.before = _layer_norm(checkpoint, f"{name}.layernorm_before")
        self.projections = nnx.List(
            linear(checkpoint, f"{name}.attention.attention.{role}", _WIDTH, _WIDTH)
            for role in ("query", "key", "value")
        )
        self.mixing = linear(checkpoint, f"{name}.attention.output.dense", _WIDTH, _WIDTH)
        self.after = _layer_norm(checkpoint, f"{name}.layernorm_after")
        self.widening = linear(checkpoint, f"{name}.intermediate.dense", _WIDTH, 4 * _WIDTH)
        self.narrowing = linear(checkpoint, f"{name}.output.dense", 4 * _WIDTH, _WIDTH)

    def __call__(self, tokens: Tokens) -> Tokens:
        normed = self.before(tokens)
        heads = (-1, _TOKENS, _HEADS, _WIDTH // _HEADS)
        query, key, value = (projection(normed).reshape(heads) for projection in self.projections)
        tokens += self.mixing(jax.nn.dot_product_attention(query, key, value).reshape(-1, _WIDTH))
        hidden = nnx.gelu(self.widening(self.after(tokens)), approximate=False)
        return tokens + self.narrowing(hidden)


class ViT(nnx.Module):
    """Maps 224x224 images in [0, 1] to logits."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        patches = "vit.embeddings.patch_embeddings.projection"
        self.embedding = linear(checkpoint, patches, 3, _WIDTH, _PATCH, _PATCH)
        positions = checkpoint.take("vit.embeddings.position_embeddings", 1, _TOKENS, _WIDTH)
        positions[:, :1] += checkpoint.take("vit.embeddings.cls_token", 1, 1, _WIDTH)
        self.positions = parameter(positions)
        self.blocks = nnx.List(Block(checkpoint, f"vit.encoder.layer.{i}") for i in range(_DEPTH))
        self.norm = _layer_norm(checkpoint, "vit.layernorm")
        self.head = linear(checkpoint, "classifier", _WIDTH, 1000)

    def __call__(self, images: Features) -> Logits:
        grid = normalize(images, SYMMETRIC, self.head, _SIDE).reshape(-1, *2 * (_ACROSS, _PATCH), 3)
        patches = grid.transpose(0, 1, 3, 5, 2, 4).reshape(-1, 3 * _PATCH**2)
        embedded = self.embedding(patches).reshape(len(images), -1, _WIDTH)
        tokens = jnp.pad(embedded, ((0, 0), (1, 0), (0, 0))) + self.positions[...]
        tokens = tokens.reshape(-1, _WIDTH)
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(self.norm(tokens[::_TOKENS]))
