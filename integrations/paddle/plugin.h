// The parts of the plugin. Paddle sends only a device's tensors to a plugin's collectives, so it
// presents host memory as the device "plait".
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "paddle/phi/backends/device_ext.h"
#include "plait/comm.h"

namespace plait::paddle_plugin {

inline constexpr char kDeviceType[] = "plait";

/// Throws the one type of exception that Paddle hands on to Python. A status would lose the reason.
[[noreturn]] void fail(const std::string& reason);
/// Fails with Plait's reason.
void check(plait_status_t status);

/// Paddle's elements as Plait's. A complex number is two real ones.
struct Elements {
  Elements(size_t elements, C_DataType dtype);
  plait_reduction_t reduction(C_CCLReduceOp op) const;

  bool is_complex;
  size_t count, bytes;
  plait_type_t type;
};

/// Holds a send or a receive that is under way. All other work is done when its call returns.
void enqueue(C_Stream stream, plait_request_t request, std::shared_ptr<const void> sent,
             const void* received = nullptr, size_t received_bytes = 0);
/// Waits for all that the stream holds.
void finish(C_Stream stream);
/// Waits for its receives into these bytes.
void finish_writing(C_Stream stream, const void* memory, size_t bytes);
/// Waits for all its receives.
void finish_receiving(C_Stream stream);
/// The one that Paddle takes its kernels to follow.
C_Stream compute_stream();
/// As the program ends, gives sends some seconds. Returns whether no stream has work left.
bool winds_down();

void add_device(C_DeviceInterface& table);
void add_streams(C_DeviceInterface& table);
void add_collectives(C_DeviceInterface& table);
void register_kernels();
void mend_executor();
/// Leaves alone the kernels that the device has by then.
void keep_views();
/// Needs what Paddle sets up after loading its plugins.
void mend_contexts();

}  // namespace plait::paddle_plugin
