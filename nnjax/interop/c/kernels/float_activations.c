/* Activations in float32. */

#include <math.h>
#include <stdint.h>

/* Sets each output to an expression of its input, v. */
#define MAP_FLOATS(expression)         \
  for (int32_t i = 0; i < size; i++) { \
    const float v = x[i];              \
    y[i] = (expression);               \
  }

static inline float sigmoid_of(float x) { return 1.0f / (1.0f + expf(-x)); }

static inline float hard_sigmoid_of(float x) { return clamp_float(x + 3.0f, 0.0f, 6.0f) / 6.0f; }

static inline float softplus_of(float x) { return (x > 0.0f ? x : 0.0f) + log1pf(expf(-fabsf(x))); }

static void clip_float32(const float *x, float *y, int32_t size, float low, float high) {
  MAP_FLOATS(clamp_float(v, low, high))
}

static void leaky_relu_float32(const float *x, float *y, int32_t size, float slope) {
  MAP_FLOATS(v > 0.0f ? v : slope * v)
}

static void logistic_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(sigmoid_of(v)) }

static void tanh_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(tanhf(v)) }

static void elu_float32(const float *x, float *y, int32_t size) {
  MAP_FLOATS(v > 0.0f ? v : expm1f(v))
}

static void selu_float32(const float *x, float *y, int32_t size) {
  MAP_FLOATS(1.05070099f * (v > 0.0f ? v : 1.67326324f * expm1f(v)))
}

static void swish_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(sigmoid_of(v) * v) }

static void hard_sigmoid_float32(const float *x, float *y, int32_t size) {
  MAP_FLOATS(hard_sigmoid_of(v))
}

static void hard_swish_float32(const float *x, float *y, int32_t size) {
  MAP_FLOATS(hard_sigmoid_of(v) * v)
}

static void softplus_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(softplus_of(v)) }

static void mish_float32(const float *x, float *y, int32_t size) {
  MAP_FLOATS(tanhf(softplus_of(v)) * v)
}

static void gelu_float32(const float *x, float *y, int32_t size) {
  MAP_FLOATS(0.5f * v * erfcf(-0.707106781f * v))
}

static void tanh_gelu_float32(const float *x, float *y, int32_t size) {
  MAP_FLOATS(sigmoid_of(1.59576912f * (v + 0.044715f * v * v * v)) * v)
}

static void sigmoid_gelu_float32(const float *x, float *y, int32_t size) {
  MAP_FLOATS(sigmoid_of(1.702f * v) * v)
}

static void sin_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(sinf(v)) }

static void cos_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(cosf(v)) }

static void tan_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(tanf(v)) }

static void square_float32(const float *x, float *y, int32_t size) { MAP_FLOATS((v * v)) }

static void sqrt_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(sqrtf(v)) }

static void rsqrt_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(1.0f / sqrtf(v)) }

static void exp_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(expf(v)) }

static void log_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(logf(v)) }

static void abs_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(fabsf(v)) }

static void neg_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(-v) }

static void floor_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(floorf(v)) }

static void round_float32(const float *x, float *y, int32_t size) { MAP_FLOATS(rintf(v)) }

static void softmax_float32(const float *x, float *y, int32_t rows, int32_t size) {
  for (; rows > 0; rows--, x += size, y += size) {
    const float largest = largest_float32(x, size, 1);
    float sum = 0.0f;
    for (int32_t i = 0; i < size; i++) sum += y[i] = expf(x[i] - largest);
    for (int32_t i = 0; i < size; i++) y[i] /= sum;
  }
}

static void log_softmax_float32(const float *x, float *y, int32_t rows, int32_t size) {
  for (; rows > 0; rows--, x += size, y += size) {
    const float largest = largest_float32(x, size, 1);
    float sum = 0.0f;
    for (int32_t i = 0; i < size; i++) sum += expf(x[i] - largest);
    const float log_sum = logf(sum);
    MAP_FLOATS(v - largest - log_sum)
  }
}

static void l2_normalization_float32(const float *x, float *y, int32_t rows, int32_t size) {
  for (; rows > 0; rows--, x += size, y += size) {
    float sum = 0.0f;
    for (int32_t i = 0; i < size; i++) sum += x[i] * x[i];
    const float norm = sqrtf(sum < 1e-12f ? 1e-12f : sum);
    MAP_FLOATS(v / norm)
  }
}
