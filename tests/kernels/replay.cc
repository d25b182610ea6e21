// Runs the kernels with no XLA, on calls that arrive on standard input, so that any build of them can be tested.
// Each array has an allocation of its own, whose ends a sanitizer watches. replaying.py writes the calls.
#include <pthread.h>
#include <stdio.h>

#include "library.cc"

static Index threads, helper_count;
static pthread_t helpers[Job::kMostWorkers];
static void* allocations[256];
static int allocation_count;

template <class T>
static T* allocate(Index count) {
  return static_cast<T*>(allocations[allocation_count++] = calloc(count, sizeof(T)));
}

template <class T>
static T* receive(Index count) {
  T* items = allocate<T>(count);
  if (Index(fread(items, sizeof(T), count, stdin)) != count) exit(1);
  return items;
}

static Index number() {
  Index found;
  if (fread(&found, sizeof found, 1, stdin) != 1) exit(0);
  return found;
}

static xla::Error* schedule(xla::Schedule* request) {
  auto run = [](void* copy) -> void* {
    static_cast<xla::Schedule*>(copy)->task(static_cast<xla::Schedule*>(copy)->data);
    return free(copy), nullptr;
  };
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  pthread_create(helpers + helper_count++, nullptr, run, memcpy(malloc(sizeof *request), request, sizeof *request));
  pthread_mutex_unlock(&lock);
  return nullptr;
}

static xla::Buffers buffers() {
  Index count = number();
  xla::Buffers all{{}, count, allocate<int>(count), allocate<xla::Buffer*>(count)};
  for (Index at = 0; at < count; at++) {
    xla::Buffer& buffer = *(all.items[at] = allocate<xla::Buffer>(1));
    all.kinds[at] = xla::kBufferArgument;
    buffer.type = xla::DataType(number()), buffer.rank = 1, buffer.sizes = receive<int64_t>(1);
    buffer.data = receive<char>(*buffer.sizes * bytes_of(buffer.type));
  }
  return all;
}

static xla::Attributes attributes() {
  Index count = number();
  xla::Attributes all{{}, count, allocate<int>(count), allocate<xla::Name*>(count), allocate<xla::Array*>(count)};
  for (Index at = 0; at < count; at++) {
    all.kinds[at] = xla::kArrayAttribute;
    size_t length = number();
    *(all.names[at] = allocate<xla::Name>(1)) = {receive<char>(length), length};
    length = number();
    *(all.items[at] = allocate<xla::Array>(1)) = {xla::kS64, length, receive<Index>(length)};
  }
  return all;
}

int main() {
  decltype(&callmodule_product) handlers[] = {callmodule_attention,     callmodule_convolution, callmodule_depthwise,
                                              callmodule_normalization, callmodule_pooling,     callmodule_product};
  xla::Api api{};
  api.new_error = [](xla::NewError* error) { return (xla::Error*)error->message; };
  api.count_threads = [](xla::CountThreads* request) -> xla::Error* { return *request->count = threads, nullptr; };
  api.schedule = schedule;
  while (true) {
    auto handler = handlers[number()];
    threads = number();
    xla::Frame frame{{}, &api, nullptr, 0, buffers(), buffers(), attributes()};
    Index has_failed = handler(&frame) != nullptr;
    while (helper_count) pthread_join(helpers[--helper_count], nullptr);
    fwrite(&has_failed, sizeof has_failed, 1, stdout);
    fwrite(frame.results.items[0]->data, sizeof(float), *frame.results.items[0]->sizes, stdout);
    fflush(stdout);
    while (allocation_count) free(allocations[--allocation_count]);
  }
}
