// Appending in place, for key/value caches.
//
// Where a result is an input with more joined to it, the result is stored with the axis that grew outermost,
// in a buffer with room to spare. When it comes back as that input, and no other run has taken the stretch
// behind it, only the new part is written. Otherwise it is copied, so no tensor that a user holds changes.
//
// A result that is an input with parts replaced is treated alike, but takes the input's memory only if the
// caller has donated it.
#pragma once

#include "runtime/plan.h"

namespace sardonyx::runtime {

// Finds such results among the plan's exports. With `apply`, changes their layout, and leaves the old part
// of each to the executor. Says whether there were any. The plan's Builder is current.
bool plan_appending(Plan& plan, bool apply);

// Marks the first `used` bytes of a fresh buffer as taken, and the rest as spare.
std::shared_ptr<Buffer> with_spare_room(std::shared_ptr<Buffer> buffer, size_t used);
bool has_spare_room(const std::shared_ptr<Buffer>& buffer);
std::shared_ptr<Buffer> without_spare_room(const std::shared_ptr<Buffer>& buffer);  // which it must have
// The same tensor, for one run to feed. It may overwrite the elements, and give them back as a result.
Tensor donated(Tensor tensor);
// Takes the room for `tensor` to grow along `axis` to `bytes` in all, or to be overwritten if that is its
// size. False if the room is not free.
bool claim_growth(const Tensor& tensor, int axis, size_t bytes);

// The tensor of this shape that is stored from the buffer's start with `axis` outermost.
Tensor grown_view(std::shared_ptr<Buffer> buffer, DType dtype, Shape shape, int axis);

}  // namespace sardonyx::runtime
