// softmax(program(queries x keys)) x values. A thread holds the scores of one strip of queries at a time.
#pragma once

#include "multiply.h"
#include "threads.h"

// The keys or the values. They are one operand, or one for each entry of the first batch axis, if `parts` says so.
class Parts {
 public:
  Parts(Call& call, const Space& space, int which, Index rows, Index columns) {
    Index counts[2];
    call.read("parts", counts, 2, 1);
    const Index count = counts[which];
    bool fits = count == 1 || (count <= kMost && space.batch_axes && count == space.batch_sizes[0]);
    if (!call.require(fits, "the parts are not those of the first batch axis")) return;
    for (Index at = 0; at < count; at++) {
      const Operand& part = parts_[at] = call.operand(space, rows, columns);
      if (!at) row = part.row, column = part.column;
      call.require(part.row == row && part.column == column, "the parts have different strides");
    }
    batches_ = space.batches / count;
  }

  const float* at(const Space& space, Index batch) const { return parts_[batch / batches_].at(space, batch); }

  Index row = 0, column = 0;

 private:
  static constexpr Index kMost = 64;
  Operand parts_[kMost];
  Index batches_ = 1;  // In each part.
};

class Attention {
 public:
  // A Space's rows are the queries, and its columns the keys.
  // Operands: the queries, the keys, the values, how many keys count if `has_lengths`, and the program's inputs.
  explicit Attention(Call& call)
      : space_(call.space()),
        depth_(call.number("depth", 1)),
        width_(call.number("width", 1)),
        has_lengths_(call.number("has_lengths", 0)),
        empty_is_zero_(call.number("empty_is_zero", 0)),
        mask_(call.number("mask", -1)),
        queries_(call.operand(space_, space_.rows, depth_)),
        keys_(call, space_, 0, depth_, space_.columns),
        values_(call, space_, 1, space_.columns, width_),
        lengths_(has_lengths_ ? call.operand(space_, 1, 1, 0, xla::kS32) : Operand{}),
        program_(call, space_),
        result_(call.result(space_, width_)) {
    call.require_adjacent(queries_, depth_);
    call.times(space_.columns, depth_ + width_);
    if (!call.require(mask_ < program_.input_count, "the mask is none of the program's inputs")) return;
    double vectors = double(space_.batches) * most(space_.rows, 4) * divide_up(space_.columns, kLanes);
    Team team(call, vectors * ((depth_ + width_) / 2.0 + program_.cycles + 8));
    Index tiles = divide_up(space_.rows, kRows), room = round_up(space_.columns, kWideLanes);
    Index fitting = most(4, least(kMostTiles, kStripScores / (kRows * room)));
    strips_ = least(tiles, most(divide_up(tiles, fitting), divide_up(team.size, space_.batches)));
    pitch_ = room + kPanel;  // So that the rows do not share the cache's sets.
    Index strip_tiles = divide_up(tiles, strips_), sums = strip_tiles * divide_up(width_, kWidth);
    Index scores = strip_tiles * kRows * pitch_, keys = depth_ * room,
          values = round_up(width_, kPanel) * round_up(room, kMixedKeys);
    Index scratch = sums * sizeof(Tile) + (scores + keys + values) * sizeof(float) + space_.rows * sizeof(KnownEnd);
    team.run(space_.batches * strips_, scratch, [&](Worker& worker, Index task) {
      State state{Machine(program_), reinterpret_cast<Tile*>(worker.scratch)};
      state.scores = reinterpret_cast<float*>(state.sums + sums);
      state.keys.panels = state.scores + scores, state.values.panels = state.keys.panels + keys;
      state.ends = reinterpret_cast<KnownEnd*>(state.values.panels + values);
      memset(state.ends, 0, space_.rows * sizeof(KnownEnd));
      do run(task, state);
      while (worker.take(task));
    });
  }

