// Norms and softmax: a program in stages. Each stage but the last leaves a statistic in a temporary, for those after
// it.
#pragma once

#include "program.h"
#include "threads.h"

// _compiler/kernels/programs.py lists the same. A stage that ends with kKeep works on statistics alone.
// kSumAndStore leaves its terms in the result, and a step reads them back with the slot after the last input.
enum Ending { kKeep, kSum, kSumAndStore, kLargestValue, kEndings };

class Normalization {
 public:
  // `over` says whether a statistic is taken over the rows, and whether over the columns. `stages` has three numbers
  // for each statistic: where its steps end, its Ending, and its temporary. The operands are the program's inputs.
  explicit Normalization(Call& call)
      : space_(call.space()),
        program_(call, space_, 1),
        result_(call.result(space_, space_.columns)),
        stages_(call.numbers("stages")) {
    program_.inputs[program_.input_count - 1] = result_;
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
    float* result;
  };

  void run(Index number, Machine& machine) const {
    Index batch = number / (down_ * across_), row = number / across_ % down_ * kRows;
    Index column = number % across_ * kWidth;
    Part part{row, over_rows_ ? space_.rows : least(row + kRows, space_.rows), column,
              over_columns_ ? space_.columns : least(column + kWidth, space_.columns), result_.at(space_, batch)};
    machine.select_batch(batch);
    Index start = 0;
    for (Index at = 0; at < stages_.count; start = stages_[at], at += 3) {
      machine.steps = {program_.steps.items + 2 * start, 2 * (stages_[at] - start)};
      Index ending = stages_[at + 1];
      Tile& statistic = machine.temporaries[stages_[at + 2]];
      if (ending == kKeep) {
        keep(part, machine, statistic);
      } else if (ending == kLargestValue) {
        auto larger = [](auto a, auto b) INLINED { return __builtin_elementwise_maximum(a, b); };
        reduce(part, machine, false, -kInfinity, statistic, larger);
      } else {
        reduce(part, machine, ending == kSumAndStore, 0, statistic, [](auto a, auto b) INLINED { return a + b; });
      }
    }
    machine.steps = {program_.steps.items + 2 * start, program_.steps.count - 2 * start};
    sweep(part, machine, true, [](auto&&...) {});
  }

  // Runs a stage on each tile, and gives `take` its values, how many rows and columns are real, and whether it is the
  // last tile of its rows.
  template <class Take>
  INLINE void sweep(const Part& part, Machine& machine, bool stores, Take take) const {
    constexpr int R = kRows, W = kVectors;
    const Index pitch = result_.row;
    Tile found = {};
    for (Index row = part.row; row < part.row_end; row += kRows) {
      int rows = least(kRows, part.row_end - row);
      machine.select_rows({row, rows});
      for (Index column = part.column; column < part.column_end; column += kWidth) {
        int columns = least(kWidth, part.column_end - column);
        float* to = part.result + row * pitch + column;
        Vector x[R][W] = {};
        machine.select_columns(column, columns);
        if (!over_columns_ || (over_rows_ && program_.inputs[0].row > space_.columns)) {
          machine.prefetch(4 * kRows);  // The CPU does not follow such long strides.
        }
        if (rows == kRows && columns == kWidth) {
          machine.take_steps(x);
          if (stores) EACH_VECTOR store(to + r * pitch + v * kLanes, x[r][v]);
          take(x, kRows, kWidth, column + kWidth == part.column_end);
        } else {
          machine.run(kNothing, round_up(columns, kLanes), found.values[0], kWidth);
          for (int r = 0; r < rows && stores; r++) {
            for (int at = 0; at < columns; at += kLanes)
              store_first(to + r * pitch + at, load(found.values[r] + at), columns - at);
          }
          EACH_VECTOR x[r][v] = load(found.values[r] + v * kLanes);
          take(x, rows, columns, column + kWidth >= part.column_end);
        }
      }
    }
  }

  void keep(const Part& part, Machine& machine, Tile& statistic) const {
    Tile found = {};
    machine.select_rows({part.row, over_rows_ ? 1 : int(part.row_end - part.row)});
    int columns = least(over_columns_ ? kLanes : kWidth, part.column_end - part.column);
    machine.select_columns(part.column, columns);
    machine.run(kNothing, round_up(columns, kLanes), found.values[0], kWidth);
    spread(found, statistic);
  }

  template <class Combine>
  OUTLINED void reduce(const Part& part, Machine& machine, bool stores, float identity, Tile& statistic,
                       Combine combine) const {
    constexpr int R = kRows, W = kVectors;
    Tile found;
    Vector total[R][W];
    EACH_VECTOR store(found.values[r] + v * kLanes, total[r][v] = identity);
    Index count = 0;
    auto end_block = [&]() INLINED {
      EACH_VECTOR {
        total[r][v] = combine(total[r][v], load(found.values[r] + v * kLanes));
        store(found.values[r] + v * kLanes, Vector(identity));
      }
      count = 0;
    };
    sweep(part, machine, stores, [&](Vector(&x)[R][W], int rows, int columns, bool ends_rows) INLINED {
      EACH_VECTOR {
        Vector term = first_lanes(r < rows ? columns - v * kLanes : 0) ? x[r][v] : Vector(identity);
        store(found.values[r] + v * kLanes, combine(load(found.values[r] + v * kLanes), term));
      }
      asm("" : : "r"(&found) : "memory");  // The sums stay in memory, since the registers hold the tile.
      // Where both axes are summed, blocks end with the rows, which padding of the columns does not move.
      if (++count == kBlockTiles || (ends_rows && over_rows_ && over_columns_)) end_block();
    });
    end_block();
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
  Program program_;
  const Operand result_;
  const Numbers stages_;
  bool over_rows_, over_columns_;
  Index down_, across_;
};

inline void normalization(Call& call) { Normalization{call}; }
