#pragma once

#include <c10/core/Allocator.h>

#include <cstddef>

namespace plait::memory {

/// Takes large blocks from an arena, because filling fresh pages is several times slower than
/// filling used ones.
c10::Allocator& host_allocator();

/// From now on all CPU tensors come from it. Earlier tensors stay valid. Calling it again changes
/// nothing.
void reuse_host_memory();

/// Gives the arena's idle pages back to the system.
void trim_host_memory();

size_t physical_host_memory();

}  // namespace plait::memory
