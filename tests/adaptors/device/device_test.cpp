#include "comm/conformance/device.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdio>
#include <cstring>
#include <filesystem>

#include "adaptors/device/stand_ins.h"
#include "comm/job.h"

namespace plait::comm {
namespace {

constexpr const char* kBlankPlugin = PLAIT_BUILD_DIR "/stand-ins/libblank_plugin.so";
constexpr const char* kBasics = "memory, copies, stream order, events";

/// What `body` throws in a process of its own, where `adaptor` has its stand-in.
std::string outcome_with(const std::string& adaptor, const std::function<void()>& body) {
  const Setting runtime("PLAIT_DEVICE_RUNTIME", stand_in_runtime(adaptor));
  return Job(1, [&](SharedStore&, const Group&) { body(); }).outcome(0);
}

std::string checks_of(const std::shared_ptr<Device>& device) {
  std::string names;
  for (const std::string& name : check_device(device, kPatience)) {
    names += (names.empty() ? "" : ", ") + name;
  }
  return names;
}

bool has_opencl() {
  return std::filesystem::exists(PLAIT_BUILD_DIR "/src/plait-adaptors/opencl.so");
}

struct Offer {
  const char* adaptor;
  const char* checks;
  bool has_ipc;
  const char* pci;
};

class EachDevice : public testing::TestWithParam<Offer> {};

// A stand-in's last device, which shows whether every entry selects it.
TEST_P(EachDevice, Conforms) {
  const Offer offer = GetParam();
  if (offer.adaptor == std::string("opencl") && !has_opencl()) {
    GTEST_SKIP() << "OpenCL is not installed.";
  }
  const auto check = [&] {
    const auto device =
        Device::open(offer.adaptor, stand_in_runtime(offer.adaptor).empty() ? 0 : 7);
    EXPECT_EQ(checks_of(device), concat(kBasics, offer.checks));
    EXPECT_EQ(device->info().has_ipc, offer.has_ipc);
    EXPECT_TRUE(offer.pci == nullptr || std::strcmp(device->info().pci, offer.pci) == 0);
  };
  EXPECT_EQ(outcome_with(offer.adaptor, check), "ok");
}

constexpr const char* kLastSlot = "0000:a7:00.0";
constexpr auto kOffers = std::to_array<Offer>({
    {"host", ", 94 of 94 reductions, mapped memory", true, ""},
    {"opencl", ", 94 of 94 reductions, hold, several holds, buffers", false, nullptr},
    {"cuda", ", 94 of 94 reductions, hold, several holds, DMA-BUF, mapped memory", true, kLastSlot},
    {"hip", ", 94 of 94 reductions, hold, several holds, DMA-BUF, mapped memory", true, kLastSlot},
    {"musa", ", hold, several holds, mapped memory", true, kLastSlot},
    {"maca", ", hold, several holds, DMA-BUF, mapped memory", true, kLastSlot},
    {"tops", ", hold, several holds, mapped memory", true, kLastSlot},
    {"tx", ", hold, several holds", false, ""},
    {"cnrt", ", hold, several holds", true, kLastSlot},
    {"ascend", "", false, ""},
});
INSTANTIATE_TEST_SUITE_P(Devices, EachDevice, testing::ValuesIn(kOffers),
                         [](const auto& info) { return info.param.adaptor; });

TEST(Devices, TheExamplePluginConforms) {
  const auto check = [] {
    const auto device =
        Device::open(PLAIT_BUILD_DIR "/tests/adaptors/device/example/libexample_device.so", 0);
    EXPECT_EQ(device->name(), "example:0");
    EXPECT_EQ(checks_of(device), concat(kBasics, ", 1 of 94 reductions"));
  };
  EXPECT_EQ(outcome_with("", check), "ok");
}

TEST(Devices, AnotherProcessReadsExportedMemory) {
  for (const Offer& offer : kOffers) {
    if (!offer.has_ipc || stand_in_runtime(offer.adaptor).empty()) {
      continue;
    }
    const Setting runtime("PLAIT_DEVICE_RUNTIME", stand_in_runtime(offer.adaptor));
    Job(2, [&](SharedStore& store, const Group& group) {
      const int rank = group.rank;
      const auto device = Device::open(offer.adaptor, rank);
      const auto own = device->allocate(8);
      const auto pinned = device->allocate_pinned(8);
      const auto copy = [&](void* to, void* from, plait_direction_t direction) {
        const auto event = device->create_event();
        device->call(device->table().copy, nullptr, to, from, 1, direction);
        device->record(event, nullptr);
        device->wait(event, kPatience);
      };
      *pinned = std::byte(rank + 1);
      copy(own.get() + 5, pinned.get(), PLAIT_TO_DEVICE);
      std::string text;  // The store takes no zeros.
      for (const unsigned char byte : device->export_memory(own.get(), 8)) {
        text += {static_cast<char>('a' + byte / 16), static_cast<char>('a' + byte % 16)};
      }
      text = exchange(store, group, "handle", text, kPatience).at(1 - rank);
      std::string handle;
      for (size_t i = 0; i < text.size(); i += 2) {
        handle += static_cast<char>((text[i] - 'a') * 16 + text[i + 1] - 'a');
      }
      copy(pinned.get(), device->import_memory(handle, 8).get() + 5, PLAIT_TO_HOST);
      EXPECT_EQ(*pinned, std::byte(2 - rank)) << offer.adaptor;
      exchange(store, group, "read", "yes", kPatience);
    }).expect_success();
  }
}

TEST(Devices, TheHostCannotTouchTheirMemory) {
  for (const std::string adaptor : {"cuda", "opencl"}) {
    const auto check = [&] {
      const auto memory = Device::open(adaptor, 0)->allocate(64);
      EXPECT_EQ(access(reinterpret_cast<const char*>(memory.get()), F_OK), -1);
      EXPECT_EQ(errno, EFAULT);
    };
    if (adaptor == "cuda" || has_opencl()) {
      EXPECT_EQ(outcome_with(adaptor, check), "ok");
    }
  }
}

TEST(Devices, OpenClRefusesMemoryThatIsNotItsOwn) {
  if (!has_opencl()) {
    GTEST_SKIP() << "OpenCL is not installed.";
  }
  const std::string outcome = outcome_with("opencl", [] {
    const auto device = Device::open("opencl", 0);
    device->call(device->table().copy, nullptr, device->allocate(64).get() + 1,
                 device->allocate_pinned(64).get(), 64, PLAIT_TO_DEVICE);
  });
  EXPECT_TRUE(outcome.starts_with("Error [opencl] In the opencl adaptor: The 64 bytes at 0x"));
  EXPECT_TRUE(
      outcome.ends_with("not within one buffer of this device. Allocate them through Plait."))
      << outcome;
}

TEST(Devices, PrefersTheRuntimeThatIsLoaded) {
  const auto check = [] {
    ASSERT_NE(dlopen(stand_in_runtime("hip").c_str(), RTLD_NOW), nullptr);
    EXPECT_STREQ(Device::open("hip", 3)->info().model, "Stand-in 3");
  };
  EXPECT_EQ(outcome_with("", check), "ok");
}

TEST(Devices, AnImitationOfCudaSaysThatItHasNoKernel) {
  const auto check = [] {
    setenv("PLAIT_DEVICE_RUNTIME", PLAIT_BUILD_DIR "/stand-ins/imitation/libcudart.so", 1);
    testing::internal::CaptureStderr();
    const auto device = Device::open("cuda", 1);
    EXPECT_PRED_FORMAT2(testing::IsSubstring,
                        "[cuda] Reductions on cuda:1 will be staged through the host. ",
                        testing::internal::GetCapturedStderr());
    EXPECT_EQ(checks_of(device), concat(kBasics, ", hold, several holds, mapped memory"));
  };
  EXPECT_EQ(outcome_with("", check), "ok");
}

TEST(Devices, CudaHoldsNoStreamWhileItLoadsKernelsLazily) {
  const Setting loading("CUDA_MODULE_LOADING", "LAZY");
  EXPECT_EQ(
      outcome_with("cuda", [] { EXPECT_EQ(Device::open("cuda", 0)->hold(nullptr), nullptr); }),
      "ok");
}

TEST(Devices, GpusHoldByAKernelWhereOneMayWait) {
  const auto expect_kernels = [](const char* adaptor, const char* hindrance, int due) {
    const auto check = [&] {
      setenv(hindrance, "1", 1);
      testing::internal::CaptureStderr();
      const auto device = Device::open(adaptor, 2);
      testing::internal::GetCapturedStderr();
      const auto& kernels = *static_cast<std::atomic<int>*>(
          SharedObject({stand_in_runtime(adaptor)}, "").get("stand_in_waiting_kernels"));
      const int before = kernels;
      const auto event = device->create_event();
      Device::Handle gate = device->hold(nullptr);
      device->record(event, nullptr);
      EXPECT_THROW(device->wait(event, Duration(5)), Timeout);
      gate.reset();
      device->wait(event, kPatience);
      EXPECT_EQ(kernels - before, due);
    };
    EXPECT_EQ(outcome_with(adaptor, check), "ok") << adaptor << ' ' << hindrance;
  };
  for (const char* adaptor : {"cuda", "hip"}) {
    expect_kernels(adaptor, "STAND_IN_AS_USUAL", 1);
    expect_kernels(adaptor, "STAND_IN_NO_COMPILER", 0);
    expect_kernels(adaptor, "STAND_IN_LAUNCH_BLOCKING", 0);
  }
  expect_kernels("cuda", "STAND_IN_WATCHDOG", 0);
}

TEST(Devices, KeepMappedMemoryWhileAStreamIsHeld) {
  const auto check = [] {
    const auto device = Device::open("cuda", 3);
    const size_t page = getpagesize();
    const Device::Memory host(static_cast<std::byte*>(std::aligned_alloc(page, 2 * page)),
                              std::free);
    Device::Memory mapped = device->map_host(host, 100);
    EXPECT_EQ(device->map_host(host, page), mapped);
    EXPECT_THROW(device->map_host(host, 2 * page), UsageError);
    EXPECT_THROW(device->map_host({host, host.get() + 8}, 8), UsageError);
    Device::Handle gate = device->hold(nullptr);
    mapped.reset();
    EXPECT_EQ(host.use_count(), 2);
    gate.reset();
    device->map_host(host, 2 * page);
    EXPECT_EQ(host.use_count(), 1);
  };
  EXPECT_EQ(outcome_with("cuda", check), "ok");
  EXPECT_EQ(outcome_with("tx", [] { Device::open("tx", 0)->map_host(nullptr, 1); }),
            "UsageError [map] Kernels on tx:0 cannot reach the host's memory. Use a device whose "
            "adaptor has map_host.");
}

TEST(Devices, NamesAMissingRuntime) {
  const auto outcome_of_opening = [](const char* runtime, const char* adaptor, int index) {
    return outcome_with(runtime, [&] { Device::open(adaptor, index); });
  };
  const std::string missing = outcome_of_opening("", "tx", 0);
  EXPECT_TRUE(missing.starts_with("UsageError [tx] In the tx adaptor: Cannot load libhpgr.so ("));
  EXPECT_TRUE(missing.ends_with(
      "). Install TsingMicro's runtime, or set PLAIT_DEVICE_RUNTIME to the path of that file."))
      << missing;
  EXPECT_EQ(outcome_of_opening("hip", "cuda", 0),
            concat("UsageError [cuda] In the cuda adaptor: ", stand_in_runtime("hip"),
                   " has no cudaGetDeviceCount. Check that it is the right library, and recent "
                   "enough."));
  EXPECT_EQ(outcome_of_opening("cnrt", "cnrt", 8),
            "UsageError [device] There is no cnrt:8: this host has 8 of them. Number them from 0.");
}

TEST(Devices, GivesTheRuntimesWordsForAFailure) {
  EXPECT_EQ(outcome_with("musa", [] { Device::open("musa", 0)->allocate(size_t{1} << 62); }),
            "Error [musa] In the musa adaptor: musaMalloc failed with error 2 (out of memory).");
}

// --- The kernel, through real compilers ---

/// What a shell command prints.
std::string printed_by(const std::string& command) {
  const std::shared_ptr<FILE> pipe(popen(command.c_str(), "r"), pclose);  // NOLINT
  std::string text(1 << 20, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), pipe.get()));
  return text;
}

