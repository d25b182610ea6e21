// The right side of a product, in any of the forms that _compiler/kernels/forms.py stores.
#pragma once

#include "blocks.h"
#include "multiply.h"

// The attribute `form`. All but the first are in panels of 16 columns.
enum Form {
  kMatrix,         // Floats with any strides.
  kPanels,         // float32, bfloat16 or float16.
  kRoundedPanels,  // bfloat16, by which the rows may be rounded too.
  kScaledPanels,   // int8. A second operand has a zero point and a scale for each `group` of a column's terms.
  kInt8Blocks,     // blocks.h describes these three. The first two have an operand of scales.
  kInt4Blocks,
  kWholeBlocks,
};

// Operands: the weights, their scales, and an index if they are one of a `stack`.
struct Weights {
  Operand operand, scales;
  const Index depth, form;
  Index group = depth;

  Weights(Call& call, const Space& space, Index depth) : depth(depth), form(call.number("form", 0)) {
    if (form == kMatrix || !call.require(form <= kWholeBlocks, "the weights have an unknown form")) {
      operand = call.operand(space, depth, space.columns);
      return;
    }
    Index stack[3] = {1, 0, 0};  // How many there are, and how far apart their weights and their scales.
    bool is_stacked = call.numbers("stack").count && call.read("stack", stack, 3, 0);
    auto panels = [&](Index length, Index apart, xla::DataType type) {
      Index beyond = call.times(most(0, stack[0] - 1), apart);
      Operand found = call.any_operand(space, divide_up(space.columns, kPanel), call.times(length, kPanel), beyond);
      bool is_half = form == kPanels && (found.type == xla::kBF16 || found.type == xla::kF16);
      call.require(found.type == type || is_half, "the weights have the wrong type");
      call.require_adjacent(found, kPanel);
      return found;
    };
    const Index blocks = divide_up(depth, kBlock);
    if (form >= kInt8Blocks) {
      operand = panels(blocks * (form == kInt4Blocks ? kBlock / 2 : kBlock), stack[1], xla::kU8);
      if (form != kWholeBlocks) scales = panels(blocks, stack[2], xla::kBF16);
    } else if (form == kScaledPanels) {
      operand = panels(depth, stack[1], xla::kS8);
      scales = panels(2 * divide_up(depth, group = call.number("group", 1)), stack[2], xla::kF32);
    } else {
      operand = panels(depth, stack[1], form == kPanels ? xla::kF32 : xla::kBF16);
    }
    Operand index = is_stacked ? call.operand(space, 1, 1, 0, xla::kS32) : Operand{};
    if (!is_stacked || call.problem) return;
    Index chosen = most(0, least(*static_cast<int32_t*>(index.data), stack[0] - 1));
    operand.advance(chosen * stack[1]);
    if (scales.data) scales.advance(chosen * stack[2]);
  }

  bool has_panels() const { return form != kMatrix; }
  xla::DataType type_of_sums() const { return form == kWholeBlocks ? xla::kS32 : xla::kF32; }

  // The column starts a panel.
  const char* address(const Space& space, Index batch, Index start, Index column) const {
    Index within =
        has_panels() ? column / kPanel * operand.row + start * kPanel : column * operand.column + start * operand.row;
    return static_cast<const char*>(operand.data) + (operand.offset(space, batch) + within) * bytes_of(operand.type);
  }

  // Those of the first group, for scaled panels.
  Panels scales_from(const Space& space, Index batch, Index column) const {
    return scales.data ? Panels{scales.at(space, batch), scales.row}.from(0, column) : Panels{};
  }

  // Writes a block that starts at an `address` as panels of floats. Its first term is `start`.
  OUTLINED void convert(const char* from, Panels own_scales, Index start, Index length, Index columns,
                        float* to) const {
    if (!has_panels()) {
      return pack(reinterpret_cast<const float*>(from), length, operand.row, columns, operand.column, to,
                  length * kPanel);
    }
    with_type(operand.type, [&]<class T>() INLINED {
      for (Index panel = 0; panel * kPanel < columns; panel++) {
        const T* next = reinterpret_cast<const T*>(from) + panel * operand.row;
        for (Index k = start, number = start / group; k < start + length; number++) {
          const float* own = own_scales.data + (own_scales.data ? panel * scales.row + number * 2 * kPanel : 0);
          for (Index end = least(start + length, (number + 1) * group); k < end; k++, next += kPanel, to += kPanel) {
            UNROLLED for (int at = 0; at < kPanel; at += kLanes) store(to + at, weight(next + at, own, at));
          }
        }
      }
    });
  }
};
