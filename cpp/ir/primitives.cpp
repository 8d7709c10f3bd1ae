#include "ir/primitives.h"

namespace sardonyx::ir {
namespace {

std::string name_of(Reduction op) {
  constexpr const char* kNames[] = {"replace", "sum",    "product", "mean",     "max",
                                    "min",     "argmax", "argmin",  "logsumexp"};
  return kNames[static_cast<int>(op)];
}

}  // namespace

std::string Reduce::attributes() const {
  return cat(name_of(op), " axes=", axes, last_of_ties ? " last" : "");
}
std::string Prefix::attributes() const { return cat(name_of(op), exclusive ? " exclusive" : ""); }
std::string Scatter::attributes() const { return name_of(op); }
std::string TopK::attributes() const { return largest ? "largest" : "smallest"; }
std::string Conv::attributes() const {
  return cat("strides=", strides, " dilations=", dilations, " groups=", groups,
             padding ? cat(" padding=", padding) : "");
}
std::string Pool::attributes() const {
  return cat(name_of(op), " kernel=", kernel, " strides=", strides, " dilations=", dilations);
}

}  // namespace sardonyx::ir
