// Every matmul for one instruction set. Only what the set's file goes on to use is compiled.

#include "column_panels.h"
#include "readers.h"
#include "scaled_readers.h"
#include "tiles.h"
#include "outputs.h"
#include "dense.h"
#include "rows.h"
#include "quantized.h"
#include "sparse.h"

template <class Values>
void either_way(const Call& call, const Workers& workers) {
  if (call.is(Operation::kTransposed)) return transposed_matmul<Values>(call, workers);
  float_matmul<Values>(call, workers);
}

// Float rows by the weight's values.
inline void value_matmuls(const Call& call, const Workers& workers) {
  switch (call.storage) {
    case Storage::kFloat32:
    case Storage::kShuffled:
      return either_way<Plain>(call, workers);
    case Storage::kFloat16:
      return either_way<Halves<Storage::kFloat16>>(call, workers);
    case Storage::kBfloat16:
      return either_way<Halves<Storage::kBfloat16>>(call, workers);
    case Storage::kBytes:
      return either_way<AffineValues<8>>(call, workers);
    case Storage::kNibbles:
      return either_way<AffineValues<4>>(call, workers);
    case Storage::kByteBlocks:
      return transposed_matmul<BlockValues<8>>(call, workers);
    case Storage::kNibbleBlocks:
      return transposed_matmul<BlockValues<4>>(call, workers);
    case Storage::kE4m3:
    case Storage::kE5m2:
    case Storage::kMxfp8:
      return either_way<ScaledValues<EightBitFloats>>(call, workers);
    case Storage::kMxfp4:
    case Storage::kNf4:
      return either_way<ScaledValues<FourBitLevels>>(call, workers);
    case Storage::kSparse1x1:
      return sparse_matmul<1, 1>(call, workers);
    case Storage::kSparse16x1:
      return sparse_matmul<16, 1>(call, workers);
    case Storage::kSparse1x4:
      return sparse_matmul<1, 4>(call, workers);
  }
}

// Quantised rows by the quantised weight.
inline void quantized_matmuls(const Call& call, const Workers& workers) {
  const Storage storage = call.storage;
  if (storage == Storage::kByteBlocks) return block_matmul<Quants<8>>(call, workers);
  if (storage == Storage::kNibbleBlocks) return block_matmul<Quants<4>>(call, workers);
  if (storage == Storage::kBytes) return affine_matmuls<Quants<8>>(call, workers);
  affine_matmuls<Quants<4>>(call, workers);
}
