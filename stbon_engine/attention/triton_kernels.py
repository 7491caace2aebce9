"""Triton attention that finds each request's KV store by its address.

torch's fused kernels take one tensor of one length. These read addresses and lengths from a
table, so one captured graph serves any mix of requests at any context length, while each
request's cache stays an ordinary allocation that grows and is freed.
"""

# Triton reads a kernel's annotations itself, and takes only `tl.constexpr`.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from stbon_engine.attention.tiles import choose_tile, padded

# The fields of the table, each with one entry a row. Padding rows have zeros.
TOKEN, POSITION, PICK = 0, 1, 2
SLOT = tl.constexpr(3)
CAPACITY = tl.constexpr(4)
WIDTH = tl.constexpr(5)
"""How many slots the row's mask covers."""
SPAN = tl.constexpr(6)
"""On the first row of a tile, how many rows of one request it holds."""
MASKS = tl.constexpr(7)
"""Addresses: of the row's mask for each sliding window, then of its store for each layer."""


@torch.library.custom_op("stbon::attend", mutates_args=())
def attend(
    query: Tensor,
    key_value: Tensor,
    table: Tensor,
    layer: Tensor,
    window: int,
    windows: int,
    scale: float,
    softcap: float,
) -> Tensor:
    """Store the keys and values, attend in slices of the context, and merge the slices."""
    rows, heads, size = query.shape
    kv_heads = key_value.shape[1] // 2
    group = heads // kv_heads
    query, key_value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key_value))
    # Few rows would leave most of the GPU idle, so the context is sliced among programs.
    slices = min(max(triton.next_power_of_2(2048 // (rows * kv_heads)), 1), 32)
    if not query.is_cuda:
        slices = min(slices, 2)  # Triton's interpreter runs the programs one by one.
    parts = query.new_empty((rows, heads, slices, size), dtype=torch.float32)
    weights = query.new_empty((rows, heads, slices), dtype=torch.float32)
    output = query.new_empty((1, rows, heads * size))
    tile = choose_tile(group, size, query.dtype, query.device)
    sizes = {"SIZE": size, "BLOCK": padded(size)}
    stores = MASKS.value + windows
    _store[rows, 2 * kv_heads](key_value, *key_value.stride()[:2], table, layer, stores, **sizes)
    _attend_slice[rows, kv_heads, slices](
        query,
        *query.stride()[:2],
        table,
        layer,
        stores,
        MASKS.value + window,
        parts,
        weights,
        scale,
        SOFTCAP=softcap,
        GROUP=group,
        QUERIES=padded(group * min(rows, tile.rows)),
        KEYS=tile.keys,
        num_warps=tile.warps,
        **sizes,
    )
    _merge[rows, heads](parts, weights, table, output, SLICES=slices, **sizes)
    return output


@attend.register_fake
def _(query: Tensor, *_: object) -> Tensor:
    return query.new_empty((1, query.shape[0], query.shape[1] * query.shape[2]))


@triton.jit
def _field(table, field):
    return tl.load(table + field * tl.num_programs(0) + tl.program_id(0))


@triton.jit
def _head_in_store(table, layer, stores, head, like, SIZE: tl.constexpr):
    address = _field(table, stores + tl.load(layer))
    store = tl.multiple_of(address.to(tl.pointer_type(like.dtype.element_ty)), 16)
    return store + head * _field(table, CAPACITY) * SIZE


@triton.jit
def _store(
    key_value,
    row_stride,
    head_stride,
    table,
    layer,
    stores,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    wanted = dims < tl.where(_field(table, WIDTH) > 0, SIZE, 0)
    values = tl.load(key_value + row * row_stride + head * head_stride + dims, dims < SIZE)
    target = _head_in_store(table, layer, stores, head, key_value, SIZE)
    tl.store(target + _field(table, SLOT) * SIZE + dims, values, wanted)


@triton.jit
def _attend_slice(
    query,
    row_stride,
    head_stride,
    table,
    layer,
    stores,
    mask_field,
    parts,
    weights,
    scale,
    SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    span = _field(table, SPAN).to(tl.int32)
    if span == 0:
        return
    first, kv_head, piece = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, slices = tl.num_programs(1), tl.num_programs(2)
    width = _field(table, WIDTH).to(tl.int32)
    keys = _head_in_store(table, layer, stores, kv_head, query, SIZE)
    values = _head_in_store(table, layer, stores, kv_heads + kv_head, query, SIZE)
    masks = _field(table, mask_field).to(tl.pointer_type(tl.int8))

    dims = tl.arange(0, BLOCK)
    row = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    real = (row < span)[:, None] & (dims < SIZE)[None, :]
    places = (first + row) * row_stride + head * head_stride
    asked = tl.load(query + places[:, None] + dims[None, :], real, 0.0)

    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, BLOCK], tl.float32)
    start = piece * KEYS
    while start < width:  # Triton 3.6's interpreter cannot run a `range` of loaded values.
        slots = start + tl.arange(0, KEYS)
        cells = slots[:, None] * SIZE + dims[None, :]
        written = (slots < width)[:, None] & (dims < SIZE)[None, :]
        key, value = tl.load(keys + cells, written, 0.0), tl.load(values + cells, written, 0.0)
        masked = (row < span)[:, None] & (slots < width)[None, :]
        seen = tl.load(masks + row[:, None] * width + slots[None, :], masked, 0)
        scores = tl.dot(asked, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        scores = tl.where(seen != 0, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade, odds = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        total = total * fade + tl.sum(odds, 1)
        mixed = mixed * fade[:, None] + tl.dot(odds.to(value.dtype), value, input_precision="ieee")
        peak = new_peak
        start += slices * KEYS

    part = ((first + row) * kv_heads * GROUP + head) * slices + piece
    total = tl.maximum(total, 1e-30)
    tl.store(weights + part, peak + tl.log(total), row < span)
    if piece * KEYS < width:
        tl.store(parts + part[:, None] * SIZE + dims[None, :], mixed / total[:, None], real)


@triton.jit
def _merge(
    parts, weights, table, output, SLICES: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    place = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    part, dims = place * SLICES + tl.arange(0, SLICES), tl.arange(0, BLOCK)
    real = _field(table, WIDTH) > 0
    logs = tl.where(real, tl.load(weights + part), 0.0)
    shares = tl.exp(logs - tl.max(logs, 0))
    filled = (tl.where(real, shares, 0.0) > 0)[:, None] & (dims < SIZE)[None, :]
    mixed = tl.load(parts + part[:, None] * SIZE + dims[None, :], filled, 0.0)
    merged = tl.sum(mixed * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + place * SIZE + dims, merged.to(output.dtype.element_ty), dims < SIZE)
