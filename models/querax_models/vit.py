"""Vision transformers (Dosovitskiy et al. 2021), under timm's or Transformers' tensor names."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from querax_models.checkpoint import Checkpoint
from querax_models.layers import Features, Logits, Port, Statistics, linear, normalize, parameter

_SIDE, _PATCH, _HEAD_WIDTH, _DEPTH = 224, 16, 64, 12
_ACROSS = _SIDE // _PATCH
_TOKENS = 1 + _ACROSS**2
_TRANSFORMERS_TO_TIMM = {
    "vit.embeddings.patch_embeddings.projection": "patch_embed.proj",
    "vit.embeddings.position_embeddings": "pos_embed",
    "vit.embeddings.cls_token": "cls_token",
    "vit.encoder.layer": "blocks",
    "layernorm_before": "norm1",
    "attention.attention": "attn",
    "attention.output.dense": "attn.proj",
    "layernorm_after": "norm2",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "vit.layernorm": "norm",
    "classifier": "head",
}

Tokens = Float[Array, "tokens width"]  # Those of all images, one after another.
Heads = Float[Array, "images tokens heads head_width"]


def _layer_norm(checkpoint: Checkpoint, name: str, width: int, from_timm: bool) -> nnx.LayerNorm:
    epsilon = 1e-6 if from_timm else 1e-12
    layer = nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=nnx.Rngs(0))
    layer.scale = parameter(checkpoint.take(f"{name}.weight", width))
    layer.bias = parameter(checkpoint.take(f"{name}.bias", width))
    return layer


def _attention(query: Heads, key: Heads, value: Heads) -> Heads:
    def widened(*parts: Heads) -> Heads:
        """A CPU has no attention in float16."""
        wide = (part.astype(jnp.float32) for part in parts)
        return jax.nn.dot_product_attention(*wide).astype(query.dtype)

    if query.dtype != jnp.float16:
        return jax.nn.dot_product_attention(query, key, value)
    return jax.lax.platform_dependent(
        query, key, value, cpu=widened, default=jax.nn.dot_product_attention
    )


class Block(nnx.Module):
    """Self-attention and then a perceptron, each with a layer norm before it and a shortcut."""

    def __init__(self, checkpoint: Checkpoint, name: str, width: int, from_timm: bool) -> None:
        roles = {"qkv": 3 * width} if from_timm else dict.fromkeys(("query", "key", "value"), width)
        self.before = _layer_norm(checkpoint, f"{name}.norm1", width, from_timm)
        self.projections = nnx.List(
            linear(checkpoint, f"{name}.attn.{role}", width, size) for role, size in roles.items()
        )
        self.mixing = linear(checkpoint, f"{name}.attn.proj", width, width)
        self.after = _layer_norm(checkpoint, f"{name}.norm2", width, from_timm)
        self.widening = linear(checkpoint, f"{name}.mlp.fc1", width, 4 * width)
        self.narrowing = linear(checkpoint, f"{name}.mlp.fc2", 4 * width, width)

    def __call__(self, tokens: Tokens) -> Tokens:
        normed = self.before(tokens)
        projected = jnp.hstack([projection(normed) for projection in self.projections])
        heads = (len(tokens) // _TOKENS, _TOKENS, -1, _HEAD_WIDTH)
        parts = (part.reshape(heads) for part in jnp.hsplit(projected, 3))
        tokens += self.mixing(_attention(*parts).reshape(tokens.shape))
        hidden = nnx.gelu(self.widening(self.after(tokens)), approximate=False)
        return tokens + self.narrowing(hidden)


class ViT(Port):
    """Maps 224x224 images in [0, 1] to logits, with `width` features for each 16x16 patch."""

    def __init__(self, checkpoint: Checkpoint, width: int, statistics: Statistics) -> None:
        from_timm = checkpoint.shape("cls_token") is not None
        checkpoint.rename(_TRANSFORMERS_TO_TIMM)
        self.width, self.statistics = width, statistics
        self.embedding = linear(checkpoint, "patch_embed.proj", 3, width, _PATCH, _PATCH)
        positions = checkpoint.take("pos_embed", 1, _TOKENS, width)
        positions[:, :1] += checkpoint.take("cls_token", 1, 1, width)
        self.positions = parameter(positions)
        blocks = (Block(checkpoint, f"blocks.{i}", width, from_timm) for i in range(_DEPTH))
        self.blocks = nnx.Sequential(*blocks)
        self.norm = _layer_norm(checkpoint, "norm", width, from_timm)
        self.head = linear(checkpoint, "head", width, 1000)

    def __call__(self, images: Features) -> Logits:
        inputs = normalize(images, self.statistics, self.embedding, _SIDE)
        grid = inputs.reshape(-1, _ACROSS, _PATCH, _ACROSS, _PATCH, 3)
        patches = grid.transpose(0, 1, 3, 5, 2, 4).reshape(-1, 3 * _PATCH**2)
        embedded = self.embedding(patches).reshape(len(images), -1, self.width)
        tokens = jnp.pad(embedded, ((0, 0), (1, 0), (0, 0))) + self.positions[...]
        return self.logits(self.norm(self.blocks(tokens.reshape(-1, self.width))[::_TOKENS]))
