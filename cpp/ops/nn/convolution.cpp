// Conv.
#include "ops/nn/window.h"

namespace sardonyx::ops {
namespace {

Results convolution(Node& node) {
  const Value x = node.input(0);
  const Value weights = node.input(1);
  const int64_t groups = positive_integer(node, "group", 1);
  const Value y = conv(x, weights, convolution_window(node, x, weights, groups).sliding, groups);
  return cast(add_channel_bias(y, node.optional_input(2)), x.dtype());
}

const Family kConvolutionFamily("", {{"Conv", convolution}});

}  // namespace
}  // namespace sardonyx::ops
