"""What Keras, PyTorch and Flax call things that nnjax names differently, for error hints."""

import re
from collections.abc import Collection

# Each of nnjax's names, and the others for the same thing.
_SYNONYMS = {
    # Activations
    "swish": "silu",
    "hard_swish": "hard_silu",
    "none": "linear identity",
    "sigmoid": "logistic expit",
    "tanh_gelu": "gelu_new gelu_tanh gelu_approximate approximate_gelu gelu_pytorch_tanh",
    "sigmoid_gelu": "quick_gelu",
    "relu_n1_to_1": "hard_tanh",
    "leaky_relu": "lrelu",
    # Layers
    "fully_connected": "dense linear fc",
    "conv": "conv1d conv2d conv3d convolution",
    "depthwise_conv": "depthwise_conv1d depthwise_conv2d",
    "conv_transpose": "conv1d_transpose conv2d_transpose conv_transpose1d conv_transpose2d deconv",
    "max_pool": "max_pool1d max_pool2d max_pooling max_pooling1d max_pooling2d",
    "average_pool": "avg_pool avg_pool1d avg_pool2d average_pooling1d average_pooling2d",
    "reduce": "global_average_pooling1d global_average_pooling2d global_max_pooling1d "
    "global_max_pooling2d adaptive_avg_pool1d adaptive_avg_pool2d",
    "upsample": "up_sampling1d up_sampling2d",
    "resize": "resizing interpolate",
    "depth_to_space": "pixel_shuffle",
    "batch_norm": "batch_normalization batch_norm1d batch_norm2d",
    "layer_norm": "layer_normalization",
    "standardize": "normalization",
    "random_shift": "random_translation",
    "random_crop": "random_resized_crop",
    "random_flip": "random_horizontal_flip",
    "random_noise": "gaussian_noise",
    "time_mask": "time_masking",
    "frequency_mask": "frequency_masking",
    "rnn": "simple_rnn",
    "embedding": "embed",
    "concatenate": "concat cat",
    "permute": "transpose",
    "pad": "zero_padding1d zero_padding2d zero_pad1d zero_pad2d",
    "activation": "relu leaky_relu elu gelu silu sigmoid softmax tanh",
    # Losses
    "cross_entropy": "categorical_crossentropy sparse_categorical_crossentropy cross_entropy_loss "
    "softmax_cross_entropy ce",
    "binary_cross_entropy": "bce bce_loss bce_with_logits_loss sigmoid_binary_cross_entropy",
    "mse": "mean_squared_error mse_loss l2 l2_loss squared_error",
    "mae": "mean_absolute_error l1 l1_loss",
    # Initialisers
    "xavier_uniform": "glorot_uniform",
    "xavier_normal": "glorot_normal",
    "he_uniform": "kaiming_uniform",
    "he_normal": "kaiming_normal",
    # Types
    "float16": "fp16 f16 half mixed_float16",
    "bfloat16": "bf16 mixed_bfloat16",
    "float32": "fp32 f32 float",
    # Settings and weights
    "learning_rate": "lr",
    "units": "out_features features hidden_size output_dim embedding_dim",
    "filters": "out_channels features",
    "vocabulary": "num_embeddings input_dim vocab_size",
    "heads": "num_heads",
    "key_units": "key_dim",
    "size": "pool_size kernel_size window_shape",
    "stride": "strides",
    "dilation": "dilation_rate kernel_dilation",
    "multiplier": "depth_multiplier",
    "rate": "p",
    "epsilon": "eps",
    "use_bias": "bias",
    "weight_initializer": "kernel_initializer kernel_init",
    "linear": "bilinear",
    "weight": "kernel",
    "recurrent_weight": "recurrent_kernel",
    "scale": "gamma",
    "bias": "beta",
    "mean": "moving_mean running_mean",
    "variance": "moving_variance running_var var",
}

# Each is spelt much like something of nnjax's that computes something else.
_LACKING = """
    celu prelu rrelu glu geglu swiglu relu2 log_sigmoid
    softmin softsign softshrink tanhshrink sparse_plus squareplus
    group_norm instance_norm rms_norm separable_conv1d separable_conv2d conv_lstm2d
    alpha_dropout gaussian_dropout spatial_dropout1d spatial_dropout2d dropout1d dropout2d
    msle mape rmse binary_focal_crossentropy categorical_focal_crossentropy
    truncated_normal uniform random_uniform float64
"""


def synonym(name: str, known: Collection[str]) -> str | None:
    """The name in `known` that means the same as `name`, if there is one."""
    wanted, spellings = _normalized(name), {_normalized(own): own for own in known}
    meant = (own for own, others in _SYNONYMS.items() if wanted in map(_normalized, others.split()))
    candidates = (wanted, *map(_normalized, meant))
    return next((spellings[own] for own in candidates if own in spellings), None)


def is_lacking(name: str) -> bool:
    """Whether `name` is a feature of other frameworks that nnjax lacks, and so not a typo."""
    return _normalized(name) in map(_normalized, _LACKING.split())


def _normalized(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()
