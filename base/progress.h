/* progress.h: shows on standard error how far long work has come.
 *
 * A terminal gets one line that is rewritten; anything else gets a log line every five seconds.
 * Work that ends within a second shows nothing, nor does any when the log level is above info. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* One thread at a time. The members are private. */
struct progress {
    char label[96];
    const char *unit;
    uint64_t total, done, first_done;
    uint64_t start_ms, next_ms;
    bool terminal, updated, shown;
};

/* unit is a plural such as "tokens", which must outlive the progress, or NULL for bytes.
 * total is 0 if unknown. The label, such as "packing weights", is copied. */
void progress_start(struct progress *progress, const char *label, uint64_t total, const char *unit);
void progress_update(struct progress *progress, uint64_t done); /* Cheap: call it freely. */
void progress_finish(struct progress *progress);                /* After a failure too. */
