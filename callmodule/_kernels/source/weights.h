// The right side of a product. It is read where it lies if it is panels of floats, and made into those otherwise.
#pragma once

#include "multiply.h"

struct Weights {
  Operand operand, scales;
  Index depth;
  bool has_panels;

  // Panels may hold bfloat16 or int8. Those of int8 are followed by an operand with a scale for each column.
  Weights(Call& call, const Space& space, Index depth, Index beyond = 0)
      : depth(depth), has_panels(call.number("panels", 0)) {
    if (!has_panels) {
      operand = call.operand(space, depth, space.columns, beyond);
      return;
    }
    operand = call.any_operand(space, divide_up(space.columns, kPanel), call.times(depth, kPanel), beyond);
    call.require_adjacent(operand, kPanel);
    call.require(operand.type == xla::kF32 || operand.type == xla::kBF16 || operand.type == xla::kS8,
                 "the weights have the wrong type");
    if (operand.type != xla::kS8) return;
    scales = call.operand(space, 1, space.columns);
    call.require_adjacent(scales, space.columns);
  }

  bool is_read_in_place() const { return has_panels && operand.type == xla::kF32; }

  // The column starts a panel.
  const char* address(const Space& space, Index batch, Index start, Index column) const {
    Index within =
        has_panels ? column / kPanel * operand.row + start * kPanel : column * operand.column + start * operand.row;
    return static_cast<const char*>(operand.data) + (operand.offset(space, batch) + within) * bytes_of(operand.type);
  }

  // Writes a block that starts at an `address` as panels of floats.
  void convert(const char* from, Index length, Index column, Index columns, float* to) const {
    if (!has_panels) {
      return pack(reinterpret_cast<const float*>(from), length, operand.row, columns, operand.column, to,
                  length * kPanel);
    }
    for (Index at = 0; at < columns;
         at += kPanel, to += length * kPanel, from += operand.row * bytes_of(operand.type)) {
      using Row = Lanes<float, kPanel>;
      if (operand.type == xla::kBF16) {
        for (Index k = 0; k < length * kPanel; k += kPanel) {
          store(to + k, __builtin_convertvector(load<Lanes<uint16_t, kPanel>>(from + 2 * k), Lanes<uint32_t, kPanel>)
                            << 16);
        }
      } else {
        Row scale = 0;
        memcpy(&scale, static_cast<const float*>(scales.data) + column + at,
               least(kPanel, columns - at) * sizeof(float));
        for (Index k = 0; k < length * kPanel; k += kPanel) {
          store(to + k, __builtin_convertvector(load<Lanes<int8_t, kPanel>>(from + k), Row) * scale);
        }
      }
    }
  }
};
