/* bpe.h: byte-pair encoding: a word starts as characters, and neighbours merge in rank order. */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "text/span.h"
#include "text/token_ids.h"
#include "text/vocabulary.h"

enum {
    BPE_MAX_MERGES = 1 << 24,
    BPE_DIRECT_CHARACTERS = 512 /* Covers the byte-level alphabet. */
};

struct bpe_merge {
    uint32_t left, right, result;
    uint32_t priority; /* Its rank, or that of the first merge that it ties with. */
};

/* To build one: start from {0}, fill the vocabulary, add the merges in rank order, set the options
 * and call bpe_finish(). Then any number of threads may encode with it. */
struct bpe {
    struct vocabulary vocabulary;
    bool ignore_merges; /* A word that is itself a token is taken whole. */
    bool byte_fallback; /* An unknown character becomes tokens such as <0xE2>. */
    bool has_unknown;   /* Failing that it becomes unknown_id, or else is dropped. */
    bool fuse_unknown;  /* One unknown_id stands for a run of them. */
    uint32_t unknown_id;

    struct bpe_merge *merges; /* By rank. */
    uint32_t merge_count;
    uint32_t merge_capacity;
    bool has_ties;
    uint32_t *slots; /* A hash table of ranks, keyed by the pair of ids. */
    uint32_t slot_mask;
    uint8_t *joints; /* A bit for each pair of characters that some merge joins, by hash. */
    uint32_t character_ids[BPE_DIRECT_CHARACTERS];
    uint32_t byte_ids[256];
};

/* Working memory that one thread reuses between words. Starts as {0}. */
struct bpe_scratch {
    struct bpe_symbol *symbols;
    uint64_t *heap;
    size_t capacity;
};

/* pair is the two tokens' valid UTF-8, joined. Fails with STATUS_INVALID unless the vocabulary has
 * both and the whole. */
enum status bpe_add_merge(struct bpe *bpe, struct span pair, size_t left_size, struct error *err);

/* Gives the merge just added the priority of the one before, so that the leftmost goes first. */
void bpe_tie_last_merge(struct bpe *bpe);
enum status bpe_finish(struct bpe *bpe, struct error *err);
void bpe_free(struct bpe *bpe);

/* Appends the ids of a non-empty word of valid UTF-8, in O(n log n) time. Gives up with
 * STATUS_OUT_OF_RANGE once it is clear that ids->count will pass max_count. */
enum status bpe_encode(const struct bpe *bpe, struct span word, size_t max_count,
                       struct bpe_scratch *scratch, struct token_ids *ids, struct error *err);
void bpe_scratch_free(struct bpe_scratch *scratch);
