// One matmul, as plain data. matmul_call.py fills it in, and keeps the same order of names.
#pragma once

#include <cstdint>

#include "request.h"

namespace nnjax {

enum class Operation : int32_t {
  kFloat,             // float rows by the decoded weight
  kTransposed,        // float rows by its transpose
  kHybrid,            // each row quantised to int8
  kHybridAsymmetric,  // the same, with a zero point
  kBlocks,            // each block of 32 inputs quantised to int8
  kBlocksHalfScales,  // the same, their scales having only float16's range
  kSums,              // int8 rows to int32 sums
  kRequantized,       // 8-bit rows to 8-bit outputs
  // The last three are in row_panels.h.
  kLayer,           // many float rows; `extra` gets the clamp's mask
  kInputGradient,   // x is the output's gradient, which `mask` applies to
  kWeightGradient,  // here `values` is, and `extra` gets the bias's gradient
};

enum class Smooth : int32_t { kNone, kTanh, kSigmoid };

constexpr int kPanel = 16;  // units
constexpr int kBlock = 32;  // inputs that share a scale in GGML's formats

// How a format of scaled_readers.h is scaled: 2^block_bits inputs share a scale of `bytes` bytes.
struct Scaling {
  int block_bits, bytes;

  int64_t blocks(int64_t inputs) const { return ((inputs - 1) >> block_bits) + 1; }
};

constexpr Scaling scaling_of(Storage storage) {
  if (storage == Storage::kMxfp8 || storage == Storage::kMxfp4) return {5, 1};
  return {storage == Storage::kNf4 ? 6 : 62, 4};  // float8 has one scale for all inputs
}

struct Settings {
  int64_t rows, inputs, units;
  Operation operation;
  Storage storage;               // of `values`
  Storage x_storage, y_storage;  // only for row_panels.h, as is `smooth`
  Smooth smooth;
  float low, high;  // the clamp of a float output
};

struct Quant {
  float input_scale, input_zero, output_scale, output_zero, low, high;
};

struct Call : Settings {
  Buffer x, values, scales, zero_points, sums, indices, segments, bias, quant, mask, y, extra;

  bool has_input_zero() const {
    return is(Operation::kRequantized) || (is(Operation::kSums) && quant.bytes);
  }
  bool is(Operation which) const { return operation == which; }
  bool in_row_panels() const { return operation >= Operation::kLayer; }
  bool multiplies_quants() const { return !is(Operation::kFloat) && !is(Operation::kTransposed); }
  bool in_panels() const { return storage >= Storage::kShuffled; }

  // Whether column panels of 64 would leave much of a tile empty, where those of 32 would not.
  bool is_slim() const {
    const auto slim = [](int64_t size) { return size <= 32 || (size > 64 && size <= 96); };
    return slim(units) || (is(Operation::kTransposed) && slim(inputs));
  }
};

}  // namespace nnjax
