// Sums in lower precision. A block is 32 terms of one row, and the blocks of a tile's rows lie side by side.
//
// Each kind can `narrow` up to kMostBlocks of a row, and `add_to` a tile's sums one block times its weights.
#pragma once

#include "dots.h"
#include "multiply.h"

constexpr int kBlock = 32, kMostBlocks = kBlockDepth / kBlock;
using Terms = Lanes<float, kBlock>;
using Codes = Lanes<int32_t, kBlock>;

// The same block of each panel under a tile.
struct BlockWeights {
  const char* data;
  Index pitch;  // In bytes.
  const Bfloat16* scales;
  Index scales_pitch;

  // One vector of the columns, from so many bytes into the block, where each column has `run` bytes in a row.
  const char* at(int vector, int bytes, int run) const {
    return data + vector * kLanes / kPanel * pitch + bytes + vector * kLanes % kPanel * run;
  }
};

// Integer weights are stored plus half their range. A panel holds four terms of one column, and then those of the next.
constexpr int kQuad = 4 * kPanel;

INLINE Bits byte_weights(const char* from) {
  return WeightByte(-1) < 0 ? load<Bits>(from) ^ 0x80808080 : load<Bits>(from);
}

constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.

INLINE Codes low_bytes(Terms terms) { return Codes(terms) << 24 >> 24; }

// Adds `step(x, weights, terms)` for each of a row's `codes`. They go in pairs, for which `unpack` gives the weights.
template <int R, int W, class Block, class Unpack, class Step>
INLINE void take_codes(Bits (&x)[R][W], const Block* rows, Unpack unpack, Step step) {
  EACH_VECTOR x[r][v] = rows[r].start;
  constexpr int kCount = sizeof rows->codes / 4, kUnrolled = R < 3 || (R == kRows && W == kVectors) ? kCount / 2 : 1;
  _Pragma("clang loop unroll_count(kUnrolled)") for (int pair = 0; pair < kCount / 2; pair++) {
    UNROLLED for (int second = 0; second < 2; second++) {
      Bits w[W];
      UNROLLED for (int v = 0; v < W; v++) w[v] = unpack(v, pair, second);
      UNROLLED for (int r = 0; r < R; r++) {
        Bits terms = rows[r].codes[2 * pair + second];
        UNROLLED for (int v = 0; v < W; v++) step(x[r][v], w[v], terms);
      }
    }
  }
}

// Weights of `Size` bits and terms of 8, each with a scale. With 4 bits, the upper halves hold the next four terms.
//
// With no instruction for bytes, x86 is fast only if the sums stay in 16 bits: one for the first two of every four
// terms, and one for the other two. So the codes in each of those halves have a norm of at most 172 here and 190 in the
// weights, whose product fits. A pair of codes times 255 must fit too. Every CPU then gets the same, exact sums.
template <int Size, bool HasInstruction>
struct ScaledBlock {
  static constexpr int kWeightBytes = kBlock * kPanel * Size / 8;
  static constexpr bool kInHalves = kHasPairs && !HasInstruction;
  static constexpr float kUnit = 30;  // `scale` is what this code stands for. That of 1 could be subnormal.

  int32_t codes[kBlock / 4];
  int32_t start;  // It takes the weights' offset out of the sum.
  float scale;

  // Where the scale is NaN or zero, the codes do not matter. Each stage takes all the blocks, so that they overlap.
  static OUTLINED void narrow(const float* row, Index count, ScaledBlock* to) {
    constexpr float kMostPair = 127, kMostNorm = 170;  // Rounding adds up to 1 and 2.
    Terms shares[kMostBlocks];
    float reaches[kMostBlocks], factors[kMostBlocks];
    ROLLED for (Index at = 0; at < count; at++) {
      Terms halved = __builtin_elementwise_abs(load<Terms>(row + at * kBlock)) * 0.5f;
      auto pairs = Lanes<int32_t, kBlock / 2>(halved.even + halved.odd);  // Among their bits, NaN is the largest.
      reaches[at] = __builtin_bit_cast(float, __builtin_reduce_max(pairs));
    }
    ROLLED for (Index at = 0; at < count; at++) {
      Terms terms = load<Terms>(row + at * kBlock),
            own = terms / reaches[at];  // A reciprocal may not be a normal float.
      if (reaches[at] == kInfinity) [[unlikely]]
        own = converted<float>((terms == -kInfinity) - (terms == kInfinity));
      Lanes<float, 2> squares = halves_of(own * own);
      shares[at] = own, factors[at] = squares.x > squares.y ? squares.x : squares.y;
    }
    ROLLED for (Index at = 0; at < count; at++) {
      float fitting = Size == 8 ? kMostNorm / __builtin_elementwise_sqrt(factors[at]) : kInfinity;
      factors[at] = fitting < kMostPair / 2 ? fitting : kMostPair / 2;
    }
    ROLLED for (Index at = 0; at < count; at++, to += kRows) {
      Codes rounded = low_bytes(multiply_add(shares[at], Terms(factors[at]), Terms(kRounder)));
      Lanes<int32_t, 2> offsets = halves_of(rounded) * (Size == 8 && WeightByte(-1) < 0 ? 0 : -(1 << (Size - 1)));
      store(to->codes, converted<int8_t>(rounded));
      to->start = kInHalves ? __builtin_bit_cast(int32_t, converted<int16_t>(offsets)) : offsets.x + offsets.y;
      to->scale = reaches[at] * (kUnit / factors[at]);
    }
  }

