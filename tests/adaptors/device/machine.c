#include "adaptors/device/machine.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static _Thread_local int current;

static void unlock(const int* unused) { (void)unused, pthread_mutex_unlock(&mutex); }
#define LOCK_UNTIL_RETURN \
  __attribute__((cleanup(unlock), unused)) const int locked = pthread_mutex_lock(&mutex)

const char* machine_words(int status) {
  return status == kNoMemory ? "out of memory" : "the stand-in refuses these arguments";
}

int machine_select(int device) {
  if (device < 0 || device >= kDevices) {
    return kNoSuchDevice;
  }
  current = device;
  return kFine;
}

int machine_current(void) { return current; }

int machine_pci(char* text, int size, int device) {
  return snprintf(text, size, "0000:%02X:00.0", 0xA0 + device) < size ? kFine : kInvalid;
}

// --- Streams and events ---

struct Job {
  struct Job* next;
  void (*function)(void*);
  void* argument;
};

// Neither of these is ever freed, so that a handle that was destroyed can be told.
struct Stream {
  int is_stream, device;
  struct Stream* next;
  struct Job *first, *last;
  uint64_t given, finished;
  pthread_cond_t wake;
};
struct Event {
  int is_event, device;
  struct Stream* stream;
  uint64_t place;
};
enum { kLiveStream = 0x57ea, kLiveEvent = 0xe7e2 };

static struct Stream* streams;
static struct Stream* defaults[kDevices];

static void* serve(void* argument) {
  struct Stream* const stream = argument;
  current = stream->device;
  LOCK_UNTIL_RETURN;
  while (stream->is_stream || stream->first != NULL) {
    struct Job* const job = stream->first;
    if (job == NULL) {
      pthread_cond_wait(&stream->wake, &mutex);
      continue;
    }
    stream->first = job->next;
    pthread_mutex_unlock(&mutex);
    job->function(job->argument);
    free(job);
    pthread_mutex_lock(&mutex);
    ++stream->finished;
    pthread_cond_broadcast(&progress);
  }
  return NULL;
}

static struct Stream* start_stream(void) {
  struct Stream* const stream = calloc(1, sizeof *stream);
  *stream = (struct Stream){kLiveStream, current, streams, .wake = PTHREAD_COND_INITIALIZER};
  pthread_t thread;
  pthread_create(&thread, NULL, serve, stream);
  pthread_detach(thread);
  return streams = stream;
}

static struct Stream* find_stream(struct Stream* stream) {
  if (stream == NULL) {
    return defaults[current] ? defaults[current] : (defaults[current] = start_stream());
  }
  return stream->is_stream == kLiveStream ? stream : NULL;
}

static void drain(const struct Stream* stream) {
  for (const uint64_t given = stream->given; stream->finished < given;) {
    pthread_cond_wait(&progress, &mutex);
  }
}

int machine_create_stream(void** made) {
  LOCK_UNTIL_RETURN;
  *made = start_stream();
  return kFine;
}

int machine_destroy_stream(void* handle) {
  LOCK_UNTIL_RETURN;
  struct Stream* const stream = handle ? find_stream(handle) : NULL;
  if (stream == NULL) {
    return kBadHandle;
  }
  stream->is_stream = 0;
  return pthread_cond_signal(&stream->wake);
}

int machine_is_own_stream(void* handle) {
  LOCK_UNTIL_RETURN;
  const struct Stream* const stream = find_stream(handle);
  return stream != NULL && stream->device == current;
}

int machine_synchronize(void* handle) {
  LOCK_UNTIL_RETURN;
  const struct Stream* const stream = find_stream(handle);
  return stream ? (drain(stream), kFine) : kBadHandle;
}

int machine_call(void* handle, void (*function)(void*), void* argument) {
  LOCK_UNTIL_RETURN;
  struct Stream* const stream = find_stream(handle);
  if (stream == NULL) {
    return kBadHandle;
  }
  struct Job* const job = malloc(sizeof *job);
  *job = (struct Job){NULL, function, argument};
  *(stream->first ? &stream->last->next : &stream->first) = job;
  stream->last = job;
  ++stream->given;
  return pthread_cond_signal(&stream->wake);
}

struct Transfer {
  void* to;
  const void* from;
  uint64_t amount;
};

