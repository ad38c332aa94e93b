/* unicode.c: takes its tables and composition from utf8proc. It orders combining marks itself,
 * because utf8proc's sort is quadratic in a run of them. */
#include "text/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/utf8.h"

enum {
    MAX_DECOMPOSITION = 18, /* Of U+FDFA. */
    COMBINING_CLASSES = 256,
    CAPITAL_I_WITH_DOT = 0x130,
    HANGUL_VOWEL_O_YAE = 0x11A7
};

/* Decomposed characters that may yet be reordered or composed. */
struct cluster {
    int32_t *code_points; /* capacity of them, then as many again to sort in. */
    size_t count;
    size_t capacity;
};

static uint32_t first_code_point(const char *text)
{
    uint32_t code_point = 0;
    utf8_decode(text, &code_point);
    return code_point;
}

static bool is_space(uint32_t code_point)
{
    utf8proc_category_t category = utf8proc_category((int32_t)code_point);
    return (code_point >= '\t' && code_point <= '\r') || code_point == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

static bool is_word(uint32_t code_point)
{
    /* The joiners, and the enclosed letters: symbols that are Alphabetic. */
    static const uint32_t others[][2] = {{0x200C, 0x200D},
                                         {0x24B6, 0x24E9},
                                         {0x1F130, 0x1F149},
                                         {0x1F150, 0x1F169},
                                         {0x1F170, 0x1F189}};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (code_point >= others[i][0] && code_point <= others[i][1])
            return true;
    utf8proc_category_t category = utf8proc_category((int32_t)code_point);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC;
}

size_t unicode_leading_space(struct span text)
{
    size_t end = 0;
    while (end < text.size && is_space(first_code_point(text.data + end)))
        end += utf8_char_size(text.data[end]);
    return end;
}

size_t unicode_trailing_space(struct span text)
{
    size_t start = text.size;
    while (start > 0 && is_space(first_code_point(text.data + utf8_previous(text.data, start))))
        start = utf8_previous(text.data, start);
    return text.size - start;
}

bool unicode_starts_with_word(struct span text)
{
    return text.size > 0 && is_word(first_code_point(text.data));
}

bool unicode_ends_with_word(struct span text)
{
    return text.size > 0 &&
           is_word(first_code_point(text.data + utf8_previous(text.data, text.size)));
}

static bool append_code_point(struct bytes *out, int32_t code_point)
{
    char encoded[UTF8_MAX_BYTES];
    return bytes_append(out, encoded, utf8_encode((uint32_t)code_point, encoded));
}

enum status unicode_lowercase(struct span text, struct bytes *out, struct error *err)
{
    for (size_t offset = 0; offset < text.size;) {
        uint32_t code_point = 0;
        offset += utf8_decode(text.data + offset, &code_point);
        /* The one character whose lower case is two: it keeps its dot. */
        if (!append_code_point(out, utf8proc_tolower((int32_t)code_point)) ||
            (code_point == CAPITAL_I_WITH_DOT && !append_code_point(out, 0x307)))
            return error_no_memory(err);
    }
    return STATUS_OK;
}

static int combining_class(int32_t code_point)
{
    return utf8proc_get_property(code_point)->combining_class;
}

/* A stable counting sort by combining class. */
static void sort_marks(int32_t *marks, size_t count, int32_t *spare)
{
    size_t starts[COMBINING_CLASSES + 1] = {0};
    for (size_t i = 0; i < count; i++)
        starts[combining_class(marks[i]) + 1]++;
    for (size_t i = 1; i < COMBINING_CLASSES; i++)
        starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++)
        spare[starts[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, spare, count * sizeof *marks);
}

static void order_marks(struct cluster *cluster)
{
    int32_t *code_points = cluster->code_points;
    for (size_t start = 0, end = 0; start < cluster->count; start = end + 1) {
        end = start;
        while (end < cluster->count && combining_class(code_points[end]) != 0)
            end++;
        if (end - start > 1)
            sort_marks(code_points + start, end - start, code_points + cluster->capacity);
    }
}

static bool write_cluster(struct cluster *cluster, bool compose, struct bytes *out)
{
    order_marks(cluster);
    utf8proc_ssize_t count = (utf8proc_ssize_t)cluster->count;
    if (compose && count > 1)
        count = utf8proc_normalize_utf32(cluster->code_points, count,
                                         UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    cluster->count = 0;
    for (utf8proc_ssize_t i = 0; i < count; i++)
        if (!append_code_point(out, cluster->code_points[i]))
            return false;
    return true;
}

static bool add_decomposed(struct cluster *cluster, uint32_t code_point, bool compatibility)
{
    if (cluster->capacity - cluster->count < MAX_DECOMPOSITION) {
        size_t capacity = MAX_OF(256, 2 * cluster->capacity);
        int32_t *grown = reallocarray(cluster->code_points, 2 * capacity, sizeof *grown);
        if (grown == NULL)
            return false;
        cluster->code_points = grown;
        cluster->capacity = capacity;
    }
    cluster->count += (size_t)utf8proc_decompose_char(
        (int32_t)code_point, cluster->code_points + cluster->count, MAX_DECOMPOSITION,
        UTF8PROC_DECOMPOSE | (compatibility ? UTF8PROC_COMPAT : 0), NULL);
    return true;
}

enum status unicode_normalize(struct span text, enum unicode_form form, struct bytes *out,
                              struct error *err)
{
    bool compose = form == UNICODE_NFC || form == UNICODE_NFKC;
    bool compatibility = form == UNICODE_NFKC || form == UNICODE_NFKD;
    struct cluster cluster = {0};
    bool ok = true;
    for (size_t offset = 0; ok && offset < text.size;) {
        uint32_t code_point = 0;
        offset += utf8_decode(text.data + offset, &code_point);
        /* ASCII never combines with what precedes it. Nor does U+11A7, which utf8proc would take
         * for an empty final consonant, and drop. */
        if (code_point < 0x80 || code_point == HANGUL_VOWEL_O_YAE)
            ok = write_cluster(&cluster, compose, out);
        ok = ok && add_decomposed(&cluster, code_point, compatibility);
    }
    ok = ok && write_cluster(&cluster, compose, out);
    free(cluster.code_points);
    return ok ? STATUS_OK : error_no_memory(err);
}
