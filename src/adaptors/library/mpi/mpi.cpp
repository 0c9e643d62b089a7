// MPI cannot take back a collective, and moves it on whenever anyone in the process calls MPI. So
// calls run on copies of their buffers, which are left to MPI if they never finish.
#include <mpi.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstring>

#include "adaptors/library/library.h"
#include "adaptors/library/mpi/runtime.h"

namespace plait::comm::library::mpi {
namespace {

MPI_Datatype type_of(plait_type_t type) {
  switch (type) {
    case PLAIT_INT32:
      return MPI_INT32_T;
    case PLAIT_UINT32:
      return MPI_UINT32_T;
    case PLAIT_INT64:
      return MPI_INT64_T;
    case PLAIT_UINT64:
      return MPI_UINT64_T;
    case PLAIT_FLOAT32:
      return MPI_FLOAT;
    case PLAIT_FLOAT64:
      return MPI_DOUBLE;
    default:
      return MPI_DATATYPE_NULL;
  }
}

MPI_Op operator_of(int reduction) {
  return reduction < PLAIT_AND ? std::array{MPI_SUM, MPI_PROD, MPI_MAX, MPI_MIN}.at(reduction)
                               : std::array{MPI_BAND, MPI_BOR, MPI_BXOR}.at(reduction - PLAIT_AND);
}

class Mpi final : public Library {
 public:
  using Library::Library;

  /// "RANK TAG JOB". The first rank's tag keeps apart communicators that are being made at once.
  std::string open(const plait_cluster_t& cluster) override {
    static std::atomic<int> opened = 0;
    await_runtime(ranks, Duration(cluster.timeout_ms));
    const auto in_use = use_runtime();
    int place = 0;
    check(MPI_Comm_rank(MPI_COMM_WORLD, &place), "MPI_Comm_rank");
    return concat(place, ' ', (place % 512 * 64) + (opened++ % 64), ' ', job_name());
  }