constexpr const char* kWaitFile = " ../../adaptors/device/wait.h";
constexpr const char* kKernelFolder = "cd '" PLAIT_SOURCE_DIR "/src/comm/device' && ";

TEST(DeviceKernel, CompilesForNvidiaToExactArithmeticInRegisters) {
  const std::string nvcc = "/usr/local/cuda/bin/nvcc";
  if (!std::filesystem::exists(nvcc)) {
    GTEST_SKIP() << "There is no " << nvcc;
  }
  const std::string code = printed_by(concat(
      kKernelFolder, "timeout 60 ", nvcc,
      " -ptx -arch=sm_80 --fmad=false -x cu -include formula.h -include kernel.h -o -", kWaitFile));
  for (const char* wanted : {".entry plait_reduce(", "div.rn.f32", "div.rn.f64",
                             ".entry plait_wait(", "ld.volatile", "nanosleep"}) {
    EXPECT_TRUE(code.find(wanted) != std::string::npos) << wanted;
  }
  for (const char* unwanted : {"fma.", ".ftz", ".approx", ".local"}) {
    EXPECT_TRUE(code.find(unwanted) == std::string::npos) << unwanted;
  }
}

TEST(DeviceKernel, CompilesForAmd) {
  const std::string outcome = outcome_with("", [] {
    const SharedObject hiprtc({"libhiprtc.so", "libamdhip64.so"}, "");
    int (*create)(void**, const char*, const char*, int, void*, void*) = nullptr;
    int (*compile)(void*, int, const char**) = nullptr;
    int (*measure)(void*, size_t*) = nullptr;
    hiprtc.bind(create, "hiprtcCreateProgram");
    hiprtc.bind(compile, "hiprtcCompileProgram");
    hiprtc.bind(measure, "hiprtcGetCodeSize");
    const std::string text = printed_by(concat(kKernelFolder, "cat formula.h kernel.h", kWaitFile));
    std::array options = {"--gpu-architecture=gfx906", "-O3", "-ffp-contract=off"};
    void* program = nullptr;
    size_t size = 0;
    ASSERT_EQ(create(&program, text.c_str(), "kernel.cu", 0, nullptr, nullptr), 0);
    ASSERT_EQ(compile(program, options.size(), options.data()), 0);
    ASSERT_EQ(measure(program, &size), 0);
    EXPECT_GT(size, 4096);
  });
  if (outcome.starts_with("UsageError [load] Cannot load")) {
    GTEST_SKIP() << "HIP is not installed.";
  }
  EXPECT_EQ(outcome, "ok");
}