static int queue(void* stream, void (*function)(void*), struct Transfer transfer) {
  struct Transfer* const kept = malloc(sizeof transfer);
  *kept = transfer;
  return machine_call(stream, function, kept);
}

static void await_word(void* argument) {
  const struct Transfer* const wait = argument;
  while (atomic_load((const _Atomic uint64_t*)wait->from) < wait->amount) {
    usleep(100);
  }
  free(argument);
}

int machine_wait_for_word(void* stream, const uint64_t* word, uint64_t value) {
  word = machine_is_pinned(word) ? word : (const uint64_t*)machine_reach(word, sizeof *word);
  return word != NULL && (uintptr_t)word % sizeof *word == 0
             ? queue(stream, await_word, (struct Transfer){NULL, word, value})
             : kInvalid;
}

int machine_create_event(void** made) {
  struct Event* const event = malloc(sizeof *event);
  *event = (struct Event){kLiveEvent, current, NULL, 0};
  *made = event;
  return kFine;
}

int machine_destroy_event(void* handle) {
  struct Event* const event = handle;
  return event->is_event == kLiveEvent ? (event->is_event = 0) : kBadHandle;
}

int machine_record(void* event_handle, void* stream_handle) {
  LOCK_UNTIL_RETURN;
  struct Event* const event = event_handle;
  struct Stream* const stream = find_stream(stream_handle);
  if (event->is_event != kLiveEvent || stream == NULL || stream->device != event->device) {
    return kBadHandle;
  }
  event->stream = stream;
  event->place = stream->given;
  return kFine;
}

int machine_query(void* handle) {
  LOCK_UNTIL_RETURN;
  const struct Event* const event = handle;
  if (event->is_event != kLiveEvent) {
    return kBadHandle;
  }
  return event->stream && event->stream->finished < event->place ? kNotReady : kFine;
}

static void await_event(void* copy) {
  while (machine_query(copy) == kNotReady) {
    usleep(100);
  }
  free(copy);
}

int machine_wait_for_event(void* stream, const void* event) {
  return machine_call(stream, await_event,
                      memcpy(malloc(sizeof(struct Event)), event, sizeof(struct Event)));
}

// --- Memory ---

/// Each block of the host's, pinned or registered, has an alias with the same contents.
enum { kOwn, kImported, kPinned, kRegistered, kAlias };

struct Block {
  struct Block* next;
  char *start, *contents, *alias;
  size_t bytes;
  int kind, device, file;
};

static struct Block* blocks;

static size_t whole_pages(size_t bytes) {
  return (bytes + getpagesize() - 1) / getpagesize() * getpagesize();
}

/// Its kind is -1 if there is none.
static struct Block block_at(const void* memory) {
  LOCK_UNTIL_RETURN;
  for (const struct Block* block = blocks; block != NULL; block = block->next) {
    if ((uintptr_t)memory - (uintptr_t)block->start < block->bytes) {
      return *block;
    }
  }
  return (struct Block){.kind = -1};
}

static int is_on_device(struct Block block) {
  return block.kind == kOwn || block.kind == kImported;
}

static char* contents_of(struct Block block, const void* memory, size_t bytes) {
  const size_t offset = (uintptr_t)memory - (uintptr_t)block.start;
  return (is_on_device(block) || block.kind == kAlias) && bytes <= block.bytes - offset
             ? block.contents + offset
             : NULL;
}

static void link_block(char* start, char* contents, size_t bytes, int kind, int file) {
  struct Block* const block = malloc(sizeof *block);
  char* alias = NULL;
  if (kind == kPinned || kind == kRegistered) {
    alias = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    link_block(alias, contents, bytes, kAlias, -1);
  }
  LOCK_UNTIL_RETURN;
  *block = (struct Block){blocks, start, contents, alias, bytes, kind, current, file};
  blocks = block;
}

static int add_block(void** memory, size_t bytes, int kind, int file) {
  const int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  char* const contents = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, file, 0);
  if (contents == MAP_FAILED) {
    close(file);
    return kNoMemory;
  }
  *memory = file < 0 ? contents : mmap(NULL, bytes, PROT_NONE, flags, file, 0);
  link_block(*memory, contents, bytes, kind, file);
  return kFine;
}

