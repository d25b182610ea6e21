// Norms and softmax: a program in stages. Each stage but the last leaves a statistic in a temporary, for those after
// it.
#pragma once

#include "program.h"
#include "threads.h"

// _compiler/kernels/programs.py lists the same. A stage that ends with kKeep works on statistics alone.
enum Ending { kKeep, kSum, kLargestValue, kEndings };

class Normalization {
 public:
  // `over` says whether a statistic is taken over the rows, and whether over the columns. `stages` has three numbers
  // for each statistic: where its steps end, its Ending, and its temporary. The operands are the program's inputs.
  explicit Normalization(Call& call)
      : space_(call.space()),
        program_(call, space_),
        result_(call.result(space_, space_.columns)),
        stages_(call.numbers("stages")) {
    Index over[2];
    call.read("over", over, 2, 0);
    over_rows_ = over[0], over_columns_ = over[1];
    call.require(stages_.count % 3 == 0, "a stage is malformed");
    for (Index at = 0, start = 0; !call.problem && at < stages_.count; start = stages_[at], at += 3) {
      call.require(start <= stages_[at] && 2 * stages_[at] <= program_.steps.count, "a stage has no such steps");
      call.require(0 <= stages_[at + 1] && stages_[at + 1] < kEndings, "a stage has an unknown ending");
      call.require(0 <= stages_[at + 2] && stages_[at + 2] < kMostTemporaries, "a stage has no such temporary");
    }
    if (call.problem) return;
    Team team(call, double(space_.batches) * space_.rows * divide_up(space_.columns, kLanes) * (program_.cycles + 8));
    down_ = over_rows_ ? 1 : divide_up(space_.rows, kRows),
    across_ = over_columns_ ? 1 : divide_up(space_.columns, kWidth);
    Index parts = space_.batches * down_ * across_, tasks = least(parts, 2 * team.wanted_tasks());
    team.run(tasks, 0, [&](Worker& worker, Index task) {
      Machine machine(program_);
      do {
        for (Index part = parts * task / tasks; part < parts * (task + 1) / tasks; part++) run(part, machine);
      } while (worker.take(task));
    });
  }

 private:
  static constexpr Index kBlockTiles = 256;  // A long sum is taken in blocks, so that it keeps its digits.
  static constexpr Tile kNothing = {};

  // All the elements that share their statistics with one tile.
  struct Part {
    Index row, row_end, column, column_end;

    template <class Body>
    INLINE void for_each_tile(Machine& machine, Body body) const {
      for (Index y = row; y < row_end; y += kRows) {
        Rows rows{y, int(least(kRows, row_end - y))};
        machine.select_rows(rows);
        for (Index x = column; x < column_end; x += kWidth) {
          body(rows, x, int(least(kWidth, column_end - x)));
          if (column_end - column <= kWidth) machine.prefetch(4 * kRows);  // The CPU does not follow long strides.
        }
      }
    }
  };

  void run(Index number, Machine& machine) const {
    Index batch = number / (down_ * across_), row = number / across_ % down_ * kRows,
          column = number % across_ * kWidth;
    Part part{row, over_rows_ ? space_.rows : least(row + kRows, space_.rows), column,
              over_columns_ ? space_.columns : least(column + kWidth, space_.columns)};
    machine.select_batch(batch);
    Index start = 0;
    for (Index at = 0; at < stages_.count; start = stages_[at], at += 3) {
      machine.steps = {program_.steps.items + 2 * start, 2 * (stages_[at] - start)};
      Tile& statistic = machine.temporaries[stages_[at + 2]];
      if (stages_[at + 1] == kKeep) keep(part, machine, statistic);
      if (stages_[at + 1] == kSum) reduce(part, machine, 0, statistic, [](auto a, auto b) INLINED { return a + b; });
      if (stages_[at + 1] == kLargestValue) {
        reduce(part, machine, -kInfinity, statistic,
               [](auto a, auto b) INLINED { return __builtin_elementwise_maximum(a, b); });
      }
    }
    machine.steps = {program_.steps.items + 2 * start, program_.steps.count - 2 * start};
    float* result = result_.at(space_, batch);
    part.for_each_tile(machine, [&](const Rows& rows, Index x, int columns) INLINED {
      machine.run(kNothing, x, columns, result + rows.first * result_.row + x, result_.row);
    });
  }

  void keep(const Part& part, Machine& machine, Tile& statistic) const {
    Tile found = {};
    machine.select_rows({part.row, over_rows_ ? 1 : int(part.row_end - part.row)});
    int columns = least(over_columns_ ? kLanes : kWidth, part.column_end - part.column);
    machine.run(kNothing, part.column, columns, found.values[0], kWidth);
    spread(found, statistic);
  }

  template <class Combine>
  void reduce(const Part& part, Machine& machine, float identity, Tile& statistic, Combine combine) const {
    constexpr int R = kRows, W = kVectors;
    Tile found = {};
    Vector block[R][W], total[R][W];
    EACH_VECTOR block[r][v] = total[r][v] = identity;
    Index count = 0;
    part.for_each_tile(machine, [&](const Rows& rows, Index x, int columns) INLINED {
      machine.run(kNothing, x, columns, found.values[0], kWidth);
      if (rows.count == kRows && columns == kWidth) {
        EACH_VECTOR block[r][v] = combine(block[r][v], load(found.values[r] + v * kLanes));
      } else {
        EACH_VECTOR {
          Bits is_real = first_lanes(r < rows.count ? columns - v * kLanes : 0);
          block[r][v] = combine(block[r][v], is_real ? load(found.values[r] + v * kLanes) : Vector(identity));
        }
      }
      // Where both axes are summed, blocks end with the rows, which padding of the columns does not move.
      bool ends_rows = over_rows_ && over_columns_ && x + kWidth >= part.column_end;
      if (++count == kBlockTiles || ends_rows) {
        EACH_VECTOR total[r][v] = combine(total[r][v], block[r][v]), block[r][v] = identity;
        count = 0;
      }
    });
    EACH_VECTOR total[r][v] = combine(total[r][v], block[r][v]);
    if (over_rows_) EACH_VECTOR total[0][v] = r ? combine(total[0][v], total[r][v]) : total[0][v];
    EACH_VECTOR store(found.values[r] + v * kLanes, total[r][v]);
    for (int r = 0; r < (over_rows_ ? 1 : kRows) && over_columns_; r++) {
      found.values[r][0] = fold_lanes<kWidth>(load<Lanes<float, kWidth>>(found.values[r]), combine);
    }
    spread(found, statistic);
  }

  // Repeats the first row, the first column or both, so that a step can read the statistic as any other slot.
  void spread(const Tile& found, Tile& statistic) const {
    constexpr int R = kRows, W = kVectors;
    EACH_VECTOR {
      const float* row = found.values[over_rows_ ? 0 : r];
      store(statistic.values[r] + v * kLanes, over_columns_ ? Vector(row[0]) : load(row + v * kLanes));
    }
  }

  const Space space_;
  const Program program_;
  const Operand result_;
  const Numbers stages_;
  bool over_rows_, over_columns_;
  Index down_, across_;
};

inline void normalization(Call& call) { Normalization{call}; }
