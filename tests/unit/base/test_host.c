/* test_host.c: threads and memory, read from imitations of /proc and /sys. */
#include <sched.h>
#include <stdio.h>

#include "base/host.h"
#include "base/macros.h"
#include "support/suite.h"
#include "support/temp_folder.h"

#define V2 "sys/fs/cgroup/"

static struct error err;

/* Sixteen CPUs and 64 GiB, with this process in the v2 group /pod/app. */
static void make_host(void)
{
    temp_folder_enter();
    put_file("proc/self/status", "Name:\tshoal\nCpus_allowed_list:\t0-15\n");
    put_file("proc/meminfo", "MemTotal: 67108864 kB\nMemFree: 1 kB\nMemAvailable:  33554432 kB\n");
    put_file("proc/self/cgroup", "0::/pod/app\n");
    put_file("proc/self/mountinfo", "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
                                    "30 21 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 none rw\n");
    put_file(V2 "pod/app/cpu.max", "max 100000\n");
    put_file(V2 "pod/app/memory.max", "max\n");
}

/* A v1 container, which sees only its own subtree, on a host that also mounts v2. */
static void switch_to_v1(void)
{
    put_file("proc/self/cgroup",
             "5:cpuset:/\n4:cpu,cpuacct:/box/7\n3:memory:/box/7/inner\n0::/pod/app\n");
    put_file("proc/self/mountinfo", "30 21 0:26 / /sys/fs/cgroup rw - cgroup2 none rw\n"
                                    "31 21 0:27 / /v1/cpuset rw - cgroup none rw,cpuset\n"
                                    "32 21 0:28 /box/7 /v1/cpu rw - cgroup none rw,cpu,cpuacct\n"
                                    "33 21 0:29 /box/7 /v1/memory rw - cgroup none rw,memory\n");
}

static void assert_threads(uint32_t count, const char *reason)
{
    struct host_threads threads = host_compute_threads(".");
    ck_assert_uint_eq(threads.count, count);
    ck_assert_msg(strstr(threads.reason, reason) != NULL, "%s", threads.reason);
}

static struct host_memory read_memory(void)
{
    struct host_memory memory;
    assert_ok(host_read_memory(".", &memory, &err), err);
    return memory;
}

START_TEST(quota_of_two_cores_on_sixteen_gives_two_threads)
{
    assert_threads(16, "16 CPUs");
    put_file(V2 "pod/app/cpu.max", "200000 100000\n");
    assert_threads(2, "quota allows 2.0 of 16 cores");
}
END_TEST

START_TEST(tightest_quota_above_counts_and_rounds_down_to_at_least_one)
{
    put_file(V2 "pod/app/cpu.max", "800000 100000\n");
    put_file(V2 "pod/cpu.max", "175000 50000\n");
    assert_threads(3, "3.5");
    put_file(V2 "cpu.max", "50000 100000\n");
    assert_threads(1, "0.5");
}
END_TEST

START_TEST(hyperthreads_of_one_core_count_once)
{
    for (int cpu = 0; cpu < 16; cpu++) {
        char path[96];
        char siblings[16];
        snprintf(path, sizeof path, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list",
                 cpu);
        snprintf(siblings, sizeof siblings, "%d,%d\n", cpu % 8, cpu % 8 + 8);
        put_file(path, siblings);
    }
    assert_threads(8, "physical core");
    put_file("proc/self/status", "Cpus_allowed_list:\t0-1,8,15\n");
    assert_threads(3, "4 CPUs");
}
END_TEST

START_TEST(real_affinity_is_respected)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ck_assert_int_eq(sched_setaffinity(0, sizeof one, &one), 0);
    ck_assert_uint_eq(host_compute_threads(HOST_ROOT).count, 1);
}
END_TEST

START_TEST(inactive_file_cache_counts_as_free)
{
    ck_assert_uint_eq(read_memory().available_bytes, 32 * GIB);
    put_file(V2 "pod/app/memory.max", "8589934592\n");
    put_file(V2 "pod/app/memory.current", "7516192768\n");
    put_file(V2 "pod/app/memory.stat", "anon 1\nactive_file 2\ninactive_file 6442450944\n");
    struct host_memory memory = read_memory();
    ck_assert_uint_eq(memory.total_bytes, 8 * GIB);
    assert_ok(host_check_memory(&memory, "the model", 3 * GIB, &err), err);
    assert_fails(host_check_memory(&memory, "the KV cache", 9 * GIB, &err), STATUS_EXHAUSTED, err,
                 "the KV cache needs 9.0 GiB of memory, but 7.0 GiB is available (the cgroup's "
                 "limit is 8.0 GiB, with 7.0 GiB used, 6.0 GiB of it file cache)");
}
END_TEST

