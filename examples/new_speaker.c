/* Firmware for new_speaker.py. input.bin stands for a microphone, and output.bin for flash. */
#include "board/board.h"
#include "digits.h"

static digits_arena_t arena;

/* What precedes each clip. One that is taught is learnt from, and any other is recognised. */
typedef struct {
  int32_t is_taught, digit, samples;
} clip_t;

static int32_t recognise(const digits_input_t *sound, int32_t samples) {
  digits_output_t scores[DIGITS_OUTPUT_SIZE];
  int32_t best = 0;
  if (digits_run(&arena, sound, samples, scores)) return -1;
  for (int32_t i = 1; i < DIGITS_OUTPUT_SIZE; i++) {
    if (scores[i] > scores[best]) best = i;
  }
  return best;
}

static void report(const char *name, uint64_t number) {
  board_print(name);
  board_print(" ");
  board_print_number((int64_t)number);
  board_print("\n");
}

int main(void) {
  clip_t clip;
  uint8_t page[256];
  int has_learnt = 0;
  uint32_t correct[2] = {0, 0};
  board_measurement_t most = {0, 0};

  digits_reset(&arena);
  while (board_read(&clip, sizeof clip)) {
    /* The sound goes straight into the arena, so it needs no RAM of its own. */
    digits_input_t *sound = digits_input(&arena);
    board_read(sound, (size_t)clip.samples * sizeof *sound);
    if (!clip.is_taught) {
      correct[has_learnt] += recognise(sound, clip.samples) == clip.digit;
      continue;
    }
    board_begin();
    const int error = digits_learn(&arena, sound, clip.samples, clip.digit);
    const board_measurement_t step = board_end();
    if (error) return error;
    if (step.instructions > most.instructions) most = step;
    has_learnt = 1;
  }
  for (size_t offset = 0; offset < DIGITS_SAVED_SIZE; offset += sizeof page) {
    digits_save(&arena, page, offset, sizeof page);
    board_write(page, sizeof page);
  }
  report("before", correct[0]);
  report("after", correct[1]);
  report("instructions", most.instructions);
  report("stack", DIGITS_STACK_SIZE + sizeof page);
  return 0;
}
