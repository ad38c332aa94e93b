/* pack_format.h: a pack file: the plan's entries, a checksum of each piece, then a footer.
 *
 * The weights come first, so that they are as aligned in the file as huge pages need. */
#pragma once

#include <stdint.h>
#include <string.h>

#include "base/macros.h"
#include "model/load/pack_plan.h"

enum {
    PACK_VERSION = 2,
    PACK_PIECE_BYTES = 2 << 20, /* A huge page. Each has one 64-bit XXH3; the last may be short. */
};

/* All of it follows from the model, so a pack is current exactly if its footer is as expected. */
struct pack_footer {
    uint8_t fingerprint[MODEL_FINGERPRINT_BYTES];
    uint64_t plan_checksum;
    uint64_t data_bytes;
    uint32_t layout_version;
    uint32_t pack_version;
    char magic[8];
};

static inline struct pack_footer pack_footer_for(const struct pack_plan *plan,
                                                 const uint8_t *fingerprint)
{
    struct pack_footer footer = {
        .plan_checksum = plan->checksum,
        .data_bytes = plan->size_bytes,
        .layout_version = LAYOUT_VERSION,
        .pack_version = PACK_VERSION,
        .magic = "shoalpk",
    };
    memcpy(footer.fingerprint, fingerprint, sizeof footer.fingerprint);
    return footer;
}

static inline uint64_t pack_piece_count(uint64_t data_bytes)
{
    return DIV_UP(data_bytes, PACK_PIECE_BYTES);
}

static inline uint64_t pack_file_bytes(uint64_t data_bytes)
{
    return data_bytes + pack_piece_count(data_bytes) * sizeof(uint64_t) +
           sizeof(struct pack_footer);
}
