#pragma once

#include <cstddef>

namespace plait {

/// Whether all the bytes lie in mappings whose access, as /proc/self/maps writes it, matches
/// `pattern`: "rw-p" for private, writable ones, or "*s" for any that are shared.
bool is_mapped_as(const void* memory, size_t bytes, const char* pattern);

}  // namespace plait
