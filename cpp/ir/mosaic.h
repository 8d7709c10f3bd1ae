// Concatenation along several axes at once.
#pragma once

#include "ir/value.h"

namespace sardonyx::ir {

struct MosaicPiece {
  Value value;
  Dims corner;  // where its first element goes
};

// The pieces have one dtype and must cover a box without overlap, the last one reaching its far corner.
Value mosaic(const std::vector<MosaicPiece>& pieces);

}  // namespace sardonyx::ir
