/* size.h: counts of bytes as people write them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct size_text {
    char text[16];
};

/* Such as "512 B" or "1.5 GiB". size_format(n).text lasts to the end of the statement. */
struct size_text size_format(uint64_t bytes);

/* Reads "4096", "512M", "1.5 GiB" and the like, in any letter case. K, M, G and T, alone or with
 * "i" or "iB", are powers of 1024; KB, MB, GB and TB are powers of 1000. */
bool size_parse(const char *text, uint64_t *bytes);
