// 3 x 3 convolution with fewer multiplications. The weights are transformed while it runs, from the panels
// that the direct algorithm reads: stored, they would be four times as large and bound by memory.
#pragma once

#include "targets/cpu/conv/algorithms.h"
#include "targets/cpu/conv/winograd_guard.h"

namespace sardonyx::cpu {

// The side of an output tile, 2 or 4, that costs least; or 0 if the direct algorithm does. By shape alone.
int winograd_tile(const Geometry& geometry, const FactorTypes& types);

size_t winograd_shared_bytes(const Geometry& geometry, int tile, const Panels& weights, int threads);

std::optional<TileCheck> winograd_check(const WinogradGuard& guard, int64_t channels);

// `zeros` is as long as a pixel. Returns the pixels of the tiles that failed the check, which are not
// computed.
std::vector<PixelRun> convolve_winograd(const Geometry& geometry, int tile, const TileCheck& check,
                                        const std::byte* zeros, const FactorTypes& types,
                                        const Panels& weights, const Output& output, std::byte* shared,
                                        Stream& stream);

}  // namespace sardonyx::cpu
