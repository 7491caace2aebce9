"""Each attention path against a float64 softmax over the tokens that a row should see."""

import random
from functools import partial

import numpy as np
import pytest
import torch

from stbon_engine.attention import eager
from stbon_engine.attention.eager import EagerAttention
from stbon_engine.attention.metadata import attention_metadata
from stbon_engine.attention.spec import AttentionSpec
from stbon_engine.cache.manager import CacheManager
from stbon_engine.cache.pool import BlockPool
from stbon_engine.cache.storage import Buffer
from stbon_engine.cache.tables import BLOCK_SIZE, BlockTable, SlidingTable
from stbon_engine.devices import upload
from stbon_engine.rows import Rows

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
CHUNKS = [1, 2, 31, 32, 33, 63, 64, 65, 97, 129]
GROUPS = [1, 2, 3, 4, 7, 8]


def triton_attention(spec, metadata):
    pytest.importorskip("triton")
    from stbon_engine.attention.table import TableAttention, TableLayout

    layout = TableLayout([spec], first_field=0)
    table = np.zeros((layout.fields, len(metadata.skipped)), np.int64)
    layout.fill(table, {spec.window: metadata})
    attention = TableAttention(upload(table, DEVICE), layout)
    attention.layout = layout  # It holds the slot lists.
    return attention


def torch_attention(spec, metadata):
    return EagerAttention({spec.window: metadata})


class Layer:
    """One attention layer, and beside it each sequence's keys and values as a plain list."""

    def __init__(
        self,
        path,
        group,
        dtype,
        *,
        window=None,
        softcap=None,
        sinks=False,
        heads=2,
        size=16,
        term=0,
    ):
        torch.manual_seed(0)
        buffer = Buffer(2 * heads, size, dtype, DEVICE)
        self.spec = AttentionSpec(buffer, heads * group, heads, size, size**-0.5, window, softcap)
        self.spec.sinks = 3 * torch.randn(heads * group, device=DEVICE) if sinks else None
        pool = BlockPool(BLOCK_SIZE, [buffer])
        kind = partial(SlidingTable, pool, window) if window else partial(BlockTable, pool)
        self.cache = CacheManager([kind], Buffer(1, 1, dtype, DEVICE))
        pool.grow(500, 500 * pool.block_bytes)
        buffer.tensor.fill_(torch.nan)  # A slot that is not the row's own must never be read.
        self.path, self.dtype, self.term, self.plain = path, dtype, term, {}

    def fork(self, own):
        twin = self.cache.fork(own)
        self.plain[twin] = self.plain[own]
        return twin

    def rows(self, own, count, parents=None):
        return Rows(own, [0] * count, len(self.plain.setdefault(own, [])), parents=parents)

    def check(self, *batch):
        spec, flat = self.spec, [rows for group in batch for rows in group]
        assert self.cache.reserve(flat)
        self.cache.append(flat)
        count = sum(len(rows.tokens) for rows in flat)
        query = torch.randn(count, spec.heads, spec.head_size).to(self.dtype)
        key_value = torch.randn(count, 2 * spec.kv_heads, spec.head_size).to(self.dtype)
        if self.term:
            query[..., :2] = key_value[:, : spec.kv_heads, :2] = self.term
        spans = spec.window and np.full(count, spec.window)
        attend = self.path(spec, attention_metadata(batch, 0, spans, spec.window))
        ours = attend(spec, query.to(DEVICE), key_value.to(DEVICE))[0].cpu()

        exact = []
        for rows in flat:
            first, before = len(exact), self.plain[rows.cache]
            new = list(key_value[first : first + len(rows.tokens)].double())
            every = torch.stack(before + new)
            for row in range(len(new)):
                path = rows.ancestors(row) if rows.parents else range(row + 1)
                seen = every[: len(before) + len(path)]
                if rows.parents:
                    seen = torch.cat((every[: len(before)], every[len(before) :][path]))
                exact.append(self.exact(query[first + row].double(), seen))
            self.plain[rows.cache] = before + [new[row] for row in path]
            if rows.parents:
                self.cache.accept(rows.cache, len(new), path)
        errors = (ours - torch.stack(exact)).norm(dim=1) / torch.stack(exact).norm(dim=1)
        assert errors.max() < (1e-5 if self.dtype == torch.float32 else 0.025)
        assert errors.mean() < 0.01

    def exact(self, query, seen):
        spec = self.spec
        keys, values = seen[-(spec.window or len(seen)) :].chunk(2, dim=1)
        query = query.view(spec.kv_heads, -1, spec.head_size)
        scores = torch.einsum("hgd,thd->hgt", query, keys) * spec.scale
        if spec.softcap:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        if spec.sinks is not None:
            scores = torch.cat((scores, spec.sinks.cpu().view(spec.kv_heads, -1, 1)), dim=2)
        return torch.einsum(
            "hgt,thd->hgd", scores.softmax(-1)[..., : len(values)], values
        ).flatten()


