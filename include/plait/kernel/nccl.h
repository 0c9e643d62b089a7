// With PLAIT_KERNEL_NCCL defined, plait/kernel.h takes pointers and the node's barriers from NCCL's
// device API, for a handle that NcclHandle made. Include plait/kernel.h instead, and link NCCL.
#ifndef PLAIT_KERNEL_NCCL_H_
#define PLAIT_KERNEL_NCCL_H_

#ifndef __CUDACC__
#error "PLAIT_KERNEL_NCCL is for CUDA. Leave it undefined here."
#endif

#include <cuda_runtime.h>
#include <nccl_device.h>

#include <chrono>
#include <cstring>
#include <future>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "plait/kernel/layout.h"
#include "plait/kernel/platform.h"

namespace plait::kernel {
inline namespace PLAIT_PLATFORM {
namespace vendor {

/// In device memory. Each rank's number in NCCL's load-and-store team follows it, or -1.
struct State {
  ncclDevComm comm;
  ncclWindow_t window;
};

/// Null for the caller's own rank, and for those beyond the node.
PLAIT_IN_KERNEL char* data_of(const void* own, int peer) {
  const State* const state = static_cast<const State*>(own);
  const int member = reinterpret_cast<const int*>(state + 1)[peer];
  return member < 0 || member == state->comm.lsaRank
             ? nullptr
             : static_cast<char*>(ncclGetLsaPointer(state->window, 0, member));
}

template <class Group>
struct Cooperation {
  PLAIT_IN_KERNEL int thread_rank() const { return group.rank(); }
  PLAIT_IN_KERNEL int size() const { return group.size(); }
  PLAIT_IN_KERNEL void sync() const { group.sync(); }

  Group group;
};

/// Whether all ranks came within about a millisecond. NCCL cannot name a rank that died, so a
/// longer wait goes on at Plait's own counters.
template <class Group>
PLAIT_IN_KERNEL bool meet(const void* own, const Group& group, int barrier) {
  constexpr uint64_t kCycles = uint64_t{1} << 21;
  const Cooperation<Group> threads{group};
  ncclLsaBarrierSession<Cooperation<Group>> session(threads, static_cast<const State*>(own)->comm,
                                                    ncclTeamTagLsa(), barrier);
  const uint32_t next = session.epoch + 1;
  const ncclResult_t result = session.sync(threads, cuda::memory_order_acq_rel, kCycles);
  session.epoch = next;  // NCCL counts none that timed out, and the next would then pass at once.
  return group.max(result != ncclSuccess) == 0;
}

}  // namespace vendor

/// Adds NCCL's window and an ncclDevComm to a copy of an open handle. Destroy it before the window
/// is freed, and on all ranks between the same two openings of a window or an NcclHandle. Every
/// rank of a node must enter a given barrier through such a copy, or none.
class NcclHandle {
 public:
  /// A collective of the cluster that blocks in NCCL, so no other work may be under way. The window
  /// must be one that NCCL made, and its device selected. Throws a std::runtime_error. After a
  /// timeout NCCL still uses its communicator, so the window must never be freed.
  NcclHandle(plait_window_t window, const plait_kernel_handle_t& handle, int64_t timeout_ms)
      : handle_(handle) {
    void* comm = nullptr;
    void* native = nullptr;
    if (plait_window_native(window, &comm, &native) != PLAIT_SUCCESS) {
      throw std::runtime_error(plait_last_error());
    }
    require(native != nullptr, "NCCL did not make this window. Allocate it in a cluster of nccl.");
    comm_ = static_cast<ncclComm_t>(comm);
    state_.window = static_cast<ncclWindow_t>(native);
    state_.comm = create(comm_, timeout_ms);
    try {
      upload(window);
    } catch (...) {
      release();
      throw;
    }
  }
  ~NcclHandle() { release(); }
  NcclHandle(const NcclHandle&) = delete;
  NcclHandle& operator=(const NcclHandle&) = delete;

  const plait_kernel_handle_t& get() const { return handle_; }

 private:
  static void require(bool holds, const std::string& otherwise) {
    if (!holds) {
      throw std::runtime_error("[NcclHandle] " + otherwise);
    }
  }

  // On a thread that can be left behind, since NCCL waits for a missing rank for ever.
  static ncclDevComm create(ncclComm_t comm, int64_t timeout_ms) {
    require(timeout_ms > 0,
            "The timeout is " + std::to_string(timeout_ms) + " ms. Use a positive one.");
    std::packaged_task<ncclDevComm()> step([comm] {
      int device = 0;
      ncclCommCuDevice(comm, &device);
      cudaSetDevice(device);  // Or NCCL would open device 0 too, as it goes back there.
      ncclDevCommRequirements_t needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
      needs.lsaBarrierCount = kBarriers;
      ncclDevComm made = {};
      const ncclResult_t result = ncclDevCommCreate(comm, &needs, &made);
      require(result == ncclSuccess,
              std::string("ncclDevCommCreate failed: ") + ncclGetErrorString(result) + '.');
      return made;
    });
    std::future<ncclDevComm> outcome = step.get_future();
    std::thread(std::move(step)).detach();
    constexpr int64_t kYear = int64_t{365} * 24 * 3600 * 1000;  // Far more overflows the clock.
    const std::chrono::milliseconds timeout(timeout_ms < kYear ? timeout_ms : kYear);
    require(outcome.wait_for(timeout) == std::future_status::ready,
            "Waited " + std::to_string(timeout_ms) +
                " ms for ncclDevCommCreate, which every rank of the cluster must call. End this "
                "process without freeing the window.");
    return outcome.get();
  }

  void upload(plait_window_t window) {
    std::vector<int> members;
    int mapped = 0;
    for (int peer = 0; peer < handle_.teams[0].size; ++peer) {
      void* memory = nullptr;
      plait_window_peer(window, peer, &memory);
      members.push_back(memory != nullptr ? mapped++ : -1);
    }
    require(mapped == state_.comm.lsaSize && mapped == handle_.teams[1].size,
            "NCCL's load-and-store team has " + std::to_string(state_.comm.lsaSize) +
                " ranks, but the node has " + std::to_string(handle_.teams[1].size) +
                ". Use the plain handle.");
    std::vector<char> bytes(sizeof state_ + members.size() * sizeof(int));
    std::memcpy(bytes.data(), &state_, sizeof state_);
    std::memcpy(bytes.data() + sizeof state_, members.data(), members.size() * sizeof(int));
    cudaError_t error = cudaMalloc(&on_device_, bytes.size());
    error = error ? error : cudaMemcpy(on_device_, bytes.data(), bytes.size(), cudaMemcpyDefault);
    error = error ? error : cudaStreamSynchronize(nullptr);
    require(!error, std::string("Cannot copy to the device: ") + cudaGetErrorString(error) + '.');
    handle_.vendor = on_device_;
  }

  void release() {
    cudaFree(on_device_);
    ncclDevCommDestroy(comm_, &state_.comm);
  }

  plait_kernel_handle_t handle_;
  ncclComm_t comm_ = nullptr;
  vendor::State state_ = {};
  void* on_device_ = nullptr;
};

}  // namespace PLAIT_PLATFORM
}  // namespace plait::kernel

#endif  // PLAIT_KERNEL_NCCL_H_
