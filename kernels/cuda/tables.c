/* tables.c: lays out a batch for the kernels. */
#include "kernels/cuda/tables.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"

enum {
    ALIGNMENT_WORDS = 4,
    SPAN_WORDS = sizeof(struct cuda_span) / sizeof(uint32_t),
    /* A step embeds tokens and positions, gathers twice, and names all rows and then some. */
    LISTS_IN_A_STEP = 4,
    BATCHES_IN_A_STEP = 2,
    EXPERT_LAYERS_IN_A_RUN = 96, /* A step with more takes several runs. */
};

static size_t aligned(size_t words)
{
    return ROUND_UP(words, ALIGNMENT_WORDS);
}

static uint32_t blocks_of(const struct batch_span *span)
{
    return DIV_UP(span->first_position + span->row_count, KV_BLOCK_TOKENS);
}

static uint32_t rows_of(const struct batch_span *spans, uint32_t span_count)
{
    return span_count == 0 ? 0 : spans[span_count - 1].first_row + spans[span_count - 1].row_count;
}

struct table_size tables_size_of_words(uint32_t count)
{
    return (struct table_size){.words = aligned(count)};
}

struct table_size tables_size_of_batch(const struct batch_span *spans, uint32_t span_count)
{
    struct table_size size = {.words = aligned((size_t)span_count * SPAN_WORDS) +
                                       aligned(rows_of(spans, span_count))};
    for (uint32_t i = 0; i < span_count; i++)
        size.blocks += blocks_of(&spans[i]);
    return size;
}

struct table_size tables_size_of_step(const struct backend_limits *limits)
{
    /* Each matrix has its experts' addresses, and may have those of their column orders. */
    const size_t layer_words =
        2 * (size_t)EXPERT_MATRIX_COUNT * aligned((size_t)limits->experts * TABLE_ADDRESS_WORDS);
    return (struct table_size){
        .words = aligned(limits->rows) * (LISTS_IN_A_STEP + BATCHES_IN_A_STEP * (SPAN_WORDS + 1)) +
                 EXPERT_LAYERS_IN_A_RUN * layer_words,
        .blocks = (size_t)limits->batch_blocks * BATCHES_IN_A_STEP,
    };
}

bool tables_have_room(const struct tables *tables, struct table_size size)
{
    return tables->host != NULL && size.words <= tables->capacity.words - tables->used.words &&
           size.blocks <= tables->capacity.blocks - tables->used.blocks;
}

enum status tables_grow(struct tables *tables, struct cuda_context *context, struct table_size size,
                        struct error *err)
{
    const struct table_size capacity = {MAX_OF(size.words, tables->capacity.words),
                                        MAX_OF(size.blocks, tables->capacity.blocks)};
    const size_t bytes = MAX_OF(capacity.words + capacity.blocks, 1) * sizeof(uint32_t);
    void *device = NULL;
    TRY(cuda_allocate(context, bytes, &device, err));
    uint32_t *host = calloc(1, bytes);
    if (host == NULL) {
        cuda_free(context, device);
        return error_no_memory(err);
    }
    tables_free(tables, context);
    *tables = (struct tables){.host = host, .device = device, .capacity = capacity};
    return STATUS_OK;
}

void tables_free(struct tables *tables, struct cuda_context *context)
{
    free(tables->host);
    cuda_free(context, tables->device);
}

/* The index of the first. */
static size_t take_words(struct tables *tables, size_t count)
{
    tables->used.words += aligned(count);
    assert(tables->used.words <= tables->capacity.words);
    return tables->capacity.words - tables->used.words;
}

const uint32_t *tables_add_words(struct tables *tables, const void *words, uint32_t count)
{
    const size_t at = take_words(tables, count);
    memcpy(tables->host + at, words, count * sizeof(uint32_t));
    return tables->device + at;
}

struct cuda_batch tables_add_batch(struct tables *tables, const struct batch_span *spans,
                                   uint32_t span_count)
{
    const uint32_t rows = rows_of(spans, span_count);
    const size_t spans_at = take_words(tables, (size_t)span_count * SPAN_WORDS);
    const size_t rows_at = take_words(tables, rows);
    const size_t blocks_at = tables->capacity.words;
    struct cuda_span *host_spans = (struct cuda_span *)(tables->host + spans_at);
    for (uint32_t i = 0; i < span_count; i++) {
        const struct batch_span *span = &spans[i];
        host_spans[i] = (struct cuda_span){span->first_row, span->row_count, span->first_position,
                                           (uint32_t)tables->used.blocks};
        for (uint32_t row = 0; row < span->row_count; row++)
            tables->host[rows_at + span->first_row + row] = i;
        memcpy(tables->host + blocks_at + tables->used.blocks, span->blocks,
               blocks_of(span) * sizeof *span->blocks);
        tables->used.blocks += blocks_of(span);
    }
    return (struct cuda_batch){
        .spans = (const struct cuda_span *)(tables->device + spans_at),
        .row_spans = tables->device + rows_at,
        .blocks = tables->device + blocks_at,
        .host_spans = host_spans,
        .span_count = span_count,
        .rows = rows,
    };
}

void tables_upload(struct tables *tables, struct cuda_stream *stream)
{
    const size_t first = tables->capacity.words - tables->used.words;
    const size_t count = tables->used.words + tables->used.blocks;
    if (count > tables->uploaded_count)
        cuda_stream_upload(stream, tables->device + first, tables->host + first,
                           count * sizeof(uint32_t));
    tables->uploaded_count = count;
}

void tables_clear(struct tables *tables)
{
    tables->used = (struct table_size){0};
    tables->uploaded_count = 0;
}
