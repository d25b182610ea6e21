// A handler's operands and attributes, checked as they are read. After a failed check, nothing may be computed.
#pragma once

#include <string.h>
#include <sys/mman.h>

#include "vector.h"
#include "xla.h"

constexpr int kMostAxes = 8;
// No size, stride or count is larger, so the product of two is caught before it wraps around.
constexpr Index kLargest = Index(1) << 40;

struct Numbers {
  const Index* items = nullptr;
  Index count = 0;

  Index operator[](Index at) const { return items[at]; }
};

// What a kernel runs over: some batch axes, and then rows and columns.
struct Space {
  int batch_axes = 0;
  Index batch_sizes[kMostAxes], batches = 1, rows = 1, columns = 1;
};

inline int bytes_of(xla::DataType type) {
  return type == xla::kPred || type == xla::kS8 || type == xla::kU8 ? 1
         : type == xla::kBF16 || type == xla::kF16                  ? 2
                                                                    : 4;
}

// An array with a stride for each axis of a Space. The strides count elements, and may be 0.
struct Operand {
  void *data = nullptr, *end = nullptr;  // The end is that of the whole array.
  xla::DataType type = xla::kF32;
  Index batch_strides[kMostAxes], row = 0, column = 0;

  Index offset(const Space& space, Index batch) const {
    Index sum = 0;
    for (int axis = space.batch_axes; axis-- && batch; batch /= space.batch_sizes[axis]) {
      sum += batch % space.batch_sizes[axis] * batch_strides[axis];
    }
    return sum;
  }

  void advance(Index elements) { data = static_cast<char*>(data) + elements * bytes_of(type); }

  template <class T = float>
  T* at(const Space& space, Index batch) const {
    return static_cast<T*>(data) + offset(space, batch);
  }
};

inline Index elements_of(const xla::Buffer& buffer) {
  Index count = 1;
  for (Index axis = 0; axis < buffer.rank; axis++) count *= buffer.sizes[axis];
  return count;
}

// Large temporaries are new memory in every call, and a fault for each small page can take a tenth of the time.
inline void ask_for_huge_pages([[maybe_unused]] const xla::Buffer& buffer) {
#ifdef MADV_HUGEPAGE
  constexpr Index kHugePage = 2 << 20;
  Index start = Index(buffer.data), end = (start + elements_of(buffer) * 4) / kHugePage * kHugePage;
  start = round_up(start, kHugePage);
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
}

class Call {
 public:
  explicit Call(const xla::Frame& frame) : frame(frame), views_(numbers("views")) {
    require(frame.results.count == 1, "a kernel has one result");
  }

  const xla::Frame& frame;
  const char* problem = nullptr;

  // Whether this and all earlier checks hold.
  bool require(bool holds, const char* rule) {
    if (!holds && !problem) problem = rule;
    return !problem;
  }

  // An attribute. If it is missing, it is empty.
  Numbers numbers(const char* name) {
    const xla::Attributes& all = frame.attributes;
    for (Index at = 0; at < all.count; at++) {
      if (all.names[at]->length != strlen(name) || memcmp(all.names[at]->text, name, strlen(name))) continue;
      bool is_array = all.kinds[at] == xla::kArrayAttribute && all.items[at]->type == xla::kS64;
      if (!require(is_array, "an attribute is not an array of i64")) break;
      Numbers found{static_cast<const Index*>(all.items[at]->data), Index(all.items[at]->count)};
      for (Index i = 0; i < found.count; i++)
        require(-kLargest < found[i] && found[i] < kLargest, "a number is too large");
      return problem ? Numbers{} : found;
    }
    return {};
  }

  // An attribute of exactly so many numbers, none below `lowest`.
  bool read(const char* name, Index* to, Index count, Index lowest) {
    Numbers found = numbers(name);
    require(found.count == count, "an attribute is missing, or has the wrong length");
    for (Index at = 0; at < count; at++) {
      to[at] = !problem && require(found[at] >= lowest, "a size or a step is too small") ? found[at] : 1;
    }
    return !problem;
  }

  Index number(const char* name, Index lowest) {
    Index found;
    read(name, &found, 1, lowest);
    return found;
  }

  Index times(Index a, Index b) {
    Index product;
    return require(!__builtin_mul_overflow(a, b, &product) && product < kLargest, "a size is too large") ? product : 1;
  }

  Space space() {
    Space space;
    Index sizes[kMostAxes + 2], rank = numbers("sizes").count;
    if (!require(2 <= rank && rank <= kMostAxes + 2, "`sizes` has too few axes or too many")) return space;
    if (!read("sizes", sizes, rank, 1)) return space;
    for (; space.batch_axes < rank - 2; space.batch_axes++) {
      space.batches = times(space.batches, space.batch_sizes[space.batch_axes] = sizes[space.batch_axes]);
    }
    space.rows = sizes[rank - 2], space.columns = sizes[rank - 1];
    times(times(space.batches, space.rows), space.columns);
    return space;
  }

  bool has_operands() const { return !problem && taken_ < frame.arguments.count; }

  // The next operand, which has the space's batch axes and these two. It may be read `beyond` elements further on.
  Operand any_operand(const Space& space, Index rows, Index columns, Index beyond = 0) {
    if (!require(has_operands(), "an operand is missing")) return {};
    return view(frame.arguments, taken_++, space, rows, columns, beyond);
  }

  Operand operand(const Space& space, Index rows, Index columns, Index beyond = 0, xla::DataType type = xla::kF32) {
    Operand found = any_operand(space, rows, columns, beyond);
    require(found.type == type, "an operand has the wrong type");
    return found;
  }

  // After all the operands.
  Operand result(const Space& space, Index columns, xla::DataType type = xla::kF32) {
    if (!require(taken_ == frame.arguments.count, "there are too many operands")) return {};
    Operand found = view(frame.results, 0, space, space.rows, columns, 0);
    require(found.type == type, "the result has the wrong type");
    require_adjacent(found, columns);
    if (!problem) ask_for_huge_pages(*frame.results.items[0]);
    return found;
  }

  void require_adjacent(const Operand& operand, Index columns) {
    require(operand.column == 1 || columns == 1, "an operand's columns must be adjacent");
  }

 private:
  // `views` has an offset and the strides for each operand in turn, and then for the result.
  Operand view(const xla::Buffers& buffers, Index at, const Space& space, Index rows, Index columns, Index beyond) {
    Operand found;
    Index length = space.batch_axes + 3;
    require(buffers.kinds[at] == xla::kBufferArgument, "an operand is not an array");
    if (!require(read_ + length <= views_.count, "`views` is too short")) return found;
    const xla::Buffer& buffer = *buffers.items[at];
    const Index* view = views_.items + (read_ += length) - length;
    Index last = view[0] + beyond;
    for (Index i = 0; i < length; i++) require(view[i] >= 0, "an offset or a stride is negative");
    for (int axis = 0; axis < space.batch_axes; axis++) {
      last += times(space.batch_sizes[axis] - 1, found.batch_strides[axis] = view[1 + axis]);
    }
    last += times(rows - 1, found.row = view[length - 2]) + times(columns - 1, found.column = view[length - 1]);
    if (!require(last < elements_of(buffer), "a view does not fit in its array")) return found;
    found.type = buffer.type;
    found.end = static_cast<char*>(buffer.data) + elements_of(buffer) * bytes_of(buffer.type);
    found.data = static_cast<char*>(buffer.data) + view[0] * bytes_of(buffer.type);
    return found;
  }

  Numbers views_;
  Index taken_ = 0, read_ = 0;
};