// --- Tables that are wrong ---

plait_device_adaptor_t sound_table;

/// Checks a plugin that has the table of `cuda`, but for what `spoil` does to it.
std::string outcome_of_spoiled(void (*spoil)(plait_device_adaptor_t&),
                               Duration timeout = kPatience) {
  return outcome_with("cuda", [&] {
    auto& table =
        *static_cast<plait_device_adaptor_t*>(SharedObject({kBlankPlugin}, "").get("blank_table"));
    table = sound_table = load_device_adaptor("cuda");
    spoil(table);
    check_device(Device::open(kBlankPlugin, 0), timeout);
  });
}

TEST(DevicePlugins, AreRefusedWithAWrongHeadOrAMissingEntry) {
  const auto lacks = [](const char* entry) {
    return concat("UsageError [adaptor] ", kBlankPlugin, " lacks the entry `", entry,
                  "` in its table. Add it, and check the size in the table's head.");
  };
  EXPECT_EQ(outcome_of_spoiled([](auto& table) { table.head.version = 2; }),
            concat("UsageError [adaptor] ", kBlankPlugin,
                   " has a table of version 2, but this Plait knows version 1. Build the plugin "
                   "against this release's headers."));
  EXPECT_EQ(outcome_of_spoiled([](auto& table) { table.copy = nullptr; }), lacks("copy"));
  EXPECT_EQ(outcome_of_spoiled([](auto& table) { table.release = nullptr; }), lacks("release"));
  EXPECT_EQ(outcome_of_spoiled(
                [](auto& table) { table.head.bytes = offsetof(plait_device_adaptor_t, test); }),
            lacks("test"));
}

