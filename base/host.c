/* host.c: reads /proc, /sys and the cgroup tree. */
#include "base/host.h"

#include <ctype.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/macros.h"
#include "base/size.h"

enum {
    MAX_FILE_BYTES = 16 << 20, /* mountinfo is long on a host of many containers. */
};

/* One level of a cgroup hierarchy. */
struct cgroup {
    struct path folder;
    size_t mount_length;
    bool v2;
};

/* The caller frees the text, which is NULL if the file cannot be read. */
static char *read_text(const char *folder, const char *name)
{
    struct error ignored;
    struct path path;
    struct bytes content = {0};
    if (path_join(&path, folder, name, &ignored) == STATUS_OK)
        (void)file_read(path.text, MAX_FILE_BYTES, &content, &ignored);
    return content.data;
}

/* What follows key, and blanks, on the first line that starts with it; or NULL. */
static const char *after_key(const char *text, const char *key)
{
    for (const char *line = text; line != NULL;) {
        if (strncmp(line, key, strlen(key)) == 0)
            return line + strlen(key) + strspn(line + strlen(key), " \t");
        line = strchr(line, '\n');
        line = line != NULL ? line + 1 : NULL;
    }
    return NULL;
}

/* False, leaving *out, for anything but a number: "max" and "-1" mean no limit. */
static bool read_number(const char *folder, const char *name, const char *key, uint64_t *out)
{
    char *text = read_text(folder, name);
    const char *digits = after_key(text, key);
    bool found = digits != NULL && isdigit((unsigned char)digits[0]);
    if (found)
        *out = strtoull(digits, NULL, 10);
    free(text);
    return found;
}

static bool list_has(const char *list, const char *item)
{
    for (const char *at = list;; at++) {
        size_t length = strcspn(at, ",");
        if (length == strlen(item) && strncmp(at, item, length) == 0)
            return true;
        at += length;
        if (*at == '\0')
            return false;
    }
}

/* The process's place in the controller's hierarchy, cut out of /proc/self/cgroup's text. On a host
 * with both versions, a controller that v1 lists belongs to v1. */
static const char *find_membership(char *text, const char *controller, bool *v2)
{
    const char *unified = NULL;
    for (char *line = strsep(&text, "\n"); line != NULL; line = strsep(&text, "\n")) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if (line != NULL && list_has(controllers, controller))
            return line;
        if (line != NULL && controllers[0] == '\0')
            unified = line;
    }
    *v2 = true;
    return unified;
}

/* A line of mountinfo is "ID PARENT DEVICE SUBTREE MOUNT_POINT ... - TYPE SOURCE OPTIONS". */
static bool match_mount(char *line, const char *root, const char *controller, const char *member,
                        struct cgroup *group)
{
    char *tail = strstr(line, " - ");
    if (tail == NULL)
        return false;
    *tail = '\0';
    tail += strlen(" - ");
    const char *type = strsep(&tail, " ");
    strsep(&tail, " ");
    for (int skipped = 0; skipped < 3; skipped++)
        strsep(&line, " ");
    const char *subtree = strsep(&line, " ");
    const char *mount_point = strsep(&line, " ");
    if (tail == NULL || mount_point == NULL ||
        strcmp(type, group->v2 ? "cgroup2" : "cgroup") != 0 ||
        (!group->v2 && !list_has(tail, controller)))
        return false;

    /* A container is often given only its own subtree, whose top is then its group. */
    size_t shared = strcmp(subtree, "/") == 0 ? 0 : strlen(subtree);
    bool inside = strncmp(member, subtree, shared) == 0 && member[shared] == '/' &&
                  path_stays_inside(member + shared + 1);
    struct error ignored;
    if (path_join(&group->folder, root, mount_point + 1, &ignored) != STATUS_OK)
        return false;
    group->mount_length = strlen(group->folder.text);
    return !inside || path_join(&group->folder, group->folder.text, member + shared + 1,
                                &ignored) == STATUS_OK;
}

static bool cgroup_find(const char *root, const char *controller, struct cgroup *group)
{
    char *memberships = read_text(root, "proc/self/cgroup");
    char *mounts = read_text(root, "proc/self/mountinfo");
    group->v2 = false;
    const char *member = find_membership(memberships, controller, &group->v2);
    bool found = false;
    for (char *rest = mounts; member != NULL && rest != NULL && !found;)
        found = match_mount(strsep(&rest, "\n"), root, controller, member, group);
    free(memberships);
    free(mounts);
    return found;
}

