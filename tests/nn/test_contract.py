"""One table of layers drives the checks that hold for all of them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnjax
from nnjax import nn
from nnjax.formats.encoded import decoded, is_encoded
from nnjax.formats.registry import in_storage
from nnjax.graph.ir import flatten
from nnjax.nn.layer import traits
from nnjax.nn.layers.audio import Waveform
from nnjax.nn.layers.fused_lstm import FusedLSTM
from nnjax.nn.layers.masking import Lengths, Less, Mask, Unmask, Where
from nnjax.nn.layers.normalization import ExpandedLayerNorm
from nnjax.nn.layers.requantize import Requantize
from nnjax.nn.layers.running import RunningTotal
from nnjax.nn.layers.streamed import CachedAttention, Counter, Sinusoids
from nnjax.nn.model import output_masks
from nnjax.nn.scan import Scan, StepInputs, StepOutputs
from nnjax.nn.serialization import from_settings, to_settings
from nnjax.nn.traversal import leaf_layers
from nnjax.nn.weights import named_weights
from nnjax.patterns import map_named
from tests.support import assert_close, assert_identical, normal, quick_jit

X, LENGTHS = normal(3, 6, 4), np.array([6, 3, 4])
REAL = np.arange(6) < LENGTHS[:, None]
TOKENS = np.arange(18, dtype=np.int32).reshape(3, 6) % 5


@dataclasses.dataclass
class Case:
    layer: nn.Layer
    inputs: tuple = (X,)
    any_length: bool = True  # whether its weights and outputs fit sequences of other lengths

    @property
    def is_sequence(self):
        return not self.layer.type_name.endswith("_cell")

    def model(self):
        return nnjax.Model.create(self.layer, *self.inputs, seed=3)


@dataclasses.dataclass(frozen=True)
class _Residual(nn.Layer):
    """A layer that `expand` alone defines."""

    def expand(self, x):
        dense = nn.FullyConnected(x.shape[-1], activation="tanh", name="branch")
        return nn.Graph(dense, nn.Node(nn.Add(), ["input", "branch"]))


PAIR, STEP = (X, normal(3, 6, 4, seed=1) + 3), (X[:, 0], normal(3, 5))
CASES = [
    Case(nn.Activation("softmax")),
    Case(nn.Add(activation="relu"), (*PAIR, X)),
    Case(nn.ArgMax(), (X + np.float32(6) * (TOKENS[..., None] % 4 == np.arange(4)),)),
    Case(nn.Attention(causal=True, window=2, heads=2), (X, X[::-1])),
    Case(nn.AveragePool(3, stride=1, padding="same")),
    Case(nn.BatchNorm(activation="swish", bias_initializer="normal")),
    Case(nn.Cast("float32")),
    Case(nn.Concatenate(), PAIR),
    Case(nn.Constant("normal", (4,), trainable=True), any_length=False),
    Case(nn.Conv(5, 2, stride=2, dilation=2, padding="causal", bias_initializer="normal")),
    Case(nn.ConvTranspose(5, 3, stride=2, padding="same", activation="gelu")),
    Case(nn.DepthToSpace(2)),
    Case(nn.DepthwiseConv(3, multiplier=2, activation="relu")),
    Case(nn.Divide(), PAIR),
    Case(nn.Dropout(0.5)),
    Case(nn.StopGradient()),
    Case(nn.Embedding(5, 4), (TOKENS,)),
    Case(nn.Flatten(), any_length=False),
    Case(nn.FrequencyMask(0.9)),
    Case(nn.FullyConnected(5, activation="relu6", bias_initializer="he_normal")),
    Case(nn.GRU(5, reset_after=False, dropout=0.1)),
    Case(nn.GRUCell(5, use_recurrent_bias=True), STEP),
    Case(
        nn.Graph(
            nn.Conv(4, 3, padding="same", name="branch"),
            nn.Node(shares="branch", name="again"),
            nn.Node(nn.Add(name="sum"), ["input", "again"]),
            nn.Reduce("max", name="pooled"),
            outputs=["pooled", "sum"],
        ),
    ),
    Case(
        nn.LSTM(5, bidirectional=True, return_sequences=True, return_state=True, cell_clip=0.5),
    ),
    Case(nn.LSTMCell(5), (*STEP, normal(3, 5, seed=1))),
    Case(nn.LayerNorm(bias_initializer="normal")),
    Case(nn.LogMel(100, bands=2, window=3, hop=1, floor=0.1), (X[..., :1],)),
    Case(nn.LowRank(nn.Conv(5, 2, activation="relu"), 2)),
    Case(nn.MatMul(), (X.reshape(3, 6, 2, 2),) * 2),
    Case(nn.MaxPool(2, padding=[[0, 1]])),
    Case(nn.Maximum(), (X, X[::-1])),
    Case(nn.MeanOverTime()),
    Case(nn.Minimum(), (X, X[::-1], -X)),
    Case(nn.MultiHeadAttention(2, value_units=3, dropout=0.1, bias_initializer="normal")),
    Case(nn.Multiply(), PAIR),
    Case(nn.PReLU()),
    Case(nn.Pad([[2, 1], [0, 1]])),
    Case(nn.Permute([2, 1]), any_length=False),
    Case(nn.PositionalEncoding()),
    Case(nn.Power(2)),
    Case(nn.Quantized(nn.Conv(5, 2, activation="tanh", bias_initializer="normal"))),
    Case(nn.RNN(5, return_sequences=True, bias_initializer="normal")),
    Case(nn.RNNCell(5), STEP),
    Case(nn.RandomCrop(0.5)),
    Case(nn.RandomFlip(axes=[1, 2])),
    Case(nn.RandomGain()),
    Case(nn.RandomNoise(0.1)),
    Case(nn.RandomShift(0.5)),
    Case(nn.Reduce("min")),
    Case(nn.Reshape((-1, 2, 2))),
    Case(nn.Resize((6, 5)), (X.reshape(3, 6, 2, 2),), any_length=False),
    Case(
        nn.Sequential(
            nn.FullyConnected(5, name="première"), nn.Sequential(nn.Flatten(), nn.FullyConnected(2))
        ),
        any_length=False,
    ),
    Case(nn.Slice(1, axis=1, step=2)),
    Case(nn.Split([1, 3])),
    Case(nn.Standardize()),
    Case(nn.Destandardize()),
    Case(nn.Subtract(), PAIR),
    Case(
        nn.TimeDistributed(nn.Sequential(nn.FullyConnected(5, activation="tanh"), nn.Dropout(0.1)))
    ),
    Case(nn.TimeMask(0.5, count=2)),
    Case(nn.Upsample(2, method="linear")),
    Case(_Residual()),
]


def cases(keep=lambda case: True):
    chosen = list(filter(keep, CASES))
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.layer.type_name)


def total(outputs):
    return sum(jnp.sin(y.astype(jnp.float32)).sum() for y in jax.tree.leaves(outputs))


def test_the_table_holds_every_layer():
    exported = {getattr(nn, name) for name in nn.__all__}
    built_in = {kind for kind in nn.Layer.types.values() if kind.__module__.startswith("nnjax.nn.")}
    built_in -= {ExpandedLayerNorm, Requantize, Scan}  # which only expansions build
    built_in -= {FusedLSTM, Lengths, Less, Mask, Unmask, Where}  # these only `load`
    built_in -= {CachedAttention, Counter, RunningTotal, Sinusoids, Waveform}  # these `streaming`
    assert built_in == {kind for kind in exported if issubclass(kind, nn.Layer)} - {nn.Layer}
    assert {type(case.layer) for case in CASES} == built_in - {nn.Node} | {_Residual}


@pytest.mark.sweep
@cases()
def test_any_batch_size_works_and_so_does_each_step_of_time_distributed(case):
    model, distributed = case.model(), nn.TimeDistributed(case.layer)

    @quick_jit
    def both(model, inputs):
        steps = jax.tree.map(lambda x: jnp.stack([x[:2], x[1:]], 1), inputs)
        found, _ = distributed.apply(model.params, model.state, *steps, ctx=nn.Context())
        return found, jax.tree.map(lambda y: jnp.stack([y[:2], y[1:]], 1), model(*inputs))

    assert_close(*both(model, case.inputs))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@cases()
def test_half_precision_stays_half_and_close_under_strict_promotion(case, dtype):
    model, mask = case.model(), REAL if case.is_sequence else None

    def narrowed(tree):
        return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == "float32" else x, tree)

    def measure(params, inputs, precision):
        ctx = nn.Context(key=jax.random.key(1), training=True, precision=precision, mask=mask)

        def loss(params, inputs):
            outputs, _ = case.layer.apply(params, model.state, *inputs, ctx=ctx)
            is_float32 = traits(case.layer).stays_float32 or isinstance(case.layer, nn.Quantized)
            wanted = "float32" if is_float32 else getattr(case.layer, "dtype", precision)
            assert {y.dtype.name for y in jax.tree.leaves(outputs)} == {wanted}
            return total(outputs), outputs

        grads, outputs = jax.grad(loss, (0, 1), has_aux=True, allow_int=True)(params, inputs)
        return outputs, [g for g in jax.tree.leaves(grads) if g.dtype != jax.dtypes.float0]

    @quick_jit
    def both(*arguments):
        half = narrowed(arguments)
        full = jax.tree.map(lambda x, like: x.astype(like.dtype), half, arguments)
        return measure(*half, dtype), measure(*full, "float32")

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_close(*both(model.params, case.inputs), {"float16": 1e-2, "bfloat16": 6e-2}[dtype])


@pytest.mark.sweep
@cases(lambda case: case.is_sequence)
def test_padding_changes_neither_outputs_nor_gradients(case):
    def loss(params, inputs):
        outputs = dataclasses.replace(model, params=params)(*inputs, mask=LENGTHS)
        return total(outputs), outputs

    def spoilt(x):
        real = REAL.reshape(REAL.shape + (1,) * (x.ndim - 2))
        return np.where(real, x, np.float32("nan") if x.dtype == np.float32 else np.int32(99))

    model, measure = case.model(), quick_jit(jax.grad(loss, has_aux=True))
    found = measure(model.params, tuple(map(spoilt, case.inputs)))
    assert_identical(found, measure(model.params, case.inputs))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))
    if not case.any_length:
        return
    # A padded sequence gives what it would alone, and its mask says for how many steps.
    alone = quick_jit(model)(*(x[1:2, :3] for x in case.inputs))
    masks = output_masks(case.layer, case.inputs, REAL)
    masks = masks if isinstance(masks, tuple) else (masks,) * len(jax.tree.leaves(alone))
    for y, mask, expected in zip(
        jax.tree.leaves(found[1]), masks, jax.tree.leaves(alone), strict=True
    ):
        assert_close(y[1] if mask is None else y[1][np.asarray(mask[1])], expected[0])


@pytest.mark.sweep
@cases(
    lambda case: any(role.output_axis is not None for role in case.layer.weight_roles().values())
)
def test_integer_weights_act_and_learn_as_their_values_do(case):
    model = case.model()
    axes = {name: weight.output_axis for name, weight in named_weights(model).items()}
    encoded = map_named(
        lambda name, w: w if axes[name] is None else in_storage(w, "int8", axes[name]), model.params
    )
    assert any(map(is_encoded, jax.tree.leaves(encoded, is_encoded)))

    def loss(params):
        return total(dataclasses.replace(model, params=params)(*case.inputs))

    measure = quick_jit(nnjax.optim.scaled_value_and_grad(loss, None))
    assert_close(measure(encoded), measure(jax.tree.map(decoded, encoded, is_leaf=is_encoded)))


@pytest.mark.sweep
@cases()
def test_it_reloads_and_a_config_can_name_it(case, tmp_path):
    model = case.model()
    nnjax.export(model, tmp_path / "model.safetensors")
    assert_identical(nnjax.load(tmp_path / "model.safetensors"), model)
    if traits(case.layer).is_built_in:
        assert from_settings(to_settings(case.layer) | {"type": case.layer.type_name}) == case.layer


@pytest.mark.sweep
@cases(lambda case: not isinstance(case.layer, nn.Quantized))
def test_it_quantises(case):
    model = case.model()
    if traits(case.layer).takes_sound:  # whose samples are not quantised
        model = nnjax.Model.create(nn.Sequential(case.layer, nn.FullyConnected(3)), *case.inputs)
    if not model.params:  # `quantize` needs a weight
        names = [f"x{i}" for i in range(len(case.inputs))]
        dense = nn.Node(nn.FullyConnected(case.inputs[0].shape[-1]), "x0", name="dense")
        last = nn.Node(case.layer, ["dense", *names[1:]])
        model = nnjax.Model.create(nn.Graph(dense, last, input_names=names), *case.inputs)
    fitted = map_named(lambda name, x: x | True if name.endswith("fitted") else x, model.state)
    model = dataclasses.replace(model, state=fitted)
    small = nnjax.quantize(model, "int8", calibration=case.inputs)
    plain = [op for op in flatten(small) if not (op.quantized or op.keeps_values)]
    plain = [op for op in plain if type(op.layer) not in (StepInputs, StepOutputs)]
    assert all(op.traits.stays_float32 or op.traits.converts_type for op in plain)
    assert_close(*quick_jit(lambda *x: (small(*x), model(*x)))(*case.inputs), 0.03)


@pytest.mark.sweep
@cases()
def test_it_exports_and_imports_again(case, tmp_path):
    model, path = case.model(), tmp_path / "model.tflite"
    if traits(case.layer).is_constant:  # a file holds it as an operand
        model = nnjax.Model.create(
            nn.Graph(case.layer, nn.Node(nn.Add(), ["input", "constant"])), X
        )
    nnjax.export(model, path, target="litert")
    loaded = nnjax.load(path)
    both = quick_jit(lambda *x: (loaded(*x, target="litert"), model(*x, target="litert")))
    assert_close(*both(*case.inputs))


@pytest.mark.sweep
@cases(lambda case: next(leaf_layers(case.layer))[0] == ())
def test_its_traits_describe_what_it_does(case):
    model, own, (x, *others) = case.model(), traits(case.layer), case.inputs

    def run(x, others=others, key=None):
        ctx = nn.Context(key=None if key is None else jax.random.key(key), training=key is not None)
        return jax.tree.leaves(case.layer.apply(model.params, model.state, x, *others, ctx=ctx)[0])

    @quick_jit
    def variants(x):
        found = {
            "plain": run(x),
            "trained": run(x, key=0),
            "other key": run(x, key=1),
            "other example": run(x.at[1].set(x[2]), key=0),
        }
        if own.acts_by_channel or own.is_constant:
            found["channels"] = [run(x.at[..., i].add(-7))[0] for i in (0, 1)]
        if own.acts_on_last_axis:
            first, *rest = (part.reshape(-1, part.shape[-1]) for part in (x, *others))
            found["rows"] = run(first, rest)
        return found

    found = jax.device_get(variants(x))
    y, trained = found["plain"][0], found["trained"][0]
    assert own.is_random == (trained != found["other key"][0]).any()
    assert own.uses_batch_statistics == (trained[0] != found["other example"][0][0]).any()
    if own.is_identity or own.is_reshape:
        assert_identical(y.ravel(), x.ravel())
    if own.moves_values:
        assert all(np.isin(part, case.inputs).all() for part in found["plain"])
    if own.keeps_range:
        assert x.min() <= y.min() <= y.max() <= x.max()
    if "channels" in found:
        first, second = (changed != y for changed in found["channels"])
        assert not (first | second if own.is_constant else first & second).any()
    if own.acts_on_last_axis:
        assert_close(found["rows"][0].reshape(y.shape), y)
