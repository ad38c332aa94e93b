/* kv_format.c: names KV types, and clears the unused slots of a block. */
#include "kernels/kv_format.h"

#include <assert.h>
#include <string.h>
#include <strings.h>

const char *const kv_type_names[KV_TYPE_COUNT + 1] = {
    [KV_F16] = "f16", [KV_BF16] = "bf16", [KV_Q8] = "q8_0", [KV_Q4] = "q4_0"};

bool kv_type_parse(const char *name, enum kv_type *out)
{
    for (enum kv_type type = 0; type < KV_TYPE_COUNT; type++) {
        if (strcasecmp(name, kv_type_names[type]) == 0) {
            *out = type;
            return true;
        }
    }
    return false;
}

size_t kv_format_head_bytes(struct kv_format format)
{
    return format.head_dim != 0 ? kv_head_bytes(format.type, format.head_dim)
                                : kv_latent_bytes(format.type, format.latent_rank, format.rope_dim);
}

/* These two return the end of what they clear. A run has slot_bytes of each slot in turn. */
static char *clear_runs(char *at, size_t bytes, size_t slot_bytes, uint32_t first_slot)
{
    for (const char *end = at + bytes; at < end; at += KV_BLOCK_TOKENS * slot_bytes)
        memset(at + first_slot * slot_bytes, 0, (KV_BLOCK_TOKENS - first_slot) * slot_bytes);
    return at;
}

static char *clear_part(char *at, size_t bytes, enum kv_type type, bool is_value,
                        uint32_t first_slot)
{
    if (!kv_is_quantised(type))
        return clear_runs(at, bytes, (is_value ? KV_GROUP_ELEMENTS : 1) * sizeof(uint16_t),
                          first_slot);
    for (const char *end = at + bytes; at < end;) {
        at = clear_runs(at, KV_LINE_BYTES, sizeof(uint16_t), first_slot);
        at = clear_runs(at, kv_group_bytes(type) - KV_LINE_BYTES, is_value ? KV_HALF_ELEMENTS : 1,
                        first_slot);
    }
    return at;
}

void kv_clear_slots(void *block, size_t block_bytes, struct kv_format format, uint32_t first_slot)
{
    const enum kv_type type = format.type;
    assert(kv_format_head_bytes(format) > 0 && block_bytes % kv_format_head_bytes(format) == 0);
    for (char *at = block; at < (char *)block + block_bytes;) {
        at = clear_part(at, kv_key_bytes(type, format.head_dim + format.latent_rank), type, false,
                        first_slot);
        at = clear_part(at, kv_value_bytes(type, format.head_dim), type, true, first_slot);
        at = clear_part(at, kv_key_bytes(KV_F16, format.rope_dim), KV_F16, false, first_slot);
    }
}
