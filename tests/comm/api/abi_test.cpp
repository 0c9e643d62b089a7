// What programs that are already built rely on. Add to this file, but change nothing in it.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdio>
#include <set>
#include <string>
#include <type_traits>

#include "plait/comm.h"
#include "plait/device.h"
#include "plait/kernel/handle.h"
#include "plait/transfer.h"
#include "plait/window.h"

namespace {

static_assert(PLAIT_SUCCESS == 0 && PLAIT_ERROR_USAGE == 1 && PLAIT_ERROR_PEER_LOST == 2 &&
              PLAIT_ERROR_TIMEOUT == 3 && PLAIT_ERROR_MISMATCH == 4 && PLAIT_ERROR_OTHER == 5);
static_assert(PLAIT_UNIQUE_ID_BYTES == 128 && PLAIT_NO_COLOUR == -1);
static_assert(PLAIT_REACH_THIS_HOST == 0 && PLAIT_REACH_NETWORK == 1);
static_assert(PLAIT_INT8 == 0 && PLAIT_UINT8 == 1 && PLAIT_INT32 == 2 && PLAIT_UINT32 == 3 &&
              PLAIT_INT64 == 4 && PLAIT_UINT64 == 5 && PLAIT_FLOAT16 == 6 && PLAIT_FLOAT32 == 7 &&
              PLAIT_FLOAT64 == 8 && PLAIT_BFLOAT16 == 9 && PLAIT_INT16 == 32 && PLAIT_BOOL == 33);
static_assert(PLAIT_SUM == 0 && PLAIT_PRODUCT == 1 && PLAIT_MAX == 2 && PLAIT_MIN == 3 &&
              PLAIT_AVERAGE == 4 && PLAIT_AND == 32 && PLAIT_OR == 33 && PLAIT_XOR == 34);
static_assert(PLAIT_SIGNALS == 64 && PLAIT_ALL_PEERS == -1);
static_assert(PLAIT_MOST_PIECES == 65536 && PLAIT_LONGEST_NOTICE == 1048576);
static_assert(sizeof(plait_key_t) == 16 && sizeof(plait_piece_t) == 48 &&
              offsetof(plait_piece_t, bytes) == 8 && offsetof(plait_piece_t, device) == 16 &&
              offsetof(plait_piece_t, key) == 24 && offsetof(plait_piece_t, offset) == 40);

// None of the header's own typedefs, which could change unseen.
using Comm = plait_comm*;
using Request = plait_request*;
using Registration = plait_registration*;
using Device = plait_device*;
using Engine = plait_engine*;
using Transfer = plait_transfer*;
using Pieces = const plait_piece_t*;
using In = const void*;
using Sizes = const size_t*;

#define PIN(function, ...)                                                     \
  [] {                                                                         \
    static_assert(std::is_same_v<decltype(function), __VA_ARGS__>, #function); \
    return #function;                                                          \
  }()

const std::set<std::string> kFunctions = {
    PIN(plait_version, int()),
    PIN(plait_last_error, const char*()),
    PIN(plait_unique_id_create, int(char*, int, int64_t)),
    PIN(plait_comm_init, int(Comm*, int, const char*, int, int64_t)),
    PIN(plait_comm_destroy, int(Comm)),
    PIN(plait_comm_rank, int(Comm, int*)),
    PIN(plait_comm_size, int(Comm, int*)),
    PIN(plait_comm_timeout, int(Comm, int64_t*)),
    PIN(plait_comm_set_timeout, int(Comm, int64_t)),
    PIN(plait_comm_tune, int(Comm, size_t)),
    PIN(plait_comm_split, int(Comm, int, int, Comm*)),
    PIN(plait_comm_shrink, int(Comm, const int*, int, Comm*)),
    PIN(plait_comm_abort, int(Comm)),
    PIN(plait_comm_async_error, int(Comm)),
    PIN(plait_comm_record, int(Comm, const char**)),
    PIN(plait_scaled_sum, int64_t(double)),
    PIN(plait_request_test, int(Request, int*)),
    PIN(plait_request_wait, int(Request)),
    PIN(plait_barrier, int(Comm, Request*)),
    PIN(plait_broadcast, int(In, void*, size_t, int, int, Comm, Request*)),
    PIN(plait_gather, int(In, void*, size_t, int, int, Comm, Request*)),
    PIN(plait_scatter, int(In, void*, size_t, int, int, Comm, Request*)),
    PIN(plait_reduce, int(In, void*, size_t, int, int64_t, int, Comm, Request*)),
    PIN(plait_all_reduce, int(In, void*, size_t, int, int64_t, Comm, Request*)),
    PIN(plait_all_gather, int(In, void*, size_t, int, Comm, Request*)),
    PIN(plait_reduce_scatter, int(In, void*, size_t, int, int64_t, Comm, Request*)),
    PIN(plait_all_to_all, int(In, void*, size_t, int, Comm, Request*)),
    PIN(plait_all_to_allv, int(In, Sizes, Sizes, void*, Sizes, Sizes, int, Comm, Request*)),
    PIN(plait_send, int(In, size_t, int, int, int, Comm, Request*)),
    PIN(plait_recv, int(void*, size_t, int, int, int, Comm, Request*)),
    PIN(plait_recv_any, int(void*, size_t, int, int*, int, Comm, Request*)),
    PIN(plait_group_start, int()),
    PIN(plait_group_end, int(Request*)),
    PIN(plait_mem_alloc, int(Comm, size_t, void**)),
    PIN(plait_mem_free, int(void*)),
    PIN(plait_mem_register, int(Comm, void*, size_t, Registration*)),
    PIN(plait_mem_deregister, int(Registration)),
    PIN(plait_window_alloc, int(Comm, size_t, void**, uint64_t*)),
    PIN(plait_window_register, int(Comm, void*, size_t, uint64_t*)),
    PIN(plait_window_free, int(uint64_t)),
    PIN(plait_window_peer, int(uint64_t, int, void**)),
    PIN(plait_window_native, int(uint64_t, void**, void**)),
    PIN(plait_put, int(In, size_t, uint64_t, int, size_t, Request*)),
    PIN(plait_get, int(void*, size_t, uint64_t, int, size_t, Request*)),
    PIN(plait_put_value, int(uint64_t, uint64_t, int, size_t, Request*)),
    PIN(plait_signal, int(uint64_t, int, int, Request*)),
    PIN(plait_put_signal, int(In, size_t, uint64_t, int, size_t, int, Request*)),
    PIN(plait_wait_signal, int(uint64_t, int, int, uint64_t, Request*)),
    PIN(plait_flush, int(uint64_t, int, Request*)),
    PIN(plait_engine_create, int(Engine*, const char*, int, int64_t)),
    PIN(plait_engine_destroy, int(Engine)),
    PIN(plait_engine_address, int(Engine, const char**)),
    PIN(plait_engine_register, int(Engine, void*, size_t, Device, plait_key_t*)),
    PIN(plait_engine_deregister, int(Engine, const plait_key_t*)),
    PIN(plait_engine_connect, int(Engine, const char*, uint64_t*)),
    PIN(plait_engine_disconnect, int(Engine, uint64_t)),
    PIN(plait_engine_check, int(Engine, uint64_t)),
    PIN(plait_engine_write, int(Engine, uint64_t, Pieces, size_t, In, size_t, Transfer*)),
    PIN(plait_engine_read, int(Engine, uint64_t, Pieces, size_t, Transfer*)),
    PIN(plait_engine_notify, int(Engine, uint64_t, In, size_t, Transfer*)),
    PIN(plait_engine_receive, int(Engine, int64_t, uint64_t*, In*, size_t*)),
    PIN(plait_transfer_test, int(Transfer, int*)),
    PIN(plait_transfer_wait, int(Transfer)),
    PIN(plait_device_count, int(const char*, int*)),
    PIN(plait_device_open, int(Device*, const char*, int)),
    PIN(plait_device_close, int(Device)),
    PIN(plait_device_alloc, int(Device, size_t, void**)),
    PIN(plait_device_free, int(Device, void*)),
    PIN(plait_device_copy, int(Device, void*, In, size_t, int)),
    PIN(plait_device_table, int(Device, const plait_device_adaptor**, void**)),
    PIN(plait_comm_init_on, int(Comm*, int, const char*, int, int64_t, Device)),
    PIN(plait_comm_set_stream, int(Comm, void*)),
    PIN(plait_comm_counter, int(Comm, int, uint64_t*)),
    PIN(plait_kernel_open, int(uint64_t, int, plait_kernel_handle*)),
    PIN(plait_kernel_error, int(const plait_kernel_handle*)),
    PIN(plait_kernel_close, int(plait_kernel_handle*)),
};

std::string library_path() {
  Dl_info library = {};
  dladdr(dlsym(RTLD_DEFAULT, "plait_version"), &library);
  return library.dli_fname != nullptr ? library.dli_fname : "";
}

TEST(Abi, KeepsItsNameAndTellsItsVersion) {
  EXPECT_TRUE(library_path().ends_with("/libplait_comm.so.1")) << library_path();
  EXPECT_EQ(plait_version(), PLAIT_VERSION);
}

TEST(Abi, ExportsExactlyThePinnedFunctions) {
  setenv("LIBRARY", library_path().c_str(), 1);
  // NOLINTNEXTLINE(bugprone-command-processor)
  FILE* listing = popen("nm --dynamic --defined-only --portability \"$LIBRARY\"", "r");
  std::set<std::string> exported;
  for (char name[4096]; fscanf(listing, "%4095s%*[^\n]", name) == 1;) {
    if (std::string_view(name).starts_with("plait_")) {
      exported.insert(name);
    }
  }
  EXPECT_EQ(pclose(listing), 0);
  unsetenv("LIBRARY");
  EXPECT_EQ(exported, kFunctions);
}

}  // namespace
