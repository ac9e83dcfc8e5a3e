// The three products of a float layer with many rows.
//
// A task packs a block of the right side, which stays in the second-level cache, and passes bands
// of the left side over it. Sums are float32 and taken in a fixed order, whatever the threads.

#include "packing.h"
#include "band_tiles.h"
#include "rounding.h"

constexpr int64_t kGroupRows = 64;

// (height, depth) by (depth, width). A side that is turned is stored the other way round.
struct Sides {
  Matrix left, right;
  int64_t height, depth, width;
  bool left_turned, right_turned;

  static Sides of(const Call& call) {
    const int64_t rows = call.rows, inputs = call.inputs, units = call.units;
    const uint8_t* mask = call.mask.bytes ? call.mask.as<uint8_t>() : nullptr;
    const auto first = [&](int64_t columns, const uint8_t* flags) {
      return Matrix{call.x.as<char>(), rows, columns, call.x_stored_as(), flags};
    };
    const Matrix weight{call.values.as<char>(), inputs, units, call.stored_as(), nullptr};
    if (call.is(Product::kLayer)) {
      return {first(inputs, nullptr), weight, rows, inputs, units, false, false};
    }
    if (call.is(Product::kInputGradient)) {
      return {first(units, mask), weight, rows, units, inputs, false, true};
    }
    const Matrix gradient{weight.data, rows, units, weight.storage, mask};
    return {first(inputs, nullptr), gradient, inputs, rows, units, true, false};
  }
};

template <class Tiles>
void multiply_block(const Call& call, const Sides& sides, Range rows, Range columns) {
  constexpr int64_t kDepth = kStretch * Tiles::kDepthPerStep;
  const int64_t stretches = ceil_div(sides.depth, kDepth), width = columns.size();
  const int64_t stretch = round_up(ceil_div(sides.depth, stretches), 32);
  const int64_t pitch = round_up(width, Tiles::kWholeColumns) | kLanes;  // odd: see kRowPitch
  const int64_t kept_rows = round_up(stretches > 1 ? rows.size() : 1, Tiles::kRows);
  float* const sums = scratch<float>(Slot::kPartialSums, kept_rows * pitch);
  auto* const group = scratch<uint32_t>(Slot::kCells, kGroupRows * kRowPitch);
  auto* const block = scratch<uint32_t>(
      Slot::kStaged, strip_offset<kBandStrip>(round_up(width + kBandRows, kBandStrip)));
  const char** const lines = scratch<const char*>(Slot::kScales, Wishes::kMost);
  Wishes wishes{lines, lines, lines};
  const Matrix output{call.y.as<char>(), sides.height, sides.width, call.y_stored_as(), nullptr};
  const auto write = call.y_stored_as() == Storage::kFloat32   ? write_band<Storage::kFloat32>
                     : call.y_stored_as() == Storage::kFloat16 ? write_band<Storage::kFloat16>
                                                               : write_band<Storage::kBfloat16>;
  [[maybe_unused]] const typename Tiles::Held held{};

  for (int64_t i = 0; i * stretch < sides.depth; ++i) {
    const Range depth = piece(i, stretch, sides.depth);
    const int64_t steps = ceil_div(depth.size(), Tiles::kDepthPerStep);
    Tiles::reading(sides.right, [&](auto reader) {
      using Reader = decltype(reader);
      if (sides.right_turned) return pack_turned<Reader>(sides.right, columns, depth, block);
      pack_columns<Reader, kBandStrip>(sides.right, columns, depth, block);
    });
    clear_steps(block, width, {steps, round_up(steps, Tiles::kWholeSteps)});
    if (sides.left_turned && rows.begin == 0) {
      add_column_sums<Tiles>(block, width, steps, i > 0, call.extra.as<float>() + columns.begin);
    }
    for (int64_t first = rows.begin; first < rows.end; first += kGroupRows) {
      const Range own{first, std::min(first + kGroupRows, rows.end)};
      Tiles::reading(sides.left, [&](auto reader) {
        using Reader = decltype(reader);
        if (!sides.left_turned) return pack_rows<Reader>(sides.left, own, depth, group);
        Tiles::template pack_turned_left<Reader>(sides.left, own, depth, group);
      });
      wishes.clear();
      if (depth.end == sides.depth) wishes.add(output, own, columns);
      if (own.end < rows.end) {
        const Range next{own.end, std::min(own.end + kGroupRows, rows.end)};
        sides.left_turned ? wishes.add(sides.left, depth, next)
                          : wishes.add(sides.left, next, depth);
      }
      for (int64_t row = own.begin; row < own.end; row += Tiles::kRows) {
        float* const band = sums + (row - rows.begin) % kept_rows * pitch;
        Tiles::multiply(sides.left_turned, group, row - first, block, width, steps,
                        BandSums{band, pitch, i > 0}, &wishes);
        if (depth.end < sides.depth) continue;
        for (int64_t top = row; top < std::min(row + Tiles::kRows, own.end); top += kBandRows) {
          const Range written{top, std::min(top + kBandRows, own.end)};
          write(call, sides.width, {written, columns, band + (top - row) * pitch, pitch});
        }
      }
    }
  }
}

template <class Tiles>
void layer_product(const Call& call, const Workers& workers) {
  const Sides sides = Sides::of(call);
  const double vectors = 1.0 * sides.height * sides.depth * ceil_div(sides.width, kLanes);
  const int threads = workers.threads_for(vectors / Tiles::kDepthPerStep);
  // Each cut has one side packed once more, so the longer way is cut until the threads are even.
  int64_t down = ceil_div(sides.height, Tiles::kBlockRows);
  int64_t across = ceil_div(sides.width, Tiles::kBlockColumns);
  while (down * across % threads && down * across < 8 * threads) {
    ++(sides.height / down > sides.width / across ? down : across);
  }
  const int64_t height = round_up(ceil_div(sides.height, down), Tiles::kRows);
  const int64_t width = round_up(ceil_div(sides.width, across), std::max(Tiles::kWholeColumns, 16));
  down = ceil_div(sides.height, height), across = ceil_div(sides.width, width);
  workers.each(down * across, threads, [&](int64_t task) {
    multiply_block<Tiles>(call, sides, piece(task / across, height, sides.height),
                          piece(task % across, width, sides.width));
  });
}
