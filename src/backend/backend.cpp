#include "backend/backend.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "backend/calls.h"
#include "backend/membership.h"
#include "backend/operand.h"
#include "backend/sparse.h"
#include "backend/torch_store.h"
#include "base/error.h"
#include "torch_versions.h"

namespace plait::backend {
namespace {

using c10d::OpType;
using Tensors = std::vector<at::Tensor>;

constexpr int kShrinkAborts = 1;  // torch.distributed's SHRINK_ABORT.

template <class Item>
const Item& only_item(std::string_view operation, const std::vector<Item>& items) {
  require(items.size() == 1, operation, "Got ", items.size(),
          " tensors for one rank. Make one call for each.");
  return items.front();
}

// Ranks other than the root give no list.
at::TensorList list_if_any(std::string_view operation, const std::vector<Tensors>& lists) {
  return lists.empty() ? at::TensorList() : at::TensorList(only_item(operation, lists));
}

void check_pairs(std::string_view operation, const Tensors& outputs, const Tensors& inputs) {
  require(outputs.size() == inputs.size(), operation, "Got ", outputs.size(), " outputs for ",
          inputs.size(), " inputs. Give one for each.");
}

template <class CallOptions>
Submission call_of(OpType type, const CallOptions& options, at::TensorList inputs = {},
                   at::TensorList outputs = {}) {
  const bool has_timeout = options.timeout > comm::Duration(0);
  return {type, !options.asyncOp, has_timeout ? std::optional(options.timeout) : std::nullopt,
          inputs, outputs};
}

// From torch 2.14, the new names of collectives lead to the old ones that are overridden here.
class PlaitBackend final : public c10d::Backend {
  using Handle = c10::intrusive_ptr<c10d::Work>;

 public:
  explicit PlaitBackend(std::unique_ptr<comm::Communicator> communicator)
      : c10d::Backend(communicator->rank(), communicator->ranks()),
        group_(communicator->group()),
        membership_(std::move(communicator)) {
    init();
  }

  const std::string getBackendName() const override { return "plait"; }
  std::shared_ptr<comm::Communicator> communicator() { return membership_.communicator(); }

  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const auto& tensor = only_item("all_reduce", tensors);
    auto call = call_of(OpType::ALLREDUCE, options, tensors, tensors);
    if (tensor.is_sparse() && tensor.is_cpu()) {
      call.blocking = true;
      all_reduce_sparse(tensor, options.reduceOp, group_, [&](auto outputs, const auto& input) {
        submit({OpType::ALLGATHER, true, call.timeout, input},
               [&](Plan& plan) { calls::all_gather_list(plan, outputs, input); });
      });
      return submit(call, [](Plan&) {});
    }
    return submit(call, [&](Plan& plan) { calls::all_reduce(plan, tensor, options.reduceOp); });
  }

  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  Handle allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override {
    return submit(call_of(OpType::ALLREDUCE_COALESCED, options, tensors, tensors), [&](Plan& plan) {
      for (const auto& tensor : tensors) {
        calls::all_reduce(plan, tensor, options.reduceOp);
      }
    });
  }

  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return submit(call_of(OpType::REDUCE, options, tensors, tensors), [&](Plan& plan) {
      calls::reduce(plan, only_item("reduce", tensors), options.reduceOp, options.rootRank);
    });
  }

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return submit(call_of(OpType::BROADCAST, options, tensors, tensors), [&](Plan& plan) {
      calls::broadcast(plan, only_item("broadcast", tensors), options.rootRank);
    });
  }

  Handle gather(std::vector<Tensors>& lists, Tensors& inputs,
                const c10d::GatherOptions& options) override {
    const auto outputs = list_if_any("gather", lists);
    return submit(call_of(OpType::GATHER, options, inputs, outputs), [&](Plan& plan) {
      calls::gather_list(plan, outputs, only_item("gather", inputs), options.rootRank);
    });
  }

#if PLAIT_TORCH_AT_LEAST(2, 14)
  Handle gather_single(at::Tensor& output, at::Tensor& input,
                       const c10d::GatherOptions& options) override {
    const auto outputs = options.rootRank == rank_ ? at::TensorList(output) : at::TensorList();
    return submit(call_of(OpType::GATHER, options, input, outputs),
                  [&](Plan& plan) { calls::gather(plan, output, input, options.rootRank); });
  }
