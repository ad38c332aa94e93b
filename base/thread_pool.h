/* thread_pool.h: runs one job on several threads, with little delay between jobs. */
#pragma once

#include <stdint.h>

#include "base/error.h"

enum {
    THREAD_POOL_MAX_THREADS = 512
};

struct thread_pool; /* Opaque; one thread at a time may run jobs. */

/* thread is below the pool's size, and no two running tasks share it: it picks scratch memory. */
typedef void thread_pool_task(void *context, uint32_t task, uint32_t thread);

/* The caller of thread_pool_run() is one of thread_count. The others inherit the creator's
 * affinity, spin briefly after a job, then sleep. */
enum status thread_pool_create(uint32_t thread_count, struct thread_pool **out, struct error *err);
void thread_pool_destroy(struct thread_pool *pool); /* NULL is fine. */
uint32_t thread_pool_size(const struct thread_pool *pool);

/* Calls run once for each task below task_count, and returns when all have finished. */
void thread_pool_run(struct thread_pool *pool, uint32_t task_count, thread_pool_task *run,
                     void *context);
