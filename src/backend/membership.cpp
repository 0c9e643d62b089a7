#include "backend/membership.h"

#include <c10/core/DeviceGuard.h>

#include <utility>

#include "backend/operand.h"
#include "base/error.h"

namespace plait::backend {

Membership::Membership(std::unique_ptr<comm::Communicator> communicator)
    : communicator_(std::move(communicator)) {}

std::shared_ptr<comm::Communicator> Membership::communicator() {
  origin_.require_here("backend");
  auto peers = communicator_if_any();
  require(peers != nullptr, "backend", "The process group has been shut down. Create a new one.");
  return peers;
}

std::shared_ptr<comm::Communicator> Membership::communicator_if_any() {
  if (!origin_.is_here()) {
    return nullptr;
  }
  const std::scoped_lock lock(mutex_);
  return communicator_;
}

c10::intrusive_ptr<Work> Membership::submit(const Submission& call, Plan plan) {
  const auto peers = communicator();
  Batch* const batch = own_batch();
  const bool counts = !c10d::isP2POp(call.type) && !plan.tasks().empty();
  for (const auto& task : plan.tasks()) {  // A refused call neither counts nor joins a batch.
    comm::check(task, plan.rank(), plan.ranks());
  }
  const auto accelerator = plan.accelerator();
  if (accelerator) {
    const c10::DeviceGuard restoring(*accelerator);
    serve(*peers, *accelerator);
    plan.follow_stream();
  }
  auto work = c10::make_intrusive<Work>(plan.rank(), call.type, collectives_ += counts ? 1 : 0,
                                        call.inputs, call.outputs.vec());
  // Earlier collectives may have yet to write what the plan packs.
  if (call.blocking && !batch && !accelerator && (!plan.packs() || has_finished_collectives())) {
    plan.pack();
    for (const auto& task : plan.tasks()) {
      peers->run(task, call.timeout);
    }
    plan.unpack();
    work->succeed();
    return work;
  }

  const auto operation = batch ? batch->operation : std::make_shared<Operation>();
  work->join(operation, std::move(plan), call.timeout);
  if (batch) {
    batch->outputs.insert(batch->outputs.end(), call.outputs.begin(), call.outputs.end());
    if (!call.blocking) {
      return work;
    }
    batch->operation = std::make_shared<Operation>();
  }
  start(*operation, peers);
  if (call.blocking) {
    operation->wait();
    operation->release();
    if (const auto failure = operation->failure()) {
      std::rethrow_exception(failure);
    }
  }
  return work;
}

void Membership::begin_batch() {
  origin_.require_here("backend");
  const std::scoped_lock lock(mutex_);
  batches_.try_emplace(std::this_thread::get_id());
}

c10::intrusive_ptr<Work> Membership::end_batch() {
  const auto peers = communicator();
  auto batch = take_batch();
  require(batch.has_value(), "end_coalescing",
          "This thread has no batch, or a refused call ended it. Begin one first.");
  auto work = c10::make_intrusive<Work>(peers->rank(), c10d::OpType::COALESCED, collectives(),
                                        at::TensorList(), std::move(batch->outputs));
  work->join(batch->operation, Plan(peers->rank(), peers->ranks()), std::nullopt);
  start(*batch->operation, peers);
  return work;
}

void Membership::cancel_batch(const std::exception_ptr& reason) {
  if (const auto batch = origin_.is_here() ? take_batch() : std::nullopt) {
    batch->operation->cancel(reason);
  }
}

void Membership::leave() {
  if (const auto peers = communicator_if_any()) {
    peers->drain();
    const std::scoped_lock lock(mutex_);
    communicator_.reset();
  }
}

void Membership::start(Operation& operation, const std::shared_ptr<comm::Communicator>& peers) {
  if (auto request = operation.start(peers); operation.has_collectives()) {
    const std::scoped_lock lock(mutex_);
    latest_collectives_ = std::move(request);
  }
}

bool Membership::has_finished_collectives() {
  const std::scoped_lock lock(mutex_);
  return !latest_collectives_ || latest_collectives_->is_done();
}

Membership::Batch* Membership::own_batch() {
  const std::scoped_lock lock(mutex_);
  const auto found = batches_.find(std::this_thread::get_id());
  return found == batches_.end() ? nullptr : &found->second;
}

std::optional<Membership::Batch> Membership::take_batch() {
  const std::scoped_lock lock(mutex_);
  auto node = batches_.extract(std::this_thread::get_id());
  return node ? std::optional(std::move(node.mapped())) : std::nullopt;
}

}  // namespace plait::backend
