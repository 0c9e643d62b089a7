// Communicators, from their id to their end.
#include <nccl_device/host.h>
#include <pthread.h>

#include "ranks.h"

/// Says whether it has that rank and size, and whether its ranks' numbers in the job add up.
static bool is_group(ncclComm_t which, int own, int size, int sum) {
  int found[2] = {-1, -1};
  OK(ncclCommUserRank(which, &found[0]));
  OK(ncclCommCount(which, &found[1]));
  int* const values = numbers(3, rank);
  OK(ncclAllReduce(values, values, 3, ncclInt32, ncclSum, which, stream));
  return found[0] == own && found[1] == size && counts_from(values, 3, sum, size);
}

static bool is_job(ncclComm_t which) {
  return is_group(which, rank, ranks, ranks * (ranks - 1) / 2);
}

void refusals(void) {
  int number = 0;
  CHECK(ncclGetVersion(&number) == ncclSuccess && number == NCCL_VERSION_CODE);
  ncclUniqueId id = {"nonsense"};
  ncclConfig_t blank = {0};
  REFUSED(ncclCommInitRank(&comm, 2, id, 0), ncclInvalidArgument, "are not a unique id");
  CHECK(comm == NULL);
  REFUSED(ncclCommInitRank(&comm, 2, id, 2), ncclInvalidArgument, "There is no rank 2 among 2.");
  REFUSED(ncclCommInitRankConfig(&comm, 2, id, 0, &blank), ncclInvalidArgument,
          "Start it with NCCL_CONFIG_INITIALIZER.");
  join();

  int* const in = numbers(4, rank);
  REFUSED(ncclAllReduce(in, in, 4, ncclFloat8e5m2, ncclSum, comm, stream), ncclInvalidArgument,
          "[ncclAllReduce] Plait moves fp8 but does not reduce it. Convert it to a wider type.");
  REFUSED(ncclBcast(in, 4, ncclNumTypes, 0, comm, stream), ncclInvalidArgument, "no type 12.");
  REFUSED(ncclReduce(in, in, 4, ncclInt, 77, 0, comm, stream), ncclInvalidArgument, "reduction 77");
  REFUSED(ncclRecv(in, 4, ncclInt, -1, comm, stream), ncclInvalidArgument, "no rank -1.");
  REFUSED(ncclSend(NULL, 4, ncclInt, 0, comm, stream), ncclInvalidArgument, "`sendbuff` is null.");
  REFUSED(ncclBcast(in, SIZE_MAX / 2, ncclInt, 0, comm, stream), ncclInvalidArgument, "no buffer");
  REFUSED(ncclAllReduce(in, in + 1, 3, ncclInt, ncclSum, comm, stream), ncclInvalidArgument,
          "overlap");
  REFUSED(ncclGroupEnd(), ncclInvalidUsage, "This thread has no open group.");
  REFUSED(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "[ncclCommSuspend] Plait");
  REFUSED(ncclDevCommCreate(comm, NULL, NULL), ncclInvalidUsage, "NCCL's device API needs");

  ncclRedOp_t op = ncclSum;
  OK(ncclRedOpCreatePreMulSum(&op, &number, ncclInt, ncclScalarHostImmediate, comm));
  REFUSED(ncclAllReduce(in, in, 4, ncclFloat, op, comm, stream), ncclInvalidArgument,
          "was made for type 2, not 7.");
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.algSelection = "Tree";
  REFUSED(ncclBroadcastConfig(in, in, 4, ncclInt, 0, comm, stream, &config), ncclInvalidArgument,
          "none of NCCL's algorithms, such as \"Tree\".");
  ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  OK(ncclSetEncryption(&encryption));
  encryption.mode = NCCL_ENCRYPTION_MODE_PSK;
  REFUSED(ncclSetEncryption(&encryption), ncclInvalidUsage, "Plait does not encrypt.");

  // Neither of these groups starts anything.
  OK(ncclGroupStart());
  OK(ncclAllReduce(in, in, 4, ncclInt, ncclSum, comm, stream));
  CHECK(ncclBcast(in, 4, ncclInt, ranks, comm, stream) == ncclInvalidArgument);
  REFUSED(ncclGroupEnd(), ncclInvalidArgument, "[ncclGroupEnd] There is no rank 2.");
  ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart());
  OK(ncclAllReduce(in, in, 4, ncclInt, ncclSum, comm, stream));
  REFUSED(ncclGroupSimulateEnd(&estimate), ncclInvalidUsage, "Plait gives no estimate");
  CHECK(counts_from(in, 4, rank, 1) && is_job(comm));

  ncclCommProperties_t found = NCCL_COMM_PROPERTIES_INITIALIZER;
  OK(ncclCommQueryProperties(comm, &found));
  CHECK(found.rank == rank && found.nRanks == ranks && found.cudaDev == -1);
  CHECK(!found.deviceApiSupport && found.hostRmaSupport && found.nLsaTeams == ranks);
  CHECK(ncclTeamWorld(comm).nRanks == ranks &&
        ncclTeamRankToWorld(comm, ncclTeamLsa(comm), 0) == rank);

  meet();
  REFUSED(ncclAllReduce(in, in, 1 + rank, ncclInt, ncclSum, comm, stream), ncclInvalidUsage,
          "The ranks disagree");
  CHECK(settled(comm) == ncclInvalidUsage);
  OK(ncclCommAbort(comm));
  REFUSED(ncclCommCount(comm, &number), ncclInvalidArgument, "or it was destroyed.");
  comm = NULL;
}

