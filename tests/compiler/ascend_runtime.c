// Stands in for CANN's libruntime.so. It writes down what it is asked, and runs nothing.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef struct {
  uint32_t magic, version;
  const void* data;
  uint64_t length;
} Binary;

char calls[4096];
int launch_status;

#define NOTE(...) snprintf(calls + strlen(calls), sizeof calls - strlen(calls), __VA_ARGS__)

int rtGetSocVersion(char* name, uint32_t room) { return snprintf(name, room, "Ascend910B3") < 0; }

int rtGetAiCoreCount(uint32_t* count) {
  *count = 20;
  return 0;
}

int rtDevBinaryRegister(const Binary* binary, void** handle) {
  *handle = (void*)binary->data;
  NOTE("binary %x %.*s\n", binary->magic, (int)binary->length, (const char*)binary->data);
  return 0;
}

int rtFunctionRegister(void* handle, const void* stub, const char* stub_name, const void* name,
                       uint32_t mode) {
  NOTE("function %s %p\n", (const char*)name, stub);
  return strcmp(handle, name) != 0 || stub_name == NULL || mode != 0;
}

int rtKernelLaunch(const void* stub, uint32_t blocks, void* words, uint32_t bytes, void* unused,
                   void* stream) {
  NOTE("launch %p %u", stub, blocks);
  for (uint32_t word = 0; word < bytes / 8; ++word) {
    NOTE(" %lld", ((const long long*)words)[word]);
  }
  NOTE("\n");
  return unused != NULL || stream != NULL ? 1 : launch_status;
}
