// Tells AddressSanitizer which parts of an allocation are out of bounds. Other builds compile it to nothing.
#pragma once

#include <cstddef>

#if defined(__SANITIZE_ADDRESS__)
#define SARDONYX_ADDRESS_SANITIZER
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define SARDONYX_ADDRESS_SANITIZER
#endif
#endif

#ifdef SARDONYX_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

namespace sardonyx {

#ifdef SARDONYX_ADDRESS_SANITIZER
constexpr bool kPoisons = true;
inline void poison(const void* data, size_t bytes) { __asan_poison_memory_region(data, bytes); }
inline void unpoison(const void* data, size_t bytes) { __asan_unpoison_memory_region(data, bytes); }
#else
constexpr bool kPoisons = false;
inline void poison(const void*, size_t) {}
inline void unpoison(const void*, size_t) {}
#endif

}  // namespace sardonyx