void joining(void) {
  // The last rank comes only after the others have seen that they go on without it.
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  const ncclUniqueId id = shared_id();
  ncclResult_t state = ncclSuccess;
  if (rank + 1 < ranks) {
    CHECK(ncclCommInitRankConfig(&comm, ranks, id, rank, &config) == ncclInProgress);
    CHECK(ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclInProgress);
    REFUSED(ncclBcast(NULL, 0, ncclInt, 0, comm, stream), ncclInvalidArgument, "has not joined");
  }
  meet();
  if (rank + 1 == ranks) {
    CHECK(ncclCommInitRankConfig(&comm, ranks, id, rank, &config) == ncclInProgress);
  }
  OK(settled(comm));
  int gpu = 0;
  CHECK(ncclCommCuDevice(comm, &gpu) == ncclSuccess && gpu == (kind == 'h' ? -1 : rank + 1));
  ncclComm_t part = NULL, scalable = NULL;
  CHECK(ncclCommSplit(comm, 0, 0, &part, NULL) == ncclInProgress);
  CHECK(settled(comm) == ncclSuccess && settled(part) == ncclSuccess && is_job(part));

  ncclUniqueId ids[] = {shared_id(), shared_id()};
  OK(ncclCommInitRankScalable(&scalable, ranks, rank, 2, ids, NULL));
  CHECK(is_job(scalable) && is_job(comm));
  OK(ncclCommDestroy(part));
  OK(ncclCommDestroy(scalable));
  CHECK(ncclCommFinalize(comm) == ncclInProgress && settled(comm) == ncclSuccess);
  REFUSED(ncclBcast(NULL, 0, ncclInt, 0, comm, stream), ncclInvalidUsage, "was finalized");
  OK(ncclCommDestroy(comm));
  comm = NULL;
}

void one_thread(void) {
  enum { kRanks = 3, kCount = 30011 };
  ncclComm_t comms[3][kRanks];
  cudaStream_t own[kRanks] = {NULL};
  const int gpus[kRanks] = {4, 2, 7};
  ncclUniqueId id;
  OK(ncclCommInitAll(comms[0], kRanks, gpus));
  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  for (int i = 0; i < kRanks; ++i) {
    if (kind != 'h') {
      CUDA(SetDevice, gpus[i]);
      CUDA(StreamCreateWithFlags, &own[i], cudaStreamNonBlocking);
    }
    OK(ncclCommInitRank(&comms[1][i], kRanks, id, i));
    OK(ncclCommSplit(comms[0][i], 0, 0, &comms[2][i], NULL));
  }
  OK(ncclGroupEnd());
  for (int way = 0; way < 3; ++way) {
    int *sums[kRanks], *passed[kRanks];
    OK(ncclGroupStart());
    for (int i = 0; i < kRanks; ++i) {
      if (kind != 'h') {
        CUDA(SetDevice, gpus[i]);
      }
      stream = own[i];
      ncclComm_t each = comms[way][i];
      const int* const in = numbers(kCount, i);
      OK(ncclAllReduce(in, sums[i] = numbers(kCount, -9), kCount, ncclInt, ncclSum, each, stream));
      OK(ncclSend(in, kCount, ncclInt, (i + 1) % kRanks, each, stream));
      OK(ncclRecv(passed[i] = numbers(kCount, -9), kCount, ncclInt, (i + 2) % kRanks, each,
                  stream));
    }
    OK(ncclGroupEnd());
    for (int i = 0; i < kRanks; ++i) {
      stream = own[i];
      CHECK(counts_from(sums[i], kCount, 3, 3) && counts_from(passed[i], kCount, (i + 2) % 3, 1));
      OK(ncclCommDestroy(comms[way][i]));
    }
  }
}

