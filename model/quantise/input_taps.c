/* input_taps.c: see input_taps.h. */
#include "model/quantise/input_taps.h"

#include <stdlib.h>

#include "base/size.h"

enum layer_tap {
    TAP_QUERY,
    TAP_KV_DOWN,
    TAP_ATTENTION_OUT,
    TAP_MLP,
    TAP_DOWN,
    LAYER_TAP_COUNT
};

struct input_tap *input_taps_at(const struct input_taps *taps, struct matrix_place place)
{
    struct input_tap *of_layer = taps->items + (size_t)place.layer * LAYER_TAP_COUNT;
    const size_t of_expert =
        taps->dense_count + (size_t)place.layer * 2 * taps->expert_count + place.expert;
    switch (place.role) {
    case ROLE_QUERY:
    case ROLE_KEY:
    case ROLE_VALUE:
        return &of_layer[TAP_QUERY];
    case ROLE_QUERY_DOWN:
    case ROLE_KV_DOWN:
        return &of_layer[TAP_KV_DOWN];
    case ROLE_ATTENTION_OUT:
        return &of_layer[TAP_ATTENTION_OUT];
    case ROLE_GATE:
    case ROLE_UP:
        return &of_layer[TAP_MLP];
    case ROLE_DOWN:
        return &of_layer[TAP_DOWN];
    case ROLE_EXPERT_GATE:
    case ROLE_EXPERT_UP:
        return &taps->items[of_expert];
    case ROLE_EXPERT_DOWN:
        return &taps->items[of_expert + taps->expert_count];
    case ROLE_OUTPUT:
        return &taps->items[taps->dense_count - 1];
    default:
        return NULL;
    }
}

struct input_tap *input_taps_find(const struct input_taps *taps, const void *weights)
{
    for (size_t i = 0; i < taps->count; i += i < taps->dense_count ? 1 : taps->expert_count)
        if (taps->items[i].weights == weights)
            return &taps->items[i];
    return NULL;
}

static void attach(struct input_taps *taps, struct matrix_place place,
                   const struct packed_matrix *matrix)
{
    if (matrix->data == NULL)
        return;
    const uint32_t columns = ROUND_UP(matrix->columns, BLOCK_COLUMNS);
    *input_taps_at(taps, place) = (struct input_tap){matrix->data, {.columns = columns}, 0};
    taps->most_columns = MAX_OF(taps->most_columns, columns);
}

static void attach_layer(struct input_taps *taps, uint32_t index, const struct layer_weights *layer)
{
    /* Backwards, so that each tap ends with the first of its matrices. */
    for (int linear = LINEAR_DOWN; linear >= LINEAR_QUERY; linear--)
        attach(taps, (struct matrix_place){(enum matrix_role)linear, index, 0},
               &layer->linears[linear].matrix);
    attach(taps, (struct matrix_place){ROLE_KV_DOWN, index, 0},
           &layer->latent.matrices[LATENT_KV_DOWN]);
    for (uint32_t i = 0; layer->moe.experts != NULL && i < taps->expert_count; i++) {
        const struct packed_matrix *matrices = layer->moe.experts[i].matrices;
        attach(taps, (struct matrix_place){ROLE_EXPERT_GATE, index, i}, &matrices[EXPERT_GATE]);
        attach(taps, (struct matrix_place){ROLE_EXPERT_DOWN, index, i}, &matrices[EXPERT_DOWN]);
    }
}

/* Gives some taps the widest span that fits, or else their diagonals. Returns their floats. */
static size_t choose_span(struct input_tap *first, const struct input_tap *end,
                          uint64_t room_floats)
{
    for (uint32_t span = MOMENTS_MAX_SPAN;; span = span > MOMENTS_MIN_SPAN ? span / 2 : 1) {
        size_t floats = 0;
        for (struct input_tap *tap = first; tap < end; tap++) {
            tap->moments.span = span;
            floats += moments_offset(span, tap->moments.columns);
        }
        if (floats <= room_floats || span == 1)
            return floats;
    }
}

enum status input_taps_make(struct input_taps *taps, const struct model_weights *weights,
                            uint64_t memory_bytes, struct error *err)
{
    const struct model_description *model = &weights->description;
    *taps = (struct input_taps){
        .layer_count = model->layer_count,
        .expert_count = model->moe.gating.expert_count,
        .dense_count = (size_t)model->layer_count * LAYER_TAP_COUNT + 1,
    };
    taps->count = taps->dense_count + (size_t)taps->layer_count * 2 * taps->expert_count;
    taps->items = calloc(taps->count, sizeof *taps->items);
    if (taps->items == NULL)
        return error_no_memory(err);
    for (uint32_t layer = 0; layer < taps->layer_count; layer++)
        attach_layer(taps, layer, &weights->layers[layer]);
    attach(taps, (struct matrix_place){.role = ROLE_OUTPUT}, &weights->output);

    const uint64_t room = memory_bytes / sizeof(float);
    struct input_tap *experts = taps->items + taps->dense_count;
    taps->value_count = choose_span(experts, taps->items + taps->count, room / 4 * 3);
    taps->value_count += choose_span(taps->items, experts, room - MIN_OF(room, taps->value_count));
    if (taps->value_count > room)
        return error_set(err, STATUS_EXHAUSTED, "calibrating this model takes at least %s, not %s",
                         size_format(taps->value_count * sizeof(float)).text,
                         size_format(memory_bytes).text);
    taps->values = calloc(MAX_OF(taps->value_count, 1), sizeof(float));
    if (taps->values == NULL)
        return error_no_memory(err);
    float *values = taps->values;
    for (size_t i = 0; i < taps->count; i++) {
        struct input_moments *moments = &taps->items[i].moments;
        moments->values = values;
        values += moments_offset(moments->span, moments->columns);
    }
    return STATUS_OK;
}

void input_taps_free(struct input_taps *taps)
{
    free(taps->items);
    free(taps->values);
}
