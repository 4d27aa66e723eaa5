// The threads that help a caller with a job. Compiled once for the baseline CPU.
#pragma once

#include <cstdint>

namespace vk {

// Calls work(context, 0), and work(context, t) on each helper t below `threads` that comes before
// that has returned. So any one of the calls must be able to do the whole job. Returns when all
// have, and their writes are then visible.
void run_job(void (*work)(const void* context, int thread), const void* context, int threads);

// True while run_job() makes its calls one after another, to time what each thread is given.
bool rehearsing();

}  // namespace vk
