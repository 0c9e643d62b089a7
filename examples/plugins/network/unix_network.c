// A network plugin that joins the ranks of one host by Unix datagram sockets. It calls its links
// unreliable, so it may drop any packet that it cannot send, and Plait sends that again.
#include <errno.h>
#include <plait/network_adaptor.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef struct {
  int socket;
  int is_full;
  struct sockaddr_un name;
  char packet[16384];
} link_t;

static plait_failure_t open_port(const plait_adaptor_t* self, const char* interface, const char* ip,
                                 void** port) {
  (void)self, (void)interface, (void)ip;
  *port = NULL;  // The links share nothing.
  return NULL;
}

static void close_port(void* port) { (void)port; }

static void close_link(void* handle) {
  close(((link_t*)handle)->socket);
  free(handle);
}

static plait_failure_t open_link(void* port, int is_for_memory, plait_bytes_t* address,
                                 void** handle) {
  (void)port, (void)is_for_memory;
  link_t* link = calloc(1, sizeof *link);
  if (link == NULL) {
    return "There is no memory for a link.";
  }
  link->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  link->name.sun_family = AF_UNIX;
  socklen_t length = sizeof link->name;
  struct sockaddr* name = (struct sockaddr*)&link->name;
  // Given only a family, the kernel chooses the name.
  if (link->socket < 0 || bind(link->socket, name, sizeof(sa_family_t)) != 0 ||
      getsockname(link->socket, name, &length) != 0) {
    close_link(link);
    return "Cannot open a Unix socket. Raise `ulimit -n`.";
  }
  *address = (plait_bytes_t){name, length};
  *handle = link;
  return NULL;
}

static plait_failure_t connect_link(void* handle, plait_bytes_t address, int connection,
                                    plait_link_info_t* info) {
  (void)connection;
  link_t* link = handle;
  info->longest_packet = sizeof link->packet;
  return connect(link->socket, address.data, (socklen_t)address.size) == 0
             ? NULL
             : "Cannot reach the peer's Unix socket. Run all ranks on one host.";
}

static plait_failure_t send_packet(void* handle, plait_bytes_t packet, int* taken) {
  link_t* link = handle;
  link->is_full = send(link->socket, packet.data, packet.size, 0) < 0 && errno == EAGAIN;
  *taken = !link->is_full;
  return NULL;
}

static plait_failure_t receive_packet(void* handle, plait_bytes_t* packet) {
  link_t* link = handle;
  link->is_full = 0;  // Plait tries again after this.
  const ssize_t bytes = recv(link->socket, link->packet, sizeof link->packet, 0);
  if (bytes > 0) {
    *packet = (plait_bytes_t){link->packet, (size_t)bytes};
  }
  return NULL;
}

static void watch_link(void* handle, plait_watch_t* watch) {
  const link_t* link = handle;
  watch->descriptor = link->socket;
  watch->wants_room = link->is_full;
}

const plait_adaptor_t* plait_adaptor_entry(plait_adaptor_kind_t kind, const char* name) {
  static const plait_network_adaptor_t table = {
      .head = {PLAIT_ADAPTOR_VERSION, sizeof table, "unix"},
      .open = open_port,
      .close = close_port,
      .open_link = open_link,
      .connect = connect_link,
      .close_link = close_link,
      .send = send_packet,
      .receive = receive_packet,
      .watch = watch_link,
  };
  (void)name;
  return kind == PLAIT_NETWORK_ADAPTOR ? &table.head : NULL;
}
