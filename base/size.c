/* size.c: formats and parses counts of bytes. */
#include "base/size.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

struct size_text size_format(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    struct size_text size;
    (void)snprintf(size.text, sizeof size.text, "%.*f %s", unit == 0 ? 0 : 1, value, units[unit]);
    return size;
}

/* 0 for an unknown unit. */
static double unit_bytes(const char *unit)
{
    static const char prefixes[] = "kmgt";
    if (unit[0] == '\0' || strcasecmp(unit, "b") == 0)
        return 1;
    const char *prefix = strchr(prefixes, tolower((unsigned char)unit[0]));
    const char *rest = unit + 1;
    bool binary = rest[0] == '\0' || strcasecmp(rest, "i") == 0 || strcasecmp(rest, "ib") == 0;
    if (prefix == NULL || (!binary && strcasecmp(rest, "b") != 0))
        return 0;
    double bytes = 1;
    for (const char *step = prefixes; step <= prefix; step++)
        bytes *= binary ? 1024 : 1000;
    return bytes;
}

bool size_parse(const char *text, uint64_t *bytes)
{
    char *end = NULL;
    double number = strtod(text, &end);
    if (end == text || end != text + strspn(text, "0123456789."))
        return false;
    double unit = unit_bytes(end + strspn(end, " "));
    double value = number * unit + 0.5;
    bool fraction_of_a_byte = unit == 1 && strchr(text, '.') != NULL;
    if (unit == 0 || fraction_of_a_byte || value >= 0x1p63)
        return false;
    *bytes = (uint64_t)value;
    return true;
}
