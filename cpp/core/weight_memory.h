// Host memory for weights. A decoding step streams through all of them, and on small pages each few
// kilobytes cost a walk of the page tables. So those that are smaller than a huge page share some.
#pragma once

#include "core/buffer.h"

namespace sardonyx {

// As allocate_host.
std::shared_ptr<Buffer> allocate_weights(size_t bytes);

}  // namespace sardonyx