 private:
  static constexpr Index kMostTiles = 24, kStripScores = 24 << 10;
  // A mask removes a key if it is false, or adds at most this. Python has checked that false gives -1e9 or less.
  static constexpr float kRemoving = -1e30f;
  static constexpr float kFarAboveMasks = -1e8f;

  // The keys or the values of one head, which the next task may use again.
  struct Packed {
    float* panels = nullptr;
    const float* source = nullptr;
    Index count = 0;

    void select(const float* other) { count *= other == source, source = other; }
  };

  // Heads share their mask, and most of a long cache's is the part that must be searched.
  struct KnownEnd {
    const void* mask;
    Index length, end;
  };

  struct State {
    Machine machine;
    Tile* sums;
    float* scores = nullptr;
    Packed keys = {}, values = {};
    KnownEnd* ends = nullptr;  // For each query.
  };

  struct Queries {
    Index batch, first_tile, tiles, length;
    Index own_ends[kMostTiles][kRows], ends[kMostTiles];  // How many keys a query may see, and any query of a tile.
    float totals[kMostTiles][kRows];
  };

  Rows rows_of(const Queries& strip, Index tile) const {
    Index first = (strip.first_tile + tile) * kRows;
    return {first, int(least(kRows, space_.rows - first))};
  }

  void run(Index task, State& state) const {
    Queries strip;
    Index tiles = divide_up(space_.rows, kRows), at = task % strips_;
    strip.batch = task / strips_, strip.first_tile = tiles * at / strips_;
    strip.tiles = tiles * (at + 1) / strips_ - strip.first_tile;
    strip.length =
        has_lengths_ ? most(0, least(*lengths_.at<int32_t>(space_, strip.batch), space_.columns)) : space_.columns;
    state.machine.select_batch(strip.batch);
    state.keys.select(keys_.at(space_, strip.batch)), state.values.select(values_.at(space_, strip.batch));
    for (Index tile = 0; tile < strip.tiles; tile++) find_ends(strip, tile, state.ends);
    score(strip, 0, strip.tiles, state);
    for (Index tile = 0; tile < strip.tiles; tile++) {
      while (!exponentiate(strip, tile, state)) score(strip, tile, tile + 1, state);
    }
    mix(strip, state);
  }

  void find_ends(Queries& strip, Index tile, KnownEnd* known) const {
    const Rows rows = rows_of(strip, tile);
    Index* own = strip.own_ends[tile];
    strip.ends[tile] = 0;
    for (int r = 0; r < rows.count; r++) {
      own[r] = r && (mask_ < 0 || !program_.inputs[mask_].row) ? own[0] : unmasked(strip, rows.first + r, known);
      strip.ends[tile] = most(strip.ends[tile], own[r]);
    }
  }

  // One past the last key that the mask leaves to a query.
  Index unmasked(const Queries& strip, Index row, KnownEnd* known) const {
    if (mask_ < 0 || program_.inputs[mask_].column != 1) return strip.length;
    const Operand& mask = program_.inputs[mask_];
    auto end_of = [&](const auto* matrix, auto removes) INLINED {
      if (known[row].mask != matrix || known[row].length != strip.length) {
        known[row] = {matrix, strip.length, trimmed(matrix + row * mask.row, strip.length, removes)};
      }
      return known[row].end;
    };
    if (mask.type == xla::kPred) return end_of(mask.at<uint8_t>(space_, strip.batch), [](auto x) { return x == 0; });
    return end_of(mask.at(space_, strip.batch), [](auto x) { return x <= kRemoving; });
  }

  template <class T, class Removes>
  static INLINE Index trimmed(const T* mask, Index end, Removes removes) {
    while (end >= 64 && __builtin_reduce_and(removes(load<Lanes<T, 64>>(mask + end - 64)))) end -= 64;
    while (end >= kLanes && __builtin_reduce_and(removes(load<Lanes<T, kLanes>>(mask + end - kLanes)))) end -= kLanes;
    while (end && removes(mask[end - 1])) end--;
    return end;
  }

