// A job waits only for the helpers that have begun it, so one that the system has set aside for
// another program delays nothing.
#include "team.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

#include "abi.h"
#include "runtime.h"

namespace vk {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

// A waiting thread spins, then offers its core to others, and at last sleeps.
struct Patience {
  microseconds spinning, awake;
};
// A helper stays awake through the Python between two steps.
constexpr Patience kForJob{microseconds(50), microseconds(2000)};
// A helper that takes longer may have lost its core, and can then have the caller's.
constexpr Patience kForHelper{microseconds(200), microseconds(200)};
// After this long a helper offers its core between jobs, before the system takes it within a task.
constexpr microseconds kTurn(500);

struct Job {
  void (*work)(const void*, int);
  const void* context;
};

// All atomics here are sequentially consistent: of two threads that each write one and then read
// the other's, one must see the other's write.
class Signal {
 public:
  template <class Ready>
  void await(Ready ready, Patience patience) {
    if (ready()) return;
    for (const auto start = Clock::now(); !ready();) {
      const auto waited = Clock::now() - start;
      if (waited >= patience.awake) return sleep(ready);
      if (waited >= patience.spinning) sched_yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");  // YIELD does nothing on a core with one thread
#endif
    }
  }

  // Call after making `ready` true.
  void raise() {
    if (!wanted_ || !wanted_.exchange(false)) return;
    ++wakings_;
    syscall(SYS_futex, &wakings_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

 private:
  // Not on a condition variable, whose notifier can wait for an earlier sleeper to run.
  template <class Ready>
  void sleep(Ready ready) {
    for (;;) {
      const uint32_t before = wakings_;
      wanted_ = true;
      if (ready()) return;
      syscall(SYS_futex, &wakings_, FUTEX_WAIT_PRIVATE, before, nullptr);
    }
  }

  alignas(kCacheLine) std::atomic<bool> wanted_{false};
  std::atomic<uint32_t> wakings_{0};
};

class Team {
 public:
  explicit Team(int threads) : helpers_(threads - 1) {
    for (int t = 1; t < threads; ++t) {
      try {
        helpers_[t - 1].thread = std::thread([this, t] { help(t); });
      } catch (const std::system_error&) {
        break;  // the system allows no more threads, and no job needs them
      }
      pthread_setname_np(helpers_[t - 1].thread.native_handle(), "verikern");
    }
  }

  ~Team() {
    open_ = kDismissed;
    opened_.raise();
    for (Helper& helper : helpers_)
      if (helper.thread.joinable()) helper.thread.join();
  }

  int threads() const { return helpers_.size() + 1; }

  void run(Job job) {
    job_ = job;
    open_ = ++jobs_;
    opened_.raise();
    job.work(job.context, 0);
    open_ = kClosed;
    for (Helper& helper : helpers_) left_.await([&] { return !helper.working; }, kForHelper);
  }

 private:
  static constexpr int64_t kClosed = 0, kDismissed = -1;

  struct alignas(kCacheLine) Helper {
    std::atomic<bool> working{false};
    std::thread thread;
  };

  void help(int thread) {
    std::atomic<bool>& working = helpers_[thread - 1].working;
    auto turn = Clock::now();
    for (int64_t last = kClosed, number;; last = number) {
      opened_.await([&] { return (number = open_) != kClosed && number != last; }, kForJob);
      if (number == kDismissed) return;
      working = true;
      if (open_ == number) job_.work(job_.context, thread);
      working = false;
      left_.raise();
      if (Clock::now() - turn >= kTurn) {
        sched_yield();
        turn = Clock::now();
      }
    }
  }

  std::vector<Helper> helpers_;
  alignas(kCacheLine) std::atomic<int64_t> open_{kClosed};  // the number of a job that may be begun
  Job job_{};
  int64_t jobs_ = 0;
  Signal opened_, left_;
};

// GOMP_parallel, as every OpenMP runtime has it.
using Lender = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
Lender lender = nullptr;

thread_local bool wants_own_team = false;
thread_local std::unique_ptr<Team> own_team;
thread_local const RehearsalArgs* rehearsal = nullptr;

// A forked child has none of the helpers, and could not join them.
[[maybe_unused]] const int kForkHandled =
    pthread_atfork(nullptr, nullptr, [] { (void)own_team.release(); });

void borrow(Job job, int threads) {
  struct Shared {
    Job job;
    std::atomic<int> next{0};
  } shared{job};
  const auto work = [](void* own) {
    Shared& shared = *static_cast<Shared*>(own);
    shared.job.work(shared.job.context, shared.next++);
  };
  lender(work, &shared, threads, 0);
}

void rehearse(Job job, int threads) {
  const int64_t row = (*rehearsal->jobs)++;
  for (int t = 0; t < threads; ++t) {
    const auto start = Clock::now();
    job.work(job.context, t);
    if (row < rehearsal->most_jobs && t < rehearsal->threads)
      rehearsal->seconds[row * rehearsal->threads + t] =
          std::chrono::duration<double>(Clock::now() - start).count();
  }
}

}  // namespace

void run_job(void (*work)(const void*, int), const void* context, int threads) {
  if (threads == 1) return work(context, 0);
  if (rehearsal) return rehearse({work, context}, threads);
  if (!wants_own_team) return borrow({work, context}, threads);
  if (!own_team || own_team->threads() != threads) own_team = std::make_unique<Team>(threads);
  own_team->run({work, context});
}

bool rehearsing() { return rehearsal; }

}  // namespace vk

// Call once, before any job.
VK_EXPORT void vk_set_lender(vk::Lender lender) { vk::lender = lender; }

// While on, this thread's jobs are helped by a team of its own, and not by the lender's threads.
VK_EXPORT void vk_use_own_team(int64_t on) { vk::wants_own_team = on; }

// Until it is called with null, this thread's jobs are rehearsed.
VK_EXPORT void vk_rehearse(const vk::RehearsalArgs* a) { vk::rehearsal = a; }
