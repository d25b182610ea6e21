// Elementwise arithmetic on a tile, as a list of steps that Python writes. It is how any bias, scale, mask or
// activation is fused into any kernel. The tile stays in registers, and each step combines it with one slot.
#pragma once

#include "call.h"
#include "functions.h"

// _compiler/kernels/programs.py lists the same. A truth value has all its bits set, or none.
enum Opcode {
  kLoad,
  kSave,
  kAdd,
  kSubtract,
  kSubtractFrom,
  kMultiply,
  kDivide,
  kDivideInto,
  kMaximum,
  kMinimum,
  kAtLeast,  // These two are for a slot that is neither NaN nor zero.
  kAtMost,
  kAnd,
  kOr,
  kXor,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kEqual,
  kSquare,  // This and those after it ignore their slot.
  kRectify,
  kSqrt,
  kExp,
  kLog,
  kTanh,
  kErf,
  kErfc,
  kOpcodes
};

// The steps that follow most sums run first, in this order, without the cost of looking each one up. Each has a slot
// or -1. Only kResidual's may change from row to row, and kRectified's is a zero.
enum Head { kCentered, kScaled, kScaledAgain, kShifted, kResidual, kRectified, kFloor, kCeiling, kHeads };

constexpr int kMostInputs = 16, kMostConstants = 48, kMostTemporaries = 16;

// Up to kRows rows of a Space.
struct Rows {
  Index first;
  int count;
  Index step = 1;
};

// Splits rows into tiles of nearly equal size, since a tile of one or two rows takes as long as one of four.
class EvenTiles {
 public:
  explicit EvenTiles(Index rows) : count(divide_up(rows, kRows)), size_(rows / count), larger_(rows % count) {}

  Index count;

  Rows operator[](Index at) const { return {at * size_ + least(at, larger_), int(size_ + (at < larger_))}; }

 private:
  Index size_, larger_;
};

// The slots are the call's remaining operands, then the constants, then the temporaries.
class Program {
 public:
  // `added` more inputs follow the operands.
  Program(Call& call, const Space& space, int added = 0) : space(space), steps(call.numbers("steps")) {
    while (call.has_operands() && call.require(input_count + added < kMostInputs, "a program has too many inputs")) {
      const Operand& input = inputs[input_count++] = call.any_operand(space, space.rows, space.columns);
      call.require(input.type == xla::kF32 || input.type == xla::kPred, "a program's input has the wrong type");
    }
    input_count += added;
    Numbers bits = call.numbers("constants");
    if (!call.require(bits.count <= kMostConstants && steps.count % 2 == 0, "a program is malformed")) return;
    for (; constant_count < bits.count; constant_count++) {
      for (float& lane : constants[constant_count]) lane = __builtin_bit_cast(float, uint32_t(bits[constant_count]));
    }
    call.read("head", head, kHeads, -1);
    for (Index slot : head) call.require(slot < first_temporary(), "a step has no such slot");
    for (Index at = 0; at < steps.count; at += 2) {
      Index opcode = steps[at], slot = steps[at + 1], lowest = opcode == kSave ? first_temporary() : 0;
      call.require(0 <= opcode && opcode < kOpcodes, "a program has an unknown step");
      call.require(lowest <= slot && slot < first_temporary() + kMostTemporaries, "a step has no such slot");
      cycles += opcode >= kSqrt ? 12 : 0.7;
    }
  }

  int first_temporary() const { return input_count + constant_count; }

  const Space& space;
  Numbers steps;  // An opcode and a slot for each.
  Index head[kHeads];
  double cycles = 4;  // For each vector, roughly.
  int input_count = 0, constant_count = 0;
  Operand inputs[kMostInputs];
  alignas(64) float constants[kMostConstants][kWidth];
};

// One thread's state for running a program: select a batch, then some rows, and then run it on their tiles.
class Machine {
 public:
  explicit Machine(const Program& program)
      : steps(program.steps), program_(program), input_count_(program.input_count) {
    for (int at = 0; at < program.constant_count; at++) slots_[input_count_ + at] = {program.constants[at], 0};
    for (int at = 0; at < kMostTemporaries; at++) {
      slots_[program.first_temporary() + at] = {temporaries[at].values[0], kWidth};
    }
    for (int at = 0; at < kHeads; at++) head_[at] = program.head[at] < 0 ? nullptr : slots_ + program.head[at];
    for (int at = 0; at < input_count_; at++) are_regular_ &= is_regular(program.inputs[at]);
  }

  Numbers steps;  // Those that `run` takes.
  Tile temporaries[kMostTemporaries];