#endif

  Handle scatter(Tensors& outputs, std::vector<Tensors>& lists,
                 const c10d::ScatterOptions& options) override {
    const auto inputs = list_if_any("scatter", lists);
    return submit(call_of(OpType::SCATTER, options, inputs, outputs), [&](Plan& plan) {
      calls::scatter_list(plan, only_item("scatter", outputs), inputs, options.rootRank);
    });
  }

  Handle allgather(std::vector<Tensors>& lists, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override {
    const auto& outputs = only_item("all_gather", lists);
    return submit(call_of(OpType::ALLGATHER, options, inputs, outputs), [&](Plan& plan) {
      calls::all_gather_list(plan, outputs, only_item("all_gather", inputs));
    });
  }

  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override {
    return submit(call_of(OpType::_ALLGATHER_BASE, options, input, output),
                  [&](Plan& plan) { calls::all_gather(plan, output, input); });
  }

  /// `lists[rank][i]` receives that rank's `inputs[i]`.
  Handle allgather_coalesced(std::vector<Tensors>& lists, Tensors& inputs,
                             const c10d::AllgatherOptions& options) override {
    Tensors outputs;
    for (const auto& list : lists) {
      check_pairs("all_gather", list, inputs);
      outputs.insert(outputs.end(), list.begin(), list.end());
    }
    return submit(call_of(OpType::ALLGATHER_COALESCED, options, inputs, outputs), [&](Plan& plan) {
      Tensors column(lists.size());
      for (size_t i = 0; i < inputs.size(); ++i) {
        std::ranges::transform(lists, column.begin(), [&](const auto& list) { return list[i]; });
        calls::all_gather_list(plan, column, inputs[i]);
      }
    });
  }

  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override {
    return submit(call_of(OpType::ALLGATHER_COALESCED, options, inputs, outputs), [&](Plan& plan) {
      check_pairs("all_gather", outputs, inputs);
      for (size_t i = 0; i < inputs.size(); ++i) {
        calls::all_gather(plan, outputs[i], inputs[i]);
      }
    });
  }

  Handle reduce_scatter(Tensors& outputs, std::vector<Tensors>& lists,
                        const c10d::ReduceScatterOptions& options) override {
    const auto& inputs = only_item("reduce_scatter", lists);
    return submit(call_of(OpType::REDUCE_SCATTER, options, inputs, outputs), [&](Plan& plan) {
      const auto& output = only_item("reduce_scatter", outputs);
      calls::reduce_scatter_list(plan, output, inputs, options.reduceOp);
    });
  }

  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override {
    return submit(call_of(OpType::_REDUCE_SCATTER_BASE, options, input, output), [&](Plan& plan) {
      calls::reduce_scatter(plan, output, input, options.reduceOp);
    });
  }

  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override {
    return submit(call_of(OpType::_REDUCE_SCATTER_BASE, options, inputs, outputs), [&](Plan& plan) {
      check_pairs("reduce_scatter", outputs, inputs);
      for (size_t i = 0; i < inputs.size(); ++i) {
        calls::reduce_scatter(plan, outputs[i], inputs[i], options.reduceOp);
      }
    });
  }

  Handle alltoall(Tensors& outputs, Tensors& inputs,
                  const c10d::AllToAllOptions& options) override {
    return submit(call_of(OpType::ALLTOALL, options, inputs, outputs),
                  [&](Plan& plan) { calls::all_to_all_list(plan, outputs, inputs); });
  }

  Handle alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                       std::vector<int64_t>& input_rows,
                       const c10d::AllToAllOptions& options) override {
    return submit(call_of(OpType::ALLTOALL_BASE, options, input, output), [&](Plan& plan) {
      calls::all_to_all(plan, output, output_rows, input, input_rows);
    });
  }

  Handle send(Tensors& tensors, int peer, int tag) override {
    return submit({.type = OpType::SEND, .inputs = tensors},
                  [&](Plan& plan) { calls::send(plan, only_item("send", tensors), peer, tag); });
  }

  Handle recv(Tensors& tensors, int peer, int tag) override {
    return submit({.type = OpType::RECV, .inputs = tensors, .outputs = tensors}, [&](Plan& plan) {
      require(peer != comm::kAnyRank, "recv", "There is no rank ", peer,
              ". Give no source to receive from any rank.");
      calls::receive(plan, only_item("recv", tensors), peer, tag);
    });
  }

  Handle recvAnysource(Tensors& tensors, int tag) override {
    return submit(
        {.type = OpType::RECVANYSOURCE, .inputs = tensors, .outputs = tensors},
        [&](Plan& plan) { calls::receive(plan, only_item("recv", tensors), comm::kAnyRank, tag); });
  }

  Handle barrier(const c10d::BarrierOptions& options) override {
    return submit(call_of(OpType::BARRIER, options),
                  [](Plan& plan) { plan.add(comm::Task::barrier()); });
  }

  /// Every barrier names all the late ranks.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    auto blocking = options;
    blocking.asyncOp = false;
    barrier(blocking);
  }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { membership_.begin_batch(); }
  Handle endCoalescing() override { return membership_.end_batch(); }

#if !PLAIT_TORCH_AT_LEAST(2, 14)
  /// Every rank counts from 0, so there is nothing to agree on.
  void setSequenceNumberForGroup() override {}