  void score(const Queries& strip, Index first_tile, Index tile_end, State& state) const {
    Index end = 0;
    for (Index tile = first_tile; tile < tile_end; tile++) end = most(end, strip.ends[tile]);
    const float* queries = queries_.at(space_, strip.batch);
    Packed& keys = state.keys;
    // A lone tile uses each key once, so its panels need never leave the L1 cache.
    bool is_kept = space_.rows > kRows;
    Index block = round_up(divide_up(kBlockKeyFloats, depth_), kWidth), pitch = depth_ * kPanel;
    for (Index key = 0; key < end; key += block) {
      float* panels = keys.panels + is_kept * key * depth_;
      if (key >= keys.count) {
        Index count = least(block, space_.columns - key);
        pack(keys.source + key * keys_.column, depth_, keys_.row, count, keys_.column, panels, pitch);
        if (is_kept) keys.count = key + count;
      }
      const char* next = reinterpret_cast<const char*>(panels + is_kept * block * depth_);
      Index step = divide_up(64, tile_end - first_tile);
      for (Index tile = first_tile; tile < tile_end; tile++, next += depth_ * step) {
        if (key >= strip.ends[tile]) continue;
        Rows rows = rows_of(strip, tile);
        Segment segment = segment_of(queries, queries_.row, rows, depth_);
        state.machine.select_rows(rows);
        Index columns = least(least(block, space_.columns - key), round_up(strip.ends[tile] - key, kLanes));
        multiply(rows.count, {.segments = &segment,
                              .end = &segment + 1,
                              .panels = {panels, pitch},
                              .columns = columns,
                              .prefetch = {next, pitch * 4, step},
                              .sums = state.sums,
                              .is_first = true,
                              .machine = &state.machine,
                              .column = key,
                              .result = state.scores + tile * kRows * pitch_ + key,
                              .pitch = pitch_});
      }
    }
  }

  // Turns a tile's scores into weights that are not yet divided by their sum. False if the skipped keys would count.
  bool exponentiate(Queries& strip, Index tile, State& state) const {
    Index room = round_up(strip.ends[tile], kWideLanes), *ends = strip.own_ends[tile];
    int count = rows_of(strip, tile).count;
    float *scores = state.scores + tile * kRows * pitch_, peaks[kRows];
    bool has_all = true;
    auto larger = [](auto a, auto b) INLINED { return a > b ? a : b; };  // A NaN shows in its own weight.
    for (int r = 0; r < count; r++) {
      float* row = scores + r * pitch_;
      for (Index at = ends[r] / kLanes * kLanes; at < room; at += kLanes) {
        store(row + at, first_lanes(ends[r] - at) ? load(row + at) : Vector(-kInfinity));
      }
      Wide peak = -kInfinity;
      for (Index at = 0; at < room; at += kWideLanes) peak = larger(load<Wide>(row + at), peak);
      peaks[r] = fold_lanes<kWideLanes>(peak, larger);
      if (ends[r] < strip.length && peaks[r] < kFarAboveMasks) ends[r] = strip.length, has_all = false;
    }
    if (!has_all) return strip.ends[tile] = strip.length, false;
    for (int r = 0; r < count; r++) {
      float* row = scores + r * pitch_;
      bool is_empty = empty_is_zero_ && peaks[r] == -kInfinity;
      Wide peak = is_empty ? 0 : peaks[r], total = 0;
      for (Index at = 0; at < room; at += kWideLanes) {
        Wide weight = exp_below_overflow(load<Wide>(row + at) - peak);
        store(row + at, weight);
        total += weight;
      }
      strip.totals[tile][r] =
          is_empty || !ends[r] ? 1 : fold_lanes<kWideLanes>(total, [](auto a, auto b) INLINED { return a + b; });
    }
    return true;
  }

