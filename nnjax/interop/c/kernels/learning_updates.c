/* Learning: the gradients of the losses, and the optimisers. */

#include <math.h>
#include <stdint.h>
#include <string.h>

static uint32_t word_of_float(float value) {
  uint32_t word;
  memcpy(&word, &value, sizeof word);
  return word;
}

/* This reads the bits, because -ffast-math makes `isfinite` true for everything. */
static int has_finite_bits(float value) {
  return (word_of_float(value) & 0x7F800000u) != 0x7F800000u;
}

/* Whether an input is finite: `size` values, or as many for each step of a sequence. */
static int input_is_finite(const float *x, int32_t size, const int32_t *length) {
  for (int32_t i = length ? *length * size : size; i > 0; i--) {
    if (!has_finite_bits(x[i - 1])) return 0;
  }
  return 1;
}

/* Each loss gives the gradient of its mean over the items that are labelled and, unless `real` is
 * null, are not padding. A class of -1 is no label. It returns 0 for a bad label, or for none. */
static int cross_entropy_gradient(const float *logits, const int32_t *labels, const float *real,
                                  int32_t rows, int32_t classes, float *gradient) {
  int32_t count = 0;
  for (int32_t row = 0; row < rows; row++) {
    if (real && real[row] == 0.0f) continue;
    if (labels[row] < -1 || labels[row] >= classes) return 0;
    count += labels[row] >= 0;
  }
  for (int32_t row = 0; row < rows; row++, logits += classes, gradient += classes) {
    if ((real && real[row] == 0.0f) || labels[row] < 0) {
      clear_floats(gradient, classes);
      continue;
    }
    float largest = logits[0], sum = 0.0f;
    for (int32_t i = 1; i < classes; i++) largest = logits[i] > largest ? logits[i] : largest;
    for (int32_t i = 0; i < classes; i++) sum += gradient[i] = expf(logits[i] - largest);
    for (int32_t i = 0; i < classes; i++) {
      gradient[i] = (gradient[i] / sum - (i == labels[row] ? 1.0f : 0.0f)) / (float)count;
    }
  }
  return count > 0;
}

static int binary_cross_entropy_gradient(const float *logits, const float *labels,
                                         const float *real, int32_t size, float *gradient) {
  int32_t count = 0;
  for (int32_t i = 0; i < size; i++) {
    const float logit = logits[i];
    gradient[i] = 0.0f;
    if (real && real[i] == 0.0f) continue;
    if (!has_finite_bits(labels[i])) return 0;
    if (labels[i] == -1.0f) continue;
    if (labels[i] < 0.0f || labels[i] > 1.0f) return 0;
    gradient[i] = (1.0f - labels[i]) / (1.0f + expf(-logit)) - labels[i] / (1.0f + expf(logit));
    count++;
  }
  for (int32_t i = 0; count && i < size; i++) gradient[i] /= (float)count;
  return count > 0;
}

/* The mean squared error, or else the mean absolute one. */
static int regression_gradient(const float *outputs, const float *labels, const float *real,
                               int32_t size, int is_squared, float *gradient) {
  int32_t count = 0;
  for (int32_t i = 0; i < size; i++) {
    const float error = outputs[i] - labels[i];
    gradient[i] = 0.0f;
    if (real && real[i] == 0.0f) continue;
    if (!has_finite_bits(labels[i])) return 0;
    gradient[i] = is_squared || !has_finite_bits(error) ? 2.0f * error
                  : error < 0.0f                        ? -1.0f
                                                        : 1.0f;
    count++;
  }
  for (int32_t i = 0; count && i < size; i++) gradient[i] /= (float)count;
  return count > 0;
}

/* The optimiser of one weight. Its moments lie `distance` and twice that many floats after it. */
typedef struct {
  int32_t size, distance, keeps_zeros;
  float rate, b1, b2, one_minus_b1, one_minus_b2, eps;
} weight_update;

/* Each optimiser returns whether all its results are finite, and stores them only if `commits`.
 * So a trial of every weight can come before the change of any. */
static int sgd_update(const weight_update *p, const float *gradient, float *weights, int commits) {
  for (int32_t i = 0; i < p->size; i++) {
    if (p->keeps_zeros && weights[i] == 0.0f) continue;
    const float velocity = gradient[i] + (p->distance ? p->b1 * weights[i + p->distance] : 0.0f);
    const float weight = weights[i] - p->rate * velocity;
    if (!commits) {
      if (!has_finite_bits(velocity) || !has_finite_bits(weight)) return 0;
      continue;
    }
    weights[i] = weight;
    if (p->distance) weights[i + p->distance] = velocity;
  }
  return 1;
}

static int adam_update(const weight_update *p, const float *gradient, float *weights, int commits,
                       const uint32_t *steps) {
  const float step = (float)*steps + 1.0f;
  const float first_bias = 1.0f - powf(p->b1, step), second_bias = 1.0f - powf(p->b2, step);
  float *first = weights + p->distance, *second = first + p->distance;
  for (int32_t i = 0; i < p->size; i++) {
    if (p->keeps_zeros && weights[i] == 0.0f) continue;
    const float m = p->one_minus_b1 * gradient[i] + p->b1 * first[i];
    const float v = p->one_minus_b2 * (gradient[i] * gradient[i]) + p->b2 * second[i];
    const float weight =
        weights[i] - p->rate * (m / first_bias / (sqrtf(v / second_bias) + p->eps));
    if (!commits) {
      if (!has_finite_bits(m) || !has_finite_bits(v) || !has_finite_bits(weight)) return 0;
      continue;
    }
    weights[i] = weight;
    first[i] = m;
    second[i] = v;
  }
  return 1;
}

static void count_learning_step(uint32_t *steps) { *steps += *steps < UINT32_MAX; }