#endif
  uint64_t getSequenceNumberForGroup() override { return membership_.collectives(); }

  void setTimeout(comm::Duration timeout) override {
    membership_.communicator()->set_timeout(timeout);
  }

  c10::intrusive_ptr<Options> getBackendOptions() override {
    auto options = c10::make_intrusive<Options>("plait", membership_.communicator()->timeout());
    options->group_name = getGroupUid();
    options->global_ranks_in_group.assign(group_.job_ranks.begin(), group_.job_ranks.end());
    return options;
  }

  bool supportsSplitting() const override { return true; }

  /// Meets through `store`, so ranks outside the new group need not take part.
  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) override {
    comm::Group part{.rank = static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin()),
                     .ranks = static_cast<int>(ranks.size())};
    for (const int member : ranks) {
      require(0 <= member && member < size_, "split", "There is no rank ", member, " among ", size_,
              " ranks. Number them from 0.");
      part.job_ranks.push_back(group_.job_rank(member));
    }
    if (part.rank == part.ranks) {
      return nullptr;
    }
    // Groups of one split may have been given the same name, and so the same store.
    TorchStore corner(store, concat("split/", c10::Join(",", ranks)), part.rank);
    const auto timeout = options ? options->timeout : membership_.communicator()->timeout();
    return c10::make_intrusive<PlaitBackend>(
        std::make_unique<comm::Communicator>(corner, part, timeout, equipment_of_setting()));
  }

  bool supportsShrinking() const override { return true; }

  c10::intrusive_ptr<Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                     const c10::intrusive_ptr<Options>& options) override {
    const auto peers = membership_.communicator();
    if ((flags & kShrinkAborts) == 0) {
      peers->drain();
    }
    auto rest = peers->shrink({excluded.begin(), excluded.end()});
    // torch numbers the new group by the list alone.
    if (const auto expected = size_ - std::ssize(excluded); rest->ranks() != expected) {
      fail<PeerLost>("shrink", "Only ", rest->ranks(), " of the ", expected,
                     " ranks that should remain took part. Exclude every rank that was lost.");
    }
    if (options) {
      rest->set_timeout(options->timeout);
    }
    return c10::make_intrusive<PlaitBackend>(std::move(rest));
  }

  c10d::ErrorType getError() override {
    try {
      if (const auto failure = membership_.communicator()->error()) {
        std::rethrow_exception(failure);
      }
      return c10d::ErrorType::SUCCESS;
    } catch (const Timeout&) {
      return c10d::ErrorType::TIMEOUT;
    } catch (const PeerLost&) {
      return c10d::ErrorType::REMOTE_ERROR;
    } catch (const std::exception&) {
      return c10d::ErrorType::COMM_ERROR;
    }
  }

  void abort() override {
    if (const auto peers = membership_.communicator_if_any()) {
      peers->abort();
    }
  }

  void shutdown() override { membership_.leave(); }

 private:
  template <class Fill>
  Handle submit(const Submission& call, const Fill& fill) {
    try {
      Plan plan(rank_, size_);
      fill(plan);
      return membership_.submit(call, std::move(plan));
    } catch (...) {
      // torch does not end a batch that an exception interrupts.
      membership_.cancel_batch(std::current_exception());
      throw;
    }
  }

  const comm::Group group_;
  Membership membership_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> create_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const comm::Group& group, comm::Duration timeout) {
  TorchStore corner(store, "backend", group.rank);
  return c10::make_intrusive<PlaitBackend>(
      std::make_unique<comm::Communicator>(corner, group, timeout, equipment_of_setting()));
}

at::Tensor empty(c10d::Backend& backend, at::IntArrayRef sizes, at::ScalarType type) {
  auto* const own = dynamic_cast<PlaitBackend*>(&backend);
  require(own != nullptr, "empty", "The group's backend for CPU tensors is ",
          backend.getBackendName(), ". Use a plait group, or torch.empty.");
  require(std::ranges::all_of(sizes, [](int64_t size) { return size >= 0; }), "empty", "The shape ",
          sizes, " has a negative size. Give sizes from 0.");
  auto memory = own->communicator()->allocate(
      at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(type)));
  void* const data = memory.get();
  return at::from_blob(
      data, sizes, [memory = std::move(memory)](void*) mutable { memory.reset(); }, type);
}

bool shares_memory(c10d::Backend& backend) {
  const auto peers = communicator_of(backend);
  return peers && peers->topology().is_one_host();
}

std::shared_ptr<comm::Communicator> communicator_of(c10d::Backend& backend) {
  auto* const own = dynamic_cast<PlaitBackend*>(&backend);
  return own != nullptr ? own->communicator() : nullptr;
}

}  // namespace plait::backend
