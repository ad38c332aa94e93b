/* bpe.c: merges a linked list of symbols, taking the best pair from a heap.
 *
 * SentencePiece-style models give the whole text as one word. So a word is cut into segments
 * wherever two characters meet that no merge joins: the ids are the same, the heap stays small, and
 * a limit on tokens is noticed early. */
#include "text/bpe.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/utf8.h"

#define NONE UINT32_MAX /* No rank, or no symbol. */

enum {
    JOINT_BITS = 1 << 20,
    MAX_SEGMENT_SYMBOLS = 1 << 30
};

struct bpe_symbol {
    uint32_t id; /* TOKEN_NONE once merged into the one before. */
    uint32_t previous, next;
};

/* One call of bpe_encode(). */
struct word_encoder {
    const struct bpe *bpe;
    struct bpe_scratch *scratch;
    uint32_t symbol_count;
    size_t heap_size;
    struct token_ids *ids;
    size_t max_count;
    struct error *err;
};

static uint32_t hash_pair(uint32_t left, uint32_t right)
{
    return (uint32_t)random_mix((uint64_t)left << 32 | right);
}

/* The slot that holds the pair's rank, or the empty one where it belongs. */
static uint32_t *find_slot(const struct bpe *bpe, uint32_t left, uint32_t right)
{
    for (uint32_t i = hash_pair(left, right);; i++) {
        uint32_t *slot = &bpe->slots[i & bpe->slot_mask];
        if (*slot == NONE || (bpe->merges[*slot].left == left && bpe->merges[*slot].right == right))
            return slot;
    }
}

static uint32_t joint_bit(const struct bpe *bpe, uint32_t left_id, uint32_t right_id)
{
    struct span left = vocabulary_token(&bpe->vocabulary, left_id);
    struct span right = vocabulary_token(&bpe->vocabulary, right_id);
    uint32_t last = 0;
    uint32_t first = 0;
    if (left.size > 0 && right.size > 0) {
        utf8_decode(left.data + utf8_previous(left.data, left.size), &last);
        utf8_decode(right.data, &first);
    }
    return hash_pair(last, first) % JOINT_BITS;
}

static bool may_join(const struct bpe *bpe, uint32_t left_id, uint32_t right_id)
{
    uint32_t bit = joint_bit(bpe, left_id, right_id);
    return bpe->joints[bit / 8] >> (bit % 8) & 1;
}

enum status bpe_add_merge(struct bpe *bpe, struct span pair, size_t left_size, struct error *err)
{
    struct span tokens[] = {span_slice(pair, 0, left_size), span_slice(pair, left_size, pair.size),
                            pair};
    uint32_t ids[COUNT_OF(tokens)];
    for (size_t i = 0; i < COUNT_OF(tokens); i++) {
        ids[i] = vocabulary_find(&bpe->vocabulary, tokens[i]);
        if (ids[i] == TOKEN_NONE)
            return error_set(err, STATUS_INVALID, "merge %u needs \"%.*s\", which is not a token",
                             bpe->merge_count, SPAN_QUOTED(tokens[i]));
    }
    if (bpe->merge_count == BPE_MAX_MERGES)
        return error_set(err, STATUS_INVALID, "there are more than %d merges", BPE_MAX_MERGES);
    if (bpe->merge_count == bpe->merge_capacity) {
        uint32_t capacity = MAX_OF(1024, 2 * bpe->merge_capacity);
        struct bpe_merge *merges = reallocarray(bpe->merges, capacity, sizeof *merges);
        if (merges == NULL)
            return error_no_memory(err);
        bpe->merges = merges;
        bpe->merge_capacity = capacity;
    }
    uint32_t rank = bpe->merge_count++;
    bpe->merges[rank] = (struct bpe_merge){ids[0], ids[1], ids[2], rank};
    return STATUS_OK;
}

void bpe_tie_last_merge(struct bpe *bpe)
{
    assert(bpe->merge_count >= 2);
    struct bpe_merge *last = &bpe->merges[bpe->merge_count - 1];
    last->priority = last[-1].priority;
    bpe->has_ties = true;
}

static void index_characters(struct bpe *bpe)
{
    char token[sizeof "<0x00>"];
    for (uint32_t code_point = 0; code_point < BPE_DIRECT_CHARACTERS; code_point++) {
        struct span character = {token, utf8_encode(code_point, token)};
        bpe->character_ids[code_point] = vocabulary_find(&bpe->vocabulary, character);
    }
    for (unsigned byte = 0; byte < 256; byte++) {
        snprintf(token, sizeof token, "<0x%02X>", byte);
        bpe->byte_ids[byte] = vocabulary_find(&bpe->vocabulary, span_of_string(token));
    }
}

