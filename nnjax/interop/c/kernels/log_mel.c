/* Log-mel features, one frame at a time. The operations and their order are those of
   `log_mel_formula` in nnjax/ops/audio.py, so that the results have the same bits. */

#include <stddef.h>
#include <stdint.h>

typedef struct {
  int32_t window, hop, frames, bands;
  int32_t points;         /* half the size of the real FFT */
  const float *taper;     /* the Hann window, times half the scale of a sample */
  const float *cosines;   /* cos(pi k / points), for k up to points / 2 */
  const uint16_t *starts; /* each band's first bin */
  const uint16_t *counts; /* and its number of bins */
  const float *weights;   /* of those bins, band after band */
  float floor;
  const float *mean, *deviation; /* to standardise by, or null */
} log_mel_params_t;

/* A product that is rounded before it is used, even where a compiler would fuse it with a sum. */
static inline float rounded_product(float a, float b) {
#if defined(__GNUC__) && defined(__arm__) && defined(__ARM_FP)
  float product = a * b;
  __asm__("" : "+t"(product));
#elif defined(__GNUC__) && defined(__riscv_flen)
  float product = a * b;
  __asm__("" : "+f"(product));
#else
  volatile float product = a * b;
#endif
  return product;
}

/* Tapers a frame, and stores each pair of samples as a complex number, in bit-reversed order. */
static void load_frame_T(const log_mel_params_t *p, const T *x, float *z) {
  const int32_t window = p->window, points = p->points;
  const float *taper = p->taper;
  for (int32_t i = 0, at = 0; i < 2 * points; i += 2) {
    z[2 * at] = i < window ? rounded_product((float)x[i], taper[i]) : 0.0f;
    z[2 * at + 1] = i + 1 < window ? rounded_product((float)x[i + 1], taper[i + 1]) : 0.0f;
    int32_t bit = points / 2;
    for (; at & bit; bit /= 2) at ^= bit;
    at |= bit;
  }
}

/* Replaces the complex numbers a and b by a + t and a - t. */
static inline void butterfly(float *a, float *b, float t_real, float t_imag) {
  const float real = a[0], imag = a[1];
  a[0] = real + t_real;
  a[1] = imag + t_imag;
  b[0] = real - t_real;
  b[1] = imag - t_imag;
}

/* The radix-2 FFT, in place. */
static void complex_fft(const log_mel_params_t *p, float *z) {
  const int32_t points = p->points, quarter = points / 2;
  for (int32_t span = 2, stride = points; stride > 1; span *= 2, stride /= 2) {
    for (int32_t i = 0; i < 2 * points; i += 2 * span) {
      butterfly(z + i, z + i + span, z[i + span], z[i + span + 1]);
    }
    for (int32_t k = 2, angle = stride; k < span; k += 2, angle += stride) {
      const float cosine = angle <= quarter ? p->cosines[angle] : -p->cosines[points - angle];
      const float sine = p->cosines[angle <= quarter ? quarter - angle : angle - quarter];
      for (int32_t i = k; i < 2 * points; i += 2 * span) {
        float *b = z + i + span;
        butterfly(z + i, b, rounded_product(b[0], cosine) + rounded_product(b[1], sine),
                  rounded_product(b[1], cosine) - rounded_product(b[0], sine));
      }
    }
  }
}

static inline float squared_magnitude(float real, float imag) {
  return rounded_product(real, real) + rounded_product(imag, imag);
}