  // One block of keys, from `start`. A lone tile has no use for those before it.
  Panels values_between(Index start, Index end, Packed& values) const {
    bool is_kept = space_.rows > kRows;
    Panels panels{values.panels + is_kept * start * round_up(width_, kPanel),
                  least(kMixedKeys, space_.columns) * kPanel};
    if (Index done = most(start, values.count); done < end) {
      pack(values.source + done * values_.row, end - done, values_.row, width_, values_.column,
           const_cast<float*>(panels.from(done - start, 0).data), panels.pitch);
      if (is_kept) values.count = end;
    }
    return panels;
  }

  void mix(const Queries& strip, State& state) const {
    Index end = 1, across = divide_up(width_, kWidth);
    for (Index tile = 0; tile < strip.tiles; tile++) end = most(end, strip.ends[tile]);
    float* result = result_.at(space_, strip.batch);
    for (Index start = 0; start < end; start += kMixedKeys) {
      const Panels values = values_between(start, least(start + kMixedKeys, end), state.values);
      const char* next = reinterpret_cast<const char*>(values.data + kMixedKeys * round_up(width_, kPanel));
      Index step = start + kMixedKeys < state.values.count ? divide_up(64, strip.tiles) : 0;
      for (Index tile = 0; tile < strip.tiles; tile++, next += kMixedKeys * step) {
        Index length = least(kMixedKeys, strip.ends[tile] - start);
        if (start && length <= 0) continue;
        Rows rows = rows_of(strip, tile);
        for (Index at = 0; at < width_; at += kWidth)
          prefetch_tile<true>(result + rows.first * result_.row + at, result_.row);
        Tile* sums = state.sums + tile * across;
        Segment segment = segment_of(state.scores + start, pitch_, {tile * kRows, rows.count}, length);
        multiply(rows.count,
                 {&segment, &segment + 1, values, width_, {next, values.pitch * 4, step}, sums, start == 0});
        for (int r = 0; r < rows.count && start + length == strip.ends[tile]; r++) {
          float* to = result + (rows.first + r) * result_.row;
          Bits is_nan = 0;
          for (Index at = 0; at < width_; at += kLanes) {
            Vector mixed = load(sums[at / kWidth].values[r] + at % kWidth) / strip.totals[tile][r];
            store_first(to + at, mixed, width_ - at);
            is_nan |= mixed != mixed;
          }
          if (strip.own_ends[tile][r] < strip.ends[tile] && __builtin_reduce_or(is_nan)) {
            mix_alone(state.scores + (tile * kRows + r) * pitch_, strip.own_ends[tile][r], strip.totals[tile][r],
                      state.values.source, to);
          }
        }
      }
    }
  }

  // The same sums, without the values that only the tile's other queries see. Zero times one of those may be NaN.
  OUTLINED void mix_alone(const float* weights, Index end, float total, const float* values, float* to) const {
    for (Index at = 0; at < width_; at++, values += values_.column) {
      float sum = 0;
      for (Index start = 0; start < end; start += kMixedKeys) {
        float part = 0;
        for (Index key = start; key < least(start + kMixedKeys, end); key++) {
          part = multiply_add(weights[key], values[key * values_.row], part);
        }
        sum += part;
      }
      to[at] = sum / total;
    }
  }

  static constexpr Index kMixedKeys = 256, kBlockKeyFloats = 4 << 10;

  const Space space_;
  const Index depth_, width_;  // Of a key, and of a value.
  const bool has_lengths_;
  const bool empty_is_zero_;  // Whether a query whose scores are all -inf gives zeros, and not NaN.
  const Index mask_;          // Which of the program's inputs, or -1.
  const Operand queries_;
  const Parts keys_, values_;
  const Operand lengths_;
  const Program program_;
  const Operand result_;
  Index strips_, pitch_;
};

inline void attention(Call& call) { Attention{call}; }
