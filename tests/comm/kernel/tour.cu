// Usage: tour RANK GPU [ID]. One of two ranks that take the tour on GPUs. Rank 0 prints the id.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "comm/kernel/tour.h"
#include "plait/device.h"

#ifdef __CUDACC__
#define RUNTIME(name) cuda##name
constexpr char kAdaptor[] = "cuda";
#else
#define RUNTIME(name) hip##name
constexpr char kAdaptor[] = "hip";
#endif

constexpr int kRanks = 2;
constexpr int kBlocks = 2;
constexpr int kTimeoutMs = 60'000;

static void insist(bool holds, const char* otherwise) {
  if (!holds) {
    std::fprintf(stderr, "%s\n", otherwise);
    std::_Exit(1);
  }
}

static void check(plait_status_t status) { insist(status == PLAIT_SUCCESS, plait_last_error()); }

static void take_tour(const plait_kernel_handle_t& handle) {
  plait::tour::make_every_call<<<kBlocks, 96>>>(handle);
  const auto launched = RUNTIME(GetLastError)();
  const auto status = launched != RUNTIME(Success) ? launched : RUNTIME(DeviceSynchronize)();
  insist(status == RUNTIME(Success), RUNTIME(GetErrorString)(status));
}

int main(int count, char** arguments) {
  const int rank = std::atoi(arguments[1]);
  char id[PLAIT_UNIQUE_ID_BYTES] = {};
  if (count > 3) {
    std::strncpy(id, arguments[3], sizeof id - 1);
  } else {
    check(plait_unique_id_create(id, PLAIT_REACH_THIS_HOST, kTimeoutMs));
    std::puts(id);
    std::fflush(stdout);
  }
  plait_device_t device = nullptr;
  plait_comm_t comm = nullptr;
  plait_window_t window = 0;
  plait_kernel_handle_t handle;
  void* memory = nullptr;
  check(plait_device_open(&device, kAdaptor, std::atoi(arguments[2])));
  check(plait_comm_init_on(&comm, kRanks, id, rank, kTimeoutMs, device));
  check(plait_window_alloc(comm, plait::tour::window_bytes(kBlocks, kRanks), &memory, &window));
  check(plait_kernel_open(window, PLAIT_KERNEL_LAYOUT, &handle));
#ifdef PLAIT_KERNEL_NCCL
  take_tour(plait::kernel::NcclHandle(window, handle, kTimeoutMs).get());
#else
  take_tour(handle);
#endif
  check(plait_kernel_error(&handle));
  uint64_t line = 0;
  check(plait_device_copy(device, &line, memory, sizeof line, PLAIT_TO_HOST));
  std::printf("The line of tour.h that failed: %d\n", static_cast<int>(line));
  check(plait_barrier(comm, nullptr));
  check(plait_kernel_close(&handle));
  check(plait_window_free(window));
  check(plait_comm_destroy(comm));
  check(plait_device_close(device));
  return line != 0;
}
