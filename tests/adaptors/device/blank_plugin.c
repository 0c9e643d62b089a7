// A plugin whose table the test fills in.
#include "plait/device_adaptor.h"

plait_device_adaptor_t blank_table;

const plait_adaptor_t* plait_adaptor_entry(plait_adaptor_kind_t kind, const char* name) {
  return kind == PLAIT_DEVICE_ADAPTOR && name[0] == '\0' ? &blank_table.head : NULL;
}
