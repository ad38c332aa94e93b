/* log.c: formats log lines. */
#include "base/log.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

enum {
    MESSAGE_BYTES = 2048,
    PREFIX_BYTES = 64,
    ESCAPE_BYTES = 4
};

static atomic_int lowest_level = LOG_LEVEL_INFO;

void log_set_level(enum log_level level)
{
    atomic_store(&lowest_level, (int)level);
}

bool log_enabled(enum log_level level)
{
    return (int)level >= atomic_load(&lowest_level);
}

void log_write(enum log_level level, const char *format, ...)
{
    static const char *const names[] = {"debug", "info", "warn", "error"};
    if (!log_enabled(level))
        return;

    char message[MESSAGE_BYTES];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(message, sizeof message, format, args);
    va_end(args);

    struct timespec now;
    struct tm utc;
    clock_gettime(CLOCK_REALTIME, &now);
    gmtime_r(&now.tv_sec, &utc);
    char line[PREFIX_BYTES + MESSAGE_BYTES * ESCAPE_BYTES];
    size_t used = strftime(line, PREFIX_BYTES, "%Y-%m-%dT%H:%M:%S", &utc);
    used += (size_t)snprintf(line + used, PREFIX_BYTES - used, ".%03ldZ %s ", now.tv_nsec / 1000000,
                             names[level]);
    for (const unsigned char *c = (const unsigned char *)message; *c != '\0'; c++) {
        if (*c < 0x20 || *c == 0x7f)
            used += (size_t)snprintf(line + used, ESCAPE_BYTES + 1, "\\x%02x", *c);
        else
            line[used++] = (char)*c;
    }
    line[used++] = '\n';
    (void)fwrite(line, 1, used, stderr);
}
