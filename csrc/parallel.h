// A parallel loop on the OpenMP runtime that torch has loaded.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

#include "isa.h"

namespace rck {

// Calls job(index, thread) for each index below `job_count`.
template <class Job>
static void parallel_for(Index job_count, int thread_count, Job job) {
#ifdef _OPENMP
  if (thread_count > 1 && job_count > 1) {
#pragma omp parallel for schedule(static) num_threads(thread_count)
    for (Index index = 0; index < job_count; ++index) job(index, omp_get_thread_num());
    return;
  }
#endif
  for (Index index = 0; index < job_count; ++index) job(index, 0);
}

}  // namespace rck
