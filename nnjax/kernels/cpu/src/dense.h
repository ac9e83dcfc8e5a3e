// The order in which tiles cover a matmul, and the matmuls that multiply floats.

constexpr int64_t kRowsPerTask = 288;
constexpr int64_t kSumsPerTask = 1 << 16;

// The sizes of the blocks that a matmul is cut into. One block of rows and columns is a task.
struct Blocking {
  int64_t rows, columns, depth;
  int threads;
};

// `along_memory` says whether the depth of a column panel is contiguous. Where it is not, a task
// takes many column panels a little at a time, so that the weight is still read in long runs.
inline Blocking choose_blocking(const Workers& workers, int64_t rows, int64_t columns,
                                int64_t depth, int inputs_per_step, bool along_memory) {
  const double vectors = 1.0 * columns * depth / (inputs_per_step * kLanes);
  const int threads = workers.threads_for(vectors * (rows + 2));
  // A layer too narrow to give each thread a column panel is shared out by rows.
  const int64_t row_blocks =
      std::max(ceil_div(rows, kRowsPerTask), threads / ceil_div(columns, kColumnPanel));
  const int64_t height = ceil_div(rows, row_blocks);
  if (along_memory) return {height, kColumnPanel, 1024 * inputs_per_step, threads};
  const int64_t share = ceil_div(columns, ceil_div(threads, row_blocks));
  const int64_t width = round_up(std::min(share, kSumsPerTask / height), kColumnPanel);
  return {height, width, std::clamp<int64_t>(round_up(4 * height, 32), 32, 128), threads};
}

// Some rows, one column panel, and a stretch of the depth. `partial` holds its sums between
// stretches.
template <class Partial>
struct Pass {
  Range rows;
  int64_t column;
  Range depth;
  bool first, last;
  Partial* partial;
};

// Calls `run(pass, output)` for each pass, with an output that the task may open as it likes.
template <class Partial, class Output, class Run>
void cover(const Workers& workers, int64_t rows, int64_t depth, const Blocking& block,
           const Output& output, const Run& run) {
  const int64_t across = ceil_div(output.width, block.columns);
  workers.each(ceil_div(rows, block.rows) * across, block.threads, [&](int64_t task) {
    const Range own_rows = piece(task / across, block.rows, rows);
    const Range columns = piece(task % across, block.columns, output.width);
    const int64_t column_panels = ceil_div(columns.size(), kColumnPanel);
    const int64_t per_column_panel = round_up(own_rows.size(), kTileRows) * kTileVectors;
    auto* partial = static_cast<Partial*>(
        scratch_bytes(Slot::kPartialSums, column_panels * per_column_panel * sizeof(Partial)));
    Output own_output = output;
    for (int64_t i = 0; i * block.depth < depth; ++i) {
      const Range stretch = piece(i, block.depth, depth);
      for (int64_t column_panel = 0; column_panel < column_panels; ++column_panel) {
        run(Pass<Partial>{own_rows, columns.begin + column_panel * kColumnPanel, stretch, i == 0,
                          stretch.end == depth, partial + column_panel * per_column_panel},
            own_output);
      }
    }
  });
}

// Covers a pass with tiles of about equal height. Each is written out while it is still at hand.
template <class Arithmetic, class Reader, class Partial, class Output>
void sweep(const Pass<Partial>& pass, const Arithmetic& arithmetic, const Reader& reader,
           const Ahead& next, Output& output) {
  const int64_t steps = Arithmetic::steps(pass.depth);
  const int64_t tiles = ceil_div(pass.rows.size(), kTileRows);
  const int64_t height = pass.rows.size() / tiles, taller = pass.rows.size() % tiles;
  if (pass.last) output.open(pass.column);
  Partial* partial = pass.partial;
  Range rows{0, pass.rows.begin};
  for (int64_t i = 0; i < tiles; ++i) {
    rows = {rows.end, rows.end + height + (i < taller)};
    if (pass.first) std::memset(partial, 0, rows.size() * kTileVectors * sizeof(Partial));
    if (pass.last) output.fetch(rows, pass.column);
    tile_of<std::min(kTileRows, Reader::kDirectRows)>(
        rows.size(), arithmetic, rows.begin, reader, steps,
        next.share(i, tiles, steps / Reader::kSteps), partial);
    if (pass.last) output.write(rows, pass.column, partial);
    if (!pass.first || !pass.last) partial += rows.size() * kTileVectors;
  }
}

