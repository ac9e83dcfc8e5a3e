#if defined(__x86_64__)
#include "prelude.h"

NNJAX_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
namespace nnjax::avx512_bands {

constexpr int kBandVectors = 3;
#include "avx512_vectors.h"
#include "bands.h"

void by_floats(const Call& call, const Workers& workers) {
  layer_product<VectorTiles<FloatSteps>>(call, workers);
}
void by_pairs(const Call& call, const Workers& workers) {
  layer_product<VectorTiles<PairSteps<add_pairs>>>(call, workers);
}

}  // namespace nnjax::avx512_bands
NNJAX_END_TARGET
#endif
