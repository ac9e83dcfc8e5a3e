/* Learning: the learnt values as bytes. Every number is 32 bits, with its lowest byte first. */

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* The words before the `identity` of the model and its part. After that come the `values` floats
 * that train, as many again for each of the optimiser's `moments`, and a CRC-32 of all before it.
 */
enum { SAVED_MAGIC, SAVED_VERSION, SAVED_BYTES, SAVED_MOMENTS, SAVED_STEPS, SAVED_IDENTITY };

/* `header` is all the words before the floats, with 0 for the steps. */
typedef struct {
  const uint32_t *header;
  uint32_t header_size, values;
} saved_layout;

/* The counters are the steps taken, and a mark which shows that the arena holds weights. */
static void start_counters(const saved_layout *p, uint32_t steps, uint32_t *counters) {
  counters[0] = steps;
  counters[1] = p->header[SAVED_IDENTITY] | 1u;
}

static int has_been_reset(const saved_layout *p, const uint32_t *counters) {
  return counters[1] == (p->header[SAVED_IDENTITY] | 1u);
}

static uint32_t crc32_after_byte(uint32_t crc, uint8_t byte) {
  crc ^= byte;
  for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1u ? 0xEDB88320u : 0u);
  return crc;
}

static uint8_t saved_byte(const saved_layout *p, const uint32_t *counters, const float *state,
                          uint32_t position) {
  const uint32_t i = position / 4;
  uint32_t word = counters[0];
  if (i != SAVED_STEPS) {
    word = i < p->header_size ? p->header[i] : word_of_float(state[i - p->header_size]);
  }
  return (uint8_t)(word >> position % 4 * 8);
}

/* Write `size` bytes from `offset` on. Those past the end are 0xFF, as in erased flash. */
static void save_learnt_bytes(const saved_layout *p, const uint32_t *counters, const float *state,
                              uint8_t *bytes, size_t offset, size_t size) {
  const uint32_t end = p->header[SAVED_BYTES] - 4;
  uint32_t crc = 0xFFFFFFFFu;
  for (uint32_t i = 0; offset + size > end && i < end; i++) {
    crc = crc32_after_byte(crc, saved_byte(p, counters, state, i));
  }
  for (size_t i = 0; i < size; i++) {
    const size_t at = offset + i;
    if (at < end) {
      bytes[i] = saved_byte(p, counters, state, (uint32_t)at);
    } else {
      bytes[i] = (uint8_t)(at - end < 4 ? ~crc >> (at - end) * 8 : 0xFFu);
    }
  }
}

static uint32_t saved_word(const uint8_t *bytes, uint32_t i) {
  const uint8_t *b = bytes + 4 * (size_t)i;
  return (uint32_t)b[0] | (uint32_t)b[1] << 8 | (uint32_t)b[2] << 16 | (uint32_t)b[3] << 24;
}

static int saved_bytes_are_whole(const saved_layout *p, const uint8_t *bytes, size_t size) {
  if (size < 4 * SAVED_IDENTITY || saved_word(bytes, SAVED_MAGIC) != p->header[SAVED_MAGIC]) {
    return 0;
  }
  const uint32_t total = saved_word(bytes, SAVED_BYTES);
  uint32_t crc = 0xFFFFFFFFu;
  if (total > size || total % 4 || total < 4 * SAVED_IDENTITY) return 0;
  for (uint32_t i = 0; i < total - 4; i++) crc = crc32_after_byte(crc, bytes[i]);
  return ~crc == saved_word(bytes, total / 4 - 1);
}

static int saved_bytes_belong(const saved_layout *p, const uint8_t *bytes) {
  const uint32_t moments = saved_word(bytes, SAVED_MOMENTS);
  if (saved_word(bytes, SAVED_VERSION) != p->header[SAVED_VERSION] || moments > 2) return 0;
  if (saved_word(bytes, SAVED_BYTES) / 4 != p->header_size + p->values * (1 + moments) + 1)
    return 0;
  for (uint32_t i = SAVED_IDENTITY; i < p->header_size; i++) {
    if (saved_word(bytes, i) != p->header[i]) return 0;
  }
  return 1;
}

/* Bytes from another kind of optimiser give their weights, and this one starts afresh. */
static void restore_learnt_bytes(const saved_layout *p, const uint8_t *bytes, uint32_t *counters,
                                 float *state) {
  const uint32_t moments = p->header[SAVED_MOMENTS];
  const int is_same = saved_word(bytes, SAVED_MOMENTS) == moments;
  for (uint32_t i = 0; i < p->values * (1 + moments); i++) {
    const uint32_t word = is_same || i < p->values ? saved_word(bytes, p->header_size + i) : 0u;
    memcpy(state + i, &word, sizeof word);
  }
  start_counters(p, is_same ? saved_word(bytes, SAVED_STEPS) : 0u, counters);
}
