// Vectors of floats, and the tile of them that fills the registers. The build sets LANES and VECTORS.
#pragma once

#include <stdint.h>

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define OUTLINED __attribute__((noinline))
#define ROLLED _Pragma("clang loop vectorize(disable) unroll(disable)")
#define UNROLLED _Pragma("clang loop unroll(full)")

using Index = int64_t;

constexpr int kLanes = LANES;
constexpr int kVectors = VECTORS;  // Across a tile.
constexpr int kRows = 6;           // Of a tile.
constexpr int kWidth = kVectors * kLanes;
constexpr int kPanel = 16;  // Columns. A matrix is stored as [columns / 16, depth, 16].
static_assert(kWidth % kPanel == 0 && kPanel % kLanes == 0);

template <class T, int N>
using Lanes = T __attribute__((ext_vector_type(N)));
using Vector = Lanes<float, kLanes>;
using Bits = Lanes<int32_t, kLanes>;
// Four vectors, for long chains of arithmetic. Their steps interleave, so none waits for the one before it.
constexpr int kWideLanes = 4 * kLanes;
using Wide = Lanes<float, kWideLanes>;
using WideBits = Lanes<int32_t, kWideLanes>;

constexpr float kInfinity = __builtin_inff();

struct alignas(64) Tile {
  float values[kRows][kWidth];
};

INLINE Index least(Index a, Index b) { return a < b ? a : b; }
INLINE Index most(Index a, Index b) { return a > b ? a : b; }
INLINE Index divide_up(Index count, Index unit) { return (count + unit - 1) / unit; }
INLINE Index round_up(Index count, Index unit) { return divide_up(count, unit) * unit; }

template <class V = Vector>
INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class To, class From, int N>
INLINE Lanes<To, N> converted(Lanes<From, N> value) {
  return __builtin_convertvector(value, Lanes<To, N>);
}

enum class Bfloat16 : uint16_t {};

INLINE Vector widened(const Bfloat16* from) {
#if LANES == 8  // One shuffle, where the compiler would take two instructions.
  static constexpr Lanes<uint32_t, 8> kOrder = {0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                                0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
  Vector wide;
  asm("vbroadcasti128 %1, %0\nvpshufb %2, %0, %0"
      : "=&x"(wide)
      : "m"(*reinterpret_cast<const Bfloat16(*)[8]>(from)), "x"(kOrder));
  return wide;
#endif
  return Vector(converted<uint32_t>(load<Lanes<uint16_t, kLanes>>(from)) << 16);
}

template <class T>
INLINE Vector widened(const T* from) {
  return converted<float>(load<Lanes<T, kLanes>>(from));
}

// All ones in the first `count` lanes.
INLINE Bits first_lanes(Index count) {
  Bits lane;
  UNROLLED for (int at = 0; at < kLanes; at++) lane[at] = at;
  return lane < int32_t(most(0, least(count, kLanes)));
}

// These two touch no memory past `count` floats. The other lanes load as zeros.
INLINE Vector load_first(const float* from, Index count) {
  if (count >= kLanes) return load(from);
  return __builtin_masked_load(__builtin_convertvector(first_lanes(count), Lanes<bool, kLanes>), from, Vector(0));
}

INLINE void store_first(float* to, Vector value, Index count) {
  if (count >= kLanes) return store(to, value);
  float lanes[kLanes];  // A masked store is slower on AMD's CPUs.
  store(lanes, value);
  UNROLLED for (int part = kLanes / 2; part; part /= 2) {
    Index done = count & -2 * part;
    if (count > 0 && count & part) __builtin_memcpy(to + done, lanes + done, part * sizeof(float));
  }
}

template <class V>
INLINE V multiply_add(V a, V b, V c) {
  return __builtin_elementwise_fma(a, b, c);
}

// sum += a * b, in place and in the order written. Left to itself, the compiler moves the sums between registers.
INLINE void accumulate(Vector& sum, Vector a, Vector b) {
#if defined(__aarch64__)
  asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
#elif LANES == 8 || defined(__AVX512F__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = multiply_add(a, b, sum);
#endif
}

// As StableHLO defines them: NaN wins, and -0 is less than +0.
INLINE Vector maximum(Vector a, Vector b) { return __builtin_elementwise_maximum(a, b); }
INLINE Vector minimum(Vector a, Vector b) { return __builtin_elementwise_minimum(a, b); }

// Combines the lanes in pairs, in an order that never varies.
template <int N, class Combine>
INLINE float fold_lanes(Lanes<float, N> value, Combine combine) {
  if constexpr (N == 2) {
    return combine(value[0], value[1]);
  } else {
    return fold_lanes<N / 2>(combine(value.lo, value.hi), combine);
  }
}

INLINE void transpose(Vector (&rows)[kLanes]) {
  UNROLLED for (int level = 0; level < __builtin_ctz(kLanes); level++) {
    UNROLLED for (int row = 0; row < kLanes; row++) {
      int step = kLanes / 2 >> level;
      if (row & step) continue;
      Vector upper = rows[row], lower = rows[row + step];
      UNROLLED for (int lane = 0; lane < kLanes; lane++) {
        rows[row][lane] = lane & step ? lower[lane ^ step] : upper[lane];
        rows[row + step][lane] = lane & step ? lower[lane] : upper[lane ^ step];
      }
    }
  }
}

template <bool ForWriting>
INLINE void prefetch_tile(const float* first, Index pitch) {
  UNROLLED for (int r = 0; r < kRows; r++) {
    UNROLLED for (int at = 0; at < kWidth; at += 16) __builtin_prefetch(first + r * pitch + at, ForWriting, 3);
  }
}

// Calls `body<count>()`, for a count from 1 to Most.
template <int Most, class Body>
INLINE void with_constant(Index count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

// For each vector of a tile of R rows by W vectors.
#define EACH_VECTOR UNROLLED for (int r = 0; r < R; r++) UNROLLED for (int v = 0; v < W; v++)