static bool cgroup_ascend(struct cgroup *group)
{
    char *slash = strrchr(group->folder.text + group->mount_length, '/');
    if (slash != NULL)
        *slash = '\0';
    return slash != NULL;
}

/* In cores; 0 if this level sets none. */
static double cgroup_cpu_quota(const struct cgroup *group)
{
    uint64_t quota_us = 0;
    uint64_t period_us = 0;
    if (group->v2) {
        char *text = read_text(group->folder.text, "cpu.max");
        char *rest = NULL;
        if (text != NULL) {
            quota_us = strtoull(text, &rest, 10);
            period_us = strtoull(rest, NULL, 10);
        }
        free(text);
    } else {
        read_number(group->folder.text, "cpu.cfs_quota_us", "", &quota_us);
        read_number(group->folder.text, "cpu.cfs_period_us", "", &period_us);
    }
    return period_us == 0 ? 0 : (double)quota_us / (double)period_us;
}

/* Marks the CPUs of a list such as "0-3,8". False if there are none. */
static bool parse_cpu_list(const char *list, bool cpus[HOST_MAX_CPUS])
{
    bool any = false;
    while (list != NULL && isdigit((unsigned char)*list)) {
        char *end = NULL;
        unsigned long first = strtoul(list, &end, 10);
        unsigned long last = *end == '-' ? strtoul(end + 1, &end, 10) : first;
        for (unsigned long cpu = first; cpu <= last && cpu < HOST_MAX_CPUS; cpu++)
            any = cpus[cpu] = true;
        list = *end == ',' ? end + 1 : NULL;
    }
    return any;
}

static void read_affinity(const char *root, bool allowed[HOST_MAX_CPUS])
{
    /* The system call is the truth: the status file also lists CPUs that are offline. */
    cpu_set_t mask[HOST_MAX_CPUS / CPU_SETSIZE];
    if (strcmp(root, HOST_ROOT) == 0 && sched_getaffinity(0, sizeof mask, mask) == 0) {
        for (size_t cpu = 0; cpu < HOST_MAX_CPUS; cpu++)
            allowed[cpu] = CPU_ISSET_S(cpu, sizeof mask, mask);
        return;
    }
    char *status = read_text(root, "proc/self/status");
    if (!parse_cpu_list(after_key(status, "Cpus_allowed_list:"), allowed))
        allowed[0] = true;
    free(status);
}

static uint32_t count_cores(const char *root, const bool allowed[HOST_MAX_CPUS],
                            uint32_t *cpu_count)
{
    bool counted[HOST_MAX_CPUS] = {0};
    uint32_t cores = 0;
    for (unsigned cpu = 0; cpu < HOST_MAX_CPUS; cpu++) {
        *cpu_count += allowed[cpu];
        if (!allowed[cpu] || counted[cpu])
            continue;
        cores++;
        char name[96];
        (void)snprintf(name, sizeof name,
                       "sys/devices/system/cpu/cpu%u/topology/thread_siblings_list", cpu);
        char *siblings = read_text(root, name);
        parse_cpu_list(siblings, counted);
        free(siblings);
    }
    return cores;
}

struct host_threads host_compute_threads(const char *root)
{
    bool allowed[HOST_MAX_CPUS] = {0};
    read_affinity(root, allowed);
    uint32_t cpu_count = 0;
    uint32_t cores = count_cores(root, allowed, &cpu_count);
    struct host_threads threads = {.count = cores};
    (void)snprintf(threads.reason, sizeof threads.reason,
                   "one for each physical core among the %u CPUs that this process may use",
                   cpu_count);

    double tightest = cores;
    struct cgroup group;
    for (bool more = cgroup_find(root, "cpu", &group); more; more = cgroup_ascend(&group)) {
        double quota = cgroup_cpu_quota(&group);
        if (quota == 0 || quota >= tightest)
            continue;
        tightest = quota;
        /* Rounded down: one throttled thread stalls all the others at each barrier. */
        threads.count = MAX_OF((uint32_t)quota, 1);
        (void)snprintf(threads.reason, sizeof threads.reason,
                       "the cgroup's CPU quota allows %.1f of %u cores", quota, cores);
    }
    return threads;
}