START_TEST(the_weights_that_an_earlier_process_read_count_as_free)
{
    put_file(V2 "pod/app/memory.max", "8589934592\n");
    put_file(V2 "pod/app/memory.current", "8589934592\n");
    put_file(V2 "pod/app/memory.stat", "inactive_file 1073741824\nactive_file 6442450944\n");
    ck_assert_uint_eq(read_memory().available_bytes, 7 * GIB);
}
END_TEST

START_TEST(a_crowded_parent_limits_memory)
{
    put_file(V2 "pod/app/memory.max", "8589934592\n");
    put_file(V2 "pod/memory.high", "17179869184\n");
    put_file(V2 "pod/memory.current", "16106127360\n");
    ck_assert_uint_eq(read_memory().available_bytes, GIB);
    put_file(V2 "pod/memory.current", "18000000000\n");
    ck_assert_uint_eq(read_memory().available_bytes, 0);
}
END_TEST

START_TEST(the_pool_is_the_cgroup_with_the_lowest_limit)
{
    ck_assert_uint_eq(read_memory().pool, HOST_WHOLE_POOL);
    put_file(V2 "pod/memory.max", "8589934592\n");
    uint32_t outer = read_memory().pool;
    ck_assert_uint_ne(outer, HOST_WHOLE_POOL);
    put_file(V2 "pod/app/memory.max", "8589934592\n");
    ck_assert_uint_eq(read_memory().pool, outer);
    put_file(V2 "pod/app/memory.max", "4294967296\n");
    ck_assert_uint_ne(read_memory().pool, outer);
}
END_TEST

START_TEST(v1_limits_are_found_inside_a_container)
{
    switch_to_v1();
    put_file("v1/cpu/cpu.cfs_period_us", "100000\n");
    put_file("v1/cpu/cpu.cfs_quota_us", "-1\n");
    assert_threads(16, "physical core");
    put_file("v1/cpu/cpu.cfs_quota_us", "400000\n");
    assert_threads(4, "quota");

    put_file("v1/memory/memory.limit_in_bytes", "9223372036854771712\n");
    put_file("v1/memory/inner/memory.limit_in_bytes", "4294967296\n");
    put_file("v1/memory/inner/memory.usage_in_bytes", "3221225472\n");
    put_file("v1/memory/inner/memory.stat", "inactive_file 5\ntotal_inactive_file 1073741824\n");
    ck_assert_uint_eq(read_memory().available_bytes, 2 * GIB);
}
END_TEST

START_TEST(unreadable_host_gives_one_thread_and_no_memory_figure)
{
    struct host_memory memory;
    ck_assert_uint_eq(host_compute_threads("absent").count, 1);
    assert_fails(host_read_memory("absent", &memory, &err), STATUS_UNAVAILABLE, err, "meminfo");
}
END_TEST

SUITE(host)
{
    tcase_add_checked_fixture(tests, make_host, temp_folder_leave);
    tcase_add_test(tests, quota_of_two_cores_on_sixteen_gives_two_threads);
    tcase_add_test(tests, tightest_quota_above_counts_and_rounds_down_to_at_least_one);
    tcase_add_test(tests, hyperthreads_of_one_core_count_once);
    tcase_add_test(tests, real_affinity_is_respected);
    tcase_add_test(tests, inactive_file_cache_counts_as_free);
    tcase_add_test(tests, the_weights_that_an_earlier_process_read_count_as_free);
    tcase_add_test(tests, a_crowded_parent_limits_memory);
    tcase_add_test(tests, the_pool_is_the_cgroup_with_the_lowest_limit);
    tcase_add_test(tests, v1_limits_are_found_inside_a_container);
    tcase_add_test(tests, unreadable_host_gives_one_thread_and_no_memory_figure);
}
