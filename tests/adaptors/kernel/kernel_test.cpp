// Kernels, and windows on other runtimes' devices.
#include <dlfcn.h>

#include <filesystem>

#include "adaptors/device/stand_ins.h"
#include "comm/equipped.h"
#include "comm/kernel/kernel_rank.h"
#include "comm/kernel/proxy.h"

namespace plait::comm {
namespace {

// The stand-in runs no kernel, and its addresses fault on the host. So the test plays the GPU by
// the host's addresses, and like a GPU does not wake the proxy.
TEST(KernelOnDevices, AGpuGetsItsOwnAddressesAndItsOrdersMoveItsMemory) {
  const Setting runtime("PLAIT_DEVICE_RUNTIME", stand_in_runtime("cuda"));
  job_of({{2, "cuda"}, {1}}, [](Communicator& peers) {
    namespace layout = kernel::layout;
    const int rank = peers.rank();
    const auto window = peers.open_window(16, rank < 2);
    if (rank == 2) {
      for (const int peer : {0, 1}) {
        window->run(Access::wait(peer, 5, 1));
        EXPECT_EQ(reinterpret_cast<uint64_t*>(window->data())[peer], 70 + peer);
      }
      return;
    }
    const auto on_gpu = [](void* memory) {
      void* const library = dlopen(stand_in_runtime("cuda").c_str(), RTLD_NOW);
      void* address = nullptr;
      const auto find = reinterpret_cast<int (*)(void**, void*, unsigned)>(
          dlsym(library, "cudaHostGetDevicePointer"));
      EXPECT_EQ(find(&address, memory, 0), 0);
      EXPECT_NE(address, memory);
      return address;
    };
    const auto proxy = Proxy::open(*window);
    layout::Desk& desk = proxy->tables().desk();
    auto* const routes = reinterpret_cast<layout::Route*>(&desk + 1);
    const int other = 1 - rank;
    EXPECT_EQ(proxy->handle().desk, on_gpu(&desk));
    EXPECT_EQ(proxy->handle().routes, on_gpu(routes));
    EXPECT_EQ(static_cast<void*>(routes[other].data), window->data_of(other));
    EXPECT_EQ(routes[other].outgoing, on_gpu(&window->board_of(other)->counter(rank, 0)));
    EXPECT_EQ(routes[2].incoming, on_gpu(&window->board_of(rank)->counter(2, 0)));
    EXPECT_EQ(routes[2].is_open, on_gpu(proxy->tables().is_open(2)));

    window->run(Access::put_value(70 + rank, rank, 0));
    desk.slots[0].order = {layout::Call::kPutSignal, 2, 5, window->data(), 8, 8UL * rank, 0};
    kernel::platform::add(&desk.tickets, 1);
    kernel::platform::store(&desk.slots[0].turn, 1);
    proxy->check();
  }).expect_success();
}

TEST(KernelOnDevices, OnHipOnlyWindowsAreFineGrained) {
  const Setting runtime("PLAIT_DEVICE_RUNTIME", stand_in_runtime("hip"));
  job_of({{2, "hip"}}, [](Communicator& peers) {
    const auto window = peers.open_window(16, true);
    const Device::Memory ordinary = peers.device()->allocate(16);
    void* const library = dlopen(stand_in_runtime("hip").c_str(), RTLD_NOW);
    EXPECT_EQ(*static_cast<void**>(dlsym(library, "stand_in_fine_grained")), window->data());
    EXPECT_NE(window->data_of(1 - peers.rank()), nullptr);
  }).expect_success();
}

TEST(KernelOnDevices, OnlyTheClusterOfNcclHasANativeWindow) {
  const Setting runtime("PLAIT_DEVICE_RUNTIME", stand_in_runtime("cuda"));
  const Setting file("PLAIT_LIBRARY_FILE", PLAIT_BUILD_DIR "/stand-ins/nccl/libnccl.so");
  const Setting clusters("PLAIT_CLUSTERS", "0,1,1");
  const Setting libraries("PLAIT_LIBRARY", "plait,nccl");
  Job(3, [](SharedStore& store, const Group& group) {
    const KernelRank own(store, group, group.rank > 0 ? "cuda" : "");
    void* communicator = nullptr;
    void* handle = nullptr;
    void* memory = nullptr;
    EXPECT_OK(plait_window_native(own.window, &communicator, &handle));
    EXPECT_EQ(communicator != nullptr, own.rank > 0);
    EXPECT_EQ(handle != nullptr, own.rank > 0);
    expect_refusal(plait_window_native(own.window, &communicator, nullptr), "`handle` is null");
    EXPECT_OK(plait_window_peer(own.window, own.rank == 1 ? 2 : 1, &memory));
    EXPECT_EQ(memory != nullptr, own.rank > 0);
    const int next = (own.rank + 1) % 3;
    uint64_t got = 0;
    EXPECT_OK(plait_put_value(70 + next, own.window, next, 0, nullptr));
    EXPECT_OK(plait_flush(own.window, next, nullptr));
    EXPECT_OK(plait_barrier(own.comm, nullptr));
    if (own.rank > 0) {
      EXPECT_OK(plait_device_copy(own.device, &got, own.memory, sizeof got, PLAIT_TO_HOST));
    }
    EXPECT_EQ(own.rank > 0 ? got : *static_cast<uint64_t*>(own.memory), 70 + own.rank);
  }).expect_success();
}

TEST(KernelOnDevices, OpenClIsRefusedAHandleButCanBeAKernelsPeer) {
  if (!std::filesystem::exists(PLAIT_BUILD_DIR "/src/plait-adaptors/opencl.so")) {
    GTEST_SKIP() << "OpenCL is not installed.";
  }
  Job(2, [](SharedStore& store, const Group& group) {
    constexpr size_t kCount = 1001;
    constexpr size_t kBytes = kCount * sizeof(int32_t);
    KernelRank own(store, group, group.rank == 1 ? "opencl" : "");
    Ints got(kCount);
    if (own.rank == 1) {
      expect_refusal(plait_kernel_open(own.window, PLAIT_KERNEL_LAYOUT, &own.handle),
                     "[kernel_open] Kernels on opencl:0 cannot reach the host's memory");
      EXPECT_OK(plait_wait_signal(own.window, 0, 0, 1, nullptr));
      EXPECT_OK(plait_device_copy(own.device, got.data(), own.memory, kBytes, PLAIT_TO_HOST));
      EXPECT_EQ(got, ints_of(0, kCount));
      EXPECT_OK(plait_device_copy(own.device, own.memory, ints_of(1, kCount).data(), kBytes,
                                  PLAIT_TO_DEVICE));
      EXPECT_OK(plait_signal(own.window, 0, 0, nullptr));
    } else {
      const kernel::Window window = own.open();
      const Ints values = ints_of(0, kCount);
      kernel::launch(1, 2, [&] {
        const kernel::Block block;
        EXPECT_EQ(window.pointer(1), nullptr);
        EXPECT_OK(window.put_signal(block, values.data(), kBytes, 1, 0, 0));
        EXPECT_OK(window.wait_signal(block, 1, 0, 1));
        EXPECT_OK(window.get(block, got.data(), kBytes, 1, 0));
        EXPECT_OK(window.flush(block));
      });
      EXPECT_EQ(got, ints_of(1, kCount));
    }
    EXPECT_OK(plait_barrier(own.comm, nullptr));
  }).expect_success();
}

}  // namespace
}  // namespace plait::comm
