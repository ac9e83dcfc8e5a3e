#if defined(__x86_64__)
#include "prelude.h"

NNJAX_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
namespace nnjax::avx512_bands {

#include "avx512_vectors.h"
#include "bands.h"

NNJAX_INLINE Floats add_pairs(Floats sum, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

void by_floats(const Call& call, const Workers& workers) {
  layer_product<FloatSteps>(call, workers);
}
void by_pairs(const Call& call, const Workers& workers) {
  layer_product<PairSteps<add_pairs>>(call, workers);
}

}  // namespace nnjax::avx512_bands
NNJAX_END_TARGET
#endif
