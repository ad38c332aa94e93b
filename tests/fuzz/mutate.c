/* mutate.c: finds a value by the bytes before it, with no parser. */
#include "mutate.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/macros.h"
#include "base/random.h"

enum {
    SETTINGS_BYTES = 1536, /* Files begin with their settings, which get half of the changes. */
    VALUE_BYTES = 64,
};

static size_t pick_place(size_t size, uint64_t *random)
{
    return random_below(
        random,
        (uint32_t)(random_below(random, 2) == 0 ? MIN_OF(size, (size_t)SETTINGS_BYTES) : size));
}

/* Small, near the old one, or near a power of two. */
static uint64_t pick_number(uint64_t old, uint64_t *random)
{
    const uint64_t power = UINT64_C(1) << random_below(random, 34);
    const uint64_t choices[] = {
        0, 1, random_below(random, 40), old + 1, old - 1, old * 2, old / 2, power, power - 1};
    return choices[random_below(random, COUNT_OF(choices))];
}

/* The next string, number or word that follows a colon, a comma or a bracket. Returns its length.
 */
static size_t find_scalar(const char *data, size_t size, size_t *at)
{
    for (; *at + 1 < size; ++*at) {
        const char *value = data + *at + 1, *end = value + 1;
        if (data[*at] == '\0' || strchr(":,[", data[*at]) == NULL)
            continue;
        if (*value == '"')
            end = memchr(end, '"', (size_t)(data + size - end));
        else if (!isalnum((uint8_t)*value))
            continue;
        while (*value != '"' && end < data + size && strchr(",]}", *end) == NULL)
            end++;
        ++*at;
        return end == NULL ? 0 : (size_t)(end - value) + (*value == '"');
    }
    return 0;
}

size_t mutate_json(char *data, size_t size, size_t max_size, uint64_t *random)
{
    static const char *const others[] = {"null", "true",  "false", "\"\"", "[]",         "{}",
                                         "-1",   "1e-45", "1e39",  "0.5",  "\"\\u0000\""};
    size_t at = pick_place(size, random), from = pick_place(size, random);
    const size_t old_length = find_scalar(data, size, &at);
    const size_t found = find_scalar(data, size, &from);
    const size_t copied = MIN_OF(found, (size_t)VALUE_BYTES - 1);
    uint64_t old = 0;
    for (size_t i = 0; i < old_length && isdigit((uint8_t)data[at + i]); i++)
        old = old * 10 + (uint64_t)(data[at + i] - '0');
    char value[VALUE_BYTES];
    const uint32_t kind = random_below(random, 4);
    size_t length = copied;
    if (kind == 0)
        length = (size_t)snprintf(value, sizeof value, "%s",
                                  others[random_below(random, COUNT_OF(others))]);
    else if (old_length > 0 && isdigit((uint8_t)data[at]))
        length = (size_t)snprintf(value, sizeof value, "%lld", (long long)pick_number(old, random));
    else
        memmove(value, data + from, copied);
    if (old_length == 0 || size - old_length + length > max_size)
        return 0;
    memmove(data + at + length, data + at + old_length, size - at - old_length);
    memmove(data + at, value, length);
    return size - old_length + length;
}

/* A key or a tensor's name ends in a letter, and a small 32-bit type or rank follows. After that
 * come the value, or the tensor's sizes, type and offset. */
size_t mutate_gguf(char *data, size_t size, size_t max_size, uint64_t *random)
{
    (void)max_size;
    for (size_t at = pick_place(size, random); at + 5 + 7 * sizeof(uint32_t) <= size; at++) {
        uint32_t word = 0;
        memcpy(&word, data + at + 1, sizeof word);
        if (!islower((uint8_t)data[at]) || word == 0 || word > 12)
            continue;
        char *place =
            data + at + 5 + (random_below(random, 2) == 0 ? 0 : 4 * random_below(random, 7));
        memcpy(&word, place, sizeof word);
        word = (uint32_t)pick_number(word, random);
        memcpy(place, &word, sizeof word);
        return size;
    }
    return 0;
}
