/* gguf_path.c: the names of GGUF files, and the search of a folder for them. */
#include "base/gguf_path.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/gguf.h"
#include "base/macros.h"

#define ENDING ".gguf"

enum {
    ENDING_BYTES = sizeof ENDING - 1,
    DIGITS = 5,
    SPLIT_BYTES = sizeof "-00001-of-00003" - 1,
    COUNT_OFFSET = SPLIT_BYTES - DIGITS,
};

static bool read_digits(const char *text, uint32_t *out)
{
    if (strspn(text, "0123456789") != DIGITS)
        return false;
    *out = (uint32_t)strtoul(text, NULL, 10);
    return true;
}

bool gguf_name_parse(const char *path, struct gguf_name *out)
{
    size_t length = strlen(path);
    *out = (struct gguf_name){.stem_bytes = length, .part = 1, .part_count = 1};
    if (length < ENDING_BYTES || strcasecmp(path + length - ENDING_BYTES, ENDING) != 0)
        return false;
    out->stem_bytes -= ENDING_BYTES;
    if (out->stem_bytes < SPLIT_BYTES)
        return true;
    struct gguf_name split = {.stem_bytes = out->stem_bytes - SPLIT_BYTES};
    const char *tail = path + split.stem_bytes;
    if (tail[0] == '-' && read_digits(tail + 1, &split.part) &&
        strncasecmp(tail + 1 + DIGITS, "-of-", 4) == 0 &&
        read_digits(tail + COUNT_OFFSET, &split.part_count) && split.part >= 1 &&
        split.part <= split.part_count)
        *out = split;
    return true;
}

static bool names_a_type(const char *name)
{
    for (const char *q = name; (q = strpbrk(q, "Qq")) != NULL; q++)
        if (q[1] >= '1' && q[1] <= '8' && q[2] == '_')
            return true;
    return false;
}

/* Only at the start: in "model-MTP-Q4_K_M" the word says that a whole model has such layers. */
static bool names_a_draft(const char *name)
{
    static const char *const prefixes[] = {"mtp-", "dflash-", "eagle3-", "dspark-"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (strncasecmp(name, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}

bool gguf_name_is_model(const char *path)
{
    const char *slash = strrchr(path, '/');
    const char *base = slash == NULL ? path : slash + 1;
    struct gguf_name name;
    if (!gguf_name_parse(base, &name) || base[0] == '.' || strcasestr(base, "mmproj") != NULL ||
        names_a_draft(base))
        return false;
    /* Beside a type, as in "model-Q4_K_M-imatrix", the word only says how a model was made. */
    const char *word = strcasestr(base, "imatrix");
    return word == NULL || (word != base && word[-1] != '.' && names_a_type(base));
}

enum status gguf_part_path(const char *path, uint32_t part, struct path *out, struct error *err)
{
    struct gguf_name name;
    if (!gguf_name_parse(path, &name) || name.part_count == 1)
        return path_format(out, err, "%s", path);
    return path_format(out, err, "%.*s-%05" PRIu32 "%s", (int)name.stem_bytes, path, part,
                       path + name.stem_bytes + 1 + DIGITS);
}

struct survey {
    bool has_safetensors, has_config, has_tokenizer;
    struct path first; /* The name of a model's first part; empty if there is no model. */
    struct path other; /* Likewise, of another model. */
};

static void note_name(struct survey *survey, const char *name)
{
    survey->has_safetensors |= strstr(name, ".safetensors") != NULL;
    survey->has_config |= strcmp(name, "config.json") == 0;
    survey->has_tokenizer |= strcmp(name, "tokenizer.json") == 0;
    struct path first;
    struct error ignored;
    if (!gguf_name_is_model(name) || gguf_part_path(name, 1, &first, &ignored) != STATUS_OK)
        return;
    if (survey->first.text[0] == '\0')
        survey->first = first;
    else if (strcmp(first.text, survey->first.text) != 0)
        survey->other = first;
}

static void survey_folder(const char *path, struct survey *survey)
{
    *survey = (struct survey){0};
    DIR *folder = opendir(path);
    if (folder == NULL)
        return;
    for (struct dirent *entry; (entry = readdir(folder)) != NULL;)
        note_name(survey, entry->d_name);
    closedir(folder);
}

static bool has_magic(const char *path)
{
    int fd = -1;
    uint64_t size_bytes = 0;
    struct error ignored;
    if (file_open_regular(path, &fd, &size_bytes, &ignored) != STATUS_OK)
        return false;
    char start[sizeof GGUF_MAGIC - 1];
    enum status status = file_read_at(fd, path, 0, start, sizeof start, &ignored);
    close(fd);
    return status == STATUS_OK && memcmp(start, GGUF_MAGIC, sizeof start) == 0;
}

bool gguf_path_is_model(const char *path)
{
    struct gguf_name name;
    if (!file_is_folder(path))
        return gguf_name_parse(path, &name) || (file_is_regular(path) && has_magic(path));
    struct survey survey;
    survey_folder(path, &survey);
    return survey.first.text[0] != '\0' && !survey.has_safetensors &&
           !(survey.has_config && survey.has_tokenizer);
}

enum status gguf_first_part(const char *path, struct path *out, struct error *err)
{
    if (!file_is_folder(path))
        return gguf_part_path(path, 1, out, err);
    struct survey survey;
    survey_folder(path, &survey);
    if (survey.first.text[0] == '\0')
        return error_set(err, STATUS_NOT_FOUND, "%s holds no GGUF model", path);
    if (survey.other.text[0] != '\0')
        return error_set(err, STATUS_INVALID,
                         "%s holds several GGUF models, such as %s and %s; name one of the files",
                         path, survey.first.text, survey.other.text);
    return path_join(out, path, survey.first.text, err);
}
