// A device plugin with the entries that every one needs, and one reduction. Its "device" is the
// host's heap, and does all work at once. Put a runtime's calls in their place, and check the
// result:
//
//   plait conform --device ./libexample_device.so
#include <plait/device_adaptor.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static plait_failure_t count(const plait_adaptor_t* self, int* devices) {
  (void)self;
  *devices = 1;
  return NULL;
}

// The other entries get `*device` back. A real one would keep its index and context there.
static plait_failure_t open_device(const plait_adaptor_t* self, int index,
                                   plait_device_info_t* info, void** device) {
  snprintf(info->model, sizeof info->model, "The %s device %d", self->name, index);
  *device = NULL;
  return NULL;
}

static void close_device(void* device) { (void)device; }

static plait_failure_t allocate(void* device, size_t bytes, void** memory) {
  (void)device;
  *memory = aligned_alloc(64, (bytes + 63) / 64 * 64);
  return *memory == NULL ? "There is not enough memory." : NULL;
}

static void give_back(void* device, void* memory) {
  (void)device;
  free(memory);
}

// As nothing is ever pending, streams and events need no state.
static plait_failure_t create(void* device, void** handle) { return allocate(device, 1, handle); }

static plait_failure_t record(void* device, void* event, void* stream) {
  (void)device, (void)event, (void)stream;
  return NULL;
}

static plait_failure_t test(void* device, void* event, int* done) {
  (void)device, (void)event;
  *done = 1;
  return NULL;
}

static plait_failure_t copy(void* device, void* stream, void* to, const void* from, size_t bytes,
                            plait_direction_t direction) {
  (void)device, (void)stream, (void)direction;
  memcpy(to, from, bytes);
  return NULL;
}

// Plait does the other reductions on the host.
static int can_reduce(void* device, plait_type_t type, int reduction) {
  (void)device;
  return type == PLAIT_FLOAT32 && reduction == PLAIT_SUM;
}

static plait_failure_t reduce(void* device, void* stream, const plait_reduce_t* work) {
  (void)device, (void)stream;
  for (size_t i = 0; i < work->count; ++i) {
    float sum = ((const float*)work->sources[0])[i];
    for (int source = 1; source < work->source_count; ++source) {
      sum += ((const float*)work->sources[source])[i];
    }
    ((float*)work->target)[i] = sum;
  }
  return NULL;
}

static const plait_device_adaptor_t kTable = {
    .head = {PLAIT_ADAPTOR_VERSION, sizeof kTable, "example"},
    .count = count,
    .open = open_device,
    .close = close_device,
    .allocate = allocate,
    .free = give_back,
    .allocate_pinned = allocate,
    .free_pinned = give_back,
    .create_stream = create,
    .destroy_stream = give_back,
    .copy = copy,
    .create_event = create,
    .destroy_event = give_back,
    .record = record,
    .test = test,
    .can_reduce = can_reduce,
    .reduce = reduce,
};

const plait_adaptor_t* plait_adaptor_entry(plait_adaptor_kind_t kind, const char* name) {
  (void)name;
  return kind == PLAIT_DEVICE_ADAPTOR ? &kTable.head : NULL;
}