@pytest.fixture(params=["as is", "as off a CPU"])
def kernels(request, monkeypatch):
    """CUDA without Triton and Apple's MPS take plain products, which a CPU can run too."""
    if request.param != "as is":
        part = eager.DensePart
        monkeypatch.setattr(eager, "DensePart", lambda *given, fused: part(*given, fused=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("group", GROUPS)
def test_every_chunk_length_and_group_size(group, dtype, kernels):
    layer = Layer(torch_attention, group, dtype)
    for count in CHUNKS:
        own = layer.cache.new(5 + count)
        layer.check([layer.rows(own, 5)])
        layer.check([layer.rows(own, count)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16][: 1 + ON_GPU])
@pytest.mark.parametrize("group", GROUPS if ON_GPU else [1, 3, 4])
def test_every_chunk_length_and_group_size_in_triton(group, dtype):
    layer = Layer(triton_attention, group, dtype, heads=1)
    for count in CHUNKS if ON_GPU else [1, 33, 65]:
        own = layer.cache.new(5 + count)
        layer.check([layer.rows(own, 5)])
        layer.check([layer.rows(own, count)])


def mixed_steps(layer, prompt, branches):
    """Two prompts whose blocks interleave, then branches, drafts and a prefill in shared steps."""
    rng = random.Random(0)
    first, second, third = (layer.cache.new(length) for length in (prompt, 40, 99))
    for count in (prompt // 4, prompt - prompt // 4):
        layer.check([layer.rows(first, count)], [layer.rows(second, 20)])
    forks = [first, *(layer.fork(first) for _ in range(branches - 1))]

    def tree(own, count):
        return layer.rows(own, count, [-1, *map(rng.randrange, range(1, count))])

    for _ in range(2):
        racing = [tree(own, 4) if own is forks[-1] else layer.rows(own, 1) for own in forks]
        layer.check(racing, [tree(second, 8)], [layer.rows(third, 35)])
    layer.check([layer.rows(first, 1)])
    layer.check([tree(first, 8)], [layer.rows(second, 1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("prompt", "branches", "settings"),
    [
        (30, 40, {}),
        (1300, 7, {}),
        (900, 3, {"softcap": 0.7}),
        (30, 3, {"window": 64}),
        (100, 3, {"window": 3, "sinks": True}),
        (1100, 3, {"window": 800}),
    ],
)
def test_branches_drafts_and_prompts_in_one_step(prompt, branches, settings, dtype, kernels):
    mixed_steps(Layer(torch_attention, 3, dtype, **settings), prompt, branches)


@pytest.mark.parametrize(
    "settings", [{"size": 24}, {"window": 3, "softcap": 0.7}, {"window": 64, "sinks": True}]
)
def test_branches_drafts_and_prompts_in_one_triton_step(settings):
    mixed_steps(Layer(triton_attention, 3, torch.float32, heads=1, **settings), 30, 7)


@pytest.mark.parametrize(("count", "group"), [(1, 1), (1, 3), (5, 2), (130, 1), (129, 3)])
def test_half_precision_keeps_its_digits(count, group):
    """Qwen2's key biases give every score a large common term."""
    layer = Layer(torch_attention, group, torch.bfloat16, size=64, term=60)
    own = layer.cache.new(800)
    layer.check([layer.rows(own, 800 - count)])
    layer.check([layer.rows(own, count)])


def test_no_kernel_gets_keys_that_are_shared_through_a_stride_of_zero():
    """torch's memory-efficient CUDA kernel is reported to misread them at some lengths."""
    strides = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "attention" in str(function) or "baddbmm" in str(function):
                strides.extend(s for tensor in args[1:3] for s in tensor.stride())
            return function(*args, **kwargs or {})

    layer = Layer(torch_attention, 4, torch.float32)
    with Watch():
        layer.check([layer.rows(layer.cache.new(65), 65)])
    assert strides and all(strides)
