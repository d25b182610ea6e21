// Elementwise arithmetic on a tile, as a list of steps that Python writes. It is how any bias, scale, mask or activation
// is fused into any kernel. The tile stays in registers, and each step combines it with one slot.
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
  kAtLeast,  // A maximum with a slot that is neither NaN nor -0.
  kAtMost,   // A minimum with a slot that is neither NaN nor +0.
  kAnd,
  kOr,
  kXor,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kEqual,
  kSquare,  // This and those after it ignore their slot.
  kSqrt,
  kExp,
  kLog,
  kTanh,
  kErf,
  kErfc,
  kOpcodes
};

constexpr int kMostInputs = 16, kMostConstants = 48, kMostTemporaries = 16;

// Up to kRows rows of a Space.
struct Rows {
  Index first;
  int count;
  Index step = 1;
};

// The slots are the call's remaining operands, then the constants, then the temporaries.
class Program {
 public:
  Program(Call& call, const Space& space) : space(space), steps(call.numbers("steps")) {
    while (call.has_operands() && call.require(input_count < kMostInputs, "a program has too many inputs")) {
      const Operand& input = inputs[input_count++] = call.any_operand(space, space.rows, space.columns);
      call.require(input.type == xla::kF32 || input.type == xla::kPred, "a program's input has the wrong type");
    }
    Numbers bits = call.numbers("constants");
    if (!call.require(bits.count <= kMostConstants && steps.count % 2 == 0, "a program is malformed")) return;
    for (; constant_count < bits.count; constant_count++) {
      for (float& lane : constants[constant_count]) lane = __builtin_bit_cast(float, uint32_t(bits[constant_count]));
    }
    for (Index at = 0; at < steps.count; at += 2) {
      Index opcode = steps[at], slot = steps[at + 1], lowest = opcode == kSave ? first_temporary() : 0;
      call.require(0 <= opcode && opcode < kOpcodes, "a program has an unknown step");
      call.require(lowest <= slot && slot < first_temporary() + kMostTemporaries, "a step has no such slot");
      cycles += opcode > kSquare ? 12 : 0.7;
    }
  }

  int first_temporary() const { return input_count + constant_count; }

  const Space& space;
  Numbers steps;      // An opcode and a slot for each.
  double cycles = 2;  // For each vector, roughly.
  int input_count = 0, constant_count = 0;
  Operand inputs[kMostInputs];
  alignas(64) float constants[kMostConstants][kWidth];
};

// One thread's state for running a program.
class Machine {
 public:
  explicit Machine(const Program& program) : steps(program.steps), program_(program) {
    for (int at = 0; at < program.constant_count; at++) {
      places_[program.input_count + at] = {.data = program.constants[at]};
    }
    for (int at = 0; at < kMostTemporaries; at++) {
      places_[program.first_temporary() + at] = {.data = temporaries[at].values[0], .pitch = kWidth};
    }
  }

  Numbers steps;  // Those that `run` takes.
  Tile temporaries[kMostTemporaries];

  void select_batch(Index batch) {
    if (batch == batch_) return;
    batch_ = batch;
    for (int at = 0; at < program_.input_count; at++) {
      const Operand& input = program_.inputs[at];
      bool is_truth = input.type == xla::kPred;
      const char* data = static_cast<char*>(input.data) + input.offset(program_.space, batch) * bytes_of(input.type);
      places_[at] = {data, input.row, input.column, 0, is_truth, is_truth || input.column != 1};
    }
  }

  // Runs the steps on `start`, which lies at these rows and columns, and writes rows that are `pitch` apart.
  INLINE void run(const Tile& start, const Rows& rows, Index column, int columns, float* to, Index pitch) {
    with_constant<kRows>(rows.count, [&]<int R>() INLINED {
      with_constant<kVectors>(divide_up(columns, kLanes),
                              [&]<int W>() INLINED { run<R, W>(start, rows, column, columns, to, pitch); });
    });
  }

  template <int R, int W>
  OUTLINED void run(const Tile& start, const Rows& rows, Index column, int columns, float* to, Index pitch) {
    Vector x[R][W];
    EACH_VECTOR x[r][v] = load(start.values[r] + v * kLanes);
    bool is_ragged = columns < W * kLanes;
    for (const Index *step = steps.items, *end = step + steps.count; step != end; step += 2) {
      const Place& place = places_[step[1]];
      const float* from = static_cast<const float*>(place.data) + rows.first * place.row + column * place.column;
      Index from_pitch = place.row * rows.step + place.pitch;
      if (__builtin_expect(place.is_irregular | (is_ragged & (place.column != 0)), 0)) {
        from = gather<R, W>(place, rows, column, columns), from_pitch = kWidth;
      }
#define STEP(opcode, result)                                                      \
  case opcode:                                                                    \
    EACH_VECTOR {                                                                 \
      [[maybe_unused]] Vector a = x[r][v], b = load(from + r * from_pitch + v * kLanes); \
      x[r][v] = Vector(result);                                                   \
    }                                                                             \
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
        STEP(kAtLeast, a <= b ? b : a)
        STEP(kAtMost, a >= b ? b : a)
        STEP(kAnd, Bits(a) & Bits(b))
        STEP(kOr, Bits(a) | Bits(b))
        STEP(kXor, Bits(a) ^ Bits(b))
        STEP(kLess, a < b)
        STEP(kLessOrEqual, a <= b)
        STEP(kGreater, a > b)
        STEP(kGreaterOrEqual, a >= b)
        STEP(kEqual, a == b)
        STEP(kSquare, a * a)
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
    if (is_ragged) {
      EACH_VECTOR store(staged_ + (r * W + v) * kLanes, x[r][v]);
      return store_ragged(R, W, columns, to, pitch);
    }
    EACH_VECTOR store(to + r * pitch + v * kLanes, x[r][v]);
  }

 private:
  struct Place {
    const void* data;
    Index row = 0, column = 0;
    Index pitch = 0;  // Between the rows of a slot that is the same for every tile.
    bool is_truth = false, is_irregular = false;
  };

  // Copies a tile that cannot be read where it lies.
  template <int R, int W>
  INLINE const float* gather(const Place& place, const Rows& rows, Index column, int columns) {
    for (int r = 0; r < R; r++) {
      Index start = (rows.first + r * rows.step) * place.row + column * place.column;
      const float* floats = static_cast<const float*>(place.data) + start;
      const uint8_t* truths = static_cast<const uint8_t*>(place.data) + start;
      auto element = [&](Index at) INLINED {
        return place.is_truth ? __builtin_bit_cast(float, -int32_t(truths[at] != 0)) : floats[at];
      };
      for (int at = 0; at < W * kLanes; at += kLanes) {
        float* to = staged_ + r * kWidth + at;
        if (place.column == 0) {
          store(to, Vector(element(0)));
        } else if (place.column == 1 && !place.is_truth) {
          store(to, load_first(floats + at, columns - at));
        } else if (place.column == 1 && at + kLanes <= columns) {
          store(to, __builtin_convertvector(load<Lanes<uint8_t, kLanes>>(truths + at), Bits) != 0);
        } else {
          _Pragma("clang loop vectorize(disable) unroll(disable)") for (int lane = 0; lane < kLanes; lane++) {
            to[lane] = at + lane < columns ? element((at + lane) * place.column) : 0;
          }
        }
      }
    }
    return staged_;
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
  Index batch_ = -1;
  Place places_[kMostInputs + kMostConstants + kMostTemporaries];
  alignas(64) float staged_[kRows * kWidth] = {};
  static_assert(kRows * kWidth % kWideLanes == 0);
};
