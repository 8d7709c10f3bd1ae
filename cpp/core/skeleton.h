// A serialized ModelProto without its weights, found by walking protobuf's wire format.
#pragma once

#include <string>

#include "core/byte_source.h"

namespace sardonyx {

// The model, with the data of each large tensor replaced by an external-data reference whose location is
// "#": an offset and a length in `model` itself. ModelError for bytes that are malformed or cut short.
std::string model_skeleton(const ByteSource& model);

}  // namespace sardonyx
