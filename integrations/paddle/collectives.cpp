// Paddle's xccl entries. Collectives block; sends and receives go on until their stream is awaited.
#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "comm/api/part.h"
#include "plugin.h"

namespace plait::paddle_plugin {
namespace {

int64_t number_in(const char* variable, int64_t fallback) {
  const char* text = std::getenv(variable);
  if (text == nullptr) {
    return fallback;
  }
  int64_t number = 0;
  const char* end = text + std::strlen(text);
  const auto [stop, error] = std::from_chars(text, end, number);
  if (error != std::errc() || stop != end || number < 0) {
    fail(std::string("[paddle] ") + variable + "=" + text + " must be a whole number.");
  }
  return number;
}

int64_t timeout_ms() { return number_in("PADDLE_PG_TIMEOUT", 1'800'000); }

plait_comm_t comm_of(C_CCLComm comm) { return reinterpret_cast<plait_comm_t>(comm); }

C_Status make_id(C_CCLRootId* id) {
  const bool is_local = number_in("PADDLE_LOCAL_SIZE", 0) == number_in("PADDLE_TRAINERS_NUM", 1);
  check(plait_unique_id_create(static_cast<char*>(id->data),
                               is_local ? PLAIT_REACH_THIS_HOST : PLAIT_REACH_NETWORK,
                               timeout_ms()));
  return C_SUCCESS;
}

C_Status join(size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* result) {
  mend_contexts();
  plait_comm_t comm = nullptr;
  const auto* text = static_cast<const char*>(id->data);
  check(std::cmp_equal(ranks, number_in("PADDLE_TRAINERS_NUM", 1))
            ? plait_comm_init(&comm, ranks, text, rank, timeout_ms())
            : comm::api::init_part(&comm, ranks, text, rank, number_in("PADDLE_TRAINER_ID", rank),
                                   timeout_ms()));
  *result = reinterpret_cast<C_CCLComm>(comm);
  return C_SUCCESS;
}

// A program that raised may have left a send or a receive that nobody will match.
C_Status leave(C_CCLComm comm) {
  if (!winds_down()) {
    plait_comm_abort(comm_of(comm));
  }
  plait_comm_destroy(comm_of(comm));
  return C_SUCCESS;
}

C_Status all_reduce(void* input, void* output, size_t count, C_DataType dtype, C_CCLReduceOp op,
                    C_CCLComm comm, C_Stream stream) {
  const Elements all(count, dtype);
  finish(stream);
  check(plait_all_reduce(input, output, all.count, all.type, all.reduction(op), comm_of(comm),
                         nullptr));
  return C_SUCCESS;
}

C_Status broadcast(void* buffer, size_t count, C_DataType dtype, size_t root, C_CCLComm comm,
                   C_Stream stream) {
  const Elements all(count, dtype);
  finish(stream);
  check(plait_broadcast(buffer, buffer, all.count, all.type, root, comm_of(comm), nullptr));
  return C_SUCCESS;
}

C_Status reduce(void* input, void* output, size_t count, C_DataType dtype, C_CCLReduceOp op,
                size_t root, C_CCLComm comm, C_Stream stream) {
  const Elements all(count, dtype);
  finish(stream);
  check(plait_reduce(input, output, all.count, all.type, all.reduction(op), root, comm_of(comm),
                     nullptr));
  return C_SUCCESS;
}

C_Status all_gather(void* input, void* output, size_t count, C_DataType dtype, C_CCLComm comm,
                    C_Stream stream) {
  const Elements part(count, dtype);
  finish(stream);
  check(plait_all_gather(input, output, part.count, part.type, comm_of(comm), nullptr));
  return C_SUCCESS;
}

C_Status reduce_scatter(void* input, void* output, size_t count, C_DataType dtype, C_CCLReduceOp op,
                        C_CCLComm comm, C_Stream stream) {
  const Elements part(count, dtype);
  finish(stream);
  check(plait_reduce_scatter(input, output, part.count, part.type, part.reduction(op),
                             comm_of(comm), nullptr));
  return C_SUCCESS;
}

// Each part is a tensor of its own, anywhere in memory, so the parts are packed.
C_Status all_to_all(const void** inputs, const size_t* input_counts, const C_DataType* input_types,
                    void** outputs, const size_t* output_counts, const C_DataType* output_types,
                    size_t /*rank*/, size_t ranks, C_CCLComm comm, C_Stream stream) {
  struct Packed {
    Packed(const size_t* sizes, const C_DataType* dtypes, size_t ranks) {
      for (size_t peer = 0; peer < ranks; ++peer) {
        offsets.push_back(peer == 0 ? 0 : offsets.back() + counts.back());
        counts.push_back(Elements(sizes[peer], dtypes[peer]).bytes);
      }
      bytes.resize(offsets.back() + counts.back());
    }
    std::vector<size_t> counts, offsets;
    std::vector<char> bytes;
  } sent(input_counts, input_types, ranks), received(output_counts, output_types, ranks);
  finish(stream);
  for (size_t peer = 0; peer < ranks; ++peer) {
    std::copy_n(static_cast<const char*>(inputs[peer]), sent.counts[peer],
                sent.bytes.data() + sent.offsets[peer]);
  }
  check(plait_all_to_allv(sent.bytes.data(), sent.counts.data(), sent.offsets.data(),
                          received.bytes.data(), received.counts.data(), received.offsets.data(),
                          PLAIT_UINT8, comm_of(comm), nullptr));
  for (size_t peer = 0; peer < ranks; ++peer) {
    std::copy_n(received.bytes.data() + received.offsets[peer], received.counts[peer],
                static_cast<char*>(outputs[peer]));
  }
  return C_SUCCESS;
}

// It sends a copy, since Paddle may free or overwrite the tensor as soon as this returns.
C_Status send(void* input, size_t count, C_DataType dtype, size_t peer, C_CCLComm comm,
              C_Stream stream) {
  const Elements all(count, dtype);
  finish_writing(stream, input, all.bytes);
  const auto* first = static_cast<const char*>(input);
  const auto sent = std::make_shared<std::vector<char>>(first, first + all.bytes);
  plait_request_t request = nullptr;
  check(plait_send(sent->data(), all.count, all.type, peer, 0, comm_of(comm), &request));
  enqueue(stream, request, sent);
  return C_SUCCESS;
}

thread_local int open_batches = 0;

// Kernels read memory without asking their stream, so its receives end with their call. In a
// gather, which Paddle marks as a batch, the root receives before it sends.
C_Status settle() {
  if (open_batches == 0) {
    finish_receiving(compute_stream());
  }
  return C_SUCCESS;
}

C_Status receive(void* output, size_t count, C_DataType dtype, size_t peer, C_CCLComm comm,
                 C_Stream stream) {
  const Elements all(count, dtype);
  finish_writing(stream, output, all.bytes);
  plait_request_t request = nullptr;
  check(plait_recv(output, all.count, all.type, peer, 0, comm_of(comm), &request));
  enqueue(stream, request, nullptr, output, all.bytes);
  return settle();
}

}  // namespace

Elements::Elements(size_t elements, C_DataType dtype)
    : is_complex(dtype == COMPLEX64 || dtype == COMPLEX128),
      count(is_complex ? 2 * elements : elements) {
  struct Row {
    C_DataType dtype;
    plait_type_t type;
    size_t bytes;
  };
  static constexpr Row kRows[] = {
      {BOOL, PLAIT_BOOL, 1},         {INT8, PLAIT_INT8, 1},          {UINT8, PLAIT_UINT8, 1},
      {INT16, PLAIT_INT16, 2},       {INT32, PLAIT_INT32, 4},        {UINT32, PLAIT_UINT32, 4},
      {INT64, PLAIT_INT64, 8},       {UINT64, PLAIT_UINT64, 8},      {FLOAT16, PLAIT_FLOAT16, 2},
      {BFLOAT16, PLAIT_BFLOAT16, 2}, {FLOAT32, PLAIT_FLOAT32, 4},    {FLOAT64, PLAIT_FLOAT64, 8},
      {COMPLEX64, PLAIT_FLOAT32, 8}, {COMPLEX128, PLAIT_FLOAT64, 16}};
  const Row* row = std::ranges::find(kRows, dtype, &Row::dtype);
  if (row == std::end(kRows)) {
    fail("[paddle] Plait has no type for Paddle's number " + std::to_string(dtype) +
         ". View the tensor as another type.");
  }
  type = row->type;
  bytes = elements * row->bytes;
}

plait_reduction_t Elements::reduction(C_CCLReduceOp op) const {
  if (is_complex && op != SUM && op != AVG) {
    fail("[paddle] Complex numbers can be summed or averaged, but not otherwise reduced.");
  }
  static constexpr plait_reduction_t kReductions[] = {PLAIT_SUM, PLAIT_AVERAGE, PLAIT_MAX,
                                                      PLAIT_MIN, PLAIT_PRODUCT};
  return kReductions[op];
}

void add_collectives(C_DeviceInterface& table) {
  table.xccl_get_unique_id_size = [](size_t* bytes) {
    return *bytes = PLAIT_UNIQUE_ID_BYTES, C_SUCCESS;
  };
  table.xccl_get_unique_id = make_id;
  table.xccl_comm_init_rank = join;
  table.xccl_destroy_comm = leave;
  table.xccl_all_reduce = all_reduce;
  table.xccl_broadcast = broadcast;
  table.xccl_reduce = reduce;
  table.xccl_all_gather = all_gather;
  table.xccl_reduce_scatter = reduce_scatter;
  table.xccl_all_to_all = all_to_all;
  table.xccl_send = send;
  table.xccl_recv = receive;
  table.xccl_group_start = [] { return ++open_batches, C_SUCCESS; };
  table.xccl_group_end = [] { return --open_batches, settle(); };
}

}  // namespace plait::paddle_plugin
