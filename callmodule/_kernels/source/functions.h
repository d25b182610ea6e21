// Elementary functions, within a few units in the last place of their own value. The polynomials are minimax fits.
#pragma once

#include "vector.h"

constexpr float kLog2Head = 0.693359375f;  // So short that its multiples are exact.
constexpr float kLog2Tail = -2.12194440e-4f;
constexpr float kLeastExponent = -87.33654f;  // Below it, exp is subnormal, which XLA takes for zero.
constexpr float kMostExponent = 88.72283f;

// The constant term comes first.
template <class... Rest>
INLINE Wide polynomial(Wide x, float first, Rest... rest) {
  if constexpr (sizeof...(rest)) {
    return multiply_add(polynomial(x, rest...), x, Wide(first));
  } else {
    return Wide(first);
  }
}

INLINE Wide magnitude(Wide x) { return __builtin_elementwise_abs(x); }
INLINE Wide with_sign_of(Wide sign, Wide x) { return __builtin_elementwise_copysign(x, sign); }
INLINE Wide capped(Wide x, float cap) { return cap < x ? Wide(cap) : x; }  // NaN stays.

// exp(a * b) as `mantissa * power`, where the product is not rounded. For exponents whose power is a normal number.
struct Exponential {
  Wide mantissa, power;

  INLINE Exponential(Wide a, Wide b) {
    const float shifter = 0x1.8p23f + 127;  // Adding it leaves the biased exponent in the last bits.
    Wide shifted = multiply_add(a * b, Wide(1.44269504f), Wide(shifter)), whole = shifted - shifter;
    Wide head = __builtin_constant_p(b[0]) ? multiply_add(whole, Wide(-kLog2Head), a * b)
                                           : multiply_add(a, b, whole * -kLog2Head);
    Wide rest = multiply_add(whole, Wide(-kLog2Tail), head);
    mantissa = polynomial(rest, 1, 1, 0.49999994f, 0.16666521f, 0.04166839f, 0.008368738f, 0.001381457f);
    power = __builtin_bit_cast(Wide, __builtin_bit_cast(Lanes<uint32_t, kWideLanes>, shifted) << 23);
  }
};

// For x up to 88, and NaN.
INLINE Wide exp_below_overflow(Wide x) {
  Exponential parts(x, Wide(1));
  return x < kLeastExponent ? Wide(0) : parts.mantissa * parts.power;
}

INLINE Wide exp(Wide x) {
  Exponential parts(x, Wide(1));
  // The power alone may overflow where the result does not, so it is added to the mantissa's exponent.
  Wide result = Wide(WideBits(parts.mantissa) + (WideBits(parts.power) - WideBits(Wide(1))));
  return x < kLeastExponent ? Wide(0) : x <= kMostExponent ? result : x + kInfinity;
}

INLINE Wide log(Wide x) {
  WideBits whole = (WideBits(magnitude(x)) - WideBits(Wide(0.70710678f))) >> 23;
  Wide m = Wide(WideBits(magnitude(x)) - whole * (1 << 23)) - 1, n = __builtin_convertvector(whole, Wide);
  Wide curve = polynomial(m, -0.49999988f, 0.33333325f, -0.25001583f, 0.20001976f, -0.16609071f, 0.14181788f,
                          -0.13243045f, 0.12904707f, -0.076219715f);
  Wide result = multiply_add(n, Wide(kLog2Head), m + multiply_add(m * m, curve, n * kLog2Tail));
  return x == 0 ? Wide(-kInfinity) : x < 0 ? Wide(__builtin_nanf("")) : x < kInfinity ? result : x;
}

INLINE Wide tanh(Wide x) {
  Wide a = capped(magnitude(x), 10), s = a * a;
  Wide curve = polynomial(s, -0.3333328f, 0.13331442f, -0.0537397f, 0.020639041f, -0.0057049333f);
  Exponential parts(a + a, Wide(1));
  Wide far = 1 - 2 / multiply_add(parts.mantissa, parts.power, Wide(1));
  return with_sign_of(x, a < 0.625f ? multiply_add(a * s, curve, a) : far);
}

INLINE Wide erf(Wide x) {
  Wide a = capped(magnitude(x), 4);
  Wide curve = polynomial(a * a, 0.12837912f, -0.37612325f, 0.1128018f, -0.0267113f, 0.004917538f, -5.631365e-4f);
  Exponential parts(polynomial(a, -0.002299172f, -1.1196684f, -0.64952934f, -0.094072856f, 0.017930843f, -0.0020742705f,
                               1.074458e-4f),
                    Wide(1));
  return with_sign_of(x, a < 1 ? multiply_add(a, curve, a) : multiply_add(-parts.mantissa, parts.power, Wide(1)));
}

INLINE Wide erfc(Wide x) {
  Wide a = capped(magnitude(x), 9.3f), t = 2 / (a + 2);  // At the cap, the result is flushed to zero.
  Wide curve = polynomial(t - 0.5f, 0.51079136f, 0.68716097f, 0.55893946f, 0.14573976f, -0.171874f, -0.10297127f,
                          0.09535076f, 0.0481191f, -0.058893446f);
  Exponential parts(a, -a);
  Wide tail = parts.mantissa * (curve * t) * parts.power;
  return x < 0 ? 2 - tail : tail;
}