// Of four ranks.
void regrouping(void) {
  join();
  ncclComm_t part = NULL, survivors = NULL, grown = NULL;
  OK(ncclCommSplit(comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : 7, -rank, &part, NULL));
  CHECK(rank == 1 ? part == NULL : is_group(part, rank == 0 ? 2 : 3 - rank, 3, 5));
  OK(ncclCommDestroy(part));

  int last = 3;
  meet();
  if (rank != last) {
    OK(ncclCommShrink(comm, &last, 1, &survivors, NULL, NCCL_SHRINK_DEFAULT));
    CHECK(is_group(survivors, rank, 3, 3));
    REFUSED(ncclBcast(NULL, 0, ncclInt, 0, comm, stream), ncclInvalidUsage, "was shrunk");
  }
  ncclUniqueId id = shared_id();
  OK(settled(comm));
  OK(ncclCommGrow(survivors, 4, rank % 3 == 0 ? &id : NULL, rank == last ? rank : -1, &grown,
                  NULL));
  CHECK(is_job(grown));
  OK(ncclCommDestroy(survivors));

  meet();
  OK(ncclCommRevoke(grown, NCCL_REVOKE_DEFAULT));
  OK(settled(grown));
  REFUSED(ncclBcast(NULL, 0, ncclInt, 0, grown, stream), ncclInvalidUsage, "was revoked");
  OK(ncclCommSplit(grown, rank % 2, 0, &part, NULL));
  CHECK(is_group(part, rank / 2, 2, 2 + rank % 2 * 2));
  OK(ncclCommDestroy(part));
  OK(ncclCommDestroy(grown));
}

// Of three ranks.
void death(void) {
  join();
  int dead = 1;
  meet();
  if (rank == dead) {
    _exit(0);
  }
  int* const values = numbers(3, 0);
  const ncclResult_t result = ncclAllReduce(values, values, 3, ncclInt, ncclSum, comm, stream);
  CHECK(result == (kind == 'g' ? ncclSuccess : ncclRemoteError));
  fetch(values, 4);
  REFUSED(settled(comm), ncclRemoteError, "Lost rank 1");
  ncclComm_t survivors = NULL;
  OK(ncclCommShrink(comm, &dead, 1, &survivors, NULL, NCCL_SHRINK_ABORT));
  OK(ncclCommAbort(comm));
  comm = survivors;
  CHECK(is_group(comm, rank / 2, 2, 2));
}

// The launcher's rank 0 is left out.
void part_of_a_job(void) {
  setenv("RANK", (char[]){(char)('1' + rank), 0}, 1);
  join();
  CHECK(is_job(comm));
}

static ncclWindow_t new_window(ncclComm_t which) {
  void* memory = NULL;
  ncclWindow_t window = NULL;
  OK(ncclMemAlloc(&memory, 4096));
  OK(ncclCommWindowRegister(which, memory, 4096, &window, NCCL_WIN_DEFAULT));
  return window;
}

static void* split(void* part) {
  OK(ncclCommSplit(comm, 0, 0, (ncclComm_t*)part, NULL));
  return NULL;
}

// Of two ranks. Rank 1 comes late to a split, and then frees its window early.
static void put_too_late(void) {
  ncclComm_t part = NULL;
  pthread_t other;
  if (rank == 0) {
    pthread_create(&other, NULL, split, (void*)&part);
    usleep(20000);
    ncclResult_t state = ncclInProgress;
    CHECK(ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclSuccess);
  }
  meet();
  rank == 0 ? (void)pthread_join(other, NULL) : (void)split((void*)&part);
  const ncclWindow_t window = new_window(part);
  OK(ncclCommWindowDeregister(part, rank == 1 ? window : NULL));
  meet();
  if (rank == 0) {
    const int* const values = numbers(3, 0);
    const ncclResult_t result =
        ncclPutSignal(values, 3, ncclInt, 1, window, 0, 0, 0, 0, part, stream);
    fetch(values, 4);
    REFUSED(result != ncclSuccess ? result : settled(part), ncclInvalidArgument, "freed");
  }
  meet();
  OK(ncclCommDestroy(part));
}

// As torch's watchdog does.
static void* abort_soon(void* window) {
  const ncclComm_t which = comm;
  usleep(50000);
  OK(ncclCommWindowDeregister(which, window));
  OK(settled(which));
  OK(ncclCommAbort(which));
  return NULL;
}

// Rank 1 never answers.
void giving_up(void) {
  join();
  put_too_late();
  const ncclWindow_t window = new_window(comm);
  ncclComm_t second = NULL, lonely = NULL;
  setenv("PLAIT_NCCL_TIMEOUT", "1", 1);
  OK(ncclCommInitRank(&second, ranks, shared_id(), rank));
  const ncclUniqueId id = shared_id();
  if (rank == 0) {
    int* const values = numbers(3, 0);
    pthread_t other;
    pthread_create(&other, NULL, abort_soon, window);
    CHECK(ncclRecv(values, 3, ncclInt, 1, comm, stream) != ncclSuccess || kind == 'g');
    fetch(values, 4);
    pthread_join(other, NULL);
    comm = NULL;

    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    CHECK(ncclCommInitRankConfig(&lonely, 2, id, 0, &config) == ncclInProgress);
    OK(ncclCommAbort(lonely));

    ncclBcast(values, 3, ncclInt, 1, second, stream);
    fetch(values, 4);
    REFUSED(settled(second), ncclTimeout, "rank 1");
  }
  meet();
  OK(ncclCommAbort(second));
}
