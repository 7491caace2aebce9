"""Paged attention in Triton, with fixed shapes: one captured graph serves any mix of requests.

The kernels find a layer's cache through its `location`, an address on the device, so the pool can
grow and shrink under a captured graph. That tensor stands for the cache in `mutates_args`.
"""

# Triton reads a kernel's annotations itself, and takes only `tl.constexpr`.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from stbon_engine.attention.tiles import choose_tile, padded

# One kind of layer's fields in the table, each with one entry a row. Padding rows have zeros.
SLOTS = tl.constexpr(0)
"""The address of the step's slot list."""
SHARED = tl.constexpr(1)
OWN = tl.constexpr(5)
FIELDS = 9
# From SHARED and from OWN on:
START = tl.constexpr(0)
STOP = tl.constexpr(1)
SKIPPED = tl.constexpr(2)
SPAN = tl.constexpr(3)
"""On the first row of a tile, how many rows of one group it holds."""


@torch.library.custom_op("stbon::attend", mutates_args=("location",))
def attend(
    query: Tensor,
    key_value: Tensor,
    location: Tensor,
    table: Tensor,
    first_field: int,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Store the keys and values, attend in slices of both ranges, and merge the slices."""
    rows, heads, size = query.shape
    kv_heads = key_value.shape[1] // 2
    group = heads // kv_heads
    query, key_value = (x if x.stride(2) == 1 else x.contiguous() for x in (query, key_value))
    table = table[first_field:]
    # Few rows would leave most of the GPU idle, so each range is sliced among programs.
    slices = min(max(triton.next_power_of_2(2048 // (rows * kv_heads)), 1), 32)
    if not query.is_cuda:
        slices = min(slices, 2)  # Triton's interpreter runs the programs one by one.
    parts = query.new_empty((rows, heads, 2 * slices, size), dtype=torch.float32)
    weights = query.new_empty((rows, heads, 2 * slices), dtype=torch.float32)
    output = query.new_empty((1, rows, heads * size))
    tile = choose_tile(group, size, query.dtype, query.device)
    sizes = {"SIZE": size, "BLOCK": padded(size)}
    _store[rows, 2 * kv_heads](key_value, *key_value.stride()[:2], table, location, **sizes)
    _attend_slice[rows, kv_heads, 2 * slices](
        query,
        *query.stride()[:2],
        table,
        location,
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
    _merge[rows, heads](parts, weights, sinks, table, output, SLICES=2 * slices, **sizes)
    return output


@attend.register_fake
def _(query: Tensor, *_: object) -> Tensor:
    return query.new_empty((1, query.shape[0], query.shape[1] * query.shape[2]))


@triton.jit
def entry(table, field):
    return table + field * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def _slot_list(table):
    return tl.load(entry(table, SLOTS)).to(tl.pointer_type(tl.int32))


@triton.jit
def cache_start(location, like):
    return tl.multiple_of(tl.load(location).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def _head_in_cache(location, head, like, SIZE: tl.constexpr):
    return cache_start(location, like) + head * tl.load(location + 1) * SIZE


@triton.jit
def _store(
    key_value, row_stride, head_stride, table, location, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    stop = tl.load(entry(table, OWN + STOP))
    if stop == 0:
        return
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    slot = tl.load(_slot_list(table) + stop - 1).to(tl.int64)
    wanted = dims < tl.where(slot < tl.load(location + 1), SIZE, 0)
    values = tl.load(key_value + row * row_stride + head * head_stride + dims, dims < SIZE)
    tl.store(_head_in_cache(location, head, key_value, SIZE) + slot * SIZE + dims, values, wanted)


@triton.jit
def _attend_slice(
    query,
    row_stride,
    head_stride,
    table,
    location,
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
    first, kv_head, piece = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, slices = tl.num_programs(1), tl.num_programs(2) // 2
    ranges = SHARED + piece // slices * (OWN - SHARED)
    span = tl.load(entry(table, ranges + SPAN)).to(tl.int32)
    if span == 0:
        return
    keys = _head_in_cache(location, kv_head, query, SIZE)
    values = _head_in_cache(location, kv_heads + kv_head, query, SIZE)
    slot_list = _slot_list(table)

    dims = tl.arange(0, BLOCK)
    row = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    real = (row < span)[:, None] & (dims < SIZE)[None, :]
    places = (first + row) * row_stride + head * head_stride
    asked = tl.load(query + places[:, None] + dims[None, :], real, 0.0)
    starts = tl.load(entry(table, ranges + START) + row, row < span, 2**30).to(tl.int32)
    stops = tl.load(entry(table, ranges + STOP) + row, row < span, 0).to(tl.int32)
    skipped = tl.load(entry(table, ranges + SKIPPED) + row, row < span, 0).to(tl.int32)

    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, BLOCK], tl.float32)
    start, stop = tl.min(starts, 0) + piece % slices * KEYS, tl.max(stops, 0)
    has_keys = start < stop
    while start < stop:  # Triton 3.6's interpreter cannot run a `range` of loaded values.
        columns = start + tl.arange(0, KEYS)
        slots = tl.load(slot_list + columns, columns < stop, 0).to(tl.int64)
        cells = slots[:, None] * SIZE + dims[None, :]
        written = (columns < stop)[:, None] & (dims < SIZE)[None, :]
        key, value = tl.load(keys + cells, written, 0.0), tl.load(values + cells, written, 0.0)
        back = stops[:, None] - 1 - columns[None, :]
        is_skipped = (skipped[:, None] >> tl.minimum(tl.maximum(back, 0), 31)) & 1
        seen = (back >= 0) & (columns[None, :] >= starts[:, None]) & (is_skipped == 0)
        scores = tl.dot(asked, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade, odds = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        total = total * fade + tl.sum(odds, 1)
        mixed = mixed * fade[:, None] + tl.dot(odds.to(value.dtype), value, input_precision="ieee")
        peak = new_peak
        start += slices * KEYS

    part = ((first + row) * kv_heads * GROUP + head) * 2 * slices + piece
    total = tl.maximum(total, 1e-30)
    tl.store(weights + part, peak + tl.log(total), row < span)
    if has_keys:
        tl.store(parts + part[:, None] * SIZE + dims[None, :], mixed / total[:, None], real)


@triton.jit
def _merge(
    parts,
    weights,
    sinks,
    table,
    output,
    SLICES: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    place = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    pieces, dims = tl.arange(0, SLICES), tl.arange(0, BLOCK)
    part, ranges = place * SLICES + pieces, SHARED + pieces // (SLICES // 2) * (OWN - SHARED)
    real = tl.load(entry(table, ranges + STOP)) > tl.load(entry(table, ranges + START))
    logs = tl.load(weights + part, real, -1e30)
    shares = tl.exp(logs - tl.max(logs, 0))
    filled = (real & (shares > 0))[:, None] & (dims < SIZE)[None, :]
    mixed = tl.load(parts + part[:, None] * SIZE + dims[None, :], filled, 0.0)
    total = tl.sum(shares, 0)
    if sinks is not None:
        total += tl.exp(tl.minimum(tl.load(sinks + tl.program_id(1)) - tl.max(logs, 0), 80.0))
    merged = tl.sum(mixed * shares[:, None], 0) / total
    tl.store(output + place * SIZE + dims, merged.to(output.dtype.element_ty), dims < SIZE)