enum status bpe_finish(struct bpe *bpe, struct error *err)
{
    uint32_t slot_count = 64;
    while (slot_count < 2 * bpe->merge_count)
        slot_count *= 2;
    bpe->slot_mask = slot_count - 1;
    bpe->slots = malloc(slot_count * sizeof *bpe->slots);
    bpe->joints = calloc(JOINT_BITS / 8, 1);
    if (bpe->slots == NULL || bpe->joints == NULL)
        return error_no_memory(err);
    memset(bpe->slots, 0xFF, slot_count * sizeof *bpe->slots);

    for (uint32_t rank = 0; rank < bpe->merge_count; rank++) {
        const struct bpe_merge *merge = &bpe->merges[rank];
        *find_slot(bpe, merge->left, merge->right) = rank;
        uint32_t bit = joint_bit(bpe, merge->left, merge->right);
        bpe->joints[bit / 8] |= (uint8_t)(1U << (bit % 8));
    }
    index_characters(bpe);
    return STATUS_OK;
}

void bpe_free(struct bpe *bpe)
{
    vocabulary_free(&bpe->vocabulary);
    free(bpe->merges);
    free(bpe->slots);
    free(bpe->joints);
}

/* Queues the merge, if there is one, of the symbol at position with the next. A key is the priority
 * above the position, so the lowest is the best merge and, of equals, the leftmost. */
static void queue_pair(struct word_encoder *encoder, uint32_t position)
{
    const struct bpe_symbol *symbols = encoder->scratch->symbols;
    if (position == NONE || symbols[position].next == NONE)
        return;
    uint32_t rank =
        *find_slot(encoder->bpe, symbols[position].id, symbols[symbols[position].next].id);
    if (rank == NONE)
        return;

    uint64_t key = (uint64_t)encoder->bpe->merges[rank].priority << 32 | position;
    uint64_t *heap = encoder->scratch->heap;
    size_t hole = encoder->heap_size++;
    for (; hole > 0 && heap[(hole - 1) / 2] > key; hole = (hole - 1) / 2)
        heap[hole] = heap[(hole - 1) / 2];
    heap[hole] = key;
}

static uint64_t take_best_pair(struct word_encoder *encoder)
{
    uint64_t *heap = encoder->scratch->heap;
    uint64_t best = heap[0];
    size_t size = --encoder->heap_size;
    size_t hole = 0;
    for (size_t child = 1; child < size; child = 2 * hole + 1) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (heap[size] <= heap[child])
            break;
        heap[hole] = heap[child];
        hole = child;
    }
    heap[hole] = heap[size];
    return best;
}

/* The merge of that priority that joins the pair, or NULL. */
static const struct bpe_merge *find_merge(const struct bpe *bpe, uint32_t priority, uint32_t left,
                                          uint32_t right)
{
    const struct bpe_merge *first = &bpe->merges[priority];
    if (first->left == left && first->right == right)
        return first;
    uint32_t rank = bpe->has_ties ? *find_slot(bpe, left, right) : NONE;
    return rank != NONE && bpe->merges[rank].priority == priority ? &bpe->merges[rank] : NULL;
}

static void merge_symbols(struct word_encoder *encoder)
{
    struct bpe_symbol *symbols = encoder->scratch->symbols;
    for (uint32_t position = 0; position < encoder->symbol_count; position++)
        queue_pair(encoder, position);

    while (encoder->heap_size > 0) {
        uint64_t key = take_best_pair(encoder);
        uint32_t position = (uint32_t)key;
        struct bpe_symbol *left = &symbols[position];
        const struct bpe_merge *merge =
            left->next == NONE
                ? NULL
                : find_merge(encoder->bpe, (uint32_t)(key >> 32), left->id, symbols[left->next].id);
        if (merge == NULL)
            continue; /* A better merge took one of the two since. */

        struct bpe_symbol *right = &symbols[left->next];
        left->id = merge->result;
        left->next = right->next;
        right->id = TOKEN_NONE;
        if (left->next != NONE)
            symbols[left->next].previous = position;
        queue_pair(encoder, left->previous);
        queue_pair(encoder, position);
    }
}

static enum status end_segment(struct word_encoder *encoder)
{
    if (encoder->symbol_count == 0)
        return STATUS_OK;
    struct bpe_symbol *symbols = encoder->scratch->symbols;
    symbols[encoder->symbol_count - 1].next = NONE;
    merge_symbols(encoder);
    encoder->symbol_count = 0;
    for (uint32_t position = 0; position != NONE; position = symbols[position].next)
        if (!token_ids_append(encoder->ids, &symbols[position].id, 1))
            return error_no_memory(encoder->err);
    return STATUS_OK;
}