  void select_batch(Index batch) {
    if (batch == batch_) return;
    batch_ = batch;
    for (int at = 0; at < input_count_; at++) batch_offsets_[at] = program_.inputs[at].offset(program_.space, batch);
  }

  INLINE void select_rows(const Rows& rows) {
    rows_ = rows;
    ROLLED for (int at = 0; at < input_count_; at++) {
      const Operand& input = program_.inputs[at];
      origins_[at] = static_cast<const float*>(input.data) + batch_offsets_[at] + rows.first * input.row;
      slots_[at].pitch = input.row * rows.step;
    }
  }

  // Before each tile. Only the last tile of the selected rows may end within a vector.
  INLINE void select_columns(Index column, int columns) {
    ROLLED for (int at = 0; at < input_count_; at++) { slots_[at].data = origins_[at] + column; }
    if (!are_regular_ || columns % kLanes) gather(column, columns);
  }

  // Runs the steps on `start` as the selected tile, and writes rows that are `pitch` apart.
  INLINE void run(const Tile& start, int columns, float* to, Index pitch) {
    with_constant<kRows>(rows_.count, [&]<int R>() INLINED {
      with_constant<kVectors>(divide_up(columns, kLanes),
                              [&]<int W>() INLINED { run<R, W>(start, columns, to, pitch); });
    });
  }

  template <int R, int W>
  OUTLINED void run(const Tile& start, int columns, float* to, Index pitch) {
    Vector x[R][W];
    EACH_VECTOR x[r][v] = load(start.values[r] + v * kLanes);
    compute(x);
    if (columns % kLanes) {
      EACH_VECTOR store(staged_ + (r * W + v) * kLanes, x[r][v]);
      return store_ragged(R, W, columns, to, pitch);
    }
    EACH_VECTOR store(to + r * pitch + v * kLanes, x[r][v]);
  }

  template <int R, int W>
  INLINE void compute(Vector (&x)[R][W]) {
#define HEAD(which, result)                                                                                \
  if (const Slot* slot = head_[which]) {                                                                   \
    const auto [from, pitch] = *slot;                                                                      \
    EACH_VECTOR {                                                                                          \
      [[maybe_unused]] Vector a = x[r][v], b = load(from + (which == kResidual) * r * pitch + v * kLanes); \
      x[r][v] = result;                                                                                    \
    }                                                                                                      \
  }
    HEAD(kCentered, a - b)
    HEAD(kScaled, a * b)
    HEAD(kScaledAgain, a * b)
    HEAD(kShifted, a + b)
    HEAD(kResidual, a + b)
    HEAD(kRectified, a <= 0 ? Vector(0) : a)
    HEAD(kFloor, b > a ? b : a)
    HEAD(kCeiling, b < a ? b : a)
#undef HEAD
    take_steps(x);
  }

  template <int R, int W>
  INLINE void take_steps(Vector (&x)[R][W]) {
    for (const Index *step = steps.items, *end = step + steps.count; step != end; step += 2) {
      const auto [from, pitch] = slots_[step[1]];
#define STEP(opcode, result)                                                        \
  case opcode:                                                                      \
    EACH_VECTOR {                                                                   \
      [[maybe_unused]] Vector a = x[r][v], b = load(from + r * pitch + v * kLanes); \
      x[r][v] = Vector(result);                                                     \
    }                                                                               \
    break;
      switch (step[0]) {
        STEP(kLoad, b)
        STEP(kAdd, a + b)
        STEP(kSubtract, a - b)
        STEP(kSubtractFrom, b - a)
        STEP(kMultiply, a * b)
        STEP(kDivide, a / b)
        STEP(kDivideInto, b / a)
        STEP(kMaximum, maximum(a, b))
        STEP(kMinimum, minimum(a, b))
        STEP(kAtLeast, b > a ? b : a)
        STEP(kAtMost, b < a ? b : a)
        STEP(kAnd, Bits(a) & Bits(b))
        STEP(kOr, Bits(a) | Bits(b))
        STEP(kXor, Bits(a) ^ Bits(b))
        STEP(kLess, a < b)
        STEP(kLessOrEqual, a <= b)
        STEP(kGreater, a > b)
        STEP(kGreaterOrEqual, a >= b)
        STEP(kEqual, a == b)
        STEP(kSquare, a * a)
        STEP(kRectify, a <= 0 ? Vector(0) : a)
        case kSave:
          EACH_VECTOR store(const_cast<float*>(from) + r * kWidth + v * kLanes, x[r][v]);
          break;
        default:
          EACH_VECTOR store(staged_ + (r * W + v) * kLanes, x[r][v]);
          apply(step[0], R * W * kLanes);
          EACH_VECTOR x[r][v] = load(staged_ + (r * W + v) * kLanes);
      }
#undef STEP
    }
  }

