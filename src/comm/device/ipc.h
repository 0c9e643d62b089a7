#pragma once

#include <memory>
#include <vector>

#include "comm/device/device.h"
#include "comm/rendezvous.h"
#include "comm/transport.h"

namespace plait::comm {

/// Lets `transport`, which joins the ranks `near` of one host, carry payloads that stay in device
/// memory. Every rank of the group calls it. Those that take no part give no `device`, and get
/// their transport back, which may be null.
std::unique_ptr<Transport> add_device_ipc(std::unique_ptr<Transport> transport,
                                          Rendezvous& rendezvous, const std::vector<int>& near,
                                          const Device* device);

}  // namespace plait::comm