// What the tiles of a pass fetch meanwhile, over `cells` cells: the part of the weight that this
// thread will soon need.
template <int kBits, class Partial>
Ahead next_part(const Call& call, const Pass<Partial>& pass, int64_t cells) {
  const auto at = [&](int64_t value) {
    return reinterpret_cast<uintptr_t>(call.values.data) + value * kBits / 8;
  };
  if (!call.in_panels()) {
    const int64_t two_column_panels_on =
        pass.depth.begin * call.units + pass.column + 2 * kColumnPanel;
    return {at(two_column_panels_on), call.units * kBits / 8, false};
  }
  // A single tile reads panels in order, which the processor foresees by itself.
  if (pass.rows.size() <= kTileRows) return {at(0), 0, false};
  const int64_t next_column_panel =
      (pass.column + kColumnPanel) * call.inputs + kColumnPanel * pass.depth.begin;
  return {at(next_column_panel), kColumnPanel * pass.depth.size() * kBits / 8 / cells, true};
}

template <class Reader, class Arithmetic, class Output>
void multiply(const Call& call, const Workers& workers, int64_t rows, const Arithmetic& arithmetic,
              const Output& output) {
  using Partial = typename Arithmetic::Partial;
  const Blocking block = choose_blocking(workers, rows, call.units, call.inputs,
                                         Arithmetic::kInputsPerStep, call.in_panels());
  cover<Partial>(workers, rows, call.inputs, block, output,
                 [&](const Pass<Partial>& pass, Output& own) {
                   const Reader reader = Reader::open(call, pass.column, pass.depth);
                   const Arithmetic here = arithmetic.on(pass.column, pass.depth);
                   const int64_t steps = Arithmetic::steps(pass.depth);
                   if constexpr (Reader::kDirectRows != kAnyRows) {
                     if (pass.rows.size() > Reader::kDirectRows) {
                       const Ahead next = next_part<Reader::kBits>(call, pass, steps);
                       return sweep(pass, here, stage(reader, steps), next, own);
                     }
                   }
                   if constexpr (Reader::kDirectRows > 0) {
                     const int64_t cells = ceil_div(steps, Reader::kSteps);
                     sweep(pass, here, reader, next_part<Reader::kBits>(call, pass, cells), own);
                   }
                 });
}

template <class Reader>
void float_matmul(const Call& call, const Workers& workers) {
  const FloatArithmetic arithmetic{{}, {call.x.as<float>(), call.inputs}};
  const auto output = output_from<float>(0, call, FloatEpilogue{&call, {}});
  multiply<Reader>(call, workers, call.rows, arithmetic, output);
}

template <class Reader>
void transposed_matmul(const Call& call, const Workers& workers) {
  const FloatArithmetic arithmetic{{}, {call.x.as<float>(), call.units}};
  Blocking block =
      choose_blocking(workers, call.rows, call.inputs, call.units, 1, !call.in_panels());
  block.depth = round_up(block.depth, kColumnPanel);
  using Floated = Output<float, FloatEpilogue>;
  const Floated output = output_from<float>(0, call, FloatEpilogue{&call, {}});
  cover<Floats>(workers, call.rows, call.units, block, output,
                [&](const Pass<Floats>& pass, Floated& own) {
                  const Ahead nothing{reinterpret_cast<uintptr_t>(pass.partial), 0, false};
                  const Plain transposed = stage_transposed<Reader>(call, pass.column, pass.depth);
                  sweep(pass, arithmetic.on(pass.column, pass.depth), transposed, nothing, own);
                });
}
