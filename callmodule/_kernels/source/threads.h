// Sharing tasks with XLA's thread pool. The caller works too, and waits only for tasks that have begun.
#pragma once

#include <sched.h>
#include <stdlib.h>

#include "call.h"

// XLA's threads take subnormal numbers for zero. So must each of ours, or a result would depend on who computed it.
class FlushingSubnormals {
#ifdef __x86_64__
  unsigned old_ = __builtin_ia32_stmxcsr();
  static void set(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
  static constexpr unsigned kFlush = 0x8040;
#else
  uint64_t old_ = __builtin_arm_rsr64("fpcr");
  static void set(uint64_t mode) { __builtin_arm_wsr64("fpcr", mode); }
  static constexpr uint64_t kFlush = 1 << 24;
#endif

 public:
  FlushingSubnormals() { set(old_ | kFlush); }
  ~FlushingSubnormals() { set(old_); }
};

inline void pause(int times_so_far) {
  if (times_so_far > 2000) return void(sched_yield());  // The thread that we wait for may have lost its core.
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  __builtin_arm_yield();
#endif
}

// One thread's part of a job. It starts with neighbouring tasks, which share their data, and then helps the others.
class Worker {
 public:
  char* scratch;  // Its own.

  // The next task. False once there is none.
  bool take(Index& task);

 private:
  friend class Team;
  struct Job* job_;
  int own_, at_, tried_ = 0;
  Index taken_ = 0;
};

// It outlives the handler if a helper starts late. Such a helper finds no task, and touches nothing else.
struct Job {
  static constexpr int kMostWorkers = 256;

  const xla::Api* api;
  xla::Context* context;
  void (*body)(const void*, Worker&, Index);
  const void* closure;
  char* scratch;
  Index scratch_bytes;
  int workers, arrivals = 0, owners = 1;
  alignas(64) Index unfinished;
  struct alignas(64) {
    Index next, end;
  } ranges[];
};

inline bool Worker::take(Index& task) {
  for (; tried_ < job_->workers; tried_++, at_ = (at_ + 1) % job_->workers) {
    auto& range = job_->ranges[at_];
    if ((task = __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED)) < range.end) return ++taken_;
  }
  return false;
}

class Team {
 public:
  // `cycles` is about how long the work takes one thread.
  Team(Call& call, double cycles) : call_(call) {
    int64_t threads = 1;
    xla::CountThreads request{{sizeof request, nullptr}, call.frame.context, &threads};
    if (cycles >= 2 * kWorthAThread) succeeds(call.frame.api, call.frame.api->count_threads(&request));
    size = most(1, least(least(threads, Job::kMostWorkers), cycles < 1e15 ? Index(cycles / kWorthAThread) : threads));
  }

  int size;

  // So many that a thread which starts late or runs slowly holds nobody up for long.
  Index wanted_tasks() const { return size == 1 ? 1 : 8 * size; }

  // Each worker calls `body(worker, first task)` once, which must go on until `worker.take` has no more.
  template <class Body>
  void run(Index tasks, Index scratch_bytes, const Body& body) {
    int workers = least(size, tasks);
    scratch_bytes = round_up(scratch_bytes, 64);
    void *memory = nullptr, *scratch = nullptr;
    bool lacks = posix_memalign(&memory, 64, sizeof(Job) + workers * 64);
    lacks |= scratch_bytes && posix_memalign(&scratch, 64, workers * scratch_bytes);
    if (!call_.require(!lacks, "there is not enough memory")) return free(memory), free(scratch);
    Job* job = static_cast<Job*>(memory);
    *job = {.api = call_.frame.api,
            .context = call_.frame.context,
            .body = [](const void* closure, Worker& worker, Index task) { (*(const Body*)closure)(worker, task); },
            .closure = &body,
            .scratch = static_cast<char*>(scratch),
            .scratch_bytes = scratch_bytes,
            .workers = workers,
            .unfinished = tasks};
    for (int at = 0; at < workers; at++) job->ranges[at] = {tasks * at / workers, tasks * (at + 1) / workers};
    work(job);
    for (int turns = 0; __atomic_load_n(&job->unfinished, __ATOMIC_ACQUIRE); turns += turns < 1 << 20) pause(turns);
    free(scratch);
    release(job);
  }

 private:
  static constexpr double kWorthAThread = 20e3;

  static bool succeeds(const xla::Api* api, xla::Error* error) {
    xla::DropError request{{sizeof request, nullptr}, error};
    if (error) api->drop_error(&request);
    return !error;
  }

  static void release(Job* job) {
    if (!__atomic_sub_fetch(&job->owners, 1, __ATOMIC_ACQ_REL)) free(job);
  }

  static void help(void* job) {
    work(static_cast<Job*>(job));
    release(static_cast<Job*>(job));
  }

  static void work(Job* job) {
    Worker worker;
    worker.job_ = job;
    worker.own_ = worker.at_ = __atomic_fetch_add(&job->arrivals, 1, __ATOMIC_RELAXED);
    Index task;
    if (!worker.take(task)) return;
    // Each wakes two more. While it holds a task, the handler waits, so XLA's context is still there.
    for (int other = 2 * worker.own_ + 1; other < least(2 * worker.own_ + 3, job->workers); other++) {
      __atomic_fetch_add(&job->owners, 1, __ATOMIC_RELAXED);
      xla::Schedule request{{sizeof request, nullptr}, job->context, help, job};
      if (!succeeds(job->api, job->api->schedule(&request))) release(job);
    }
    worker.scratch = job->scratch_bytes ? job->scratch + worker.own_ * job->scratch_bytes : nullptr;
    {
      FlushingSubnormals flushing;
      job->body(job->closure, worker, task);
    }
    __atomic_fetch_sub(&job->unfinished, worker.taken_, __ATOMIC_RELEASE);
  }

  Call& call_;
};
