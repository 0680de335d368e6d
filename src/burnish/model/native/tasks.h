// Shares numbered tasks among threads whose speeds differ, as they do where cores are shared.
//
// Each thread takes its own run of them in order, which keeps its reading of memory sequential.
// Then it helps with the others' runs. OpenMP's schedules do only the one or the other.
#pragma once
#include <omp.h>

#include "vectors.h"

#define MAX_RUNS 32

typedef struct {
    Size count;
    struct {
        Size taken ALIGNED;
    } runs[MAX_RUNS];
} Tasks;

INLINE Size next_task(Tasks *tasks) {
    const int runs = least(omp_get_num_threads(), MAX_RUNS), own = omp_get_thread_num();
    for (int i = 0; i < runs; i++) {
        const int run = (own + i) % runs;
        const Size start = tasks->count * run / runs, stop = tasks->count * (run + 1) / runs;
        Size *taken = &tasks->runs[run].taken, task = stop;
        if (start + __atomic_load_n(taken, __ATOMIC_RELAXED) < stop)
            task = start + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED);
        if (task < stop) return task;
    }
    return -1;
}

// Within a parallel region. No thread waits for the others at its end.
#define EACH_TASK(task, tasks) for (Size task; (task = next_task(&tasks)) >= 0;)
