#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "comm/bootstrap.h"

namespace plait::comm {
class Communicator;
}

namespace plait::backend {

/// The c10d backend "plait". Returns once every rank has joined.
///
/// A call with `asyncOp` false is done when it returns, and throws there. Others go on in the
/// background, and throw from `Work::wait`. Collectives run in the order of their calls.
/// On an accelerator a call starts after the work that the current stream has, and is done only
/// once any stream may use its result.
c10::intrusive_ptr<c10d::Backend> create_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const comm::Group& group, comm::Duration timeout);

/// A tensor that the other ranks of the host map too, so that collectives on it need no staging.
/// Every rank of `backend`, which must be a "plait" one, calls this; the sizes may differ.
at::Tensor empty(c10d::Backend& backend, at::IntArrayRef sizes, at::ScalarType type);

/// Whether `backend` is a "plait" one whose ranks all map what `empty` gives.
bool shares_memory(c10d::Backend& backend);

/// For what c10d cannot say, such as a put. Null unless `backend` is a "plait" one.
std::shared_ptr<comm::Communicator> communicator_of(c10d::Backend& backend);

}  // namespace plait::backend
