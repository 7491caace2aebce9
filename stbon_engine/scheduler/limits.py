"""How large a step may be."""

from dataclasses import dataclass

from stbon_engine.options import LoadingOptions
from stbon_engine.rows import MAX_OUTPUTS


@dataclass(frozen=True)
class StepLimits:
    rows: int
    prefill_beside_stream: int
    """On a CPU, a full chunk of a prompt would be a visible pause in the streams."""
    drafted_rows: int
    """A larger step has no drafts: they would cost the device or the host more than they save."""
    row_cost: float
    """The expected time of one more row, over that of a step with one row."""

    @classmethod
    def of(cls, options: LoadingOptions, device_type: str) -> "StepLimits":
        rows = options.max_batch_tokens or (2048 if device_type == "cuda" else 512)
        if device_type == "cpu":
            return cls(rows, prefill_beside_stream=64, drafted_rows=64, row_cost=0.06)
        return cls(rows, prefill_beside_stream=rows, drafted_rows=16, row_cost=0.01)

    @property
    def decode_rows(self) -> int:
        return min(self.rows, MAX_OUTPUTS)

    @property
    def least_prefill(self) -> int:
        """What prompts get however many branches are running."""
        return self.decode_rows // 4

    @property
    def most_rows(self) -> int:
        """A step can pass a small `rows`: a request's branches run together."""
        return max(self.rows, MAX_OUTPUTS)
