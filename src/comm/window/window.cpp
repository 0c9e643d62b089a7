#include "comm/window/window.h"

#include <algorithm>
#include <utility>

#include "comm/window/porter.h"

namespace plait::comm {

Window::Window(WindowParts parts, std::shared_ptr<Porter> porter)
    : parts_(std::move(parts)),
      porter_(std::move(porter)),
      alarm_(porter_->alarm()),
      maps_all_(std::ranges::all_of(parts_.mappings,
                                    [](const auto& mapping) { return mapping.board != nullptr; })) {
  board_of(rank())->is_open = 1;
  porter_->add(*this);
}

Window::~Window() {
  if (!origin_.is_here()) {
    return;
  }
  if (const auto tenant = tenant_.lock()) {
    tenant->leave();
  }
  porter_->remove(*this);
}

int Window::spins() const { return porter_->spins(); }

bool Window::admit(const std::shared_ptr<Tenant>& tenant) {
  const std::scoped_lock lock(admission_);
  const bool is_vacant = tenant_.expired();
  if (is_vacant) {
    tenant_ = tenant;
    resident_ = tenant.get();
    ++tenants_;
  }
  return is_vacant;
}

void Window::dismiss(const Tenant& tenant) {
  const std::scoped_lock lock(admission_);
  if (resident_ == &tenant) {
    resident_ = nullptr;
  }
}

Window::Mark Window::mark() const {
  const std::scoped_lock lock(admission_);
  return has_tenant() ? Mark{tenants_, resident_.load()->orders()} : Mark{};
}

bool Window::has_passed(const Mark& mark) const {
  const std::scoped_lock lock(admission_);
  return !has_tenant() || mark.tenant != tenants_ || resident_.load()->has_started(mark.orders);
}

void Window::check_peer(std::string_view operation, int peer) const {
  require(0 <= peer && peer < ranks(), operation, "The peer is ", peer, ". Use a rank from 0 to ",
          ranks() - 1, '.');
}

void Window::check(const Access& access) const {
  const auto refuse = [&](const auto&... parts) { fail<UsageError>(access.name(), parts...); };
  origin_.require_here(access.name());
  switch (fault_of(access)) {
    case Fault::kNone:
      return;
    case Fault::kPeer:
      return check_peer(access.name(), access.peer);
    case Fault::kBounds:
      return refuse(access.bytes, " bytes at offset ", access.offset,
                    " lie outside the window, which has ", bytes(), " bytes.");
    case Fault::kSignal:
      refuse_signal(access.name(), access.counter);
    case Fault::kAlignment:
      return refuse("The offset is ", access.offset, ". Use a multiple of 8.");
    case Fault::kNull:
      return refuse("The buffer of ", access.bytes, " bytes is null.");
    case Fault::kDevice:
      return refuse("The buffer is on a device, but the window is in host memory.");
  }
}

std::exception_ptr Window::refusal_of(const Access& access) const {
  return std::make_exception_ptr(UsageError(
      access.name(),
      concat("The window was freed on ", group().name(access.peer),
             access.kind == Access::Kind::kFlush  ? " before all that was put there had landed"
             : access.kind == Access::Kind::kWait ? " before it gave this signal"
                                                  : "",
             ". Free a window only once the other ranks are done with it.")));
}

// Each look takes the counter's cache line from its writer, and no signal takes less than a pause.
void Window::spin_for(const Access& wait) const {
  const uint64_t most = spins();
  for (uint64_t seen = 0, idle = 0; !alarm_;) {
    const uint64_t now = count(wait.peer, wait.counter);
    idle = std::exchange(seen, now) == now ? idle : 0;
    if (now >= wait.value || idle >= most) {
      return;
    }
    for (uint64_t pauses = std::min(wait.value - now, most); pauses > 0; --pauses, ++idle) {
      relax();
    }
  }
}

void Window::run(const Access& access) {
  check(access);
  if (access.kind == Access::Kind::kWait && board_of(access.peer) != nullptr) {
    spin_for(access);
  }
  if (try_at_once(access)) {
    return;
  }
  porter_->run(*this, access);
}

std::shared_ptr<Request> Window::start(const Access& access, RequestOptions options) {
  check(access);
  const bool is_done = !options.is_ready && !options.before && try_at_once(access);
  return is_done ? Porter::finished(std::move(options))
                 : porter_->start(*this, access, std::move(options));
}

void Window::check_wait(int peer, int signal, uint64_t count, Duration waited) {
  const Access access = Access::wait(peer, signal, count);
  check(access);
  porter_->check_wait(*this, access, waited);
}

}  // namespace plait::comm