TEST(DevicePlugins, MayEndBeforeTheOptionalEntries) {
  const auto cut = [](plait_device_adaptor_t& table) {
    table.head.bytes = offsetof(plait_device_adaptor_t, hold);
    EXPECT_EQ(checks_of(Device::open(kBlankPlugin, 0)), kBasics);
  };
  EXPECT_EQ(outcome_of_spoiled(cut), "ok");
  const auto cut_later = [](plait_device_adaptor_t& table) {
    table.head.bytes = offsetof(plait_device_adaptor_t, map_host);
    EXPECT_TRUE(checks_of(Device::open(kBlankPlugin, 0)).ends_with("several holds, DMA-BUF"));
  };
  EXPECT_EQ(outcome_of_spoiled(cut_later), "ok");
}

void expect_caught(const std::string& verdict, void (*spoil)(plait_device_adaptor_t&),
                   Duration timeout = kPatience) {
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "Error [conform] cuda:0 fails the check " + verdict,
                      outcome_of_spoiled(spoil, timeout));
}

TEST(DeviceConformance, CatchesWrongMemoryAndCopies) {
  expect_caught("\"memory\": 1 bytes were allocated at 0x", [](auto& table) {
    table.allocate = [](void* device, size_t bytes, void** memory) {
      const plait_failure_t failure = sound_table.allocate(device, bytes + 32, memory);
      *memory = static_cast<char*>(*memory) + 32;
      return failure;
    };
  });
  expect_caught("\"copies\": after copies of 3 bytes, byte ", [](auto& table) {
    table.copy = [](void* device, void* stream, void* to, const void* from, size_t bytes, int way) {
      return sound_table.copy(device, stream, to, from, bytes == 3 ? 2 : bytes, way);
    };
  });
  expect_caught("\"DMA-BUF\": the descriptor has other bytes at its offset, 0.", [](auto& table) {
    table.export_dmabuf = [](void* device, void* memory, size_t bytes, int* file, uint64_t*) {
      uint64_t forgotten = 0;
      return sound_table.export_dmabuf(device, memory, bytes, file, &forgotten);
    };
  });
}

