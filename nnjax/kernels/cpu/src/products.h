// Every product for one instruction set. Only what the set's file goes on to use is compiled.

#include "strips.h"
#include "readers.h"
#include "tiles.h"
#include "outputs.h"
#include "dense.h"
#include "rows.h"
#include "quantized.h"
#include "sparse.h"
#include "gathered.h"

template <class Values>
void either_way(const Call& call, const Workers& workers) {
  if (call.is(Product::kTransposed)) return transposed_product<Values>(call, workers);
  float_product<Values>(call, workers);
}

// Float rows by the weight's values.
inline void value_products(const Call& call, const Workers& workers) {
  if (call.is(Product::kGathered)) return gathered_product(call, workers);
  switch (call.stored_as()) {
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
      return transposed_product<BlockValues<8>>(call, workers);
    case Storage::kNibbleBlocks:
      return transposed_product<BlockValues<4>>(call, workers);
    case Storage::kSparse1x1:
      return sparse_product<1, 1>(call, workers);
    case Storage::kSparse16x1:
      return sparse_product<16, 1>(call, workers);
    case Storage::kSparse1x4:
      return sparse_product<1, 4>(call, workers);
  }
}

// Rows of codes by the weight's codes.
inline void code_products(const Call& call, const Workers& workers) {
  const Storage storage = call.stored_as();
  if (storage == Storage::kByteBlocks) return block_product<Codes<8>>(call, workers);
  if (storage == Storage::kNibbleBlocks) return block_product<Codes<4>>(call, workers);
  const bool bytes = storage == Storage::kBytes;
  if (call.is(Product::kHybrid) || call.is(Product::kHybridAsymmetric)) {
    return (bytes ? hybrid_product<Codes<8>> : hybrid_product<Codes<4>>)(call, workers);
  }
  (bytes ? integer_product<Codes<8>> : integer_product<Codes<4>>)(call, workers);
}