  void connect(const std::vector<std::string>& addresses) override {
    std::vector<int> places;
    for (const std::string& address : addresses) {
      const int place = std::stoi(address);
      require(address.ends_with(' ' + job_name()) && std::ranges::count(places, place) == 0, "mpi",
              "The cluster's ranks belong to different mpiruns. Start all ", ranks,
              " with one, or give those of each a cluster of their own in PLAIT_CLUSTERS.");
      places.push_back(place);
    }
    const int tag = std::stoi(addresses[0].substr(addresses[0].find(' ')));
    const auto in_use = use_runtime();
    MPI_Group world = MPI_GROUP_NULL;
    MPI_Group members = MPI_GROUP_NULL;
    check(MPI_Comm_group(MPI_COMM_WORLD, &world), "MPI_Comm_group");
    check(MPI_Group_incl(world, ranks, places.data(), &members), "MPI_Group_incl");
    check(MPI_Comm_create_group(MPI_COMM_WORLD, members, tag, &comm_), "MPI_Comm_create_group");
    MPI_Group_free(&members);
    MPI_Group_free(&world);
    check(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  }

  void close() override {
    if (!requests_.empty()) {
      std::ignore = copies_.release();
    } else if (comm_ != MPI_COMM_NULL) {
      const auto in_use = use_runtime();
      MPI_Comm_free(&comm_);
    }
  }

  /// MPI has no half types, its minimum and maximum may lose a NaN, and Open MPI's sums of 8 and 16
  /// bits saturate. MPICH 4.0 orders unsigned values as signed ones.
  bool can_reduce(plait_operation_t /*operation*/, DataType type, Reduction reduction) override {
    const bool orders = reduction == Reduction::kMax || reduction == Reduction::kMin;
    return type_of(number_of(type)) != MPI_DATATYPE_NULL &&
           (!orders || type == DataType::kInt32 || type == DataType::kInt64) &&
           (!is_floating(type) || reduction <= Reduction::kProduct);
  }

  void start(Calls calls, void* /*stream*/) override {
    size_t needed = 0;
    for (const auto& call : calls) {
      needed += padded(input_bytes(call)) + padded(output_bytes(call));
    }
    if (needed > room_) {
      copies_ = std::make_unique_for_overwrite<std::byte[]>(needed);
      room_ = needed;
    }
    const auto in_use = use_runtime();
    std::byte* next = copies_.get();
    for (const auto& call : calls) {
      std::byte* const input = next;
      std::byte* const output = input + padded(input_bytes(call));
      next = output + padded(output_bytes(call));
      std::copy_n(static_cast<const std::byte*>(call.input), input_bytes(call), input);
      // The root broadcasts from its one buffer.
      std::byte* const result = call.operation == PLAIT_BROADCAST ? input : output;
      results_.push_back({result, static_cast<std::byte*>(call.output), output_bytes(call)});
      post(call, input, result);
    }
  }

  bool test() override {
    if (requests_.empty()) {
      return true;
    }
    const auto in_use = use_runtime();
    for (; !requests_.empty(); requests_.pop_back()) {
      int is_done = 0;
      check(MPI_Test(&requests_.back(), &is_done, MPI_STATUS_IGNORE), "A call of MPI's");
      if (is_done == 0) {
        return false;
      }
    }
    for (const Result& result : results_) {
      std::copy_n(result.copy, result.bytes, result.output);
    }
    results_.clear();
    return true;
  }

 private:
  struct Result {
    const std::byte* copy;
    std::byte* output;
    size_t bytes;
  };

  static size_t padded(size_t bytes) { return (bytes + 63) / 64 * 64; }

  size_t input_bytes(const plait_library_call_t& call) const {
    const bool has_none =
        call.operation == PLAIT_RECV || (call.operation == PLAIT_BROADCAST && call.peer != rank);
    return has_none ? 0 : bytes_of(call) * (call.operation == PLAIT_REDUCE_SCATTER ? ranks : 1);
  }

  size_t output_bytes(const plait_library_call_t& call) const {
    const bool has_none =
        call.operation == PLAIT_SEND || (call.operation == PLAIT_REDUCE && call.peer != rank);
    return has_none ? 0 : bytes_of(call) * (call.operation == PLAIT_ALL_GATHER ? ranks : 1);
  }

  void post(plait_library_call_t call, const std::byte* input, std::byte* output) {
    const int count = static_cast<int>(call.count);
    if (call.operation == PLAIT_REDUCE_SCATTER && call.count * ranks > INT_MAX) {
      // Open MPI would count the whole input in an int.
      call.operation = PLAIT_REDUCE;
      for (call.peer = 0; call.peer < ranks; ++call.peer) {
        post(call, input + (call.peer * bytes_of(call)), output);
      }
      return;
    }
    MPI_Request* const request = &requests_.emplace_back(MPI_REQUEST_NULL);
    switch (call.operation) {
      case PLAIT_SEND:
        return check(MPI_Isend(input, count, MPI_BYTE, call.peer, 0, comm_, request), "MPI_Isend");
      case PLAIT_RECV:
        return check(MPI_Irecv(output, count, MPI_BYTE, call.peer, 0, comm_, request), "MPI_Irecv");
      case PLAIT_BROADCAST:
        return check(MPI_Ibcast(output, count, MPI_BYTE, call.peer, comm_, request), "MPI_Ibcast");
      case PLAIT_ALL_GATHER:
        return check(
            MPI_Iallgather(input, count, MPI_BYTE, output, count, MPI_BYTE, comm_, request),
            "MPI_Iallgather");
      case PLAIT_REDUCE:
        return check(MPI_Ireduce(input, output, count, type_of(call.type),
                                 operator_of(call.reduction), call.peer, comm_, request),
                     "MPI_Ireduce");
      case PLAIT_ALL_REDUCE:
        return check(MPI_Iallreduce(input, output, count, type_of(call.type),
                                    operator_of(call.reduction), comm_, request),
                     "MPI_Iallreduce");
      default:
        return check(MPI_Ireduce_scatter_block(input, output, count, type_of(call.type),
                                               operator_of(call.reduction), comm_, request),
                     "MPI_Ireduce_scatter_block");
    }
  }

  MPI_Comm comm_ = MPI_COMM_NULL;
  std::vector<MPI_Request> requests_;
  std::vector<Result> results_;
  std::unique_ptr<std::byte[]> copies_;
  size_t room_ = 0;
};

const Table kTable({.name = "mpi", .prepare = begin, .create = create<Mpi>});

}  // namespace
}  // namespace plait::comm::library::mpi

const plait_adaptor_t* plait_adaptor_entry(plait_adaptor_kind_t kind, const char* /*name*/) {
  return plait::comm::library::mpi::kTable.if_asked_for(kind);
}
