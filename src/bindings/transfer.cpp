#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cmath>
#include <unordered_map>

#include "backend/operand.h"
#include "bindings/bindings.h"
#include "comm/transfer/engine.h"
#include "layout/heads.h"

namespace plait::bindings {
namespace {

using TransferEngine = comm::transfer::Engine;
using comm::transfer::Peer;
using comm::transfer::Transfer;
using TensorPieces = std::vector<std::tuple<at::Tensor, std::string, int64_t>>;

comm::Duration duration_of(double seconds, std::string_view operation) {
  require(seconds >= 0, operation, "The timeout is ", seconds, " s. Make it positive.");
  return comm::Duration(std::llround(std::ceil(std::min(seconds, 1e9) * 1000)));
}

comm::Token key_named(const std::string& text, std::string_view operation) {
  const auto key = comm::Token::parse(text);
  require(key.has_value(), operation, "These ", text.size(),
          " characters are not a key. Pass on what `register` returned, unchanged.");
  return *key;
}

/// The tensors of one call, as the engine takes them.
class Loan {
 public:
  explicit Loan(std::string_view operation) : operation_(operation) {}

  comm::transfer::Memory memory_of(const at::Tensor& tensor) {
    require(tensor.layout() == at::kStrided && tensor.is_contiguous() && !tensor.is_meta() &&
                !tensor.is_conj() && !tensor.is_neg() &&
                !tensor.key_set().has(c10::DispatchKey::Python),
            operation_, "Got a tensor of shape ", tensor.sizes(), " that is not plain bytes in a ",
            "row. Use a contiguous tensor with data, or several pieces.");
    storages->push_back(tensor.storage());
    const c10::Device where = tensor.device();
    if (!where.is_cpu() && !devices_.contains(where)) {
      restoring_.reset_device(where);  // Its adaptor leaves it selected.
      c10::impl::VirtualGuardImpl(where.type()).getStream(where).synchronize();
      devices_[where] = backend::device_of(where);
    }
    return {tensor.data_ptr(), tensor.nbytes(), where.is_cpu() ? nullptr : devices_[where]};
  }

  std::vector<comm::transfer::Piece> pieces_of(const TensorPieces& given) {
    std::vector<comm::transfer::Piece> pieces;
    for (const auto& [tensor, key, offset] : given) {
      require(offset >= 0, operation_, "Piece ", pieces.size(), " has the offset ", offset,
              ". Count bytes from the start of the region.");
      pieces.push_back(
          {memory_of(tensor), key_named(key, operation_), static_cast<uint64_t>(offset)});
    }
    return pieces;
  }

  const std::shared_ptr<std::vector<c10::Storage>> storages =
      std::make_shared<std::vector<c10::Storage>>();

