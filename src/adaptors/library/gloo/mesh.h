#pragma once

#include <gloo/context.h>
#include <gloo/transport/device.h>

#include <memory>
#include <string>
#include <vector>

namespace plait::comm::library {

/// Gloo's connections to the cluster's other ranks, over one of its transports.
class Mesh final : public gloo::Context {
 public:
  static std::shared_ptr<Mesh> over_tcp(const std::string& interface, int rank, int ranks);
  /// Null unless the interface is an RDMA device's, and this Gloo can run collectives there.
  static std::shared_ptr<Mesh> over_verbs(const std::string& interface, int rank, int ranks);

  Mesh(std::shared_ptr<gloo::transport::Device> device, int rank, int ranks);

  /// One part of equal length for each rank.
  std::string address() const;
  void connect(const std::vector<std::string>& addresses);
  /// From any thread: fails what is under way. Gloo then moves no more bytes.
  void cut();
};

}  // namespace plait::comm::library
