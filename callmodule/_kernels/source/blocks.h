// Sums in lower precision. Each kind of block narrows 32 terms of one row, and multiplies a tile of those by weights.
#pragma once

#include "dots.h"

constexpr int kBlock = 32;
using Terms = Lanes<float, kBlock>;
constexpr float kMostCode = 127;

// The same block of each panel under a tile.
struct BlockWeights {
  const char* data;
  Index pitch;             // In bytes.
  const Bfloat16* scales;  // One for each column. With none, the sums are whole numbers, kept as such.
  Index scales_pitch;

  // One vector of the columns, from so many bytes into the block, where each column has `run` bytes in a row.
  const char* at(int vector, int bytes, int run) const {
    return data + vector * kLanes / kPanel * pitch + bytes + vector * kLanes % kPanel * run;
  }
};

// Weights of `Size` bits, plus half their range. A panel holds four terms of one column, and then those of the next.
// With 4 bits, the upper halves of the bytes hold the second half of the block.
//
// The terms become int8 with a scale. The sum of a block is exact, so it is the same with any instructions.
template <int Size, bool HasInstruction>
struct IntegerBlock {
  static constexpr int kWeightBytes = kBlock * kPanel * Size / 8, kQuad = 4 * kPanel;
#ifdef HAS_PAIRS
  static constexpr bool kInPairs = !HasInstruction;
#else
  static constexpr bool kInPairs = false;
#endif
  static constexpr bool kIsWide = kInPairs && Size == 8, kFlips = Size == 8 && WeightByte(-1) < 0;

  int32_t codes[kIsWide ? kBlock / 2 : kBlock / 4];
  float largest;  // What a code of 127 stands for.
  int32_t start;  // It takes the weights' offset out of the sum.

  INLINE void narrow(Terms terms, bool is_whole) {
    using Integers = Lanes<int32_t, kBlock>;
    constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    // Among the bits, NaN is the largest. Where the scale is NaN or zero, the codes do not matter.
    largest = is_whole ? kMostCode : __builtin_bit_cast(float, __builtin_reduce_max(Integers(terms) & INT32_MAX));
    Terms shares = terms / largest;  // A reciprocal would lose the largest floats and the smallest.
    if (largest == kInfinity) [[unlikely]]
      shares = converted<float>((terms == -kInfinity) - (terms == kInfinity));
    Integers rounded = Integers(multiply_add(shares, Terms(kMostCode), Terms(kRounder))) << 24 >> 24;
    start = kFlips ? 0 : -(1 << (Size - 1)) * __builtin_reduce_add(rounded);
    if constexpr (kIsWide) {  // The even terms of each four, and then the odd ones.
      Lanes<int16_t, kBlock> words = converted<int16_t>(rounded), paired;
      UNROLLED for (int at = 0; at < kBlock; at++) paired[at] = words[at / 4 * 4 + at % 2 * 2 + at / 2 % 2];
      store(codes, paired);
    } else {
      store(codes, converted<int8_t>(rounded));
    }
  }

  template <int R, int W>
  static INLINE void add_to(Vector (&sums)[R][W], const IntegerBlock* rows, const BlockWeights& weights) {
    Bits x[R][W];
    EACH_VECTOR x[r][v] = kInPairs && Size == 4 ? 0 : rows[r].start;
    _Pragma("clang loop unroll_count(R > 2 ? 1 : 8)") for (int quad = 0; quad < kWeightBytes / kQuad; quad++) {
      UNROLLED for (int half = 0; half < (kIsWide || Size == 4 ? 2 : 1); half++) {
        Bits w[W];
        UNROLLED for (int v = 0; v < W; v++) w[v] = unpacked(weights.at(v, quad * kQuad, 4), half);
        UNROLLED for (int r = 0; r < R; r++) {
          Bits terms = rows[r].codes[kIsWide ? 2 * quad + half : quad + 4 * half];
          UNROLLED for (int v = 0; v < W; v++) add(x[r][v], w[v], terms);
        }
      }
    }
#ifdef HAS_PAIRS
    if constexpr (kInPairs && Size == 4) EACH_VECTOR {
        Bits halves = x[r][v];
        add_pairs(x[r][v] = rows[r].start, halves, 0x10001);
      }
#endif
    if (Size == 8 && !weights.scales) {
      using Wrapping = Lanes<uint32_t, kLanes>;
      EACH_VECTOR sums[r][v] = Vector(Wrapping(sums[r][v]) + Wrapping(x[r][v]));
      return;
    }
    Vector scales[W];
    UNROLLED for (int v = 0; v < W; v++) {
      scales[v] =
          widened(weights.scales + v * kLanes / kPanel * weights.scales_pitch + v * kLanes % kPanel) * (1 / kMostCode);
    }
    EACH_VECTOR sums[r][v] = multiply_add(converted<float>(x[r][v]) * scales[v], Vector(rows[r].largest), sums[r][v]);
  }

 private:
  static INLINE Bits unpacked(const char* from, int half) {
    using Words = Lanes<uint16_t, 2 * kLanes>;
    asm("" : "+r"(from));  // Loading each half anew saves the registers that would hold the bytes in between.
    Words words = load<Words>(from);
    if (Size == 4) return Bits((half ? words >> 4 : words) & 0x0f0f);
    return Bits(kIsWide ? (half ? words >> 8 : words & 0xff) : kFlips ? words ^ 0x8080 : words);
  }

  static INLINE void add(Bits& sum, Bits weights, Bits terms) {
#ifdef HAS_PAIRS
    if constexpr (kInPairs) return (kIsWide ? add_pairs : add_byte_pairs)(sum, weights, terms);
#endif
    add_bytes<HasInstruction>(sum, weights, terms);
  }
};

// The weights are plain panels of bfloat16.
struct Bfloat16Block {
  static constexpr int kWeightBytes = kBlock * kPanel * 2;

  int32_t pairs[kBlock / 2];

  INLINE void narrow(Terms terms, bool) {
    using Integers = Lanes<uint32_t, kBlock>;
    Integers bits = Integers(terms), nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    store(pairs, converted<uint16_t>((terms == terms ? nearest_even : bits | 0x400000) >> 16));
  }

  template <int R, int W>
  static INLINE void add_to(Vector (&sums)[R][W], const Bfloat16Block* rows, const BlockWeights& weights) {
    using Words = Lanes<uint16_t, kLanes>;
    ROLLED for (int pair = 0; pair < kBlock / 2; pair++) {
      Bits w[W];
      UNROLLED for (int v = 0; v < W; v++) {
        const char* from = weights.at(v, pair * 4 * kPanel, 2);
        Lanes<uint16_t, 2 * kLanes> both, interleaved;
        both.lo = load<Words>(from), both.hi = load<Words>(from + 2 * kPanel);
        if constexpr (kLanes == kPanel) both = load<decltype(both)>(from);
        UNROLLED for (int at = 0; at < 2 * kLanes; at++) interleaved[at] = both[at / 2 + at % 2 * kLanes];
        w[v] = Bits(interleaved);
      }
      UNROLLED for (int r = 0; r < R; r++) {
        Bits terms = rows[r].pairs[pair];
        UNROLLED for (int v = 0; v < W; v++) add_bfloat16(sums[r][v], w[v], terms);
      }
    }
  }
};