 private:
  const std::string_view operation_;
  c10::OptionalDeviceGuard restoring_;
  std::unordered_map<c10::Device, std::shared_ptr<comm::Device>> devices_;
};

// Calls `attempt` without the GIL until it succeeds or the time is up, and lets Ctrl-C through.
void retry_for(comm::Duration timeout, const std::function<bool(comm::Duration)>& attempt) {
  const auto brief = [&](comm::Duration patience) {
    const py::gil_scoped_release released;
    return attempt(patience);
  };
  constexpr comm::Duration kSlice(200);
  for (; !brief(std::min(timeout, kSlice)) && timeout > kSlice; timeout -= kSlice) {
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
  }
}

void bind_cache_routes(py::module_& m) {
  m.def(
      "route_cache",
      [](int64_t heads, int64_t key_heads, int sources, int targets, int target) {
        std::vector<std::array<int64_t, 4>> routes;
        for (const auto& each : layout::route_cache(heads, key_heads, sources, targets, target)) {
          routes.push_back({each.source, each.from, each.to, each.count});
        }
        return routes;
      },
      "heads"_a, "key_heads"_a, "sources"_a, "targets"_a, "target"_a);
  m.def(
      "cached_heads",
      [](int64_t heads, int64_t key_heads, int ranks, int rank) {
        return layout::HeadShare::of(heads, key_heads, ranks, rank).cached_heads();
      },
      "heads"_a, "key_heads"_a, "ranks"_a, "rank"_a);
}

}  // namespace

void bind_transfer(py::module_& m) {
  bind_cache_routes(m);
  py::class_<Transfer, std::shared_ptr<Transfer>>(m, "Transfer")
      .def(
          "is_done", [](Transfer& self) { return self.is_done(); },
          "Whether `wait` would return or raise at once.")
      .def(
          "wait",
          [](Transfer& self) {
            retry_for(comm::Duration::max(), [&](comm::Duration it) { return self.is_done(it); });
            self.wait();
          },
          "Raises its failure.");

  py::class_<TransferEngine>(m, "TransferEngine")
      .def(py::init([](const std::optional<std::string>& name, const std::string& reach,
                       double timeout) {
             require(reach == "host" || reach == "network", "engine", "There is no reach '", reach,
                     "'. Use 'host' or 'network'.");
             return std::make_unique<TransferEngine>(
                 name, reach == "host" ? comm::Reach::kThisHost : comm::Reach::kNetwork,
                 duration_of(timeout, "engine"));
           }),
           "name"_a, "reach"_a, "timeout"_a)
      .def_property_readonly("name", &TransferEngine::name)
      .def_property_readonly("address", &TransferEngine::address, "Whoever has it can connect.")
      .def("close", &TransferEngine::close, ReleaseGil(), "Fails the transfers under way.")
      .def(
          "register",
          [](TransferEngine& self, const at::Tensor& tensor) {
            Loan loan("register");
            return self.register_memory(loan.memory_of(tensor), loan.storages).text();
          },
          "tensor"_a, ReleaseGil(), "The key with which peers read and write its bytes.")
      .def(
          "deregister",
          [](TransferEngine& self, const std::string& key) {
            self.deregister(key_named(key, "deregister"));
          },
          "key"_a, ReleaseGil(), "No peer touches the tensor afterwards.")
      .def("connect", &TransferEngine::connect, "address"_a, ReleaseGil(), "Returns a peer.")
      .def("disconnect", &TransferEngine::disconnect, "peer"_a, ReleaseGil())
      .def("check", &TransferEngine::check, "peer"_a, ReleaseGil(),
           "What errors call the peer. Raises what ended the connection, if it has ended.")
      .def(
          "write",
          [](TransferEngine& self, Peer peer, const TensorPieces& pieces, std::string notice) {
            Loan loan("write");
            return self.write(peer, loan.pieces_of(pieces), std::move(notice), loan.storages);
          },
          "peer"_a, "pieces"_a, "notice"_a = py::bytes(), ReleaseGil(),
          "A piece is (tensor, key, offset in bytes). The notice arrives only if all have landed.")
      .def(
          "read",
          [](TransferEngine& self, Peer peer, const TensorPieces& pieces) {
            Loan loan("read");
            return self.read(peer, loan.pieces_of(pieces), loan.storages);
          },
          "peer"_a, "pieces"_a, ReleaseGil(), "A piece is (tensor, key, offset in bytes).")
      .def("notify", &TransferEngine::notify, "peer"_a, "notice"_a, ReleaseGil(),
           "The bytes arrive once every earlier transfer is done or has failed.")
      .def(
          "receive",
          [](TransferEngine& self, double timeout) -> py::object {
            std::optional<comm::transfer::Notice> notice;
            retry_for(duration_of(timeout, "receive"), [&](comm::Duration patience) {
              notice = self.receive(patience);
              return notice.has_value();
            });
            if (!notice) {
              return py::none();
            }
            return py::make_tuple(notice->peer, py::bytes(notice->text));
          },
          "timeout"_a = 0,
          "The oldest (peer, notice), or None. An empty notice tells that a connection has ended.");
}

}  // namespace plait::bindings
