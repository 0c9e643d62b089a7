// The entry point for libFuzzer. docs/topology.md tells how to run it.
#include "comm/topology/file_fuzz.h"

// Weak, since the test program holds every such entry.
extern "C" [[gnu::weak]] int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t length) {
  plait::comm::hardware::accepted_machines({reinterpret_cast<const char*>(bytes), length});
  return 0;
}
