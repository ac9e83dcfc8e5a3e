// Whether amx.cc is built, and whether this process may run it.
#pragma once

#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define NNJAX_AMX
#include <sys/syscall.h>
#include <unistd.h>

namespace nnjax::amx {

// Linux lends the matrix registers only to a process that asks, and refuses where there are none.
inline bool request() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace nnjax::amx
#endif
