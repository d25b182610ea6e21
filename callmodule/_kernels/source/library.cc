// The handlers that XLA calls. This is the only file that is compiled, once for each instruction set.
#include "attention.h"
#include "channelwise.h"
#include "convolution.h"
#include "normalization.h"
#include "product.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

static xla::Error* handle(const xla::Frame& frame, void (*kernel)(Call&)) {
  if (frame.extension && frame.extension->type == xla::kMetadataExtension) {
    // jaxlib refuses to start if a handler states a newer version than its own.
    xla::Metadata& metadata = *reinterpret_cast<xla::MetadataRequest*>(frame.extension)->metadata;
    metadata.version = {{sizeof(xla::Version), nullptr}, 0, 1};
    metadata.traits = 0;
    return nullptr;
  }
  Call call(frame);
  kernel(call);
  xla::NewError error{{sizeof error, nullptr}, call.problem, xla::kInvalidArgument};
  return call.problem ? frame.api->new_error(&error) : nullptr;
}

EXPORTED xla::Error* callmodule_attention(const xla::Frame* frame) { return handle(*frame, attention); }
EXPORTED xla::Error* callmodule_convolution(const xla::Frame* frame) { return handle(*frame, convolution); }
EXPORTED xla::Error* callmodule_depthwise(const xla::Frame* frame) { return handle(*frame, depthwise); }
EXPORTED xla::Error* callmodule_normalization(const xla::Frame* frame) { return handle(*frame, normalization); }
EXPORTED xla::Error* callmodule_pooling(const xla::Frame* frame) { return handle(*frame, pooling); }
EXPORTED xla::Error* callmodule_product(const xla::Frame* frame) { return handle(*frame, product); }

// For measuring a core's peak. It gives how many multiply-adds it did.
EXPORTED Index callmodule_spin(Index rounds) {
  constexpr int R = kRows, W = kVectors;
  Vector x[R][W], factor = 1.0f / rounds;
  EACH_VECTOR x[r][v] = r * W + v;
  for (Index round = 0; round < rounds; round++) EACH_VECTOR x[r][v] = multiply_add(factor, factor, x[r][v]);
  volatile Vector kept;
  EACH_VECTOR kept = x[r][v];
  (void)kept;
  return rounds * kRows * kWidth;
}
