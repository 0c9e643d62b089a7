// Two ranks, here threads, pass numbers round a ring from inside a kernel. The same source compiles
// for CPU threads, for CUDA (nvcc -x cu) and for HIP (hipcc), where it takes two GPUs.
#include <plait/device.h>
#include <plait/kernel.h>

#include <cstdio>
#include <cstdlib>
#include <future>
#include <vector>

constexpr int kRanks = 2;
constexpr int kBlocks = 2;
constexpr int kThreads = PLAIT_ON_GPU ? 128 : 2;
constexpr int kCount = 1000;  // For each block.
constexpr int kTimeoutMs = 60'000;

// The window holds what arrives, and after that what leaves. Each block has its own signal.
PLAIT_KERNEL void pass_on(plait_kernel_handle_t handle) {
  const plait::kernel::Window window(handle);
  const plait::kernel::Block block;
  const int next = (window.rank() + 1) % window.ranks();
  const int before = (window.rank() + window.ranks() - 1) % window.ranks();
  const size_t bytes = kCount * sizeof(int);
  const size_t offset = block.index() * bytes;

  int* const leaving = window.local<int>(block.blocks() * bytes + offset);
  for (int i = block.rank(); i < kCount; i += block.size()) {
    leaving[i] = window.rank() + i;
  }
  window.put_signal(block, leaving, bytes, next, offset, block.index());
  if (window.wait_signal(block, before, block.index(), 1) != PLAIT_SUCCESS) {
    return;  // The host gets the reason.
  }
  int* const arrived = window.local<int>(offset);
  for (int i = block.rank(); i < kCount; i += block.size()) {
    arrived[i] *= 2;
  }
}

void check(plait_status_t status) {
  if (status != PLAIT_SUCCESS) {
    std::fprintf(stderr, "%s\n", plait_last_error());
    std::_Exit(1);
  }
}

// clang-format off
#if !PLAIT_ON_GPU
constexpr char kAdaptor[] = "host";
bool run(const plait_kernel_handle_t& handle, int /*gpu*/) {
  plait::kernel::launch(kBlocks, kThreads, pass_on, handle);
  return true;
}
#elif defined(__CUDACC__)
constexpr char kAdaptor[] = "cuda";
bool run(const plait_kernel_handle_t& handle, int gpu) {
  cudaSetDevice(gpu);
  pass_on<<<kBlocks, kThreads>>>(handle);
  return cudaDeviceSynchronize() == cudaSuccess;
}
#else
constexpr char kAdaptor[] = "hip";
bool run(const plait_kernel_handle_t& handle, int gpu) {
  static_cast<void>(hipSetDevice(gpu));
  pass_on<<<kBlocks, kThreads>>>(handle);
  return hipDeviceSynchronize() == hipSuccess;
}
#endif
// clang-format on

bool run_rank(const char* id, int rank) {
  std::vector<int> got(kBlocks * kCount);
  const size_t bytes = got.size() * sizeof(int);
  plait_device_t device = nullptr;
  plait_comm_t comm = nullptr;
  plait_window_t window = 0;
  plait_kernel_handle_t handle;
  void* memory = nullptr;
  check(plait_device_open(&device, kAdaptor, PLAIT_ON_GPU ? rank : 0));
  check(plait_comm_init_on(&comm, kRanks, id, rank, kTimeoutMs, device));
  check(plait_window_alloc(comm, 2 * bytes, &memory, &window));
  check(plait_kernel_open(window, PLAIT_KERNEL_LAYOUT, &handle));

  const bool has_run = run(handle, rank);
  check(plait_kernel_error(&handle));
  check(plait_device_copy(device, got.data(), memory, bytes, PLAIT_TO_HOST));

  check(plait_kernel_close(&handle));
  check(plait_window_free(window));
  check(plait_comm_destroy(comm));
  check(plait_device_close(device));
  return has_run && got.back() == 2 * (1 - rank + kCount - 1);
}

int main() {
  char id[PLAIT_UNIQUE_ID_BYTES];
  check(plait_unique_id_create(id, PLAIT_REACH_THIS_HOST, kTimeoutMs));
  auto other = std::async(std::launch::async, run_rank, id, 1);
  const bool right = run_rank(id, 0) && other.get();
  std::puts(right ? "Both kernels got the right numbers." : "A number is wrong.");
  return right ? 0 : 1;
}