/* Turns the FFT of the pairs into the power of each real bin k, at z[2 k]. No band has bin 0. */
static void real_fft_power(const log_mel_params_t *p, float *z) {
  const int32_t points = p->points, quarter = points / 2;
  for (int32_t k = 1; k <= quarter; k++) {
    float *a = z + 2 * k, *b = z + 2 * (points - k);
    const float cosine = p->cosines[k], sine = p->cosines[quarter - k];
    const float even_real = a[0] + b[0], even_imag = a[1] - b[1];
    const float odd_real = a[0] - b[0], odd_imag = a[1] + b[1];
    const float t_real = rounded_product(odd_imag, cosine) - rounded_product(odd_real, sine);
    const float t_imag = rounded_product(odd_imag, sine) + rounded_product(odd_real, cosine);
    b[0] = squared_magnitude(even_real - t_real, even_imag + t_imag);
    a[0] = squared_magnitude(even_real + t_real, even_imag - t_imag);
  }
}

/* Sums in place, by adding what lies beyond each power of two to the first terms. */
static float pairwise_sum(float *terms, int32_t count) {
  int32_t half = 1;
  while (2 * half < count) half *= 2;
  for (; count > 1; count = half, half /= 2) {
    for (int32_t i = half; i < count; i++) terms[i - half] += terms[i];
  }
  return terms[0];
}

/* The natural logarithm of a number from 2^-40 to 2^88, which libraries round differently. */
static float portable_log(float x) {
  static const float factors[7] = {
      5.421010862e-20f, 2.328306437e-10f, 1.525878906e-5f, 3.90625e-3f, 0.0625f, 0.25f, 0.5f};
  const float unit = 9.094947018e-13f; /* 2^-40 */
  int32_t exponent = -40;
  for (int32_t i = 0; i < 7; i++) {
    const float smaller = rounded_product(x, factors[i]);
    if (smaller < 0.70710678f * unit) continue;
    x = smaller;
    exponent += 64 >> i;
  }
  const float z = (x - unit) / (x + unit), square = rounded_product(z, z);
  float series = rounded_product(square, 0.2857142857f) + 0.4f;
  series = rounded_product(square, series) + 0.6666666667f;
  series = rounded_product(square, series) + 2.0f;
  return rounded_product((float)exponent, 0.6931471806f) + rounded_product(z, series);
}

/* The features of the frame that is loaded in `scratch`, which has room for a band after it. */
static void frame_features(const log_mel_params_t *p, float *scratch, float *y) {
  const float *weights = p->weights;
  float *terms = scratch + 2 * p->points;
  complex_fft(p, scratch);
  real_fft_power(p, scratch);
  for (int32_t band = 0; band < p->bands; band++) {
    const float *power = scratch + 2 * (int32_t)p->starts[band];
    const int32_t count = p->counts[band];
    for (int32_t i = 0; i < count; i++) terms[i] = rounded_product(power[2 * i], *weights++);
    const float feature = portable_log(pairwise_sum(terms, count) + p->floor);
    y[band] = p->mean ? (feature - p->mean[band]) / p->deviation[band] : feature;
  }
}

/* The features of frame t, or zeros if it reaches past the `length` samples that are real. */
static void log_mel_frame_T(const log_mel_params_t *p, const T *x, const int32_t *length, int32_t t,
                            float *scratch, float *y) {
  if (length && t * p->hop + p->window > *length) {
    for (int32_t band = 0; band < p->bands; band++) y[band] = 0.0f;
    return;
  }
  load_frame_T(p, x + t * p->hop, scratch);
  frame_features(p, scratch, y);
}

static void log_mel_T(const log_mel_params_t *p, const T *x, const int32_t *length, float *scratch,
                      float *y) {
  for (int32_t t = 0; t < p->frames; t++)
    log_mel_frame_T(p, x, length, t, scratch, y + t * p->bands);
}

/* Quantises each frame at once. Its floats take the start of `scratch`. */
static void quantized_log_mel_T_to_U(const log_mel_params_t *p, const T *x, const int32_t *length,
                                     float *scratch, U *y, float scale, int32_t zero_point) {
  for (int32_t t = 0; t < p->frames; t++) {
    log_mel_frame_T(p, x, length, t, scratch + p->bands, scratch);
    quantize_to_U(scratch, y + t * p->bands, p->bands, scale, zero_point);
  }
}