static int unlink_block(void* memory, int kind) {
  for (struct Block** link = &blocks; *link != NULL; link = &(*link)->next) {
    struct Block* const block = *link;
    if (block->start == memory && block->kind == kind) {
      *link = block->next;
      if (kind != kRegistered) {
        munmap(block->start, block->bytes);
      }
      if (is_on_device(*block)) {
        munmap(block->contents, block->bytes);
        close(block->file);
      } else if (kind != kAlias) {
        unlink_block(block->alias, kAlias);
      }
      free(block);
      return kFine;
    }
  }
  return kInvalid;
}

static int remove_block(void* memory, int kind) {
  LOCK_UNTIL_RETURN;
  for (const struct Stream* stream = streams; stream != NULL; stream = stream->next) {
    if (stream->device == current) {
      drain(stream);
    }
  }
  return unlink_block(memory, kind);
}

int machine_allocate(void** memory, size_t bytes) {
  const int file = memfd_create("stand-in device memory", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, (off_t)bytes) != 0) {
    close(file);
    return kNoMemory;
  }
  return add_block(memory, bytes, kOwn, file);
}

int machine_allocate_pinned(void** memory, size_t bytes) {
  return add_block(memory, bytes, kPinned, -1);
}

int machine_free(void* memory) { return remove_block(memory, kOwn); }
int machine_free_pinned(void* memory) { return remove_block(memory, kPinned); }
int machine_close_import(void* memory) { return remove_block(memory, kImported); }
int machine_is_pinned(const void* memory) { return block_at(memory).kind == kPinned; }

int machine_register(void* memory, size_t bytes) {
  const int is_new = block_at(memory).kind < 0 && block_at((char*)memory + bytes - 1).kind < 0;
  return is_new && (uintptr_t)memory % getpagesize() == 0 && bytes == whole_pages(bytes)
             ? (link_block(memory, memory, bytes, kRegistered, -1), kFine)
             : kInvalid;
}
int machine_unregister(void* memory) { return remove_block(memory, kRegistered); }

int machine_map(void** address, void* memory) {
  const struct Block block = block_at(memory);
  return block.alias ? (*address = block.alias + ((char*)memory - block.start), kFine) : kInvalid;
}

char* machine_reach(const void* memory, size_t bytes) {
  const struct Block block = block_at(memory);
  return block.device == current ? contents_of(block, memory, bytes) : NULL;
}

int machine_range(void** start, size_t* bytes, const void* memory) {
  const struct Block block = block_at(memory);
  *start = block.start;
  *bytes = block.bytes;
  return is_on_device(block) ? kFine : kInvalid;
}

int machine_export(uint64_t* handle, void* memory) {
  const struct Block block = block_at(memory);
  *handle = (uint64_t)getpid() << 32 | (uint32_t)block.file;
  return block.kind == kOwn && block.start == memory ? kFine : kInvalid;
}

static int reopen(int process, int file) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", process, file);
  return open(path, O_RDWR | O_CLOEXEC);
}

int machine_import(void** memory, uint64_t handle) {
  const int process = (int)(handle >> 32);
  const int file = process == getpid() ? -1 : reopen(process, (int)handle);
  return file < 0 ? kBadHandle : add_block(memory, lseek(file, 0, SEEK_END), kImported, file);
}

int machine_export_file(int* file, const void* memory, size_t bytes) {
  const struct Block block = block_at(memory);
  if (block.kind != kOwn || bytes != whole_pages(bytes) || bytes > whole_pages(block.bytes)) {
    return kInvalid;
  }
  return block.start == memory && (*file = reopen(getpid(), block.file)) >= 0 ? kFine
                                                                              : kUnsupported;
}

static void move(void* argument) {
  const struct Transfer* const transfer = argument;
  memcpy(transfer->to, transfer->from, transfer->amount);
  free(argument);
}

int machine_copy(void* stream, void* to, const void* from, size_t bytes, int direction) {
  const struct Block target = block_at(to);
  const struct Block source = block_at(from);
  const struct Transfer transfer = {is_on_device(target) ? contents_of(target, to, bytes) : to,
                                    is_on_device(source) ? contents_of(source, from, bytes) : from,
                                    bytes};
  const int actual = is_on_device(target) + 2 * is_on_device(source);
  return transfer.to && transfer.from && (direction == actual || direction == kAnyDirection)
             ? queue(stream, move, transfer)
             : kInvalid;
}
