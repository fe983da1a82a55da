"""Attention with ``implementation="cudnn"``, computed by Frit."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from frit._jax import wrap

# With these, the gradient's matmuls have 16-bit operands too, as cuDNN's do.
_ALGORITHMS = {
    "bfloat16": jax.lax.DotAlgorithmPreset.BF16_BF16_F32,
    "float16": jax.lax.DotAlgorithmPreset.F16_F16_F32,
}


@functools.cache
def install() -> None:
    # Only what `_attention` replaces reads the version.
    wrap(cudnn, "check_cudnn_version", lambda _: None)
    # The versions of JAX differ in the parameters.
    parameters = inspect.signature(cudnn._dot_product_attention.fun).parameters
    wrap(cudnn, "_dot_product_attention", lambda _, *args: _attention(**dict(zip(parameters, args, strict=True))))


def _attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array,
    q_seqlen: jax.Array,
    kv_seqlen: jax.Array,
    scale: float,
    variadic_args: tuple[bool, ...],
    mask_type: cudnn.MaskType,
    layout: int,
    sliding_window_length: int | None,
    return_residual: bool,
    **rest: Any,
) -> Any:
    """cuDNN's attention in plain JAX. The caller has checked the shapes, and merged any mask into the bias."""
    features = {
        "dropout": rest["dropout_rate"] != 0,
        "packed sequences": rest["q_offsets"].size > 0,
        "paging": rest["page_table_k"].size > 0,
        "ALiBi": mask_type == cudnn.MaskType.ALIBI,
        "score_mod": rest.get("score_mod") is not None,
    }
    if missing := [feature for feature, is_used in features.items() if is_used]:
        raise NotImplementedError(f"Frit does not support cuDNN's attention with {' or '.join(missing)}")

    heads_first = layout == cudnn.AttentionLayout.BNTH.value
    if heads_first:
        query, key, value = (jnp.swapaxes(array, 1, 2) for array in (query, key, value))
    (batch, targets, heads, width), (_, sources, key_heads, _) = query.shape, key.shape
    grouped = query.reshape(batch, targets, key_heads, heads // key_heads, width)
    precision = _ALGORITHMS.get(query.dtype.name)
    logits = jnp.einsum("btkgh,bskh->bkgts", grouped, key, precision=precision, preferred_element_type=jnp.float32)
    logits = logits.reshape(batch, heads, targets, sources) * jnp.float32(scale)
    has_bias, _ = variadic_args
    if has_bias:
        logits += bias.astype(jnp.float32)

    target, source = jnp.arange(targets).reshape(1, 1, -1, 1), jnp.arange(sources).reshape(1, 1, 1, -1)
    conditions = []
    if mask_type in (cudnn.MaskType.CAUSAL, cudnn.MaskType.PADDING_CAUSAL) or sliding_window_length:
        conditions.append(source <= target)
    if sliding_window_length:
        conditions.append(source > target - sliding_window_length)
    if cudnn.has_padding(mask_type):
        conditions += [target < q_seqlen.reshape(-1, 1, 1, 1), source < kv_seqlen.reshape(-1, 1, 1, 1)]
    visible = functools.reduce(jnp.logical_and, conditions) if conditions else None
    if visible is not None and not cudnn.has_padding(mask_type) and targets <= sources:
        # Each query sees the key at its own position, so one select is enough.
        logits, visible = jnp.where(visible, logits, -jnp.inf), None
    # A query that sees no key gives zeros.
    weights = jax.nn.softmax(logits, where=visible).astype(value.dtype)

    weights = weights.reshape(batch, key_heads, heads // key_heads, targets, sources)
    result = jnp.einsum("bkgts,bskh->btkgh", weights, value).reshape(batch, targets, heads, -1)
    if heads_first:
        result = jnp.swapaxes(result, 1, 2)
    if return_residual:
        return result, jax.nn.logsumexp(jax.lax.stop_gradient(logits), axis=-1, where=visible)
    return result
