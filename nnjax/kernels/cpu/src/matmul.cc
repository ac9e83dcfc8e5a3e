// The kernel `matmul`: checking a call, and passing it to its instruction set.

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "instruction_sets.h"
#include "workers.h"

namespace nnjax {
namespace {

void require_bytes(const char* name, const Buffer& array, std::initializer_list<int64_t> sizes) {
  bool fits = false;
  for (const int64_t size : sizes) fits |= array.bytes == size;
  require(fits, name);
}

void check_weight(const Call& call) {
  const int64_t size = call.inputs * call.units, per_unit = 4 * call.units;
  const Storage storage = call.storage;
  const bool as_floats = !call.multiplies_quants();
  const bool as_blocks = call.is(Operation::kBlocks) || call.is(Operation::kBlocksHalfScales);
  switch (storage) {
    case Storage::kFloat32:
    case Storage::kShuffled:
      require(as_floats, "the operation");
      return require_bytes("values", call.values, {4 * size});
    case Storage::kFloat16:
    case Storage::kBfloat16:
      require(as_floats, "the operation");
      return require_bytes("values", call.values, {2 * size});
    case Storage::kBytes:
    case Storage::kNibbles:
      require(!as_blocks, "the operation");
      require_bytes("cells", call.values, {storage == Storage::kBytes ? size : (size + 1) / 2});
      require_bytes("scale", call.scales, {4, per_unit});
      require_bytes("zero_point", call.zero_points, {0, 4, per_unit});
      return require_bytes("sums", call.sums, {0, per_unit});
    case Storage::kByteBlocks:
    case Storage::kNibbleBlocks:
      require((as_blocks || call.is(Operation::kTransposed)) && call.inputs % kBlock == 0,
              "the operation");
      require_bytes("cells", call.values, {storage == Storage::kByteBlocks ? size : size / 2});
      return require_bytes("scales", call.scales, {size / kBlock * 2});
    case Storage::kE4m3:
    case Storage::kE5m2:
    case Storage::kMxfp8:
    case Storage::kMxfp4:
    case Storage::kNf4: {
      const Scaling scaling = scaling_of(storage);
      const int64_t scales = scaling.blocks(call.inputs) * call.units;
      require(as_floats, "the operation");
      require_bytes("cells", call.values, {storage < Storage::kMxfp4 ? size : (size + 1) / 2});
      return require_bytes("scales", call.scales, {scales * scaling.bytes});
    }
    case Storage::kSparse1x1:
    case Storage::kSparse16x1:
    case Storage::kSparse1x4: {
      const int height = storage == Storage::kSparse16x1 ? 16 : 1;
      const int width = storage == Storage::kSparse1x4 ? 4 : 1;
      require(as_floats && call.units % height == 0 && call.inputs % width == 0, "the operation");
      require_bytes("values", call.values, {call.indices.bytes / 2 * height * width * 4});
      return require_bytes("segments", call.segments, {(call.units / height + 1) * 4});
    }
  }
  require(false, "the storage");
}

int64_t float_size(Storage storage) {
  require(storage >= Storage::kFloat32 && storage <= Storage::kBfloat16, "the storage");
  return storage == Storage::kFloat32 ? 4 : 2;
}

void check_row_panels(const Call& call) {
  const int64_t x = call.rows * call.inputs, y = call.rows * call.units;
  const int64_t weight = call.inputs * call.units, mask = (call.rows + 7) / 8 * call.units;
  const auto require_sizes = [&](int64_t first, int64_t second, int64_t result) {
    require_bytes("the input", call.x, {first * float_size(call.x_storage)});
    require_bytes("values", call.values, {second * float_size(call.storage)});
    require_bytes("the output", call.y, {result * float_size(call.y_storage)});
  };
  require_bytes("the mask", call.mask, {0, mask});
  require_bytes("the bias", call.bias, {0, call.is(Operation::kLayer) ? 4 * call.units : 0});
  if (call.is(Operation::kInputGradient)) return require_sizes(y, weight, x);
  if (call.is(Operation::kWeightGradient)) {
    require_bytes("the bias", call.extra, {4 * call.units});
    return require_sizes(x, y, weight);
  }
  require(call.is(Operation::kLayer), "the operation");
  require_bytes("the mask", call.extra, {0, mask});
  require_sizes(x, weight, y);
}

void check(const Call& call) {
  require(call.rows > 0 && call.inputs > 0 && call.units > 0, "an empty matmul");
  if (call.in_row_panels()) return check_row_panels(call);
  check_weight(call);
  const bool transposed = call.is(Operation::kTransposed),
             narrow = call.is(Operation::kRequantized);
  const int64_t from = transposed ? call.units : call.inputs, to = call.units + call.inputs - from;
  require_bytes("the input", call.x,
                {call.rows * from * (narrow || call.is(Operation::kSums) ? 1 : 4)});
  require_bytes("the output", call.y, {call.rows * to * (narrow ? 1 : 4)});
  require_bytes("the bias", call.bias, {0, 4 * to});
  require_bytes("quant", call.quant, {call.has_input_zero() ? int64_t{sizeof(Quant)} : 0});
}

void multiply(const Call& call, const InstructionSet& set, const Workers& workers) {
  if (call.in_row_panels()) {
    // A tiny weight leaves the instructions for pairs mostly empty.
    const bool pairs = set.by_pairs && call.inputs * call.units > 256 &&
                       call.x_storage == Storage::kBfloat16 && call.storage == Storage::kBfloat16;
    return (pairs ? set.by_pairs : set.by_floats)(call, workers);
  }
  (call.multiplies_quants() ? set.by_quants : set.by_values)(call, workers);
}

// A narrow weight does not store its units' sums. They are its matmul with a row of ones.
void multiply_with_sums(Call call, const InstructionSet& set, const Workers& workers) {
  std::vector<int8_t> ones(call.inputs, 1);
  std::vector<int32_t> sums(call.units);
  Call summing = call;
  summing.operation = Operation::kSums;
  summing.rows = 1;
  summing.x = {ones.data(), call.inputs};
  summing.bias = summing.quant = {};
  summing.y = call.sums = {sums.data(), 4 * call.units};
  multiply(summing, set, workers);
  multiply(call, set, workers);
}

Call call_of(const Request& request) {
  const std::vector<Array>&in = request.inputs, &out = request.results;
  const Shape sizes = request.integers("sizes");
  require(in.size() == 10 && out.size() == 2 && sizes.size() == 3, "the number of arguments");
  const Settings settings{sizes[0],
                          sizes[1],
                          sizes[2],
                          static_cast<Operation>(request.integer("operation")),
                          static_cast<Storage>(request.integer("storage")),
                          in[0].storage,
                          out[0].storage,
                          static_cast<Smooth>(request.integer("smooth")),
                          static_cast<float>(request.number("low")),
                          static_cast<float>(request.number("high"))};
  return {settings, in[0], in[1], in[2], in[3],  in[4], in[5],
          in[6],    in[7], in[8], in[9], out[0], out[1]};
}

void matmul(const Request& request, const Workers& workers) {
  const Call call = call_of(request);
  check(call);
  const bool needs_sums = call.is(Operation::kHybridAsymmetric) || call.has_input_zero();
  const InstructionSet& set = instruction_set_of(request);
  if (needs_sums && !call.sums.bytes) return multiply_with_sums(call, set, workers);
  multiply(call, set, workers);
}

const Kernel kMatmul{"matmul", matmul};

}  // namespace
}  // namespace nnjax
