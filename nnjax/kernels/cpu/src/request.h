// A call of any kernel, as ffi.py sends it: arrays by position, and settings by name.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace nnjax {

enum class Storage : int32_t {
  kFloat32,  // these three are row-major
  kFloat16,
  kBfloat16,
  kShuffled,  // these ten lie in panels: see formats/panels.py
  kBytes,
  kNibbles,
  kByteBlocks,
  kNibbleBlocks,
  kE4m3,
  kE5m2,
  kMxfp8,
  kMxfp4,
  kNf4,
  kSparse1x1,
  kSparse16x1,
  kSparse1x4,
};

// The size of one value of the three float types.
constexpr int64_t float_bytes(Storage storage) { return storage == Storage::kFloat32 ? 4 : 2; }

template <class T>
struct Span {
  const T* data;
  int64_t size;
};

// An array that a kernel is not given, or a result that is not wanted, is empty.
struct Buffer {
  void* data;
  int64_t bytes;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

using Shape = std::vector<int64_t>;

// Each of these methods throws unless the array is what its caller expects.
struct Array : Buffer {
  Storage storage;  // kBytes for any type that is not one of the three floats
  Span<int64_t> dimensions;

  int64_t size(int axis) const;  // a negative axis counts from the end
  void require_floats(const char* name, const Shape& shape) const;  // of any of the three types
  void require_float32(const char* name, const Shape& shape) const;
  void require_like(const char* name, const Array& other) const;
  void require_bytes(const char* name, int64_t count) const;
};

struct Request {
  std::vector<Array> inputs, results;
  std::function<Span<double>(std::string_view)> setting;  // empty if there is none of that name

  // Throws unless there are this many of each.
  void require_arrays(size_t input_count, size_t result_count) const;

  // These throw if the setting is missing, or not of that kind.
  double number(std::string_view name) const;
  int64_t integer(std::string_view name) const;
  Shape integers(std::string_view name) const;
};

// Throws, saying that `what` does not fit, unless it `holds`.
void require(bool holds, std::string_view what);

class Workers;

// Runs the kernel of that name. Throws where sizes or indices do not add up.
void run(std::string_view kernel, const Request& request, const Workers& workers);

// Makes a kernel known to `run`, when the library is loaded.
struct Kernel {
  using Compute = void(const Request&, const Workers&);

  Kernel(const char* name, Compute* compute);
};

}  // namespace nnjax
