#include <dirent.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/thread_pool.h"
#include "support/suite.h"

enum {
    THREADS = 4,
    MAX_TASKS = 67
};

struct tally {
    int runs[MAX_TASKS];
    atomic_int busy[THREADS];
    atomic_int clashes;
};

static void count_run(void *context, uint32_t task, uint32_t thread)
{
    struct tally *tally = context;
    atomic_fetch_add(&tally->clashes, atomic_fetch_add(&tally->busy[thread], 1));
    tally->runs[task]++;
    atomic_fetch_sub(&tally->busy[thread], 1);
}

static struct thread_pool *start_pool(void)
{
    struct thread_pool *pool = NULL;
    struct error err = {0};
    assert_ok(thread_pool_create(THREADS, &pool, &err), err);
    return pool;
}

START_TEST(every_task_runs_once_and_threads_never_share_an_index)
{
    struct thread_pool *pool = start_pool();
    int wrong = 0;
    for (uint32_t job = 0; job < 20000; job++) {
        struct tally tally = {0};
        thread_pool_run(pool, job % MAX_TASKS, count_run, &tally);
        for (uint32_t task = 0; task < MAX_TASKS; task++)
            wrong += tally.runs[task] != (task < job % MAX_TASKS);
        wrong += tally.clashes;
    }
    ck_assert_int_eq(wrong, 0);
    thread_pool_destroy(pool);
}
END_TEST

static void meet_the_others(void *context, uint32_t task, uint32_t thread)
{
    (void)task;
    (void)thread;
    atomic_int *arrived = context;
    atomic_fetch_add(arrived, 1);
    while (atomic_load(arrived) < THREADS)
        sched_yield();
}

static int sleeping_threads(void)
{
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    ck_assert_ptr_nonnull(tasks);
    for (struct dirent *entry; (entry = readdir(tasks)) != NULL;) {
        char text[512];
        snprintf(text, sizeof text, "/proc/self/task/%s/stat", entry->d_name);
        FILE *stat = fopen(text, "r");
        if (stat == NULL)
            continue;
        count +=
            fgets(text, sizeof text, stat) != NULL && strstr(text, "(shoal-compute) S") != NULL;
        fclose(stat);
    }
    closedir(tasks);
    return count;
}

/* Either failure is a hang, which the suite's time limit reports. */
START_TEST(idle_threads_sleep_and_all_wake_for_the_next_job)
{
    struct thread_pool *pool = start_pool();
    for (int round = 0; round < 3; round++) {
        while (sleeping_threads() < THREADS - 1)
            usleep(1000);
        atomic_int arrived = 0;
        thread_pool_run(pool, THREADS, meet_the_others, &arrived);
        ck_assert_int_eq(arrived, THREADS);
    }
    thread_pool_destroy(pool);
}
END_TEST

START_TEST(create_rejects_a_count_out_of_range)
{
    struct thread_pool *pool = NULL;
    struct error err = {0};
    ck_assert_int_eq(thread_pool_create(0, &pool, &err), STATUS_INVALID);
    ck_assert_int_eq(thread_pool_create(THREAD_POOL_MAX_THREADS + 1, &pool, &err), STATUS_INVALID);
    ck_assert_ptr_nonnull(strstr(err.message, "1 to 512"));
}
END_TEST

SUITE(thread_pool)
{
    tcase_add_test(tests, every_task_runs_once_and_threads_never_share_an_index);
    tcase_add_test(tests, idle_threads_sleep_and_all_wake_for_the_next_job);
    tcase_add_test(tests, create_rejects_a_count_out_of_range);
}
