"""Convolution, pooling and upsampling, all channels-last."""

from typing import Any

from nnjax import nn
from nnjax.errors import NnjaxError
from nnjax.interop.nntrainer.builder import IMAGE, Builder, C, H, Value, W
from nnjax.interop.nntrainer.section import Section, shown
from nnjax.interop.nntrainer.slots import Rule, Rules, Slot
from nnjax.ops.windows import Window, padded, unpadded


def conv2d(graph: Builder, section: Section, x: Value) -> Value:
    filters, rules = section.integer("filters"), Rules.of(section)
    window = _kernel(section, x.shape[1:])
    height, width = _positions(window, x)
    graph.store(*_slots(filters, x, window, rules))
    layer = nn.Conv(filters, window.size, use_bias=bool(rules.bias), **_steps(window))
    return graph.add(layer, graph.arranged(x, IMAGE), shape=(filters, height, width))


def conv1d(graph: Builder, section: Section, x: Value) -> Value:
    filters, rules, x = section.integer("filters"), Rules.of(section), graph.arranged(x, (W, C))
    window = _kernel(section, x.shape[2:])
    (width,) = _positions(window, x)
    kernel, bias = _slots(filters, x, window, rules)
    # NNTrainer stores and adds a bias even if it is disabled. Here that one never learns.
    graph.store(kernel, bias or Slot("bias", "bias", (filters, 1, 1), Rule(), learns=False))
    return graph.add(nn.Conv(filters, window.size, **_steps(window)), x, shape=(filters, 1, width))


def conv2dtranspose(graph: Builder, section: Section, x: Value) -> Value:
    filters, rules = section.integer("filters"), Rules.of(section)
    window = _kernel(section, x.shape[1:])
    axes = zip(x.shape[1:], window.stride, window.spans, window.padding, strict=True)
    height, width = ((n - 1) * stride + span - sum(pad) for n, stride, span, pad in axes)
    if min(height, width) < 1:
        raise NnjaxError(f"the padding leaves no output for {shown(x.shape)}. Make it smaller.")
    graph.store(*_slots(filters, x, window, rules))
    layer = nn.ConvTranspose(filters, window.size, use_bias=bool(rules.bias), **_steps(window))
    return graph.add(layer, graph.arranged(x, IMAGE), shape=(filters, height, width))


def pooling2d(graph: Builder, section: Section, x: Value) -> Value:
    kind = section.choice("pooling", ["max", "average", "global_max", "global_average"])
    x = graph.arranged(x, IMAGE)
    if kind.startswith("global"):
        section.ignore("pool_size", "stride", "padding", because="global pooling has no window")
        reduce = nn.Reduce("max" if kind == "global_max" else "mean")
        return graph.add(reduce, x, shape=(x.size(C), 1, 1), layout=(C,))
    window = unpadded(section.sizes("pool_size", 2), section.sizes("stride", 2, (1, 1)))
    window = _padded(section, window, x.shape[1:])
    height, width = _positions(window, x)
    pool = nn.MaxPool if kind == "max" else nn.AveragePool
    layer = pool(window.size, stride=window.stride, padding=window.padding)
    return graph.add(layer, x, shape=(x.size(C), height, width))


def upsample2d(graph: Builder, section: Section, x: Value) -> Value:
    method = section.choice("upsample", ["nearest", "bilinear"]).removeprefix("bi")
    down, across = section.sizes("kernel_size", 2)
    shape = (x.size(C), x.size(H) * down, x.size(W) * across)
    layer = nn.Upsample((down, across), method=method)
    return graph.add(layer, graph.arranged(x, IMAGE), shape=shape)


def _kernel(section: Section, lengths: tuple[int, ...]) -> Window:
    rank = len(lengths)
    stride, dilation = (section.sizes(key, rank, (1,) * rank) for key in ("stride", "dilation"))
    return _padded(section, unpadded(section.sizes("kernel_size", rank), stride, dilation), lengths)


def _padded(section: Section, window: Window, lengths: tuple[int, ...]) -> Window:
    rank = len(lengths)
    if section.items("padding", ["valid"])[0][:1].isalpha():
        names = ["valid", "same", "causal"] if rank == 1 else ["valid", "same"]
        axes = zip(lengths, window.spans, window.stride, strict=True)
        totals = [max(span - (n % stride or stride), 0) for n, span, stride in axes]
        return padded(window, section.choice("padding", names, "valid"), totals)
    cells = section.integers("padding", least=0)
    if len(cells) not in (1, rank, 2 * rank):
        forms = "p or left,right" if rank == 1 else "p or ph,pw or top,bottom,left,right"
        raise NnjaxError(f"padding has {len(cells)} numbers. Write {forms}.")
    sides = [cells[side * len(cells) // (2 * rank)] for side in range(2 * rank)]
    return window._replace(padding=tuple(zip(sides[::2], sides[1::2], strict=True)))


def _positions(window: Window, x: Value) -> tuple[int, ...]:
    positions = window.positions(x.shape[-len(window.size) :])
    if min(positions) < 1:
        raise NnjaxError(
            f"a window that spans {shown(window.spans)} does not fit in the input of shape "
            f"{shown(x.shape)}. Make it smaller, or add padding."
        )
    return positions


def _steps(window: Window) -> dict[str, Any]:
    return {"stride": window.stride, "dilation": window.dilation, "padding": window.padding}


def _slots(filters: int, x: Value, window: Window, rules: Rules) -> tuple[Slot, Slot | None]:
    sizes = (filters, x.size(C), *(1, *window.size)[-2:])
    kernel = Slot("filter", "weight", sizes, rules.weight, order=(2, 3, 1, 0))
    return kernel, rules.bias and Slot("bias", "bias", (filters, 1, 1), rules.bias)
