#include "core/interruption.h"

#include <utility>

namespace sardonyx {
namespace {

// Soon enough for a person; rare enough that taking Python's lock costs nothing.
constexpr std::chrono::milliseconds kCheckInterval(50);

thread_local Interruption* current_interruption = nullptr;

}  // namespace

Interruption::Interruption(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(current_interruption, this)) {}

Interruption::~Interruption() { current_interruption = outer_; }

Interruption* Interruption::current() { return current_interruption; }

void Interruption::notice() {
  if (is_stopped_.load(std::memory_order_acquire)) std::rethrow_exception(reason_);
  if (!check_ || std::this_thread::get_id() != owner_) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_check_) return;
  const bool is_first = next_check_ == std::chrono::steady_clock::time_point();
  next_check_ = now + kCheckInterval;
  if (is_first) return;
  try {
    check_();
  } catch (...) {
    reason_ = std::current_exception();
    is_stopped_.store(true, std::memory_order_release);
    throw;
  }
}

}  // namespace sardonyx
