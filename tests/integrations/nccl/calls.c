// The calls that move data.
#include <math.h>
#include <nccl_device/host.h>

#include "ranks.h"

enum { kApart = 1000000 };  // Between the numbers of two ranks.

static bool has_parts(const int* buffer, size_t count, int first) {
  bool is_right = true;
  for (int peer = 0; peer < ranks; ++peer) {
    is_right &= counts_from(buffer + peer * count, count, peer * kApart + first, 1);
  }
  return is_right;
}

// The plain function, or its variant that takes a configuration.
#define EITHER(name, ...)                             \
  OK(config == NULL ? name(__VA_ARGS__, comm, stream) \
                    : name##Config(__VA_ARGS__, comm, stream, config))

static void check_collectives(size_t n, int root, const ncclCollConfig_t* config) {
  const int sum = ranks * (ranks - 1) / 2 * kApart;
  const int mine = rank * (int)n;
  const int* const in = numbers(ranks * n, rank * kApart);
  int* out = NULL;

  EITHER(ncclAllReduce, in, out = numbers(n, -9), n, ncclInt32, ncclSum);
  CHECK(counts_from(out, n, sum, ranks));
  EITHER(ncclReduce, in, out = numbers(n, -9), n, ncclInt32, ncclSum, root);
  CHECK(rank == root ? counts_from(out, n, sum, ranks) : counts_from(out, n, -9, 1));
  EITHER(ncclReduceScatter, in, out = numbers(n, -9), n, ncclInt32, ncclSum);
  CHECK(counts_from(out, n, sum + ranks * mine, ranks));
  EITHER(ncclBroadcast, rank == root ? in : NULL, out = numbers(n, -9), n, ncclInt32, root);
  CHECK(counts_from(out, n, root * kApart, 1));
  EITHER(ncclAllGather, in, out = numbers(ranks * n, -9), n, ncclInt32);
  CHECK(has_parts(out, n, 0));
  EITHER(ncclAlltoAll, in, out = numbers(ranks * n, -9), 4 * n, ncclFloat8e4m3);
  CHECK(has_parts(out, n, mine));
  EITHER(ncclGather, in, out = rank == root ? numbers(ranks * n, -9) : NULL, n, ncclInt32, root);
  CHECK(rank != root || has_parts(out, n, 0));
  EITHER(ncclScatter, rank == root ? in : NULL, out = numbers(n, -9), n, ncclInt32, root);
  CHECK(counts_from(out, n, root * kApart + mine, 1));

  // In place, as one group.
  int* const copies[] = {numbers(n, rank * kApart), numbers(n, rank * kApart),
                         numbers(ranks * n, rank * kApart - mine),
                         numbers(ranks * n, rank * kApart)};
  OK(ncclGroupStart());
  OK(ncclBcast(copies[0], n, ncclInt32, root, comm, stream));
  OK(pncclAllReduce(copies[1], copies[1], n, ncclInt32, ncclMax, comm, stream));
  OK(ncclAllGather(copies[2] + mine, copies[2], n, ncclInt32, comm, stream));
  OK(ncclReduceScatter(copies[3], copies[3] + mine, n, ncclInt32, ncclMin, comm, stream));
  OK(ncclGroupEnd());
  CHECK(counts_from(copies[0], n, root * kApart, 1));
  CHECK(counts_from(copies[1], n, (ranks - 1) * kApart, 1));
  CHECK(has_parts(copies[2], n, 0) && counts_from(copies[3] + mine, n, mine, 1));

  // Torch's all-to-all, which sends to itself too.
  out = numbers(ranks * n, -9);
  OK(ncclGroupStart());
  for (int peer = 0; peer < ranks; ++peer) {
    OK(ncclGroupStart());
    OK(ncclSend(in + peer * n, n, ncclInt32, peer, comm, stream));
    OK(ncclRecv(out + peer * n, n, ncclInt32, peer, comm, stream));
    OK(ncclGroupEnd());
  }
  OK(ncclGroupEnd());
  CHECK(has_parts(out, n, mine));

  if (rank > 0) {
    OK(ncclRecv(out, n, ncclInt32, rank - 1, comm, stream));
    CHECK(counts_from(out, n, (rank - 1) * kApart, 1));
  }
  if (rank + 1 < ranks) {
    OK(ncclSend(in, n, ncclInt32, rank + 1, comm, stream));
  }
  CHECK(counts_from(in, ranks * n, rank * kApart, 1));
}

void collectives(void) {
  join();
  const ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  check_collectives(0, 0, NULL);
  check_collectives(1, ranks - 1, NULL);
  check_collectives(1021, ranks / 2, &config);
  check_collectives(70001, 0, NULL);
}

static const size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

/// Small whole numbers from 1, and for floating types their halves, quarters and so on.
static void store(char* values, int index, ncclDataType_t type, double value) {
  const union {
    float value;
    uint32_t bits;
  } single = {(float)value};
  const uint64_t bits = type == ncclFloat16    ? (single.bits >> 13) - (112 << 10)
                        : type == ncclBfloat16 ? single.bits >> 16
                        : type == ncclFloat32  ? single.bits
                                               : (uint64_t)value;
  memcpy(values + index * kSizes[type], type == ncclFloat64 ? (void*)&value : &bits, kSizes[type]);
}

// Of two or four ranks, so that averages are exact.
static void check_reduction(ncclDataType_t type, ncclRedOp_t op) {
  enum { kCount = 7 };
  char own[8 * kCount], expected[8 * kCount];
  for (int i = 0; i < kCount; ++i) {
    double results[] = {0, 1, 0, 9, 0, 0};
    for (int peer = 0; peer < ranks; ++peer) {
      const double value = 1 + (i + peer * (1 + i / 3)) % 3;
      results[ncclSum] += value;
      results[ncclProd] *= value;
      results[ncclMax] = fmax(results[ncclMax], value);
      results[ncclMin] = fmin(results[ncclMin], value);
      results[ncclAvg] += value / ranks;
      results[ncclNumOps] += value * (peer + 2);
      if (peer == rank) {
        store(own, i, type, value);
      }
    }
    store(expected, i, type, results[op < ncclNumOps ? op : ncclNumOps]);
  }
  void* const buffer = buffer_of(own, sizeof own);
  OK(ncclGroupStart());
  OK(ncclAllReduce(buffer, buffer, kCount, type, op, comm, stream));
  OK(op < ncclNumOps ? ncclSuccess : ncclRedOpDestroy(op, comm));
  OK(ncclGroupEnd());
  CHECK(memcmp(fetch(buffer, sizeof own), expected, kCount * kSizes[type]) == 0);
}

static void dawdle(void* unused) { (void)unused, usleep(2000); }

void reductions(void) {
  join();
  for (ncclDataType_t type = ncclInt8; type <= ncclBfloat16; ++type) {
    for (ncclRedOp_t op = ncclSum; op < ncclNumOps; ++op) {
      check_reduction(type, op);
    }
    ncclRedOp_t op = ncclSum;
    char scalar[8] = {0};
    store(scalar, 0, type, rank + 2);
    OK(ncclRedOpCreatePreMulSum(&op, scalar, type, ncclScalarHostImmediate, comm));
    memset(scalar, 0, sizeof scalar);
    check_reduction(type, op);

    // This one gets its value only after it was made, and late on the stream.
    char* const later = buffer_of(scalar, sizeof scalar);
    OK(ncclRedOpCreatePreMulSum(&op, later, type, ncclScalarDevice, comm));
    store(kind == 'g' ? scalar : later, 0, type, rank + 2);
    if (kind == 'g') {
      CUDA(LaunchHostFunc, stream, dawdle, NULL);
      CUDA(MemcpyAsync, later, scalar, sizeof scalar, cudaMemcpyHostToDevice, stream);
    }
    check_reduction(type, op);
  }
}

// A call that waited for the stalled stream would never return.
void streams(void) {
  join();
  const int sum = ranks * (ranks - 1) / 2;
  cudaStream_t first = stream, second = NULL;
  CUDA(StreamCreateWithFlags, &second, cudaStreamNonBlocking);
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  CUDA(EventCreateWithFlags, &config.launchCompletionEvent, cudaEventDisableTiming);
  int* const early = numbers(5, rank);
  stall();
  int* const late = numbers(5, rank);
  int* const out = numbers(5, -9);
  CUDA(SetDevice, 0);
  OK(ncclAllReduce(late, late, 5, ncclInt32, ncclSum, comm, first));
  OK(ncclAllReduceConfig(late, out, 5, ncclInt32, ncclSum, comm, first, &config));
  CHECK(((__typeof__(&cudaEventQuery))cuda("cudaEventQuery"))(config.launchCompletionEvent) ==
        cudaErrorNotReady);
  OK(ncclAllReduce(early, early, 5, ncclInt32, ncclSum, comm, second));
  int selected = -1;
  CUDA(GetDevice, &selected);
  CHECK(selected == 0);
  CUDA(SetDevice, rank + 1);
  OK(settled(comm));
  let_go();
  CHECK(counts_from(out, 5, sum * ranks, ranks * ranks));
  stream = second;
  CHECK(counts_from(early, 5, sum, ranks));

  // In a group, the stalled stream comes second.
  stall();
  int* const last = numbers(5, rank);
  OK(ncclGroupStart());
  OK(ncclAllReduce(early, early, 5, ncclInt32, ncclMax, comm, first));
  OK(ncclAllReduce(last, last, 5, ncclInt32, ncclSum, comm, second));
  OK(ncclGroupEnd());
  usleep(20000);
  let_go();
  CHECK(counts_from(last, 5, sum, ranks));

  // One buffer is the host's.
  int host[5] = {0};
  OK(ncclAllReduce(numbers(5, rank), host, 5, ncclInt32, ncclSum, comm, stream));
  CHECK(host[0] == sum && host[4] == sum + 4 * ranks);

  CUDA(StreamBeginCapture, first, cudaStreamCaptureModeGlobal);
  REFUSED(ncclBcast(out, 5, ncclInt32, 0, comm, first), ncclInvalidUsage,
          "[ncclBcast] The stream is being captured, but a CUDA graph cannot replay");
}

void one_sided(void) {
  join();
  enum { kCount = 20011, kRounds = 3, kBytes = 4 * kCount * kRounds };
  const int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
  REFUSED(ncclSignal(next, 0, 0, 0, comm, stream), ncclInvalidUsage, "Register a window");
  int* memory[2] = {NULL};
  ncclWindow_t windows[2] = {NULL};
  void *registration = NULL, *found = NULL;
  OK(ncclGroupStart());
  for (int i = 0; i < 2; ++i) {
    OK(ncclMemAlloc((void**)&memory[i], kBytes));
    OK(ncclCommWindowRegister(comm, memory[i], kBytes, &windows[i], NCCL_WIN_COLL_SYMMETRIC));
  }
  OK(ncclGroupEnd());
  OK(ncclCommRegister(comm, memory[0], kBytes, &registration));
  CHECK(ncclWinGetUserPtr(comm, windows[1], &found) == ncclSuccess && found == memory[1]);
  OK(ncclGetPeerDevicePointer(windows[1], 8, rank, &found));
  CHECK(found == memory[1] + 2);

  const char own_kind = kind;
  ncclWaitSignalDesc_t waits[] = {{2, previous, 0, 0}, {1, next, 5, 0}};
  for (int round = 0; round < kRounds; ++round) {
    kind = own_kind;
    const int* const in = numbers(kCount + 1, rank * kApart + round);
    OK(round == 1 ? ncclGroupStart() : ncclSuccess);
    OK(round == 1 ? ncclWaitSignal(2, waits, comm, stream) : ncclSuccess);
    for (int i = 0; i < 2; ++i) {
      OK(ncclPutSignal(in + i, kCount, ncclInt32, next, windows[i], 4 * kCount * round, 0, 0, 0,
                       comm, stream));
    }
    OK(ncclSignal(previous, 5, 0, 0, comm, stream));
    OK(round == 1 ? ncclGroupEnd() : ncclWaitSignal(2, waits, comm, stream));
    kind = kind == 'p' ? 'g' : kind;  // As ncclMemAlloc chose.
    for (int i = 0; i < 2; ++i) {
      CHECK(counts_from(memory[i] + kCount * round, kCount, previous * kApart + round + i, 1));
    }
  }

  REFUSED(
      ncclPutSignal(memory[0], 2, ncclInt32, next, windows[0], kBytes - 4, 0, 0, 0, comm, stream),
      ncclInvalidArgument, "2 elements at offset 240128 do not fit a window of 240132 bytes.");
  REFUSED(ncclSignal(next, 64, 0, 0, comm, stream), ncclInvalidArgument, "There is no signal 64");
  meet();
  OK(ncclCommWindowDeregister(comm, windows[0]));
  REFUSED(ncclPutSignal(memory[0], 1, ncclInt32, next, windows[0], 0, 0, 0, 0, comm, stream),
          ncclInvalidArgument, "is not a window, or it was deregistered.");
  OK(ncclCommDeregister(comm, registration));
  OK(ncclMemFree(memory[0]));
  REFUSED(ncclMemFree(memory[0]), ncclInvalidArgument,
          "is not from ncclMemAlloc, or it was freed.");
}
