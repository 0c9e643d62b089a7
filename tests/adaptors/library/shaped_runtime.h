// Lets the clique use the runtime, shaped like CUDA's, whose names begin with RUNTIME.
#pragma once

#include "adaptors/library/clique.h"

#define OF_RUNTIME(name) JOIN(RUNTIME, name)

#ifndef HAS_HEADER
int OF_RUNTIME(GetDevice)(int* device);
int OF_RUNTIME(LaunchHostFunc)(void* stream, void (*function)(void*), void* argument);
int OF_RUNTIME(MemcpyAsync)(void* to, const void* from, size_t bytes, int kind, void* stream);
#endif

int runtime_device(int* device) { return OF_RUNTIME(GetDevice)(device); }

int runtime_call(void* stream, void (*function)(void*), void* argument) {
  return OF_RUNTIME(LaunchHostFunc)(stream, function, argument);
}

int runtime_copy(void* stream, void* to, const void* from, size_t bytes, int to_device) {
  return OF_RUNTIME(MemcpyAsync)(to, from, bytes, to_device ? 1 : 2, stream);
}
