// Multiplying a packed band of rows by a packed block, in tiles that fit the registers.

constexpr int kLeftStrip = 16;  // of a left side that is stored turned

struct FloatSteps {
  static constexpr int kDepthPerStep = 1;
  static constexpr uint32_t kOne = 0x3F800000;

  static NNJAX_INLINE Floats add(Floats sum, Words a, Words b) {
    return add_product(sum, (Floats)a, (Floats)b);
  }

  template <class Use>
  static void reading(const Matrix& m, const Use& use) {
    if (m.storage == Storage::kFloat32) return use(Singles<Storage::kFloat32>{});
    if (m.storage == Storage::kFloat16) return use(Singles<Storage::kFloat16>{});
    use(Singles<Storage::kBfloat16>{});
  }
};

// For a set whose `kAdd` adds both products of a lane's pairs of bfloat16.
template <Floats kAdd(Floats, Words, Words)>
struct PairSteps {
  static constexpr int kDepthPerStep = 2;
  static constexpr uint32_t kOne = 0x3F803F80;

  static NNJAX_INLINE Floats add(Floats sum, Words a, Words b) { return kAdd(sum, a, b); }

  template <class Use>
  static void reading(const Matrix&, const Use& use) {
    use(Bfloat16Pairs{});
  }
};

// Where a band's sums are kept, and whether it adds to those of earlier stretches.
struct BandSums {
  float* data;
  int64_t pitch;
  bool adds;
};

// Lines of memory that will soon be needed. Tiles ask for them one by one, while they multiply.
struct Wishes {
  static constexpr int64_t kMost = 4096;
  const char **first, **next, **end;

  void clear() { next = end = first; }

  NNJAX_INLINE void fetch(int64_t count) {
    const char** const last = std::min(next + count, end);
    for (const char** wish = std::exchange(next, last); wish < last; ++wish) {
      __builtin_prefetch(*wish, 0, 2);
    }
  }

  void add(const Matrix& m, Range rows, Range columns) {
    const int size = m.storage == Storage::kFloat32 ? 4 : 2;
    const int64_t lines = ceil_div(columns.size() * size, 64);
    for (int64_t row = rows.begin; row < rows.end && lines <= first + kMost - end; ++row) {
      const char* const data = m.data + (row * m.columns + columns.begin) * size;
      const char** const to = std::exchange(end, end + lines);
      for (int64_t i = 0; i < lines; ++i) to[i] = data + 64 * i;
    }
  }
};

template <class Steps, bool kTurned, int kVectors>
NNJAX_INLINE void add_band_step(Floats (&sums)[kBandTileRows][kVectors], const uint32_t*& left,
                                const uint32_t*& right) {
  Words strip[kVectors];
  NNJAX_UNROLL
  for (int v = 0; v < kVectors; ++v) strip[v] = load<Words>(right + v * kLanes);
  NNJAX_UNROLL
  for (int r = 0; r < kBandTileRows; ++r) {
    const Words own = splat(left[kTurned ? r : r * kRowPitch]);
    NNJAX_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Steps::add(sums[r][v], strip[v], own);
  }
  left += kTurned ? kLeftStrip : 1;
  right += kBandStrip;
}

template <class Steps, bool kTurned, int kVectors>
__attribute__((noinline)) void band_tile(const uint32_t* left, const uint32_t* right, int64_t steps,
                                         BandSums to, Wishes* wishes) {
  Floats sums[kBandTileRows][kVectors] = {};
  const char **wish = wishes->next, **const last_wish = wishes->end;
  NNJAX_PRAGMA(GCC unroll 1)
  for (int64_t step = 0; step < steps; ++step) {
    if (step % 2 == 0 && wish < last_wish) __builtin_prefetch(*wish++, 0, 2);
    add_band_step<Steps, kTurned>(sums, left, right);
  }
  wishes->next = wish;
  NNJAX_UNROLL
  for (int r = 0; r < kBandTileRows; ++r) {
    NNJAX_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* const at = to.data + r * to.pitch + v * kLanes;
      store(at, to.adds ? load<Floats>(at) + sums[r][v] : sums[r][v]);
    }
  }
}

template <class Steps, bool kTurned, int kVectors = kBandVectors, class... Arguments>
NNJAX_INLINE void band_tile_of(int64_t vectors, Arguments... arguments) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors)
      return band_tile_of<Steps, kTurned, kVectors - 1>(vectors, arguments...);
  }
  band_tile<Steps, kTurned, kVectors>(arguments...);
}

// Rows `first` to `first + kBandRows` of a packed group, by a packed block.
template <class Steps, bool kTurned>
void multiply_band(const uint32_t* group, int64_t first, const uint32_t* block, int64_t width,
                   int64_t steps, BandSums to, Wishes* wishes) {
  for (int64_t column = 0; column < width; column += kBandStrip) {
    for (int row = 0; row < kBandRows; row += kBandTileRows) {
      const int64_t at =
          kTurned ? strip_offset<kLeftStrip>(first + row) : (first + row) * kRowPitch;
      band_tile_of<Steps, kTurned>(
          ceil_div(width - column, kLanes), group + at, block + strip_offset<kBandStrip>(column),
          steps, BandSums{to.data + row * to.pitch + column, to.pitch, to.adds}, wishes);
    }
  }
}

// What bands.h asks of a way to multiply. amx.cc has the other one.
template <class Steps>
struct VectorTiles : Steps {
  // It takes this many rows at once, and steps and columns in whole multiples of these.
  static constexpr int kRows = kBandRows, kWholeSteps = 1, kWholeColumns = kLanes;
  static constexpr int64_t kBlockRows = 512, kBlockColumns = 384;
  struct Held {};  // for the length of a task

  template <class Reader>
  static void pack_turned_left(Matrix m, Range columns, Range depth, uint32_t* to) {
    pack_columns<Reader, kLeftStrip>(m, columns, depth, to);
  }

  template <class... Arguments>
  static NNJAX_INLINE void multiply(bool turned, Arguments... arguments) {
    (turned ? multiply_band<Steps, true> : multiply_band<Steps, false>)(arguments...);
  }
};

// The bias's gradient is the product of a row of ones with the block.
template <class Steps>
void add_column_sums(const uint32_t* block, int64_t width, int64_t steps, bool adds, float* to) {
  for (int64_t column = 0; column < width; column += kLanes) {
    const uint32_t* cells = block + strip_offset<kBandStrip>(column);
    Floats sums[4] = {};
    for (int64_t step = 0; step < steps; step += 4) {
      NNJAX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Words cell =
            step + i < steps ? load<Words>(cells + (step + i) * kBandStrip) : Words{};
        sums[i] = Steps::add(sums[i], cell, splat(Steps::kOne));
      }
    }
    const Floats earlier = adds ? load_some<Floats>(to + column, width - column) : Floats{};
    store_some(to + column, earlier + ((sums[0] + sums[1]) + (sums[2] + sums[3])), width - column);
  }
}
