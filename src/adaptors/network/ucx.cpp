// A link is an endpoint. Packets are eager active messages, and reads are gets.
#include <chrono>
#include <random>

#include "adaptors/network/ucx_port.h"
#include "comm/plugins/network_table.h"

namespace plait::comm {
namespace {

constexpr size_t kMostSends = 8;
constexpr auto kLongestClose = std::chrono::seconds(1);

uint64_t random_cookie() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

class UcxLink {
 public:
  UcxLink(UcxPort& port, bool /*is_for_memory*/)
      : port_(port), address_(std::string(pack(own_cookie_)) + port.address()) {
    port_.inboxes().emplace(own_cookie_, &inbox_);
  }

  // By force, which needs no word from the peer, and cancels what is under way.
  ~UcxLink() {
    port_.inboxes().erase(own_cookie_);
    if (endpoint_ == nullptr) {
      return;
    }
    ucp_request_param_t parameters = {};
    parameters.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    parameters.flags = UCP_EP_CLOSE_FLAG_FORCE;
    begin(PLAIT_UCX(ucp_ep_close_nbx)(endpoint_, &parameters), work_.emplace_back());
    const auto deadline = std::chrono::steady_clock::now() + kLongestClose;
    for (retire(); !work_.empty() && std::chrono::steady_clock::now() < deadline; retire()) {
      PLAIT_UCX(ucp_worker_progress)(port_.worker());
    }
    port_.stir();
  }
  UcxLink(const UcxLink&) = delete;
  UcxLink& operator=(const UcxLink&) = delete;

  const std::string& address() const { return address_; }

  plait_link_info_t connect(std::string_view address, int /*connection*/) {
    peers_cookie_ = unpack<uint64_t>(address);
    const std::string worker(address.substr(sizeof peers_cookie_));
    ucp_ep_params_t parameters = {};
    parameters.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    parameters.address = reinterpret_cast<const ucp_address_t*>(worker.data());
    parameters.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    parameters.err_handler = {[](void* link, ucp_ep_h /*endpoint*/, ucs_status_t status) {
                                static_cast<UcxLink*>(link)->note(status);
                              },
                              this};
    ucp_ep_h made = nullptr;
    check_ucx(PLAIT_UCX(ucp_ep_create)(port_.worker(), &parameters, &made), "reach the peer");
    endpoint_ = made;
    port_.stir();
    return {.longest_packet = size_t{64} << 10, .is_reliable = 1};
  }

  // A failure waits for `receive`, which first gives what has arrived.
  bool send(std::string_view packet) {
    retire();
    if (work_.size() >= kMostSends || status_ != UCS_OK) {
      return false;
    }
    ucp_request_param_t parameters = {};
    parameters.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    parameters.flags = UCP_AM_SEND_FLAG_EAGER;
    parameters.memory_type = UCS_MEMORY_TYPE_HOST;
    Work& work = work_.emplace_back(Work{.packet = std::string(packet)});
    begin(PLAIT_UCX(ucp_am_send_nbx)(endpoint_, UcxPort::kPacket, &peers_cookie_,
                                     sizeof peers_cookie_, work.packet.data(), packet.size(),
                                     &parameters),
          work);
    retire();
    return true;
  }

  std::string_view receive() {
    if (inbox_.empty()) {
      port_.progress();
      retire();
    }
    if (inbox_.empty()) {
      check();
      return {};
    }
    packet_ = std::move(inbox_.front());
    inbox_.pop_front();
    return packet_;
  }

  // Another link's turn may have done this one's work.
  plait_watch_t watch() const {
    return port_.watch(!inbox_.empty() || status_ != UCS_OK ||
                       (!work_.empty() && status_of(work_.front()) != UCS_INPROGRESS));
  }

  void read(const plait_read_t& read, const UcxRegistration& registration) {
    check();
    ucp_rkey_h key = nullptr;
    check_ucx(PLAIT_UCX(ucp_ep_rkey_unpack)(endpoint_, read.key.data, &key), "unpack a key");
    Work& work = work_.emplace_back();
    work.key.reset(key, PLAIT_UCX(ucp_rkey_destroy));
    ucp_request_param_t parameters = {};
    parameters.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    parameters.memh = registration.handle();
    parameters.memory_type = registration.type();
    begin(PLAIT_UCX(ucp_get_nbx)(endpoint_, read.to, read.bytes, read.from, key, &parameters),
          work);
  }

  int test() {
    port_.progress();
    const int finished = retire();
    check();
    return finished;
  }

 private:
  struct Work {
    void* request = nullptr;  // Null if it ended at once.
    std::string packet = {};
    std::shared_ptr<ucp_rkey> key = {};
  };

  static ucs_status_t status_of(const Work& work) {
    return work.request == nullptr ? UCS_OK : PLAIT_UCX(ucp_request_check_status)(work.request);
  }

  void begin(ucs_status_ptr_t result, Work& work) {
    if (UCS_PTR_IS_PTR(result)) {
      work.request = result;
      port_.stir();
    } else {
      note(UCS_PTR_STATUS(result));
    }
  }

  int retire() {
    int count = 0;
    for (; !work_.empty() && status_of(work_.front()) != UCS_INPROGRESS; work_.pop_front()) {
      note(status_of(work_.front()));
      if (work_.front().request != nullptr) {
        PLAIT_UCX(ucp_request_free)(work_.front().request);
      }
      ++count;
    }
    return count;
  }

  void note(ucs_status_t status) { status_ = status_ == UCS_OK ? status : status_; }

  void check() const {
    if (status_ == UCS_ERR_CONNECTION_RESET) {
      fail_as_closed();
    }
    check_ucx(status_, "reach the peer");
  }

  UcxPort& port_;
  const uint64_t own_cookie_ = random_cookie();
  uint64_t peers_cookie_ = 0;
  const std::string address_;
  ucp_ep_h endpoint_ = nullptr;
  ucs_status_t status_ = UCS_OK;
  UcxPort::Inbox inbox_;
  std::string packet_;
  std::deque<Work> work_;
};

}  // namespace
}  // namespace plait::comm

const plait_adaptor_t* plait_adaptor_entry(plait_adaptor_kind_t kind, const char* /*name*/) {
  using namespace plait::comm;
  static constexpr auto kTable =
      network_table_with_memory<UcxPort, UcxLink, UcxRegistration>("ucx");
  return kind == PLAIT_NETWORK_ADAPTOR ? &kTable.head : nullptr;
}
