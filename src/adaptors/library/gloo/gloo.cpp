// Gloo runs the algorithms, in place, and reduces with Plait's own kernels.
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/broadcast.h>
#include <gloo/reduce.h>

#include <algorithm>

#include "adaptors/library/gloo/mesh.h"
#include "adaptors/library/library.h"
#include "adaptors/library/worker.h"
#include "comm/reduce.h"

namespace plait::comm::library {
namespace {

/// Gloo wants a type only for its size.
template <class Options>
void set_output(Options& options, void* output, size_t count, size_t width) {
  width == 1   ? options.setOutput(static_cast<uint8_t*>(output), count)
  : width == 2 ? options.setOutput(static_cast<uint16_t*>(output), count)
  : width == 4 ? options.setOutput(static_cast<uint32_t*>(output), count)
               : options.setOutput(static_cast<uint64_t*>(output), count);
}

class Gloo final : public Library {
 public:
  using Library::Library;

  /// The length of the TCP address, a space, that address, and one for verbs if there is one.
  std::string open(const plait_cluster_t& cluster) override {
    is_bcube_ = value_in(cluster.variant, "ALGO") == "Bcube";
    if (const std::string segment = value_in(cluster.variant, "SEGMENT_KIB"); !segment.empty()) {
      segment_bytes_ = std::stoul(segment) << 10;
    }
    mesh_ = Mesh::over_tcp(cluster.interface, rank, ranks);
    verbs_ = Mesh::over_verbs(cluster.interface, rank, ranks);
    const std::string tcp = mesh_->address();
    return concat(tcp.size(), ' ', tcp, verbs_ ? verbs_->address() : "");
  }

  void connect(const std::vector<std::string>& addresses) override {
    std::vector<std::string> tcp;
    std::vector<std::string> verbs;
    for (const std::string& address : addresses) {
      const size_t start = address.find(' ') + 1;
      tcp.push_back(address.substr(start, std::stoul(address)));
      verbs.push_back(address.substr(start + tcp.back().size()));
    }
    const bool all_have_verbs = std::ranges::none_of(verbs, &std::string::empty);
    if (all_have_verbs) {
      mesh_ = verbs_;
    } else if (verbs_) {
      notify("gloo", "Using TCP, since another rank of the cluster cannot use an RDMA device.");
    }
    verbs_ = nullptr;
    mesh_->connect(all_have_verbs ? verbs : tcp);
  }

  void close() override {
    if (worker_.is_busy()) {
      const std::scoped_lock lock(touching_);
      is_closed_ = true;
      mesh_->cut();
    }
  }

  /// Gloo would round the partial sums of half types.
  bool can_reduce(plait_operation_t operation, DataType type, Reduction reduction) override {
    return operation != PLAIT_REDUCE_SCATTER && (!is_half(type) || is_extreme(reduction)) &&
           reducer_for(type, reduction).reduce != nullptr;
  }

  void start(Calls calls, void* /*stream*/) override {
    worker_.start([this, own = shared_from_this(), all = std::vector(calls.begin(), calls.end())] {
      const auto transfers = std::ranges::find_if(all, is_transfer);
      std::for_each(all.begin(), transfers, [&](const auto& call) { run(call); });
      transfer({transfers, all.end()});
    });
  }

  bool test() override { return worker_.test(); }

 private:
  /// For as long as the worker reads or writes the caller's buffers.
  std::unique_lock<std::mutex> touch() {
    std::unique_lock lock(touching_);
    if (is_closed_) {
      fail("gloo", "The library was closed.");
    }
    return lock;
  }

