// A program that knows only NVIDIA's headers: `nccl_program SCENARIO RANKS`. RANKS has a letter for
// each: `h` has no GPU, `g` has the runtime in $GPU_RUNTIME, and `p` has that but uses host
// buffers.
#pragma once

#include <nccl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern int rank, ranks;
extern char kind;
extern ncclComm_t comm;
extern cudaStream_t stream;

#define CHECK(holds) check(holds, #holds, __FILE__, __LINE__)
#define OK(call) CHECK((call) == ncclSuccess)
#define REFUSED(call, code, words) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), words))
#define CUDA(name, ...) CHECK(((__typeof__(&cuda##name))cuda("cuda" #name))(__VA_ARGS__) == 0)

void check(bool holds, const char* text, const char* file, int line);
void* cuda(const char* function);

/// Rank 0 makes a new one at each call.
ncclUniqueId shared_id(void);
void meet(void);
void join(void);
/// What ncclCommGetAsyncError gives once nothing is in progress.
ncclResult_t settled(ncclComm_t which);

/// Of this rank's kind, and filled in the order of `stream`. They are never freed.
void* buffer_of(const void* contents, size_t bytes);
int* numbers(size_t count, int first);
/// A copy for the host, once `stream` is idle. It lasts until the next call.
void* fetch(const void* buffer, size_t bytes);
/// Whether they are first, first + step and so on.
bool counts_from(const int* buffer, size_t count, int first, int step);
/// Stops `stream` until `let_go`.
void stall(void);
void let_go(void);

void collectives(void);
void reductions(void);
void streams(void);
void one_sided(void);
void refusals(void);
void joining(void);
void one_thread(void);
void regrouping(void);
void death(void);
void giving_up(void);
void part_of_a_job(void);
