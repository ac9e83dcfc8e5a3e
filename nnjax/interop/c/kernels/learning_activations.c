/* Learning: activations and maxima in float32, with what their backward passes need. */

#include <math.h>
#include <stdint.h>

/* Set bit i of `bits`. They are written in order, so each byte is cleared with its first. */
static void append_saved_bit(uint8_t *bits, int32_t i, int bit) {
  bits[i >> 3] = (uint8_t)((i & 7 ? bits[i >> 3] : 0) | bit << (i & 7));
}

static int saved_bit(const uint8_t *bits, int32_t i) { return bits[i >> 3] >> (i & 7) & 1; }

/* The ReLU family. Unless `passes` is null, it gets one bit for each value: its slope. */
static void clamp_with_slopes(const float *x, int32_t size, float low, float high, float *y,
                              uint8_t *passes) {
  for (int32_t i = 0; i < size; i++) {
    const float z = x[i];
    y[i] = z <= low ? low : z >= high ? high : z;
    if (passes) append_saved_bit(passes, i, !(z <= low || z >= high));
  }
}

static void clamp_gradient(const float *dy, int32_t size, const uint8_t *passes, float *dx) {
  for (int32_t i = 0; i < size; i++) dx[i] = saved_bit(passes, i) ? dy[i] : 0.0f;
}

/* The maximum over the middle axis of [outer][size][inner]. Unless `ties` is null, it gets a bit
 * for each input, in the order [outer][inner][size], that says whether it equals the maximum. */
static void maxima_with_ties(const float *x, int32_t outer, int32_t size, int32_t inner, float *y,
                             uint8_t *ties) {
  for (int32_t output = 0; output < outer * inner; output++) {
    const float *own = x + output / inner * size * inner + output % inner;
    float best = own[0];
    for (int32_t i = 1; i < size; i++) best = own[i * inner] > best ? own[i * inner] : best;
    for (int32_t i = 0; ties && i < size; i++) {
      append_saved_bit(ties, output * size + i, own[i * inner] == best);
    }
    y[output] = best;
  }
}

/* Equal maxima share their gradient equally. */
static void maxima_gradient(const float *dy, int32_t outer, int32_t size, int32_t inner,
                            const uint8_t *ties, float *dx) {
  for (int32_t output = 0; output < outer * inner; output++) {
    float *own = dx + output / inner * size * inner + output % inner, count = 0.0f;
    for (int32_t i = 0; i < size; i++) count += (float)saved_bit(ties, output * size + i);
    const float share = dy[output] / count;
    for (int32_t i = 0; i < size; i++) {
      own[i * inner] = saved_bit(ties, output * size + i) ? share : 0.0f;
    }
  }
}

/* Apply one of the functions below. Unless `slopes` is null, it gets their derivatives. */
static void apply_with_slopes(float (*function)(float, float *), const float *x, int32_t size,
                              float *y, float *slopes) {
  float unused;
  for (int32_t i = 0; i < size; i++) y[i] = function(x[i], slopes ? slopes + i : &unused);
}

static float sigmoid_with_slope(float z, float *slope) {
  const float y = 1.0f / (1.0f + expf(-z));
  *slope = y * (1.0f - y);
  return y;
}

static float tanh_with_slope(float z, float *slope) {
  const float y = tanhf(z);
  *slope = (1.0f - y) * (1.0f + y);
  return y;
}

static float leaky_relu_with_slope(float z, float *slope) {
  *slope = z > 0.0f ? 1.0f : 0.01f;
  return z * *slope;
}

static float elu_with_slope(float z, float *slope) {
  const float y = z > 0.0f ? z : expm1f(z);
  *slope = z > 0.0f ? 1.0f : y + 1.0f;
  return y;
}

static float selu_with_slope(float z, float *slope) {
  const float factor = z > 0.0f ? 1.05070099f : 1.75809934f, y = elu_with_slope(z, slope);
  *slope *= factor;
  return y * factor;
}

static float softplus_with_slope(float z, float *slope) {
  *slope = 1.0f / (1.0f + expf(-z));
  return (z > 0.0f ? z : 0.0f) + log1pf(expf(-fabsf(z)));
}

static float hard_sigmoid_with_slope(float z, float *slope) {
  *slope = fabsf(z) < 3.0f ? 1.0f / 6.0f : 0.0f;
  return z <= -3.0f ? 0.0f : z >= 3.0f ? 1.0f : (z + 3.0f) / 6.0f;
}

/* `z * gate`, given the gate's own derivative. */
static float gated_with_slope(float z, float gate, float gate_slope, float *slope) {
  *slope = gate + z * gate_slope;
  return z * gate;
}

static float swish_with_slope(float z, float *slope) {
  const float gate = sigmoid_with_slope(z, slope);
  return gated_with_slope(z, gate, *slope, slope);
}

static float hard_swish_with_slope(float z, float *slope) {
  const float gate = hard_sigmoid_with_slope(z, slope);
  return gated_with_slope(z, gate, *slope, slope);
}

static float mish_with_slope(float z, float *slope) {
  float inner;
  const float gate = tanh_with_slope(softplus_with_slope(z, &inner), slope);
  return gated_with_slope(z, gate, *slope * inner, slope);
}

static float gelu_with_slope(float z, float *slope) {
  const float density = 0.39894228f * expf(-0.5f * z * z);
  return gated_with_slope(z, 0.5f * erfcf(-0.70710678f * z), density, slope);
}

static float tanh_gelu_with_slope(float z, float *slope) {
  const float gate = sigmoid_with_slope(1.59576912f * z * (1.0f + 0.044715f * z * z), slope);
  return gated_with_slope(z, gate, *slope * 1.59576912f * (1.0f + 0.134145f * z * z), slope);
}

static float sigmoid_gelu_with_slope(float z, float *slope) {
  const float gate = sigmoid_with_slope(1.702f * z, slope);
  return gated_with_slope(z, gate, *slope * 1.702f, slope);
}

static float sin_with_slope(float z, float *slope) {
  *slope = cosf(z);
  return sinf(z);
}

static float cos_with_slope(float z, float *slope) {
  *slope = -sinf(z);
  return cosf(z);
}

static float exp_with_slope(float z, float *slope) { return *slope = expf(z); }

static float log_with_slope(float z, float *slope) {
  *slope = 1.0f / z;
  return logf(z);
}

static float sqrt_with_slope(float z, float *slope) {
  const float y = sqrtf(z);
  *slope = z == 0.0f ? 0.0f : 0.5f / y;
  return y;
}

static float rsqrt_with_slope(float z, float *slope) {
  const float y = 1.0f / sqrtf(z);
  *slope = -0.5f * y / z;
  return y;
}

static float reciprocal_with_slope(float z, float *slope) {
  const float y = 1.0f / z;
  *slope = -y * y;
  return y;
}

static float abs_with_slope(float z, float *slope) {
  *slope = z >= 0.0f ? 1.0f : -1.0f;
  return fabsf(z);
}