  void run(const plait_library_call_t& call) {
    const size_t bytes = bytes_of(call);
    auto* output = static_cast<std::byte*>(call.output);
    if (call.operation == PLAIT_REDUCE && call.peer != rank) {
      partial_.resize(std::max(partial_.size(), bytes));
      output = partial_.data();
    }
    if (call.operation != PLAIT_BROADCAST || call.peer == rank) {
      const auto lock = touch();
      copy_bytes(static_cast<const std::byte*>(call.input),
                 {output + (call.operation == PLAIT_ALL_GATHER ? rank * bytes : 0)}, bytes);
    }
    if (call.operation == PLAIT_BROADCAST) {
      gloo::BroadcastOptions options(mesh_);
      set_output(options, output, bytes, 1);
      options.setRoot(call.peer);
      options.setTag(++tag_);
      gloo::broadcast(options);
    } else if (call.operation == PLAIT_ALL_GATHER) {
      gloo::AllgatherOptions options(mesh_);
      set_output(options, output, ranks * bytes, 1);
      options.setTag(++tag_);
      gloo::allgather(options);
    } else if (call.operation == PLAIT_REDUCE) {
      auto options = reducing<gloo::ReduceOptions>(call, output);
      options.setRoot(call.peer);
      gloo::reduce(options);
    } else {
      auto options = reducing<gloo::AllreduceOptions>(call, output);
      using Algorithm = gloo::AllreduceOptions::Algorithm;
      options.setAlgorithm(is_bcube_ ? Algorithm::BCUBE : Algorithm::RING);
      gloo::allreduce(options);
    }
  }

  template <class Options>
  Options reducing(const plait_library_call_t& call, void* output) {
    const DataType type = type_numbered(call.type).value();
    const auto reduce = reducer_for(type, reduction_numbered(call.reduction).value()).reduce;
    Options options(mesh_);
    set_output(options, output, call.count, size_of(type));
    options.setTag(++tag_);
    options.setMaxSegmentSize(segment_bytes_);
    options.setReduceFunction([=, this](void* sum, const void* a, const void* b, size_t count) {
      const Source sources[] = {{static_cast<const std::byte*>(a)},
                                {static_cast<const std::byte*>(b)}};
      const Target targets[] = {{static_cast<std::byte*>(sum)}};
      const auto lock = touch();
      reduce({.sources = sources, .targets = targets, .count = count});
    });
    return options;
  }

  void transfer(Calls calls) {
    std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> buffers;
    for (const auto& call : calls) {
      const bool is_send = call.operation == PLAIT_SEND;
      const auto& buffer = buffers.emplace_back(mesh_->createUnboundBuffer(
          is_send ? const_cast<void*>(call.input) : call.output, call.count));
      is_send ? buffer->send(call.peer, sent_[call.peer]++)
              : buffer->recv(call.peer, received_[call.peer]++);
    }
    for (size_t index = 0; index < calls.size(); ++index) {
      calls[index].operation == PLAIT_SEND ? buffers[index]->waitSend()
                                           : buffers[index]->waitRecv();
    }
  }

  std::shared_ptr<Mesh> mesh_;
  std::shared_ptr<Mesh> verbs_;
  bool is_bcube_ = false;
  size_t segment_bytes_ = size_t{1} << 20;
  uint32_t tag_ = 0;
  /// Each transfer of a pair has a slot of its own. Those of collectives start at 2^56.
  std::vector<uint64_t> sent_ = std::vector<uint64_t>(ranks);
  std::vector<uint64_t> received_ = sent_;
  std::vector<std::byte> partial_;
  std::mutex touching_;
  bool is_closed_ = false;
  Worker worker_;
};

constexpr const char* kVariants[] = {"ALGO=Bcube", "SEGMENT_KIB=256", "SEGMENT_KIB=4096"};
const Table kTable({.name = "gloo", .create = create<Gloo>, .variants = [] {
                      return Variants(kVariants);
                    }});

}  // namespace
}  // namespace plait::comm::library

const plait_adaptor_t* plait_adaptor_entry(plait_adaptor_kind_t kind, const char* /*name*/) {
  return plait::comm::library::kTable.if_asked_for(kind);
}
