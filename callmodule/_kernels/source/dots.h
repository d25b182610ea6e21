// The instructions that multiply narrow numbers and add up neighbouring products, within each lane of 32 bits.
#pragma once

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include "vector.h"

// The tests build AVX-512's tiles for a CPU that lacks it. Plain arithmetic then stands in for each instruction.
#if defined(__x86_64__) && LANES == 16 && !defined(__AVX512F__)
#define EMULATED
#endif

// What this CPU has beyond the build's own instruction set.
struct Cpu {
  bool has_byte_dots, has_bfloat16_dots, is_amd = false;
};

static const Cpu kCpu = []() -> Cpu {
#if defined(EMULATED)
  return {true, true};
#elif defined(__x86_64__)
  unsigned maker[4] = {}, first[4] = {}, second[4] = {};
  __get_cpuid(0, maker, maker + 1, maker + 2, maker + 3);
  __get_cpuid_count(7, 0, first, first + 1, first + 2, first + 3);
  if (first[0]) __get_cpuid_count(7, 1, second, second + 1, second + 2, second + 3);
  if (kLanes == 8) return {bool(second[0] & bit_AVXVNNI), false, maker[1] == signature_AMD_ebx};
  // On CPUs with AMX, a pair of bfloat16 is expected to take no less time than two floats.
  return {bool(first[2] & bit_AVX512VNNI), second[0] & bit_AVX512BF16 && !(first[3] & bit_AMXBF16)};
#elif defined(__linux__)
  return {bool(getauxval(AT_HWCAP) >> 20 & 1), bool(getauxval(AT_HWCAP2) >> 14 & 1)};  // ASIMDDP and BF16.
#else
  return {true, false};
#endif
}();

// x86 multiplies an unsigned byte by a signed one, and Arm two signed ones.
#ifdef __x86_64__
using WeightByte = uint8_t;
#else
using WeightByte = int8_t;
#endif

template <bool HasInstruction>
INLINE void add_bytes(Bits& sum, Bits weights, Bits terms) {
#if defined(__aarch64__)
  if constexpr (HasInstruction) {
    asm volatile(".arch_extension dotprod\nsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(weights), "w"(terms));
    return;
  }
#elif !defined(EMULATED)
  if constexpr (HasInstruction && kLanes == 8) {
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(terms));
    return;
  } else if constexpr (HasInstruction) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(terms));
    return;
  }
#endif
  auto products = converted<int32_t>(converted<int16_t>(load<Lanes<WeightByte, 4 * kLanes>>(&weights)) *
                                     converted<int16_t>(load<Lanes<int8_t, 4 * kLanes>>(&terms)));
  auto pairs = products.even + products.odd;
  sum += pairs.even + pairs.odd;
}

// The sum's bits are those of floats.
INLINE void add_bfloat16(Bits& sum, Bits weights, Bits terms) {
#if defined(__aarch64__)
  asm volatile(".arch_extension bf16\nbfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(weights), "w"(terms));
#elif defined(__AVX512F__)
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(terms));
#else
  sum = Bits(multiply_add(Vector(weights & -0x10000), Vector(terms & -0x10000), Vector(sum)));
  sum = Bits(multiply_add(Vector(weights << 16), Vector(terms << 16), Vector(sum)));
#endif
}

#if defined(__x86_64__) && !defined(EMULATED)
constexpr bool kHasPairs = true;

INLINE void add_word_pairs(Bits& sum, Bits weights, Bits terms) {
  Bits products;
  asm volatile("vpmaddwd %3, %2, %1\nvpaddd %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(weights), "v"(terms));
}

// Into two sums of 16 bits, which wrap around. A pair of products that does not fit is cut off.
INLINE void add_byte_pairs(Bits& sums, Bits weights, Bits terms) {
  Bits products;
  asm volatile("vpmaddubsw %3, %2, %1\nvpaddw %1, %0, %0" : "+v"(sums), "=v"(products) : "v"(weights), "v"(terms));
}

// These two leave their constant in memory, since a tile takes all the registers.
INLINE Bits sum_of_halves(Bits sums) {
  static constexpr Bits kOnes = 0x10001;
  asm volatile("vpmaddwd %1, %0, %0" : "+v"(sums) : "m"(kOnes));
  return sums;
}

template <int32_t Mask>
INLINE Bits masked(Bits bits) {
  static constexpr Bits kMask = Mask;
  asm volatile("vandps %1, %0, %0" : "+v"(bits) : "m"(kMask));
  return bits;
}
#else
constexpr bool kHasPairs = false;

void add_word_pairs(Bits&, Bits, Bits), add_byte_pairs(Bits&, Bits, Bits);
Bits sum_of_halves(Bits);

template <int32_t Mask>
INLINE Bits masked(Bits bits) {
  return bits & Mask;
}
#endif

// The lower or the upper half of each field of `Size` bits.
template <int Size>
INLINE Bits half_of_each(const char* from, bool is_upper) {
  asm("" : "+r"(from));  // Loading them anew for each half saves the registers that would hold them in between.
  auto words = load<Lanes<uint16_t, 2 * kLanes>>(from);
  if (is_upper && Size == 16) return Bits(words >> 8);
  return masked<Size == 8 ? 0x0f0f0f0f : 0x00ff00ff>(Bits(is_upper ? words >> 4 : words));
}