  INLINE void prefetch_residual(Index rows_ahead) const {
    if (const Slot* slot = head_[kResidual]) prefetch_tile<false>(slot->data + rows_ahead * slot->pitch, slot->pitch);
  }

  // Asks for the inputs that change from row to row, so many rows after the selected tile.
  INLINE void prefetch(Index rows_ahead) const {
    ROLLED for (int at = 0; at < input_count_; at++) {
      if (slots_[at].pitch) prefetch_tile<false>(slots_[at].data + rows_ahead * slots_[at].pitch, slots_[at].pitch);
    }
  }

 private:
  struct Slot {
    const float* data;
    Index pitch;
  };

  static bool is_regular(const Operand& input) { return input.type == xla::kF32 && input.column == 1; }

  // Copies the tile of each input that cannot be read where it lies.
  OUTLINED void gather(Index column, int columns) {
    for (int at = 0; at < input_count_; at++) {
      const Operand& input = program_.inputs[at];
      // The lanes past the last column are never used, so they may hold whatever the array has there.
      Index reach = (rows_.count - 1) * input.row * rows_.step + round_up(columns, kLanes);
      if (is_regular(input) && origins_[at] + column + reach <= input.end) continue;
      slots_[at] = {gathered_[at].values[0], input.row ? kWidth : 0};
      if (input.type == xla::kPred && input.column == 1 && columns == kWidth) {  // As a mask is.
        const uint8_t* truths =
            static_cast<const uint8_t*>(input.data) + batch_offsets_[at] + rows_.first * input.row + column;
        ROLLED for (int r = 0, count = input.row ? rows_.count : 1; r < count; r++, truths += input.row * rows_.step) {
          store(gathered_[at].values[r],
                __builtin_convertvector(load<Lanes<uint8_t, kWidth>>(truths), Lanes<int32_t, kWidth>) != 0);
        }
        continue;
      }
      for (int r = 0; r < (input.row ? rows_.count : 1); r++) {
        Index start = batch_offsets_[at] + (rows_.first + r * rows_.step) * input.row + column * input.column;
        gather_row(input, start, columns, gathered_[at].values[r]);
      }
    }
  }

  static INLINE void gather_row(const Operand& input, Index start, int columns, float* to) {
    const float* floats = static_cast<const float*>(input.data) + start;
    const uint8_t* truths = static_cast<const uint8_t*>(input.data) + start;
    bool is_truth = input.type == xla::kPred;
    auto element = [&](Index at)
                       INLINED { return is_truth ? __builtin_bit_cast(float, -int32_t(truths[at] != 0)) : floats[at]; };
    for (int at = 0; at < columns; at += kLanes) {
      if (input.column == 0) {
        store(to + at, Vector(element(0)));
      } else if (is_regular(input)) {
        store(to + at, load_first(floats + at, columns - at));
      } else {
        for (int lane = at; lane < at + kLanes; lane++) to[lane] = lane < columns ? element(lane * input.column) : 0;
      }
    }
  }

  OUTLINED void store_ragged(int rows, int vectors, int columns, float* to, Index pitch) {
    for (int r = 0; r < rows; r++) {
      for (int at = 0; at < columns; at += kLanes) {
        store_first(to + r * pitch + at, load(staged_ + r * vectors * kLanes + at), columns - at);
      }
    }
  }

  OUTLINED void apply(Index opcode, int count) {
    auto each = [&](auto function) INLINED {
      for (float* at = staged_; at < staged_ + count; at += kWideLanes) store(at, function(load<Wide>(at)));
    };
    if (opcode == kSqrt) each([](Wide x) INLINED { return __builtin_elementwise_sqrt(x); });
    if (opcode == kExp) each([](Wide x) INLINED { return exp(x); });
    if (opcode == kLog) each([](Wide x) INLINED { return log(x); });
    if (opcode == kTanh) each([](Wide x) INLINED { return tanh(x); });
    if (opcode == kErf) each([](Wide x) INLINED { return erf(x); });
    if (opcode == kErfc) each([](Wide x) INLINED { return erfc(x); });
  }

  const Program& program_;
  const int input_count_;
  bool are_regular_ = true;
  Index batch_ = -1, batch_offsets_[kMostInputs];
  Rows rows_;
  const float* origins_[kMostInputs];
  Slot slots_[kMostInputs + kMostConstants + kMostTemporaries];
  const Slot* head_[kHeads];
  Tile gathered_[kMostInputs];
  alignas(64) float staged_[kRows * kWidth] = {};
  static_assert(kRows * kWidth % kWideLanes == 0);
};