TEST(DeviceConformance, CatchesAWrongMapping) {
  expect_caught("\"mapped memory\": a kernel found other memory at its address.", [](auto& table) {
    table.map_host = [](void* device, void* memory, size_t bytes, void** address) {
      sound_table.map_host(device, memory, bytes, address);
      return sound_table.allocate(device, bytes, address);
    };
  });
}

TEST(DeviceConformance, CatchesWrongReductions) {
  expect_caught("\"reductions\": in the average of 1 sources of 301 x int8, element ",
                [](auto& table) {
                  table.reduce = [](void* device, void* stream, const plait_reduce_t* work) {
                    plait_reduce_t undivided = *work;
                    undivided.divisor = 1;
                    return sound_table.reduce(device, stream, &undivided);
                  };
                });
  // Only the rounding differs.
  expect_caught("\"reductions\": in the sum of 3 sources of 257 x float32, element ",
                [](auto& table) {
                  table.reduce = [](void* device, void* stream, const plait_reduce_t* work) {
                    plait_reduce_t backwards = *work;
                    if (work->type == PLAIT_FLOAT32) {
                      std::reverse(backwards.sources, backwards.sources + work->source_count);
                    }
                    return sound_table.reduce(device, stream, &backwards);
                  };
                });
}

TEST(DeviceConformance, CatchesWrongHolds) {
  expect_caught("\"hold\": the stream went on although it was held.", [](auto& table) {
    table.hold = [](void*, void*, void**) -> plait_failure_t { return nullptr; };
    table.release = [](void*, void*) {};
  });
  const auto free_at_once = [](plait_device_adaptor_t& table) {
    table.free = [](void*, void* memory) {
      int (*cuda_free)(void*) = nullptr;
      SharedObject({stand_in_runtime("cuda")}, "").bind(cuda_free, "cudaFree");
      cuda_free(memory);
    };
  };
  expect_caught(
      "\"hold\": while one stream was held, work on another, or freeing memory, had to wait.",
      free_at_once, 5 * kBrief);
}

}  // namespace
}  // namespace plait::comm
