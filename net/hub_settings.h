/* hub_settings.h: the environment variables that huggingface_hub reads. Private to the hub. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "base/file.h"

enum {
    HUB_TOKEN_BYTES = 4096
};

/* Text is borrowed from the environment. */
struct hub_settings {
    struct path cache;
    const char *endpoint;
    const char *ca_file;   /* NULL for libcurl's own. */
    const char *ca_folder; /* Likewise. */
    bool offline;
    uint64_t metadata_timeout_ms;
    uint64_t stall_timeout_ms;
};

enum status hub_settings_read(struct hub_settings *settings, struct error *err);

/* Empty if the user has none. It is safe to put in a header, and never part of a message. */
enum status hub_settings_read_token(char token[HUB_TOKEN_BYTES], struct error *err);
