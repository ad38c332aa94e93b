/* kv_format.h: the types of a KV cache, and how a block of each lies in memory.
 *
 * With 16 bits, a head is its keys as [element][slot], then its values as [element / 32][slot][32].
 * With fewer, it is groups of keys and then as many groups of values. A group has 32 elements of
 * every slot: an F16 scale for each slot, then levels. No byte belongs to two slots.
 *
 * Latents are keys without values. Their rotated keys follow them, and always have 16 bits. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Records hold these numbers. */
enum kv_type {
    KV_F16,
    KV_BF16,
    KV_Q8,
    KV_Q4,
    KV_TYPE_COUNT
};

#define KV_TYPE_LIST "f16, bf16, q8_0 or q4_0"

enum {
    KV_BLOCK_TOKENS = 32,
    KV_LINE_BYTES = KV_BLOCK_TOKENS * sizeof(uint16_t), /* 16 bits of every slot. */
    KV_GROUP_ELEMENTS = 32,
    KV_GROUP_LEVELS = KV_GROUP_ELEMENTS * KV_BLOCK_TOKENS,
    /* KV_Q8 has a signed byte for each level. KV_Q4 adds 8, and has the first half of a group's
     * levels in the low four bits of its bytes, and the second in the high. */
    KV_HALF_ELEMENTS = KV_GROUP_ELEMENTS / 2,
    KV_HALF_LEVELS = KV_GROUP_LEVELS / 2,
    KV_Q4_OFFSET = 8,
};

/* What each head of a block holds. */
struct kv_format {
    enum kv_type type;
    uint32_t head_dim;              /* 0 for latents, */
    uint32_t latent_rank, rope_dim; /* which have these instead. */
};

extern const char *const kv_type_names[KV_TYPE_COUNT + 1]; /* Then NULL. */

bool kv_type_parse(const char *name, enum kv_type *out); /* In any letter case. */

static inline bool kv_is_quantised(enum kv_type type)
{
    return type == KV_Q8 || type == KV_Q4;
}

/* The bytes of 32 elements of every slot, of any type. */
static inline size_t kv_group_bytes(enum kv_type type)
{
    if (!kv_is_quantised(type))
        return (size_t)KV_GROUP_ELEMENTS * KV_LINE_BYTES;
    return KV_LINE_BYTES + (type == KV_Q8 ? KV_GROUP_LEVELS : KV_HALF_LEVELS);
}

/* Of one head in a block. All but 16-bit keys are padded with zeros to whole groups. */
static inline size_t kv_value_bytes(enum kv_type type, uint32_t head_dim)
{
    return (head_dim + KV_GROUP_ELEMENTS - 1) / KV_GROUP_ELEMENTS * kv_group_bytes(type);
}

static inline size_t kv_key_bytes(enum kv_type type, uint32_t head_dim)
{
    return kv_is_quantised(type) ? kv_value_bytes(type, head_dim)
                                 : (size_t)head_dim * KV_LINE_BYTES;
}

static inline size_t kv_head_bytes(enum kv_type type, uint32_t head_dim)
{
    return kv_key_bytes(type, head_dim) + kv_value_bytes(type, head_dim);
}

/* Of one layer in a block. rank is a multiple of 32. */
static inline size_t kv_latent_bytes(enum kv_type type, uint32_t rank, uint32_t rope_dim)
{
    return kv_key_bytes(type, rank) + (size_t)rope_dim * KV_LINE_BYTES;
}

/* A level's place in a group: keys are [element][slot], and values [element / 16][slot][16]. */
static inline size_t kv_level_index(bool is_value, size_t element, size_t slot)
{
    if (!is_value)
        return element * KV_BLOCK_TOKENS + slot;
    return element / KV_HALF_ELEMENTS * KV_HALF_LEVELS + slot * KV_HALF_ELEMENTS +
           element % KV_HALF_ELEMENTS;
}

size_t kv_format_head_bytes(struct kv_format format);

/* Zeroes from that slot on, in a host's copy of any backend's block. */
void kv_clear_slots(void *block, size_t block_bytes, struct kv_format format, uint32_t first_slot);
