// On a device a call is one launch, between two huddles of the hosts. The first finds ranks that
// disagree before any kernel runs. After the second, no peer still reads this rank's window.
#include <utility>

#include "comm/device/launch.h"
#include "comm/kernel/tables.h"
#include "comm/shots/leaves.h"
#include "comm/vendor/huddle.h"
#include "shots_text.h"

namespace plait::comm::shots {
namespace {

// Few enough to run at once beside other kernels. The blocks of one rank do not wait for each
// other.
constexpr size_t kBlocks = 32;
constexpr int kThreads = 256;
constexpr size_t kDeviceSlot = size_t{128} << 10;
constexpr size_t kShortestPiece = size_t{16} * kThreads;

class DeviceLeaf final : public KernelLeaf {
 public:
  DeviceLeaf(const Fabric& fabric, const std::shared_ptr<Window>& window, void* kernel)
      : window_(window),
        device_(window->device()),
        ranks_(window->ranks()),
        kernel_(kernel),
        tables_(*window),
        stream_(device_->create_stream()),
        event_(device_->create_event()),
        huddle_(fabric) {}

  void begin(const Task& task, const Method& method, const Header& heading) override {
    task_ = &task;
    method_ = method;
    heading_ = heading;
    state_ = State::kRunning;
    step_ = Step::kBefore;
    huddle_.begin(heading, {.has_native_buffers = task.on_device});
  }

  bool advance() override {
    if (step_ == Step::kLaunched) {
      if (!device_->is_done(event_)) {
        return false;
      }
      step_ = Step::kAfter;
      huddle_.begin(heading_, {});
      return true;
    }
    const bool moved = huddle_.advance();
    if (!huddle_.is_done()) {
      return moved;
    }
    if (step_ == Step::kAfter) {
      state_ = State::kDone;
    } else if (huddle_.facts().has_native_buffers) {
      launch();
    } else {
      state_ = State::kDeclined;
    }
    return true;
  }

  std::optional<int> awaited() const override { return huddle_.awaited(); }
  bool polls() const override { return step_ == Step::kLaunched; }

  void abandon() override {
    if (std::exchange(step_, Step::kAfter) == Step::kLaunched) {
      kernel::store_release(&tables_.desk().failure, PLAIT_ERROR_OTHER);
      try {
        device_->wait(event_, std::chrono::seconds(1));
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): an earlier failure stands.
      }
    }
  }

 private:
  enum class Step : uint8_t { kBefore, kLaunched, kAfter };

  void launch() {
    const Call& call = task_->call;
    const size_t even = ceil_div(call.bytes(), kBlocks);
    Work work = work_of(*task_, method_, std::clamp(even, kShortestPiece, kDeviceSlot));
    const size_t blocks = std::clamp<size_t>(ceil_div(work.bytes, work.piece), 1, kBlocks);
    Formula formula = *formula_for(number_of(call.type), number_of(call.reduction));
    formula.sources = ranks_;
    formula.divisor = call.reduction == Reduction::kAverage ? ranks_ : 1;
    plait_kernel_handle_t handle = tables_.handle();
    uint64_t slot_bytes = kDeviceSlot;
    std::array<void*, 4> arguments = {&handle, &work, &formula, &slot_bytes};
    step_ = Step::kLaunched;
    device_->call(device_->table().launch, stream_.get(), kernel_, static_cast<int>(blocks),
                  kThreads, arguments.data());
    device_->record(event_, stream_.get());
  }

  const std::shared_ptr<Window> window_;
  const std::shared_ptr<Device> device_;
  const int ranks_;
  void* const kernel_;
  const KernelTables tables_;  // It needs no proxy: all peers are mapped, and the engine watches.
  const Device::Handle stream_;
  const Device::Handle event_;
  Huddle huddle_;

  const Task* task_ = nullptr;
  Method method_;
  Header heading_;
  Step step_ = Step::kAfter;
};

}  // namespace

void* load_on_device(const Fabric& fabric) {
  const Device& device = *fabric.equipment().device;
  void* kernel = nullptr;
  if (device.table().load_kernel != nullptr && device.can_map_host() && fabric.has_ipc()) {
    try {
      device.call(device.table().load_kernel, +kShotsText, "plait_all_reduce_kernel", &kernel);
    } catch (const Error& error) {
      notify("all_reduce",
             concat("The kernel is left out on ", device.name(), ". ", error.message()));
      return nullptr;
    }
  }
  return kernel;
}

size_t bytes_of_device_window(int ranks) {
  return kBlocks * (slots_offset(ranks) + kSlots * kDeviceSlot);
}

std::unique_ptr<KernelLeaf> make_device_leaf(const Fabric& fabric,
                                             const std::shared_ptr<Window>& window, void* kernel) {
  return std::make_unique<DeviceLeaf>(fabric, window, kernel);
}

}  // namespace plait::comm::shots
