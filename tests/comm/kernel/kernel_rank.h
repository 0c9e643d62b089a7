#pragma once

#include "comm/api/ranks.h"
#include "comm/kernel/tour.h"
#include "plait/device.h"

namespace plait::comm {

/// A rank with one window, as a user of the C API makes it. An empty `adaptor` is no device.
struct KernelRank {
  static constexpr int kBlocks = 2;

  KernelRank(SharedStore& store, const Group& group, const std::string& adaptor = "",
             plait_reach_t reach = PLAIT_REACH_THIS_HOST)
      : rank(group.rank), bytes(tour::window_bytes(kBlocks, group.ranks)) {
    if (char id[PLAIT_UNIQUE_ID_BYTES]; rank == 0) {
      insist(plait_unique_id_create(id, reach, kPatience.count()));
      store.set("id", id);
    }
    const std::string id = store.await("id");
    if (adaptor.empty()) {
      insist(plait_comm_init(&comm, group.ranks, id.c_str(), rank, kPatience.count()));
    } else {
      insist(plait_device_open(&device, adaptor.c_str(), 0));
      insist(plait_comm_init_on(&comm, group.ranks, id.c_str(), rank, kPatience.count(), device));
    }
    insist(plait_window_alloc(comm, bytes, &memory, &window));
  }
  ~KernelRank() {
    EXPECT_OK(plait_kernel_close(&handle));
    EXPECT_OK(plait_window_free(window));
    EXPECT_OK(plait_comm_destroy(comm));
    EXPECT_OK(plait_device_close(device));
  }
  KernelRank(const KernelRank&) = delete;
  KernelRank& operator=(const KernelRank&) = delete;

  static void insist(plait_status_t status) {
    require(status == PLAIT_SUCCESS, "test", plait_last_error());
  }

  kernel::Window open() {
    insist(plait_kernel_open(window, PLAIT_KERNEL_LAYOUT, &handle));
    return kernel::Window(handle);
  }

  /// Twice, so that a second handle goes on from where the first left the counters.
  void take_tour() {
    for (const int threads : {3, 1}) {
      const kernel::Window opened = open();
      kernel::launch(kBlocks, threads, tour::make_every_call, handle);
      EXPECT_EQ(*opened.local<uint64_t>(), 0) << "is the line of tour.h that failed";
      EXPECT_OK(plait_kernel_error(&handle));
      EXPECT_OK(plait_kernel_close(&handle));
    }
  }

  /// That a kernel's call gave `expected`, and the host then gets the text.
  void expect(plait_status_t status, plait_status_t expected, const std::string& phrase) const {
    EXPECT_EQ(status, expected) << "instead of: " << phrase;
    expect_error(plait_kernel_error(&handle), expected, phrase);
  }

  const int rank;
  const size_t bytes;
  plait_device_t device = nullptr;
  plait_comm_t comm = nullptr;
  void* memory = nullptr;
  plait_window_t window = 0;
  plait_kernel_handle_t handle = {};
};

}  // namespace plait::comm
