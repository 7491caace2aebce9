"""Recurrent states in Triton, with fixed shapes. As attention does, it finds them by `location`."""

# mypy: disable-error-code="no-untyped-def"

from collections.abc import Collection

import torch
import triton
import triton.language as tl
from torch import Tensor

from stbon_engine.attention import metadata
from stbon_engine.attention.recurrent import States
from stbon_engine.attention.triton_kernels import cache_start, entry
from stbon_engine.cache.storage import Buffer

_FIRST = tl.constexpr(metadata.FIRST)
_COUNT = tl.constexpr(metadata.COUNT)
_SOURCE = tl.constexpr(metadata.SOURCE)
_TARGET = tl.constexpr(metadata.TARGET)
_COPIED = 2048
_VALUES = 32


class TableStates(States):
    """The table has an entry for as many sequences as rows. The spare ones have no tokens."""

    def __init__(self, table: Tensor, widths: Collection[int]) -> None:
        super().__init__(table, table.shape[1], widths)
        self._table = table.clone()  # Compiled code is then given no view.

    def load(self, cache: Buffer) -> Tensor:
        return _load(cache.location, self._table, cache.size, cache.dtype)

    def store(self, cache: Buffer, states: Tensor) -> None:
        _store(cache.location, self._table, states)

    def scan(
        self,
        cache: Buffer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decay: Tensor,
        beta: Tensor | None,
    ) -> Tensor:
        return _scan(cache.location, self._table, query, key, value, decay, beta)


@torch.library.custom_op("stbon::load_states", mutates_args=())
def _load(location: Tensor, table: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    states = table.new_empty((table.shape[1], size), dtype=dtype)
    _copy[len(states), triton.cdiv(size, _COPIED)](states, table, location, size, False, _COPIED)
    return states


@_load.register_fake
def _(location: Tensor, table: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    return table.new_empty((table.shape[1], size), dtype=dtype)


@torch.library.custom_op("stbon::store_states", mutates_args=("location",))
def _store(location: Tensor, table: Tensor, states: Tensor) -> None:
    count, size = states.shape
    _copy[count, triton.cdiv(size, _COPIED)](
        states.contiguous(), table, location, size, True, _COPIED
    )


@torch.library.custom_op("stbon::scan", mutates_args=("location",))
def _scan(
    location: Tensor,
    table: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor | None,
) -> Tensor:
    (rows, heads, keys), values = key.shape, value.shape[2]
    output = value.new_zeros(value.shape)
    inputs = [
        each.contiguous() for each in (query, key, value, decay, decay if beta is None else beta)
    ]
    _scan_sequence[rows, heads, triton.cdiv(values, _VALUES)](
        *inputs,
        output,
        table,
        location,
        DELTA=beta is not None,
        KEYS=keys,
        VALUES=values,
        KEY_BLOCK=triton.next_power_of_2(keys),
        VALUE_BLOCK=_VALUES,
    )
    return output


@_scan.register_fake
def _(
    location: Tensor, table: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object
) -> Tensor:
    return value.new_empty(value.shape)


@triton.jit
def _copy(states, table, location, size, STORE: tl.constexpr, BLOCK: tl.constexpr):
    cells = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(entry(table, _TARGET if STORE else _SOURCE))
    is_held = (tl.load(entry(table, _COUNT)) > 0) & (slot >= 0)
    held = cells < tl.where(is_held, size, 0)
    own = states + tl.program_id(0).to(tl.int64) * size + cells
    cached = cache_start(location, states) + slot * size + cells
    if STORE:
        tl.store(cached, tl.load(own, held), held)
    else:
        tl.store(own, tl.load(cached, held, 0.0), cells < size)


@triton.jit
def _scan_sequence(
    query,
    key,
    value,
    decay,
    beta,
    output,
    table,
    location,
    DELTA: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):
    count = tl.load(entry(table, _COUNT))
    if count == 0:
        return
    head, heads = tl.program_id(1), tl.num_programs(1)
    keys, values = (
        tl.arange(0, KEY_BLOCK),
        tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK),
    )
    cells = cache_start(location, output) + (head * KEYS + keys[:, None]) * VALUES + values[None, :]
    real, size = (keys < KEYS)[:, None] & (values < VALUES)[None, :], heads * KEYS * VALUES
    source = tl.load(entry(table, _SOURCE))
    is_held = real & (keys[:, None] < tl.where(source >= 0, KEYS, 0))
    state = tl.load(cells + source * size, is_held, 0.0)

    row = tl.load(entry(table, _FIRST))
    stop = row + count
    while row < stop:
        at = row * heads + head
        own_key = tl.load(key + at * KEYS + keys, keys < KEYS, 0.0)[:, None]
        update = tl.load(value + at * VALUES + values, values < VALUES, 0.0)
        state *= tl.exp(tl.load(decay + at))
        if DELTA:
            update = (update - tl.sum(state * own_key, 0)) * tl.load(beta + at)
        state += own_key * update[None, :]
        asked = tl.load(query + at * KEYS + keys, keys < KEYS, 0.0)[:, None]
        tl.store(output + at * VALUES + values, tl.sum(state * asked, 0), values < VALUES)
        row += 1
    tl.store(cells + tl.load(entry(table, _TARGET)) * size, state, real)
