// The kernel that holds a stream, in CUDA, HIP and C. It follows comm/device/kernel.h, and runs on
// one thread.

// NOLINTBEGIN(modernize-*): this is C.
// The word is in the host's memory, so each look crosses the bus. The host raises it at the latest
// when its call times out.
KERNEL void plait_wait(const volatile Bits* word, Bits value) {
  while (*word < value) {
#if defined(__AMDGCN__)
    __builtin_amdgcn_s_sleep(8);
#elif !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 700
    __nanosleep(250);
#endif
  }
  __threadfence_system();
}
// NOLINTEND(modernize-*)