  template <int R, int W>
  static INLINE void add_to(Tile& sums, const ScaledBlock* rows, const BlockWeights& weights) {
    Bits x[R][W];
    auto unpack = [&](int v, int pair, int second) INLINED {
      return Size == 8 ? byte_weights(weights.at(v, (2 * pair + second) * kQuad, 4))
                       : half_of_each<8>(weights.at(v, pair * kQuad, 4), second);
    };
    take_codes(x, rows, unpack, kInHalves ? add_byte_pairs : add_bytes<HasInstruction>);
    UNROLLED for (int v = 0; v < W; v++) {
      Vector scales = widened(weights.scales + v * kLanes / kPanel * weights.scales_pitch + v * kLanes % kPanel);
      scales *= 1 / kUnit;
      UNROLLED for (int r = 0; r < R; r++) {
        Vector sum = converted<float>(kInHalves ? sum_of_halves(x[r][v]) : x[r][v]) * scales;
        float* total = sums.values[r] + v * kLanes;
        store(total, multiply_add(sum, Vector(rows[r].scale), load(total)));
      }
    }
  }

 private:
  template <class T>
  static INLINE Lanes<T, 2> halves_of(Lanes<T, kBlock> all) {
    Lanes<T, 16> sixteen = all.lo + all.hi;
    Lanes<T, 8> eight = sixteen.lo + sixteen.hi;
    Lanes<T, 4> four = eight.lo + eight.hi;
    return four.even + four.odd;
  }
};

// The terms are int8 already, and so are the weights. The sums are int32, whose bits the tile holds.
template <bool HasInstruction>
struct WholeBlock {
  static constexpr int kWeightBytes = kBlock * kPanel;
  static constexpr bool kInWords = kHasPairs && !HasInstruction;

  int32_t codes[kInWords ? kBlock / 2 : kBlock / 4];
  int32_t start;

  static OUTLINED void narrow(const float* row, Index count, WholeBlock* to) {
    ROLLED for (Index block = 0; block < count; block++, to += kRows) {
      Codes whole = low_bytes(load<Terms>(row + block * kBlock) + kRounder);
      to->start = WeightByte(-1) < 0 ? 0 : -128 * __builtin_reduce_add(whole);
      if constexpr (kInWords) {  // The even terms of each four, and then the odd ones.
        Lanes<int16_t, kBlock> words = converted<int16_t>(whole), paired;
        UNROLLED for (int at = 0; at < kBlock; at++) paired[at] = words[at / 4 * 4 + at % 2 * 2 + at / 2 % 2];
        store(to->codes, paired);
      } else {
        store(to->codes, converted<int8_t>(whole));
      }
    }
  }

  template <int R, int W>
  static INLINE void add_to(Tile& sums, const WholeBlock* rows, const BlockWeights& weights) {
    Bits x[R][W];
    auto unpack = [&](int v, int pair, int second) INLINED {
      return kInWords ? half_of_each<16>(weights.at(v, pair * kQuad, 4), second)
                      : byte_weights(weights.at(v, (2 * pair + second) * kQuad, 4));
    };
    take_codes(x, rows, unpack, kInWords ? add_word_pairs : add_bytes<HasInstruction>);
    using Wrapping = Lanes<uint32_t, kLanes>;
    EACH_VECTOR store(sums.values[r] + v * kLanes, load<Wrapping>(sums.values[r] + v * kLanes) + Wrapping(x[r][v]));
  }
};

// The weights are plain panels of bfloat16.
struct Bfloat16Block {
  static constexpr int kWeightBytes = kBlock * kPanel * 2;
  static constexpr int32_t start = 0;

  int32_t codes[kBlock / 2];

  static OUTLINED void narrow(const float* row, Index count, Bfloat16Block* to) {
    using Integers = Lanes<uint32_t, kBlock>;
    ROLLED for (Index at = 0; at < count; at++, to += kRows) {
      Terms terms = load<Terms>(row + at * kBlock);
      Integers bits = Integers(terms), nearest_even = bits + 0x7fff + (bits >> 16 & 1);
      store(to->codes, converted<uint16_t>((terms == terms ? nearest_even : bits | 0x400000) >> 16));
    }
  }

  template <int R, int W>
  static INLINE void add_to(Tile& sums, const Bfloat16Block* rows, const BlockWeights& weights) {
    Bits x[R][W];
    auto unpack = [&](int v, int pair, int second) INLINED {
      using Words = Lanes<uint16_t, kLanes>;
      const char* from = weights.at(v, (2 * pair + second) * 4 * kPanel, 2);
      Lanes<uint16_t, 2 * kLanes> both, interleaved;
      both.lo = load<Words>(from), both.hi = load<Words>(from + 2 * kPanel);
      if constexpr (kLanes == kPanel) both = load<decltype(both)>(from);
      UNROLLED for (int at = 0; at < 2 * kLanes; at++) interleaved[at] = both[at / 2 + at % 2 * kLanes];
      return Bits(interleaved);
    };
    take_codes(x, rows, unpack, add_bfloat16);
    EACH_VECTOR store(sums.values[r] + v * kLanes, load(sums.values[r] + v * kLanes) + Vector(x[r][v]));
  }
};
