"""Log-mel features, by an FFT of one frame at a time."""

from collections.abc import Iterator

import numpy as np

from nnjax.interop.c.ir import Buffer, Call, ConstantArray, Overlap, Struct
from nnjax.interop.c.operation import Operation


def log_mel(op: Operation) -> Iterator[Call]:
    """LOG_MEL takes the sound, and optionally its length, and a mean and a deviation by band."""
    (x, length, mean, deviation), y, layer = op.inputs, op.output, op.options["log_mel"]
    bank, (batch, frames, bands) = layer.filterbank, y.shape
    points, (widest, _) = bank.size // 2, bank.weights.shape
    weights = bank.weights.T[np.arange(widest) < bank.counts[:, None]]
    fields = {
        "window": layer.window,
        "hop": layer.hop,
        "frames": frames,
        "bands": bands,
        "points": points,
        "taper": ConstantArray("taper", bank.taper[: layer.window] * np.float32(x.scale / 2)),
        "cosines": ConstantArray("cosines", bank.cosines[: points // 2 + 1]),
        "starts": ConstantArray("band_starts", bank.starts.astype(np.uint16)),
        "counts": ConstantArray("band_counts", bank.counts.astype(np.uint16)),
        "weights": ConstantArray("band_weights", weights),
        "floor": layer.floor,
        "mean": mean and mean.array,
        "deviation": deviation and deviation.array,
    }
    params = Struct("log_mel_params_t", fields)
    scratch = Buffer.new("scratch", "float32", bank.size + widest + bands * y.is_quantized)
    kernel, quant = f"log_mel_{x.dtype}", []
    if y.is_quantized:
        kernel, quant = f"quantized_{kernel}_to_{y.dtype}", [y.scale, y.zero_point]
    # A frame is read before its features are written, which may then replace its first hop.
    growth = frames * max(bands * y.buffer.itemsize - layer.hop * np.dtype(x.dtype).itemsize, 0)
    overlaps = [Overlap(y.buffer, x.array, before=growth)] if batch == 1 else []
    products = layer.window + 2 * points * (points.bit_length() + 1) + len(weights)
    for row in range(batch):
        sound = x.array.part(row * x.shape[1], x.shape[1])
        features = y.buffer.part(row * frames * bands, frames * bands)
        arguments = [params, sound, length and length.array, scratch, features, *quant]
        yield Call(kernel, arguments, overlaps, frames * products)
