// The part of XLA's foreign function interface that we use. Its layout has not changed since version 0.1.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace xla {

struct Error;
struct Context;

enum DataType : int { kPred = 1, kS8 = 2, kS32 = 4, kS64 = 5, kU8 = 6, kF16 = 10, kF32 = 11, kBF16 = 16 };
constexpr int kBufferArgument = 1, kArrayAttribute = 1, kMetadataExtension = 1, kInvalidArgument = 3;

struct Extension {
  size_t size;
  int type;
  Extension* next;
};

// Most records start with these two fields.
struct Header {
  size_t size;
  Extension* extension;
};

struct Version : Header {
  int major, minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct MetadataRequest {
  Extension extension;
  Metadata* metadata;
};

struct Buffer : Header {
  DataType type;
  void* data;
  int64_t rank;
  int64_t* sizes;
};

struct Buffers : Header {
  int64_t count;
  int* kinds;
  Buffer** items;
};

struct Name {
  const char* text;
  size_t length;
};

struct Array {
  DataType type;
  size_t count;
  void* data;
};

struct Attributes : Header {
  int64_t count;
  int* kinds;
  Name** names;
  Array** items;
};

struct NewError : Header {
  const char* message;
  int code;
};

struct Schedule : Header {
  Context* context;
  void (*task)(void*);
  void* data;
};

struct CountThreads : Header {
  Context* context;
  int64_t* count;
};

struct DropError : Header {
  Error* error;
};

struct Api : Header {
  Version version;
  const void* internal;
  Error* (*new_error)(NewError*);
  void* error_message;
  void (*drop_error)(DropError*);
  void* unused[8];
  Error* (*schedule)(Schedule*);
  Error* (*count_threads)(CountThreads*);
};

struct Frame : Header {
  const Api* api;
  Context* context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

}  // namespace xla
