#include "adaptors/library/gloo/mesh.h"

#include <gloo/config.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>
#if GLOO_HAVE_TRANSPORT_IBVERBS
#include <gloo/transport/ibverbs/device.h>
#endif
#include <glob.h>

#include <fstream>
#include <mutex>

#include "base/error.h"
#include "comm/plugins/entries.h"

namespace plait::comm::library {
namespace {

#if GLOO_HAVE_TRANSPORT_IBVERBS
std::string line_of(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

std::shared_ptr<gloo::transport::Device> verbs_device(const std::string& interface) {
  const std::string folder = "/sys/class/net/" + interface;
  glob_t found = {};
  const bool has_device = glob((folder + "/device/infiniband/*").c_str(), 0, nullptr, &found) == 0;
  const std::string device = has_device ? found.gl_pathv[0] : "";
  globfree(&found);
  if (!has_device) {
    return nullptr;
  }
  gloo::transport::ibverbs::attr choice = {.name = device.substr(device.rfind('/') + 1),
                                           .port = std::stoi(line_of(folder + "/dev_port")) + 1,
                                           .index = 0};
  // On Ethernet, the interface's last routable address. InfiniBand has no such files.
  const std::string gids = concat(device, "/ports/", choice.port, "/gid_attrs/");
  for (int index = 0; index < 256; ++index) {
    if (line_of(concat(gids, "ndevs/", index)) == interface &&
        line_of(concat(gids, "types/", index)) == "RoCE v2") {
      choice.index = index;
    }
  }
  return gloo::transport::ibverbs::CreateDevice(choice);
}
#else
std::shared_ptr<gloo::transport::Device> verbs_device(const std::string& /*interface*/) {
  return nullptr;
}
#endif

}  // namespace

std::shared_ptr<Mesh> Mesh::over_tcp(const std::string& interface, int rank, int ranks) {
  gloo::transport::tcp::attr choice;
  choice.iface = interface;
  return std::make_shared<Mesh>(gloo::transport::tcp::CreateDevice(choice), rank, ranks);
}

std::shared_ptr<Mesh> Mesh::over_verbs(const std::string& interface, int rank, int ranks) {
  std::shared_ptr<Mesh> mesh;
  const plait_failure_t failure = guarded([&] {
    if (const auto device = verbs_device(interface)) {
      char byte = 0;  // Older releases have such buffers for TCP only.
      device->createContext(rank, ranks)->createUnboundBuffer(&byte, 1);
      mesh = std::make_shared<Mesh>(device, rank, ranks);
    }
  });
  if (static std::once_flag told; failure != nullptr) {
    std::call_once(
        told, notify, "gloo",
        concat("Using TCP on ", interface, ", since Gloo cannot use its RDMA device: ", failure));
  }
  return mesh;
}

Mesh::Mesh(std::shared_ptr<gloo::transport::Device> device, int rank, int ranks)
    : Context(rank, ranks) {
  // Plait keeps the time, and its timeout can change.
  setTimeout(std::chrono::years(1));
  device_ = std::move(device);
  transportContext_ = device_->createContext(rank, ranks);
  transportContext_->setTimeout(getTimeout());
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer != rank) {
      transportContext_->createPair(peer)->setLocalRank(0);
    }
  }
}

std::string Mesh::address() const {
  std::string all;
  for (int peer = 0; peer < size; ++peer) {
    // This rank's own part is filler.
    const auto& pair = transportContext_->getPair(peer == rank ? (peer + 1) % size : peer);
    const std::vector<char> bytes = pair->address().bytes();
    all.append(bytes.data(), bytes.size());
  }
  return all;
}

void Mesh::connect(const std::vector<std::string>& addresses) {
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank) {
      const size_t length = addresses[peer].size() / size;
      const char* const part = addresses[peer].data() + (rank * length);
      getPair(peer)->connect({part, part + length});
    }
  }
}

void Mesh::cut() {
  // Closing wakes nobody, but a wait that times out fails every other one.
  char byte = 0;
  guarded([&] { createUnboundBuffer(&byte, 1)->waitRecv(std::chrono::milliseconds(1)); });
  closeConnections();
}

}  // namespace plait::comm::library
