"""The memory behind a pool: one tensor for each layer, which grows and shrinks on demand."""

import torch

from stbon_engine.devices import returnable_empty


class Buffer:
    """A tensor of [heads, slots, size]. A head's slots lie together, as attention reads them."""

    def __init__(self, heads: int, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tensor = torch.empty((heads, 0, size), dtype=dtype, device=device)
        self.size, self.dtype = size, dtype
        self.slot_bytes = heads * size * dtype.itemsize
        self.location = torch.zeros(2, dtype=torch.long, device=device)
        """The tensor's address and slots. A captured graph reads them, so it outlives a resize."""

    def resize(self, slots: int, keep: int) -> None:
        """The first `keep` slots keep their contents."""
        old = self.tensor
        new = returnable_empty((old.shape[0], slots, old.shape[2]), old.dtype, old.device)
        new[:, :keep] = old[:, :keep]
        self.location.copy_(torch.tensor([new.data_ptr(), slots]), non_blocking=old.is_cuda)
        self.tensor = new