struct host_processor host_read_processor(const char *root)
{
    static const char *const keys[] = {"model name", "cpu family", "model\t", "CPU implementer",
                                       "CPU part"};
    struct host_processor processor = {0};
    char *info = read_text(root, "proc/cpuinfo");
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const char *value = after_key(info, keys[i]);
        const size_t used = strlen(processor.text);
        if (value != NULL)
            (void)snprintf(processor.text + used, sizeof processor.text - used, "%.*s",
                           (int)strcspn(value, "\n"), value);
    }
    free(info);
    return processor;
}

uint32_t host_read_node(const char *root, uint32_t node, bool cpus[HOST_MAX_CPUS])
{
    char name[64];
    (void)snprintf(name, sizeof name, "sys/devices/system/node/node%u/cpulist", node);
    char *list = read_text(root, name);
    memset(cpus, 0, HOST_MAX_CPUS * sizeof *cpus);
    const bool any = parse_cpu_list(list, cpus);
    free(list);
    if (!any)
        return 0;
    bool allowed[HOST_MAX_CPUS] = {0};
    read_affinity(root, allowed);
    for (size_t cpu = 0; cpu < HOST_MAX_CPUS; cpu++)
        cpus[cpu] = cpus[cpu] && allowed[cpu];
    uint32_t cpu_count = 0;
    return count_cores(root, cpus, &cpu_count);
}

bool host_read_pci_node(const char *root, const char *address, uint32_t *node)
{
    char name[96];
    (void)snprintf(name, sizeof name, "sys/bus/pci/devices/%s/numa_node", address);
    uint64_t number = 0;
    const bool known = read_number(root, name, "", &number) && number <= UINT32_MAX;
    *node = (uint32_t)number;
    return known;
}

static void apply_memory_limit(const struct cgroup *group, struct host_memory *memory)
{
    const char *folder = group->folder.text;
    uint64_t limit = UINT64_MAX;
    uint64_t throttle = UINT64_MAX;
    uint64_t used = 0;
    uint64_t inactive = 0;
    uint64_t active = 0;
    read_number(folder, group->v2 ? "memory.max" : "memory.limit_in_bytes", "", &limit);
    read_number(folder, "memory.high", "", &throttle);
    read_number(folder, group->v2 ? "memory.current" : "memory.usage_in_bytes", "", &used);
    read_number(folder, "memory.stat", group->v2 ? "inactive_file " : "total_inactive_file ",
                &inactive);
    read_number(folder, "memory.stat", group->v2 ? "active_file " : "total_active_file ", &active);
    limit = MIN_OF(limit, throttle);
    /* As MemAvailable does. The weights that an earlier process mapped stay active after it. */
    const uint64_t cached = inactive + active;
    uint64_t held = used - MIN_OF(cached, used);
    uint64_t available = limit - MIN_OF(held, limit);
    struct stat identity;
    if (limit <= memory->total_bytes && stat(folder, &identity) == 0)
        memory->pool = (uint32_t)identity.st_ino;
    memory->total_bytes = MIN_OF(memory->total_bytes, limit);
    if (available >= memory->available_bytes)
        return;
    memory->available_bytes = available;
    (void)snprintf(memory->reason, sizeof memory->reason,
                   "the cgroup's limit is %s, with %s used, %s of it file cache",
                   size_format(limit).text, size_format(used).text, size_format(cached).text);
}

enum status host_read_memory(const char *root, struct host_memory *out, struct error *err)
{
    uint64_t total_kib = 0;
    uint64_t available_kib = 0;
    if (!read_number(root, "proc/meminfo", "MemTotal:", &total_kib) ||
        !read_number(root, "proc/meminfo", "MemAvailable:", &available_kib))
        return error_set(err, STATUS_UNAVAILABLE,
                         "cannot read the size of memory from /proc/meminfo; is /proc mounted?");
    out->pool = HOST_WHOLE_POOL;
    out->total_bytes = total_kib * KIB;
    out->available_bytes = available_kib * KIB;
    (void)snprintf(out->reason, sizeof out->reason, "the host has %s in all",
                   size_format(out->total_bytes).text);
    struct cgroup group;
    for (bool more = cgroup_find(root, "memory", &group); more; more = cgroup_ascend(&group))
        apply_memory_limit(&group, out);
    return STATUS_OK;
}

enum status host_check_memory(const struct host_memory *memory, const char *what,
                              uint64_t needed_bytes, struct error *err)
{
    if (needed_bytes <= memory->available_bytes)
        return STATUS_OK;
    return error_set(err, STATUS_EXHAUSTED, "%s needs %s of memory, but %s is available (%s)", what,
                     size_format(needed_bytes).text, size_format(memory->available_bytes).text,
                     memory->reason);
}
