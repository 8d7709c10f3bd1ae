// The codebooks of GGUF's lattice formats.
#pragma once

#include "core/tensor.h"

namespace sardonyx::ops {

enum class Codebook : uint8_t { IQ1S, IQ2XXS, IQ2XS, IQ2S, IQ3XXS, IQ3S };

// int8[entries, weights per entry]
Tensor codebook(Codebook which);

}  // namespace sardonyx::ops
