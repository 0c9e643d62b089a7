// Stands in for NVRTC and hiprtc. It checks what it is asked, but the runtimes have the kernels.
#include <stdlib.h>
#include <string.h>

static const char kImage[] = "\177ELF";
static const char kLog[] = "the stand-in refuses these options";

static int create(void** program, const char* text, int headers) {
  *program = (void*)kImage;
  const int is_whole = strstr(text, "struct Formula {") && strstr(text, "plait_reduce(") &&
                       (strstr(text, "plait_wait(") || strstr(text, "plait_all_reduce_kernel(")) &&
                       !strstr(text, "\n#include");
  return is_whole && headers == 0 && !getenv("STAND_IN_NO_COMPILER") ? 0 : 3;
}

static int has(int count, const char* const* options, const char* option) {
  while (count > 0 && strcmp(options[count - 1], option) != 0) {
    --count;
  }
  return count > 0;
}

#define DEFINE_OUTPUT(function, text)                            \
  int function##Size(void* program, size_t* size) {              \
    return *size = sizeof(text), program != kImage;              \
  }                                                              \
  int function(void* program, char* bytes) {                     \
    return memcpy(bytes, text, sizeof(text)), program != kImage; \
  }

#define DEFINE_COMPILER(prefix, Code, is_right)                                              \
  int prefix##CreateProgram(void** program, const char* text, const char* name, int headers, \
                            const char* const* contents, const char* const* names) {         \
    return name && !contents && !names ? create(program, text, headers) : 3;                 \
  }                                                                                          \
  int prefix##DestroyProgram(void** program) { return *program != kImage; }                  \
  int prefix##CompileProgram(void* program, int count, const char* const* options) {         \
    return program == kImage && (is_right) ? 0 : 6;                                          \
  }                                                                                          \
  DEFINE_OUTPUT(prefix##GetProgramLog, kLog)                                                 \
  DEFINE_OUTPUT(prefix##Get##Code, kImage)

DEFINE_COMPILER(nvrtc, CUBIN,
                has(count, options, "--gpu-architecture=sm_90") &&
                    has(count, options, "--fmad=false"))
DEFINE_COMPILER(hiprtc, Code, has(count, options, "-ffp-contract=off"))
