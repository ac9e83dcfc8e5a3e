"""`from_flax`, against Flax itself and the real runtimes."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import nnjax
from nnjax import Model, nn
from nnjax.errors import NnjaxError
from nnjax.interop.flax import operations
from nnjax.interop.tflite.exporter.verification import tolerance_of
from nnjax.interop.tflite.reading import read_program
from nnjax.nn.traversal import leaf_layers
from nnjax.nn.weights import named_weights
from nnjax.patterns import named_leaves
from tests.interop.tflite.random_networks import assert_files_match
from tests.support import ROOT, assert_close, blobs, fit, normal, quick_jit, two_layers
from tests.targets.runners import require_runtime

IMAGE, STEPS, FLAT = (6, 7, 4), (5, 4), (4,)
MASK = np.float32([1, 0, 1, 1])


class Net(nnx.Module):
    def __init__(self, function, layers):
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def __call__(self, *inputs):
        return self.function(self, *inputs)


def L(kind, *arguments, **options):
    return lambda rngs: kind(*arguments, **options, rngs=rngs)


def rnn(cell, *, activation=nnx.tanh, **options):
    return lambda rngs: nnx.RNN(cell(4, 3, activation_fn=activation, rngs=rngs), **options)


def both_ways(forward, backward, **options):
    return lambda rngs: nnx.Bidirectional(rnn(forward)(rngs), rnn(backward)(rngs), **options)


def attention(**options):
    return L(nnx.MultiHeadAttention, 2, 4, 6, decode=False, **options)


def net(function, **layers):
    """With biases and statistics that matter, made without compiling anything."""
    module = nnx.eval_shape(lambda: Net(function, {k: v(nnx.Rngs(0)) for k, v in layers.items()}))
    rng = np.random.default_rng(0)

    def fill(path, like):
        if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        values = rng.normal(0, 0.5, like.shape)
        is_positive = re.search("'var'|count", str(path))
        return jnp.asarray((abs(values) + 0.1 if is_positive else values).astype(like.dtype))

    graph, state = nnx.split(module)
    return nnx.merge(graph, jax.tree.map_with_path(fill, state))


def in_flax(module, *inputs):
    def run(graph, state):
        module = nnx.merge(graph, state, copy=True)
        module.eval()
        return module(*inputs)

    return quick_jit(run)(*nnx.split(module))


def converted(module, *shapes):
    """Checked at another batch size, on other inputs."""
    model = nnjax.from_flax(module, *(normal(2, *shape) for shape in shapes))
    inputs = [2 * normal(5, *shape, seed=i + 1) for i, shape in enumerate(shapes)]
    assert_close(model(*inputs), in_flax(module, *inputs), 2e-5)
    return model


def kinds(model):
    return [layer.type_name for _, layer in leaf_layers(model.network)]


def each(**layers):
    return net(lambda m, x: tuple(getattr(m, name)(x) for name in layers), **layers)


@pytest.mark.slow
def test_a_chain_is_a_sequential_of_fused_layers_under_flaxs_names():
    def call(m, x):
        x = nnx.max_pool(nnx.relu(m.norm(m.conv(x / 255))), (2, 2), (2, 2))
        return nnx.softmax(m.head(m.drop(x.reshape(len(x), -1))))

    layers = {"conv": L(nnx.Conv, 4, 2, (3, 3)), "norm": L(nnx.BatchNorm, 2, epsilon=0.1)}
    module = net(call, **layers, drop=L(nnx.Dropout, 0.3), head=L(nnx.Linear, 18, 3))
    assert converted(module, IMAGE).network == nn.Sequential(
        nn.Standardize(name="standardize"),
        nn.Conv(2, (3, 3), stride=(1, 1), dilation=(1, 1), padding="same", name="conv"),
        nn.BatchNorm(epsilon=0.1, momentum=0.99, activation="relu", name="norm"),
        nn.MaxPool((2, 2), stride=(2, 2), name="max_pool"),
        nn.Flatten(name="flatten"),
        nn.Dropout(0.3, name="drop"),
        nn.FullyConnected(3, name="head"),
        nn.Activation("softmax", name="activation"),
    )
    assert not module.norm.use_running_average and type(module.conv) is nnx.Conv


def test_a_module_called_twice_keeps_one_set_of_weights_and_a_bias_of_zeros():
    module = net(lambda m, x: m.f(nnx.relu(m.f(x))) + x, f=L(nnx.Linear, 4, 4))
    module.f.bias[...] = jnp.zeros(4)
    assert list(named_leaves(converted(module, FLAT).params)) == ["f/bias", "f/weight"]


def test_a_param_named_bias_is_a_bias_and_trains_even_on_an_input():
    block = net(lambda m, x: x + m.bias[...], bias=lambda _: nnx.Param(jnp.ones(4)))
    model = converted(Net(lambda m, x: m.block(x), {"block": block}), FLAT)
    assert named_weights(model)["block.bias/value"].role == "bias"


def with_constants():
    """Params and literals in each place where a converter could mistake one for the other."""

    def call(m, x):
        x = m.prelu(m.first(x / 4) * MASK + 0.5) * m.gain[...]
        x = nnx.avg_pool(
            jnp.pad(0.5 * x + m.positions[...], ((0, 0), (1, 0), (0, 2))), (3,), (1,), "SAME"
        )
        return m.head(nnx.leaky_relu(x, 0.2).mean(1)) + 1

    return net(
        call,
        first=L(nnx.Linear, 4, 4),
        prelu=lambda _: nnx.PReLU(),
        gain=lambda _: nnx.Param(jnp.ones(())),
        positions=lambda _: nnx.Param(jnp.ones(STEPS)),
        head=L(nnx.Linear, 6, 3, use_bias=False),
    )


@pytest.mark.slow
def test_params_train_as_in_flax_and_literals_do_not_train():
    module, data = with_constants(), (normal(32, *STEPS), normal(32, 3))
    module.positions[...] = jnp.zeros(STEPS)
    model, options = converted(module, STEPS), {"loss": "mse", "optimizer": optax.sgd(0.1)}
    assert set(named_leaves(model.params)) == {
        *("first/weight", "first/bias", "head/weight"),
        *("prelu.negative_slope/value", "gain/value", "positions/value"),
    }
    expected = fit(Model.create(module, data[0]), data, **options).model
    assert_close(fit(model, data, **options).model(data[0]), expected(data[0]), 1e-4)


@pytest.mark.slow
def test_constants_and_padding_run_on_integers(tmp_path):
    x = normal(32, *STEPS)
    model = nnjax.from_flax(with_constants(), x)
    small = nnjax.quantize(model, "int8", calibration=x)  # a float island would warn
    assert_close(small(x), model(x), 0.05)
    require_runtime("tflm")
    nnjax.export(small, tmp_path / "m.tflite", target="tflm", verify=x)


@pytest.mark.slow
def test_a_written_out_norm_keeps_its_epsilon_in_float16_and_int8():
    x = normal(8, *STEPS) * np.float32([0, 1e-3, 1, 1, 1])[:, None]
    model = nnjax.from_flax(net(lambda m, x: m.rms(x), rms=L(nnx.RMSNorm, 4, epsilon=1e-8)), x)
    assert list(named_leaves(model.params)) == ["rms.scale/value"]
    small = nnjax.quantize(model, "int8", calibration=x)
    assert np.isfinite(dataclasses.replace(model, precision="float16")(x)).all()
    assert not small(x)[:, 0].any()


CASES = {
    "convolutions": (
        lambda: each(
            strided=L(nnx.Conv, 4, 3, (3, 2), 2),
            explicit=L(nnx.Conv, 4, 3, (3, 3), (2, 1), padding=[(2, 0), (1, 1)], use_bias=False),
            dilated=L(nnx.Conv, 4, 3, (2, 3), kernel_dilation=2, padding="VALID"),
            depthwise=L(nnx.Conv, 4, 8, (3, 3), feature_group_count=4),
            grouped=L(nnx.Conv, 4, 6, (1, 3), feature_group_count=2),
            circular=L(nnx.Conv, 4, 2, (3, 3), padding="CIRCULAR"),
            reflected=L(nnx.Conv, 4, 2, (5, 3), padding="REFLECT"),
            masked=L(nnx.Conv, 4, 2, (1, 1), mask=np.ones((1, 1, 4, 2), np.float32)),
            up=L(nnx.ConvTranspose, 4, 2, (3, 4), (2, 2)),
            turned=L(
                nnx.ConvTranspose, 4, 2, (2, 3), (3, 1), padding="VALID", transpose_kernel=True
            ),
        ),
        IMAGE,
    ),
    "pools": (
        lambda: net(
            lambda m, x: (
                nnx.max_pool(x, (3, 3), (2, 2), "SAME"),
                nnx.avg_pool(x, (2, 2), (2, 2)),
                nnx.avg_pool(x, (3, 2), padding="SAME"),
                nnx.avg_pool(x, (3, 3), (2, 2), "SAME", count_include_pad=False),
                nnx.min_pool(x, (2, 2)),
                x.mean((1, 2)),
                x.max(1, keepdims=True),
                x.sum(-1) / 3,
            )
        ),
        IMAGE,
    ),
    "moves": (
        lambda: net(
            lambda m, x, y: (
                x.transpose(0, 3, 1, 2),
                x[:, -1, 1:4, None],
                x[:, 1::2, ::3, ::-1],
                x[..., np.array([2, 0, 1])],
                jnp.concatenate(jnp.split(x, [1, 3], -1)[::-1], -1),
                jnp.stack([y, x[:, 0, 0]], 1),
                jnp.pad(x, ((0, 0), (1, 2), (0, 1), (3, 0))),
                jnp.repeat(x, 2, 1),
                jax.image.resize(x, (len(x), 12, 14, 4), "nearest"),
                x * y[:, None, None],
                y,
            )
        ),
        IMAGE,
        FLAT,
    ),
    "activations": (
        lambda: net(
            lambda m, x: (
                *(f(x) for f in (nnx.relu6, nnx.hard_tanh, nnx.elu, nnx.selu, nnx.softplus)),
                *(f(x) for f in (nnx.silu, nnx.gelu, nnx.tanh, nnx.sigmoid, nnx.leaky_relu)),
                *(f(x) for f in (nnx.hard_swish, nnx.glu, nnx.log_sigmoid, m.prelu)),
                nnx.gelu(x, approximate=False),
                nnx.leaky_relu(x, 0.2),
                nnx.softmax(x, 1),
                jnp.clip(x, -0.5, 1e9),
                jnp.maximum(x, x[..., ::-1]) - jnp.minimum(x, x**2),
                1 - 2 / (x * x + 1),
                jnp.log(abs(x) + 1) * jnp.exp(x) * jax.lax.rsqrt(x * x + 1),
                nnx.log_softmax(x),
            ),
            prelu=lambda _: nnx.PReLU(),
        ),
        STEPS,
    ),
    "norms": (
        lambda: each(
            bare=L(nnx.BatchNorm, 6, axis=1, use_scale=False, use_bias=False),
            layer=L(nnx.LayerNorm, 4, epsilon=0.1),
            wide=L(nnx.LayerNorm, 4, reduction_axes=(1, 2, 3), use_bias=False),
            rms=L(nnx.RMSNorm, 4, epsilon=0.1),
            group=L(nnx.GroupNorm, 4, 2),
            instance=L(nnx.InstanceNorm, 4),
        ),
        IMAGE,
    ),
    "products": (
        lambda: net(
            lambda m, x: (
                m.general(x),
                m.einsum(x),
                m.lora(x),
                m.normed(x),
                m.causal(x),
                nnx.remat(lambda f, x: f(x))(m.lora, x + m.positions(jnp.arange(5))),
                m.positions.attend(x),
                x @ x.transpose(0, 2, 1),
            ),
            general=L(nnx.LinearGeneral, (5, 4), (2, 3), axis=(1, 2)),
            einsum=L(nnx.Einsum, "bti,ihd->bthd", (4, 2, 3), (2, 3)),
            lora=L(nnx.LoRALinear, 4, 3, lora_rank=2),
            normed=lambda r: nnx.WeightNorm(nnx.Linear(4, 3, rngs=r), use_scale=False, rngs=r),
            causal=L(nnx.Conv, 4, 2, 3, padding="CAUSAL", kernel_dilation=2),
            positions=L(nnx.Embed, 5, 4),
        ),
        STEPS,
    ),
    "recurrences": (
        lambda: each(
            lstm=rnn(nnx.LSTMCell),
            gru=rnn(nnx.GRUCell, reverse=True, keep_order=True),
            simple=lambda r: nnx.RNN(
                nnx.SimpleCell(4, 3, residual=True, activation_fn=nnx.relu, rngs=r)
            ),
            both=both_ways(nnx.OptimizedLSTMCell, nnx.OptimizedLSTMCell),
            mixed=both_ways(nnx.GRUCell, nnx.SimpleCell, merge_fn=jnp.add),
        ),
        STEPS,
    ),
    "states": (
        lambda: net(
            lambda m, x, c, h: m.lstm(x, initial_carry=(c, h), return_carry=True)[0][1],
            lstm=rnn(nnx.OptimizedLSTMCell),
        ),
        *(STEPS, (3,), (3,)),
    ),
    "attention": (
        lambda: net(
            lambda m, x, y: (
                m.plain(x, y),
                m.plain(x, mask=nnx.make_causal_mask(x[..., 0])),
                m.shared(x, is_causal=True),
            ),
            plain=attention(out_features=3, dropout_rate=0.1),
            shared=attention(num_kv_heads=1, use_bias=False),
        ),
        *(STEPS, (3, 4)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_layers_compute_what_flax_does_and_can_be_saved(case, tmp_path):
    build, *shapes = CASES[case]
    model = converted(build(), *shapes)
    nnjax.export(model, tmp_path / "m.safetensors")
    assert nnjax.load(tmp_path / "m.safetensors").network == model.network


@pytest.mark.slow
def test_a_scan_over_layers_is_unrolled():
    def stack(rngs):
        def block(key):
            rngs = nnx.Rngs(key)
            return nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))

        return nnx.vmap(block)(jax.random.split(rngs(), 3))

    def call(m, x):
        axes = {"in_axes": (nnx.Carry, 0), "out_axes": nnx.Carry}
        return nnx.scan(lambda x, block: nnx.relu(block(x)), reverse=True, **axes)(x, m.blocks)

    assert kinds(converted(net(call, blocks=stack), FLAT)) == 3 * ["fully_connected", "batch_norm"]


@pytest.mark.slow
def test_a_stopped_gradient_stays_stopped_and_is_left_out_of_files(tmp_path):
    def call(m, x):
        return m.head(jax.lax.stop_gradient(nnx.relu(m.body(x))) + m.side(x))

    layers = {"body": L(nnx.Linear, 4, 5), "side": L(nnx.Linear, 4, 5)}
    module, x = net(call, **layers, head=L(nnx.Linear, 5, 3)), blobs()[0]
    model = converted(module, FLAT)
    trained = fit(model).model
    assert_close(trained(x), fit(Model.create(module, x)).model(x), 1e-4)
    assert_close(trained.params["body"], model.params["body"], 0)
    small = nnjax.quantize(trained, "int8", calibration=x)
    for name in ("m.safetensors", "m.tflite"):
        nnjax.export(small, tmp_path / name)
        assert_close(nnjax.load(tmp_path / name)(x), small(x))


def test_a_weight_whose_gradient_is_stopped_is_refused():
    module = net(lambda m, x: x @ jax.lax.stop_gradient(m.f.kernel[...]), f=L(nnx.Linear, 4, 3))
    with pytest.raises(NnjaxError, match="stop_gradient is applied to f/kernel"):
        converted(module, FLAT)


class InLinen(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.relu(linen.BatchNorm(not train, momentum=0.5)(linen.Dense(8)(x)))
        return linen.Dense(3)(linen.Dropout(0.1, deterministic=not train)(x))


class Bridged(nnx.Module):
    def __init__(self, module, x):
        self.inner = nnx.bridge.ToNNX(module, nnx.Rngs(0)).lazy_init(x, False)

    def __call__(self, x, train=False):
        return self.inner(x, train, mutable=["batch_stats"])


@pytest.mark.slow
def test_a_linen_module_trains_and_converts_through_flaxs_bridge():
    x, y = blobs()
    trained = fit(Model.create(Bridged(InLinen(), x), x), epochs=4).model
    assert trained.state["inner"]["BatchNorm_0"]["mean"].all()
    model = nnjax.from_flax(trained)
    assert kinds(model) == 2 * ["fully_connected"]
    assert_close(model(x), in_flax(nnjax.to_flax(trained), x))
    assert (model(x).argmax(1) == y).mean() > 0.85


def test_indices_go_to_an_embedding():
    module = net(lambda m, x: m.embed(x).mean(1), embed=L(nnx.Embed, 9, 4))
    tokens = np.arange(18).reshape(3, 6) % 9
    model = nnjax.from_flax(module, tokens[:, :4])
    assert kinds(model) == ["embedding", "reduce"]
    assert_close(model(tokens), in_flax(module, tokens))


def test_a_module_may_call_layers_that_have_native_kernels():
    def call(_, x):
        return nn.Activation("swish").apply({}, {}, x, ctx=nn.Context())[0]

    assert kinds(converted(net(call), FLAT)) == ["activation"]


@pytest.mark.slow
def test_modules_convert_where_they_stand_and_half_types_go():
    inner = net(lambda m, x: m.own(m.f(x)), f=L(nnx.Linear, 4, 4, dtype=jnp.bfloat16))
    inner.own = nnjax.to_flax(two_layers())
    head = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    network = nn.Sequential(nn.TimeDistributed(inner, name="steps"), nn.MeanOverTime(), head)
    x, lengths = normal(3, *STEPS), [5, 2, 1]
    original = Model.create(network, x)
    model = nnjax.from_flax(original)
    assert {"steps/f/weight", "steps/own/head/bias", "linear/fully_connected/bias"} <= set(
        named_leaves(model.params)
    )
    assert_close(model(x), original(x), 2e-2)
    assert_close(model(x, mask=lengths)[1:2], model(x[1:2, :2]))


def test_a_model_refuses_the_lengths_at_which_it_would_differ():
    free = converted(net(lambda m, x: x[:, 1:].mean(1)), STEPS)
    assert_close(free(normal(2, 9, 4)), normal(2, 9, 4)[:, 1:].mean(1))
    for function in (lambda m, x: x.sum(1) / 4, lambda m, x: x[:, : x.shape[1] // 2]):
        with pytest.raises(NnjaxError, match=r"cannot reshape \(batch, 9, 4\) to \[4, 4\]"):
            converted(net(function), (4, 4))(normal(2, 9, 4))


def test_all_that_cannot_convert_is_named_at_once():
    def call(m, x):
        jnp.sort(x)  # no output needs it
        x = m.drop(m.block(x - x.mean(0)), deterministic=False)
        x = m.attend(x, mask=x[:, None, None, :, 0] > 0)
        return jnp.arctan(m.rnn(x, time_major=True).astype(jnp.float16))

    module = net(
        call,
        block=lambda _: Net(lambda _, x: jnp.cumsum(x, 1), {}),
        drop=L(nnx.Dropout, 0.5),
        attend=attention(),
        rnn=rnn(nnx.SimpleCell),
    )
    with pytest.raises(NnjaxError) as error:
        nnjax.from_flax(module, normal(2, *STEPS))
    for line in (
        r"^Net: nnjax has no layer",
        r"  __call__: .*sum \(it moves or mixes the batch axis\).*rounds to float16.*tan",
        r"  block: cumsum$",
        r"  drop: Dropout \(it also drops outside training\)$",
        r"  attend: MultiHeadAttention \(with a mask other than a causal one\)$",
        r"  rnn: RNN \(unless its input is \(batch, time, features\)\)$",
    ):
        assert re.search(line, str(error.value), re.MULTILINE), error.value
    assert "sort" not in str(error.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: x / len(x), "differ from the module by .* the size of the batch"),
        (lambda m, x: x + np.arange(len(x))[:, None], "differs between the rows"),
        (lambda m, x: x.reshape(-1, 2).reshape(x.shape), "moves or mixes the batch axis"),
        (lambda m, x: x[::-1], "moves or mixes the batch axis"),
        (lambda m, x: {"y": x}, "must give an array"),
        (lambda m, x: x * np.nan, "not finite"),
    ],
)
def test_what_would_give_other_numbers_is_refused(function, message):
    with pytest.raises(NnjaxError, match=message):
        nnjax.from_flax(Net(function, {}), normal(2, 4))


def test_a_faulty_rule_would_not_get_past_the_check(monkeypatch):
    monkeypatch.setitem(operations._RULES, "transpose", lambda _, x: x.operands[0])
    with pytest.raises(NnjaxError, match="on the inputs given, the converted layers differ"):
        nnjax.from_flax(Net(lambda m, x: x.transpose(0, 2, 1), {}), normal(2, 4, 4))


def test_a_model_without_a_module_is_refused():
    with pytest.raises(NnjaxError, match="no Flax NNX module"):
        nnjax.from_flax(two_layers())


@pytest.mark.slow
def test_written_out_norms_slices_and_lstms_run_on_a_device():
    def call(m, x):
        x = m.group(nnx.hard_swish(m.conv(x))) + m.rms(nnx.leaky_relu(x, 0.2))
        return m.both(x[:, ::2])[:, -1]

    layers = {
        "conv": L(nnx.Conv, 4, 4, 3),
        "group": L(nnx.GroupNorm, 4, 2),
        "rms": L(nnx.RMSNorm, 4),
    }
    module = net(call, **layers, both=both_ways(nnx.OptimizedLSTMCell, nnx.OptimizedLSTMCell))
    assert_files_match("tflm", [nnjax.from_flax(module, normal(2, *STEPS))])


class ResidualNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(1, 8, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.conv = nnx.Conv(8, 8, (3, 3), rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm(self.stem(x / 16)))
        x = nnx.avg_pool(nnx.relu(x + self.conv(x)), (2, 2), (2, 2))
        return self.head(self.dropout(x.reshape(len(x), -1)))


@pytest.mark.slow
def test_a_convolutional_net_trains_in_float16_and_ships_as_int8(tmp_path):
    table = np.loadtxt(ROOT / "configs/data/digits.csv", np.float32, delimiter=",", skiprows=1)
    x, y = table[:, :64].reshape(-1, 8, 8, 1), table[:, 64].astype(int)
    module, test = ResidualNet(nnx.Rngs(0)), slice(1500, None)
    run = nnjax.fit(
        Model.create(module, x[:1]),
        (x[:1500], y[:1500]),
        loss="cross_entropy",
        optimizer=optax.adam(1e-2),
        precision="float16",
        epochs=12,
        batch_size=50,
    )
    assert run.history[-1]["loss_scale"] > 1
    model = nnjax.from_flax(run.model, x)
    in_floats = in_flax(nnjax.to_flax(run.model), x[test]).argmax(1)
    assert (in_floats == y[test]).mean() > 0.92
    small = nnjax.quantize(model, "int8", calibration=x[:256])
    for target in ("tflm", "litert"):
        require_runtime(target)
        nnjax.export(small, tmp_path / "m.tflite", target=target, verify=x[test])
        program = read_program((tmp_path / "m.tflite").read_bytes())
        assert tolerance_of(program) == 0
        assert (small(x[test], target=target).argmax(1) == in_floats).mean() > 0.98


def test_a_network_that_computed_in_float16_comes_back_from_flax():
    model, (x, _) = two_layers(), blobs()
    half = nnjax.to_flax(dataclasses.replace(model, precision="float16"))
    assert_close(nnjax.from_flax(half, x)(x), model(x))
    assert half.precision == "float16"