static enum status grow_scratch(struct bpe_scratch *scratch, struct error *err)
{
    if (scratch->capacity >= MAX_SEGMENT_SYMBOLS)
        return error_set(err, STATUS_EXHAUSTED, "a word has over %d characters; shorten the text",
                         MAX_SEGMENT_SYMBOLS);
    size_t capacity = MAX_OF(256, 2 * scratch->capacity);
    struct bpe_symbol *symbols = reallocarray(scratch->symbols, capacity, sizeof *symbols);
    if (symbols == NULL)
        return error_no_memory(err);
    scratch->symbols = symbols;

    /* The heap starts with under one key a symbol, and each merge takes one key and adds two. */
    uint64_t *heap = reallocarray(scratch->heap, 2 * capacity, sizeof *heap);
    if (heap == NULL)
        return error_no_memory(err);
    scratch->heap = heap;
    scratch->capacity = capacity;
    return STATUS_OK;
}

static enum status add_symbol(struct word_encoder *encoder, uint32_t id)
{
    struct bpe_scratch *scratch = encoder->scratch;
    if (encoder->symbol_count > 0 &&
        !may_join(encoder->bpe, scratch->symbols[encoder->symbol_count - 1].id, id))
        TRY(end_segment(encoder));

    /* No token holds more symbols than it has bytes. */
    uint32_t position = encoder->symbol_count;
    uint32_t longest_bytes = (uint32_t)MAX_OF(encoder->bpe->vocabulary.longest_bytes, 1);
    if (encoder->ids->count + position / longest_bytes >= encoder->max_count)
        return error_set(encoder->err, STATUS_OUT_OF_RANGE, "the text has too many tokens");

    if (position == scratch->capacity)
        TRY(grow_scratch(scratch, encoder->err));
    scratch->symbols[position] =
        (struct bpe_symbol){id, position > 0 ? position - 1 : NONE, position + 1};
    encoder->symbol_count++;
    return STATUS_OK;
}

static uint32_t character_id(const struct bpe *bpe, struct span character)
{
    uint32_t code_point = 0;
    utf8_decode(character.data, &code_point);
    return code_point < BPE_DIRECT_CHARACTERS ? bpe->character_ids[code_point]
                                              : vocabulary_find(&bpe->vocabulary, character);
}

static bool has_byte_tokens(const struct bpe *bpe, struct span character)
{
    for (size_t i = 0; i < character.size; i++)
        if (bpe->byte_ids[(uint8_t)character.data[i]] == TOKEN_NONE)
            return false;
    return true;
}

/* An unknown token waits in *unknown_due for the next known character, even past byte tokens:
 * that is the order in which the tokenizers library writes them. */
static enum status add_character(struct word_encoder *encoder, struct span character,
                                 bool *unknown_due)
{
    const struct bpe *bpe = encoder->bpe;
    uint32_t id = character_id(bpe, character);
    if (id == TOKEN_NONE && bpe->byte_fallback && has_byte_tokens(bpe, character)) {
        for (size_t i = 0; i < character.size; i++)
            TRY(add_symbol(encoder, bpe->byte_ids[(uint8_t)character.data[i]]));
        return STATUS_OK;
    }
    if (*unknown_due && (id != TOKEN_NONE || !bpe->fuse_unknown))
        TRY(add_symbol(encoder, bpe->unknown_id));
    *unknown_due = id == TOKEN_NONE && bpe->has_unknown;
    return id == TOKEN_NONE ? STATUS_OK : add_symbol(encoder, id);
}

enum status bpe_encode(const struct bpe *bpe, struct span word, size_t max_count,
                       struct bpe_scratch *scratch, struct token_ids *ids, struct error *err)
{
    uint32_t whole = bpe->ignore_merges ? vocabulary_find(&bpe->vocabulary, word) : TOKEN_NONE;
    if (whole != TOKEN_NONE)
        return token_ids_append(ids, &whole, 1) ? STATUS_OK : error_no_memory(err);

    struct word_encoder encoder = {
        .bpe = bpe, .scratch = scratch, .ids = ids, .max_count = max_count, .err = err};
    bool unknown_due = false;
    for (size_t start = 0, end = 0; start < word.size; start = end) {
        end = start + utf8_char_size(word.data[start]);
        TRY(add_character(&encoder, span_slice(word, start, end), &unknown_due));
    }
    if (unknown_due)
        TRY(add_symbol(&encoder, bpe->unknown_id));
    return end_segment(&encoder);
}

void bpe_scratch_free(struct bpe_scratch *scratch)
{
    free(scratch->symbols);
    free(scratch->heap);
    *scratch = (struct bpe_scratch){0};
}
