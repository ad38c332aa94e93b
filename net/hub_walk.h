/* hub_walk.h: which of a model's files serving needs. Private to the hub. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "base/file.h"
#include "net/hub.h"

struct hub_walk {
    const char *model;  /* For messages. */
    const char *folder; /* Where the index of shards is read, once it has been visited. */
    enum hub_files files;
    /* Sets *present to whether the model has the file. name stays inside the folder. */
    enum status (*visit)(void *context, const char *name, bool *present, struct error *err);
    void *context;
    /* Sets *found, and the name, if the model has just one .safetensors file. NULL to go by the
     * folder. */
    enum status (*find_only_weights)(void *context, struct path *name, bool *found,
                                     struct error *err);
};

/* Every name that a walk may visit, other than shards and otherwise named weights. Ends with NULL.
 */
extern const char *const hub_fixed_names[];

/* The first file that a walk cannot do without. */
const char *hub_first_name(enum hub_files files);

/* Visits small files first. STATUS_NOT_FOUND if a file that serving needs is not present. */
enum status hub_walk(const struct hub_walk *walk, struct error *err);
