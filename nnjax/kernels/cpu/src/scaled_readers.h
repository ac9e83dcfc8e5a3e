// Readers of the formats that store a small float or a table's index for each value, and a scale
// for each block of a unit's inputs: see formats/scaled.py.

// Entry `index % 16` of a table, for each lane.
template <int kVectors = 16 / kLanes>
NNJAX_INLINE Floats look_up(const float* table, Words index) {
#if defined(__clang__)
  Floats found;
  for (int i = 0; i < kLanes; ++i) found[i] = table[index[i] % 16];
  return found;
#else
  if constexpr (kVectors == 1) {
    return __builtin_shuffle(load<Floats>(table), index);
  } else if constexpr (kVectors == 2) {
    return __builtin_shuffle(load<Floats>(table), load<Floats>(table + kLanes), index);
  } else {
    return (index & 8) != 0 ? look_up<2>(table + 8, index) : look_up<2>(table, index);
  }
#endif
}

// The microscaling formats' elements are halved here and their scales doubled, because the
// smallest scale, 2^-127, is subnormal.
struct FourBitLevels {
  static constexpr int kBits = 4;
  static constexpr float kHalvedE2m1[16] = {0.0f,  0.25f, 0.5f,  0.75f,  1.0f,  1.5f,
                                            2.0f,  3.0f,  -0.0f, -0.25f, -0.5f, -0.75f,
                                            -1.0f, -1.5f, -2.0f, -3.0f};
  static constexpr float kNormalFloat[16] = {-1.0f,        -0.6961928f,  -0.52507305f,  -0.3949175f,
                                             -0.28444138f, -0.18477343f, -0.091050036f, 0.0f,
                                             0.0795803f,   0.1609302f,   0.2461123f,    0.33791524f,
                                             0.44070983f,  0.562617f,    0.72295684f,   1.0f};
  float table[16];

  explicit FourBitLevels(Storage storage) {
    std::memcpy(table, storage == Storage::kNf4 ? kNormalFloat : kHalvedE2m1, sizeof table);
  }

  NNJAX_INLINE Floats operator()(Words cell, int step) const {
    return look_up(table, cell >> (step % 4 * 8 + step / 4 * 4));
  }
};

// E4M3 and E5M2. No weight holds their NaN or infinities.
struct EightBitFloats {
  static constexpr int kBits = 8;
  uint32_t mantissa_bits, rebias;
  float smallest;

  explicit EightBitFloats(Storage storage) {
    const int bias = storage == Storage::kE5m2 ? 15 : storage == Storage::kMxfp8 ? 7 + 1 : 7;
    mantissa_bits = storage == Storage::kE5m2 ? 2 : 3;
    rebias = (127 - bias) << 23;
    smallest = 2.0f / (1 << (bias + mantissa_bits));
  }

  NNJAX_INLINE Floats operator()(Words cell, int step) const {
    const Words bits = cell >> step * 8, magnitude = bits & 0x7F;
    const Words subnormal = (Words)(to_floats(magnitude) * smallest);
    const Words normal = (magnitude << (23 - mantissa_bits)) + rebias;
    return (Floats)((magnitude >> mantissa_bits == 0 ? subnormal : normal) | bits >> 7 << 31);
  }
};

// Twice the value of an E8M0 scale. 255 is NaN.
NNJAX_INLINE Floats doubled_e8m0(Bytes exponents) {
  const Words biased = widen(exponents);
  return (Floats)((biased + 1) << 23 | (Words)(biased == 255));
}

// The scales of some blocks of a column panel, as kColumnPanel floats for each block.
inline const float* stage_scales(const Call& call, int64_t unit, Range blocks) {
  const Scaling scaling = scaling_of(call.storage);
  const Grid grid{call.scales.as<char>(), call.units, scaling.blocks(call.inputs), scaling.bytes,
                  true};
  float* const staged = scratch<float>(Slot::kScales, blocks.size() * kColumnPanel);
  for (int v = 0; v < kTileVectors; ++v, unit += kLanes) {
    const int64_t count = call.units - unit;
    float* to = staged + v * kLanes;
    for (int64_t block = blocks.begin; block < blocks.end; ++block, to += kColumnPanel) {
      Floats scales{};
      if (count > 0) {
        const char* from =
            grid.in_place(unit - unit % kPanel, block).data + unit % kPanel * grid.size;
        scales = grid.size == 1 ? doubled_e8m0(load_some<Bytes>(from, count))
                                : load_some<Floats>(from, count);
      }
      store(to, scales);
    }
  }
  return staged;
}

// A tile does not count its cells, and so could not find their scales: these are always staged.
template <class Elements>
struct ScaledValues {
  static constexpr int kBits = Elements::kBits, kSteps = 32 / kBits, kDirectRows = 0;
  ColumnPanel column_panel;
  Elements elements;
  const float* scales;
  int64_t into_block;  // how many inputs of the first block come before the first cell
  int block_bits;

  static ScaledValues open(const Call& call, int64_t unit, Range inputs) {
    const Scaling scaling = scaling_of(call.storage);
    const Range blocks{inputs.begin >> scaling.block_bits, scaling.blocks(inputs.end)};
    return {column_panel_of_quants<kBits>(call, unit, inputs), Elements(call.storage),
            stage_scales(call, unit, blocks), inputs.begin - (blocks.begin << scaling.block_bits),
            scaling.block_bits};
  }

  NNJAX_INLINE Floats read(int64_t cell, int step, int v) const {
    const int64_t block = (into_block + cell * kSteps) >> block_bits;
    return elements(load<Words>(column_panel.at<4>(cell, v)), step) *
           load<Floats>(scales + block * kColumnPanel + v * kLanes);
  }
};
