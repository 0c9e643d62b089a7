#include "ranks.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>

int rank, ranks;
char kind;
ncclComm_t comm;
cudaStream_t stream;

static struct {
  atomic_int arrivals;
  ncclUniqueId id;
}* shared;
static atomic_bool is_stalled;

void check(bool holds, const char* text, const char* file, int line) {
  if (!holds) {
    fprintf(stderr, "%s:%d: on rank %d: %s\n%s\n", file, line, rank, text, ncclGetLastError(NULL));
    _exit(1);
  }
}

void* cuda(const char* function) {
  return dlsym(dlopen(getenv("GPU_RUNTIME"), RTLD_NOW), function);
}

void meet(void) {
  static int meetings;
  ++shared->arrivals;
  for (++meetings; shared->arrivals < meetings * ranks;) {
    usleep(200);
  }
}

ncclUniqueId shared_id(void) {
  meet();
  if (rank == 0) {
    OK(ncclGetUniqueId(&shared->id));
  }
  meet();
  return shared->id;
}

void join(void) { OK(ncclCommInitRank(&comm, ranks, shared_id(), rank)); }

ncclResult_t settled(ncclComm_t which) {
  ncclResult_t state = ncclInProgress;
  for (; state == ncclInProgress; usleep(200)) {
    OK(ncclCommGetAsyncError(which, &state));
  }
  return state;
}

void* buffer_of(const void* contents, size_t bytes) {
  void* buffer = memcpy(malloc(bytes + 1), contents, bytes);
  if (kind == 'g') {
    const void* const copy = buffer;
    CUDA(Malloc, &buffer, bytes + 1);
    CUDA(MemcpyAsync, buffer, copy, bytes, cudaMemcpyHostToDevice, stream);
  }
  return buffer;
}

int* numbers(size_t count, int first) {
  int* const values = calloc(count + 1, sizeof(int));
  for (size_t i = 0; i < count; ++i) {
    values[i] = first + (int)i;
  }
  int* const buffer = buffer_of(values, count * sizeof(int));
  free(values);
  return buffer;
}

void* fetch(const void* buffer, size_t bytes) {
  static void* copy;
  free(copy);
  copy = malloc(bytes + 1);
  if (kind != 'g') {
    return memcpy(copy, buffer, bytes);
  }
  CUDA(MemcpyAsync, copy, buffer, bytes, cudaMemcpyDeviceToHost, stream);
  CUDA(StreamSynchronize, stream);
  return copy;
}

bool counts_from(const int* buffer, size_t count, int first, int step) {
  const int* const values = fetch(buffer, count * sizeof(int));
  size_t right = 0;
  while (right < count && values[right] == first + (int)right * step) {
    ++right;
  }
  return right == count;
}

static void wait_while_stalled(void* flag) {
  while (*(atomic_bool*)flag) {
    usleep(200);
  }
}

void stall(void) {
  is_stalled = true;
  CUDA(LaunchHostFunc, stream, wait_while_stalled, &is_stalled);
}

void let_go(void) { is_stalled = false; }

static void be_a_rank(void (*scenario)(void)) {
  alarm(60);
  if (kind != 'h') {
    setenv("PLAIT_DEVICE_RUNTIME", getenv("GPU_RUNTIME"), 1);
    CUDA(SetDevice, rank + 1);
    CUDA(StreamCreateWithFlags, &stream, cudaStreamNonBlocking);
  }
  scenario();
  OK(ncclCommFinalize(comm));
  OK(comm != NULL ? settled(comm) : ncclSuccess);
  OK(ncclCommDestroy(comm));
  void* const real = dlopen(getenv("REAL_NCCL"), RTLD_NOW | RTLD_NOLOAD);
  if (real != NULL) {
    printf("%s", ((const char* (*)(void))dlsym(real, "stand_in_journal"))());
  }
  exit(0);
}

int main(int count, char** words) {
#define NAMED(scenario) \
  {                     \
    #scenario, scenario \
  }
  const struct {
    const char* name;
    void (*run)(void);
  } scenarios[] = {NAMED(collectives), NAMED(reductions), NAMED(streams),       NAMED(one_sided),
                   NAMED(refusals),    NAMED(joining),    NAMED(one_thread),    NAMED(regrouping),
                   NAMED(death),       NAMED(giving_up),  NAMED(part_of_a_job), {NULL, NULL}};
  CHECK(count == 3);
  size_t chosen = 0;
  while (strcmp(scenarios[chosen].name, words[1]) != 0) {
    CHECK(scenarios[++chosen].name != NULL);
  }
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ranks = (int)strlen(words[2]);
  for (rank = 0; rank < ranks; ++rank) {
    kind = words[2][rank];
    if (fork() == 0) {
      be_a_rank(scenarios[chosen].run);
    }
  }
  int right = 0;
  for (int status = 0; wait(&status) > 0;) {
    right += status == 0;
  }
  printf("%d ranks are right\n", right);
  return right != ranks;
}
