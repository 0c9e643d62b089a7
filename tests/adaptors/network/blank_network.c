// A plugin whose table the test fills in.
#include "plait/network_adaptor.h"

plait_network_adaptor_t blank_network;

const plait_adaptor_t* plait_adaptor_entry(plait_adaptor_kind_t kind, const char* name) {
  (void)kind, (void)name;
  return &blank_network.head;
}
