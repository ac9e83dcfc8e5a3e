"""Where a window lies on its input, and how closely an output may follow that input."""

from typing import NamedTuple, Self

import numpy as np

from nnjax.interop.c.ir import Overlap, Struct
from nnjax.interop.c.operation import Operand, Operation


class Axis(NamedTuple):
    """The lengths of the input and the output along an axis, and the window's steps along it."""

    input: int
    output: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    @property
    def starts(self) -> np.ndarray:
        """For each window, its first tap, which is negative in the padding."""
        return np.arange(self.output) * self.stride - self.padding

    @property
    def whole_windows(self) -> int:
        """How many windows touch no padding."""
        lasts = self.starts + (self.size - 1) * self.dilation
        return int(((self.starts >= 0) & (lasts < self.input)).sum())


class Geometry(NamedTuple):
    """A window that slides over a batch of images."""

    batch: int
    rows: Axis
    columns: Axis
    channels: int

    @classmethod
    def of(cls, op: Operation, size: tuple[int, ...]) -> Self:
        """The geometry of a convolution or pool, which may have the `edges` of a fused PAD."""
        batch, *lengths, channels = op.options.get("input_shape", op.inputs[0].shape)

        def axis(name: str, length: int, taps: int, edges: tuple[int, int]) -> Axis:
            stride = op.options[f"stride_{name}"]
            dilation = op.options.get(f"dilation_{name}_factor", 1)
            span, padded = (taps - 1) * dilation + 1, length + sum(edges)
            if op.options["padding"] == "valid":
                return Axis(length, (padded - span) // stride + 1, taps, stride, dilation, edges[0])
            count = -(-padded // stride)
            before = max((count - 1) * stride + span - padded, 0) // 2
            return Axis(length, count, taps, stride, dilation, edges[0] + before)

        rows, columns = map(axis, "hw", lengths, size, op.options.get("edges", [(0, 0)] * 2))
        return cls(batch, rows, columns, channels)

    @property
    def pixels(self) -> int:
        return self.batch * self.rows.output * self.columns.output

    @property
    def taps(self) -> int:
        return self.rows.size * self.columns.size

    @property
    def is_pointwise(self) -> bool:
        """Whether each pixel of the output depends on just the same pixel of the input."""
        return all(axis == Axis(axis.input, axis.input) for axis in (self.rows, self.columns))

    @property
    def has_contiguous_patches(self) -> bool:
        """Whether the inputs under each window are one run of memory."""
        is_whole = all(axis.whole_windows == axis.output for axis in (self.rows, self.columns))
        return self.rows.size == self.columns.dilation == 1 and is_whole

    def struct(self) -> Struct:
        rows, columns = (Struct("window_axis_t", a._asdict()) for a in (self.rows, self.columns))
        fields = {"channels": self.channels, "pixels": self.pixels}
        return Struct("window_t", {"rows": rows, "columns": columns, **fields}, "window")

    def overlap(self, x: Operand, y: Operand, tile_pixels: int = 1) -> Overlap:
        """How far the output must start before the input, so as to overwrite only what is done."""
        shape = self.batch, self.rows.input, self.columns.input
        corners = np.ix_(np.arange(self.batch), self.rows.starts, self.columns.starts)
        first_read = np.ravel_multi_index(corners, shape, mode="clip").ravel() * self.channels
        needed = np.minimum.accumulate(first_read[::-1])[::-1][::tile_pixels]
        done = np.minimum(np.arange(1, len(needed) + 1) * tile_pixels, self.pixels)
        lead = int((done * (y.size // self.pixels) - needed).max())
        return Overlap(y.buffer, x.array, before=lead * y.buffer.itemsize)
