"""Attention with ``implementation="cudnn"``, computed by Frit."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import core, dispatch
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters import mlir

from frit._jax import PLATFORM, custom_call, wrap

# With these, the gradient's matmuls have 16-bit operands too, as cuDNN's do.
_ALGORITHMS = {
    "bfloat16": jax.lax.DotAlgorithmPreset.BF16_BF16_F32,
    "float16": jax.lax.DotAlgorithmPreset.F16_F16_F32,
}
# How often the compiled program has run before. It is the same all through a run, so a mask that is computed again for a
# gradient is the same too.
_run_number = core.Primitive("run_number")


@functools.cache
def install() -> None:
    _run_number.def_impl(functools.partial(dispatch.apply_primitive, _run_number))
    _run_number.def_abstract_eval(lambda: core.ShapedArray((), jnp.dtype("uint32")))
    mlir.register_lowering(_run_number, lambda ctx: custom_call(ctx, "run_number", []), platform=PLATFORM)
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
    q_offsets: jax.Array,
    kv_offsets: jax.Array,
    page_table_k: jax.Array,
    page_table_v: jax.Array,
    scale: float,
    seed: int,
    dropout_rate: float,
    variadic_args: tuple[bool, ...],
    mask_type: cudnn.MaskType,
    layout: int,
    sliding_window_length: int | None,
    return_residual: bool,
    **rest: Any,
) -> Any:
    """cuDNN's attention in plain JAX. The caller has checked the shapes, and merged any mask into the bias."""
    features = {"ALiBi": mask_type == cudnn.MaskType.ALIBI, "score_mod": rest.get("score_mod") is not None}
    if missing := [feature for feature, is_used in features.items() if is_used]:
        raise NotImplementedError(f"Frit does not support cuDNN's attention with {' or '.join(missing)}")

    heads_first = layout == cudnn.AttentionLayout.BNTH.value
    if heads_first:
        query, key, value = (jnp.swapaxes(array, 1, 2) for array in (query, key, value))
    if is_paged := page_table_k.size > 0:
        key, value = _gathered(key, page_table_k, kv_seqlen), _gathered(value, page_table_v, kv_seqlen)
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
    if q_offsets.size > 0:
        (own, target), (other, source) = (
            _unpacked(target, q_offsets, q_seqlen),
            _unpacked(source, kv_offsets, kv_seqlen),
        )
        conditions += [own == other, own >= 0]
    elif is_paged or cudnn.has_padding(mask_type):
        conditions += [target < q_seqlen.reshape(-1, 1, 1, 1), source < kv_seqlen.reshape(-1, 1, 1, 1)]
    may_see_nothing = bool(conditions) or targets > sources
    if mask_type in (cudnn.MaskType.CAUSAL, cudnn.MaskType.PADDING_CAUSAL) or sliding_window_length:
        conditions.append(source <= target)
    if sliding_window_length:
        conditions.append(source > target - sliding_window_length)
    visible = functools.reduce(jnp.logical_and, conditions) if conditions else None
    if visible is not None and not may_see_nothing:
        # Each query sees the key at its own position, so one select is enough.
        logits, visible = jnp.where(visible, logits, -jnp.inf), None
    # A query that sees no key gives zeros.
    weights = jax.nn.softmax(logits, where=visible)
    if dropout_rate:
        # As under XLA, each run draws another mask.
        draw = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), _run_number.bind())
        weights = jnp.where(
            jax.random.bernoulli(draw, 1 - dropout_rate, weights.shape), weights / (1 - dropout_rate), 0
        )

    weights = weights.astype(value.dtype).reshape(batch, key_heads, heads // key_heads, targets, sources)
    result = jnp.einsum("bkgts,bskh->btkgh", weights, value).reshape(batch, targets, heads, -1)
    if heads_first:
        result = jnp.swapaxes(result, 1, 2)
    if return_residual:
        return result, jax.nn.logsumexp(jax.lax.stop_gradient(logits), axis=-1, where=visible)
    return result


def _gathered(pages: jax.Array, table: jax.Array, lengths: jax.Array) -> jax.Array:
    """Each sequence's pages in a row. Past its length they may hold anything, and are taken for zeros."""
    rows = pages[table[:, 0, :, 0]].reshape(len(table), -1, *pages.shape[2:])
    return jnp.where((jnp.arange(rows.shape[1]) < lengths[:, None])[..., None, None], rows, 0)


def _unpacked(places: jax.Array, offsets: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each place in each row of packed sequences: the number of its sequence, or -1, and its position in that."""
    starts, sizes = (array[:, None, None, None, : lengths.shape[1]] for array in (offsets, lengths))
    positions = places[..., None] - starts
    inside = (starts >= 0) & (positions >= 0) & (positions < sizes)
    numbers = jnp.where(inside, jnp.arange(lengths.shape[1]), -1).max(-1)
    return numbers, jnp.where(inside, positions, 0).max(-1)
