/* hub_tag.c: reads tags out of file names, whose only convention is that the type comes last. */
#include "net/hub_tag.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/gguf_path.h"
#include "base/macros.h"

enum {
    MAX_PARTS = 512,
    LIST_BYTES = 640, /* Leaves room in an error for the rest of the sentence. */
};

struct word {
    const char *text;
    size_t size;
};

/* How well a tag fits a model; more is better. */
enum fit {
    FIT_NONE,
    FIT_WORD, /* It is a word of the path. */
    FIT_TYPE, /* It is the model's own tag. */
    FIT_FILE, /* It is the name of the file. */
};

static bool starts_model(const char *name)
{
    struct gguf_name parts;
    return gguf_name_parse(name, &parts) && parts.part == 1 && gguf_name_is_model(name);
}

static struct gguf_name parts_of(const char *name)
{
    struct gguf_name parts;
    (void)gguf_name_parse(name, &parts);
    return parts;
}

static const char *base_of(const char *name)
{
    const char *slash = strrchr(name, '/');
    return slash == NULL ? name : slash + 1;
}

static bool starts_word(const char *name, const char *at)
{
    return at == name || strchr("-._/", at[-1]) != NULL;
}

static bool starts_type(const char *at)
{
    static const char *const families[] = {"Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        size_t size = strlen(families[i]);
        if (strncasecmp(at, families[i], size) == 0 && isdigit((unsigned char)at[size]))
            return true;
    }
    return false;
}

/* The last word that names a type, with the "UD-" that marks a publisher's own mixture; failing
 * that, the file's name. */
static struct word tag_of(const char *name)
{
    const char *end = name + parts_of(name).stem_bytes;
    for (const char *at = end; at-- > name;) {
        if (!starts_word(name, at) || !starts_type(at))
            continue;
        size_t size = strcspn(at, "-./");
        size_t mark = at - name >= 3 && strncasecmp(at - 3, "UD-", 3) == 0 ? 3 : 0;
        return (struct word){at - mark, size + mark};
    }
    return (struct word){base_of(name), (size_t)(end - base_of(name))};
}

static bool is_word(const char *tag, struct word word)
{
    return strlen(tag) == word.size && strncasecmp(tag, word.text, word.size) == 0;
}

static enum fit fit_of(const char *tag, const char *name)
{
    if (strcasecmp(tag, name) == 0 || strcasecmp(tag, base_of(name)) == 0)
        return FIT_FILE;
    if (is_word(tag, tag_of(name)))
        return FIT_TYPE;
    /* No word ends at an underscore: Q4_K is not Q4_K_M. */
    size_t stem_bytes = parts_of(name).stem_bytes;
    size_t size = strlen(tag);
    for (size_t at = 0; at + size <= stem_bytes; at++)
        if (starts_word(name, name + at) && strncasecmp(name + at, tag, size) == 0 &&
            strchr("-./", name[at + size]) != NULL)
            return FIT_WORD;
    return FIT_NONE;
}

struct list {
    char text[LIST_BYTES];
    bool full;
};

static void list_add(struct list *list, struct word word)
{
    char item[LIST_BYTES];
    snprintf(item, sizeof item, " %.*s,", (int)word.size, word.text);
    size_t used = strlen(list->text);
    if (list->full || strstr(list->text, item) != NULL)
        return;
    list->full = used + strlen(item) + sizeof " ...," > sizeof list->text;
    snprintf(list->text + used, sizeof list->text - used, "%s", list->full ? " ...," : item);
}

/* The items with commas between, after a space. */
static const char *list_finish(struct list *list)
{
    list->text[strlen(list->text) - 1] = '\0';
    return list->text;
}

/* Some repositories hold a model both whole and split. */
static bool is_same_model(const char *a, const char *b)
{
    size_t stem_bytes = parts_of(a).stem_bytes;
    return stem_bytes == parts_of(b).stem_bytes && strncmp(a, b, stem_bytes) == 0;
}

struct choice {
    const char *name; /* NULL if nothing fits. */
    enum fit fit;
    bool ambiguous;
    struct list rivals; /* Those that fit best. */
    struct list tags;   /* Of all models. */
};

/* Every model fits an empty tag. */
static void choose(const struct hub_listing *listing, const char *tag, struct choice *choice)
{
    *choice = (struct choice){0};
    for (const char *name = NULL; (name = hub_listing_next(listing, name)) != NULL;) {
        if (!starts_model(name))
            continue;
        list_add(&choice->tags, tag_of(name));
        enum fit fit = tag[0] == '\0' ? FIT_WORD : fit_of(tag, name);
        if (fit == FIT_NONE || fit < choice->fit)
            continue;
        if (fit > choice->fit)
            *choice = (struct choice){name, fit, .tags = choice->tags};
        else if (!is_same_model(name, choice->name))
            choice->ambiguous = true;
        else if (parts_of(name).part_count < parts_of(choice->name).part_count)
            choice->name = name;
        list_add(&choice->rivals, (struct word){name, strlen(name)});
    }
}

static enum status check_parts(const struct hub_repo *repo, const struct hub_listing *listing,
                               const char *first, struct error *err)
{
    const uint32_t count = parts_of(first).part_count;
    if (count > MAX_PARTS)
        return error_set(err, STATUS_EXHAUSTED, "%s is one of %u parts; the limit is %d", first,
                         count, MAX_PARTS);
    for (uint32_t part = 2; part <= count; part++) {
        struct path wanted;
        TRY(gguf_part_path(first, part, &wanted, err));
        const char *name = hub_listing_next(listing, NULL);
        while (name != NULL && strcmp(name, wanted.text) != 0)
            name = hub_listing_next(listing, name);
        if (name == NULL)
            return error_set(err, STATUS_NOT_FOUND, "%s lacks the part %s; choose another tag",
                             repo->id, wanted.text);
    }
    return STATUS_OK;
}

enum status hub_tag_choose(const struct hub_repo *repo, const struct hub_listing *listing,
                           const char **first, struct error *err)
{
    const bool tagged = repo->tag[0] != '\0';
    struct choice choice;
    choose(listing, repo->tag, &choice);
    if (!tagged && choice.ambiguous)
        choose(listing, HUB_DEFAULT_TAG, &choice);
    if (choice.tags.text[0] == '\0')
        return error_set(err, STATUS_NOT_FOUND,
                         "%s has no GGUF model; for its safetensors leave out ':%s'", repo->id,
                         repo->tag);
    if (choice.name == NULL && tagged)
        return error_set(err, STATUS_NOT_FOUND, "%s has no GGUF model tagged '%s'; its tags are%s",
                         repo->id, repo->tag, list_finish(&choice.tags));
    if (choice.name == NULL)
        return error_set(err, STATUS_INVALID,
                         "%s has several GGUF models; give %s:TAG with one of%s", repo->id,
                         repo->id, list_finish(&choice.tags));
    if (choice.ambiguous)
        return error_set(err, STATUS_INVALID,
                         "several GGUF models of %s are tagged '%s'; give %s:FILE with one of%s",
                         repo->id, tagged ? repo->tag : HUB_DEFAULT_TAG, repo->id,
                         list_finish(&choice.rivals));
    *first = choice.name;
    return check_parts(repo, listing, choice.name, err);
}
